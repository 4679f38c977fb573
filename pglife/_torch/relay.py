"""Collectives on a rank's other devices, for a backend whose group serves only one.

The old NCCL makes a communicator for each device that it is given. NCCL2 has one, and refuses
a tensor on any other device, so DDP fails there for a module that is split over two GPUs.

Every collective, from Python or from DDP's C++, passes through an operator of torch's dispatcher.
This module adds a kernel in front of the backend's. It copies such tensors to the group's device,
runs the collective there, and copies the results back. The group remains the real one, so a comm
hook needs no change, and pglife follows the collective like any other.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from pglife._torch import names
from pglife._torch.compiler import untraced
from pglife._torch.following.lanes import followed
from pglife._torch.names import NATIVE, Feature

# Each takes its outputs first, then any inputs, and then the group. A send or a receive may be
# part of a batch, whose results exist only once the batch ends, so those are not relayed.
OPERATORS = (
    "allreduce_",
    "allreduce_coalesced_",
    "broadcast_",
    "reduce_",
    "allgather_",
    "_allgather_base_",
    "allgather_into_tensor_coalesced_",
    "reduce_scatter_",
    "_reduce_scatter_base_",
    "reduce_scatter_tensor_coalesced_",
    "alltoall_",
    "alltoall_base_",
    "gather_",
    "scatter_",
)
NEEDED = (
    "torch._C:_dispatch_library",
    "torch._C:_dispatch_keyset_full_after",
    "torch._C:_current_graph_task_id",
    f"{NATIVE}:_create_work_from_future",
    f"{NATIVE}:ProcessGroup.unbox",
    f"{NATIVE}:Work.unbox",
    f"{NATIVE}:Work.boxed",
)

_is_installed = False


@contextlib.contextmanager
def installed() -> Iterator[None]:
    """Relay collectives within this block. A block inside another changes nothing."""
    global _is_installed
    if _is_installed or not names.need(Feature.RELAY, *NEEDED):
        yield
        return
    library = names.find("torch._C:_dispatch_library")("IMPL", "c10d", "")
    side_streams = functools.cache(torch.Stream)
    _is_installed = True
    try:
        for name in OPERATORS:
            if operator := names.find(f"torch:ops.c10d.{name}.default"):
                # BackendSelect is the last key before the backend's, and no mode turns it off.
                library.impl(name, "BackendSelect", _kernel(operator, side_streams), True)
        yield
    finally:
        library.reset()
        _is_installed = False


def _kernel(operator: Any, side_streams: Callable[[torch.device], Any]) -> Callable[..., Any]:
    """Return the kernel for one operator. ``side_streams`` gives each device's side stream."""
    parameters = [each.name for each in operator._schema.arguments]
    group_at = parameters.index("process_group")
    async_at = parameters.index("async_op")
    later_keys = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    @untraced
    def kernel(keys: Any, *arguments: Any) -> Any:
        launch = functools.partial(operator.redispatch, keys & later_keys)
        tensors = arguments[:group_at]
        options = arguments[group_at:]
        devices = {each.device for each in _flat(tensors)}
        served = _served_device(options[0], devices)
        if served is None:
            return launch(*arguments)

        # torch leaves out trailing arguments that have their default, which here is True.
        is_async = len(arguments) <= async_at or arguments[async_at]
        streams: contextlib.AbstractContextManager[None] = contextlib.nullcontext()
        if is_async and torch._C._current_graph_task_id() != -1:
            # The rest of the backward must go on while its gradients are being reduced.
            streams = _on_side_streams(list(map(side_streams, devices | {served})), tensors)
        with streams:
            staged = _copied_to(served, tensors)
            returned = launch(*staged, *options)
            has_tensors = isinstance(returned, tuple)
            _order_after(returned[-1] if has_tensors else returned)
            work = _copy_back(_flat(staged[0]), _flat(tensors[0]), devices)
        return (tensors[0], work) if has_tensors else work

    return kernel


def _served_device(boxed_group: Any, devices: set[torch.device]) -> torch.device | None:
    """Return the group's one device, if a collective on these devices has to be relayed to it."""
    group = followed.get(id(dist.ProcessGroup.unbox(boxed_group)))
    kinds = {each.type for each in devices}
    if group is None or len(kinds) != 1:
        return None
    lane = group.lanes.get(kinds.pop())
    if lane is None or not lane.adapter.serves_one_device or lane.batch is not None:
        return None
    return None if devices == {lane.device} else lane.device


@contextlib.contextmanager
def _on_side_streams(streams: list[Any], tensors: Any) -> Iterator[None]:
    """Make these streams current, each behind the work that its device has been given so far."""
    with contextlib.ExitStack() as stack:
        # `with stream` keeps its state in the stream, which autograd's threads share.
        stack.callback(torch.accelerator.set_device_index, torch.accelerator.current_device_index())
        for stream in streams:
            before = torch.accelerator.current_stream(stream.device)
            stream.wait_stream(before)
            stack.callback(torch.accelerator.set_stream, before)
            torch.accelerator.set_stream(stream)
        for tensor in _flat(tensors):
            # Otherwise the allocator could give its memory away while the side stream uses it.
            tensor.record_stream(torch.accelerator.current_stream(tensor.device))
        yield


def _order_after(boxed_work: Any) -> None:
    """Make the current stream of the group's device wait for the collective."""
    work = dist.Work.unbox(boxed_work)
    if work is not None:  # Without one, the collective ran on that stream itself.
        work.wait()


def _copy_back(
    results: list[torch.Tensor], outputs: list[torch.Tensor], devices: set[torch.device]
) -> Any:
    """Queue the copies, and return a boxed ``Work`` whose wait orders a stream behind them."""
    for result, output in zip(results, outputs, strict=True):
        if result is not output:
            # A collective does not count as a change in place, so the copy must not either.
            output.data.copy_(result)
    future: Any = torch.futures.Future(devices=list(devices))
    future.set_result(outputs)  # This records an event on each output's current stream.
    return names.native._create_work_from_future(future).boxed()


def _copied_to(device: torch.device, value: Any) -> Any:
    """Return the tensor, or the nested lists of tensors, on that device.

    A copy between devices waits for the current stream of both, and both then wait for it.
    """
    if isinstance(value, torch.Tensor):
        return value if value.device == device else value.detach().to(device)
    return [_copied_to(device, each) for each in value]


def _flat(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    return [tensor for each in value for tensor in _flat(each)]
