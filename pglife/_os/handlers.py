"""The one way in which pglife keeps what a user's signal handler raises from being swallowed.

A handler may raise anywhere, and anything: an alarm's ``TimeoutError`` is an ``OSError``. pglife's
own ``except OSError`` would take that for a socket's fault. So, as trio does with Ctrl-C:

- Each handler runs through ``_Followed``, which marks its exception with the signal.
- Inside a function that is decorated with ``deferring``, the handler runs at once, but its
  exception is held. It is raised at the next ``checkpoint``, or as the outermost such function
  returns. Every wait of pglife's passes a checkpoint, outside any such ``except``.
- Where such a function calls code of the user's that may run for long, it uses ``interruptibly``.

Only an ``Exception`` is held. No clause swallows ``KeyboardInterrupt`` or ``SystemExit``.
The stack alone says whether to hold, so no exception can leave a flag set by accident.
"""

import contextlib
import functools
import signal
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import ParamSpec, Protocol, TypeVar

from pglife._errors import mark_with_signal
from pglife._os import signals
from pglife._os.threads import is_main_thread

_P = ParamSpec("_P")
_T = TypeVar("_T")
_held: list[Exception] = []  # at most one
# By these signals a person or a scheduler asks a job to end, or warns it that its time is up.
_REQUESTS = (
    *(signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2),
    *(signal.SIGHUP, signal.SIGXCPU, signal.SIGALRM),
)


class Observer(Protocol):
    """Something that looks at the user's handlers of requests to end, as they run."""

    def around(self, handler: object, number: int) -> contextlib.AbstractContextManager[None]:
        """Return the context in which the handler runs."""


observers: weakref.WeakSet[Observer] = weakref.WeakSet()


def deferring(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Decorate a function in which a handler's exception is held until a checkpoint."""

    @functools.wraps(function)
    def holding_exceptions(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        try:
            return function(*args, **kwargs)
        finally:
            del args, kwargs  # An exception among them would make a cycle with its traceback.
            if _held and not _is_deferred(sys._getframe()):
                checkpoint()

    return holding_exceptions


def interruptibly(function: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Call a function in which a handler's exception is raised at once."""
    if _held:
        checkpoint()
    return function(*args, **kwargs)


def checkpoint() -> None:
    """Raise the exception that is held, if there is one."""
    if _held and is_main_thread():
        raise _held.pop()


def call(handler: Callable[..., object], number: int, frame: FrameType | None) -> None:
    """Call a handler. If it is the user's, and the signal is a request to end, observers see it."""
    with contextlib.ExitStack() as stack:
        is_tick = number == signal.SIGALRM and signal.getitimer(signal.ITIMER_REAL)[1]
        if number in _REQUESTS and not (is_tick or _is_pglifes(handler)):
            for each in list(observers):
                stack.enter_context(each.around(handler, number))
        handler(number, frame)


def of_requests() -> list[object]:
    """Return the user's handlers of requests to end, also those that one of pglife's calls."""
    found = (users(signals.get_handler(number)) for number in _REQUESTS)
    return [getattr(each, "previous", None) if _is_pglifes(each) else each for each in found]


def _is_pglifes(handler: object) -> bool:
    return type(handler).__module__.startswith("pglife.")


class _Followed:
    """A wrapper around one handler of the user's, which marks and may hold its exception."""

    def __init__(self, handler: Callable[..., object]) -> None:
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        try:
            call(self.handler, number, frame)
        except BaseException as error:
            mark_with_signal(error, number)
            # A second exception is not held, so that the user can always insist.
            if (
                _held
                or not isinstance(error, Exception)
                or not _is_deferred(sys._getframe().f_back)
            ):
                raise
            _held.append(error)


_DEFERRING = deferring(print).__code__
_INTERRUPTIBLE = interruptibly.__code__, _Followed.__call__.__code__


def _is_deferred(interrupted: FrameType | None) -> bool:
    """Return whether the frame is under ``deferring``, with nothing interruptible in between."""
    frame = interrupted
    while frame is not None and frame.f_code not in _INTERRUPTIBLE:
        # The decorator's own lines may be past their last look at what is held.
        if frame.f_code is _DEFERRING and frame is not interrupted:
            return True
        frame = frame.f_back
    return False


def followed(handler: object) -> object:
    """Return what to give Python in place of a handler."""
    if callable(handler) and handler is not signal.default_int_handler:
        return handler if isinstance(handler, _Followed) else _Followed(handler)
    return handler


def users(handler: object) -> object:
    """Return the handler that the user gave, for one that Python has."""
    return handler.handler if isinstance(handler, _Followed) else handler


def follow_all() -> None:
    """Wrap every handler that the user has installed."""
    _replace_all(followed)


def leave_all() -> None:
    """Put the user's own handlers back in place of the wrappers."""
    _replace_all(users)


def _replace_all(replacement: Callable[[object], object]) -> None:
    if not is_main_thread():  # No other thread can set a handler, and none runs one.
        return
    for number in signals.ALL:
        before = signals.get_handler(number)
        after = replacement(before)
        if after is not before:
            signals.swap_handler(number, after)
