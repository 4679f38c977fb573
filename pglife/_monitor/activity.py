"""What a snapshot says that a rank is doing, and where."""

from collections.abc import Sequence
from types import CodeType

import attrs

from pglife._diagnostics import places
from pglife._diagnostics.rank_snapshot import Activity, Snapshot
from pglife._monitor import evidence, needs
from pglife._monitor.glance import Glance
from pglife._torch import frames
from pglife._torch.following.ledger import MONITORED, Operation, family
from pglife._torch.frames import Context

_ACTIVITIES: dict[object, Activity] = {
    Context.BACKWARD: Activity.BACKWARD,
    Context.BUFFER_SYNC: Activity.BUFFER_SYNC,
    Context.FORWARD: Activity.FORWARD,
    "barrier": Activity.BARRIER,
    MONITORED: Activity.BARRIER,
    "send": Activity.P2P,
    "recv": Activity.P2P,
}


def context_of(stack: Sequence[tuple[CodeType, int]]) -> Context:
    return frames.context(code for code, _ in stack)


def _activity(op: str, context: Context) -> Activity:
    return _ACTIVITIES.get(context) or _ACTIVITIES.get(op) or Activity.WAITING


def as_seen(snapshot: Snapshot, glance: Glance) -> Snapshot:
    context, op, doing, activity = context_of(glance.stack), "", "", Activity.RUNNING
    codes, operation = [code for code, _ in glance.stack], glance.wait and glance.wait.operation
    if glance.waiting:
        doing, activity = glance.waiting.doing, glance.waiting.activity
    elif operation and operation.is_p2p:
        op, doing, activity = operation.op, operation.describe(), _activity(operation.op, context)
    elif glance.in_torch:
        call = frames.public_call(codes)
        op = family(call) or call or (operation.op if operation else "")
        doing = call or context.value or op or "a collective"
        activity = _activity(family(call) or call, context)
    elif glance.delegated:
        op, activity = glance.delegated.op, Activity.WAITING
        doing = f"{op} on another thread"
    place, source = (glance.waiting and glance.waiting.place) or places.user_place(glance.stack)
    return attrs.evolve(
        snapshot,
        activity=activity,
        op=op,
        doing=doing,
        context=context.value,
        place=place,
        source=source,
        through=frames.hiding_call(codes),
    )


def with_latest(snapshot: Snapshot, glance: Glance) -> Snapshot:
    """With the operation that the thread waits for, or has failed in. That needs no recorder."""
    failed = (lane.failed_in for lane in glance.lanes if not lane.cut_by)
    operation = (
        (glance.wait and glance.wait.operation)
        or glance.delegated
        or next(filter(None, failed), None)
    )
    need = glance.waiting and glance.waiting.need
    if not operation and glance.in_torch:  # only hooks have seen it
        found = (each for lane in glance.lanes if not lane.queued for each in lane.unfinished())
        operation = next((each for each in found if not each.is_p2p), None)
    return attrs.evolve(
        snapshot,
        awaits=need or (needs.roughly(operation) if operation else None),
        calls=evidence.calls(
            glance, (), [operation] if operation and not operation.ledger.queued else []
        ),
        sharing=evidence.sharing(glance),
    )


def in_operation(snapshot: Snapshot, operation: Operation, context: Context) -> Snapshot:
    """At the line that launched it, if that is known."""
    place, source = places.user_place(list(operation.stack))
    if place:
        snapshot = attrs.evolve(snapshot, place=place, source=source)
        context = context_of(operation.stack)
        through = snapshot.through or frames.hiding_call(code for code, _ in operation.stack)
        snapshot = attrs.evolve(snapshot, through=through)
    if context is Context.NONE and operation.in_backward:
        context = Context.BACKWARD
    activity, op = _activity(operation.op, context), operation.op.removesuffix("_coalesced")
    doing = operation.describe().removesuffix("_coalesced")
    return attrs.evolve(snapshot, activity=activity, op=op, doing=doing, context=context.value)
