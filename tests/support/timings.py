"""Quickens pglife in the tests of real processes. Ranks from a zygote get the test's timings."""

import contextlib

import attrs

from pglife._timing import timing

# These only say how soon pglife looks. Its patience with a peer or a store stays as it is, and so
# does the time between a proof's rounds, since the ranks of several tests share few cores.
PACES = (
    "watcher_tick",
    "first_probe",
    "longest_probe_gap",
    "loop_check",
    "tree_nudge",
    "longest_meeting_retry",
    "rival_search_gap",
    "status_refresh",
)
SCALE = 0.4


# On a busy machine, a write that only waits for its turn must not be taken for one that hangs.
PATIENT = {"history_task": 30.0}


def assign(values):
    for name, seconds in values.items():
        setattr(timing, name, seconds)


@contextlib.contextmanager
def quickened():
    real = attrs.asdict(timing)
    assign({name: real[name] * SCALE for name in PACES})
    try:
        yield
    finally:
        assign(real)
