"""The globals and class attributes that the methods of a user's class share.

A callback may hold its best score in either. ``_own_objects.py`` follows them as it follows the
attributes of an object, through the stand-ins here.
"""

import dis
import functools
import inspect
import types
from collections.abc import Iterable, Set
from typing import Any

from pglife._resume.reach import assignments
from pglife._resume.reach.variables import UNBOUND, Attribute, Global, Variable
from pglife._resume.values import anatomy

_GLOBAL_USES = "LOAD_GLOBAL", "STORE_GLOBAL"


class Shared:
    """Stands for an object whose attributes are some variables."""

    def __init__(self, title: str, variables: dict[str, Variable]) -> None:
        self.title = title  # the name of their module or class
        self.variables = variables

    def values(self) -> dict[str, Any]:
        """Return the values that are data, by their names."""
        found = {name: each.read() for name, each in self.variables.items()}
        return {name: each for name, each in found.items() if _is_data(each)}


def _is_data(value: object) -> bool:
    kind = type(value)
    is_code = issubclass(kind, type | types.ModuleType | types.BuiltinFunctionType)
    return not (value is UNBOUND or is_code or hasattr(kind, "__get__"))


def of_class(kind: type, left_out: Set[str]) -> Shared:
    """Return the attributes that the class itself has."""
    names = sorted(anatomy.attributes_of(kind).keys() - left_out)
    return Shared(kind.__name__, {name: Attribute(kind, name) for name in names})


def globals_of(functions: Iterable[types.FunctionType], left_out: Set[str]) -> list[Shared]:
    """Return the globals that the functions name, with one stand-in for each module."""
    modules: dict[str, dict[str, Variable]] = {}
    for function in functions:
        module = str(function.__module__).replace("__mp_main__", "__main__")
        for name in _named_by(function.__code__) - left_out:
            modules.setdefault(module, {})[name] = Global(function.__globals__, name)
    return [Shared(module, dict(sorted(found.items()))) for module, found in modules.items()]


def with_callees(functions: Iterable[types.FunctionType]) -> list[types.FunctionType]:
    """Return the functions, and those of the same modules that they name in turn."""
    found = list(functions)
    for function in found:  # The list grows meanwhile.
        for name in sorted(_named_by(function.__code__)):
            value = function.__globals__.get(name)
            callee = inspect.unwrap(value) if type(value) is types.FunctionType else None
            is_beside = getattr(callee, "__globals__", None) is function.__globals__
            if callee and is_beside and callee not in found:
                found.append(callee)
    return found


@functools.lru_cache(4096)
def _named_by(code: types.CodeType) -> frozenset[str]:
    steps = (each for inner in assignments.nested_in(code) for each in dis.get_instructions(inner))
    return frozenset(each.argval for each in steps if each.opname in _GLOBAL_USES)


def written_by(functions: Iterable[types.FunctionType]) -> set[str]:
    """Return the globals that the functions assign to, or whose items or attributes they set."""
    found = set()
    for code in (each for one in functions for each in assignments.nested_in(one.__code__)):
        targets = (each.target for each in assignments.effects_in(code) if each.target)
        found |= {e.value for e in targets if e.kind == assignments.NAME} & _named_by(code)
    return found
