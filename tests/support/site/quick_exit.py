"""Leaves out the two steps of a process's exit that cost more than most tests do.

Everything else still happens: threads are joined, exit handlers run, and the modules of the script,
of pglife and of `torch.distributed`'s groups are taken apart. This imports nothing that a script
would notice.
"""

import sys

LARGE_PACKAGES = {
    *("torch", "torchgen", "sympy", "mpmath", "networkx", "numpy", "scipy", "sklearn", "pandas"),
    *("transformers", "accelerate", "huggingface_hub", "datasets", "pyarrow", "torchmetrics"),
    *("lightning", "pytorch_lightning", "lightning_fabric", "_pytest", "hypothesis"),
}
HOLDS_THE_GROUPS = "torch.distributed.distributed_c10d"


def keep_large_packages():
    """Hide their modules from Python, which would free each of their objects.

    Nothing can be imported from them afterwards, so this must be the last exit handler to run.
    """
    ctypes = sys.modules["ctypes"]
    names = [name for name in list(sys.modules) if name.partition(".")[0] in LARGE_PACKAGES]
    kept = [sys.modules.pop(name, None) for name in names if name != HOLDS_THE_GROUPS]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))


def skip_static_destructors():
    """End the process after Python's exit, before C++ unregisters each of torch's operators.

    The C library runs its exit handlers newest first, so whatever this process makes from now on is
    still destroyed.
    """
    libc = sys.modules["ctypes"].CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)
