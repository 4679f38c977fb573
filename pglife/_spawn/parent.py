"""``pglife.spawn``: the parent's side."""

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
from pglife._options import options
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


@handling.following()
@handlers.deferring
def spawn(
    fn: Callable[..., R],
    nprocs: int,
    *,
    args: Iterable[Any] = (),
    timeout: options.Duration | None = None,
    deadline: options.Duration | None = None,
) -> list[R]:
    """Run ``fn(*args)`` on ``nprocs`` new local ranks, in a world of their own.

    Blocks, then returns the results by rank or raises the root cause. ``timeout`` is the world's.
    ``deadline`` bounds the whole call, start-up included. No process is left behind.

    ``fn``, ``args`` and the results are pickled. A lambda, or a function from a notebook's cell,
    needs cloudpickle. A script must guard its call with ``if __name__ == "__main__":``.
    """
    options.plain_function(fn, "pglife.spawn")
    size = options.whole(nprocs, "nprocs", 1)
    seconds = options.optional_seconds(timeout, "timeout")
    limit = options.optional_seconds(deadline, "deadline") or math.inf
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
    began, patience = time.monotonic(), 0.0
    children = Children(child.__name__, size)
    try:
        order = {"timeout": seconds, "preparation": _preparation(payload)}
        outcomes = _collect(children, order, payload, began + limit)
        if len(outcomes) < size and not any(each.failure for each in outcomes.values()):
            raise _overdue(children, limit).error()
        patience = min(GRACE, began + limit - time.monotonic()) if len(outcomes) == size else 0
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
    """What ``multiprocessing`` would tell a child, so that it can import what we can."""
    data: Message = {
        "sys_path": [p or os.getcwd() for p in map(str, sys.path)],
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
class _Outcome:
    rank: int
    data: bytes = b""  # the pickled result, or exception
    failure: Failure | None = None
    died: bool = False
    signal: int = 0  # that has stopped it


def _collect(
    children: Children, order: Message, payload: bytes, deadline: float
) -> dict[int, _Outcome]:
    outcomes: dict[int, _Outcome] = {}  # in order of arrival
    met: set[int] = set()
    while len(outcomes) < len(children.processes) and time.monotonic() < deadline:
        handlers.checkpoint()
        for rank, message, data in children.listen(deadline - time.monotonic()):
            if rank in outcomes:
                continue
            if message is None:
                ended = children.processes[rank]
                who = f"rank {rank} ({socket.gethostname()}, pid {ended.pid})"
                why = f"it {describe_exit(ended.returncode)}"
                outcomes[rank] = _Outcome(
                    rank, b"", report.lost("world", [rank], who, why, 0), True
                )
            elif message["event"] == "ready":
                with contextlib.suppress(OSError):
                    children.channels[rank].send(order, payload)
            elif message["event"] == "met":
                met.add(rank)
            else:
                failure = message["failure"] and Failure.decode(message["failure"])
                outcomes[rank] = _Outcome(rank, data, failure, signal=message.get("signal", 0))
            if (outcome := outcomes.get(rank)) and outcome.failure:
                # Ranks that have met stop each other, and one may be writing a checkpoint.
                wait = 0 if rank not in met else GRACE if outcome.died else 2
                deadline = min(deadline, time.monotonic() + wait)
    return outcomes


def _root_cause(failed: list[_Outcome]) -> BaseException:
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
                    error.__cause__ = failure.error()  # which holds the rank and its traceback
                    failure.tag(error)
                    return error
    return failure.error()


def _overdue(children: Children, limit: float) -> Failure:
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
