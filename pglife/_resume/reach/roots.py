"""The values that a region of code reaches directly, each with the path by which it does.

These *roots* are where the inventory's walk through the values begins.
"""

import builtins
import enum
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any

import attrs
import torch

from pglife._resume.reach import attributes
from pglife._resume.reach.attributes import Namespace
from pglife._resume.reach.ownership import Ownership, is_library, package_of
from pglife._resume.reach.uses import Part, Use, Uses
from pglife._resume.reach.variables import UNBOUND, Attribute, Cell, Global, Variable
from pglife._resume.values import configs, tools


class Role(enum.Enum):
    """What the code does with a root."""

    READ = enum.auto()  # The code may read all of it, so it is an input.
    ASSIGNED = enum.auto()  # The code assigns to one of its attributes.
    PASSED = enum.auto()  # The code only passes through it, or shows it.
    REBOUND = enum.auto()  # The value is a variable to which the code assigns.
    LIBRARY = enum.auto()  # The path is the name of a library's module.
    ENVIRONMENT = enum.auto()  # The path is the variable's name, if that is a constant.


@attrs.frozen(eq=False)
class Root:
    """A value that code names, with the use of a variable that has led to it."""

    role: Role
    path: str
    value: Any = None
    use: Use | None = None


class Labels:
    """Gives each variable, class and function a label: its name, with a number if that is taken.

    The labels of code are carried over from ``earlier``.
    """

    def __init__(self, earlier: "Labels | None" = None) -> None:
        self._given: dict[object, str] = {}
        self._taken: set[str] = set()
        self._held: list[object] = []  # These are held, so that their ids are not reused.
        self._of_code: dict[types.CodeType, str] = earlier._of_code if earlier else {}

    def _label(self, key: object, name: str) -> str:
        if key not in self._given:
            label = name
            number = 1
            while label in self._taken:
                number += 1
                label = f"{name}#{number}"
            self._given[key] = label
            self._taken.add(label)
        return self._given[key]

    def of_object(self, value: object, name: str) -> str:
        self._held.append(value)
        return self._label(id(value), name)

    def of_variable(self, variable: Variable, name: str, code: types.CodeType) -> str:
        value = variable.read()
        if isinstance(variable, Cell | Global) and issubclass(type(value), type):
            return self.of_object(value, name)
        if isinstance(variable, Global):
            return self._label((id(variable.namespace), name), name)
        return self._label(id(variable.cell) if isinstance(variable, Cell) else (code, name), name)

    def of_code(self, code: types.CodeType, name: str) -> str:
        if code not in self._of_code:
            self._of_code[code] = self._label(code, f"{name}()").replace("()", "")
        return self._of_code[code]


def reached_by(
    namespace: Namespace,
    uses: Uses,
    live: Collection[str] | None,
    ownership: Ownership,
    labels: Labels,
) -> list[Root]:
    """Return the roots of these uses, models first, in an order that the code's does not affect.

    ``live`` are the variables that are live where the region begins, or None for a whole function.
    """
    reads = list(uses.reads)
    if attributes.sees_all_variables(uses.reads):
        code = namespace.code
        every = *namespace.globals, *code.co_varnames, *code.co_cellvars, *code.co_freevars
        reads += [Use(name) for name in every if not name.startswith("_")]
    found: list[Root] = []
    for use in sorted(reads, key=lambda each: each.name):
        if live is None or use.name in live or use.name not in uses.stores:
            is_shown = _is_only_shown(use, uses, namespace, ownership)
            for root in _roots_of(use, is_shown, namespace, ownership, labels):
                found.append(attrs.evolve(root, use=use if use in uses.reads else None))
    if live is None:
        for name in sorted(uses.stores):
            variable = namespace.variable(name)
            if isinstance(variable, Cell | Global):
                label = labels.of_variable(variable, name, namespace.code)
                found.append(Root(Role.REBOUND, label, variable))

    def order(root: Root) -> tuple[object, ...]:
        is_model = issubclass(type(root.value), torch.nn.Module)
        return root.role is not Role.READ, not is_model, root.path

    return sorted(found, key=order)


def _roots_of(
    use: Use, is_shown: bool, namespace: Namespace, ownership: Ownership, labels: Labels
) -> Iterator[Root]:
    """Yield the values that one use of a variable passes through, and the one that it ends at."""
    variable = namespace.variable(use.name)
    value = variable.read() if variable else UNBOUND
    if attributes.reads_environment(use, value):
        key = next((part.key for part in use.parts if part.is_item or part.is_test), "")
        yield Root(Role.ENVIRONMENT, str(key))
    if variable is None or value is UNBOUND or use.name.startswith("__"):
        return
    label = labels.of_variable(variable, use.name, namespace.code)
    for each in attributes.narrowed(use, namespace, ownership):
        for count in range(len(each.parts)):
            passed = attributes.follow(value, each.parts[:count], ownership)
            yield Root(Role.PASSED, label + passed.suffix, passed.value)
        reached = attributes.follow(value, each.parts, ownership)
        is_module = issubclass(type(reached.value), types.ModuleType)
        if is_module and not ownership.has_namespace(vars(reached.value)):
            yield Root(Role.LIBRARY, str(vars(reached.value).get("__name__")))
            if each.assigns:
                yield from _assigned_in_library(reached.value, reached.rest, each.assigns)
            continue
        is_assigned = each.assigns and not (
            reached.rest or issubclass(type(reached.value), torch.Tensor)
        )
        is_plain = is_assigned and attributes.has_plain_attribute(reached.value, each.assigns or "")
        is_logged = configs.is_wandbs(reached.value) and reached.rest[:1] == (Part("update"),)
        if is_plain:
            role = Role.ASSIGNED
        elif is_shown or is_logged:
            role = Role.PASSED
        else:
            role = Role.READ
        counted = sys.argv[1:] if reached.value is sys.argv else reached.value
        yield Root(role, label + reached.suffix, counted)


def _assigned_in_library(owner: Any, parts: tuple[Part, ...], name: str) -> Iterator[Root]:
    """Yield the attribute that code sets by way of a library's module, as in ``F.gelu = own``."""
    path = [str(vars(owner).get("__name__")), *(str(each.key) for each in parts), name]
    if not is_library(package_of(path[0])):
        return
    for part in parts:
        owner = None if part.is_item else vars(owner).get(part.key)
        if not issubclass(type(owner), type | types.ModuleType):
            return
    yield Root(Role.REBOUND, ".".join(path), Attribute(owner, name))


def _is_only_shown(use: Use, uses: Uses, namespace: Namespace, ownership: Ownership) -> bool:
    """Return whether the value goes straight to ``print``, a logger or TensorBoard."""
    if not use.callee:
        return False
    callee = namespace.read(use.callee.name)
    if use.callee == Use("print") and callee in (UNBOUND, builtins.print):
        return not any(e.callee == use.callee and e.parameter == "file" for e in uses.reads)
    reached = attributes.follow(callee, use.callee.parts, ownership)
    return bool(reached.rest) and tools.is_reporter(reached.value)
