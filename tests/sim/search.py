"""Runs a scenario under many schedules. Each function yields once for each that it has run."""

import logging

from tests.sim import schedules
from tests.sim.cluster import Cluster
from tests.sim.scenarios import SCENARIOS
from tests.sim.scheduler import Violation
from tests.sim.schedules import Listed, Seeded


def run(name, size, schedule):
    logging.disable()
    try:
        Cluster(SCENARIOS[name], size, schedule).run()
    except Exception as error:
        seed = f"{name}/{size}/{schedule}"
        raise Violation(f"{error!r}\nTo replay: python -m tests.sim {seed}") from error
    finally:
        logging.disable(logging.NOTSET)
    return schedule


def replay(seed):
    name, size, text = seed.split("/")
    run(name, int(size), schedules.parse(text, int(size)))


def exhaustive(name, size, *, preemptions, with_fault):
    """Every schedule with up to so many pre-emptions, and each fault after ``with_fault``."""

    def explore(switches):
        last = switches[-1][0] if switches else 0
        has_more = len(switches) < preemptions or len(switches) <= with_fault
        yield (base := run(name, size, Listed(switches, size=size if has_more else None)))
        if len(switches) <= with_fault:
            for fault in base.other_faults:
                if fault[0] > last:
                    yield run(name, size, Listed(switches, fault))
        if len(switches) < preemptions:
            for switch in base.other_switches:
                if switch[0] > last:
                    yield from explore([*switches, switch])

    return explore([])


def seeded(name, size, seeds):
    return (run(name, size, Seeded(seed, size)) for seed in seeds)
