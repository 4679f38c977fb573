"""Finds a rank's companions: other threads that may yet make the call that its peers wait for.

A rank with a companion is no part of a proven cycle of waits. So a wrong guess that a thread may
act only costs a proof, while the opposite mistake would fail a healthy job.
"""

import gc
import logging
import sys
import threading
import types
from collections.abc import Collection
from typing import Any

from pglife._diagnostics import places
from pglife._os import stacks, threads
from pglife._os.thread_states import task_of
from pglife._text import shown

# These bound the search for the user's code among the objects that a thread holds.
_DEEPEST = 7
_WIDEST = 2000
# The search skips these attributes, which every thread has, and does not look inside these types.
_COMMON_ATTRIBUTES = "_stderr", "_invoke_excepthook"
_LEAVES = type, types.FunctionType, types.ModuleType, types.FrameType, logging.Logger


def find(own: int, idents: Collection[int], native_ids: Collection[int]) -> str:
    """Return the name and place of a companion of the thread ``own``, or "" if it is alone.

    The threads that ``idents`` and ``native_ids`` list are known to have communicated.
    """
    by_ident = {thread.ident: thread for thread in threading.enumerate()}
    for ident in stacks.innermost_codes().keys() - threads.running().keys():
        thread = by_ident.get(ident)
        stack = stacks.stack(ident)
        if ident == own or not stack:
            continue
        is_known = ident in idents or (thread and task_of(thread) in native_ids)
        if not _is_idle(stack) and (is_known or _may_act(thread, stack)):
            place = places.user_place(stack)[0]
            name = f"thread {shown(thread.name if thread else ident)}"
            return f"{name} at {place}" if place else name
    return ""


def _is_idle(stack: places.Stack) -> bool:
    """Return whether this is a pool's worker with no task, or a main thread that has ended."""
    code = stack[-1][0]
    is_known = code.co_filename.endswith(("futures/thread.py", "threading.py"))
    return is_known and code.co_name in ("_worker", "_shutdown")


def _may_act(thread: threading.Thread | None, stack: places.Stack) -> bool:
    """Return whether a thread that has never communicated may yet do so.

    A daemon counts only if it has the user's code, since libraries run many that never matter.
    """
    if thread is None or not thread.daemon:
        return True
    if any(places.is_own(code.co_filename) for code, _ in stack):
        return True
    if any(places.is_users(code) for code, _ in stack):
        return False
    names = {code.co_name for code, _ in stack}
    if not names.isdisjoint(("_feed", "_pin_memory_loop")):  # These only carry a loader's data.
        return False
    return "run_forever" in names or _holds_own_code(thread)


def _holds_own_code(thread: threading.Thread) -> bool:
    """Return whether the thread's object leads to any of the user's code.

    What a timer, a pool, a listener or a server will call is not on its stack yet.
    """
    level = [value for name, value in vars(thread).items() if name not in _COMMON_ATTRIBUTES]
    seen: set[int] = set()
    for _ in range(_DEEPEST):
        level = [each for each in level if id(each) not in seen][:_WIDEST]
        seen.update(map(id, level))
        if any(map(_is_own, level)):
            return True
        level = gc.get_referents(*(each for each in level if not issubclass(type(each), _LEAVES)))
    return False


def _is_own(value: Any) -> bool:
    """Return whether a function, class or instance is the user's own.

    A function of ``torch.distributed`` counts too, since it communicates.
    """
    if type(value) is types.FunctionType:
        is_torchs = str(value.__module__).startswith("torch.distributed")
        return is_torchs or places.is_own(value.__code__.co_filename)
    module = (value if issubclass(type(value), type) else type(value)).__module__
    path = getattr(sys.modules.get(module), "__dict__", {}).get("__file__")
    return module == "__main__" or (isinstance(path, str) and places.is_own(path))
