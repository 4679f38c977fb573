"""Compiles the model for the torch at hand, once. `python -m tests.model.build` does so ahead."""

import fcntl
import hashlib
import importlib.util
import subprocess
import sys
import sysconfig
from pathlib import Path

HERE = Path(__file__).parent
TORCH = Path(importlib.util.find_spec("torch").origin).parent
SOURCES = HERE / "backend.cpp", HERE / "device.h"


def built():
    """The folder that holds the extension module."""
    contents = [*(path.read_bytes() for path in (*SOURCES, TORCH / "version.py")), sys.version]
    folder = HERE.parents[1] / "build" / hashlib.sha256(repr(contents).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "toy_native.so").exists():
            subprocess.run(_command(folder / "partial"), check=True, timeout=900)
            (folder / "partial").rename(folder / "toy_native.so")
    return folder


def _command(target):
    import torch  # which takes seconds, and a finished build does not need

    headers = (
        TORCH / "include",
        TORCH / "include/torch/csrc/api/include",
        sysconfig.get_path("include"),
    )
    # pybind11 shares classes only between modules that agree on these.
    tags = {
        n: getattr(torch._C, f"_PYBIND11_{n}", None)
        for n in ("COMPILER_TYPE", "STDLIB", "BUILD_ABI")
    }
    return [
        *("g++", "-std=c++20", "-shared", "-fPIC", "-fvisibility=hidden", "-w", "-o", target),
        *(f'-DPYBIND11_{name}="{value}"' for name, value in tags.items() if value),
        *(f"-isystem{path}" for path in headers),
        *(SOURCES[0], f"-L{TORCH / 'lib'}", "-lc10", "-ltorch_cpu", "-ltorch_python"),
    ]


if __name__ == "__main__":
    built()
