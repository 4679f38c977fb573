"""torch's two NCCL backends: the old one, and NCCL2, which is ``nccl`` from torch 2.15 on.

torch's watchdog stays the judge of timeouts. It needs no GIL and no recorder, sees every
operation, and knows of ``set_timeout`` and of the extra time that the compiler asks for. pglife
only changes what it then does: it aborts the communicator, and spares the process.
"""

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from pglife._torch import graphs, names, recorder
from pglife._torch.adapters.base import Adapter, Fault
from pglife._torch.ledger import Ledger, Operation
from pglife._torch.names import NATIVE, Feature

NAMES = ("nccl", "nccl2", "nccl-lazy", "nccl-legacy")
DEFAULT_TIMEOUT = dist.constants.default_pg_nccl_timeout or dist.constants.default_pg_timeout


class _Nccl(Adapter):
    interface_variable = "NCCL_SOCKET_IFNAME"
    default_timeout = DEFAULT_TIMEOUT
    has_watchdog = refuses_sharing = True
    ERRORS: tuple[str, ...]  # the names through which an abort by the watchdog is seen
    SPARING: tuple[tuple[str, str], ...] = (("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2"),)

    @property
    def title(self) -> str:
        return "NCCL"

    def identities(self) -> list[str]:
        """NCCL takes ranks with different values of NCCL_HOSTID to be on different hosts."""
        host = os.environ.get("NCCL_HOSTID")
        return [f"{each}@{host}" if host else each for each in super().identities()]

    def environment(self, interface: str | None) -> dict[str, str]:
        # An abort that pglife could not see would leave the job training on garbage.
        sparing = dict(self.SPARING) if names.need(Feature.NCCL_ERRORS, *self.ERRORS) else {}
        return sparing | recorder.recorder_environment()

    def fault(self, backend: Any, ledger: Ledger, timeout: Callable[[], float]) -> Fault | None:
        ask = getattr(backend, "get_error", None)
        if ask is None or (error := ask().name) == "SUCCESS":
            return None
        if getattr(backend.options, "enable_reconfigure", False):
            return None  # such a group's errors are its owner's to mend
        return Fault(timed_out=error == "TIMEOUT", op=ledger.stalled_in)

    def abort(self, group: Any, backend: Any, device: torch.device | None) -> None:
        backend.abort()


class OldNccl(_Nccl):
    sequence_has_transfers = False
    shows_all_work = False  # a call without async_op gives no Work
    ERRORS = (f"{NATIVE}:ProcessGroupNCCL.get_error",)
    SPARING = (
        *_Nccl.SPARING,
        # After a dump, the first group's monitor aborts the process.
        ("TORCH_NCCL_DUMP_ON_TIMEOUT", "0"),
        # The watchdog would sleep for a minute before it aborts the communicator.
        ("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "0"),
    )
    DUMP = f"{NATIVE}:_dump_nccl_trace"

    def environment(self, interface: str | None) -> dict[str, str]:
        names.need(Feature.PROOFS, self.DUMP)
        return super().environment(interface)

    def follow(self, operation: Operation, work: Any) -> Callable[[], bool] | None:
        return None if work is None else super().follow(operation, work)

    def dump(self, backend: Any, only_active: bool) -> bytes | None:
        if not (dump := names.find(self.DUMP)):
            return None
        return graphs.unless_capturing(
            lambda: bytes(dump(includeStackTraces=False, onlyActive=only_active)), None
        )


class Nccl2(_Nccl):
    connects_when_made = True
    serves_one_device = True
    batches_by_thread = False
    ERRORS = (f"{NATIVE}:ProcessGroupNCCL2.get_error",)

    def connects_for(self, operation: Operation, batched: bool) -> object:
        by_pair = self.name == "nccl-lazy" and operation.is_transfer and not batched
        return operation.peer if by_pair else None


def kind_of(name: str) -> type[Adapter]:
    """``nccl`` is whichever torch registers, which its release and TORCH_DIST_USE_NCCL2 decide."""
    if name != "nccl":
        return OldNccl if name == "nccl-legacy" else Nccl2
    if register := getattr(dist.Backend, "_ensure_backend_registered", None):
        register(name)
    if plugin := getattr(dist.Backend, "_plugins", {}).get("NCCL"):
        is_old = plugin.creator_fn is getattr(names.c10d, "_create_nccl_process_group", None)
    else:
        is_old = not hasattr(names.native, "ProcessGroupNCCL2")
    return OldNccl if is_old else Nccl2
