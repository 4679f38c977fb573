"""The loop with ``keep``: what it saves, when, and how a later run finds its place again.

``keeper.py`` runs the loop by the table in ``phases.py``. ``holdings.py`` saves and loads its
objects and variables, ``cursor.py`` its place in the iterable, and ``restoring.py`` puts those
together to go on from a record. The *top* of a step is the code between the start of the step and
its inner loop, which a resumed run has to run again. For another number of ranks,
``resizing.py`` finds the place, ``dealing.py`` the rows that are left, ``rank_state.py`` what
differed between the ranks, and ``partial_sums.py`` what is each rank's part of a sum.
"""
