"""A scope's life in the store: enter, vote, acknowledge a failure, leave."""

import contextlib
import math
import time

from pglife._control import report, steps, survey
from pglife._control.job import BRIEFLY, SUCCESS, Job, Scope, Waiting
from pglife._control.meeting import (
    GO,
    Meeting,
    arrive,
    await_result,
    compare,
    patience,
    waiting,
)
from pglife._control.snapshot import FINISHED, Detail
from pglife._errors import StageError
from pglife._store import wire

_LEAVING = "leaving"
_RETRY, _RAISE, _AWAY = b"retry", b"raise", b"away"


def next_key(parent: Scope) -> str:
    """The key of the next scope inside ``parent``. It counts, so names never reach the store."""
    return f"{parent.space}.{parent.count('enter')}"


def enter(job: Job, parent: Scope, scope: Scope, request: str, willing: bool = False) -> bool:
    """Meet the other ranks with the same ``request``. Returns whether all were ``willing``."""
    meeting, within = Meeting(f"{scope.key}/entry", scope.ranks), patience(scope)
    # Once all have come here they have left the last stage, whose keys can go with this meeting.
    own, common = parent.take_remains()
    scope.litter.update(meeting.keys(), own, common)
    # The bells may have rung before this rank had the scope open.
    if sides := compare(job, meeting.key, request, within, news_of=scope):
        _disagree(job, parent, scope, *sides)
    job.check()

    def wait() -> bytes:
        need = meeting.need(parent.space, "enter", parent.counts["enter"])
        nudge = steps.notice_breaks(job, parent, meeting)
        doing = f"entering {request.partition(',')[0].removesuffix(')')})"
        return await_result(job, scope, meeting, doing, need, within, meanwhile=nudge)

    result = arrive(job, meeting, within, objects=not willing, first=own, discard=common)
    result = steps.wait_or_withdraw(job, meeting, lambda: result or wait())
    scope.litter.difference_update(own, common)
    if scope.deadline is not None:
        scope.expires = time.monotonic() + scope.deadline
        job.alert()
    return result == GO


def _disagree(job: Job, parent: Scope, scope: Scope, *sides: report.Side) -> None:
    leaver = next((side for side in sides if side.text == _LEAVING), None)
    if leaver is None:
        cause = "ranks entered different stages, or gave different options"
        remedy = (
            "Every rank must enter the same stages and groups in the same order, with the same "
            "options. To run one on some ranks only, give them all the same `ranks=[...]`."
        )
        job.fail(scope, report.mismatch(scope.name, cause, sides, remedy))
    else:
        what = "the job" if parent is job.scopes[0] else "it"
        cause = f"rank {leaver.rank} left {what} while others went on to the next stage"
        remedy = "Every rank must enter every stage. Look for a return or exit that only some take."
        job.fail(parent, report.mismatch(parent.name, cause, sides, remedy, leaver.rank))
    job.check()


def vote(job: Job, scope: Scope, *, timed: bool = True) -> int:
    """Say that this rank has finished, and wait for all. Returns the last rank to finish."""
    meeting = Meeting(f"{scope.key}/exit", scope.ranks)
    within = patience(scope) if timed else math.inf
    job.check()
    for loop in list(scope.loops):
        loop.stop("left the loop", within)
    scope.count("exit")
    verdict = arrive(job, meeting, within, decide=SUCCESS + b"%d" % job.rank)
    if verdict is None:
        need = meeting.need(scope.key, "exit", 1)
        try:
            if scope.members:
                # Leaving takes the place of the next entry, where it meets any rank that goes on.
                slot = f"{scope.space}.{scope.counts['enter'] + 1}/entry"
                scope.litter.add(f"{slot}/first")
                if sides := compare(job, slot, _LEAVING, within):
                    _disagree(job, scope, scope, *sides)
            verdict = await_result(job, scope, meeting, FINISHED, need, within, timed=scope.members)
        except StageError:
            # A scope that had succeeded before an outer one failed has succeeded on every rank.
            outer = job.outer_failure(scope)
            verdict = job.fail(scope, outer, BRIEFLY) if outer else b""
            if not verdict.startswith(SUCCESS):
                raise
            job.withhold()
    if not verdict.startswith(SUCCESS):
        job.learn(scope, verdict)
        job.check()
    return int(verdict.removeprefix(SUCCESS))


def acknowledge(job: Job, scope: Scope, *, retry: bool, within: float) -> tuple[bool, bool]:
    """After a failure and this rank's teardown, wait for the others' for ``within`` seconds.

    Returns whether they all came, and whether they all voted to retry.
    """
    meeting = _acknowledgements(scope)
    if job.outer_failure(scope):
        return False, False  # some ranks may never have entered; the outer scope waits for them
    try:
        result = arrive(job, meeting, max(within, BRIEFLY), "y" * retry, _count_votes)
        if result is None:
            what = Waiting(doing="waiting for the others after a failure")
            with waiting(job, what), job.reaching_store(within):
                result = job.store.wait(meeting.result, within, lambda: job.outer_failure(scope))
        if result is None:
            (result,) = job.call(wire.claim(meeting.result, _AWAY), within=BRIEFLY)
    except StageError:
        return False, False
    return result != _AWAY, result == _RETRY and not job.outer_failure(scope)


def _count_votes(offers: dict[int, str]) -> bytes:
    return _RETRY if all(offers.values()) else _RAISE


def _acknowledgements(scope: Scope) -> Meeting:
    return Meeting(f"{scope.key}/ack", scope.ranks)


def _departures(scope: Scope) -> Meeting:
    return Meeting(f"{scope.key}/left", scope.ranks)


def _last_keys(scope: Scope) -> list[str]:
    """The keys that are read to the very end."""
    keys = Meeting(f"{scope.key}/exit", scope.ranks).keys()[1:] + _departures(scope).keys()[1:]
    return keys + _acknowledgements(scope).keys()[1:] if scope.failed.is_set() else keys


def leave(job: Job, parent: Scope, scope: Scope, *, settled: bool, shared: list[str]) -> None:
    """See to the scope's keys. ``settled``: every rank has finished, or acknowledged."""
    job.pop(scope)
    scope.litter.update(*scope.take_remains())
    last = _last_keys(scope) + shared
    if not settled:
        parent.litter.update(scope.litter, last)  # by the parent's end, nobody is left in here
        return
    if not (shared or scope.failure):
        parent.remains = list(scope.litter), last
        return
    # A result or a report can be large, so the last to leave deletes it now. The stage's outcome
    # stands; if the store has gone, the next call says so.
    with contextlib.suppress(StageError):
        within = max(patience(scope), job.grace)
        arrive(job, _departures(scope), within, first=list(scope.litter), discard=last)


def sign_for_lost(job: Job, root: Scope, rank: int) -> None:
    """Acknowledge and leave in a dead rank's name, so that nobody waits for it."""
    arrive(job, _acknowledgements(root), BRIEFLY, "", _count_votes, rank=rank)
    arrive(job, _departures(root), BRIEFLY, "", lambda _: GO, rank=rank)


def leave_job(job: Job, root: Scope, *, settled: bool) -> bool:
    """Rank 0 leaves last, for its store may be the job's. Returns whether it saw all leave."""
    meeting, key = _departures(root), job.key
    root.litter.update(*root.take_remains())
    own = (
        [*root.litter, survey.bell(key, job.rank), survey.answer(key, job.rank)] if settled else []
    )
    within = (job.grace if root.failure else max(root.timeout, job.grace)) if settled else BRIEFLY
    with contextlib.suppress(StageError), job.reaching_store(within):
        gone = arrive(job, meeting, within, "", lambda _: GO, first=own)
        return job.rank == 0 and bool(gone or job.store.wait(meeting.result, within))
    return False


def sweep(job: Job, root: Scope) -> None:
    """Delete the world's last keys from a store that outlives it."""
    questions = [survey.question(job.key, detail) for detail in Detail]
    keys = [*job.session.keys(), *_last_keys(root), *_acknowledgements(root).keys(), *questions]
    with contextlib.suppress(StageError):
        job.call(*map(wire.delete, keys), within=BRIEFLY)
