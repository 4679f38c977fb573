"""Quickens pglife in the tests of real processes. Ranks from a zygote get the test's timings."""

import contextlib

import attrs

from pglife._timing import timing

# These only say how soon pglife looks. Its patience with a peer or a store is never shortened, and
# neither is the time between a proof's rounds, since the ranks of several tests share few cores.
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

# A report goes by the ranks that answer or come to a wait in time, and here one may only be waiting
# for a core. These waits end once every rank has, so they slow only the tests where one never does.
ANSWERS = {"report_answers": 4.0, "status_answers": 4.0, "taking_sides": 4.0}


# On a busy machine, a write that only waits for its turn must not be taken for one that hangs.
PATIENT = {"history_task": 30.0}


def assign(values):
    for name, seconds in values.items():
        setattr(timing, name, seconds)


@contextlib.contextmanager
def quickened():
    real = attrs.asdict(timing)
    assign({name: real[name] * SCALE for name in PACES} | ANSWERS)
    try:
        yield
    finally:
        assign(real)
