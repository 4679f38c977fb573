"""State that torch keeps out of every ``state_dict``, and that an exact resume depends on."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, dataloader

from pglife._torch import names, tensors
from pglife._torch.names import NATIVE, Feature

_COMPOSED = "torch.distributed._composable_state:_module_state_mapping"
_COPIES = "sharded_param", "_unsharded_param", "_sharded_post_forward_param"
MODULES_OF_TOOLS = NATIVE, "torch.distributed.distributed_c10d", "torch._dynamo"
REDUCER = tuple(
    f"{NATIVE}:Reducer.{name}"
    for name in (
        *("_rebuild_buckets", "_get_zeros_like_grad_buckets"),
        *("prepare_for_forward", "prepare_for_backward", "_push_all_rebuilt_params"),
    )
)


def has_live_workers(loader: Any) -> bool:
    """Return whether the value is a loader whose persistent workers have started.

    That matters because a loader draws its workers' seed only when it starts them.
    """
    is_persistent = isinstance(loader, DataLoader) and loader.persistent_workers
    return is_persistent and iterator_of(loader) is not None


def is_loading(value: object) -> bool:
    """Return whether the value is a loader, or the iterator of one."""
    return issubclass(type(value), (DataLoader, getattr(dataloader, "_BaseDataLoaderIter", ())))


def orders_by_itself(loader: Any) -> bool:
    """Return whether a pass of a loader, or of its iterator, depends on more than random state."""
    batches = getattr(loader, "_index_sampler", None)
    holders = loader, batches, getattr(batches, "sampler", None)
    is_persistent = any(getattr(loader, f"{each}persistent_workers", False) for each in ("", "_"))
    return is_persistent or any(getattr(each, "generator", None) is not None for each in holders)


def count_loaded(iterator: object) -> int | None:
    """Return how many batches a loader's iterator has yielded, or None for any other object."""
    return getattr(iterator, "_num_yielded", None)


def sources_of(iterator: Any) -> dict[str, object]:
    """Return what a loader's iterator takes its batches from."""
    names = "dataset", "index_sampler", "collate_fn"
    return {name: getattr(iterator, f"_{name}", None) for name in names}


def own_tensors(module: torch.nn.Module) -> list[tuple[str, torch.Tensor]]:
    """Return the module's own parameters and persistent buffers, by name.

    ``state_dict`` would run hooks, and with them the collectives of a sharded module.
    """
    transient = getattr(module, "_non_persistent_buffers_set", ())
    named = *vars(module).get("_parameters", {}).items(), *vars(module).get("_buffers", {}).items()
    return [(name, each) for name, each in named if each is not None and name not in transient]


def unsaved_buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    """Return a layer's own buffers that its state dict leaves out."""
    unsaved = module._non_persistent_buffers_set
    return {name: each for name, each in module._buffers.items() if name in unsaved}


def hooks_of(module: torch.nn.Module) -> list[object]:
    """Return the module's own forward and backward hooks."""
    tables = module._forward_pre_hooks, module._forward_hooks, module._backward_hooks
    return [each for table in (*tables, module._backward_pre_hooks) for each in table.values()]


def settings_of(module: torch.nn.Module) -> list[str]:
    """Return the names of the attributes that say what one of torch's own modules computes."""
    if type(module).__module__.startswith(("torch._dynamo", "torch.distributed.fsdp._flat")):
        return ["training"]
    return [name for name in vars(module) if not name.startswith("_") or name == "_code"]


def default_device() -> torch.device:
    """Return the device that ``torch.set_default_device`` has set.

    ``torch.get_default_device`` would also tell that of a ``with`` block, and for "cuda" it would
    initialise CUDA and give the present GPU.
    """
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return torch.device("cpu") if context is None else torch.device(context.device)


def iter_by(loader: Any, wrap: Callable[[Any], Any]) -> Iterator[Any]:
    """Begin a pass of a loader, which takes its indices from a wrapper of its sampler."""
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    sampler = vars(loader)[name]
    wrapper = wrap(sampler)
    vars(loader)[name] = wrapper
    try:
        if has_live_workers(loader):
            loader._iterator._index_sampler = wrapper
        items: Iterator[Any] = iter(loader)
        return items
    finally:
        vars(loader)[name] = sampler
        if has_live_workers(loader):
            loader._iterator._index_sampler = sampler


def iterator_of(loader: Any) -> object:
    """Return the last iterator of a loader that has persistent workers or a state of its own."""
    return getattr(loader, "_iterator", None)


def holds_unreduced_gradients(module: torch.nn.Module) -> bool:
    """Return whether FSDP2 is accumulating gradients in buffers of its own."""
    for _, group in _fsdp_groups(module.modules()):
        held = [group._partial_reduce_output]
        for each in group.fsdp_params:
            whole = getattr(each, "_unsharded_param", None)
            held += [each.unsharded_accumulated_grad, getattr(whole, "grad", None)]
        if any(each is not None for each in held):
            return True
    return False


def reshard(given: Iterable[torch.Tensor]) -> None:
    """Reshard each FSDP2 module that owns one of these tensors.

    After a forward, such a module may hold a second copy of its parameters.
    """
    owners = list(_fsdp_groups(list(names.find(_COMPOSED, ()))))
    if not owners:
        return
    addresses = set(map(tensors.address, given)) - {0}
    for module, group in owners:
        copies = (getattr(each, name, None) for each in group.fsdp_params for name in _COPIES)
        if any(each is not None and tensors.address(each) in addresses for each in copies):
            module.reshard()


def _fsdp_groups(modules: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """Yield each FSDP2 module among these with each of its parameter groups."""
    kind = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
    for module in (each for each in modules if isinstance(each, kind)):
        state = module._get_fsdp_state()
        for group in getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]:
            if group:
                yield module, group


def bucket_order(ddp: Any) -> list[str]:
    """Return the parameters' names as DDP has laid them out since its first backward.

    Every member must call this. The order matters because a sum over three ranks or more rounds
    differently at each place in a bucket.
    """
    if not is_reordered(ddp) or not names.need(Feature.BUCKETS, *REDUCER):
        return []
    if ddp.reducer._rebuild_buckets():  # Its next forward would do the same.
        ddp._has_rebuilt_buckets = True
    if not ddp._has_rebuilt_buckets:
        return []
    named = {id(each): name for name, each in ddp.module.named_parameters()}
    buckets = ddp.reducer._get_zeros_like_grad_buckets()
    return [named[id(each)] for bucket in buckets for each in bucket.parameters()]


def restore_buckets(ddp: Any, order: list[str]) -> None:
    """Give a new DDP wrapper the order that ``bucket_order`` returned.

    DDP lays its buckets out in the order of its first backward, so this runs one in that order.
    """
    named = dict(ddp.module.named_parameters())
    trained = {name for name, each in named.items() if each.requires_grad}
    if set(order) != trained - set(ddp.parameters_to_ignore) or not is_reordered(ddp):
        return
    if ddp.static_graph:  # It would take this backward for its graph. See `static_graphs.py`.
        return
    if ddp._has_rebuilt_buckets or ddp.reducer._rebuild_buckets():
        ddp._has_rebuilt_buckets = True
        return
    before = {name: named[name].grad for name in order}
    with torch.enable_grad():
        # A backward reaches the newest term first, so they are made in reverse.
        terms = [named[name].sum() for name in reversed(order)]
        ddp.reducer.prepare_for_forward()
        ddp.reducer.prepare_for_backward([])
        for name in order:
            named[name].grad = None
        torch.autograd.backward(terms, list(map(torch.zeros_like, terms)))
    for name, gradient in before.items():
        named[name].grad = gradient


def settle_buckets(ddp: Any) -> None:
    """Give a new DDP wrapper its final buckets now, in the order of its parameters.

    Every member must call this. DDP would lay them out anew after its first backward, so the first
    step of a restart would round differently from the same step of a run that went through.
    """
    if is_reordered(ddp) and names.need(Feature.BUCKETS, *REDUCER):
        ddp.reducer._push_all_rebuilt_params()
        ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets()


def is_reordered(ddp: DistributedDataParallel) -> bool:
    """Return whether DDP reorders its buckets, among enough ranks for that to change a sum."""
    is_fixed = ddp.find_unused_parameters and not ddp.static_graph
    is_own = getattr(ddp, "_use_python_reducer", False) or getattr(ddp, "reducer", None) is None
    return not (is_fixed or is_own) and ddp.process_group.size() > 2


def modes() -> list[object]:
    """Return the ``TorchFunctionMode`` and ``TorchDispatchMode`` objects that are active."""
    of_functions = names.find("torch.overrides:_get_current_function_mode_stack", list)
    of_dispatch = names.find("torch.utils._python_dispatch:_get_current_dispatch_mode_stack", list)
    return [*of_functions(), *of_dispatch()]
