"""Holders, which take the state of a live object and put it back in place.

There is a class for each kind of object. A state consists of plain containers and tensors. It is
loaded by its own structure, not the object's, so a fresh optimizer or an empty dict is filled. The
``kind`` of a holder and the keys of its state are stored in records.
"""

import inspect
import random
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import torch
from torch.nn.parallel import DistributedDataParallel

from pglife._text import shown
from pglife._torch import tensors

State = dict[str, Any]


class Misfit(Exception):
    """The object is not like the one whose state this is."""


@attrs.define
class TensorRoles:
    """What holders tell a snapshot about the tensors in their states, by their addresses."""

    buffers: set[int] = attrs.field(factory=set)  # buffers, for which the first rank's will do
    on_host: set[int] = attrs.field(factory=set)  # tensors that their owner moves to its device
    weights: set[int] = attrs.field(factory=set)  # weights, which should be finite

    def note_buffers(self, module: torch.nn.Module) -> None:
        if next(module.parameters(), None) is not None:
            self.buffers.update(filter(None, map(tensors.address, module.buffers())))


def tensors_in(state: object, path: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each tensor in nested dicts, lists and tuples, with its path."""
    seen = set()
    stack = [(path, state)]
    while stack:
        path, value = stack.pop()
        if isinstance(value, torch.Tensor):
            yield path, value
        elif isinstance(value, (dict, list, tuple)) and id(value) not in seen:
            seen.add(id(value))
            inner = [(k, v) for k, v in entries_of(value) if isinstance(v, _SEARCHED)]
            stack += [(f"{path}.{key}", each) for key, each in reversed(inner)]


_SEARCHED = torch.Tensor, dict, list, tuple


def entries_of(container: Any) -> list[tuple[Any, Any]]:
    """Return the keys and values of a mapping, or the indices and elements of a sequence."""
    return list(container.items() if isinstance(container, Mapping) else enumerate(container))


class Holder:
    """The base of all holders, and the holder of any object with a ``state_dict``."""

    kind = "object"
    # If this is true, each rank has a part of the state. With other ranks, it needs parts of all.
    is_divided = False

    def __init__(self, value: Any) -> None:
        self.value = value

    def capture(self, roles: TensorRoles) -> State:
        """Return the object's state, which may share its tensors, and note their ``roles``."""
        return {"kind": self.kind, **self._capture(roles)}

    def restore(self, state: State) -> None:
        """Load a state into the object, or raise ``Misfit`` if it does not fit."""
        if state["kind"] != self.kind:
            raise Misfit(
                f"it was of the kind {shown(state['kind'])}, and is now {shown(self.kind)}"
            )
        self._restore(state)

    def templates(self) -> object:
        """Return live tensors, at the places where the state has tensors with their layout."""
        return {}

    def merge(self, state: State, other: State) -> None:
        """Add to ``state`` what this rank needs of another rank's part of a divided state."""

    def _capture(self, roles: TensorRoles) -> State:
        return {"state": self.value.state_dict()}

    def _restore(self, state: State) -> None:
        self.value.load_state_dict(state["state"])


class _Generator(Holder):
    """The holder of one of Python's, NumPy's or torch's random generators."""

    kind = "generator"

    def _capture(self, roles: TensorRoles) -> State:
        return {"state": state_of_generator(self.value)}

    def _restore(self, state: State) -> None:
        value = self.value
        if hasattr(value, "bit_generator"):
            value.bit_generator.state = state["state"]
        elif isinstance(value, random.Random):
            value.setstate(state["state"])
        else:
            value.set_state(state["state"])


def state_of_generator(value: Any) -> object:
    if hasattr(value, "bit_generator"):
        return value.bit_generator.state
    return value.getstate() if isinstance(value, random.Random) else value.get_state()


def set_generator(value: Any, state: object) -> None:
    """Undo ``state_of_generator``."""
    kind = kind_of_holder(value)
    assert kind
    kind(value).restore({"kind": "generator", "state": state})


class _Tensor(Holder):
    """The holder of a tensor and its gradient."""

    kind = "tensor"

    def templates(self) -> object:
        return {"state": self.value, "gradient": self.value}

    def _capture(self, roles: TensorRoles) -> State:
        gradient = self.value.grad if self.value.is_leaf else None
        if self.value.requires_grad:
            roles.weights.add(tensors.address(self.value))
        return {"state": self.value.detach(), "gradient": gradient}

    def _restore(self, state: State) -> None:
        if state["state"].shape != self.value.shape:
            shapes = list(state["state"].shape), list(self.value.shape)
            raise Misfit("its shape was {}, and is now {}".format(*shapes))
        with torch.inference_mode() if self.value.is_inference() else torch.no_grad():
            self.value.copy_(state["state"])
        if self.value.is_leaf:
            _set_gradient(self.value, state["gradient"])


def _set_gradient(tensor: torch.Tensor, gradient: torch.Tensor | None) -> None:
    tensor.grad = None if gradient is None else gradient.to(tensor.device, tensor.dtype)


class _Module(Holder):
    """The holder of a model: its state dict, gradients, other buffers, modes and devices."""

    kind = "module"

    @property
    def _module(self) -> Any:
        """Return the model without any DDP wrapper, since one run may wrap it and another not."""
        return self.value.module if isinstance(self.value, DistributedDataParallel) else self.value

    def templates(self) -> object:
        module = self._module
        return {"state": module.state_dict(), "gradients": dict(module.named_parameters())}

    def _capture(self, roles: TensorRoles) -> State:
        module = self._module
        state = module.state_dict()  # This comes first, since FSDP reshards for it.
        parameters = dict(module.named_parameters())
        gradients = {name: p.grad for name, p in parameters.items() if p.grad is not None}
        roles.note_buffers(module)
        roles.weights.update(map(tensors.address, parameters.values()))
        roles.on_host.update(map(tensors.address, [*parameters.values(), *gradients.values()]))
        captured = {
            "state": state,
            "gradients": gradients,
            "buffers": {name: each for name, each in module.named_buffers() if name not in state},
            "frozen": [name for name, each in parameters.items() if not each.requires_grad],
            "evaluating": [name for name, each in module.named_modules() if not each.training],
            "devices": list(dict.fromkeys(each.device for each in parameters.values())),
        }
        if len(captured["devices"]) > 1:
            captured["spread"] = {name: each.device for name, each in named_tensors(module)}
        return captured

    def _move(self, state: State) -> None:
        """Move a module off the CPU, as the stage that is skipped would have."""
        module = self._module
        devices = state["devices"]
        if any(each.device.type != "cpu" for each in module.parameters()):
            return
        if len(devices) == 1 and devices[0].type != "cpu":
            module.to(devices[0])
        spread = state.get("spread", {})
        for name, tensor in named_tensors(module):
            if name in spread:
                tensor.data = tensor.data.to(spread[name])

    def _restore(self, state: State) -> None:
        module = self._module
        self._move(state)
        if state["state"] is not None:
            module.load_state_dict(state["state"])
        for name, saved in state.get("buffers", {}).items():
            _set_buffer(module, name, saved)
        frozen = set(state["frozen"])
        evaluating = set(state["evaluating"])
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(name not in frozen)
            _set_gradient(parameter, state["gradients"].get(name))
        for name, each in module.named_modules():
            each.training = name not in evaluating


def _set_buffer(module: torch.nn.Module, name: str, saved: torch.Tensor) -> None:
    """Load a buffer that is not persistent.

    It may be a cache that has grown, and is then replaced.
    """
    path, _, last = name.rpartition(".")
    owner = module.get_submodule(path)
    present = getattr(owner, last, None)
    if present is not None and (present.shape, present.dtype) == (saved.shape, saved.dtype):
        present.detach().copy_(saved)
    else:
        setattr(owner, last, saved)


def named_tensors(value: Any) -> list[tuple[str, torch.Tensor]]:
    """Return a module's parameters and buffers, or a tensor itself under an empty name."""
    if isinstance(value, torch.nn.Module):
        return [*value.named_parameters(), *value.named_buffers()]
    return [("", value)]


class _Optimizer(Holder):
    """The holder of an optimizer."""

    kind = "optimizer"

    @property
    def _parameters(self) -> list[torch.Tensor]:
        return [each for group in self.value.param_groups for each in group["params"]]

    @property
    def _rule(self) -> str:
        return type(self.value).__name__

    def templates(self) -> object:
        return {"state": {"state": dict(enumerate(self._parameters))}}

    def _state_dict(self) -> State:
        return self.value.state_dict()  # type: ignore[no-any-return]

    def _capture(self, roles: TensorRoles) -> State:
        state = self._state_dict()
        roles.on_host.update(tensors.address(each) for _, each in tensors_in(state.get("state")))
        shapes = [list(each.shape) for each in self._parameters]
        return {"state": state, "rule": self._rule, "shapes": shapes}

    def _restore(self, state: State) -> None:
        if state["rule"] != self._rule:
            raise Misfit(f"it was {shown(state['rule'])}, and is now {shown(self._rule)}")
        groups = len(state["state"].get("param_groups", ())), len(self.value.param_groups)
        if groups[0] != groups[1]:
            raise Misfit(
                "it had {} groups of parameters and has {}, so add them before the loop".format(
                    *groups
                )
            )
        if state["shapes"] != [list(each.shape) for each in self._parameters]:
            raise Misfit("it had parameters of other shapes")
        super()._restore(state)
        self._restore_types(state["state"].get("state", {}))

    def _restore_types(self, saved: Mapping[object, Any]) -> None:
        """Undo torch's cast of the state to its parameter's dtype, which may round to bfloat16."""
        states = getattr(self.value, "optim", self.value).state
        for index, parameter in enumerate(self._parameters):
            entries = saved.get(index)
            if not isinstance(entries, dict):
                continue
            for name, each in entries.items():
                loaded = states.get(parameter, {}).get(name)
                if isinstance(loaded, torch.Tensor) and loaded.dtype != each.dtype:
                    states[parameter][name] = each.to(loaded.device, copy=True)


class _Zero(_Optimizer):
    """The holder of a ``ZeroRedundancyOptimizer``, of which each rank saves its own part.

    The optimizer's own ``state_dict`` would need all of the state gathered on one rank.
    """

    is_divided = True

    @property
    def _rule(self) -> str:
        return f"ZeRO of {type(self.value.optim).__name__}"

    def _own(self) -> dict[int, torch.Tensor]:
        """Return the parameters that this rank optimizes, by their indices among all."""
        own = {id(each) for group in self.value.optim.param_groups for each in group["params"]}
        return {index: each for index, each in enumerate(self._parameters) if id(each) in own}

    def _state_dict(self) -> State:
        states = self.value.optim.state
        own = {index: states[each] for index, each in self._own().items() if each in states}
        return {**torch.optim.Optimizer.state_dict(self.value), "state": own}

    def merge(self, state: State, other: State) -> None:
        theirs = other["state"]["state"]
        state["state"]["state"].update({n: theirs[n] for n in self._own().keys() & theirs.keys()})

    def _restore(self, state: State) -> None:
        whole = state["state"]
        own = self._own()
        found = {index: each for index, each in whole["state"].items() if index in own}
        super()._restore({**state, "state": {**whole, "state": found}})


class Weightless(_Module):
    """The holder of a model whose weights are unchanged, though perhaps moved or frozen."""

    def _capture(self, roles: TensorRoles) -> State:
        return {**super()._capture(roles), "state": None}


class Array(Holder):
    """The holder of a NumPy array."""

    kind = "array"

    def _capture(self, roles: TensorRoles) -> State:
        return {"state": self.value.view(sys.modules["numpy"].ndarray)}

    def _restore(self, state: State) -> None:
        if state["state"].shape != self.value.shape:
            raise Misfit(f"its shape was {state['state'].shape}, and is now {self.value.shape}")
        self.value[...] = state["state"]


class Bulk(Holder):
    """The holder of a long container, which gets back copies of the entries that it had."""

    kind = "long container"

    def _capture(self, roles: TensorRoles) -> State:
        return {"state": dict(self.value) if isinstance(self.value, dict) else list(self.value)}

    def _restore(self, state: State) -> None:
        self.value.clear()
        if isinstance(self.value, dict | set):
            self.value.update(state["state"])
        else:
            self.value.extend(state["state"])


class Config(Holder):
    """The holder of one of OmegaConf's configs."""

    kind = "config"

    def _capture(self, roles: TensorRoles) -> State:
        return {"state": sys.modules["omegaconf"].OmegaConf.to_container(self.value)}

    def _restore(self, state: State) -> None:
        self.value._set_value(state["state"])


class Pickled(Holder):
    """The holder of a library's object that has ``__setstate__``."""

    kind = "pickled object"

    def _capture(self, roles: TensorRoles) -> State:
        return {"state": self.value.__reduce_ex__(4)[2]}

    def _restore(self, state: State) -> None:
        self.value.__setstate__(state["state"])


def is_stateful(value: object) -> bool:
    """Return whether the value has ``state_dict`` and ``load_state_dict``.

    ``hasattr`` would say yes for many a dict of settings.
    """
    found = (
        inspect.getattr_static(value, name, None) for name in ("state_dict", "load_state_dict")
    )
    # Accelerate's loaders have both methods whether or not they work, and run a batch ahead.
    is_prepared = type(value).__module__ == "accelerate.data_loader"
    return all(found) and not (issubclass(type(value), type) or is_prepared)


def is_metric(value: object) -> bool:
    """Return whether this is a metric of torchmetrics, whose ``compute`` joins the ranks' parts."""
    return issubclass(type(value), getattr(sys.modules.get("torchmetrics"), "Metric", ()))


def is_generator(value: object) -> bool:
    """Return whether the value is a generator of random numbers."""
    numpy = sys.modules.get("numpy.random")
    kinds = torch.Generator, random.Random, (numpy.Generator, numpy.RandomState) if numpy else ()
    return issubclass(type(value), kinds) and not issubclass(type(value), random.SystemRandom)


def kind_of_holder(value: object) -> type[Holder] | None:
    """Return the class of holder for a value.

    There is none unless it is one of torch's objects, a generator, or has a ``state_dict``.
    """
    zero = getattr(sys.modules.get("torch.distributed.optim"), "ZeroRedundancyOptimizer", ())
    kinds: dict[Any, type[Holder]] = {
        torch.nn.Module: _Module,
        zero: _Zero,
        torch.optim.Optimizer: _Optimizer,
        torch.Tensor: _Tensor,
    }
    if found := next((each for kind, each in kinds.items() if issubclass(type(value), kind)), None):
        return found
    if is_generator(value):
        return _Generator
    return Holder if is_stateful(value) else None
