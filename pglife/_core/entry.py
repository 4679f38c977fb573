"""How ranks agree to enter a scope, or to make a group: either all connect or none does.

gloo cannot stop waiting for a peer that never connects. So the ranks first meet in the store, where
a wait can be given up, and compare what they have come for.
"""

import contextlib
from collections.abc import Callable, Sequence

import attrs

from pglife._core import blame, keys, ops, stopping, voting
from pglife._core.barrier import GO, Barrier, Decide, decision_in, sign, wait
from pglife._core.comparing import compare, digest_of
from pglife._core.job import BRIEFLY, Job
from pglife._core.scope import Plan, Scope
from pglife._diagnostics import report
from pglife._errors import StageError, UsageError
from pglife._text import shown

# A rank that leaves a scope gives this as its request for the next entry inside that scope, so that
# it differs from that of any rank which enters a stage instead.
LEAVING = "leaving"
# This is the result of a barrier after which nobody connects, because a rank has given up.
WITHDRAWN = b"withdrawn"


@attrs.frozen(kw_only=True)
class Decision:
    """What the ranks have agreed to do at an entry. By default they make a new group."""

    reuse: bool = False  # Every rank still has the same group from an earlier stage.
    stop: int = 0  # If this is a signal's number, the job stops here.


def barrier_of(plan: Plan) -> Barrier:
    return Barrier(keys.barrier(plan.key, "entry"), plan.ranks)


def agree(job: Job, parent: Scope, scope: Scope) -> Decision:
    """Meet the other ranks at a scope's entry. They must all have the same request."""
    plan = scope.plan
    reusable = scope.groups.reusable_key()
    barrier = barrier_of(plan)
    # Once all have come here they have left the last stage, whose keys can go with this barrier.
    own_keys, common_keys = parent.take_leftover_keys()
    scope.written_keys.update(own_keys, common_keys)
    job.check()  # Otherwise a rank that has given up one stage would seem to differ from the rest.
    has_same_group = _compare_requests(job, parent, scope, reusable)
    shortage = voting.shortage(job.rank, "" if reusable else scope.groups.shortage())

    def meet() -> bytes:
        votes = [*shortage, *(stopping.votes(job) if plan.is_stage else ())]
        result = sign(
            job,
            barrier,
            plan.patience,
            objects=not has_same_group,
            votes=votes,
            before=[ops.delete(key) for key in own_keys],
            discard=common_keys,
        )
        if result:
            return result
        need = barrier.need(parent.plan.space, "enter", parent.counts["enter"])
        limits = plan.limits(plan.ranks)
        return wait(job, scope, barrier, _entering(plan), need, limits, loops_of=parent)

    result, votes = voting.split(go_ahead(job, scope, barrier, meet))
    if not scope.held:
        scope.written_keys.difference_update(own_keys, common_keys, [barrier.first])
    require_headroom(scope, votes)
    if plan.deadline is not None:
        scope.expires = job.clock.monotonic() + plan.deadline
        job.alert()
    return Decision(reuse=result == GO, stop=voting.signal_in(votes))


def _compare_requests(job: Job, parent: Scope, scope: Scope, reusable: str | None) -> bool:
    """Raise if an earlier rank's request differs. Return whether this rank can reuse its group."""
    plan = scope.plan
    # The watcher may have been notified of a verdict before this rank had the scope open.
    requests = [ops.peek(keys.verdict(plan.key))]
    if reusable:
        scope.written_keys.add(keys.reusable_group(plan.key))
        requests.append(ops.claim(keys.reusable_group(plan.key), reusable.encode()))
    key = barrier_of(plan).first
    sides, (verdict, *firsts) = compare(job, scope, key, plan.request, plan.patience, *requests)
    job.learn(scope, verdict)
    if sides:
        disagree(job, parent, scope, sides)
    job.check()
    return reusable is not None and all(each == reusable.encode() for each in firsts)


def _entering(plan: Plan) -> str:
    """Say what a rank is doing while it waits at the entry, without the options."""
    kind, _, arguments = plan.request.partition("(")
    has_name = arguments.startswith(repr(plan.name))
    return f"entering {kind}({shown(plan.name) if has_name else ''})"


def require_headroom(scope: Scope, votes: voting.Votes) -> None:
    """Raise on all ranks, before any has begun to connect, if one lacks descriptors or threads."""
    if shortages := voting.shortages_in(votes):
        scope.raise_held()
        raise UsageError(report.shortage(shortages))


def disagree(job: Job, parent: Scope, scope: Scope, sides: Sequence[report.Side]) -> None:
    """Fail the scope over requests that differ, or its parent if one rank was leaving that."""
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
    """Note that this rank's own exception has ended its entry, to which some may never come.

    Ctrl-C also finds ranks that are still before the entry. They go on to other code, as this rank
    will, and ``is_passed_over`` then lets them enter that.
    """
    plan = scope.plan
    note = ops.append(keys.abandoned(plan.key), f"{digest_of(plan.request)} ".encode())
    with contextlib.suppress(StageError):
        sides, _ = compare(job, scope, barrier_of(plan).first, plan.request, job.grace, note)
        if sides:  # A rank that has left would never acknowledge this scope's failure.
            disagree(job, parent, scope, sides)


def is_passed_over(job: Job, scope: Scope) -> bool:
    """Return whether the entry failed because others abandoned a request unlike this rank's."""
    with contextlib.suppress(StageError):
        (found,) = job.call(ops.peek(keys.abandoned(scope.key)), within=job.grace)
        return bool(found) and digest_of(scope.plan.request).encode() not in found
    return False


def go_ahead(job: Job, scope: Scope, barrier: Barrier, meet: Callable[[], bytes]) -> bytes:
    """Run ``meet``, which passes ``barrier``, and return its result. The ranks then connect.

    A rank whose wait is cut short withdraws for all. If it is too late for that, it connects like
    the rest, and its exception is held until it has.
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


def gather(
    job: Job,
    scope: Scope,
    name: str,
    offer: str = "",
    decide: Decide | bytes = GO,
    at_least: float = 0,
) -> str:
    """Meet all the scope's ranks outside its body, and return what one decides from their offers.

    The ranks may connect afterwards. Each waits for ``at_least`` seconds, however short the scope's
    timeout is. ``steps.gather`` does the same for the members inside a body.
    """
    plan = scope.plan
    barrier = Barrier(keys.barrier(plan.key, name), plan.ranks, decide)
    scope.written_keys.update(barrier.keys(job.rank))

    def meet() -> bytes:
        limits = [(max(seconds, at_least), ranks) for seconds, ranks in plan.limits(plan.ranks)]
        result = sign(job, barrier, max(plan.timeout, job.grace), offer)
        return result or wait(job, scope, barrier, name, None, limits)

    return decision_in(go_ahead(job, scope, barrier, meet))
