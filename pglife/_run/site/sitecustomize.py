"""Python loads this at its start under ``pglife run``. It protects a process that imports torch.

Any interpreter may load it, so it imports next to nothing, and keeps to what Python 3.0 can parse.
"""

import os
import sys


class _AfterTorch:
    """An import finder that calls ``_protect`` once ``torch`` has been imported.

    It lets the other finders find torch, and wraps the loader that they return.
    """

    is_searching = False  # This is true while the other finders are being asked.

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != "torch" or self.is_searching:
            return None
        import importlib.util

        self.is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec and spec.origin and spec.loader and hasattr(spec.loader, "__dict__"):
            run = spec.loader.exec_module
            loader = vars(spec.loader)

            def exec_module(module: "type(sys)") -> None:  # type: ignore[valid-type]
                loader.pop("exec_module", None)
                run(module)
                sys.meta_path[:] = [each for each in sys.meta_path if id(each) != id(self)]
                _protect()

            loader["exec_module"] = exec_module
        return spec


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


def _load_the_hidden_sitecustomize() -> None:
    """Import the ``sitecustomize`` that Python would have loaded without this one, if any."""
    here = os.path.dirname(__file__)
    this = sys.modules.pop(__name__)
    sys.path[:] = [each for each in sys.path if each != here]
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    if sys.version_info[:2] >= (3, 10):  # noqa: UP036
        sys.meta_path.insert(0, _AfterTorch())  # type: ignore[arg-type]
    _load_the_hidden_sitecustomize()
