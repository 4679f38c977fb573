"""Runs a scenario under many schedules."""

import contextlib
import gc
import logging
import sys
from unittest import mock

from pglife._core import pages, scope
from tests.sim import schedules
from tests.sim.cluster import Cluster
from tests.sim.scenarios import SCENARIOS
from tests.sim.scheduler import Violation
from tests.sim.schedules import Listed


@contextlib.contextmanager
def quickly():
    """Without logs, the text of tracebacks, or frequent collections: a third of the time."""
    thresholds, sys.tracebacklimit = gc.get_threshold(), 0
    logging.disable()
    gc.set_threshold(50_000, 10, 1000)
    try:
        yield
    finally:
        del sys.tracebacklimit
        logging.disable(logging.NOTSET)
        gc.set_threshold(*thresholds)


@contextlib.contextmanager
def paged():
    """Three ranks are then a large job, with two pages and a deep tree."""
    with mock.patch.object(pages, "RANKS", 2), mock.patch.object(scope, "_BRANCHES", 1):
        yield


def run(name, size, schedule):
    try:
        Cluster(SCENARIOS[name], size, schedule).run()
    except Exception as error:
        seed = f"{name}/{size}/{schedule}" + " --paged" * (pages.RANKS == 2)
        raise Violation(f"{error!r}\nTo replay: python -m tests.sim {seed}") from error
    return schedule


def replay(seed):
    name, size, text = seed.split("/")
    run(name, int(size), schedules.parse(text, int(size)))


def preempted(name, size, most, switches=(), *, notes_faults=False):
    """Runs every schedule with up to ``most`` pre-emptions, and yields each."""
    schedule = Listed(switches, size=notes_faults and size, branches=len(switches) < most)
    yield run(name, size, schedule)
    for switch in schedule.other_switches:
        yield from preempted(name, size, most, (*switches, switch), notes_faults=notes_faults)


def faulted(name, size, most, kinds=schedules.KINDS):
    """The same, and after the last pre-emption each fault at each step."""
    for base in preempted(name, size, most, notes_faults=True):
        yield base
        for fault in (each for each in base.other_faults if each[1] in kinds):
            yield run(name, size, Listed(base.switches, fault))


def seeded(name, size, seeds):
    return (run(name, size, schedules.Seeded(seed, size)) for seed in seeds)


def seeded_in_pages(name, size, seeds):
    with paged():
        yield from seeded(name, size, seeds)


def count(explore, name, size, bound):
    """How many schedules kept the promises, and the first violation, which ends the search."""
    number = 0
    with quickly():
        try:
            for _ in explore(name, size, bound):
                number += 1
        except Violation as violation:
            return number, str(violation)
    return number, ""
