"""The states of a loop with ``keep``, and all the transitions between them.

The first ``lockstep`` loop in a step is its *inner loop*, and is part of the position. That holds
only if the step before had one too: a loop that only some steps have may depend on what is kept,
and so not come again in a step that is run again.
"""

import enum


class LoopPhase(enum.Enum):
    """Where the outer loop stands."""

    NEW = enum.auto()  # It has not begun.
    BETWEEN = enum.auto()  # It is between two steps, and the next may have an inner loop.
    BETWEEN_FLAT = enum.auto()  # It is after a step that had no loop.
    TOP = enum.auto()  # It is in a step, before that step's inner loop.
    FLAT = enum.auto()  # It is in a step in which no loop is part of the position.
    INNER = enum.auto()  # It is in a step's inner loop.
    REST = enum.auto()  # It is in a step, after that step's first loop.
    RETURNING = enum.auto()  # It has loaded a record that was saved in an inner loop.
    REPEATING = enum.auto()  # It runs the top of that record's step again.
    ENDED = enum.auto()  # It has run out of items.
    LEFT = enum.auto()  # It was left by a `break`, an exception or a stop.


class LoopEvent(enum.Enum):
    """What can happen to the outer loop."""

    BEGIN = enum.auto()  # It begins, and its next step may have an inner loop.
    BEGIN_FLAT = enum.auto()  # It goes on from a record whose last step had no loop.
    BEGIN_INSIDE = enum.auto()  # It goes on from a record that was saved in an inner loop.
    STEP = enum.auto()  # It gives an item.
    NEXT = enum.auto()  # It is asked for the next.
    LOOP = enum.auto()  # Another loop begins in the step.
    LOOP_ENDS = enum.auto()  # The inner loop ends.
    RUN_OUT = enum.auto()  # It has no more items.
    LEAVE = enum.auto()  # The user's code leaves it early.


_P = LoopPhase
_E = LoopEvent
TRANSITIONS: dict[LoopPhase, dict[LoopEvent, LoopPhase]] = {
    _P.NEW: {
        _E.BEGIN: _P.BETWEEN,
        _E.BEGIN_FLAT: _P.BETWEEN_FLAT,
        _E.BEGIN_INSIDE: _P.RETURNING,
        _E.RUN_OUT: _P.ENDED,
    },
    _P.BETWEEN: {_E.STEP: _P.TOP, _E.NEXT: _P.BETWEEN, _E.RUN_OUT: _P.ENDED},
    _P.BETWEEN_FLAT: {_E.STEP: _P.FLAT, _E.NEXT: _P.BETWEEN_FLAT, _E.RUN_OUT: _P.ENDED},
    _P.TOP: {_E.LOOP: _P.INNER, _E.NEXT: _P.BETWEEN_FLAT},
    _P.FLAT: {_E.LOOP: _P.REST, _E.NEXT: _P.BETWEEN_FLAT},
    _P.INNER: {_E.LOOP_ENDS: _P.REST, _E.NEXT: _P.BETWEEN},
    _P.REST: {_E.NEXT: _P.BETWEEN},
    _P.RETURNING: {_E.STEP: _P.REPEATING, _E.NEXT: _P.RETURNING},
    _P.REPEATING: {_E.LOOP: _P.INNER},
    _P.ENDED: {},
    _P.LEFT: {},
}
for _phase in LoopPhase:
    if _phase not in (LoopPhase.ENDED, LoopPhase.LEFT):
        TRANSITIONS[_phase][LoopEvent.LEAVE] = LoopPhase.LEFT


def allows(phase: LoopPhase, event: LoopEvent) -> bool:
    """Return whether the event can happen in this phase."""
    return event in TRANSITIONS[phase]
