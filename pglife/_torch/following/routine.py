"""A routine launch is noted with the least work, and becomes an ``Operation`` only for a reader.

It is a collective on a device's backend that is connected and sound, and whose Work no caller
keeps. Nearly all of a training step's launches are such. ``hooks`` decides which are.
"""

import functools
from types import CodeType
from typing import Any, ClassVar

import attrs

from pglife._torch import frames
from pglife._torch.adapters.base import has_succeeded
from pglife._torch.following import trails
from pglife._torch.following.lanes import Lane
from pglife._torch.following.ledger import Operation
from pglife._torch.following.terms import Terms
from pglife._torch.following.trails import Trail

_KINDS = ("all_gather", "all_reduce", "all_to_all", "gather", "reduce", "reduce_scatter", "scatter")
# A barrier blocks the host, and DDP reads the result of a broadcast, so neither is routine.
OPS = frozenset((*_KINDS, *(f"{each}_coalesced" for each in _KINDS)))


@attrs.define(eq=False, weakref_slot=False)
class RoutineLaunch:
    """The facts of one launch. While it is under way, it stands in for an ``OpenCall``."""

    is_launch: ClassVar[bool] = True
    connecting: ClassVar[None] = None

    lane: Lane
    op: str
    terms: Terms
    thread: int
    trail: Trail
    is_async: bool
    began: float
    stamp: float  # when it began, on the flight recorder's clock
    # The rest are known once the launch has returned.
    returned: float = 0.0  # on the same clock
    index: int = 0
    awaited: bool = False
    result: Any = None  # the future that the backend's watchdog completes, if there is a Work

    @property
    def operation(self) -> Operation:
        """Return a new ``Operation`` with these facts."""
        return Operation(
            ledger=self.lane,
            op=self.op,
            terms=self.terms,
            thread=self.thread,
            number=self.index if self.lane.is_complete else 0,
            index=self.index,
            began=self.began,
            stamp=self.returned or self.stamp,
            trail=self.trail,
            in_backward=not self.trail or frames.runs_backward(self.trail[0]),
            awaited=self.awaited,
            has_ended=None
            if self.result is None
            else functools.partial(has_succeeded, self.result),
        )

    @property
    def instruction(self) -> tuple[CodeType, int] | None:
        return (self.trail[0], self.trail[1]) if self.trail else None

    @property
    def caller(self) -> tuple[CodeType, int] | None:
        """Return the code and line from which it was called."""
        return trails.as_stack(self.trail[:2])[0] if self.trail else None

    def is_unfinished(self) -> bool:
        """Return whether it has a Work that has yet to end."""
        return self.result is not None and not has_succeeded(self.result)
