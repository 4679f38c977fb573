"""Recognising values that say nothing about a result, or that must not be shown.

A *tool* is an object that only talks to the outside, such as a logger, and is neither compared nor
saved. Copies of the launcher's values are not compared either. Secrets are compared, but records
and messages never show them.
"""

import io
import os
import re
import tempfile

import torch

from pglife._os.class_cache import per_class
from pglife._resume import placing
from pglife._text import secrets_in
from pglife._torch import hidden, seeding

_MODULES = (
    *("logging", "loguru", "structlog", "tqdm", "rich", "progressbar", "fastprogress"),
    *("tensorboard", "tensorboardX", "wandb", "mlflow", "comet_ml", "neptune", "clearml", "aim"),
    *("threading", "_thread", "concurrent", "multiprocessing", "queue", "_queue", "asyncio"),
    *("socket", "_socket", "subprocess", "selectors", "contextvars", "_contextvars", "psutil"),
    *("weakref", "_weakrefset", "tempfile", "_pytest", "ipykernel", "IPython", "pglife"),
    *("torch.utils.tensorboard", "torch.utils.hooks", "torch.profiler", "torch.autograd.profiler"),
    *hidden.MODULES_OF_TOOLS,
    *("torch.distributed.device_mesh", "torch.futures"),
    *("accelerate.state", "accelerate.tracking", "accelerate.logging"),
    *("lightning.pytorch.loggers", "lightning.fabric.loggers", "pytorch_lightning.loggers"),
)
_CLASSES = torch.device, torch.Stream, torch.Event, io.IOBase, tempfile.SpooledTemporaryFile
_REPORTERS = "logging", "loguru", "torch.utils.tensorboard", "tensorboardX"

_LAUNCHERS_VARIABLE = re.compile(
    r"(LOCAL_|GROUP_|ROLE_|NODE_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|HOSTNAME"
    r"|(TORCHELASTIC|PET|SLURMD?(?!_ARRAY_TASK_ID)|OMPI|PMIX?|MPI|KUBERNETES|NCCL|GLOO|PGLIFE)_.*"
    r"|(FLUX_TASK|FLUX_JOB(?!_CC)|PALS)_.*"
    r"|(CUDA|HIP|ROCR)_VISIBLE_DEVICES"
)
_LAUNCHERS_NAME = re.compile(
    r"(?:^|[.'])(local_rank|node_rank|master_addr|master_port|dist_url|device|gpu)(_ids?)?('\])?$",
    re.IGNORECASE,
)
_DEVICE = re.compile(r"(cpu|cuda|xpu|mps|npu|hpu)(:\d+)?")
_SECRET = re.compile(
    r"secret|passw|pwd|credential|auth|token(?!s|iz)|(^|[^a-z]|api|access)key", re.I
)


def is_tool(value: object) -> bool:
    """Return whether the value is a tool. The name of a device, such as "cuda:0", is one too."""
    kind = type(value)
    if value is os.environ:  # The variables that code names in it are inputs of their own.
        return True
    if kind is str:
        return bool(_DEVICE.fullmatch(str(value)))
    return _is_tool_class(kind)


@per_class
def _is_tool_class(kind: type) -> bool:
    if issubclass(kind, torch.nn.Module | io.StringIO | io.BytesIO):
        return False
    if issubclass(kind, _CLASSES) or (kind.__module__, kind.__name__) == ("_csv", "writer"):
        return True
    return any(_is_among(each.__module__, _MODULES) for each in kind.__mro__)


def is_reporter(value: object) -> bool:
    """Return whether what is passed to this object or module, or to its methods, is only shown."""
    is_module = type(value) is type(os)
    return _is_among(
        vars(value).get("__name__") if is_module else type(value).__module__, _REPORTERS
    )


def _is_among(module: object, packages: tuple[str, ...]) -> bool:
    return isinstance(module, str) and any(f"{module}.".startswith(f"{e}.") for e in packages)


def is_launchers_variable(name: str) -> bool:
    """Return whether a launcher or a scheduler sets this variable of the environment."""
    return bool(_LAUNCHERS_VARIABLE.fullmatch(name))


def is_launchers_value(path: str, value: object, job_rank: int) -> bool:
    """Return whether the value is a copy of the launcher's, by both name and value."""
    if path in ("rank", "RANK", "global_rank"):  # It may also be the rank of a matrix.
        return value == job_rank
    found = _LAUNCHERS_NAME.search(path) if type(value) in (int, str) else None
    return bool(found and str(value) in _launchers_values(found[1].lower()))


def name_of_launchers_number(path: str) -> str:
    """Return the last name in the path of a launcher's value, unless it is an address."""
    name = re.findall(r"\w+", path)[-1]
    return "" if name.lower() in ("master_addr", "master_port", "dist_url") else name


def _launchers_values(name: str) -> list[str | None]:
    """Return the values that a copy with this name could have on this rank."""
    variables = os.environ
    if name in ("master_addr", "master_port"):
        return [variables.get(name.upper())]
    if name == "dist_url":
        return [f"tcp://{variables.get('MASTER_ADDR')}:{variables.get('MASTER_PORT')}"]
    if name == "node_rank":
        return [variables.get(each) for each in ("NODE_RANK", "GROUP_RANK", "SLURM_NODEID")]
    found: list[str | None] = [str(placing.local_rank())]
    if name != "local_rank":
        found.append(variables.get("CUDA_VISIBLE_DEVICES"))
        if seeding.initialised_devices():
            found.append(str(seeding.accelerator_module().current_device()))
    return found


def is_secret(path: str, value: object) -> bool:
    """Return whether the value may be a secret, going by its name and its content."""
    if _SECRET.search(path):
        return True
    if not isinstance(value, str):
        return False
    return bool(secrets_in(value)) or value in os.environ.values()
