"""The rules for a deadlock over one call, which some ranks make differently or not at all."""

from collections.abc import Iterable

from pglife._diagnostics.calls import Call, Term
from pglife._diagnostics.rank_snapshot import Activity, Snapshot
from pglife._diagnostics.rules.evidence import Stuck, subject
from pglife._text import name_ranks, one_line, shown, unpack_ranks

SAME_ORDER = "Every member must make the same collective calls, in the same order."
_BRANCH = f"{SAME_ORDER} Look for a branch that only some ranks take."
_ALIKE = (
    "Every member must give tensors of the same shape and dtype. Pad a shorter batch, or gather "
    "it with all_gather_object."
)
FOR_TERM = {
    Term.OP: _BRANCH,
    Term.ROOT: "Every member must name the same rank as `src` or `dst`.",
    Term.DTYPE: "Every member must give tensors of the same dtype. Convert them before the call.",
    Term.SIZE: _ALIKE,
    Term.SHAPE: "Every member must give tensors of the same shape, not only of the same size.",
    Term.REDUCTION: "Every member must give the same `op`.",
}
FOR_THREADS = (
    "Threads on one group run in another order on each rank. Give each a group of its own."
)


def known_to_a_rank(case: Stuck) -> str:
    """A rank has found the cause by itself, as that its DDP model left parameters out."""
    return one_line(next((each.advice for each in case.ranks if each.advice), ""), 2000)


def two_threads(case: Stuck) -> str:
    """Two threads of one rank have just launched collectives on one group."""
    return for_two_threads(case.ranks)


def for_two_threads(ranks: Iterable[Snapshot]) -> str:
    """Return the remedy for two threads that use one group, or "" if no rank has seen that."""
    sharing = [each for each in ranks if each.sharing]
    if not sharing:
        return ""
    return (
        f"Two threads of {name_ranks(each.rank for each in sharing)} use one group: "
        f"{one_line(sharing[0].sharing, 400)}. {FOR_THREADS}"
    )


def hidden_collective(case: Stuck) -> str:
    """Only some ranks are in a call that hides collectives, such as ``full_tensor()``."""
    stuck = case.ranks
    callers = [each for each in stuck if each.through]
    if not callers or len(callers) == len(stuck):
        return ""
    first = callers[0]
    callers = [each for each in case.snapshots.values() if each.through == first.through]
    said = f"{subject(callers)} called {first.through}() alone, but every rank must call it."
    others = [each for each in stuck if not each.through]
    if len(others) < len(callers):
        said = f"{subject(others)} did not call {first.through}(), but every rank must call it."
    if any(not stage.is_member for each in stuck for stage in each.stages):
        return (
            f"{said} Stage {shown(case.proof.stage.name)} has only some of them, so call it before "
            "that stage, and pass the result in."
        )
    return f"{said} Move the call out of the branch, and leave there only what uses its result."


def weight_transfer(case: Stuck) -> str:
    """Some rank waits at the start of a ``Stage.transfer``."""
    if not any(each.activity is Activity.WEIGHT_TRANSFER for each in case.ranks):
        return ""
    others = [each for each in case.ranks if each.activity is not Activity.WEIGHT_TRANSFER]
    absent = f"{subject(others)} did not call transfer(). " if others else ""
    return absent + (
        "Every member of the source and of each part in `to` must make each call, with the same "
        "`source` and `to`."
    )


def lone_any(case: Stuck) -> str:
    """Only some ranks are in ``Stage.any``, and the rest are in the same loops."""
    asking = [each for each in case.ranks if each.activity is Activity.ANY]
    others = [each for each in case.ranks if each.activity is not Activity.ANY]
    if not (asking and others):
        return ""
    if any(set(asking[0].loops) - set(each.loops) for each in others):
        return ""  # Some rank has left the loop, and that is the cause.
    if any(each.is_training and each.uses_any for each in others):
        return ""  # They may have skipped a backward, and gone on to the next step's any().
    return (
        f"{subject(asking)} called any(), and {name_ranks(each.rank for each in others)} did not. "
        "Every member must call it each time: outside any branch, and before any `continue`."
    )


def different_arguments(case: Stuck) -> str:
    """The proof is of roots, dtypes or sizes that differ, in a call that the user has made."""
    term = case.proof.term
    if term is None or term is Term.OP or all(each.is_training for each in case.ranks):
        return ""
    return FOR_TERM[term]


def different_tags(case: Stuck) -> str:
    """A pending send and its peer's pending receive have different tags."""
    posted = {
        (call.owner, call.op, each.rank, peer): call
        for each in case.ranks
        for call in each.calls
        if call.is_p2p and call.is_pending
        for peer in unpack_ranks(call.ranks)
    }
    for (owner, op, sender, receiver), send in posted.items():
        recv: Call | None = posted.get((owner, "recv", receiver, sender))
        if op == "send" and recv and recv.tag != send.tag:
            return (
                f"Rank {sender} sends with tag {send.tag}, and rank {receiver} receives with tag "
                f"{recv.tag}. Give both the same `tag`."
            )
    return ""


def missing_transfer(case: Stuck) -> str:
    """Some ranks wait in a send or a receive, and the others in something else."""
    waiting = [each for each in case.ranks if each.activity is Activity.P2P]
    others = [each for each in case.ranks if each.activity is not Activity.P2P]
    if not (waiting and others) or different_tags(case):
        return ""
    wanted = "recv" if waiting[0].op == "send" else "send"
    have_left = all(each.activity is Activity.FINISHED for each in others)
    how = "left without making that call" if have_left else "went on without that call"
    return f"{subject(others)} {how}: the matching {wanted} is missing."


def crossed_transfers(case: Stuck) -> str:
    """All ranks wait in sends and receives, whose tags do not explain that."""
    if any(each.activity is not Activity.P2P for each in case.ranks) or different_tags(case):
        return ""
    if all(each.is_async for each in case.ranks):
        return "Each rank waits for one that has yet to post its side. Post all before any wait."
    return "A send waits for its recv, and a recv for its send. Reorder them, or use isend/irecv."


def in_general(case: Stuck) -> str:
    """Return what is true of any deadlock, for when no rule knows its cause."""
    stuck = case.ranks
    if case.proof.term not in (None, Term.OP):  # A model has made the calls, and not the user.
        return "Every member must have the same model, and use the same parameters in each step."
    left = [each for each in stuck if each.activity is Activity.FINISHED]
    said = SAME_ORDER
    has_left = bool(left) and case.proof.term is not Term.OP
    if has_left:
        said = f"{subject(left)} left without making that call. {said}"
    branch = next((each.branch for each in stuck if each.branch), "")
    inside = [each for each in stuck if each.branch == branch]
    if branch and len(inside) < len(stuck):
        return f"{said} {subject(inside)} made this one under {one_line(branch, 300)}."
    return said if has_left else _BRANCH
