"""Shutting a device's group down, which may wait for its peers, and for graphs that captured it."""

import gc
import logging
import time
from collections.abc import Callable

from pglife._os.alarm import Alarm
from pglife._os.threads import Thread, in_background
from pglife._text import duration
from pglife._timing import timing
from pglife._torch.aborts.draining import Draining, devices_of
from pglife._torch.following import graphs
from pglife._torch.following.lanes import Lane
from pglife._torch.following.recorder import Reading

logger = logging.getLogger("pglife")


_held: dict[Thread, tuple[Lane, float]] = {}


def await_work(lane: Lane, patience: float) -> None:
    """A shutdown waits for the group's work too, but cannot be aborted if that never finishes."""
    if lane.device is None or not lane.operations():
        return
    deadline = time.monotonic() + patience
    with Draining(devices_of([lane])) as draining:
        while not (draining.has_drained(timing.poll) or lane.is_broken):
            if time.monotonic() > deadline or not lane.may_have_work(Reading()):
                return


def shut_down(lane: Lane, shutdown: Callable[[], None], patience: float, grace: float) -> None:
    """Wait ``patience`` seconds, then go on: the stage's work is done, and must not be lost."""
    errors: list[Exception] = []

    def run() -> None:
        try:
            assert lane.device is not None
            lane.adapter.shut_down(shutdown, lane.device)
        except Exception as error:
            errors.append(error)

    limit = lane.timeout + grace
    with Alarm(patience + limit, lane.stuck("the shutdown of", patience + limit)):
        deadline = time.monotonic() + patience
        if thread := in_background("shutdown", run):
            _held[thread] = lane, limit
            thread.join(min(patience, timing.quick_shutdown))
            if thread.is_alive():
                gc.collect()  # a graph that is garbage holds it too
            while thread.is_alive() and time.monotonic() < deadline:
                if lane.is_broken:  # it waits for peers, which have `grace` to abort theirs
                    deadline = min(deadline, time.monotonic() + grace + timing.quick_shutdown)
                thread.join(timing.poll)
    for each in [each for each in _held if not each.is_alive()]:
        del _held[each]
    if errors:
        raise errors.pop()
    if thread in _held and lane.was_captured:
        logger.warning(
            "pglife: rank %d goes on, although its %s group has not shut down after %s. A graph "
            "that captured the group keeps it and its memory. Delete such graphs inside the stage.",
            *(lane.ranks[lane.rank], lane.adapter.title, duration(patience)),
        )


def is_held(lane: Lane) -> bool:
    return any(each is lane for each, _ in list(_held.values()))


def before_exit() -> None:
    """A thread that returns from torch while Python exits aborts the process, so none may."""
    for thread, (lane, limit) in list(_held.items()):
        if thread.is_alive():
            graphs.leak_all(lane.adapter.device_type or "")
            thread.join(timing.quick_shutdown if lane.was_captured else timing.shutdown_at_exit)
        if thread.is_alive():
            Alarm(limit, lane.stuck("the shutdown of", limit))
