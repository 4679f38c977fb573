"""Takes over the calls of one of torch's functions, under whatever name they were imported.

Replacing the module's attribute would miss ``from torch.distributed import init_process_group``,
so the function's own code is replaced. This module imports no torch.
"""

import contextlib
import contextvars
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

from pglife._os.signatures import signature_of

# A handler gets the function to call next, which takes the original's arguments, and those
# arguments by name.
Handler = Callable[[Callable[..., Any], dict[str, Any]], Any]

_is_own = contextvars.ContextVar("pglife's own call", default=False)
_diversions: dict[object, "_Diversion"] = {}


def divert(function: Callable[..., Any], handler: Handler) -> Callable[[], None]:
    """Send the function's calls to a handler, and return what removes that handler.

    The newest handler comes first.
    """
    bare = inspect.unwrap(function) if type(function) is types.FunctionType else None
    if type(bare) is not types.FunctionType or bare.__closure__:
        return lambda: None  # It is written in C, or a mock has taken its name.
    diversion = _diversions.get(bare) or _Diversion(bare)
    _diversions[bare] = diversion
    diversion.handlers.append(handler)
    return functools.partial(diversion.remove, handler)


@contextlib.contextmanager
def undiverted() -> Iterator[None]:
    """Let the calls within this block go straight to torch's own code."""
    token = _is_own.set(True)
    try:
        yield
    finally:
        _is_own.reset(token)


def _entry(*args: Any, _diversion: Any, **kwargs: Any) -> Any:
    """This code replaces a diverted function's. It runs with that function's globals."""
    return _diversion.call(args, kwargs)


class _Diversion:
    """One function whose code has been replaced, with its handlers and a copy of the original."""

    def __init__(self, function: Any) -> None:
        self.handlers: list[Handler] = []
        self._function = function
        self._signature = signature_of(function)
        original = types.FunctionType(function.__code__, function.__globals__)
        self._original = original
        original.__defaults__ = function.__defaults__
        original.__kwdefaults__ = function.__kwdefaults__
        function.__signature__ = self._signature
        function.__kwdefaults__ = {**(function.__kwdefaults__ or {}), "_diversion": self}
        function.__code__ = _entry.__code__

    def remove(self, handler: Handler) -> None:
        """Remove a handler, and give the function its own code back after the last."""
        self.handlers.remove(handler)
        if not self.handlers:
            function = self._function
            if function.__code__ is not _entry.__code__:
                return  # Someone else has replaced the code since, and may put this back.
            function.__code__ = self._original.__code__
            function.__kwdefaults__ = self._original.__kwdefaults__
            del function.__signature__, _diversions[function]

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            arguments = self._signature.bind(*args, **kwargs).arguments
        except TypeError:
            arguments = None  # torch's own error has the function's name.
        if arguments is None or _is_own.get():
            return self._original(*args, **kwargs)
        return self._pass_on(list(self.handlers), **arguments)

    def _pass_on(self, handlers: list[Handler], /, **arguments: Any) -> Any:
        """Call the newest of these handlers, which may go on to the older ones."""
        if not handlers:
            return self._original(**arguments)
        return handlers[-1](functools.partial(self._pass_on, handlers[:-1]), arguments)
