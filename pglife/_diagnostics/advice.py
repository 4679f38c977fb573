"""Picks the one remedy that ends a report, from the evidence in the snapshots.

Each ``_for_...`` function knows one mistake. It returns its remedy, or "" if the evidence does not
point to that mistake.
"""

from collections.abc import Iterable, Sequence

from pglife._diagnostics.calls import Call, Term
from pglife._diagnostics.diagnosis import Deadlock
from pglife._diagnostics.rank_snapshot import Activity, Snapshot, Snapshots
from pglife._policy import Policy
from pglife._text import name_ranks, one_line, shown, unpack_ranks

_SAME_ORDER = "Every member must make the same collective calls, in the same order."
_BRANCH = f"{_SAME_ORDER} Look for a branch that only some ranks take."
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
FOR_DRIFT = (
    "DDP averages only gradients. Look for a learning rate, a schedule, a skipped step or a change "
    "to the weights that is not the same on every rank."
)
_TRAINING = (Activity.BACKWARD, Activity.FORWARD, Activity.BUFFER_SYNC)


def _ranks(chosen: Iterable[Snapshot]) -> str:
    """Name these ranks, for the start of a sentence."""
    return name_ranks(each.rank for each in chosen).capitalize()


def for_deadlock(
    proof: Deadlock, snapshots: Snapshots, blamed: Sequence[int], policy: Policy
) -> str:
    """Return the remedy for a deadlock. The most specific that fits the evidence wins."""
    stuck = [snapshots[rank] for rank in proof.ends or proof.ranks]
    if known := next((each.advice for each in stuck if each.advice), ""):
        return one_line(known, 2000)
    remedies = (
        two_threads(stuck),
        _for_hidden_collective(stuck, proof, snapshots),
        _for_weight_transfer(stuck),
        _for_any(stuck),
        _for_loop(stuck, blamed, policy),
        FOR_TERM[proof.term] if proof.term not in (None, Term.OP) else "",
        _for_p2p_calls(stuck),
    )
    if remedy := next(filter(None, remedies), ""):
        return remedy
    left = [each for each in stuck if each.activity is Activity.FINISHED]
    if left and proof.term is not Term.OP:
        return f"{_ranks(left)} left without making that call. {_SAME_ORDER}"
    return _BRANCH


def two_threads(ranks: Iterable[Snapshot]) -> str:
    """Return the remedy for two threads that use one group, or "" if no rank has seen that."""
    sharing = [each for each in ranks if each.sharing]
    if not sharing:
        return ""
    return (
        f"Two threads of {name_ranks(each.rank for each in sharing)} use one group: "
        f"{one_line(sharing[0].sharing, 400)}. {FOR_THREADS}"
    )


def _for_hidden_collective(stuck: Sequence[Snapshot], proof: Deadlock, snapshots: Snapshots) -> str:
    """Advise on a call that hides collectives, such as ``full_tensor()``, made by only some."""
    callers = [each for each in stuck if each.through]
    if not callers or len(callers) == len(stuck):
        return ""
    first = callers[0]
    callers = [each for each in snapshots.values() if each.through == first.through]
    said = f"{_ranks(callers)} called {first.through}() alone, but every rank must call it."
    others = [each for each in stuck if not each.through]
    if len(others) < len(callers):
        said = f"{_ranks(others)} did not call {first.through}(), but every rank must call it."
    if any(not stage.is_member for each in stuck for stage in each.stages):
        return (
            f"{said} Stage {shown(proof.stage.name)} has only some of them, so call it before that "
            "stage, and pass the result in."
        )
    return f"{said} Move the call out of the branch, and leave there only what uses its result."


def _split_of(stuck: Sequence[Snapshot]) -> str:
    """Return the key of a split in whose different parts these ranks are, or ""."""
    for level in zip(*(each.stages for each in stuck), strict=False):
        if len({stage.part for stage in level}) > 1:
            return str(level[0].key)
    return ""


def _repeats_a_call(each: Snapshot) -> bool:
    """Return whether the rank waits in a kind of call that has just succeeded, as in a loop."""
    done = {(call.owner, call.op) for call in each.calls if not call.is_pending}
    is_again = any((call.owner, call.op) in done for call in each.calls if call.is_pending)
    return is_again and each.activity not in (Activity.FINISHED, Activity.STEP)


def _for_weight_transfer(stuck: Sequence[Snapshot]) -> str:
    """Advise on a ``Stage.transfer`` that the ranks did not all call alike."""
    if not any(each.activity is Activity.WEIGHT_TRANSFER for each in stuck):
        return ""
    others = [each for each in stuck if each.activity is not Activity.WEIGHT_TRANSFER]
    absent = f"{_ranks(others)} did not call transfer(). " if others else ""
    return absent + (
        "Every member of the source and of each part in `to` must make each call, with the same "
        "`source` and `to`."
    )


def _for_any(stuck: Sequence[Snapshot]) -> str:
    """Advise on a ``Stage.any`` that only some ranks called."""
    asking = [each for each in stuck if each.activity is Activity.ANY]
    others = [each for each in stuck if each.activity is not Activity.ANY]
    if not (asking and others):
        return ""
    if any(set(asking[0].loops) - set(each.loops) for each in others):
        return ""  # Some rank has left the loop, and that is the cause.
    if any(each.is_training and each.uses_any for each in others):
        return ""  # They may have skipped a backward, and gone on to the next step's any().
    return (
        f"{_ranks(asking)} called any(), and {name_ranks(each.rank for each in others)} did not. "
        "Every member must call it each time: outside any branch, and before any `continue`."
    )


def _for_loop(stuck: Sequence[Snapshot], blamed: Sequence[int], policy: Policy) -> str:
    """Advise on ranks that ran a training loop unevenly: some left it, or skipped a step."""
    stage = policy.stage_expression
    if joined := [each for each in stuck if each.is_joined]:
        return (
            f"{_ranks(joined)} ran out of batches, and join() stands in only for the collectives "
            f"of the model itself. Move any other out of the loop, or use `{stage}.lockstep`."
        )
    training = [each for each in stuck if each.activity in _TRAINING]
    in_a_step = training or [each for each in stuck if _repeats_a_call(each)]
    looping = [each for each in in_a_step if each.loops]
    all_train_in_loops = len(training) == len(stuck) == len(looping)
    if all_train_in_loops and len({each.loops for each in stuck}) == 1:
        return ""
    is_odd = bool(training) and all(each.rank in blamed for each in training)
    alone = _for_lone_evaluation(training) if is_odd or not looping else ""
    if not looping or (alone and any(each.is_evaluating for each in training)):
        return alone
    # The loop in question is the innermost of the rank that is most clearly in a training step.
    first = max(looping, key=lambda each: (each.activity is Activity.BACKWARD, len(each.loops)))
    loop = first.loops[-1]
    split = _split_of(stuck)
    if split:
        stage += ".parent"
    is_paced = loop in first.paced and not (split and first.paced[loop].startswith(split))
    gone = [each for each in stuck if loop not in each.loops]
    if gone and is_paced:
        return (
            f"{_ranks(gone)} left the loop in the middle of a step. A `break` belongs after the "
            "step's collectives."
        )
    if gone:
        may_join = policy.suggests_join and first.activity is not Activity.FORWARD and training
        join = "put the loop under `with model.join():`, or " if may_join else ""
        return (
            f"{_ranks(gone)} left the loop first. If ranks hold different numbers of batches, "
            f"{join}iterate with `for batch in {stage}.lockstep(loader)`. {alone}"
        ).rstrip()
    skipping = [each for each in stuck if each.activity not in _TRAINING]
    if not (skipping and training):
        return ""
    what = "forward" if first.activity is Activity.FORWARD else "backward"
    if is_odd and all(each.rank not in blamed for each in skipping):
        return (
            f"{_ranks(training)} began a {what} that the others left out of this step. Every "
            f"member must run as many, and use no_sync() in the same steps. {alone}"
        ).rstrip()
    remedy = f"To skip a batch on all ranks together, write `if {stage}.any(condition): continue`."
    if first.uses_any:
        remedy = "Some condition for skipping is decided by each rank alone. Look for that branch."
    return f"{_ranks(skipping)} skipped this step's {what}. {remedy}"


def _for_lone_evaluation(training: Sequence[Snapshot]) -> str:
    """Advise on a DDP or FSDP model whose forward only some ranks ran."""
    if syncing := [each for each in training if each.activity is Activity.BUFFER_SYNC]:
        return (
            f"{_ranks(syncing)} called a DDP model alone, and its forward broadcasts buffers. To "
            "evaluate on some ranks only, call `model.module`."
        )
    if gathering := [each for each in training if each.activity is Activity.FORWARD]:
        return (
            f"{_ranks(gathering)} called an FSDP model alone, and its forward gathers the weights. "
            "Every rank must call it."
        )
    return ""


def _for_p2p_calls(stuck: Sequence[Snapshot]) -> str:
    """Advise on sends and receives that do not match, in their tags or in their order."""
    waiting = [each for each in stuck if each.activity is Activity.P2P]
    posted = {
        (call.owner, call.op, each.rank, peer): call
        for each in stuck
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
    if not waiting:
        return ""
    if len(waiting) < len(stuck):
        others = (each for each in stuck if each.activity is not Activity.P2P)
        wanted = "recv" if waiting[0].op == "send" else "send"
        left = all(e.activity in (Activity.FINISHED, Activity.P2P) for e in stuck)
        how = "left without making that call" if left else "went on without that call"
        return f"{_ranks(others)} {how}: the matching {wanted} is missing."
    if all(each.is_async for each in waiting):
        return "Each rank waits for one that has yet to post its side. Post all before any wait."
    return "A send waits for its recv, and a recv for its send. Reorder them, or use isend/irecv."


def for_timeout(late: Sequence[int], snapshots: Snapshots, option: str, policy: Policy) -> str:
    """Return the remedy for a timeout. ``option`` names the limit that has passed."""
    who = name_ranks(late).capitalize()
    seen = [snapshots[r] for r in late if r in snapshots]
    activities = {each.activity for each in seen}
    if activities == {Activity.FINISHED}:
        return f"{who} left without making that call. {_SAME_ORDER}"
    if activities - {Activity.RUNNING}:
        return two_threads(seen) or (
            f"{who} did not get there in time, and no rank is at work of its own. If a transfer is "
            f"only slow, raise `{option}`. Otherwise compare the calls above."
        )
    remedy = f"{who} did not get there in time. If that is only slow, raise `{option}`"
    # A stage of its own would hang too if that work needs the other ranks.
    is_local = len(seen) == len(late) == 1 and not (seen[0].through or seen[0].context)
    if is_local and option == "timeout" and policy.suggests_a_stage and len(snapshots) > 1:
        remedy += ", or give long work that needs no collective a stage with `ranks=[...]`"
    return f"{remedy}."
