"""The rules for which code is the user's own. An installed package's code is not read."""

import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import PathFinder, SourceFileLoader
from types import CodeType
from typing import Any

import attrs

from pglife._diagnostics import places
from pglife._resume.reach.flow import flow_of
from pglife._resume.reach.uses import uses_in

_MAINS = "__main__", "__mp_main__"
_NEVER_OWN = {"torch", "pglife", *sys.stdlib_module_names}


def package_of(module: object) -> str:
    """Return the top-level package in a module's name, or an empty string if it is no string."""
    return module.partition(".")[0] if isinstance(module, str) else ""


def is_library(package: str) -> bool:
    """Return whether a top-level name may be that of an installed package, other than pglife."""
    return package not in sys.stdlib_module_names and package not in ("", "__main__", "pglife")


@attrs.frozen
class Ownership:
    """Tells the user's own code from that of libraries.

    ``package`` is the one that holds the stage. It is the user's too, even if it is installed.
    """

    package: str

    def has_namespace(self, namespace: Mapping[str, Any]) -> bool:
        """Return whether the module with these globals is the user's."""
        name = namespace.get("__name__")
        file = namespace.get("__file__")
        if isinstance(file, str) and places.is_own(file):
            return True
        is_beside = package_of(name) == self.package and self.package not in _NEVER_OWN
        return name in _MAINS or name is None or is_beside

    def has_class(self, kind: type) -> bool:
        """Return whether the class was defined in one of the user's modules."""
        name = vars(kind).get("__module__")
        if not isinstance(name, str):
            return False
        module = sys.modules.get(name)
        return self.has_namespace({"__name__": name} if module is None else vars(module))


def imported_code(
    imports: Sequence[tuple[str, int, tuple[str, ...]]], package: str, seen: set[str]
) -> Iterator[tuple[str, CodeType]]:
    """Yield the user's own modules that these imports load, and those that they import.

    A function may import a module that is not loaded yet, so its code is read from its file.
    """
    for module, level, names in imports:
        base = package.rsplit(".", level - 1)[0] if level else ""
        full = ".".join(filter(None, [base, module]))
        for name in [full, *(f"{full}.{each}" for each in names)]:
            if name not in seen and package_of(name) not in _NEVER_OWN:
                seen.add(name)
                yield from _code_of_module(name, seen)


def _code_of_module(name: str, seen: set[str]) -> Iterator[tuple[str, CodeType]]:
    """Yield the code of a module of the user's and of what it imports, without importing it."""
    spec = None
    folders = None
    words = name.split(".")
    for count in range(1, len(words) + 1):
        # `importlib.util.find_spec` would import the packages above it.
        spec = PathFinder.find_spec(words[count - 1], folders)
        if spec is None or (spec.origin and not places.is_own(spec.origin)):
            return
        folders = list(spec.submodule_search_locations or ())
    code = None
    if spec and isinstance(spec.loader, SourceFileLoader):
        with contextlib.suppress(OSError, SyntaxError):  # The import itself will report that.
            code = spec.loader.get_code(spec.name)
    if code:
        yield name, code
        flow = flow_of(code)
        package = name if folders else name.rpartition(".")[0]
        yield from imported_code(uses_in(flow, flow.whole).imports, package, seen)
