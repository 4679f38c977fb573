"""The stack of a launch, in a form that is quick to take. Lines are worked out only for a report.

A trail holds no frame, since a frame would keep its tensors alive, and would move on.
"""

from collections.abc import Sequence
from types import CodeType, FrameType
from typing import Any

from pglife._os.stacks import Stack

# The code of each frame, followed by the offset of its instruction. The innermost comes first.
Trail = Sequence[Any]

_LEVELS = range(32)  # A trail has at most this many frames.


def take(frame: FrameType | None) -> Trail:
    """Return the trail from this frame outwards."""
    trail: list[Any] = []
    for _ in _LEVELS:
        if frame is None:
            break
        trail.append(frame.f_code)
        trail.append(frame.f_lasti)
        frame = frame.f_back
    return trail


def as_stack(trail: Trail) -> Stack:
    """Return the code and line of each frame of a trail, outermost first."""
    frames = zip(trail[::2], trail[1::2], strict=True)
    return [(code, line_at(code, offset)) for code, offset in frames][::-1]


def line_at(code: CodeType, offset: int) -> int:
    """Return the line of the instruction at this offset, as ``frame.f_lineno`` would."""
    lines = (line for start, end, line in code.co_lines() if start <= offset < end)
    return next(lines, None) or code.co_firstlineno
