"""Everything behind ``resume=`` and ``lockstep(keep=)``: records on disk, and going on from them.

Start with ``resuming.py``, which the core calls. ``inventory.py`` finds what a stage's code
reaches, with the help of ``reach/`` and ``values/``. ``inputs/`` compares that with a record.
``state.py``, ``snapshot.py`` and ``draft.py`` save what has changed, and ``reading.py`` loads it.
``loop/`` does both between the steps of a loop.
"""
