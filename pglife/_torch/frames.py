"""What a Python stack says about torch. This module imports no torch."""

import dis
import enum
import os
import re
import sys
from collections.abc import Iterable
from types import CodeType, FrameType

_C10D = os.path.join("torch", "distributed", "distributed_c10d.py")
_DDP = os.path.join("torch", "nn", "parallel", "distributed.py")
_SPAWN = os.path.join("torch", "multiprocessing", "spawn.py")
_PRINTING = os.path.join("torch", "_tensor_str.py")
_DISTRIBUTED = os.path.join("torch", "distributed", "")
_FSDP = os.path.join(_DISTRIBUTED, "fsdp", "")
_JOIN = os.path.join(_DISTRIBUTED, "algorithms", "join.py")
_PIPELINING = os.path.join(_DISTRIBUTED, "pipelining", "")
_CHECKPOINT = os.path.join("torch", "utils", "checkpoint.py")
_RELAY = os.path.join("pglife", "_torch", "relay.py")
_SAVING = (
    os.path.join("torch", "serialization.py"),
    os.path.join("torch", "distributed", "checkpoint", "state_dict_saver.py"),
)

# In these files torch waits for a collective in C++, out of sight of the hook on Work.wait.
_WAITING_FILES = (_DDP, os.path.join(_DISTRIBUTED, "utils.py"))
# These functions do not look like collectives, so scripts call them on one rank.
_HIDING = (
    *("full_tensor", "redistribute", "distribute_tensor", "consolidate_state_dict", "unshard"),
    *("save", "async_save", "load", "summon_full_params", "clip_grad_norm_", "optim_state_dict"),
    *(f"{verb}_{of}state_dict" for verb in ("get", "set") for of in ("", "model_", "optimizer_")),
)
_TRANSPORT_TEXT = (
    "gloo/transport",
    "Gloo connectFullMesh failed",
    "Application timeout caused pair closure",
    "NCCL communicator was aborted",
    "NCCL operation timed out",
    "NCCL Async Error",
    "NCCL Last Error:",
    "monitoredBarrier",
)
_TIMEOUT_TEXT = "timed out", "connect timeout", "failed to pass monitoredbarrier"
_TRANSPORT_TYPES = ("DistBackendError", "DistNetworkError", "DistStoreError")


def may_be_waiting(innermost: CodeType) -> bool:
    """Return whether this is a frame that blocks on collectives from C++."""
    return runs_backward(innermost) or innermost.co_filename.endswith(_WAITING_FILES)


def hiding_call(stack: Iterable[CodeType]) -> str:
    """Return the outermost function of torch on the stack that hides its collectives, or ''."""
    for code in stack:
        if _DISTRIBUTED in code.co_filename and code.co_name in _HIDING:
            is_checkpoint = code.co_name.endswith(("save", "load"))
            return f"dcp.{code.co_name}" if is_checkpoint else code.co_name
        if _FSDP in code.co_filename and code.co_name == "_pre_state_dict_hook":
            return "state_dict"
        if _FSDP in code.co_filename and code.co_name.endswith(("pre_forward", "pre_backward")):
            break
    return ""


def is_joined(stack: Iterable[CodeType]) -> bool:
    """Return whether the stack is that of a rank which has run out of batches under ``Join``."""
    return any(code.co_name == "__exit__" and code.co_filename.endswith(_JOIN) for code in stack)


def runs_backward(code: CodeType) -> bool:
    return code.co_name == "_engine_run_backward"


def in_reentrant_checkpoint(stack: Iterable[CodeType]) -> bool:
    """Return whether the stack is in the inner backward of an activation checkpoint."""
    return any(c.co_name == "backward" and c.co_filename.endswith(_CHECKPOINT) for c in stack)


def in_pipeline(stack: Iterable[CodeType]) -> bool:
    """Return whether the stack is in a pipeline's schedule."""
    return any(_PIPELINING in code.co_filename for code in stack)


def rebuilds_buckets(code: CodeType) -> bool:
    """Return whether a broadcast that C++ launches from this frame is of DDP's bucket order."""
    return code.co_name in ("_pre_forward", "main_hook") and code.co_filename.endswith(_DDP)


def is_c10d(code: CodeType) -> bool:
    """Return whether the code is in ``torch.distributed.distributed_c10d``."""
    return code.co_filename.endswith(_C10D)


def past_relay(frame: FrameType | None) -> FrameType | None:
    """Return the frame that launched a collective, as if no kernel of ``relay`` stood between."""
    kernel = frame and frame.f_back  # The frame itself is torch's `redispatch`.
    return kernel.f_back if kernel and kernel.f_code.co_filename.endswith(_RELAY) else frame


class Sync(enum.Enum):
    """The kinds of device sync, which differ in how much queued work they wait for."""

    DEVICE = enum.auto()  # all the device's work
    STREAM = enum.auto()  # the work of the current stream
    SOME = enum.auto()  # the work of some stream or event


def sync_at(code: CodeType, offset: int) -> Sync | None:
    """Return the sync, if any, that a thread is in whose innermost frame is at this instruction.

    A method that is written in C, such as ``item``, has no frame, so the bytecode has to tell.
    """
    if code.co_name == "synchronize" and f"{os.sep}torch" in code.co_filename:
        return Sync.SOME if code.co_filename.endswith("streams.py") else Sync.DEVICE
    if code.co_filename.endswith(_PRINTING):
        return Sync.STREAM
    return _SYNCS.get(_method_at(code, offset))


def _method_at(code: CodeType, offset: int) -> str:
    """Return the name of the method that this instruction calls with no arguments, or ''.

    With no arguments to load, the method is loaded just before the call. Only instructions that
    prepare the call, which differ among Python's versions, may stand between the two.
    """
    done = [each for each in dis.get_instructions(code) if each.offset <= offset]
    if not done or done[-1].opname not in _CALLING or done[-1].arg != 0:
        return ""
    loaded = next(each for each in reversed(done[:-1]) if each.opname not in _PREPARING)
    return str(loaded.argval) if loaded.opname in ("LOAD_METHOD", "LOAD_ATTR") else ""


_CALLING = ("CALL", "CALL_METHOD", "PRECALL")
_PREPARING = ("PRECALL", "PUSH_NULL")
_SYNCS = {**dict.fromkeys(("item", "tolist", "cpu"), Sync.STREAM), "synchronize": Sync.SOME}


class TrainingPhase(enum.Enum):
    """A part of training that explains a collective."""

    NONE = ""
    BACKWARD = "backward"
    CONSTRUCTOR = "DDP constructor"
    BUFFER_SYNC = "DDP buffer sync"
    FORWARD = "FSDP forward"


def training_phase(stack: Iterable[CodeType]) -> TrainingPhase:
    """Return the part of training that a stack is in. Its frames come outermost first."""
    found = TrainingPhase.NONE
    for code in stack:
        if runs_backward(code):
            found = TrainingPhase.BACKWARD
        elif code.co_filename.endswith(_DDP) and code.co_name == "__init__":
            found = TrainingPhase.CONSTRUCTOR
        elif code.co_filename.endswith(_DDP) and code.co_name == "_sync_buffers":
            found = TrainingPhase.BUFFER_SYNC
        elif (
            found is TrainingPhase.NONE
            and _FSDP in code.co_filename
            and "pre_forward" in code.co_name
        ):
            found = TrainingPhase.FORWARD
    return found


def public_call(stack: Iterable[CodeType]) -> str:
    """Return the name of the ``torch.distributed`` function that the stack is in, or ''."""
    return next((code.co_name for code in stack if is_c10d(code)), "")


def is_saving(stack: Iterable[CodeType]) -> bool:
    """Return whether the stack is in ``torch.save``, or in a distributed checkpoint's save."""
    return any(code.co_name == "save" and code.co_filename.endswith(_SAVING) for code in stack)


def is_torch_save(code: CodeType) -> bool:
    return code.co_name == "save" and code.co_filename.endswith(_SAVING[0])


def is_transport_error(error: BaseException) -> bool:
    """Return whether torch raised this for a connection, which may be another rank's fault."""
    kind = type(error)
    if kind.__module__.startswith("torch") and kind.__name__ in _TRANSPORT_TYPES:
        return True
    text = error.args[0] if kind is RuntimeError and error.args else None
    return isinstance(text, str) and any(sign in text for sign in _TRANSPORT_TEXT)


def is_timeout(error: BaseException) -> bool:
    """Return whether the error's text says that something has timed out."""
    text = str(error).lower()
    return any(each in text for each in _TIMEOUT_TEXT)


def timeout_in(error: BaseException) -> float | None:
    """Return the seconds that gloo says it waited, if the error says so."""
    found = re.search(r"(\d+) ?ms", str(error))
    return int(found[1]) / 1000 if found else None


def is_spawns(code: CodeType) -> bool:
    """Return whether the code is what ``torch.multiprocessing.spawn`` runs in each process."""
    return code.co_name == "_wrap" and code.co_filename.endswith(_SPAWN)


def spawn_index() -> int | None:
    """Return this process's index, if ``torch.multiprocessing.spawn`` started it."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if is_spawns(frame.f_code):
            return frame.f_locals.get("i")
        frame = frame.f_back
    return None
