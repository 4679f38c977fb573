"""One call of a decorated stage: its arguments before the body, and what a skip brings back."""

import functools
import inspect
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from pglife._diagnostics.handlers import raise_if_a_handlers
from pglife._resume import fingerprints, holders, randomness, snapshot
from pglife._resume.holders import Holder
from pglife._resume.outliving import Surroundings
from pglife._text import shown
from pglife._torch import tensors


class NotRecorded(Exception):
    """Says why a later run cannot skip the stage, and how to mend that."""


class Likeness(NamedTuple):
    """What tells an item of a map from the others."""

    digest: str
    repeat: int  # counts those with that digest so far, from 1


class Invocation:
    """What it knows of the time before the body is from the first attempt."""

    def __init__(self, function: "functools.partial[Any]", item: "Likeness | None" = None) -> None:
        self.function, self.item = function, item
        self.has_returned = False
        self._surroundings: Surroundings | None = None

    @functools.cached_property
    def _arguments(self) -> dict[str, object]:
        call = self.function
        try:
            bound = inspect.signature(call.func).bind(*call.args, **call.keywords)
        except (TypeError, ValueError):  # then the call itself may raise
            return {"args": call.args, "kwargs": call.keywords}
        bound.apply_defaults()
        return dict(bound.arguments)

    @functools.cached_property
    def digests(self) -> tuple[dict[str, str], dict[str, str]]:
        """Those for the key, and those that only the log tells of."""
        found = {name: fingerprints.of_argument(each) for name, each in self._arguments.items()}
        notes = {f"argument {name}": each[1] for name, each in found.items()}
        notes["source"] = fingerprints.source_of(self.function.func)
        item = {"the item": self.item.digest} if self.item else {}
        return {name: each[0] for name, each in found.items()} | item, notes

    @functools.cached_property
    def holders(self) -> dict[str, Holder]:
        """The arguments that a skip restores, also those in lists and dicts."""
        found = (pair for name, each in self._arguments.items() for pair in _stateful(name, each))
        return {name: holder for name, each in found if (holder := holders.holder_of(each))}

    def known(self) -> dict[str, object]:
        """A result that holds one of these gets the later run's, and not a copy."""
        found: dict[str, object] = {}
        for name, holder in self.holders.items():
            found[name] = module = holder.value
            if isinstance(module, torch.nn.Module):
                parts = *module.named_modules(), *module.named_parameters(), *module.named_buffers()
                found |= {f"{name}.{part}": each for part, each in parts if part}
        return found

    def run(self) -> Any:
        if self._surroundings is None:
            self._structures = self._structure()
            self._surroundings = Surroundings(self.function.func, self._arguments)
        self.has_returned = False
        result = self.function()
        self.has_returned = True
        return result

    def _structure(self) -> dict[str, dict[str, object]]:
        modules = {name: each for name, each in self.holders.items() if each.kind == "module"}
        return {name: fingerprints.structure_of(each.value) for name, each in modules.items()}

    def take(
        self,
        result: dict[str, object],
        kept: Collection[Holder],
        devices: Sequence[torch.device],
        size: int,
    ) -> dict[str, snapshot.Item]:
        """The items of its record. Raises ``NotRecorded``."""
        assert self._surroundings is not None
        context = snapshot.Context(devices=devices, size=size)
        try:
            states = {name: each.capture(context.marks) for name, each in self.holders.items()}
        except Exception as error:
            raise_if_a_handlers(error)
            raise NotRecorded(
                f"the state of an argument cannot be taken: {shown(error)}. Make that object "
                "inside the stage."
            ) from error
        self._require_same_structure()
        known = self.known()
        restored = {id(each) for each in known.values()}
        restored.update(tensors.address(each) for _, each in holders.tensors_in(states))
        ids = {id(each.value) for holder in kept for each in holder.inner()}
        if name := self._surroundings.changed(ids, restored):
            raise NotRecorded(
                f"it has trained or kept an object that outlives it, through {name}. Make that "
                "object inside the stage and return it, or pass it as an argument that has "
                "load_state_dict."
            )
        names = {id(each): name for name, each in known.items()}
        returned = snapshot.Context(devices=devices, size=size, known=names, has_meshes=False)
        try:
            items = {name: snapshot.take(name, each, returned) for name, each in result.items()}
            for name, state in states.items():
                items[f"argument.{name}"] = snapshot.take(f"argument.{name}", state, context)
        except snapshot.Unpicklable as error:
            what = "its result" if error.item in result else shown(error.item)
            raise NotRecorded(
                f"{what} cannot be pickled: {error.why}. Use plain data, such as a state dict."
            ) from error
        random = randomness.as_items(randomness.capture(devices))
        return items | {name: snapshot.take(name, each, context) for name, each in random.items()}

    def _require_same_structure(self) -> None:
        for name, after in self._structure().items():
            before = self._structures[name]
            changed = [
                n for n in {**before, **after} if before.get(n, ()) not in (None, after.get(n))
            ]
            if changed:
                raise NotRecorded(
                    f"it has added, removed, reshaped or cast {shown(changed[0])} in the argument "
                    f"{shown(name)}. Do that before the stage, or to a copy that it returns."
                )


def _stateful(name: str, value: Any, around: tuple[int, ...] = ()) -> Iterator[tuple[str, object]]:
    if holders.is_stateful(value) or holders.is_generator(value):
        yield name, value
    elif isinstance(value, (dict, list, tuple)) and id(value) not in around:
        for key, each in holders.entries_of(value):
            if not isinstance(each, (int, float, str, torch.Tensor)):
                yield from _stateful(f"{name}.{key}", each, (*around, id(value)))
