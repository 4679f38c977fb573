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

# These signals come from the item's own timer, or from the death of its loader's worker.
_ABOUT_THE_ITEM = "SIGALRM", "SIGCHLD"


class ItemRunner(Protocol):
    """Runs the items that this rank's team takes."""

    def run(self, index: int, /) -> bool:
        """Run the item's stage, and return whether it was skipped."""

    def note_failure(self, index: int, cause: Failure, /) -> None: ...


def work_through(job: Job, scope: Scope, runner: ItemRunner) -> None:
    """Take and run items until none is left. This is the body of a map's own stage.

    The failure of an item is noted, and any other failure is the map's.
    """
    is_first = job.rank == scope.plan.members[0]
    if is_first:
        scope.written_keys.update(keys.tally(scope.key, name) for name in COUNTS)
    cause = None
    while True:
        index = _take(job, scope, after_failure=cause is not None)
        if index >= (scope.plan.items or 0):
            return
        try:
            outcome = "skipped" if runner.run(index) else "done"
            cause = None
        except Stopped:
            raise
        except BaseException as error:
            cause = _of_the_item(job, scope, error)
            if cause is None:
                _end_the_map(job, scope, error)
                raise
            outcome = "failed"
            runner.note_failure(index, cause)
        if is_first:
            if cause:
                logger.warning("pglife: %s; the other items go on.", cause.headline)
            job.listener.counted(scope, _count(job, scope, outcome))


def _take(job: Job, scope: Scope, *, after_failure: bool) -> int:
    """Return the index of the team's next item, which is past the end if there is none."""
    plan = scope.plan
    if after_failure:  # A member may still be at work, and would hold up the next item.
        steps.tell(job, scope, "item", "waiting for its team")
    job.check()
    taken = []
    if job.rank == plan.members[0]:
        taken = job.call(ops.add(keys.tally(scope.key, "taken")), within=plan.timeout)
    (count,) = steps.tell(job, scope, "item", "taking an item", list(map(str, taken)))
    return int(count) - 1


def _of_the_item(job: Job, scope: Scope, error: BaseException) -> Failure | None:
    """Return the item's failure, or None for Ctrl-C, an exit, or a signal handler's exception."""
    cause = cause_of(error)
    signal = signal_behind(error)
    if not (isinstance(error, Exception) and cause and keys.is_inside(cause.through, scope.key)):
        return None
    is_the_items = signal is None or signal_name(signal) in _ABOUT_THE_ITEM
    return cause if is_the_items and not job.failure else None


def _end_the_map(job: Job, scope: Scope, error: BaseException) -> None:
    """Fail the map over a clean exit, which would otherwise show only once all else was done."""
    if isinstance(error, SystemExit) and blame.is_success(error):
        how = "It called sys.exit() in an item, so the map cannot give every result."
        job.fail(scope, report.left(scope.plan.name, job.rank, job.who, how, scope.plan.ranks))


def _count(job: Job, scope: Scope, outcome: str) -> Tally:
    """Count an item's outcome, and return the tally of all teams."""
    added = ops.add(keys.tally(scope.key, outcome))
    _, *counts = job.call(added, *_peeks(scope.key), within=scope.plan.timeout)
    return Tally.of(scope.plan.items or 0, counts)


def tally(store: Store, scope: str, items: int, within: float) -> Tally:
    """Read a map's tally, on any thread or from outside the job."""
    return Tally.of(items, store.call(*_peeks(scope), within=within))


def _peeks(scope: str) -> list[ops.Op]:
    return [ops.peek(keys.tally(scope, name)) for name in COUNTS]
