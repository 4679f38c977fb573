"""Shutting a device's group down, which blocks for as long as a graph that captured it lives."""

import gc
import logging
import threading
import time
from collections.abc import Callable

from pglife._text import duration
from pglife._timing import timing
from pglife._torch import graphs
from pglife._torch.alarm import Alarm
from pglife._torch.lanes import Lane
from pglife._torch.threads import in_background

logger = logging.getLogger("pglife")


_held: dict[threading.Thread, tuple[Lane, float]] = {}


def shut_down(lane: Lane, shutdown: Callable[[], None], patience: float, grace: float) -> None:
    """Wait ``patience`` seconds, then go on: the stage's work is done, and must not be lost."""
    errors: list[Exception] = []

    def run(_: object) -> None:
        try:
            assert lane.device is not None
            lane.adapter.shut_down(shutdown, lane.device)
        except Exception as error:
            errors.append(error)

    limit = lane.timeout + grace
    with Alarm(patience + limit, lane.stuck("the shutdown of", patience + limit)):
        deadline = time.monotonic() + patience
        if thread := in_background("shutdown", run, None):
            _held[thread] = lane, limit
            thread.join(min(patience, timing.quick_shutdown))
            if thread.is_alive():
                gc.collect()  # a graph that is garbage holds it too
                thread.join(max(0, deadline - time.monotonic()))
    for each in [each for each in _held if not each.is_alive()]:
        del _held[each]
    if errors:
        raise errors.pop()
    if thread in _held:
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
            graphs.keep_for_ever(lane.adapter.device_type or "")
            thread.join(timing.quick_shutdown)
        if thread.is_alive():
            Alarm(limit, lane.stuck("the shutdown of", limit))
