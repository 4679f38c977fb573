"""Leaves out the two steps of a process's exit that cost more than most tests do.

Everything else still happens: threads are joined, exit handlers run, and the modules of the script,
of pglife and of `torch.distributed`'s groups are taken apart. This imports nothing that a script
would notice.
"""

import sys

HOLDS_THE_GROUPS = "torch.distributed.distributed_c10d"
_LIBRARY_FOLDERS = sys.prefix + "/lib/", sys.base_prefix + "/lib/"


def _is_library(name, module):
    # Triton would report at the exit that its objects have leaked.
    if name.partition(".")[0] in ("pglife", "__main__", "triton") or name == HOLDS_THE_GROUPS:
        return False
    # A module of a class of its own may import something when it is asked for an attribute.
    is_plain = type(module) is type(sys)
    return not is_plain or str(vars(module).get("__file__")).startswith(_LIBRARY_FOLDERS)


def keep_libraries():
    """Hide their modules from Python, which would free each of their objects.

    Nothing can be imported from them afterwards, so this must be the last exit handler to run.
    """
    ctypes = sys.modules["ctypes"]
    names = [name for name, module in sys.modules.copy().items() if _is_library(name, module)]
    ctypes.pythonapi.Py_IncRef(ctypes.py_object([sys.modules.pop(name, None) for name in names]))


def skip_static_destructors():
    """End the process after Python's exit, before C++ unregisters each of torch's operators.

    The C library runs its exit handlers newest first, so whatever this process makes from now on is
    still destroyed.
    """
    libc = sys.modules["ctypes"].CDLL(None)
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)
