"""What a thread notes as it enters a launch or a wait, so that other threads can see it there."""

from types import CodeType

import attrs

from pglife._os.alarm import Alarm
from pglife._torch.following import trails
from pglife._torch.following.ledger import Operation


@attrs.define(eq=False, weakref_slot=False)
class OpenCall:
    """A call in which a thread may block: a wait for work, or a launch.

    This holds only what the thread can note at no cost. ``_monitor/waits.py`` interprets it.
    """

    began: float
    operation: Operation | None  # None if pglife did not see it launched
    is_launch: bool = False
    connecting: Alarm | None = None  # ends the process if the backend never connects
    instruction: tuple[CodeType, int] | None = None  # the caller's, if a hook has seen the launch
    is_bounded: bool = False  # True if it may end by itself, as by a timeout of the caller's
    is_for_any: bool = False  # True if it waits for work on the host, without saying which

    @property
    def caller(self) -> tuple[CodeType, int] | None:
        """Return the code and line from which a hooked launch was called.

        No hook says that a launch has raised, so it is under way only while its caller is there.
        """
        if self.instruction is None:
            return None
        code, offset = self.instruction
        return code, trails.line_at(code, offset)
