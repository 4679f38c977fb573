"""Fills in what a snapshot says of a rank's calls and loops, from which a report picks a remedy."""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs

from pglife._diagnostics import places, sources
from pglife._diagnostics.calls import Call
from pglife._diagnostics.clues import Clues
from pglife._diagnostics.rank_snapshot import Activity, Detail, Snapshot
from pglife._monitor.glance import Glance
from pglife._os.stacks import Stack
from pglife._os.thread_states import task_of
from pglife._text import pack_ranks, shown
from pglife._torch import frames
from pglife._torch.following.ledger import Ledger, Operation

_MOST_CALLS = 64
_RECENT_COLLECTIVES = 16

CluesOf = Callable[[int, Stack], Clues]  # given a thread and its stack


def call_of(operation: Operation, own: int, numbering: Sequence[int], **more: Any) -> Call:
    """Describe an operation for the other ranks. ``more`` sets or replaces fields.

    ``own`` is the stage's thread, and ``numbering`` has the job ranks of the default group.
    """
    ledger = operation.ledger
    terms = operation.terms
    ranks = ledger.packed_ranks
    root = terms.root
    if operation.peer is not None:
        ranks = pack_ranks(ledger.ranks[operation.peer : operation.peer + 1])
    if root is not None and 0 <= root < len(ledger.ranks):
        root = ledger.ranks[root]
    place, source = places.user_place(list(operation.stack))
    fields = {"owner": ledger.key, "number": operation.number, "ranks": ranks}
    return Call(
        **{**fields, "place": place, "source": source, **more},
        op=operation.op,
        root=root,
        given_root=numbering.index(root) if root in numbering else root,
        tensors=terms.tensors,
        reduction=terms.reduce_op,
        tag=terms.tag,
        thread="" if operation.thread in (0, own) else _name_of(operation.thread, ledger),
    )


def _name_of(ident: int, ledger: Ledger) -> str:
    """Name a thread of the ledger, unless it has ended or Python did not start it."""
    native_id = ledger.threads.get(ident)
    found = (each for each in threading.enumerate() if task_of(each) == native_id)
    return next((each.name for each in found if not each.name.startswith("Dummy-")), "")


def calls(
    glance: Glance, finished: Iterable[Operation], pending: Sequence[Operation]
) -> tuple[Call, ...]:
    """Describe the latest finished operations, oldest first, and then the pending ones."""
    pending = pending[:_MOST_CALLS]
    still_open = {(each.ledger, each.number) for each in pending if not each.is_p2p}
    done = [each for each in finished if (each.ledger, each.number) not in still_open]
    done = sorted(done, key=lambda each: each.stamp)[-_MOST_CALLS:]
    numbering = stage.plan.members if (stage := glance.stage) else ()
    return (
        *(call_of(each, glance.thread, numbering, is_pending=False) for each in done),
        *(call_of(each, glance.thread, numbering, is_pending=True) for each in pending),
    )


def sharing(glance: Glance) -> str:
    """Name two threads that have both just launched collectives on one group, in this stage."""
    since = stage.began if (stage := glance.stage) else 0
    for lane in (each for each in glance.lanes if len(each.threads) > 1):
        latest = {
            each.thread: each for each in lane.latest(_RECENT_COLLECTIVES) if each.began >= since
        }
        named = {ident: name for ident in latest if (name := _name_of(ident, lane))}
        if len(named) > 1:
            threads = [_thread_at(name, latest[ident], glance) for ident, name in named.items()]
            return " and ".join(sorted(threads)[:2])
    return ""


def _thread_at(name: str, operation: Operation, glance: Glance) -> str:
    """Return a thread's name, with the line at which it launched the operation if known."""
    stack = operation.stack
    if not stack and operation.thread == glance.thread:
        stack = glance.stack
    place, _ = places.user_place(list(stack))
    return f"{shown(name)} at {place}" if place else shown(name)


def of_libraries(snapshot: Snapshot, glance: Glance, clues_of: CluesOf) -> Snapshot:
    """Return the snapshot with where the thread is inside libraries, and with their clues."""
    on_host = [lane for lane in glance.lanes if not lane.queued]
    latest = [each for lane in on_host for each in lane.latest(1)]
    collective = calls(glance, latest, ())[-1:]
    sends = [call for lane in on_host for call in lane.latest_sends()]
    clues = attrs.evolve(
        clues_of(glance.thread, glance.stack),
        in_pipeline=frames.in_pipeline(code for code, _ in glance.stack),
        recent=(*collective, *sends[-_MOST_CALLS:]),
    )
    return _on_stack(attrs.evolve(snapshot, clues=clues), _stack_shown(snapshot, glance, ()))


def _stack_shown(snapshot: Snapshot, glance: Glance, operations: Iterable[Operation]) -> Stack:
    """Return the stack that has the snapshot's line, or an empty one.

    On a device that may be the stack of a launch, since the thread has gone on.
    """
    launches = [list(each.stack) for each in operations if each.stack]
    stacks = [glance.stack, *launches] if glance.wait.in_torch else [*launches, glance.stack]
    return next((each for each in stacks if places.user_place(each)[0] == snapshot.place), [])


def _on_stack(snapshot: Snapshot, stack: Stack) -> Snapshot:
    # The frames of running ranks all differ, and a survey reads each distinct snapshot.
    has_frames = snapshot.activity is not Activity.RUNNING or snapshot.detail > Detail.PLACE
    return attrs.evolve(
        snapshot,
        inside=places.library_function(stack),
        frames=places.frames_of(stack) if has_frames else (),
    )


def of_source(snapshot: Snapshot, glance: Glance, unfinished: Iterable[Operation]) -> Snapshot:
    """Return the snapshot with the loops and branches that the thread is in, and how it trains."""
    codes = [code for code, _ in glance.stack]
    scopes = glance.scopes
    in_wrapped_call = glance.wait.in_torch and glance.wait.is_announced
    wrappers = (each for scope in scopes for each in getattr(scope.groups, "wrappers", ()))
    in_eval_mode = any(not each.module.training for each in wrappers if hasattr(each, "module"))
    stack = _stack_shown(snapshot, glance, unfinished)
    return attrs.evolve(
        _on_stack(snapshot, stack),
        loops=places.loops(glance.stack),
        library_loops=sources.library_loops(glance.stack),
        loop_trains=sources.loop_trains(glance.stack),
        branch=sources.rank_branch(stack),
        paced={at: s.key for s in scopes for loop in list(s.loops) for at in loop.sources()},
        uses_any=any(scope.counts.get("any") for scope in scopes),
        is_async=in_wrapped_call and not frames.public_call(codes),
        is_joined=frames.is_joined(codes),
        is_evaluating=in_eval_mode or sources.is_without_gradients(stack),
    )
