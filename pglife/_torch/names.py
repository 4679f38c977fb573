"""The private torch names that pglife uses, and what is lost where a release lacks one."""

import enum
import functools
import importlib
import inspect
import re
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

from pglife._errors import UsageError

if not dist.is_available():
    raise UsageError(
        f"torch {torch.__version__} was built without torch.distributed, which pglife needs. "
        "Install a build that has it."
    )

C10D = "torch.distributed.distributed_c10d"
NATIVE = "torch._C._distributed_c10d"
_DDP = "torch.nn.parallel.distributed"

c10d: Any = importlib.import_module(C10D)
native: Any = importlib.import_module(NATIVE)

# The tests pin these names on the releases from OLDEST to NEWEST.
OLDEST = (2, 8)
NEWEST = (2, 16)

# A name is "module:path", or "module:function(argument=)".
ESSENTIAL = (
    *(
        f"{C10D}:_world.{name}"
        for name in (
            *("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config"),
            *("tags_to_pg", "pg_to_tag", "group_count", "default_pg"),
        )
    ),
    f"{C10D}:_update_default_pg",
    f"{NATIVE}:_register_process_group",
    f"{NATIVE}:_resolve_process_group",
    f"{NATIVE}:_unregister_process_group",
)


class Feature(enum.Enum):
    """A feature that is lost if torch lacks a private name. Its value completes "pglife cannot"."""

    ABORT = "end a gloo collective that is blocked, which then waits out its timeout"
    BUCKETS = "restore DDP's buckets, so a resumed run on over two ranks may round differently"
    COMPILER = "keep its checks out of torch.compile"
    CREATION = "check new groups, or give them the stage's timeout and device"
    DTENSOR = "clear DTensor's plans, so DTensor must not be used in stages of different ranks"
    FUNCTIONAL = "see a wait in DTensor or in compiled code, which ends by its timeout"
    GUARD = "refuse training through a DDP wrapper whose stage has ended"
    MOVING = "move the inputs of a DDP wrapper whose stage has ended"
    NAMES = "keep the hashed names of groups apart from stage to stage"
    NCCL_ERRORS = "outlive an NCCL timeout or error, which ends the process as in plain torch"
    OUTER_GROUPS = "name an outer stage's groups to functional collectives"
    PROFILER = "show stages in torch's profiler"
    PROOFS = "prove deadlocks among collectives, which end by their timeout"
    RELAY = "run a collective on a rank's second device, where the backend serves only one"
    SAVES = "wait for an async_save at a stage's exit, so pass its future to Stage.wait_for"
    STORE = "bound or interrupt its calls to a store that is frozen, or answer `pglife status`"
    UNHOOKING = "take a DDP wrapper's hooks off while something else holds its reducer"
    UNUSED = "name the parameters that got no gradient"


_ARGUMENTS = (
    *("backend", "device_id", "global_ranks_in_group", "group_name"),
    *("group_rank", "group_size", "store", "timeout"),
)

NEEDS = {
    Feature.COMPILER: (
        "torch:_disable_dynamo",
        *(
            f"torch._C:_dynamo.eval_frame.{name}"
            for name in ("set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction.SKIP")
        ),
    ),
    Feature.CREATION: tuple(f"{C10D}:_new_process_group_helper({name}=)" for name in _ARGUMENTS),
    Feature.GUARD: (f"{_DDP}:_find_tensors", "torch._C:_will_engine_execute_node"),
    Feature.MOVING: (f"{_DDP}:_to_kwargs",),
    Feature.NAMES: (f"{C10D}:_process_group_name",),
    Feature.OUTER_GROUPS: (f"{C10D}:_pg_names",),
    Feature.PROFILER: ("torch.autograd:_profiler_enabled",),
    Feature.UNHOOKING: (f"{_DDP}:DistributedDataParallel._remove_autograd_hooks",),
    Feature.UNUSED: (f"{NATIVE}:Reducer._check_reducer_finalized",),
}

# This says why each lost feature is lost, in text that completes "torch 2.99 ...".
lost: dict[Feature, str] = {}


def find(name: str, default: object = None) -> Any:
    """Import and return what a name refers to, or ``default`` if torch lacks it or its argument."""
    module, _, path = name.partition(":")
    path, _, argument = path.removesuffix("=)").partition("(")
    try:
        found: Any = functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (AttributeError, ImportError):
        return default
    return default if argument and argument not in inspect.signature(found).parameters else found


def missing(names: Iterable[str]) -> list[str]:
    """Return those of the names that torch lacks, spelt for a message."""
    return [name.replace(":", ".") for name in names if find(name, ...) is ...]


def need(feature: Feature, *names: str) -> bool:
    """Return whether torch has the names. If it does not, note the feature as lost."""
    if lacking := missing(names):
        lost.setdefault(feature, f"lacks {', '.join(lacking)}")
    return not lacking


def has(feature: Feature) -> bool:
    """Return whether nothing has so far shown the feature to be lost."""
    return feature not in lost


def is_known_release() -> bool:
    """Return whether this torch is a release that the tests have seen, and not a nightly build."""
    release = re.fullmatch(r"(\d+)\.(\d+)\.\d+(\+.*)?", torch.__version__)
    return release is not None and OLDEST <= (int(release[1]), int(release[2])) <= NEWEST


def unsupported(lacking: Iterable[str]) -> UsageError:
    """Return the error for a torch that lacks these essential names."""
    return UsageError(
        f"pglife cannot work with torch {torch.__version__}, which lacks {', '.join(lacking)}. "
        "Install a torch from {}.{} to {}.{}, or a newer pglife.".format(*OLDEST, *NEWEST)
    )


def require_essentials() -> None:
    """Refuse a torch on which no stage can work, and note what any other lacks."""
    lacking = missing(ESSENTIAL)
    if not hasattr(dist.ProcessGroup, "get_backend"):
        lacking += missing([f"{NATIVE}:ProcessGroup._get_backend"])
    if lacking:
        raise unsupported(lacking)
    for feature, names in NEEDS.items():
        need(feature, *names)


def backend_of(group: Any, device_type: str) -> Any:
    """Return the object that runs the group's work on that device, or None if it has none."""
    get = getattr(group, "get_backend", None) or group._get_backend
    try:
        return get(torch.device(device_type))
    except RuntimeError:
        return None
