"""torch's global settings. A skipped stage and a resumed loop set those that they had changed.

A setting that only picks among algorithms, such as ``cudnn.benchmark``, is no input, just as the
device is none. The precision of float32 is one.
"""

import contextlib
import functools
import operator
import os
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from pglife._os.processes import usable_cores
from pglife._torch import hidden

ITEM = "torch_settings"  # the item of a finished record that has the changed ones

Settings = dict[str, Any]  # Records hold these names.


class _Setting(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]


def _flag(path: str) -> _Setting:
    """Return the setting that is this attribute below ``torch``."""
    parent, _, name = path.rpartition(".")
    return _Setting(
        functools.partial(operator.attrgetter(path), torch),
        lambda value: setattr(operator.attrgetter(parent)(torch), name, value),
    )


def _kernel(name: str) -> _Setting:
    """Return the setting that allows one of the kernels for attention."""
    return _Setting(
        lambda: getattr(torch.backends.cuda, f"{name}_enabled")(),
        lambda value: getattr(torch.backends.cuda, f"enable_{name}")(value),
    )


def _determinism() -> tuple[bool, bool]:
    is_on = torch.are_deterministic_algorithms_enabled()
    return is_on, torch.is_deterministic_algorithms_warn_only_enabled()


def _set_default_device(device: torch.device) -> None:
    torch.set_default_device(None if device.type == "cpu" else device)  # None costs calls nothing.


def _cores_per_rank() -> int:
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(1, usable_cores() // max(1, int(ranks) if ranks.isdecimal() else 1))


# To set one of these may set later ones too, so the general come first.
_FLAGS = (
    "cudnn.enabled",
    "cudnn.benchmark",
    "cudnn.deterministic",
    "cudnn.allow_tf32",
    "mkldnn.enabled",
    "cuda.matmul.allow_fp16_reduced_precision_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction",
    "cuda.matmul.allow_fp16_accumulation",
    "fp32_precision",
    "cudnn.fp32_precision",
    "cudnn.conv.fp32_precision",
    "cudnn.rnn.fp32_precision",
    "cuda.matmul.fp32_precision",
    "mkldnn.matmul.fp32_precision",
    "mkldnn.conv.fp32_precision",
    "mkldnn.rnn.fp32_precision",
)
_KERNELS = "flash_sdp", "mem_efficient_sdp", "math_sdp", "cudnn_sdp"
_SETTINGS = {
    "default_dtype": _Setting(torch.get_default_dtype, torch.set_default_dtype),
    # A record holds a device by its place, so it follows a rank that has another GPU now.
    "default_device": _Setting(hidden.default_device, _set_default_device),
    "threads": _Setting(torch.get_num_threads, torch.set_num_threads),
    "grad_enabled": _Setting(torch.is_grad_enabled, torch.set_grad_enabled),
    "deterministic_algorithms": _Setting(
        _determinism, lambda value: torch.use_deterministic_algorithms(value[0], warn_only=value[1])
    ),
    "float32_matmul_precision": _Setting(
        torch.get_float32_matmul_precision, torch.set_float32_matmul_precision
    ),
    **{each: _flag(f"backends.{each}") for each in _FLAGS},
    **{each: _kernel(each) for each in _KERNELS},
}


def _read(name: str) -> Any:
    """Return a setting's value, or None if this torch lacks it.

    torch also refuses to tell an older setting of precision once a newer one contradicts it.
    """
    with contextlib.suppress(AttributeError, RuntimeError):
        return _SETTINGS[name].read()
    return None


def now() -> Settings:
    return {name: value for name in _SETTINGS if (value := _read(name)) is not None}


def changed_since(before: Mapping[str, Any]) -> Settings:
    changed = {name: value for name, value in now().items() if value != before.get(name)}
    if "threads" in changed:
        changed["cores"] = _cores_per_rank()
    return changed


def restore(changed: Mapping[str, Any]) -> None:
    """Set what ``changed_since`` gave, as far as this torch has those settings."""
    if "threads" in changed and (cores := _cores_per_rank()) < changed["cores"]:
        # The count may have been derived from a larger host, and would overload this one.
        changed = {**changed, "threads": min(changed["threads"], cores)}
    for name, setting in _SETTINGS.items():
        if name in changed and _read(name) not in (None, changed[name]):
            setting.write(changed[name])


def precisions(settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the settings that are inputs, by the names that a message gives them."""
    matmul = settings.get("float32_matmul_precision", settings.get("cuda.matmul.fp32_precision"))
    cudnn = settings.get("cudnn.allow_tf32", settings.get("cudnn.conv.fp32_precision"))
    return {"torch's float32 matmul precision": str(matmul), "cuDNN's use of TF32": str(cudnn)}
