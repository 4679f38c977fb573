"""The adapter of gloo, whose calls block on the host and time out by themselves."""

import contextlib
import os
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

from pglife._torch.adapters.base import Adapter, BackendFault
from pglife._torch.following.ledger import Ledger, Operation

# A tag picks its context by remainder, and there is one context for each network device.
_UNUSED_TAG = 0x7FFF_FF00
_DESCRIPTORS_OF_A_DEVICE = 4  # for its event loop and its listener
_THREADS_OF_A_DEVICE = 3  # its event loop and two workers


class Gloo(Adapter):
    """The adapter of a backend that queues nothing on a device, and raises its own errors."""

    interface_variable = "GLOO_SOCKET_IFNAME"
    connects_when_made = True
    # It can crash if a peer connects just as it gives up, and a peer takes some milliseconds.
    least_to_connect = timedelta(seconds=0.1)
    takes_any_store = True
    sequence_counts_p2p = True
    batches_by_thread = False

    def environment(self, interface: str | None) -> dict[str, str]:
        return {self.interface_variable: interface} if interface else {}

    def descriptors(self, size: int) -> int:
        peers = size - 1 if self.waits_when_made() else 0
        return self._interfaces() * (_DESCRIPTORS_OF_A_DEVICE + peers)

    def threads(self) -> int:
        return self._interfaces() * _THREADS_OF_A_DEVICE

    def _interfaces(self) -> int:
        """Return the number of network devices. A group connects its ranks through each one."""
        return len(os.environ.get(self.interface_variable, "").split(","))

    def waits_when_made(self) -> bool:
        lazy = os.environ.get("TORCH_GLOO_LAZY_INIT", "").lower()
        return lazy not in ("1", "y", "yes", "t", "true")

    def connections_for(self, operation: Operation, batched: bool) -> tuple[object, ...]:
        return ()

    def follow(self, operation: Operation, work: Any) -> Callable[[], bool] | None:
        if work is None:
            return None
        if operation.is_p2p:  # It ends only in its wait, or when the user drops it.
            held = weakref.ref(work)
            return lambda: held() is None
        operation.work = work
        return work.is_completed  # type: ignore[no-any-return]

    def awaited(self, operation: Operation) -> None:
        operation.finish()

    def _is_unused(self, backend: Any, ledger: Ledger) -> bool:
        sequence = ledger.before_monitored
        if sequence is None:
            sequence = self.sequence(backend)
        if ledger.count or sequence is None:
            return False
        return sequence <= ledger.launches + ledger.skew

    def fault(self, backend: Any, ledger: Ledger) -> BackendFault | None:
        return None

    def abort(self, group: Any, backend: Any, device: torch.device | None) -> None:
        close_pairs(backend)


def close_pairs(gloo: Any) -> None:
    """Close a gloo backend's connections, which ends its blocked calls.

    gloo ignores ``abort()``, but a receive that times out makes it close every connection.
    """
    buffer = torch.empty(1, device="cpu")
    contexts = len(getattr(gloo.options, "_devices", [None]))
    for tag in range(_UNUSED_TAG, _UNUSED_TAG + contexts):
        for peer in range(gloo.size()):
            if peer != gloo.rank():
                with contextlib.suppress(RuntimeError):
                    gloo.recv([buffer], peer, tag).wait(timedelta(milliseconds=1))
