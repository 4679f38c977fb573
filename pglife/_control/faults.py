"""Errors of queued work, which no call raises: the backend only notes them, or nothing does."""

import time

import attrs

from pglife._control import failure
from pglife._control.job import BRIEFLY, Job, Scope
from pglife._control.meeting import expire
from pglife._text import duration
from pglife._torch.adapters.base import Fault
from pglife._torch.lanes import Lane
from pglife._torch.traffic import Wait


def find(job: Job, wait: Wait | None = None) -> tuple[Scope, Lane, Fault] | None:
    """``wait`` is that of the user's thread."""
    for scope in job.scopes:
        for lane in scope.groups.lanes:
            if fault := lane.fault() or _late_launch(lane, wait):
                scope.groups.is_spoilt = True
                return scope, lane, fault
    return None


def _late_launch(lane: Lane, wait: Wait | None) -> Fault | None:
    """No watchdog times a connect, and a barrier blocks before there is any work to time."""
    if not (wait and wait.is_launch and wait.operation and wait.operation.ledger is lane):
        return None
    is_timed = wait.connecting or (lane.queued and not lane.adapter.has_watchdog)
    if not is_timed or time.monotonic() - wait.began <= lane.timeout:
        return None
    return Fault(timed_out=True, op="connecting" if wait.connecting else wait.operation.op)


def declare(job: Job, scope: Scope, lane: Lane, fault: Fault) -> None:
    """Blocks for a moment: a broken connection is a victim's error, unless no culprit is found."""
    if fault.timed_out:
        expire(job, scope, f"rank {job.rank} waited {duration(lane.timeout)} in {fault.op}")
    elif not scope.failed.wait(2 * BRIEFLY):
        # The peer may have aborted this group over a failure in a stage inside.
        cause = job.failure or failure.raised(
            lane.describe(fault), scope.name, job.rank, str(job.members[job.rank])
        )
        job.fail(scope, attrs.evolve(cause, origin=0), BRIEFLY)
