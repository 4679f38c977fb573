"""Waits that never call ``Work.wait`` from Python: on a future, and on a functional collective.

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
    """Gives what undoes it. ``torch.library`` would refuse the user a kernel of their own."""
    if not names.need(Feature.FUNCTIONAL, *KERNELS):
        return lambda: None
    library = names.find(KERNELS[0])("IMPL", _NAMESPACE, "")
    torchs, cpu = torch._C.DispatchKey.CompositeExplicitAutograd, torch._C.DispatchKey.CPU
    for name in ("wait_tensor", "wait_tensors"):
        op = names.find(f"torch:ops.{_NAMESPACE}.{name}.default")
        if (
            op
            and op.has_kernel_for_dispatch_key(torchs)
            and not op.has_kernel_for_dispatch_key(cpu)
        ):
            library.impl(name, "CPU", _kernel(traffic, functools.partial(op._op_dk, torchs)))
    return library.reset  # type: ignore[no-any-return]


def _kernel(traffic: Traffic, wait: Call) -> Call:
    @untraced
    def kernel(*args: Any, **kwargs: Any) -> Any:
        return traffic.wait_for_any(functools.partial(wait, *args, **kwargs))

    return kernel


class Futures:
    """Knows the operations without which a future cannot be done."""

    def __init__(self, traffic: Traffic, patches: Patches) -> None:
        self._traffic = traffic
        self._patches = patches
        self._is_in_use = False
        self._known: dict[int, tuple[list[Operation], object]] = {}  # by id, as Traffic's works
        patches.wrap(f"{DIST}:Work.get_future", self._of_work)
        patches.wrap("torch:Future.wait", self.wait)

    def _note(self, future: Any, operations: list[Operation]) -> Any:
        if operations:
            forget = weakref.ref(future, functools.partial(self._known.pop, id(future)))
            self._known[id(future)] = operations, forget
        return future

    def _behind(self, future: Any) -> list[Operation]:
        return self._known.get(id(future), ([],))[0]

    def _of_work(self, get: Call, work: Any) -> Any:
        if not self._is_in_use:
            self._is_in_use = True
            self._patches.wrap("torch:Future.then", self._then)
            self._patches.wrap("torch._C:_collect_all", self._collect)
        return self._note(get(work), self._traffic.operations_of(work))

    def _then(self, then: Call, future: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._note(then(future, *args, **kwargs), self._behind(future))

    def _collect(self, collect: Call, futures: Any) -> Any:
        return self._note(collect(futures), [e for each in futures for e in self._behind(each)])

    def wait(self, wait: Call, future: Any) -> Any:
        if operations := self._behind(future):
            return self._traffic.wait_for(operations, functools.partial(wait, future))
        if frames.may_be_waiting(sys._getframe(2).f_code):  # DDP's, which C++ has made
            return self._traffic.wait_for_any(functools.partial(wait, future))
        return wait(future)
