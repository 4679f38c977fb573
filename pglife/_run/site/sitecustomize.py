"""Python loads this at its start under ``pglife run``. It protects a process that imports torch.

Any interpreter may load it, so it imports next to nothing, and keeps to what Python 3.0 can parse.
"""

import os
import sys


def _protect() -> None:
    """Protect this process, if it has ``torch.distributed`` and can import pglife."""
    import importlib.util

    dist = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and importlib.util.find_spec("pglife")):
        return
    # If pglife is in `sys.modules`, it may be only half imported, so no more of it can be loaded.
    is_in_use = "pglife" in sys.modules
    try:
        from pglife._api import protect

        if is_in_use:
            protect.divert()
        else:
            protect.protect()
    except Exception as error:
        print("pglife: this process is not protected:", repr(error), file=sys.stderr)


if __name__ == "sitecustomize":
    _path = os.path.join(os.path.dirname(__file__), os.pardir, "startup.py")
    _startup = type(sys)("startup")
    with open(_path, "rb") as _file:
        exec(compile(_file.read(), _path, "exec"), vars(_startup))
    _startup.after_torch(_protect)
    _startup.load_hidden_sitecustomize(__file__)
