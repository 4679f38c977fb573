"""Compiles the emulator for the torch at hand, once.

`python -m tests.emulator.build` does so ahead of the tests. It does not import torch.
"""

import fcntl
import functools
import hashlib
import importlib.metadata
import importlib.util
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).parent
TORCH = Path(importlib.util.find_spec("torch").origin).parent
LIBRARY = "libemulator.so"

# nccl.h includes the headers of CUDA's small floats, which include nv/target. Some wheels lack
# that file, and the emulator uses none of those types, so their include guards are set.
_SKIPPED_HEADERS = "__CUDA_FP16_H__", "__CUDA_BF16_H__", "__CUDA_FP8_H__"
_IMPORTED_FUNCTION = re.compile(r" U (_*cuda[A-Z]\w*|cu(?!File)[A-Z]\w*|nccl[A-Z]\w*)")


def _folder_with(header, *candidates):
    """Return the first of these folders beside torch that has the header, or None."""
    folders = (TORCH.parent / each for each in candidates)
    return next((each for each in folders if (each / header).exists()), None)


def _header_folders():
    """NVIDIA's wheels for torch leave out crt/, of which Triton's wheel has a copy."""
    cuda = "nvidia/cu13/include", "nvidia/cuda_runtime/include"
    wanted = {
        "cuda_runtime_api.h": cuda,
        "nccl.h": ["nvidia/nccl/include"],
        "crt/host_defines.h": [*cuda, "triton/backends/nvidia/include"],
    }
    return {header: _folder_with(header, *places) for header, places in wanted.items()}


@functools.cache
def obstacle():
    """Return the reason why the emulator cannot serve this torch, or None if it can."""
    if not (TORCH / "lib/libtorch_cuda.so").exists():
        return "this torch is not a CUDA build"
    for header, folder in _header_folders().items():
        if folder is None:
            return f"no wheel beside torch has the header {header}"
    for program in ("g++", "nm"):
        if not shutil.which(program):
            return f"{program} is not installed"
    return None


@functools.cache
def built():
    """Return the folder that holds the libraries, and compile them if nobody has yet."""
    digest = hashlib.sha256(importlib.metadata.version("torch").encode())
    digest.update((TORCH / "version.py").read_bytes())
    for path in sorted([Path(__file__), *HERE.glob("*/*.cpp"), *HERE.glob("*/*.h")]):
        digest.update(path.read_bytes())
    folder = HERE.parents[1] / "build" / f"emulator-{digest.hexdigest()[:16]}"
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "complete").exists():
            with ThreadPoolExecutor() as pool:
                steps = [pool.submit(step, folder) for step in (_build_runtime, _build_kernels)]
            for step in steps:
                step.result()
            (folder / "complete").touch()
    return folder


def _compile(target, source_folders, *options):
    """Compile the folders as one translation unit, so that each header is read once."""
    sources = [path for each in source_folders for path in sorted(HERE.glob(f"{each}/*.cpp"))]
    unit = target.with_suffix(".cpp")
    unit.write_text("".join(f'#include "{path.relative_to(HERE)}"\n' for path in sources))
    command = [
        *("g++", "-std=c++20", "-shared", "-fPIC", "-pthread", "-Wall", f"-I{HERE}"),
        *(f"-isystem{folder}" for folder in _header_folders().values()),
        *(f"-D{guard}" for guard in _SKIPPED_HEADERS),
        *("-o", target, unit, *options),
    ]
    subprocess.run(command, check=True, timeout=900)


def _build_runtime(folder):
    """Build the library that is preloaded in place of CUDA, its driver, NVML and NCCL."""
    stubs = folder / "stubs.cpp"
    stubs.write_text(_stubs())
    _compile(folder / LIBRARY, ["common", "cuda", "nccl"], stubs, "-O2", "-ldl")
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        (folder / name).unlink(missing_ok=True)
        (folder / name).symlink_to(LIBRARY)


def _build_kernels(folder):
    """Build the library that replaces torch's CUDA kernels."""
    torch_options = f"-isystem{TORCH / 'include'}", f"-L{TORCH / 'lib'}"
    libraries = "-ltorch_cpu", "-lc10", "-lc10_cuda"
    _compile(folder / "libkernels.so", ["aten"], "-O0", *torch_options, *libraries)


def _stubs():
    """Return a weak definition, which complains, of each function that torch imports.

    The linker keeps those that the emulator does not define itself.
    """
    command = ["nm", "--dynamic", "--undefined-only", *sorted(TORCH.glob("lib/*.so"))]
    symbols = subprocess.run(command, check=True, capture_output=True, text=True, timeout=300)
    lines = [
        'extern "C" int emulator_missing_cuda_function(const char*);',
        'extern "C" int emulator_missing_nccl_function(const char*);',
    ]
    for name in sorted(set(_IMPORTED_FUNCTION.findall(symbols.stdout))):
        library = "nccl" if name.startswith("nccl") else "cuda"
        body = f'return emulator_missing_{library}_function("{name}");'
        lines.append(f'extern "C" [[gnu::weak]] int {name}() {{ {body} }}')
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    if obstacle():
        print(f"The emulator is not built, because {obstacle()}.")
    else:
        built()
