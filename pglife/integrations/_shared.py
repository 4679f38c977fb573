"""Finds the variables that a user's class or function shares with other code.

A callback may hold its best score in a global, a class attribute or a ``nonlocal``.
``_own_objects.py`` follows these as it follows an object's attributes, through ``states.Shared``.

These variables are left out, and so stay as a new run makes them: times, what loading writes,
which is taken for a cache, and guards, which often say that something has been set up.
"""

import functools
import inspect
import types
from collections.abc import Collection, Iterable, Iterator, Sequence, Set
from typing import Any

from pglife._resume.reach import assignments
from pglife._resume.reach.instructions import CONSTANT
from pglife._resume.reach.variables import Attribute, Cell, Global, Variable
from pglife._resume.values import anatomy
from pglife._resume.values.anatomy import ATOMS
from pglife.integrations import _of_this_run as of_this_run
from pglife.integrations import _states as states

_Function = types.FunctionType
_Variables = dict[str, dict[str, Variable]]  # by their module, class or function, and by name


def of_class(kind: type, loading: Collection[types.CodeType]) -> list[states.Shared]:
    """Return the stand-ins for what a class's methods share. ``loading`` are those that load."""
    kinds = list(filter(states.is_own, kind.__mro__))
    methods = list(states.functions_of(kinds))
    functions = _with_callees(each for name, each in methods if name != "__init__")
    loaders = _with_callees(each for _, each in methods if each.__code__ in loading)
    every = _with_callees(each for _, each in methods)
    variables = _variables_of(functions, kinds)
    left_out = of_this_run.holding_times(_code_in(every)) | _guards_in(functions, variables)
    left_out |= {name for name, _ in _assignments_in(loaders)}
    return _stand_ins(kind.__name__, variables, left_out)


def of_function(path: str, value: object) -> list[states.Shared]:
    """Return the stand-ins for what a function of the user's, such as a metric, shares."""
    functions = _with_callees(filter(None, [_own_function(value)]))
    variables = _variables_of(functions, ())
    left_out = of_this_run.holding_times(_code_in(functions)) | _guards_in(functions, variables)
    # A number that the function only reads may be another one's guard or deadline.
    assigned = {name for name, _ in _assignments_in(functions)}
    left_out |= _names_of(variables, ATOMS) - assigned
    return _stand_ins(path, variables, left_out)


def of_partial(path: str, partial: "functools.partial[Any]") -> list[states.Shared]:
    """Return the stand-in for a partial's arguments, which its function can change in place."""
    given = {str(index): each for index, each in enumerate(partial.args)} | partial.keywords
    variables: _Variables = {"arguments": {name: Global(given, name) for name in given}}
    return _stand_ins(path, variables, set())


def _variables_of(functions: Sequence[_Function], kinds: Sequence[type]) -> _Variables:
    """Return the globals, outer variables and class attributes that the functions name."""
    attributes = {name for code in _code_in(functions) for name in code.co_names}
    found: _Variables = {}
    for holder in *kinds, *(each for function in functions for each in _holders_named_by(function)):
        title = anatomy.name_of(holder) if callable(holder) else holder.__name__
        found[title] = {name: Attribute(holder, name) for name in attributes}
    cells: set[int] = set()  # Several methods may have the same one.
    for function in functions:
        module = str(function.__module__).replace("__mp_main__", "__main__")
        variables = found.setdefault(module, {})
        names = _globals_in(function.__code__)
        variables |= {name: Global(function.__globals__, name) for name in names}
        for name, cell in _cells_of(function).items():
            if id(cell.cell) not in cells:
                cells.add(id(cell.cell))
                found.setdefault(anatomy.name_of(function), {})[name] = cell
    return found


def _cells_of(function: _Function) -> dict[str, Cell]:
    """Return the variables that the function has from the functions around it."""
    cells = map(Cell, function.__closure__ or ())
    return dict(zip(function.__code__.co_freevars, cells, strict=True))


def _stand_ins(user: str, variables: _Variables, left_out: Set[str]) -> list[states.Shared]:
    """Return one stand-in for each module, class or function that has variables to keep."""
    return [
        states.Shared(user, title, kept)
        for title, named in variables.items()
        if (kept := _without(named, left_out))
    ]


def _names_of(variables: _Variables, kinds: Collection[type]) -> set[str]:
    """Return the names of the variables that now hold a value of one of these types."""
    pairs = (pair for named in variables.values() for pair in named.items())
    return {name for name, each in pairs if type(each.read()) in kinds}


def _without(variables: dict[str, Variable], left_out: Set[str]) -> dict[str, Variable]:
    names = sorted(variables.keys() - left_out)
    return {name: variables[name] for name in names if not name.startswith("__")}


def _holders_named_by(function: _Function) -> Iterator[Any]:
    """Yield the user's modules, classes and functions among the variables that a function names."""
    values: list[Any] = list(map(function.__globals__.get, sorted(_globals_in(function.__code__))))
    values += [each.read() for name, each in _cells_of(function).items() if name != "__class__"]
    for value in values:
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


def _guards_in(functions: Sequence[_Function], variables: _Variables) -> set[str]:
    """Return the names of the variables by which the functions may decide to set something up.

    One kind is a flag that only ever gets constants, and that is read on the way to an assignment
    to it. The other is a set in which a function may look something up.
    """
    assigned = set(_assignments_in(functions))
    flags = {name for name, _ in assigned if (name, False) not in assigned}
    sets = _names_of(variables, [set])
    guards: set[str] = set()
    for function in functions:
        code = _code_in([function])
        read = states.names_used_by(code, "LOAD_GLOBAL", "LOAD_ATTR", "LOAD_DEREF")
        if read_flags := read & flags:
            reached = _assignments_in(_named_from(function, functions))
            guards |= read_flags & {name for name, _ in reached}
        if states.names_used_by(code, "CONTAINS_OP"):
            guards |= read & sets
    return guards


def _named_from(function: _Function, others: Sequence[_Function]) -> list[_Function]:
    """Return the function, and those of the others that it may call, going by their names."""
    found = [function]
    for caller in found:  # The list grows meanwhile.
        names = {name for code in _code_in([caller]) for name in code.co_names}
        found += [each for each in others if each.__name__ in names and each not in found]
    return found
