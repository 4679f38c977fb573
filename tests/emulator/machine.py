"""`python -m tests.emulator.machine` says whether `scripts/test-gpu` can run here.

It prints the number of real GPUs. If something is missing, it names that and exits with 1.
"""

import importlib.util
import sys

# Each module, and the package that provides it.
NEEDED = {
    "torch": "torch",
    "attrs": "attrs",
    "tenacity": "tenacity",
    "pytest": "pytest",
    "xdist": "pytest-xdist",
    "hypothesis": "hypothesis",
    "cloudpickle": "cloudpickle",
    "sklearn": "scikit-learn",
}


def main():
    missing = [package for name, package in NEEDED.items() if not importlib.util.find_spec(name)]
    if missing:
        return f"{sys.executable} lacks these packages: {', '.join(missing)}"

    import pytest
    import torch

    from tests.emulator import build
    from tests.support.accelerators import real_gpus

    if pytest.version_tuple[0] < 8:
        return f"pytest 8 or later is needed, and this is {pytest.__version__}"
    if real_gpus():
        version = ".".join(map(str, torch.cuda.nccl.version()))
        place = f"{real_gpus()} x {torch.cuda.get_device_name()}, with NCCL {version}"
    elif build.obstacle():
        return f"There is no GPU, and the emulator cannot run because {build.obstacle()}."
    else:
        build.built()
        place = "the emulator, because there is no GPU"
    print(f"torch {torch.__version__} runs on {place}.", file=sys.stderr)
    print(real_gpus())
    return 0


if __name__ == "__main__":
    sys.exit(main())
