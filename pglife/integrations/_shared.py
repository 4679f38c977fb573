"""Finds the variables that the methods of a user's class share with other code.

A callback may hold its best score in a global, a class attribute or a ``nonlocal``.
``_own_objects.py`` follows these as it follows an object's attributes, through ``states.Shared``.
"""

import functools
import inspect
import types
from collections.abc import Collection, Iterable, Iterator, Set
from typing import Any

from pglife._resume.reach import assignments
from pglife._resume.reach.instructions import CONSTANT
from pglife._resume.reach.variables import Attribute, Cell, Global, Variable
from pglife._resume.values import anatomy
from pglife.integrations import _of_this_run as of_this_run
from pglife.integrations import _states as states

_Function = types.FunctionType


def stand_ins(kind: type, loading: Collection[types.CodeType]) -> list[states.Shared]:
    """Return the variables, with one stand-in for each module, class or function that has some.

    These are left out, and so stay as a new run makes them: times, what the ``loading`` methods
    write, which is taken for a cache, and flags, which often say that something has been set up.
    """
    kinds = list(filter(states.is_own, kind.__mro__))
    methods = list(states.functions_of(kinds))
    functions = _with_callees(each for name, each in methods if name != "__init__")
    loaders = _with_callees(each for _, each in methods if each.__code__ in loading)
    every = _with_callees(each for _, each in methods)
    left_out = of_this_run.holding_times(_code_in(every)) | _flags_in(functions)
    left_out |= {name for name, _ in _assignments_in(loaders)}

    attributes = {name for code in _code_in(functions) for name in code.co_names}
    found: dict[str, dict[str, Variable]] = {}
    for holder in *kinds, *(each for function in functions for each in _holders_named_by(function)):
        title = anatomy.name_of(holder) if callable(holder) else holder.__name__
        found[title] = {name: Attribute(holder, name) for name in attributes}
    for function in functions:
        module = str(function.__module__).replace("__mp_main__", "__main__")
        variables = found.setdefault(module, {})
        names = _globals_in(function.__code__)
        variables |= {name: Global(function.__globals__, name) for name in names}
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        rebound = states.names_used_by(_code_in([function]), "STORE_DEREF")
        variables = found.setdefault(anatomy.name_of(function), {})
        variables |= {name: Cell(cell) for name, cell in cells if name in rebound}
    return [
        states.Shared(kind, title, kept)
        for title, variables in found.items()
        if (kept := _without(variables, left_out))
    ]


def _without(variables: dict[str, Variable], left_out: Set[str]) -> dict[str, Variable]:
    names = sorted(variables.keys() - left_out)
    return {name: variables[name] for name in names if not name.startswith("__")}


def _holders_named_by(function: _Function) -> Iterator[Any]:
    """Yield the user's modules, classes and functions among the globals that a function names."""
    for name in sorted(_globals_in(function.__code__)):
        value: Any = function.__globals__.get(name)
        if type(value) is types.ModuleType:
            is_own = states.is_own_module(vars(value))
        elif type(value) is _Function:
            is_own = _own_function(value) is not None
        else:
            is_own = issubclass(type(value), type) and states.is_own(value)
        if is_own:
            yield value


def _own_function(value: object) -> _Function | None:
    """Return the user's function that the value is or wraps, if there is one."""
    inner = inspect.unwrap(value) if type(value) is _Function else None
    is_own = type(inner) is _Function and states.is_own_module(inner.__globals__)
    return inner if is_own else None


def _with_callees(functions: Iterable[_Function]) -> list[_Function]:
    """Return the functions, and those of the user's that they name in turn."""
    found = list(functions)
    for function in found:  # The list grows meanwhile.
        for holder in _holders_named_by(function):
            is_module = type(holder) is types.ModuleType
            named = map(vars(holder).get, function.__code__.co_names) if is_module else [holder]
            found += [e for e in map(_own_function, named) if e and e not in found]
    return found


def _code_in(functions: Iterable[_Function]) -> list[types.CodeType]:
    return [code for each in functions for code in assignments.nested_in(each.__code__)]


@functools.lru_cache(4096)
def _globals_in(code: types.CodeType) -> frozenset[str]:
    """Return the globals that the code reads or assigns to."""
    return states.names_used_by(assignments.nested_in(code), "LOAD_GLOBAL", "STORE_GLOBAL")


def _assignments_in(functions: Iterable[_Function]) -> Iterator[tuple[str, bool]]:
    """Yield each name in the target of an assignment, with whether it gets a constant itself."""
    for code in _code_in(functions):
        for _, target, value in assignments.effects_in(code):
            if target:
                *holders, last = target.value, *(part.key for part in target.parts)
                yield from ((str(each), False) for each in holders)
                is_item = bool(target.parts) and target.parts[-1].is_item
                if not is_item:
                    yield str(last), value.kind == CONSTANT


def _flags_in(functions: Iterable[_Function]) -> set[str]:
    """Return the names that are assigned to, and only ever get constants."""
    found = set(_assignments_in(functions))
    return {name for name, _ in found if (name, False) not in found}
