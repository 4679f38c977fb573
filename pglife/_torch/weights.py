"""The tensors of a module or a dict, by the names that they would have with no wrapper."""

import math
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import attrs
import torch
from torch import nn

from pglife._errors import UsageError
from pglife._text import shown
from pglife._torch import hidden, tensors

_WRAPPERS = "_orig_mod", "_checkpoint_wrapped_module"  # of compiled and checkpointed modules

Box = tuple[tuple[int, ...], tuple[int, ...]]  # a part of a tensor: its offsets and its sizes


@attrs.frozen(eq=False)
class Weight:
    name: str
    tensor: Any
    local: torch.Tensor

    @property
    def memory(self) -> object:
        """The same for tensors that are tied."""
        local = self.local
        if type(local) is not torch.Tensor or not local.numel():
            return id(self.tensor)
        return local.device, local.data_ptr(), local.shape, local.stride(), local.dtype

    @property
    def layout(self) -> object:
        """All on which its box depends."""
        whole = self.tensor
        spread = tensors.is_sharded(whole) and (whole.placements, whole.device_mesh)
        return whole.shape, whole.dtype, spread

    def box(self) -> Box | None:
        """The part that this rank holds, if any."""
        whole = self.tensor
        if not self.local.numel():
            return None
        if not tensors.is_sharded(whole):
            return (0,) * whole.dim(), tuple(whole.shape)
        if not _has_boxes(whole) or len(chunks := whole.__create_chunk_list__()) != 1:
            raise _refuse(self.name, f"has placements {whole.placements}", "Redistribute it first")
        if tuple(chunks[0].sizes) != tuple(self.local.shape):
            problem = "has a local shard of another shape than its placements give"
            raise _refuse(self.name, problem, "Make it with distribute_tensor")
        return tuple(chunks[0].offsets), tuple(chunks[0].sizes)

    def is_first_copy(self, is_first_member: bool) -> bool:
        """Whether this rank is the one, among those with the same box, to send it."""
        if not tensors.is_sharded(whole := self.tensor):
            return is_first_member
        places = zip(whole.placements, whole.device_mesh.get_coordinate() or (), strict=False)
        return not any(place for how, place in places if how.is_replicate())


def _has_boxes(whole: Any) -> bool:
    """A strided shard is a box only where later shards undo its stride, as with FSDP2 over TP."""
    found = whole.placements
    for index, how in enumerate(found):
        later = (i for i in range(index + 1, len(found)) if _dim(found[i]) == _dim(how))
        undone = math.prod(map(whole.device_mesh.size, later))
        if how.is_partial() or getattr(how, "split_factor", undone) != undone:
            return False
    return True


def _dim(placement: Any) -> int | None:
    return getattr(placement, "dim", None)


def weights_of(state: object, *, is_written: bool) -> dict[str, Weight]:
    """Sorted by name."""
    if not isinstance(state, nn.Module | Mapping):
        raise UsageError(
            f"transfer() was given a {type(state).__name__}. Give it a module, or a dict of "
            "tensors such as {'weight': tensor}."
        )
    hidden.reshard(_held(state))
    found: dict[str, Weight] = {}
    for name, each in _named(state, "", is_written):
        if found.setdefault(name, weight := _weight(name, each, is_written)) is not weight:
            raise _refuse(name, "is the name of two tensors", "Give each a name of its own")
    if not found:
        raise UsageError(
            f"transfer() was given a {type(state).__name__} that holds no tensor. It copies in "
            "place, so every part must give tensors of the right shapes."
        )
    return dict(sorted(found.items()))


def _held(state: object) -> Iterator[torch.Tensor]:
    if isinstance(state, Mapping):
        for each in state.values():
            yield from _held(each)
    elif isinstance(state, nn.Module | torch.Tensor):
        yield from state.parameters() if isinstance(state, nn.Module) else [state]


def _named(state: Any, prefix: str, is_written: bool) -> Iterator[tuple[str, Any]]:
    if isinstance(state, nn.Module):
        yield from _of_module(state, prefix, is_written)
    elif isinstance(state, Mapping):
        for key, each in state.items():
            yield from _named(each, f"{prefix}{key}.", is_written)
    else:
        yield prefix[:-1], state


def _of_module(module: nn.Module, prefix: str, is_written: bool) -> Iterator[tuple[str, Any]]:
    fsdp, replicated = sys.modules.get("torch.distributed.fsdp"), set()
    for path, each in module.named_modules(remove_duplicate=False):
        if isinstance(each, nn.parallel.DistributedDataParallel | nn.DataParallel):
            replicated.add(_words(path))
        elif fsdp and isinstance(each, fsdp.FullyShardedDataParallel):
            problem = "is a FullyShardedDataParallel, whose weights are flattened"
            raise _refuse(prefix + path or "the module", problem, "Use fully_shard")
    own = {id(each) for each in (*module.parameters(), *module.buffers())}
    for path, each in module.state_dict(keep_vars=True).items():
        words = _words(path)
        kept = (w for i, w in enumerate(words) if w != "module" or words[:i] not in replicated)
        name = prefix + ".".join(kept)
        if words[-1] == "_extra_state":
            continue
        if is_written and id(each) not in own:
            problem = "is in the module's state dict, but is no parameter or buffer to write into"
            raise _refuse(name, problem, "Give a dict of the tensors to copy")
        yield name, each


def _words(path: str) -> tuple[str, ...]:
    return tuple(word for word in path.split(".") if word and word not in _WRAPPERS)


def _weight(name: str, value: Any, is_written: bool) -> Weight:
    if not isinstance(value, torch.Tensor):
        problem = f"is a {type(value).__name__}, which cannot be changed in place"
        raise _refuse(name, problem, "Put it in a tensor, or leave it out")
    if nn.parameter.is_lazy(value) or value.is_meta:
        raise _refuse(name, "has no memory yet", "Run a forward first, or call to_empty()")
    if hasattr(value, "ds_shape"):
        raise _refuse(name, "is partitioned by DeepSpeed", "Give a dict of gathered tensors")
    if not tensors.is_dense(local := tensors.local(value)):
        raise _refuse(name, "is sparse, nested or quantized", "Give dense tensors")
    if type(local) is torch.Tensor and local.numel() and not local.untyped_storage().size():
        problem = "is a copy that FSDP gathers for a forward and then frees"
        raise _refuse(name, problem, "Give the module itself")
    if is_written and any(
        n > 1 and not step for n, step in zip(local.shape, local.stride(), strict=True)
    ):
        raise _refuse(name, "is expanded, and so cannot be written", "Make it contiguous")
    return Weight(name, value, local)


def _refuse(name: str, problem: str, remedy: str) -> UsageError:
    return UsageError(f"transfer() cannot copy {shown(name)}, which {problem}. {remedy}.")
