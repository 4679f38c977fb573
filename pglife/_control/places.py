"""Finding the user's own line in a stack."""

import linecache
import os
import sys
import sysconfig
import traceback
from types import CodeType, FrameType, TracebackType

from pglife._text import one_line

Stack = list[tuple[CodeType, int]]  # outermost first

PGLIFE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STDLIB = sysconfig.get_path("stdlib") + os.sep


def stack_of(frame: FrameType | None) -> Stack:
    return (
        [(each.f_code, line) for each, line in traceback.walk_stack(frame)][::-1] if frame else []
    )


def stack_of_traceback(trace: TracebackType | None) -> Stack:
    return [(frame.f_code, line) for frame, line in traceback.walk_tb(trace)]


def has_left_pglife(stack: Stack) -> bool:
    """Whether any of the user's code runs on top of pglife's last frame."""
    for code, _ in reversed(stack):
        if code.co_filename.startswith(PGLIFE) or is_users(code):
            return is_users(code)
    return True


def is_test_runner(path: str) -> bool:
    return any(f"{os.sep}{name}{os.sep}" in path for name in ("_pytest", "pluggy"))


def _distance(code: CodeType) -> int:
    """0 for the user's code, 1 for an installed library, 2 for torch, pytest, Python, pglife."""
    path = code.co_filename
    torch = getattr(sys.modules.get("torch"), "__path__", ["\0"])[0] + os.sep
    if path.startswith((PGLIFE, torch, "<frozen", "<string>")) or is_test_runner(path):
        return 2
    if "site-packages" in path or "dist-packages" in path:
        return 1
    return 2 if path.startswith(_STDLIB) else 0


def is_users(code: CodeType) -> bool:
    return _distance(code) < 2


def user_place(stack: Stack) -> tuple[str, str]:
    """``train.py:41`` and its source, for the innermost frame that is most the user's own."""
    code, line = min(reversed(stack), key=lambda frame: _distance(frame[0]), default=(None, 0))
    if code is None or _distance(code) == 2:
        return "", ""
    source = linecache.getline(code.co_filename, line or 0).strip()
    return one_line(f"{os.path.basename(code.co_filename)}:{line}"), one_line(source, 100)


def here() -> tuple[str, str]:
    return user_place(stack_of(sys._getframe(1)))


def format_stack(stack: Stack) -> str:
    frames = [(code.co_filename, line, code.co_name, None) for code, line in stack[-60:]]
    return "".join(traceback.format_list(frames)).rstrip()
