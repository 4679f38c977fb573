"""Refuses a stage whose code leaves work to a ``LOCAL_RANK`` 0 that is none of its members.

``LOCAL_RANK`` names a device and never changes, so ``if local_rank == 0: save()`` would save
nothing in such a stage. ``check.py`` decides, by comparing the dry runs of ``dry_run.py``.
"""
