"""Puts off the patches for a package until the job imports it."""

import contextlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Callable
from typing import Any


def once_imported(package: str, then: Callable[[], None]) -> Callable[[], None]:
    """Call ``then`` now or after the package's import, and return what calls that off."""
    if package in sys.modules:
        then()
        return lambda: None
    finder = _Finder(package, then)
    sys.meta_path.insert(0, finder)
    return finder.remove


class _Finder(importlib.abc.MetaPathFinder):
    """Leaves the finding to the other finders, and only adds a step to the loading."""

    def __init__(self, package: str, then: Callable[[], None]) -> None:
        self._package = package
        self._then = then
        self._is_asking = False

    def remove(self) -> None:
        self._then = lambda: None
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: object, target: object = None) -> Any:
        if name != self._package or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        run = spec.loader.exec_module

        def exec_module(module: object) -> None:
            del spec.loader.exec_module
            run(module)
            self._then()

        spec.loader.exec_module = exec_module
        return spec
