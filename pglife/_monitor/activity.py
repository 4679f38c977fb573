"""Fills in the part of a snapshot that says what a rank is doing, and at which line."""

from collections.abc import Sequence
from types import CodeType

import attrs

from pglife._diagnostics import places
from pglife._diagnostics.rank_snapshot import Snapshot
from pglife._monitor import evidence, needs
from pglife._monitor.glance import Glance
from pglife._monitor.waits import activity_of
from pglife._torch import frames
from pglife._torch.following.ledger import Operation
from pglife._torch.frames import TrainingPhase


def context_of(stack: Sequence[tuple[CodeType, int]]) -> TrainingPhase:
    """Return the part of training, such as a backward, that the stack is in."""
    return frames.training_phase(code for code, _ in stack)


def as_seen(snapshot: Snapshot, glance: Glance) -> Snapshot:
    """Return the snapshot with the wait and the line that the glance has found."""
    context = context_of(glance.stack)
    shown = glance.wait.show(context)
    place, source = glance.wait.place or places.user_place(glance.stack)
    return attrs.evolve(
        snapshot,
        activity=shown.activity,
        op=shown.op,
        doing=shown.doing,
        context=context.value,
        place=place,
        source=source,
        through=frames.hiding_call(code for code, _ in glance.stack),
    )


def with_latest(snapshot: Snapshot, glance: Glance) -> Snapshot:
    """Return the snapshot with the operation that the thread waits for, or has failed in.

    This does not read the flight recorder, so it is quick.
    """
    operation = _current_operation(glance)
    awaits = glance.wait.need
    if operation and not awaits:
        awaits = needs.roughly(operation)
    pending = [operation] if operation and not operation.ledger.queued else []
    return attrs.evolve(
        snapshot,
        awaits=awaits,
        calls=evidence.calls(glance, (), pending),
        sharing=evidence.sharing(glance),
    )


def _current_operation(glance: Glance) -> Operation | None:
    """Return the operation that the thread waits for or has failed in, if one is known."""
    if glance.wait.operation:
        return glance.wait.operation
    for lane in glance.lanes:
        if not lane.cut_by and (failed_in := lane.failed_in):
            return failed_in
    if not glance.wait.in_torch:
        return None
    # C++ has launched the collective, so only the hooks have seen it.
    on_host = (each for lane in glance.lanes if not lane.queued for each in lane.unfinished())
    return next((each for each in on_host if not each.is_p2p), None)


def in_operation(snapshot: Snapshot, operation: Operation, context: TrainingPhase) -> Snapshot:
    """Return the snapshot of a rank in this operation, at the line of its launch if known."""
    place, source = places.user_place(list(operation.stack))
    if place:
        context = context_of(operation.stack)
        through = snapshot.through or frames.hiding_call(code for code, _ in operation.stack)
        snapshot = attrs.evolve(snapshot, place=place, source=source, through=through)
    if context is TrainingPhase.NONE and operation.in_backward:
        context = TrainingPhase.BACKWARD
    return attrs.evolve(
        snapshot,
        activity=activity_of(operation.op, context),
        op=operation.op.removesuffix("_coalesced"),
        doing=operation.describe().removesuffix("_coalesced"),
        context=context.value,
    )
