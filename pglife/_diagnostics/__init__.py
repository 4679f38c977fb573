"""Turns the ranks' snapshots into a diagnosis, and a diagnosis into text.

Each rank describes itself in a ``Snapshot`` (``rank_snapshot``). From those, ``diagnosis`` proves
a deadlock, ``chains`` and ``culprits`` say whom to blame, and ``advice`` picks a remedy from the
``rules``. ``report`` writes it all into a ``Failure``, with tables from ``rows`` and
``divergence``.

Nothing here touches torch, the store or a clock. Apart from ``places`` and ``sources``, which
read stacks and source files, the functions work only from their arguments.
"""
