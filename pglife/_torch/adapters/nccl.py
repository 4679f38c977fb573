"""torch's two NCCL backends: the old one, and NCCL2, which is ``nccl`` from torch 2.15 on.

torch's watchdog stays the judge of timeouts. It needs no GIL and no recorder, sees every
operation, and knows of ``set_timeout`` and of the extra time that the compiler asks for. pglife
only changes what it then does, which is nothing: an abort of its own would release garbage.
"""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from pglife._torch import names
from pglife._torch.adapters.base import EVERYONE, Adapter, BackendFault
from pglife._torch.following import graphs, recorder
from pglife._torch.following.ledger import REPLAY, Ledger, Operation
from pglife._torch.names import NATIVE, Feature

NAMES = ("nccl", "nccl2", "nccl-lazy", "nccl-legacy")
DEFAULT_TIMEOUT = dist.constants.default_pg_nccl_timeout or dist.constants.default_pg_timeout
LOG_LEVEL = "FLAGS_caffe2_log_level"
RAW_STREAM = "torch._C:_cuda_getCurrentRawStream"
_ERRORS_ONLY = 2
_CURRENT_DEVICE = -1
_NO_ERROR = names.find(f"{NATIVE}:ErrorType.SUCCESS")
_raw_stream = names.find(RAW_STREAM)


class _Nccl(Adapter):
    """What the two NCCL backends have in common."""

    interface_variable = "NCCL_SOCKET_IFNAME"
    default_timeout = DEFAULT_TIMEOUT
    has_watchdog = True
    refuses_sharing = True
    ERRORS: tuple[str, ...]  # the names through which the watchdog's findings are seen
    # With these variables, the watchdog reports an error and does not end the process.
    SPARING: tuple[tuple[str, str], ...] = (("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0"),)

    @property
    def title(self) -> str:
        return "NCCL"

    def identities(self) -> list[str]:
        """Add NCCL_HOSTID to each id, since NCCL takes it for the host's identity."""
        host = os.environ.get("NCCL_HOSTID")
        return [f"{each}@{host}" if host else each for each in super().identities()]

    def environment(self, interface: str | None) -> dict[str, str]:
        # A timeout that pglife could not see would leave the job hanging.
        sparing = dict(self.SPARING) if names.need(Feature.NCCL_ERRORS, *self.ERRORS) else {}
        return sparing | recorder.recorder_environment()

    def fault(self, backend: Any, ledger: Ledger) -> BackendFault | None:
        ask = getattr(backend, "get_error", None)
        error = _NO_ERROR if ask is None else ask()
        if error == _NO_ERROR:
            has_unwatched_work = ledger.has_replays or ledger.waits_block
            oldest = ledger.oldest() if has_unwatched_work and ledger.is_timed else None
            if oldest and (oldest.op == REPLAY or ledger.waits_block):  # No watchdog sees these.
                return super().fault(backend, ledger)
            return None
        if getattr(backend.options, "enable_reconfigure", False):
            return None  # Such a group's errors are its owner's to mend.
        return BackendFault(timed_out=error.name == "TIMEOUT", op=ledger.stalled_in)

    def is_on_default_stream(self) -> bool:
        """Ask for the stream's handle, which takes a tenth of the time that its object does."""
        if _raw_stream is None:
            return super().is_on_default_stream()
        return not _raw_stream(_CURRENT_DEVICE)

    def native_synchronize(self, device: torch.device) -> list[tuple[Any, ...]]:
        prefix = "hip" if torch.version.hip else "cuda"
        set_device = _c_function(f"{prefix}SetDevice")
        synchronize = _c_function(f"{prefix}DeviceSynchronize")
        return [(set_device, device.index), (synchronize,)] if set_device and synchronize else []

    def waits_block(self) -> bool:
        return _setting("BLOCKING_WAIT", "0").lower() in ("1", "y", "yes", "t", "true")

    def kills_at_an_error(self) -> bool:
        return not self.waits_block() and _setting("ASYNC_ERROR_HANDLING", "3") not in ("0", "2")

    def abort(self, group: Any, backend: Any, device: torch.device | None) -> None:
        backend.abort()


class OldNccl(_Nccl):
    """The adapter of ``ProcessGroupNCCL``, which makes each communicator at its first use."""

    sequence_counts_p2p = False
    shows_all_work = False  # A call without async_op gives no Work.
    ERRORS = (f"{NATIVE}:ProcessGroupNCCL.get_error",)
    SPARING = (
        *_Nccl.SPARING,
        # After a dump, the first group's monitor aborts the process.
        ("TORCH_NCCL_DUMP_ON_TIMEOUT", "0"),
        # After an error, the watchdog would sleep for a minute, and an abort would wait for it.
        ("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "0"),
    )
    DUMP = recorder.NCCL_DUMP

    def environment(self, interface: str | None) -> dict[str, str]:
        names.need(Feature.PROOFS, self.DUMP)
        return super().environment(interface)

    def connections_for(self, operation: Operation, batched: bool) -> tuple[object, ...]:
        if not operation.is_p2p:
            return (EVERYONE,)
        communicator = EVERYONE if batched else operation.peer
        return communicator, (communicator, operation.op, operation.peer)

    def communicator_for(self, operation: Operation | None) -> tuple[int, ...] | None:
        if operation is None or not operation.is_p2p:
            return ()
        return _pair_of(operation)

    def follow(self, operation: Operation, work: Any) -> Callable[[], bool] | None:
        if work is None and not operation.ledger.waits_block:
            return None  # The flight recorder follows it.
        return super().follow(operation, work)

    def dump(self, backend_name: str, only_active: bool) -> bytes | None:
        if not (dump := names.find(self.DUMP)):
            return None
        return graphs.unless_capturing(
            lambda: bytes(dump(includeStackTraces=False, onlyActive=only_active)), None
        )


class Nccl2(_Nccl):
    """The adapter of NCCL2, which connects as it is made, on one device."""

    connects_when_made = True
    serves_one_device = True
    batches_by_thread = False
    ERRORS = (f"{NATIVE}:ProcessGroupNCCL2.get_error",)

    def connections_for(self, operation: Operation, batched: bool) -> tuple[object, ...]:
        if not operation.is_p2p:
            return (EVERYONE,)
        direction = operation.op, operation.peer
        if self.name == "nccl-lazy" and not batched:
            return operation.peer, (operation.peer, *direction)
        return (direction,)

    def communicator_for(self, operation: Operation | None) -> tuple[int, ...] | None:
        if self.name == "nccl-lazy" and operation is not None and operation.is_p2p:
            return _pair_of(operation)
        return None

    def interrupt(self, backend: Any, *, may_free_itself: bool) -> bool:
        """Revoke the communicator, which ends its calls and its kernels, and needs no mutex.

        NCCL2's abort needs a mutex that each call holds, and NCCL connects inside first calls. A
        split group also shares that mutex with its parent, and an abort holds it until the whole
        device is idle. So the abort of an idle group would keep a stuck one from being aborted.
        """
        revoke = _c_function("ncclCommRevoke")
        communicator = getattr(backend, "comm_ptr", 0)
        if not (revoke and communicator):
            return False
        if not may_free_itself or backend.get_error().name == "SUCCESS":
            revoke(ctypes.c_void_p(communicator), 0)
        return True

    def abort(self, group: Any, backend: Any, device: torch.device | None) -> None:
        backend.abort()
        # Without a shutdown, the destructor warns of a leak. The shutdown warns of failed work.
        with _without_warnings():
            backend.shutdown()


def _pair_of(operation: Operation) -> tuple[int, ...] | None:
    """Return the two ranks of a send or a receive, or None if its peer is not known."""
    own = operation.ledger.rank
    return None if operation.peer is None else tuple(sorted({own, operation.peer}))


def _setting(name: str, default: str) -> str:
    """Return one of torch's NCCL variables, under its present name or its older one."""
    return os.environ.get(f"TORCH_NCCL_{name}") or os.environ.get(f"NCCL_{name}") or default


@functools.cache
def _c_function(name: str) -> Any:
    """Return the C function that torch would call, or None.

    torch loads some libraries for itself only, so its own dependencies are searched too.
    """
    libraries = ctypes.CDLL(None), ctypes.CDLL(torch._C.__file__)
    return next((getattr(each, name) for each in libraries if hasattr(each, name)), None)


_quiet = threading.Lock()


@contextlib.contextmanager
def _without_warnings() -> Iterator[None]:
    """Have torch's C++ log only errors within the block. It has no call that sets the level."""
    level = ctypes.c_int()
    with contextlib.suppress(ValueError):
        level = ctypes.c_int.in_dll(ctypes.CDLL(torch._C.__file__), LOG_LEVEL)
    with _quiet:
        before = level.value
        level.value = max(before, _ERRORS_ONLY)
        try:
            yield
        finally:
            level.value = before


def kind_of(name: str) -> type[Adapter]:
    """Return the adapter class for one of ``NAMES``.

    ``nccl`` is whichever torch registers, which its release and TORCH_DIST_USE_NCCL2 decide.
    """
    if name != "nccl":
        return OldNccl if name == "nccl-legacy" else Nccl2
    if register := getattr(dist.Backend, "_ensure_backend_registered", None):
        register(name)
    if plugin := getattr(dist.Backend, "_plugins", {}).get("NCCL"):
        is_old = plugin.creator_fn is getattr(names.c10d, "_create_nccl_process_group", None)
    else:
        is_old = not hasattr(names.native, "ProcessGroupNCCL2")
    return OldNccl if is_old else Nccl2
