"""Whether the program has run to its end, or has left early by ``SystemExit``.

Python does not tell an exit handler that. But a frame that has ended still shows its last
instruction, so it is enough to hold the program's outermost frame. No frame of the user's
functions is held, since that would keep its variables alive.
"""

import dis
import multiprocessing.process
import sys
import threading
import traceback
from types import FrameType

from pglife._os import stacks

_TARGETS_CALLER = multiprocessing.process.BaseProcess.run.__code__


class ScriptEnd:
    """Follows the script that has called stages with ``resume``, or the target of a child."""

    def __init__(self) -> None:
        self._frame: FrameType | None = None
        self._at_last_stage = -1  # the frame's instruction as the last such stage was called
        self._is_early = False

    def note_stage(self) -> None:
        """Note where the program is as it calls a stage."""
        for frame in stacks.frames(threading.main_thread().ident or 0):
            if frame.f_code is _TARGETS_CALLER or _is_script(frame):
                self._frame = frame
                self._at_last_stage = frame.f_lasti
                return

    def note_exit(self) -> None:
        """Note a ``SystemExit`` that pglife itself has caught."""
        self._is_early = True

    def is_early(self) -> bool:
        """Return whether the program may have had more stages to call. Ask this at the exit."""
        frame, self._frame = self._frame, None  # The script's globals must be freed as usual.
        if self._is_early or frame is None:
            return self._is_early
        if any(each is frame for each, _ in traceback.walk_stack(None)):  # It has yet to end.
            return isinstance(sys.exc_info()[1], SystemExit)
        instructions = list(dis.get_instructions(frame.f_code))
        last = [each for each in instructions if each.offset <= frame.f_lasti][-1]
        if last.opname.startswith("RETURN"):
            return False
        # In `sys.exit(main())`, the call that has run the stages has returned, and nothing follows.
        has_returned = frame.f_lasti != self._at_last_stage
        last_line = max(line or 0 for _, _, line in frame.f_code.co_lines())
        is_last = frame.f_lineno == last_line and not _is_in_a_loop(last.offset, instructions)
        return not (has_returned and is_last)


def _is_script(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>" and frame.f_globals.get("__name__") == "__main__"


def _is_in_a_loop(offset: int, instructions: list[dis.Instruction]) -> bool:
    """Return whether a ``for`` statement or a backward jump spans this offset."""
    for each in instructions:
        if each.opname == "FOR_ITER" and each.offset < offset < each.argval:
            return True
        if "JUMP" in each.opname and each.argval <= offset < each.offset:
            return True
    return False
