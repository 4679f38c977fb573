"""``pglife.spawn``, as it runs in the calling process. ``child.py`` is the ranks' side.

The parent is no rank. It starts them, sends each the function, and collects their outcomes.
"""

import contextlib
import math
import os
import pickle
import socket
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import attrs

from pglife._core import ops, survey
from pglife._core.keys import INVITATION
from pglife._core.ports import StoreLost
from pglife._diagnostics import report
from pglife._diagnostics.failure import Failure
from pglife._diagnostics.rank_snapshot import Detail, Snapshot
from pglife._errors import Stopped, UsageError
from pglife._options import validation
from pglife._os import handlers
from pglife._os.processes import describe_exit
from pglife._rendezvous.roster import Invitation
from pglife._spawn import child
from pglife._spawn.children import Children, Message
from pglife._store import clients
from pglife._text import duration, one_line, shown
from pglife._timing import timing
from pglife._torch.patching import handling
from pglife._world.opening import GRACE

R = TypeVar("R")

_AFTER_AN_EXCEPTION = 2.0  # seconds for the other ranks to report, once one has reported a failure


@handling.following()
@handlers.deferring
def spawn(
    fn: Callable[..., R],
    nprocs: int,
    *,
    args: Iterable[Any] = (),
    timeout: validation.Duration | None = None,
    deadline: validation.Duration | None = None,
) -> list[R]:
    """Run ``fn(*args)`` on ``nprocs`` new local ranks, in a world of their own.

    This blocks, then returns the results by rank or raises the root cause. ``timeout`` is the
    world's. ``deadline`` bounds the whole call, start-up included. No process is left behind.

    ``fn``, ``args`` and the results are pickled. A lambda, or a function from a notebook's cell,
    needs cloudpickle. A script must guard its call with ``if __name__ == "__main__":``.
    """
    validation.plain_function(fn, "pglife.spawn")
    size = validation.whole(nprocs, "nprocs", 1)
    seconds = validation.optional_seconds(timeout, "timeout")
    limit = validation.optional_seconds(deadline, "deadline") or math.inf
    if isinstance(args, (str, bytes)) or not isinstance(args, (tuple, list)):
        raise UsageError(
            f"args={shown(args)} is not a tuple. Write args=(value,) for one argument."
        )
    if child.importing_main:
        raise UsageError(
            "pglife.spawn() was called while a spawned rank imported the script, which would "
            'start ranks without end. Put the call under `if __name__ == "__main__":`.'
        )
    payload = child.dumps((fn, tuple(args)), "the function and its arguments")
    ends_at = time.monotonic() + limit
    patience = 0.0  # how long the ranks get to exit by themselves
    children = Children(child.__name__, size)
    try:
        children.guard()
        order = {"timeout": seconds, "preparation": _preparation(payload)}
        outcomes = _collect(children, order, payload, ends_at)
        if len(outcomes) < size and not any(each.failure for each in outcomes.values()):
            raise _overdue(children, limit).error()
        if len(outcomes) == size:
            patience = min(GRACE, ends_at - time.monotonic())
    except KeyboardInterrupt:
        patience = timing.own_interrupt
        raise
    finally:
        children.close(patience)
    if failed := [each for each in outcomes.values() if each.failure]:
        raise _root_cause(failed)
    if signal := max(each.signal for each in outcomes.values()):
        raise Stopped(signal)
    return [pickle.loads(outcomes[rank].data) for rank in range(size)]


def _preparation(payload: bytes) -> Message:
    """Return what ``multiprocessing`` tells a child, so that it can import what the parent can."""
    data: Message = {
        "sys_path": [entry or os.getcwd() for entry in map(str, sys.path)],
        "sys_argv": sys.argv,
    }
    main = sys.modules["__main__"]
    if b"__main__" in payload or b"__mp_main__" in payload:
        if name := getattr(main.__spec__, "name", None):
            data["init_main_from_name"] = name
        elif os.path.isfile(path := getattr(main, "__file__", "")):
            data["init_main_from_path"] = os.path.abspath(path)
    return data


@attrs.frozen
class _RankOutcome:
    """How one rank has ended."""

    rank: int
    data: bytes = b""  # the pickled result, or exception
    failure: Failure | None = None
    died: bool = False
    signal: int = 0  # the signal that has stopped the rank, if one has


def _collect(
    children: Children, order: Message, payload: bytes, deadline: float
) -> dict[int, _RankOutcome]:
    """Send each rank its work, and return the ranks' outcomes in order of arrival.

    Some are missing if the ``deadline`` passes first. A failure brings the deadline forward.
    """
    outcomes: dict[int, _RankOutcome] = {}  # in order of arrival
    met: set[int] = set()
    while len(outcomes) < len(children.processes) and time.monotonic() < deadline:
        handlers.checkpoint()
        for rank, message, data in children.listen(deadline - time.monotonic()):
            if rank in outcomes:
                continue
            if message is None:
                outcomes[rank] = _death_of(children, rank)
            elif message["event"] == "ready":
                with contextlib.suppress(OSError):
                    children.channels[rank].send(order, payload)
            elif message["event"] == "met":
                met.add(rank)
            else:
                failure = message["failure"] and Failure.decode(message["failure"])
                outcomes[rank] = _RankOutcome(rank, data, failure, signal=message.get("signal", 0))
            if (outcome := outcomes.get(rank)) and outcome.failure:
                # Ranks that have met stop each other, and one may be writing a checkpoint.
                if rank not in met:
                    wait = 0.0
                elif outcome.died:
                    wait = GRACE
                else:
                    wait = _AFTER_AN_EXCEPTION
                deadline = min(deadline, time.monotonic() + wait)
    return outcomes


def _death_of(children: Children, rank: int) -> _RankOutcome:
    """Return the outcome of a rank that has ended without a report."""
    ended = children.processes[rank]
    who = f"rank {rank} ({socket.gethostname()}, pid {ended.pid})"
    why = f"it {describe_exit(ended.returncode)}"
    return _RankOutcome(rank, failure=report.lost("world", [rank], who, why, 0), died=True)


def _root_cause(failed: list[_RankOutcome]) -> BaseException:
    """Return the exception to raise, which is the culprit's own if that can be unpickled."""
    failure = next((each.failure for each in failed if not each.died), failed[0].failure)
    assert failure is not None
    for each in failed:
        if each.died and each.failure and each.rank in failure.ranks and failure.kind == "lost":
            # Only the parent knows how it died, and only the others know in which stage.
            text = each.failure.report.replace(shown("world"), shown(failure.stage), 1)
            return attrs.evolve(failure, report=text).error()
        if failure.kind == "raised" and failure.ranks == (each.rank,) and each.data:
            with contextlib.suppress(Exception):
                error = pickle.loads(each.data)
                if isinstance(error, Exception):
                    error.__cause__ = failure.error()  # This holds the rank and its traceback.
                    failure.tag(error)
                    return error
    return failure.error()


def _overdue(children: Children, limit: float) -> Failure:
    """Return the failure for a missed deadline, with the place of each rank that answers."""
    ranks = range(len(children.processes))
    snapshots: dict[int, Snapshot] = {}
    if address := children.address():
        with contextlib.closing(clients.client(address)) as store, contextlib.suppress(StoreLost):
            if invitation := store.ask(ops.peek(INVITATION), 0.3):
                world = Invitation.decode(invitation).key
                snapshots = survey.survey(
                    store, time, world, ranks, Detail.PLACE, 0.3, patience=0.3
                )
    stage = next((one_line(each.stages[-1].name) for each in snapshots.values()), "world")
    cause = f"the deadline of {duration(limit)} for pglife.spawn passed"
    return report.timeout(stage, cause, ranks, snapshots, reporter=0)
