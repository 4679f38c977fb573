"""Has the user's signal handlers run through ``_os.handlers``, without the user seeing that."""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from pglife._os import handlers
from pglife._torch.patching.installing import Patches

_patches = Patches()
_holders: set[object] = set()


def hold() -> Callable[[], None]:
    """Follow the handlers until the function that this returns is called. Holds may overlap."""
    holder = object()

    def release() -> None:
        _holders.discard(holder)
        if not _holders:
            _stop()

    _holders.add(holder)
    _patches.wrap("_signal:signal", _set)
    _patches.wrap("_signal:getsignal", _get)
    handlers.follow_all()
    return release


@contextlib.contextmanager
def following() -> Iterator[None]:
    """Follow the handlers within the block."""
    release = hold()
    try:
        yield
    finally:
        release()


def _stop() -> None:
    handlers.leave_all()
    _patches.remove()


def _after_fork() -> None:
    """End every hold in a forked child, which has no part in its parent's job."""
    if _holders:
        _holders.clear()
        _stop()


def _set(original: Callable[..., Any], number: int, handler: object, /) -> object:
    return handlers.users(original(number, handlers.followed(handler)))


def _get(original: Callable[..., Any], number: int, /) -> object:
    return handlers.users(original(number))


os.register_at_fork(after_in_child=_after_fork)
