"""Giving single objects of a trainer other methods, for as long as it runs."""

import contextlib
from collections.abc import Callable
from typing import Any


class Replacements:
    def __init__(self) -> None:
        self._undo = contextlib.ExitStack()

    def replace(self, owner: Any, name: str, method: Callable[..., Any]) -> None:
        if name in vars(owner):
            self._undo.callback(setattr, owner, name, getattr(owner, name))
        else:
            self._undo.callback(delattr, owner, name)
        setattr(owner, name, method)

    def wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        """Call ``around(original, ...)`` in place of the method."""
        original = getattr(owner, name)
        self.replace(owner, name, lambda *args, **kwargs: around(original, *args, **kwargs))

    def call_after(self, owner: Any, name: str, function: Callable[[], None]) -> None:
        def around(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            function()
            return result

        self.wrap(owner, name, around)

    def at_close(self, function: Callable[[], object]) -> None:
        self._undo.callback(function)

    def close(self) -> None:
        self._undo.close()
