"""Follows the waits that bypass ``Work.wait``: on a future, and on a functional collective.

DTensor and compiled graphs wait in the operator ``wait_tensor``, so it gets a kernel for the CPU
that notes the wait and runs torch's own. On a device that operator only orders streams.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from pglife._torch import frames, names
from pglife._torch.compiler import untraced
from pglife._torch.following.ledger import Operation
from pglife._torch.following.traffic import Traffic
from pglife._torch.names import Feature
from pglife._torch.patching.installing import Patches
from pglife._torch.patching.table import DIST

Call = Callable[..., Any]

_NAMESPACE = "_c10d_functional"
KERNELS = (
    "torch._C:_dispatch_library",
    f"torch:ops.{_NAMESPACE}.wait_tensor.default._op_dk",
)


def follow_functional(traffic: Traffic) -> Callable[[], None]:
    """Register the kernels, and return a function that removes them.

    This avoids ``torch.library``, which would then refuse the user a kernel of their own.
    """
    if not names.need(Feature.FUNCTIONAL, *KERNELS):
        return lambda: None
    library = names.find(KERNELS[0])("IMPL", _NAMESPACE, "")
    torch_key = torch._C.DispatchKey.CompositeExplicitAutograd
    cpu_key = torch._C.DispatchKey.CPU
    for name in ("wait_tensor", "wait_tensors"):
        op = names.find(f"torch:ops.{_NAMESPACE}.{name}.default")
        if (
            op
            and op.has_kernel_for_dispatch_key(torch_key)
            and not op.has_kernel_for_dispatch_key(cpu_key)
        ):
            library.impl(name, "CPU", _kernel(traffic, functools.partial(op._op_dk, torch_key)))
    return library.reset  # type: ignore[no-any-return]


def _kernel(traffic: Traffic, wait: Call) -> Call:
    """Return a kernel that runs torch's own ``wait``, and announces it meanwhile."""

    @untraced
    def kernel(*args: Any, **kwargs: Any) -> Any:
        return traffic.wait_for_any(functools.partial(wait, *args, **kwargs))

    return kernel


class Futures:
    """Traces each future to the operations without which it cannot be done.

    Its methods wrap those of torch, and each takes the original as its first argument.
    """

    def __init__(self, traffic: Traffic, patches: Patches) -> None:
        self._traffic = traffic
        self._patches = patches
        self._is_in_use = False
        # By the id of a future: its operations, and the weak reference that removes the entry.
        self._known: dict[int, tuple[list[Operation], object]] = {}
        patches.wrap(f"{DIST}:Work.get_future", self._of_work)
        patches.wrap("torch:Future.wait", self.wait)

    def _note(self, future: Any, operations: list[Operation]) -> Any:
        """Remember that the future depends on these operations, and return it."""
        if operations:
            forget = weakref.ref(future, functools.partial(self._known.pop, id(future)))
            self._known[id(future)] = operations, forget
        return future

    def _operations_of(self, future: Any) -> list[Operation]:
        operations, _ = self._known.get(id(future), ([], None))
        return operations

    def _of_work(self, get: Call, work: Any) -> Any:
        """Wrap ``Work.get_future``. Its first use also wraps the calls that derive futures."""
        if not self._is_in_use:
            self._is_in_use = True
            self._patches.wrap("torch:Future.then", self._then)
            self._patches.wrap("torch._C:_collect_all", self._collect)
        return self._note(get(work), self._traffic.operations_of(work))

    def _then(self, then: Call, future: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._note(then(future, *args, **kwargs), self._operations_of(future))

    def _collect(self, collect: Call, futures: Any) -> Any:
        collected = collect(futures)
        operations = [each for future in futures for each in self._operations_of(future)]
        return self._note(collected, operations)

    def wait(self, wait: Call, future: Any) -> Any:
        """Wrap ``Future.wait``, and announce the wait if it is known to be for other ranks."""
        if operations := self._operations_of(future):
            return self._traffic.wait_for(operations, functools.partial(wait, future))
        if frames.may_be_waiting(sys._getframe(2).f_code):  # C++ has made this future, for DDP.
            return self._traffic.wait_for_any(functools.partial(wait, future))
        return wait(future)
