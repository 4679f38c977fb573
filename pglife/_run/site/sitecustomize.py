"""Python loads this at its start under ``pglife run``. It protects the process once torch is in.

Any interpreter may load it, so it imports next to nothing, and keeps to what Python 3.0 can parse.
"""

import os
import sys


class _AfterTorch:
    """A finder that leaves the finding to the others."""

    is_asking = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != "torch" or self.is_asking:
            return None
        import importlib.util

        self.is_asking = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_asking = False
        if spec and spec.origin and spec.loader and hasattr(spec.loader, "__dict__"):
            run, loader = spec.loader.exec_module, vars(spec.loader)

            def exec_module(module: "type(sys)") -> None:  # type: ignore[valid-type]
                loader.pop("exec_module", None)
                run(module)
                sys.meta_path[:] = [each for each in sys.meta_path if id(each) != id(self)]
                _protect()

            loader["exec_module"] = exec_module
        return spec


def _protect() -> None:
    import importlib.util

    dist = sys.modules.get("torch.distributed")
    if not (dist and dist.is_available() and importlib.util.find_spec("pglife")):
        return
    is_in_use = "pglife" in sys.modules  # then this may be in the middle of importing it
    try:
        from pglife._api import protect

        protect.divert() if is_in_use else protect.protect()
    except Exception as error:
        print("pglife: this process is not protected:", repr(error), file=sys.stderr)


def _step_aside() -> None:
    """For the ``sitecustomize`` that Python would have loaded."""
    here, this = os.path.dirname(__file__), sys.modules.pop(__name__)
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
    _step_aside()
