"""Variables that can be read and assigned to from outside the code that they belong to.

The inventory reads the user's variables through these, and a resumed loop writes them back.
"""

import ctypes
import inspect
import sys
from collections.abc import MutableMapping
from types import CellType, FrameType
from typing import Any, Protocol

import attrs

UNBOUND: Any = object()  # This stands for the value of a variable that has none.


class Variable(Protocol):
    """A variable of the user's code."""

    def read(self) -> Any:
        """Return the variable's value, or ``UNBOUND``."""

    def write(self, value: Any) -> None: ...

    def delete(self) -> None: ...


@attrs.frozen(eq=False)
class Global:
    """A global variable, or a variable of the environment."""

    namespace: MutableMapping[str, Any]
    name: str

    def read(self) -> Any:
        return self.namespace.get(self.name, UNBOUND)

    def write(self, value: Any) -> None:
        self.namespace[self.name] = value

    def delete(self) -> None:
        del self.namespace[self.name]


@attrs.frozen(eq=False)
class Attribute:
    """An attribute of a library's module or class."""

    owner: object
    name: str

    def read(self) -> Any:
        return vars(self.owner).get(self.name, UNBOUND)

    def write(self, value: Any) -> None:
        setattr(self.owner, self.name, value)

    def delete(self) -> None:
        delattr(self.owner, self.name)


@attrs.frozen(eq=False)
class Cell:
    """A variable of an enclosing function."""

    cell: CellType

    def read(self) -> Any:
        try:
            return self.cell.cell_contents
        except ValueError:
            return UNBOUND

    def write(self, value: Any) -> None:
        self.cell.cell_contents = value

    def delete(self) -> None:
        del self.cell.cell_contents


@attrs.frozen(eq=False)
class Argument:
    """A parameter of a function that has yet to be called."""

    value: Any

    def read(self) -> Any:
        return self.value

    def write(self, value: Any) -> None:
        raise TypeError("an assignment to a parameter ends with its call")

    def delete(self) -> None:
        self.write(None)


@attrs.frozen(eq=False)
class Local:
    """A variable of a running function. It is written as debuggers write it."""

    frame: FrameType
    name: str

    def read(self) -> Any:
        variables = self.frame.f_locals
        value = variables.get(self.name, UNBOUND)
        self._drop_copy(variables)
        return value

    def write(self, value: Any) -> None:
        variables = self.frame.f_locals
        variables[self.name] = value
        if sys.version_info < (3, 13):
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self.frame), ctypes.c_int(0))
        self._drop_copy(variables)

    def delete(self) -> None:
        self.write(None)  # Python lets no other code unbind it.

    def _drop_copy(self, variables: Any) -> None:
        """Clear ``f_locals``, which before Python 3.13 is a copy that holds old values alive."""
        if sys.version_info < (3, 13):
            variables.clear()


def variable_in(frame: FrameType, name: str) -> Variable:
    """Return the variable that this name stands for in a running frame."""
    code = frame.f_code
    if not code.co_flags & inspect.CO_OPTIMIZED:
        own = frame.f_locals
        is_apart = own is not frame.f_globals and type(own) is dict and name in own
        return Global(own if is_apart else frame.f_globals, name)
    if name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
        return Local(frame, name)
    return Global(frame.f_globals, name)
