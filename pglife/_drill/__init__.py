"""``pglife drill``, which checks that a job ends with the same weights after a fault and a restart.

``command`` runs the job several times, through ``launching``. In each of the job's processes,
``site/sitecustomize.py`` calls ``probe``, which writes the files that ``traces`` reads.
``comparison`` matches the steps of one run with another's, ``untrained`` compares the rest of
their state, and ``verdicts`` says what that means.
"""
