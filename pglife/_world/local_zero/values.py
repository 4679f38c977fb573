"""What a dry run knows of an expression's value, and how it finds the source of a function."""

import ast
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import attrs

from pglife._diagnostics import places
from pglife._resume.reach.attributes import Namespace, namespace_of
from pglife._resume.reach.variables import UNBOUND

Definition = ast.FunctionDef | ast.Lambda


@attrs.frozen
class Known:
    """A value that follows from the local rank or the stage. Only these decide a branch."""

    value: int | str | None


@attrs.frozen
class Live:
    """A literal, or an object that exists before the stage begins."""

    value: Any = attrs.field(eq=id)


@attrs.frozen
class Instance:
    """Any instance that the stage makes of one of the user's classes."""

    kind: type = attrs.field(eq=id)


@attrs.frozen
class Function:
    """One of the user's functions."""

    node: Definition
    path: str
    outer: Callable[[str], "Value"] = attrs.field(eq=False)  # It reads the variables around it.
    identity: int  # This tells closures with the same source apart.
    bound: tuple["Value", ...] = ()  # the `self` of a method


class StageHandle:
    """The ``Stage`` that is being checked."""


# None stands for a value that is unknown.
Value = Known | Live | Instance | Function | StageHandle | tuple["Value", ...] | None


def live(value: object) -> Value:
    """Return the value that stands for an existing object."""
    if value is UNBOUND:
        return None
    if type(value) is types.MethodType:
        return bind(live(value.__func__), Live(value.__self__))
    if type(value) is types.FunctionType and (function := _own_function(value)):
        return function
    return Live(value)


def bind(value: Value, owner: Value) -> Value:
    """Return a function as a method of ``owner``, and any other value as it is."""
    return attrs.evolve(value, bound=(owner,)) if isinstance(value, Function) else value


def reader_of(namespace: Namespace) -> Callable[[str], Value]:
    return lambda name: live(namespace.read(name))


def plain(value: Value) -> Any:
    """Return the number, text or tuple of them that a value stands for, or ``UNBOUND``."""
    if isinstance(value, tuple):
        items = tuple(map(plain, value))
        return UNBOUND if any(each is UNBOUND for each in items) else items
    if isinstance(value, Known | Live) and type(value.value) in (int, bool, str, type(None)):
        return value.value
    return UNBOUND


def _own_function(function: types.FunctionType) -> Function | None:
    """Return the user's function, under any decorators of libraries, if it has a source."""

    def is_last(each: Any) -> bool:
        # A function that is a stage of its own is checked when that is entered.
        is_plain = type(each) is types.FunctionType and "_pglife_version" not in vars(each)
        return not is_plain or places.is_own(each.__code__.co_filename)

    inner = inspect.unwrap(function, stop=is_last)
    if type(inner) is not types.FunctionType or not places.is_own(inner.__code__.co_filename):
        return None
    code = inner.__code__
    nodes = _definitions_in(code.co_filename).get((code.co_name, code.co_firstlineno), [])
    if len(nodes) != 1:  # Two lambdas on one line cannot be told apart.
        return None
    return Function(nodes[0], code.co_filename, reader_of(namespace_of(inner, {})), id(inner))


@functools.lru_cache(256)
def _definitions_in(path: str) -> dict[tuple[str, int], list[Definition]]:
    """Return the file's functions, by the name and the first line that their code has."""
    found: dict[tuple[str, int], list[Definition]] = {}
    for node in ast.walk(places.syntax_of(path)):
        if isinstance(node, ast.Lambda):
            found.setdefault(("<lambda>", node.lineno), []).append(node)
        elif isinstance(node, ast.FunctionDef):
            first = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            found.setdefault((node.name, first), []).append(node)
    return found
