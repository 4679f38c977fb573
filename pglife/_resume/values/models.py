"""The models and tensors in an inventory. Each model's weights are one input, and have one node."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from torch import nn

from pglife._resume.inputs import kinds
from pglife._resume.inputs.kinds import Input
from pglife._resume.reach.writes import WeightWrites
from pglife._resume.values import holders, initial
from pglife._resume.values.contents import Contents
from pglife._resume.values.digest import hashed, is_trainable
from pglife._resume.values.holders import named_tensors
from pglife._resume.values.nodes import Whole
from pglife._resume.values.objects import ObjectTable
from pglife._torch import tensors


class Model(Whole):
    """The node of a model, whose mark is that of its weights.

    ``flags`` is a second node, which shows whether the model has been moved or frozen, or has other
    gradients.
    """

    def __init__(self, module: nn.Module, contents: Contents) -> None:
        self._contents = contents
        super().__init__(
            module, functools.partial(_weights_of, contents), holders.kind_of_holder(module)
        )

    def reset(self) -> None:
        super().reset()
        self.flags = Whole(
            self.value, functools.partial(_flags_of, self._contents), holders.Weightless
        )
        self._structure = {} if self.value is None else _structure_of(self.value)

    def altered_part(self, *, only_names: bool = False) -> str | None:
        """Return a layer or parameter that a state dict could not bring into its present shape."""
        before = self._structure
        after = _structure_of(self.value)
        if only_names:  # FSDP shows its parameters in other shapes during a step.
            return next(iter(sorted(before.keys() ^ after.keys())), None)
        names = {**before, **after}
        return next((n for n in names if before.get(n, ()) not in (None, after.get(n))), None)


def _weights_of(contents: Contents, value: Any) -> str:
    return hashed([(name, contents.mark(each)) for name, each in named_tensors(value)])


def _flags_of(contents: Contents, value: Any) -> str:
    rows = []
    for _, each in named_tensors(value):
        gradient = each.grad if each.is_leaf else None
        mark = None if gradient is None else contents.mark(gradient)
        rows.append((each.requires_grad, str(each.device), mark))
    return hashed(rows)


def _mark_of_tensor(contents: Contents, tensor: torch.Tensor) -> str:
    return contents.mark(tensor) + _flags_of(contents, tensor)


def _structure_of(module: nn.Module) -> dict[str, object]:
    """Return the shape of each parameter and the class of each layer, or None for a lazy one."""
    is_lazy = nn.parameter.is_lazy
    found: dict[str, object] = {
        name: None if is_lazy(each) else (list(each.shape), each.dtype, tensors.is_sharded(each))
        for name, each in module.named_parameters()
    }
    for name, each in module.named_modules():
        found[name] = None if isinstance(each, nn.modules.lazy.LazyModuleMixin) else type(each)
    return found


class Weights:
    """Collects the models and tensors that an inventory meets, and makes their inputs.

    ``weight_writes`` says what may have been done, unseen, to weights that look initial.
    """

    def __init__(
        self, objects: ObjectTable, contents: Contents, weight_writes: Callable[[], WeightWrites]
    ) -> None:
        self._objects = objects
        self._contents = contents
        self._weight_writes = weight_writes
        self.nodes: dict[str, Whole] = {}  # the nodes by the names of their inputs
        self.surely_initial: list[Whole] = []
        self._inputs: list[tuple[str, Input, object]] = []
        # These tensors get nodes of their own in `finish`, unless a model turns out to own them.
        self._tensors: list[tuple[str, torch.Tensor, object]] = []
        self._owned: set[int] = set()
        self._addresses: set[int] = set()

    def add_module(self, path: str, module: nn.Module, source: object) -> None:
        """Add a model, unless it is a part of one that has been added."""
        if id(module) not in self._owned:
            self._owned.update(map(id, module.modules()))
            own = [each for _, each in named_tensors(module)]
            self._owned.update(map(id, own))
            self._addresses.update(filter(None, map(tensors.address, own)))
            self._add(path, module, Model(module, self._contents), source)

    def add_tensor(self, path: str, tensor: torch.Tensor, source: object) -> object:
        """Add a tensor, and return what stands for it in the digest of the value that holds it."""
        if is_trainable(tensor) or not self._objects.is_sealed:
            self._tensors.append((path, tensor, source))
        if is_trainable(tensor):
            return None if nn.parameter.is_lazy(tensor) else (list(tensor.shape), str(tensor.dtype))
        if tensors.is_sharded(tensor):
            return list(tensor.shape)  # It belongs with sharded weights, which count.
        found = self._contents.digest(tensor)
        return "a copy of initial weights" if found in self._contents.initial else found

    def finish(self) -> Iterator[tuple[str, Input, object]]:
        """Yield each input with its name, and with what led to it."""
        mark = functools.partial(_mark_of_tensor, self._contents)
        for path, tensor, source in self._tensors:
            self._objects.know(path, tensor)
            if id(tensor) not in self._owned and tensors.address(tensor) not in self._addresses:
                node = Whole(tensor, mark, holders.kind_of_holder(tensor))
                if is_trainable(tensor):
                    self._add(path, tensor, node, source)
                else:
                    self._objects.add(path, node)
        yield from self._inputs
        self._tensors = []
        self._inputs = []

    def close(self) -> None:
        self._owned = set()
        self._addresses = set()

    def _add(self, path: str, value: Any, node: Whole, source: object) -> None:
        """Make the input for a model or a trainable tensor.

        Its loose digest has only the shapes of initial weights, so two random starts share it.
        """
        self._objects.add(path, node)
        named = named_tensors(value)
        digests = [self._contents.digest(each) for _, each in named]
        grades, spread = self._contents.graded(value, digests, initial.grades)
        writes = self._weight_writes() if grades else WeightWrites()
        if writes.is_changed:
            grades = {}
        exact: list[object] = []
        loose: list[object] = []
        for (name, each), digest in zip(named, digests, strict=True):
            gradient = each.grad if each.is_leaf else None
            digest_of_gradient = gradient is not None and self._contents.digest(gradient)
            flags = name, each.requires_grad, digest_of_gradient
            exact.append((flags, digest))
            if id(each) in grades:
                loose.append((flags, (list(each.shape), str(each.dtype))))
                self._contents.initial.add(digest)
            else:
                loose.append((flags, digest))
        if set(grades.values()) == {initial.Grade.SURE}:
            self.surely_initial.append(node)
        kind = kinds.SHARD if any(tensors.is_sharded(each) for _, each in named) else kinds.WEIGHTS
        found = Input(kind, hashed(exact))
        if grades:
            spread = initial.with_initialisers(spread, writes.initialisers)
            found = attrs.evolve(found, loose=hashed(loose), spread=spread)
        title = f"the weights of {path}"
        self.nodes[title] = node
        self._inputs.append((title, found, source))
