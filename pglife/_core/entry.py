"""How ranks agree to enter a scope, or to make a group: either all connect or none does."""

import contextlib
from collections.abc import Callable, Sequence

import attrs

from pglife._core import blame, keys, ops, stopping, voting
from pglife._core.barrier import GO, Barrier, Decide, compare, digest_of, sign, wait
from pglife._core.job import BRIEFLY, Job
from pglife._core.scope import Scope
from pglife._diagnostics import report
from pglife._errors import StageError, UsageError
from pglife._text import shown

LEAVING = "leaving"  # takes the place of a request, at the entry after a scope's last
WITHDRAWN = b"withdrawn"


@attrs.frozen(kw_only=True)
class Decision:
    reuse: bool = False
    stop: int = 0  # the signal


def agree(job: Job, parent: Scope, scope: Scope) -> Decision:
    """Meet the other ranks, which must have the same request."""
    plan, kept = scope.plan, scope.groups.kept()
    barrier, within = Barrier(keys.barrier(plan.key, "entry"), plan.ranks), plan.patience
    # Once all have come here they have left the last stage, whose keys can go with this barrier.
    own, common = parent.take_remains()
    scope.garbage.update(own, common)
    job.check()  # or a rank that has given up one stage would seem to differ from the rest
    # The watcher may have been notified before this rank had the scope open.
    more = [ops.peek(keys.verdict(plan.key))]
    if kept:
        scope.garbage.add(keys.kept(plan.key))
        more.append(ops.claim(keys.kept(plan.key), kept.encode()))
    sides, (verdict, *first_kept) = compare(job, scope, barrier, plan.request, within, *more)
    job.learn(scope, verdict)
    if sides:
        disagree(job, parent, scope, sides)
    job.check()
    objects = kept is None or any(each != kept.encode() for each in first_kept)
    shortage = voting.shortage(job.rank, "" if kept else scope.groups.shortage())

    def meet() -> bytes:
        before = [ops.delete(key) for key in own]
        wish = [*shortage, *(stopping.wish(job) if plan.is_stage else ())]
        if result := sign(
            job, barrier, within, objects=objects, votes=wish, before=before, discard=common
        ):
            return result
        need = barrier.need(parent.plan.space, "enter", parent.counts["enter"])
        kind, _, given = plan.request.partition("(")
        doing = f"entering {kind}({shown(plan.name) * given.startswith(repr(plan.name))})"
        return wait(job, scope, barrier, doing, need, plan.limits(plan.ranks), loops_of=parent)

    result, votes = voting.split(go_ahead(job, scope, barrier, meet))
    if not scope.held:
        scope.garbage.difference_update(own, common, [barrier.first])
    require_headroom(scope, votes)
    if plan.deadline is not None:
        scope.expires = job.clock.monotonic() + plan.deadline
        job.alert()
    return Decision(reuse=result == GO, stop=voting.signal_in(votes))


def require_headroom(scope: Scope, votes: voting.Votes) -> None:
    """Raises on all the ranks that have met, before any has begun to connect."""
    if short := voting.shortages_in(votes):
        scope.raise_held()
        raise UsageError(report.shortage(short))


def disagree(job: Job, parent: Scope, scope: Scope, sides: Sequence[report.Side]) -> None:
    leaver = next((side for side in sides if side.text == LEAVING), None)
    if leaver is None:
        cause = "ranks entered different stages, or gave different options"
        remedy = (
            "Every rank must enter the same stages and groups in the same order, with the same "
            "options. To run one on some ranks only, give them all the same `ranks=[...]`."
        )
        if scope.plan.items is not None:
            remedy = (
                "Every rank must call the same maps, with the same options and the same items in "
                "the same order. Make the list in a stage with `share=True`, or sort and seed it."
            )
        job.fail(scope, report.mismatch(scope.plan.name, cause, sides, remedy))
    else:
        what = "the job" if parent is job.scopes[0] else "it"
        cause = f"rank {leaver.rank} left {what} while others went on to the next stage"
        remedy = "Every rank must enter every stage. Look for a return or exit that only some take."
        job.fail(parent, report.mismatch(parent.plan.name, cause, sides, remedy, leaver.rank))


def abandon(job: Job, parent: Scope, scope: Scope) -> None:
    """This rank's own exception has ended its entry, to which some ranks may never come.

    Ctrl-C finds those that are still before it, and they go on to other code, as this rank will.
    """
    plan = scope.plan
    barrier = Barrier(keys.barrier(plan.key, "entry"), plan.ranks)
    note = ops.append(keys.abandoned(plan.key), f"{digest_of(plan.request)} ".encode())
    with contextlib.suppress(StageError):
        if sides := compare(job, scope, barrier, plan.request, job.grace, note)[0]:
            disagree(job, parent, scope, sides)  # a rank that has left would not acknowledge


def is_passed_over(job: Job, scope: Scope) -> bool:
    """Whether the entry failed because others abandoned a request that was not this rank's."""
    with contextlib.suppress(StageError):
        (found,) = job.call(ops.peek(keys.abandoned(scope.key)), within=job.grace)
        return bool(found) and digest_of(scope.plan.request).encode() not in found
    return False


def go_ahead(job: Job, scope: Scope, barrier: Barrier, meet: Callable[[], bytes]) -> bytes:
    """Run ``meet``, after which the ranks connect. gloo cannot stop waiting for a peer.

    So a rank whose wait is cut short withdraws for all. If it is too late for that, it connects
    like the rest, and its exception is held until it has.
    """
    try:
        result = meet()
    except BaseException as error:
        blame.interrupt(job, scope, error)
        result = WITHDRAWN
        if not (job.failure and job.failure.kind == "lost"):
            with contextlib.suppress(StageError):
                (result,) = job.call(ops.claim(barrier.result, WITHDRAWN), within=BRIEFLY)
        if result == WITHDRAWN:
            raise
        if blame.is_new_error(job, error):
            scope.held = error
        job.withhold()
    if result == WITHDRAWN:
        job.hear(within=job.grace)
        job.check()
    return result


def pool(
    job: Job,
    scope: Scope,
    name: str,
    offer: str,
    decide: Callable[[dict[int, str]], str],
    at_least: float = 0,
) -> str:
    """Just after its entry, all the scope's ranks learn what one decides from their offers."""
    result = gather(job, scope, name, offer, lambda offers: GO + decide(offers).encode(), at_least)
    return result.removeprefix(GO).decode()


def gather(
    job: Job,
    scope: Scope,
    name: str,
    offer: str = "",
    decide: Decide | bytes = GO,
    at_least: float = 0,
) -> bytes:
    """All the scope's ranks meet outside its body. Then either all connect or none does."""
    plan = scope.plan
    barrier = Barrier(keys.barrier(plan.key, name), plan.ranks, decide)
    scope.garbage.update(barrier.keys(job.rank))

    def meet() -> bytes:
        limits = [(max(seconds, at_least), ranks) for seconds, ranks in plan.limits(plan.ranks)]
        result = sign(job, barrier, max(plan.timeout, job.grace), offer)
        return result or wait(job, scope, barrier, name, None, limits)

    return go_ahead(job, scope, barrier, meet)
