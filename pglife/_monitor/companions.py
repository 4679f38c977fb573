"""A rank's other threads, any of which may yet make the call that its peers wait for."""

import functools
import threading
from collections.abc import Collection

from pglife._diagnostics import places
from pglife._monitor import threads
from pglife._text import shown


def find(own: int, idents: Collection[int], native_ids: Collection[int]) -> str:
    """One that may, with its place. Empty if ``own`` is alone. Those listed have communicated."""
    by_ident = {thread.ident: thread for thread in threading.enumerate()}
    for ident in threads.innermost_codes():
        thread, stack = by_ident.get(ident), threads.stack(ident)
        if ident == own or not stack or (thread and thread.name.startswith("pglife-")):
            continue
        is_known = ident in idents or (thread and thread.native_id in native_ids)
        if not _is_idle(stack) and (is_known or _may_act(thread, stack)):
            place = places.user_place(stack)[0]
            return f"thread {shown(thread.name if thread else ident)}{f' at {place}' * bool(place)}"
    return ""


def _is_idle(stack: places.Stack) -> bool:
    """A pool's worker with nothing to do, or a main thread that has ended."""
    code = stack[-1][0]
    is_known = code.co_filename.endswith(("futures/thread.py", "threading.py"))
    return is_known and code.co_name in ("_worker", "_shutdown")


def _may_act(thread: threading.Thread | None, stack: places.Stack) -> bool:
    """Of the daemons, only those with the user's code. Libraries keep many that never matter."""
    if thread is None or not thread.daemon:
        return True
    if any(places.is_own(code.co_filename) for code, _ in stack):
        return True
    if any(places.is_users(code) for code, _ in stack):
        return False
    if isinstance(thread, threading.Timer):  # what it will run is not on its stack yet
        function: object = thread.function
        while isinstance(function, functools.partial):
            function = function.func
        code = getattr(function, "__code__", None)
        return code is None or not places.is_a_librarys(code.co_filename)
    return any(code.co_name == "run_forever" for code, _ in stack)  # nor is an event loop's
