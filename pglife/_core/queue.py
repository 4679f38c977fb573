"""How the teams of a map take its items, and count what becomes of them.

A team's first member adds to one counter, so a team that is free takes the next item, and the cost
of that does not grow with the job.
"""

import logging
from typing import Protocol

from pglife._core import blame, keys, ops, steps
from pglife._core.job import Job
from pglife._core.ports import Store
from pglife._core.scope import Scope
from pglife._diagnostics import report
from pglife._diagnostics.failure import Failure, cause_of
from pglife._diagnostics.tally import COUNTS, Tally
from pglife._errors import Stopped, signal_behind, signal_name

logger = logging.getLogger("pglife")

_ABOUT_THE_ITEM = "SIGALRM", "SIGCHLD"  # a timer of its own, or the death of a loader's worker


class Worker(Protocol):
    def run(self, index: int, /) -> bool:
        """The item's stage. Gives whether it was skipped."""

    def note_failure(self, index: int, cause: Failure, /) -> None: ...


def work_through(job: Job, scope: Scope, worker: Worker) -> None:
    """The body of a map. An item's failure is noted, and any other is the map's."""
    if is_first := job.rank == scope.plan.members[0]:
        scope.garbage.update(keys.tally(scope.key, name) for name in COUNTS)
    cause = None
    while (index := _take(job, scope, after_failure=cause is not None)) < (scope.plan.items or 0):
        try:
            outcome, cause = "skipped" if worker.run(index) else "done", None
        except Stopped:
            raise
        except BaseException as error:
            if not (cause := _of_the_item(job, scope, error)):
                _end_the_map(job, scope, error)
                raise
            outcome = "failed"
            worker.note_failure(index, cause)
        if is_first:
            if cause:
                logger.warning("pglife: %s; the other items go on.", cause.headline)
            job.listener.counted(scope, _count(job, scope, outcome))


def _take(job: Job, scope: Scope, *, after_failure: bool) -> int:
    plan = scope.plan
    if after_failure:  # a member may still be at work, and hold up the next item
        steps.tell(job, scope, "item", "waiting for its team")
    job.check()
    taken = []
    if job.rank == plan.members[0]:
        taken = job.call(ops.add(keys.tally(scope.key, "taken")), within=plan.timeout)
    (count,) = steps.tell(job, scope, "item", "taking an item", list(map(str, taken)))
    return int(count) - 1


def _of_the_item(job: Job, scope: Scope, error: BaseException) -> Failure | None:
    """None for what must end the job: Ctrl-C, an exit, or what a signal's handler has raised."""
    cause, signal = cause_of(error), signal_behind(error)
    if not (isinstance(error, Exception) and cause and keys.is_inside(cause.through, scope.key)):
        return None
    is_the_items = signal is None or signal_name(signal) in _ABOUT_THE_ITEM
    return cause if is_the_items and not job.failure else None


def _end_the_map(job: Job, scope: Scope, error: BaseException) -> None:
    """A clean exit would only be noticed once the other teams had done all the rest."""
    if isinstance(error, SystemExit) and blame.is_success(error):
        how = "It called sys.exit() in an item, so the map cannot give every result."
        job.fail(scope, report.left(scope.plan.name, job.rank, job.who, how, scope.plan.ranks))


def _count(job: Job, scope: Scope, outcome: str) -> Tally:
    added = ops.add(keys.tally(scope.key, outcome))
    _, *counts = job.call(added, *_peeks(scope.key), within=scope.plan.timeout)
    return Tally.of(scope.plan.items or 0, counts)


def tally(store: Store, scope: str, items: int, within: float) -> Tally:
    """On any thread, or from outside the job."""
    return Tally.of(items, store.call(*_peeks(scope), within=within))


def _peeks(scope: str) -> list[ops.Op]:
    return [ops.peek(keys.tally(scope, name)) for name in COUNTS]
