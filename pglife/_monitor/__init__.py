"""The threads that watch a rank while the user's thread works.

- ``watcher`` follows the store. It reads verdicts, answers surveys and looks for deadlock.
- ``liveness`` follows the kernel and the clock, and frees a blocked thread after a failure.
- ``timekeeper`` only warns, of a job that stands still or of a slow rank.

All three see the user's thread through a ``glance``, which holds one of the kinds of wait in
``waits``. From a glance, ``sampler`` builds the snapshots that the ranks send to each other.
"""
