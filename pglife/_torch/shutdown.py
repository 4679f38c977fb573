"""Shuts a device's group down, which may wait for its peers and for a graph that has no reset."""

import gc
import logging
import time
from collections.abc import Callable

from pglife._os.alarm import Alarm
from pglife._os.threads import Thread, ThreadCall
from pglife._text import duration
from pglife._timing import timing
from pglife._torch.aborts.draining import Draining, devices_of
from pglife._torch.following import graphs
from pglife._torch.following.lanes import Lane
from pglife._torch.following.recorder import Reading

logger = logging.getLogger("pglife")


# Each thread that is still shutting a lane down is here, with the seconds that it gets at the exit.
_unfinished: dict[Thread, tuple[Lane, float]] = {}


def await_work(lane: Lane, patience: float) -> None:
    """Wait at most ``patience`` seconds for the lane's queued work, ahead of its shutdown.

    A shutdown waits for that work too, but cannot be aborted if the work never finishes.
    """
    if lane.device is None or not lane.operations():
        return
    deadline = time.monotonic() + patience
    with Draining(devices_of([lane])) as draining:
        while not (draining.has_drained(timing.poll) or lane.is_broken):
            if time.monotonic() > deadline or not lane.may_have_work(Reading()):
                return


def shut_down(lane: Lane, shutdown: Callable[[], None], patience: float, grace: float) -> None:
    """Run ``shutdown`` on a thread, and wait at most ``patience`` seconds for it.

    After that the rank goes on, because the stage's work is done and must not be lost.
    """

    def run() -> None:
        assert lane.device is not None
        lane.adapter.shut_down(shutdown, lane.device)

    call = ThreadCall("shutdown", run)
    limit = lane.timeout + grace
    with Alarm(patience + limit, lane.stuck("the shutdown of", patience + limit)):
        deadline = time.monotonic() + patience
        graphs.reset_all(lane.graphs)
        call.start_or_run()
        if thread := call.thread:
            _unfinished[thread] = lane, limit
            thread.join(min(patience, timing.quick_shutdown))
            if thread.is_alive():
                gc.collect()  # A graph that is only waiting to be collected holds the group too.
            while thread.is_alive() and time.monotonic() < deadline:
                # The shutdown waits for peers, which have `grace` to abort their groups.
                if lane.is_broken:
                    deadline = min(deadline, time.monotonic() + grace + timing.quick_shutdown)
                thread.join(timing.poll)
    for each in [each for each in _unfinished if not each.is_alive()]:
        del _unfinished[each]
    if call.is_done():
        call.result()  # This raises the shutdown's error, if it had one.
    if call.thread in _unfinished and lane.was_captured:
        logger.warning(
            "pglife: rank %d goes on, although its %s group has not shut down after %s. A graph "
            "that captured the group keeps it and its memory. Delete such graphs inside the stage.",
            *(lane.ranks[lane.rank], lane.adapter.title, duration(patience)),
        )


def is_held(lane: Lane) -> bool:
    """Return whether a thread may still be shutting this lane down."""
    return any(each is lane for each, _ in list(_unfinished.values()))


def before_exit() -> None:
    """Wait for the shutdowns that still run, and set an alarm for any that does not end.

    A thread that returns from torch while Python exits aborts the process, so none may.
    """
    for thread, (lane, limit) in list(_unfinished.items()):
        if thread.is_alive():
            graphs.leak_all(lane.adapter.device_type or "")
            thread.join(timing.quick_shutdown if lane.was_captured else timing.shutdown_at_exit)
        if thread.is_alive():
            Alarm(limit, lane.stuck("the shutdown of", limit))
