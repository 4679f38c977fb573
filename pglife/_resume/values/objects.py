"""The objects in an inventory, by their paths, with a node for each that can change.

A snapshot refers to these *known* objects by their paths, in place of copying them, so that a later
run connects what it loads to its own objects.
"""

import collections
import contextlib
import enum
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pglife._resume.inputs.kinds import Ignored
from pglife._resume.reach.ownership import Ownership
from pglife._resume.reach.variables import Variable
from pglife._resume.values import anatomy, configs, holders, nodes, worker_state
from pglife._resume.values.anatomy import ATOMS, Form, Parts
from pglife._resume.values.contents import Contents
from pglife._resume.values.digest import Digester
from pglife._resume.values.holders import Holder
from pglife._resume.values.nodes import Node, Reference, Whole

_PLAIN = dict, list, set, collections.deque, collections.OrderedDict, collections.defaultdict


class Coverage(enum.Enum):
    """How far the holder of an outer object covers the objects inside it."""

    OPEN = enum.auto()  # The inner objects are saved one by one.
    SEALED = enum.auto()  # The outer holder saves them, so they get no nodes.
    EXCUSED = enum.auto()  # They are saved one by one where possible, else by the outer holder.


class ObjectTable:
    """The objects that an inventory has met, and their nodes."""

    def __init__(self, ownership: Ownership, contents: Contents) -> None:
        self._ownership = ownership
        self.mark = functools.partial(_mark, ownership, contents)
        self._contents = contents
        self.nodes: dict[str, Node] = {}
        self._known: dict[str, Reference] = {}
        self._fixed: dict[str, Reference] = {}  # the user's code and tools, which are never saved
        self._with_nodes: set[tuple[int, type]] = set()
        self._around: list[Coverage] = []  # one for each object that the walk is inside

    def digest(self, value: object) -> str:
        return Digester(self._ownership, self._contents).digest(value)

    def know(self, path: str, value: object) -> None:
        """Note an object, so that a record refers to the later run's object and holds no copy."""
        if type(value) not in ATOMS and type(value) not in (tuple, torch.device):
            self._known.setdefault(path, nodes.reference_to(value))

    def known(self) -> dict[str, object]:
        """Return the known objects that are alive, and the parts of models, by their paths."""
        found = _alive(self._fixed) | _alive(self._known)
        for path, module in list(found.items()):
            if issubclass(type(module), torch.nn.Module):
                parts: Any = module
                named = *parts.named_modules(), *parts.named_parameters(), *parts.named_buffers()
                found |= {f"{path}.{name}": each for name, each in named if name}
        return found

    def fixed(self) -> dict[str, object]:
        """Return the user's functions and classes, and the tools, by their paths."""
        return _alive(self._fixed)

    def add(self, path: str, node: Node) -> None:
        """Add a node, unless its object already has one of the same class."""
        key = id(node.value), type(node)
        if type(node) is nodes.Binding or key not in self._with_nodes:
            self._with_nodes.add(key)
            self.nodes.setdefault(path, node)

    def add_tool(self, path: str, value: object) -> None:
        self._fixed.setdefault(f"{path}<file>", nodes.reference_to(value))

    def add_binding(self, path: str, variable: Variable) -> None:
        """Add a node for a variable that code assigns to."""
        if f"{path} =" not in self.nodes:
            self.add(f"{path} =", nodes.Binding(variable))

    def add_assigned(self, path: str, value: object, ignored: Ignored) -> None:
        """Add a node for an object to whose attributes code assigns."""
        self.know(path, value)
        if configs.is_omegaconf(value):
            self.add(path, Whole(value, self.mark, holders.Config))
        elif not nodes.is_left_alone(value):
            self._add_attributes(path, value, ignored)

    def _add_attributes(self, path: str, value: object, ignored: Ignored) -> None:
        names = functools.partial(_is_ignored, ignored, path) if ignored else None
        self.add(f"{path}.__dict__", nodes.Attributes(value, names))

    @contextlib.contextmanager
    def within(self, coverage: Coverage) -> Iterator[None]:
        """Return a context in which the objects that are added have this coverage."""
        self._around.append(coverage)
        try:
            yield
        finally:
            self._around.pop()

    @property
    def is_sealed(self) -> bool:
        """Return whether an outer object's holder saves the objects that are added now."""
        return self._around[-1:] == [Coverage.SEALED]

    @contextlib.contextmanager
    def adding(self, path: str, value: Any, parts: Parts, ignored: Ignored) -> Iterator[None]:
        """Add the value's nodes, and return the context in which to add its children."""
        form = parts.form
        is_class = issubclass(type(value), type)
        is_independent = is_class or issubclass(
            type(value), torch.nn.Module | torch.optim.Optimizer
        )
        coverage = self._around[-1] if self._around and not is_independent else Coverage.OPEN
        if form is Form.FUNCTION or (is_class and form is Form.ATTRIBUTES):
            self._fixed.setdefault(path, nodes.reference_to(value))
        if form is Form.FUNCTION:
            self._add_attributes(path, value, ignored)
        if form is Form.TOOL and nodes.is_left_alone(value):
            self._fixed.setdefault(path, nodes.reference_to(value))
        elif coverage is not Coverage.SEALED and form not in (
            Form.CONSTANT,
            Form.TOOL,
            Form.FUNCTION,
        ):
            self.know(path, value)
            coverage = self._add_nodes(path, value, form, ignored, coverage)
        elif issubclass(type(value), torch.nn.Module):
            self.know(path, value)
        with self.within(coverage):
            yield

    def _add_nodes(
        self, path: str, value: Any, form: Form, ignored: Ignored, coverage: Coverage
    ) -> Coverage:
        """Add the nodes that a value of this form needs, and return its children's coverage."""
        has_state = form is Form.ATTRIBUTES and holders.is_stateful(value)
        if has_state and (path.startswith("keep.") or hasattr(type(value), "__iter__")):
            self.add(path, Whole(value, self.mark, Holder))
            coverage = Coverage.EXCUSED
        if worker_state.is_persistent(value):
            self.add(path + worker_state.SUFFIX, worker_state.WorkersNode(value))
        if form is Form.MAPPING:
            keys = functools.partial(_is_ignored, ignored, path) if ignored else None
            self.add(path, nodes.Entries(value, keys))
        elif form is Form.SEQUENCE:
            self.add(path, nodes.Elements(value))
        elif form not in (Form.ATTRIBUTES, Form.MODULE, Form.TENSOR):
            self.add(path, Whole(value, self.mark, _holder_of(value, form)))
        is_subclass = form in (Form.MAPPING, Form.SEQUENCE) and type(value) not in _PLAIN
        if form in (Form.ATTRIBUTES, Form.MODULE) or (
            is_subclass and hasattr(type(value), "__dict__")
        ):
            self._add_attributes(path, value, ignored)
        for each in path, f"{path}.__dict__":
            if (
                coverage is Coverage.EXCUSED
                and each in self.nodes
                and not (has_state and each == path)
            ):
                self.nodes[each].is_excused = True
        if form is Form.WHOLE and not isinstance(value, torch.utils.data.DataLoader):
            return Coverage.SEALED
        return coverage


def _alive(references: dict[str, Reference]) -> dict[str, object]:
    found = {path: each() for path, each in references.items()}
    return {path: each for path, each in found.items() if each is not None}


def _is_ignored(ignored: Ignored, path: str, key: object) -> bool:
    return type(key) in (str, int) and ignored.covers(f"{path}.{key}")


def _mark(ownership: Ownership, contents: Contents, value: object) -> str:
    """Return the mark of an object that is saved whole. An iterator's is only its place."""
    parts = anatomy.parts_of(value, ownership)
    if parts.form is Form.ITERATOR:  # What it holds has nodes of its own.
        held = (each if type(each) in ATOMS else id(each) for _, each in parts.children)
        return ascii([parts.head, *([] if hasattr(value, "__len__") else held)])
    return Digester(ownership, contents, only_marks=True).digest(value)


def _holder_of(value: Any, form: Form) -> Callable[[Any], Holder] | None:
    """Return the class of holder for an object that is saved whole, or None if it has none."""
    if form is Form.ARRAY:
        return holders.Array
    if form is Form.BULK:
        return None if isinstance(value, tuple | frozenset) else holders.Bulk
    if configs.is_omegaconf(value):
        return holders.Config
    if found := holders.kind_of_holder(value):
        return found
    return holders.Pickled if form is Form.WHOLE and hasattr(type(value), "__setstate__") else None
