"""The body of a stage, which is a function or a ``with`` block, and what it reached at first.

A ``Body`` takes the inventory of its code once, at the first attempt. Records are compared with
that inventory, and what has changed since is what a record saves.
"""

import functools
import types
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import attrs
import torch

from pglife._os.signatures import signature_of
from pglife._resume import key_digests, torch_settings
from pglife._resume.exits import signal_flags
from pglife._resume.exits.requests import Requests
from pglife._resume.inputs import kinds
from pglife._resume.inputs.files import Files, Named
from pglife._resume.inputs.kinds import Ignored, Input, Inputs
from pglife._resume.inputs.seeds import Seeds
from pglife._resume.inventory import Inventory, shown_value
from pglife._resume.loop import outputs
from pglife._resume.reach import reseeding, writes
from pglife._resume.reach.attributes import namespace_in
from pglife._resume.reach.flow import Region, flow_of
from pglife._resume.reach.installed import Installed
from pglife._resume.reach.ownership import Ownership, package_of
from pglife._resume.values import anatomy
from pglife._resume.values.contents import Contents


class ItemKey(NamedTuple):
    """The key that tells an item of a map from the others."""

    digest: str
    repeat: int  # the number of items with that digest so far, from 1


@attrs.define
class Shared:
    """What the items of a map have in common, as it was before this rank ran any."""

    seeds: Seeds
    contents: Contents = attrs.field(factory=lambda: Contents(only_samples=True))
    inputs: Inputs | None = None
    installed: Installed | None = None
    settings: torch_settings.Settings = attrs.field(factory=torch_settings.now)
    handler_calls: int = attrs.field(factory=signal_flags.count)


class Body:
    """The code of one call of a stage. All attempts share it, so it knows the first one's start."""

    is_call = False
    item: ItemKey | None = None

    def __init__(self) -> None:
        self.contents = Contents()
        self._inventory: Inventory | None = None
        self._handler_calls = signal_flags.count()

    def take_inventory(
        self, ignore: tuple[str, ...], job_rank: int, *, has_version: bool, is_first: bool
    ) -> None:
        """Find the body's inputs and objects, unless an earlier attempt has done so."""
        if self._inventory is not None:
            return
        self.ignored = Ignored(ignore)
        self.has_version = has_version
        self._job_rank = job_rank
        self.ownership = Ownership(package_of(self._module()))
        self.seeds = attrs.evolve(self._seeds(), reseeded=tuple(sorted(self._reseeded())))
        self.files = Files(counts_code=not has_version)
        self.settings = torch_settings.now()
        inventory = self.new_inventory()
        with self.contents.unchanging():
            self.inputs = self._fill(inventory) | _modes(self._settings_that_count())
            self.digests = self._digests() if is_first else key_digests.Digests({}, True)
        inventory.close()
        has_weights = any(e.kind in (kinds.WEIGHTS, kinds.SHARD) for e in self.inputs.values())
        self.seeds = attrs.evolve(self.seeds, has_weights=has_weights)
        self._stop_sampling_if_unsafe(inventory)
        self._inventory = inventory
        self._flush()
        for path in inventory.open_files:
            self.files.activity.note_append(path)
        self.requests = Requests(inventory, self.ignored, self.files.activity, self._handler_calls)

    @property
    def inventory(self) -> Inventory:
        assert self._inventory
        return self._inventory

    def new_inventory(self, ignored_by_loop: Ignored | None = None) -> Inventory:
        """Return an empty inventory with this body's settings, for the body or for its loop."""
        only_data = ignored_by_loop is not None
        if only_data:
            self.files.activity.programs_of_loop = set()
        return Inventory(
            self.ownership,
            ignored_by_loop or self.ignored,
            self.contents,
            job_rank=self._job_rank,
            counts_code=not self.has_version,
            only_data=only_data,
            # What the stage's own code writes to weights follows from its inputs.
            weight_writes=writes.WeightWrites if only_data else self._weight_writes,
        )

    def _weight_writes(self) -> writes.WeightWrites:
        return writes.weight_writes(self.ownership, self._own_code())

    def _own_code(self) -> list[types.CodeType]:
        """Return the body's own code, if none of it has run yet."""
        return []

    def _stop_sampling_if_unsafe(self, inventory: Inventory) -> None:
        """Mark whole values, not samples, if a map's code may write to a few elements."""
        if self.contents.only_samples and any(map(writes.may_write_to_elements, inventory.regions)):
            self.contents.only_samples = False
            with self.contents.unchanging():
                for node in inventory.objects.nodes.values():
                    node.reset()

    def _module(self) -> object:
        """Return the name of the module that the body is in."""
        raise NotImplementedError

    def _fill(self, inventory: Inventory) -> Inputs:
        """Add the body to the inventory, and return its inputs."""
        raise NotImplementedError

    def _seeds(self) -> Seeds:
        return Seeds.now()

    def _settings_that_count(self) -> torch_settings.Settings:
        return self.settings

    def _reseeded(self) -> frozenset[str]:
        """Return the random generators that the body seeds before it does anything else."""
        raise NotImplementedError

    def arguments(self) -> dict[str, object]:
        return {}

    def shown_arguments(self) -> dict[str, str]:
        """Return the text of each argument that counts, is short, and is no secret."""
        counted = {n: each for n, each in self.arguments().items() if not self.ignored.covers(n)}
        texts = {name: shown_value(name, each) for name, each in counted.items()}
        return {name: text for name, text in texts.items() if text}

    @property
    def may_ask_for_folder(self) -> bool:
        """Whether any of the user's code that the body reaches names ``Stage.folder``."""
        return any("folder" in code.co_names for code in self.inventory.regions)

    def code_may_be(self, name: str, digest: str) -> bool:
        """Return whether some part of the named code, up to a loop or a call, has this digest."""
        inventory = self.inventory
        for code, whole in inventory.regions.items():
            if inventory.code_name(code) != name:
                continue
            flow = flow_of(code)
            for index, each in enumerate(flow.instructions):
                if each.name == "FOR_ITER" or "CALL" in each.name:
                    is_loop = each.name == "FOR_ITER"
                    last = flow.loop_at(index, flow.whole) if is_loop else frozenset([index])
                    if flow.digest(flow.up_to(last, flow.whole) & whole) == digest:
                        return True
        return False

    def _digests(self) -> key_digests.Digests:
        """Return the digests of the arguments for the key, which only the first member makes."""
        counted = {n: each for n, each in self.arguments().items() if not self.ignored.covers(n)}
        return key_digests.of_arguments(counted, self.ownership, self.contents)

    def unseeded_weights(self) -> set[int]:
        """Return the ids of models that a later run will begin with other random weights."""
        nodes = self.inventory.weights.surely_initial if self.seeds.torch_seed is None else []
        return {id(each.value) for each in nodes}

    def before(self, regions: Mapping[types.CodeType, Region]) -> tuple[Inputs, dict[str, Named]]:
        """Return the inputs and strings that are reached if only these regions of code run."""
        inventory = self.inventory
        regions = {
            c: each & inventory.regions[c] for c, each in regions.items() if c in inventory.regions
        }
        reached = inventory.reached_within(regions)
        inputs = {n: e for n, e in self.inputs.items() if n in reached or n not in inventory.inputs}
        for code, region in regions.items():
            if (name := inventory.code_name(code)) in inputs:
                inputs[name] = Input(kinds.CODE, flow_of(code).digest(region))
        return inputs, {text: e for text, e in inventory.named.items() if ("text", text) in reached}

    def file_inputs(
        self, named: Mapping[str, Named], inventories: Collection[Inventory], *, is_over: bool
    ) -> Inputs:
        """Return the inputs that stand for the files which the stage has named, read or written.

        ``inventories`` has the loop's inventory for a loop's record, and is empty for a finished
        one.
        """
        for each in self.inventory, *inventories:
            self.files.ignored |= each.ignored_paths
            for path in each.open_files:
                self.files.activity.note_append(path)
        if not inventories:
            self._flush()
        return self.files.inputs(named, is_over=is_over, is_finished=not inventories)

    def _flush(self) -> None:
        """Flush the files that the body reaches and that are open for writing."""
        for each in outputs.handles_among(self.inventory.objects.fixed().values()).values():
            each.flush()


class BlockBody(Body):
    """The body of a ``with`` block. It is never skipped, but its ``keep`` loop can be."""

    def __init__(self, frame: types.FrameType) -> None:
        """``frame`` is the frame that enters the block."""
        super().__init__()
        # `ExitStack` and `contextmanager` enter a block on behalf of their caller.
        while frame.f_back and (
            frame.f_globals.get("__name__") == "contextlib"
            or frame.f_back.f_globals.get("__name__") == "contextlib"
        ):
            frame = frame.f_back
        self._frame: types.FrameType | None = frame
        self._name = frame.f_globals.get("__name__")
        self._offset = frame.f_lasti

    def _module(self) -> object:
        return self._name

    def _reseeded(self) -> frozenset[str]:
        assert self._frame
        return reseeding.seeded_first(self._frame.f_code, self._frame.f_globals, self._offset)

    def _fill(self, inventory: Inventory) -> Inputs:
        frame, self._frame = self._frame, None
        assert frame
        flow = flow_of(frame.f_code)
        index = flow.index_at(self._offset)
        region = flow.block_at(index)
        inventory.add_code(namespace_in(frame), region, flow.live(index + 1, region))
        inventory.finish()
        return inventory.inputs


class Invocation(Body):
    """One call of a decorated function, or one item of a map."""

    is_call = True

    def __init__(
        self,
        function: "functools.partial[Any]",
        item: ItemKey | None = None,
        shared: Shared | None = None,
    ) -> None:
        super().__init__()
        self.function = function
        self.item = item
        self._shared = shared
        if shared:
            self.contents = shared.contents
            self._handler_calls = shared.handler_calls

    def _module(self) -> object:
        return getattr(self.function.func, "__module__", None)

    def _own_code(self) -> list[types.CodeType]:
        function = getattr(self.function.func, "__func__", self.function.func)
        return [function.__code__] if type(function) is types.FunctionType else []

    def _reseeded(self) -> frozenset[str]:
        function = getattr(self.function.func, "__func__", self.function.func)
        if type(function) is not types.FunctionType:
            return frozenset()
        return reseeding.seeded_first(function.__code__, function.__globals__)

    def _seeds(self) -> Seeds:
        return self._shared.seeds if self._shared else Seeds.now()

    def _settings_that_count(self) -> torch_settings.Settings:
        return self._shared.settings if self._shared else self.settings

    def arguments(self) -> dict[str, object]:
        return _bound(self.function.func, self.function.args, self.function.keywords)

    def _fill(self, inventory: Inventory) -> Inputs:
        call = self.function
        shared = self._shared
        if not shared:
            self._add_call(inventory, call.args)
            if inventory.installed:
                inventory.objects.add_binding("a patch of a library", inventory.installed.patches)
            return inventory.inputs
        # What a map's items share counts as it was before the first item, which may have changed
        # it.
        shared.contents.forget_unused()
        inventory.installed = shared.installed
        self._add_call(inventory, (*call.args[:-1], None))
        shared.installed = inventory.installed
        common = dict(inventory.inputs)
        if shared.inputs is None:
            shared.inputs = common
        inventory.add_value("the item", call.args[-1] if call.args else None)
        inventory.finish()
        return shared.inputs | {n: e for n, e in inventory.inputs.items() if n not in common}

    def _add_call(self, inventory: Inventory, args: tuple[object, ...]) -> None:
        """Add the function and its arguments.

        Of the user's own, only what it reads of them counts.
        """
        function = self.function.func
        if type(function) is types.MethodType:
            args = function.__self__, *args
            function = function.__func__
        arguments = _bound(function, args, self.function.keywords)
        is_plain = type(function) is types.FunctionType and not hasattr(function, "__wrapped__")
        if is_plain and anatomy.is_own(function, self.ownership):
            inventory.add_function(function, arguments)  # type: ignore[arg-type]
        else:
            for name, each in arguments.items():
                inventory.add_value(name, each)
            inventory.add_value("the function", function)
        inventory.finish()


def _modes(settings: torch_settings.Settings) -> Inputs:
    """Return the settings of torch that the code around a stage may have made for it."""
    accelerator = torch.accelerator.current_accelerator()
    kinds_of_device = ["cpu", *([accelerator.type] if accelerator else [])]
    casts = {
        str(torch.get_autocast_dtype(e)) for e in kinds_of_device if torch.is_autocast_enabled(e)
    }
    found = {
        "torch's default dtype": str(settings["default_dtype"]),
        **torch_settings.precisions(settings),
        "autocast": " ".join(sorted(casts)) or "off",
    }
    return {name: Input(kinds.SEED, each, each) for name, each in found.items()}


def _bound(function: Any, args: tuple[object, ...], keywords: dict[str, Any]) -> dict[str, object]:
    """Return the arguments of a call by their names, with the defaults filled in."""
    try:
        bound = signature_of(function).bind(*args, **keywords)
    except (TypeError, ValueError):  # The call itself may then raise.
        return {"args": args, "kwargs": keywords}
    bound.apply_defaults()
    return dict(bound.arguments)
