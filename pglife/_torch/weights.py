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

# Compiling and checkpointing put a module under these attributes.
_WRAPPERS = "_orig_mod", "_checkpoint_wrapped_module"

Box = tuple[tuple[int, ...], tuple[int, ...]]  # a part of a tensor: its offsets and its sizes


@attrs.frozen(eq=False)
class Weight:
    """One tensor to transfer, with this rank's part of it."""

    name: str
    tensor: Any
    local: torch.Tensor

    @property
    def memory(self) -> object:
        """A key that is the same for tensors that are tied."""
        local = self.local
        if type(local) is not torch.Tensor or not local.numel():
            return id(self.tensor)
        return local.device, local.data_ptr(), local.shape, local.stride(), local.dtype

    @property
    def layout(self) -> object:
        """A key of everything on which the tensor's box depends."""
        whole = self.tensor
        spread = tensors.is_sharded(whole) and (whole.placements, whole.device_mesh)
        return whole.shape, whole.dtype, spread

    def box(self) -> Box | None:
        """Return the part of the tensor that this rank holds, if any."""
        whole = self.tensor
        if not self.local.numel():
            return None
        if not tensors.is_sharded(whole):
            return (0,) * whole.dim(), tuple(whole.shape)
        chunks = whole.__create_chunk_list__() if _has_boxes(whole) else []
        if len(chunks) != 1:
            raise _refuse(self.name, f"has placements {whole.placements}", "Redistribute it first")
        if tuple(chunks[0].sizes) != tuple(self.local.shape):
            problem = "has a local shard of another shape than its placements give"
            raise _refuse(self.name, problem, "Make it with distribute_tensor")
        return tuple(chunks[0].offsets), tuple(chunks[0].sizes)

    def is_first_copy(self, is_first_member: bool) -> bool:
        """Return whether this rank is the one to send its box, among those that have the same."""
        whole = self.tensor
        if not tensors.is_sharded(whole):
            return is_first_member
        places = zip(whole.placements, whole.device_mesh.get_coordinate() or (), strict=False)
        return not any(place for placement, place in places if placement.is_replicate())


def _has_boxes(whole: Any) -> bool:
    """Return whether each rank's shard of a DTensor is a box.

    A strided shard is one only where later shards undo its stride, as with FSDP2 over TP.
    """
    found = whole.placements
    for index, placement in enumerate(found):
        later = (i for i in range(index + 1, len(found)) if _dim(found[i]) == _dim(placement))
        undone = math.prod(map(whole.device_mesh.size, later))
        if placement.is_partial() or getattr(placement, "split_factor", undone) != undone:
            return False
    return True


def _dim(placement: Any) -> int | None:
    return getattr(placement, "dim", None)


def weights_of(state: object, *, is_written: bool) -> dict[str, Weight]:
    """Return the tensors of a module or a dict, sorted by name, or refuse what cannot be copied."""
    if not isinstance(state, nn.Module | Mapping):
        raise UsageError(
            f"transfer() was given a {type(state).__name__}. Give it a module, or a dict of "
            "tensors such as {'weight': tensor}."
        )
    hidden.reshard(_held(state))
    found: dict[str, Weight] = {}
    for name, each in _named(state, "", is_written):
        weight = _weight(name, each, is_written)
        if found.setdefault(name, weight) is not weight:
            raise _refuse(name, "is the name of two tensors", "Give each a name of its own")
    if not found:
        raise UsageError(
            f"transfer() was given a {type(state).__name__} that holds no tensor. It copies in "
            "place, so every part must give tensors of the right shapes."
        )
    return dict(sorted(found.items()))


def _held(state: object) -> Iterator[torch.Tensor]:
    """Yield the parameters and tensors in the state, without making any state dict."""
    if isinstance(state, Mapping):
        for each in state.values():
            yield from _held(each)
    elif isinstance(state, nn.Module | torch.Tensor):
        yield from state.parameters() if isinstance(state, nn.Module) else [state]


def _named(state: Any, prefix: str, is_written: bool) -> Iterator[tuple[str, Any]]:
    """Yield each value in the state with its dotted name."""
    if isinstance(state, nn.Module):
        yield from _of_module(state, prefix, is_written)
    elif isinstance(state, Mapping):
        for key, each in state.items():
            yield from _named(each, f"{prefix}{key}.", is_written)
    else:
        yield prefix[:-1], state


def _of_module(module: nn.Module, prefix: str, is_written: bool) -> Iterator[tuple[str, Any]]:
    """Yield the module's state dict, without the parts that wrappers add to its names."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    wrapper_paths = set()
    for path, each in module.named_modules(remove_duplicate=False):
        if isinstance(each, nn.parallel.DistributedDataParallel | nn.DataParallel):
            wrapper_paths.add(words_of(path))
        elif fsdp and isinstance(each, fsdp.FullyShardedDataParallel):
            problem = "is a FullyShardedDataParallel, whose weights are flattened"
            raise _refuse(prefix + path or "the module", problem, "Use fully_shard")
    own = {id(each) for each in (*module.parameters(), *module.buffers())}
    for path, each in module.state_dict(keep_vars=True).items():
        words = words_of(path)
        kept = (w for i, w in enumerate(words) if w != "module" or words[:i] not in wrapper_paths)
        name = prefix + ".".join(kept)
        if words[-1] == "_extra_state":
            continue
        if is_written and id(each) not in own:
            problem = "is in the module's state dict, but is no parameter or buffer to write into"
            raise _refuse(name, problem, "Give a dict of the tensors to copy")
        yield name, each


def words_of(path: str) -> tuple[str, ...]:
    """Split a dotted path, and leave out what compiling and checkpointing have added."""
    return tuple(word for word in path.split(".") if word and word not in _WRAPPERS)


def _weight(name: str, value: Any, is_written: bool) -> Weight:
    """Return the value as a weight, or refuse it if it cannot be copied in place."""
    if not isinstance(value, torch.Tensor):
        problem = f"is a {type(value).__name__}, which cannot be changed in place"
        raise _refuse(name, problem, "Put it in a tensor, or leave it out")
    if nn.parameter.is_lazy(value) or value.is_meta:
        raise _refuse(name, "has no memory yet", "Run a forward first, or call to_empty()")
    if hasattr(value, "ds_shape"):
        raise _refuse(name, "is partitioned by DeepSpeed", "Give a dict of gathered tensors")
    local = tensors.local(value)
    if not tensors.is_dense(local):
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
