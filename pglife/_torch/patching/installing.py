"""Installs and removes the patches of ``table``, beside those of mocks and of other libraries.

A patch calls whatever it found under the name. At its removal it puts that back only if it still
has the name itself. Otherwise it stays where the other party has put it, and passes each call on.
This module imports no torch.
"""

import contextlib
import functools
import importlib.abc
import importlib.util
import sys
import types
from collections.abc import Callable
from typing import Any

from pglife._torch.patching import diversion
from pglife._torch.patching.table import TARGETS

Call = Callable[..., Any]
_ABSENT = object()


class _Wrapper:
    """One function that stands in for a function, a method or the getter of a property."""

    def __init__(self, owner: Any, name: str, around: Call) -> None:
        self._owner = owner
        self._name = name
        self._found = _past_removed(vars(owner).get(name, _ABSENT))
        self._around: Call | None = around
        found: Any = getattr(owner, name, _do_nothing)
        original: Any = found.fget if isinstance(found, property) else found

        def function(*args: Any, **kwargs: Any) -> Any:
            around = self._around
            return around(original, *args, **kwargs) if around else original(*args, **kwargs)

        self.function = functools.wraps(original)(function)
        vars(function)["_pglife_wrapper"] = self
        self._value = found.getter(function) if isinstance(found, property) else function

    def install(self) -> None:
        setattr(self._owner, self._name, self._value)

    def remove(self) -> None:
        """Stop wrapping, and put back what was found unless another party has the name now."""
        self._around = None
        if vars(self._owner).get(self._name) is not self._value:
            return
        found = _past_removed(self._found)
        if found is _ABSENT:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, found)


def _do_nothing(*args: object, **kwargs: object) -> None:
    pass


def _past_removed(value: object) -> object:
    """Return what lies under any wrappers that have been removed, but were put back by others."""
    while isinstance(function := getattr(value, "fget", value), types.FunctionType):
        wrapper = vars(function).get("_pglife_wrapper")
        # `functools.wraps` copies that attribute to a function of someone else's.
        if wrapper is None or wrapper._value is not value or wrapper._around:
            break
        value = wrapper._found
    return value


class Patches:
    """A set of patches that are removed together."""

    def __init__(self, prepare: Callable[[Call], object] = lambda function: None) -> None:
        """``prepare`` is given each wrapper before it is installed."""
        self._prepare = prepare
        self._installed: set[object] = set()
        self._undo = contextlib.ExitStack()

    def wrap(
        self, target: str, around: Call, *leading: object, on: object = None, name: str = ""
    ) -> None:
        """Call ``around(*leading, original, ...)`` in place of ``target``, if this torch has it.

        A row of the table may stand for several classes or methods. ``on`` and ``name`` then say
        which is meant. Asking for the same patch again does nothing.
        """
        owner, name = _locate(target, on, name)
        if owner is not None and name in vars(owner):
            self._install(owner, name, around, leading)

    def add(self, target: str, around: Call, *, on: object = None) -> None:
        """Do as ``wrap`` does, for a method that a class inherits or lacks."""
        owner, name = _locate(target, on, "")
        self._install(owner, name, around, ())

    def _install(self, owner: Any, name: str, around: Call, leading: tuple[object, ...]) -> None:
        found = vars(owner).get(name)
        if _is_mock(owner, found) or (owner, name, around) in self._installed:
            return
        self._installed.add((owner, name, around))
        wrapper = _Wrapper(owner, name, functools.partial(around, *leading) if leading else around)
        self._prepare(wrapper.function)
        self._undo.callback(wrapper.remove)
        wrapper.install()

    def divert(self, target: str, handler: diversion.Handler) -> None:
        """Take over a function's calls, also under names that were imported before."""
        owner, name = _locate(target, None, "")
        if (target, handler) not in self._installed:
            self._installed.add((target, handler))
            self._undo.callback(diversion.divert(getattr(owner, name), handler))

    def __enter__(self) -> "Patches":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

    def once_imported(self, module: str, patch: Callable[[], None]) -> None:
        """Call ``patch`` now or after the module's import, unless the patches are removed first."""
        self.at_removal(once_imported(module, patch))

    def at_removal(self, undo: Callable[[], object]) -> None:
        """Call ``undo`` when the patches are removed."""
        self._undo.callback(undo)

    def remove(self) -> None:
        self._undo.close()
        self._installed.clear()


def _is_mock(owner: object, found: object) -> bool:
    """Return whether a test has put a mock there, which it expects to find again."""
    if type(found).__module__ == "unittest.mock":
        return True
    return isinstance(owner, type) and found is not None and not hasattr(found, "__get__")


def _locate(target: str, owner: object, name: str) -> tuple[Any, str]:
    """Return the module or class that has the target, or None, and the attribute's name."""
    if target not in TARGETS:
        raise LookupError(f"{target} is not in pglife's table of patches.")
    module, _, path = target.partition(":")
    *outer, last = path.split(".")
    if owner is None:
        owner = sys.modules.get(module)
        for each in outer:
            owner = getattr(owner, each, None)
    return owner, name or last


def once_imported(package: str, then: Callable[[], None]) -> Callable[[], None]:
    """Call ``then`` now or after the package's import, and return what calls that off.

    This puts off the patches for a package until the job imports it.
    """
    if package in sys.modules:
        then()
        return lambda: None
    finder = _ImportHook(package, then)
    sys.meta_path.insert(0, finder)
    return finder.remove


class _ImportHook(importlib.abc.MetaPathFinder):
    """A finder that leaves the finding to the others, and only adds a step to the loading."""

    def __init__(self, package: str, then: Callable[[], None]) -> None:
        self._package = package
        self._then = then
        self._is_asking = False

    def remove(self) -> None:
        self._then = lambda: None
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: object, target: object = None) -> Any:
        if name != self._package or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        if spec is None:
            return None
        run = spec.loader.exec_module

        def exec_module(module: object) -> None:
            vars(spec.loader).pop("exec_module", None)  # Another hook may have done so.
            run(module)
            self._then()

        spec.loader.exec_module = exec_module
        return spec
