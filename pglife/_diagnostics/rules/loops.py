"""The rules for a deadlock in a loop, which some ranks have left or run differently."""

import attrs

from pglife._diagnostics.rank_snapshot import Activity, Snapshot
from pglife._diagnostics.rules import calls, libraries
from pglife._diagnostics.rules.evidence import Stuck, subject
from pglife._text import one_line

_FORWARDS = (Activity.FORWARD, Activity.BUFFER_SYNC)
_IN_A_MODEL = (Activity.BACKWARD, *_FORWARDS)
_BETWEEN_STEPS = (Activity.STEP, Activity.ANY)


@attrs.frozen(kw_only=True)
class _Loop:
    """The innermost loop of the rank that is most clearly in the middle of a step."""

    leader: Snapshot  # that rank
    in_a_model: list[Snapshot]  # the ranks that wait in a forward or a backward
    gone: list[Snapshot]  # the ranks that are not in the loop
    library: str  # the library that has the loop, or "" if it is the user's
    is_paced: bool  # True if a `lockstep` of all these ranks drives it
    trains: bool
    is_split: bool  # True if the ranks are in different parts of a split
    stage: str  # how the user's code gets the stage that has all these ranks


def _loop_of(case: Stuck) -> _Loop | None:
    """Return the loop in question, or None if there is none or the mistake is not the loop's."""
    stuck = case.ranks
    in_a_model = [each for each in stuck if each.activity in _IN_A_MODEL]
    in_a_step = in_a_model or [each for each in stuck if _repeats_a_call(each)]
    looping = [each for each in in_a_step if each.loops]
    if not looping or any(rule(case) for rule in SHARPER):
        return None
    leader = max(looping, key=lambda each: (each.activity is Activity.BACKWARD, len(each.loops)))
    if leader.branch and any(each.branch != leader.branch for each in stuck):
        return None  # Only one rank was meant to come here.
    place = leader.loops[-1]
    split = _split_of(stuck)
    is_paced = place in leader.paced and not (split and leader.paced[place].startswith(split))
    return _Loop(
        leader=leader,
        in_a_model=in_a_model,
        gone=[each for each in stuck if place not in each.loops],
        library=leader.library_loops.get(place, ""),
        is_paced=is_paced,
        trains=leader.activity is Activity.BACKWARD or _loop_trains(leader),
        is_split=bool(split),
        stage=case.policy.stage_expression + (".parent" if split else ""),
    )


def _loop_trains(rank: Snapshot) -> bool:
    return rank.loop_trains and not rank.is_evaluating


def _split_of(stuck: list[Snapshot]) -> str:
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


def _is_routine(each: Snapshot) -> bool:
    """Return whether the rank waits where every step comes by, and so in no branch of its own."""
    done = {(call.owner, call.op, call.tensors) for call in each.calls if not call.is_pending}
    pending = {(call.owner, call.op, call.tensors) for call in each.calls if call.is_pending}
    return each.activity in _BETWEEN_STEPS or (bool(done & pending) and not each.branch)


def unknown_to_join(case: Stuck) -> str:
    """A rank has run out of batches under ``join()``, and is stuck all the same."""
    joined = [each for each in case.ranks if each.is_joined]
    if not joined:
        return ""
    return (
        f"{subject(joined)} ran out of batches, and join() stands in only for the collectives of "
        f"the model itself. Move any other out of the loop, or use "
        f"`{case.policy.stage_expression}.lockstep`."
    )


def lone_forward(case: Stuck) -> str:
    """Only some ranks are in a model's forward, and they do not train with the others.

    That shows in one of three ways: they are under an ``if`` for one rank, they are in no loop, or
    they are the odd ones and their loop does not train.
    """
    stuck = case.ranks
    callers = [each for each in stuck if each.activity in _FORWARDS]
    others = [each for each in stuck if each.activity not in _FORWARDS]
    if not (callers and others):
        return ""
    nobody_trains = not any(each.activity is Activity.BACKWARD for each in others)
    are_odd = all(each.rank in case.blamed for each in callers)
    first = callers[0]
    is_ddp = first.activity is Activity.BUFFER_SYNC
    in_a_branch = all(each.branch for each in callers)
    in_no_loop = not any(each.loops for each in callers) and (nobody_trains or first.is_evaluating)
    # An FSDP model gathers in every forward, so its loop may only be a little too long.
    evaluates = is_ddp and are_odd and not any(map(_loop_trains, callers))
    if not (in_a_branch or in_no_loop or (evaluates and (nobody_trains or first.is_evaluating))):
        return ""
    if is_ddp:
        return (
            f"{subject(callers)} called a DDP model alone, and its forward broadcasts buffers. To "
            "evaluate on some ranks only, call `model.module`."
        )
    return (
        f"{subject(callers)} called an FSDP model alone, and its forward gathers the weights. "
        "Every rank must call it."
    )


# Where one of these has its evidence, the loop only shows the consequence. The advice for
# a deadlock tries them first, in this order.
SHARPER = (
    calls.known_to_a_rank,
    calls.two_threads,
    calls.hidden_collective,
    calls.weight_transfer,
    calls.lone_any,
    libraries.lone_stop,
    libraries.lone_logged_key,
    libraries.unused_modules,
    libraries.unused_parameters,
    unknown_to_join,
    lone_forward,
)


def break_in_a_step(case: Stuck) -> str:
    """A rank is out of a ``lockstep`` loop, while the others are in the middle of its step."""
    loop = _loop_of(case)
    if not (loop and loop.gone and loop.is_paced):
        return ""
    return (
        f"{subject(loop.gone)} left the loop in the middle of a step. A `break` belongs after the "
        "step's collectives."
    )


def left_a_librarys_loop(case: Stuck) -> str:
    """A rank is out of a loop that the user has not written, and so cannot change."""
    loop = _loop_of(case)
    if not (loop and loop.gone and loop.library and not loop.is_paced):
        return ""
    return (
        f"{subject(loop.gone)} left the loop in {one_line(loop.library)} first. Every rank needs "
        "the same number of batches, and all must agree on a stop."
    )


def _left_own_loop(case: Stuck) -> _Loop | None:
    loop = _loop_of(case)
    return loop if loop and loop.gone and not (loop.library or loop.is_paced) else None


def uneven_training(case: Stuck) -> str:
    """A rank is out of a loop that trains, or that paces the parts of a split.

    Only such a loop can afford to lose its surplus batches.
    """
    loop = _left_own_loop(case)
    if not (loop and (loop.trains or loop.is_split)):
        return ""
    is_ddp = bool(loop.in_a_model) and loop.leader.activity is not Activity.FORWARD
    may_join = case.policy.suggests_join and is_ddp and not loop.leader.clues.forwards
    join = "put the loop under `with model.join():`, or " if may_join else ""
    return (
        f"{subject(loop.gone)} left the loop first. If ranks hold different numbers of batches, "
        f"{join}iterate with `for batch in {loop.stage}.lockstep(loader)`."
    )


def uneven_inference(case: Stuck) -> str:
    """A rank is out of a loop that shows no sign of training, so every batch may count."""
    loop = _left_own_loop(case)
    if not loop or loop.trains or loop.is_split:
        return ""
    if loop.leader.activity is Activity.FORWARD:
        how = "give the shorter ones dummy batches, since an FSDP model needs all in each forward"
    elif loop.leader.activity is Activity.BUFFER_SYNC:
        how = "evaluate through `model.module`, whose forward needs no other rank"
    elif loop.leader.activity is Activity.P2P:
        how = "tell the peer how many to expect"
    else:
        how = (
            "keep each rank's results to itself in the loop, and combine them once after it, as "
            "with all_gather_object"
        )
    return (
        f"{subject(loop.gone)} left the loop first. If ranks hold different numbers of batches, "
        f"{how}."
    )


def _uneven_step(case: Stuck) -> tuple[_Loop, list[Snapshot]] | None:
    """Return the user's loop and the ranks that are past its model, if no branch explains that."""
    loop = _loop_of(case)
    if not (loop and loop.in_a_model) or loop.gone or loop.library:
        return None
    past = [each for each in case.ranks if each.activity not in _IN_A_MODEL]
    return (loop, past) if past and all(map(_is_routine, past)) else None


def _pass_of(loop: _Loop) -> str:
    return "forward" if loop.leader.activity is Activity.FORWARD else "backward"


def _is_extra(case: Stuck, loop: _Loop, past: list[Snapshot]) -> bool:
    are_odd = all(each.rank in case.blamed for each in loop.in_a_model)
    return are_odd and not any(each.rank in case.blamed for each in past)


def extra_pass(case: Stuck) -> str:
    """A minority is in a forward or a backward, and the rest have gone on with the same loop."""
    found = _uneven_step(case)
    if not (found and _is_extra(case, *found)):
        return ""
    loop, _ = found
    return (
        f"{subject(loop.in_a_model)} began a {_pass_of(loop)} that the others left out of this "
        "step. Every member must run as many, and use no_sync() in the same steps."
    )


def skipped_pass(case: Stuck) -> str:
    """A rank has gone on with the loop, while the others are in a forward or a backward."""
    found = _uneven_step(case)
    if not found or _is_extra(case, *found):
        return ""
    loop, past = found
    remedy = (
        f"To skip a batch on all ranks together, write `if {loop.stage}.any(condition): continue`."
    )
    if loop.leader.uses_any:
        remedy = "Some condition for skipping is decided by each rank alone. Look for that branch."
    return f"{subject(past)} skipped this step's {_pass_of(loop)}. {remedy}"
