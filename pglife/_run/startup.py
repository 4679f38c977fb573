"""What the ``sitecustomize`` of ``pglife run`` shares with that of ``pglife drill``.

Both execute this file by its path, since neither may import pglife as Python starts. Any
interpreter may load it, so it imports next to nothing, and keeps to what Python 3.0 can parse.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable


def after_torch(call: "Callable[[], None]") -> None:
    """Make the call once ``torch`` has been imported, unless Python is too old for pglife."""
    if sys.version_info[:2] < (3, 10):  # noqa: UP036
        return
    if "torch" in sys.modules:  # The user's own start-up code has imported it.
        call()
    else:
        sys.meta_path.insert(0, _AfterTorch(call))  # type: ignore[arg-type]


class _AfterTorch:
    """An import finder that lets the others find torch, and wraps the loader that they return."""

    def __init__(self, call: "Callable[[], None]") -> None:
        self._call = call
        self._is_searching = False  # This is true while the other finders are being asked.

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != "torch" or self._is_searching:
            return None
        import importlib.util

        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec and spec.origin and spec.loader and hasattr(spec.loader, "__dict__"):
            run = spec.loader.exec_module
            loader = vars(spec.loader)

            def exec_module(module: "type(sys)") -> None:  # type: ignore[valid-type]
                loader.pop("exec_module", None)
                run(module)
                sys.meta_path[:] = [each for each in sys.meta_path if id(each) != id(self)]
                self._call()

            loader["exec_module"] = exec_module
        return spec


def load_hidden_sitecustomize(own_file: str) -> None:
    """Import the ``sitecustomize`` that Python would have loaded without that file, if any."""
    name = "sitecustomize"
    here = os.path.dirname(own_file)
    own = sys.modules.pop(name)
    sys.path[:] = [each for each in sys.path if each != here]
    try:
        __import__(name)
    except ImportError as error:
        if getattr(error, "name", name) != name:
            raise
    finally:
        sys.modules.setdefault(name, own)
