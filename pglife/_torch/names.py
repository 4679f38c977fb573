"""The private torch names that pglife needs, checked before a world opens."""

import functools
import importlib
import inspect
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from pglife._errors import UsageError

if not dist.is_available():
    raise UsageError(
        f"torch {torch.__version__} was built without torch.distributed, which pglife needs. "
        "Install a build that has it."
    )

c10d: Any = importlib.import_module("torch.distributed.distributed_c10d")
native: Any = importlib.import_module("torch._C._distributed_c10d")

_OLDEST, _NEWEST = (2, 8), (2, 14)  # the releases on which the tests pin these names

TABLES = (
    "pg_map",
    "pg_names",
    "pg_group_ranks",
    "pg_backend_config",
    "tags_to_pg",
    "pg_to_tag",
    "pg_coalesce_state",
)

REQUIRED = {
    "torch.distributed.distributed_c10d": (
        *(f"_world.{table}" for table in (*TABLES, "group_count", "default_pg")),
        "_backend",
        "_default_pg_init_method",
        "_get_default_timeout",
        "_new_process_group_helper",
        "_pg_names",
        "_update_default_pg",
    ),
    "torch._C._distributed_c10d": (
        "ProcessGroup._get_backend",
        "ProcessGroup._get_sequence_number_for_group",
        "ProcessGroupGloo._Options._devices",
        "Reducer._check_reducer_finalized",
        "_dump_fr_trace",
        "_register_process_group",
        "_resolve_process_group",
        "_unregister_process_group",
    ),
    "torch.nn.parallel.distributed": (
        "DistributedDataParallel._remove_autograd_hooks",
        "_find_tensors",
        "_to_kwargs",
    ),
    "torch": ("_disable_dynamo", "autograd._profiler_enabled"),
    "torch._C": ("_will_engine_execute_node",),
}

# Those of _new_process_group_helper, through which every group is made.
_ARGUMENTS = (
    "backend",
    "global_ranks_in_group",
    "group_name",
    "group_rank",
    "group_size",
    "store",
    "timeout",
)

REQUIRED_FOR_NCCL = {
    "torch._C._distributed_c10d": (
        "ProcessGroup.abort",
        "ProcessGroupNCCL._group_end",
        "ProcessGroupNCCL._group_start",
        "_dump_nccl_trace",
    ),
}


def find(module: str, path: str, default: object = None) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), importlib.import_module(module))
    except (AttributeError, ImportError):
        return default


def missing_names(required: Mapping[str, Sequence[str]] = REQUIRED) -> list[str]:
    names = ((module, path) for module, paths in required.items() for path in paths)
    return [".".join(name) for name in names if find(*name, default=...) is ...]


def missing_arguments() -> list[str]:
    taken = inspect.signature(c10d._new_process_group_helper).parameters
    return [f"_new_process_group_helper({name}=)" for name in _ARGUMENTS if name not in taken]


def is_known_release() -> bool:
    release = re.fullmatch(r"(\d+)\.(\d+)\.\d+(\+.*)?", torch.__version__)
    return release is not None and _OLDEST <= (int(release[1]), int(release[2])) <= _NEWEST


def unsupported(missing: Sequence[str]) -> UsageError:
    return UsageError(
        f"pglife cannot work with torch {torch.__version__}, which lacks {', '.join(missing)}. "
        "Install a torch from {}.{} to {}.{}, or a newer pglife.".format(*_OLDEST, *_NEWEST)
    )


def prepare_torch() -> None:
    """Refuse a torch that pglife cannot drive, before anything is created."""
    nccl = dist.is_nccl_available() and torch.cuda.is_available()
    missing = missing_names() + (missing_names(REQUIRED_FOR_NCCL) if nccl else [])
    if missing := missing or missing_arguments():
        raise unsupported(missing)
    # The first DDP imports this, and its default arguments would pin that stage's group for ever.
    importlib.import_module("torch.distributed.nn.functional")
