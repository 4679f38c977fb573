"""What the liveness thread does about deaths and the clock. Each of its store calls is brief."""

import contextlib
from collections.abc import Sequence

from pglife._core import keys, leaving, ops, parting, stopping
from pglife._core.job import BRIEFLY, Job
from pglife._core.ports import StoreLost, StoreSilent
from pglife._core.scope import Phase, Scope
from pglife._core.survey import ask, pass_deadline
from pglife._diagnostics import report
from pglife._diagnostics.clues import Clues
from pglife._diagnostics.failure import Failure
from pglife._diagnostics.rank_snapshot import Detail
from pglife._errors import StageError, signal_name
from pglife._timing import timing


def report_loss(job: Job, ranks: Sequence[int], who: str, why: str, reason: Failure | None) -> bool:
    """Fail the job because these ranks are gone. Return False if the call has to be repeated.

    ``reason`` is what the first of them said before it went, if it said anything.
    """
    if not job.policy.leaves_together:
        ranks = parting.without_farewell(job, ranks)
    scopes = job.scopes
    if not (ranks and scopes):
        return True
    has_store = bool(0 not in ranks or job.launchers_store)
    if has_store and not (reason or _has_heard_the_end(job, scopes[0])):
        return False
    reporter = next(rank for rank in range(job.size) if rank not in ranks)
    stage = job.stage_of(ranks[0])
    signal = job.killer_of(ranks[0])
    others = job.posted()
    if has_store and signal_name(signal) == "SIGABRT" and not (reason or job.failure):
        living = [rank for rank in range(job.size) if rank not in ranks]
        with contextlib.suppress(StoreLost):
            others = ask(job, living, Detail.PLACE, timing.death_answers)
    may_be_abort = not signal or signal_name(signal) == "SIGABRT"
    clues = _last_clues(job, ranks[0]) if has_store and others and may_be_abort else None
    lost = report.lost(stage, ranks, who, why, reporter, signal, others, clues)
    lost = reason or lost.with_evidence(job.history.last_words_of(ranks[0], signal))
    if not has_store:
        job.abandon(lost)  # The store's sockets may live on in that rank's forked workers.
        return True
    job.fail(scopes[0], lost, 2 * BRIEFLY)
    with contextlib.suppress(StageError):
        for rank in ranks:
            leaving.sign_for_lost(job, scopes[0], rank)
    return True


def _last_clues(job: Job, rank: int) -> Clues | None:
    """Return what a lost rank had put in the store, if anything."""
    with contextlib.suppress(StoreLost):
        key = keys.clues(job.key, rank)
        (data,) = job.store.call(ops.peek(key), within=timing.death_answers)
        return Clues.decode(data) if data else None
    return None


def _has_heard_the_end(job: Job, root: Scope) -> bool:
    """Read the world's verdict if this rank has finished, and return False if the store is silent.

    Another rank may have left rightly by then, and only the verdict tells.
    """
    if root.counts.get("exit") and job.policy.leaves_together and not root.verdict:
        try:
            job.learn(root, job.store.call(ops.peek(keys.verdict(root.key)), within=BRIEFLY / 2)[0])
        except StoreLost as error:
            return not isinstance(error, StoreSilent)
    return True


def timed(job: Job) -> list[Scope]:
    """Return the scopes whose deadline still counts."""
    return [s for s in job.scopes if s.phase < Phase.DECIDED and not (s.verdict or job.failure)]


def tend(job: Job) -> None:
    """Tell the other ranks of a request to stop or of a ``break``, and enforce deadlines."""
    stopping.spread(job)
    for scope in timed(job):
        late = job.clock.monotonic() - scope.expires
        if late >= 0 and not job.failure and (late > job.pause or not _is_paused(job)):
            pass_deadline(job, scope, BRIEFLY)
        for loop in list(scope.loops):
            if loop.left:
                loop.tell_others()


def _is_paused(job: Job) -> bool:
    """Return whether the store is silent.

    A stage can then fail, and be retried, only once it wakes.
    """
    try:
        job.store.call(ops.ping(), within=BRIEFLY / 2)
    except StoreLost as error:
        return isinstance(error, StoreSilent)
    return False
