"""Saves and restores the buckets of a DDP wrapper that has ``static_graph=True``.

Such a wrapper learns its graph in its first backward, and the order of its buckets in the second.
So a made-up backward cannot teach it the order, as it does other wrappers. But each rank takes its
layout from a broadcast, and the saved layout can be put into that.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pglife._torch import hidden, names
from pglife._torch.names import Feature


def is_learning(ddp: Any) -> bool:
    """Return whether the wrapper has run a backward, and has yet to lay its buckets out anew."""
    has_begun = ddp.static_graph and getattr(ddp, "_static_graph_delay_allreduce_enqueued", False)
    return bool(has_begun and not ddp._has_rebuilt_buckets and hidden.is_reordered(ddp))


def bucket_sizes(ddp: Any) -> list[int]:
    """Return the number of parameters in each bucket."""
    return [len(each.parameters()) for each in ddp.reducer._get_zeros_like_grad_buckets()]


def restore_buckets(ddp: Any, order: Sequence[str], sizes: Sequence[int]) -> None:
    """Give a wrapper these buckets, where ``order`` names the parameters of one after another.

    Every member must call this.
    """
    if not (hidden.is_reordered(ddp) and names.need(Feature.BUCKETS, *hidden.REDUCER)):
        return
    parameters, _ = ddp._build_params_for_reducer()
    indices = {id(each): index for index, each in enumerate(parameters)}
    named = {n: indices[id(e)] for n, e in ddp.module.named_parameters() if id(e) in indices}
    if set(order) != named.keys() or ddp._has_rebuilt_buckets:
        return
    ddp.reducer._push_all_rebuilt_params()
    # DDP first sends the indices with the number of buckets, and then the size of each bucket.
    with _Broadcasting([[*(named[each] for each in order), len(sizes)], list(sizes)]):
        ddp._has_rebuilt_buckets = ddp.reducer._rebuild_buckets()


class _Broadcasting(TorchDispatchMode):
    """A context in which this thread's next broadcasts send the given numbers."""

    def __init__(self, messages: list[list[int]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._messages = messages

    def __torch_dispatch__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self._messages and function is torch.ops.c10d.broadcast_.default:
            tensor = args[0][0]
            message = self._messages.pop(0)
            if tensor.shape == (len(message),):
                tensor.copy_(torch.tensor(message))
            else:  # This torch sends something else, so DDP retains a layout of its own.
                self._messages = []
        return function(*args, **(kwargs or {}))
