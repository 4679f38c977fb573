"""Searches libraries for code that has been installed in them. ``installed.py`` uses it."""

import functools
import re
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any

from pglife._resume.reach import replacements
from pglife._resume.reach.ownership import Ownership, is_library, package_of
from pglife._torch import hidden, operators

# Of torch, only the packages that compute a model are searched, with the classes that they export.
# The rest is large, and holds many caches.
_PARTS_OF_TORCH = (
    *sorted(replacements.EXPORTS_OF_TORCH),
    *("torch.nn.modules.module", "torch.optim.optimizer"),
    *("torch.amp", "torch.autograd", "torch.distributions", "torch.fft", "torch.linalg"),
    *("torch.nn.attention", "torch.nn.parallel", "torch.nn.utils.rnn", "torch.special"),
    *("torch.optim.adam", "torch.optim.adamw", "torch.optim.sgd", "torch.optim.swa_utils"),
)
_REGISTRY = re.compile("regist|hooks|entrypoints|mapping", re.IGNORECASE)
_HOLDERS = {
    staticmethod: "__func__",
    classmethod: "__func__",
    property: "fget",
    types.MethodType: "__self__",
    types.BuiltinFunctionType: "__self__",  # such as the `apply` of an autograd function
    functools.partial: "func",
    functools.partialmethod: "func",
}
# Most values are of these classes. They are known by id, since a metaclass may define a hash.
_NEVER_CODE = {
    id(each)
    for each in (
        *(types.NoneType, bool, int, float, str, tuple, list, types.ModuleType),
        *(types.GetSetDescriptorType, types.MethodDescriptorType),
    )
}
_FUNCTIONS = id(types.FunctionType), id(types.BuiltinFunctionType)
_MOST_WRAPPERS = 5
OPERATORS = "torch.ops."  # This begins the path of a custom operator.
MODE = "the mode "  # This begins the path of an active mode.

# An attribute is known by its owner, as in "torch.nn:ReLU", and by its name.
Place = tuple[str, str]


class LibrarySearch:
    """Finds the user's code, and other libraries' patches, in torch and in some packages."""

    def __init__(self, packages: Collection[str], ownership: Ownership) -> None:
        self._packages = {each for each in packages if is_library(each)} - {"torch"}
        self._ownership = ownership
        self._is_own_module: dict[int, bool] = {}  # by the id of the module's globals
        self._classes: set[int] = set()  # the ids of those that have been searched
        self.places: dict[str, Place] = {}  # by the paths of the attributes that were found
        # These hold a copy of each namespace by its path, from the first search and from the last.
        self._first: dict[str, dict[str, Any]] = {}
        self._last: dict[str, dict[str, Any]] = {}

    def last_seen_at(self, path: str) -> object:
        """Return the value that the last search saw in the attribute with this path, or None."""
        owner, _, name = path.rpartition(".")
        return self._last.get(owner, {}).get(name)

    def unwrapped(self, value: Any) -> object:
        """Take off the wrappers that libraries put around a patch, as an optimizer does."""
        for _ in range(_MOST_WRAPPERS):
            if type(value) is types.FunctionType and not self._has_globals(value.__globals__):
                value = getattr(value, "__wrapped__", value)
        return value

    def run(self) -> Iterator[tuple[str, object]]:
        """Yield the installed code with its paths, but for functions that the first search saw."""
        self._is_own_module.clear()
        for name, definition, function in operators.defined():
            if self._is_own(function):
                yield OPERATORS + name.replace("::", "."), definition
        for mode in hidden.modes():
            if self._ownership.has_class(type(mode)):
                yield MODE + type(mode).__name__, mode
        self._classes.clear()
        names = list(_PARTS_OF_TORCH)
        if self._packages:
            names += sorted(
                each for each in list(sys.modules) if package_of(each) in self._packages
            )
        for name in names:
            module = sys.modules.get(name)
            if issubclass(type(module), types.ModuleType):
                namespace = object.__getattribute__(module, "__dict__")
                is_alias = namespace.get("__name__") != name
                if not (is_alias or self._ownership.has_namespace(namespace)):
                    yield from self._in_namespace(name, "", namespace.copy())

    def _in_namespace(
        self, module: str, class_name: str, namespace: dict[str, Any]
    ) -> Iterator[tuple[str, object]]:
        """Search a module or a class of it, and the classes of the same package that this holds."""
        path = f"{module}.{class_name}" if class_name else module
        earlier = self._first.get(path, {})
        self._first.setdefault(path, namespace)
        self._last[path] = namespace
        for name, value in namespace.items():
            kind = type(value)
            if id(kind) in _NEVER_CODE or (id(kind) in _FUNCTIONS and earlier.get(name) is value):
                continue
            try:
                if self._is_own(value) or replacements.is_replacement(
                    module, name, value, is_in_class=bool(class_name)
                ):
                    if "<locals>" not in class_name:
                        self.places[f"{path}.{name}"] = f"{module}:{class_name}", name
                    yield f"{path}.{name}", value
                elif issubclass(kind, type):
                    yield from self._in_class(value, package_of(module))
                elif kind is not types.FunctionType and _is_registry(name, kind):
                    yield from self._in_registry(f"{path}.{name}", value)
            except Exception:
                continue  # A library's stand-in for a class whose package is missing may raise.

    def _in_class(self, kind: type, package: str) -> Iterator[tuple[str, object]]:
        """Search a class of the package once, under the name that it was defined with."""
        module = vars(kind).get("__module__", "")
        if package_of(module) == package and id(kind) not in self._classes:
            self._classes.add(id(kind))
            yield from self._in_namespace(module, kind.__qualname__, vars(kind).copy())

    def _in_registry(self, path: str, registry: Any) -> Iterator[tuple[str, object]]:
        """Search a dict, and the dicts among an object's attributes."""
        has_attributes = type(registry).__dictoffset__ != 0
        attributes = object.__getattribute__(registry, "__dict__") if has_attributes else {}
        entries: list[tuple[object, object]] = []
        for table in registry, *attributes.values():
            if issubclass(type(table), dict):
                entries += dict.items(table)
        own = [(key, value) for key, value in entries if self._is_own(value)]
        for index, (key, value) in enumerate(own):
            # The key of a hook is a count, which depends on the stages that have run.
            yield f"{path}[{key if type(key) is str else index!r}]", value

    def _is_own(self, value: Any) -> bool:
        """Return whether this is a class or a callable of the user's, or a wrapper of one."""
        for _ in range(_MOST_WRAPPERS):
            kind = type(value)
            if kind is types.FunctionType:
                if self._has_globals(value.__globals__):
                    return True
                if (value := getattr(value, "__wrapped__", None)) is None:
                    return False
            elif kind is types.MethodType and self._is_own(value.__func__):
                return True
            elif type(kind) is type and kind in _HOLDERS:
                value = getattr(value, _HOLDERS[kind])
            elif issubclass(kind, type):
                return self._ownership.has_class(value)
            else:
                return callable(value) and self._ownership.has_class(kind)
        return False

    def _has_globals(self, namespace: dict[str, Any]) -> bool:
        """Return whether these are the globals of the user's module, and not of generated code."""
        if id(namespace) not in self._is_own_module:
            is_written = "__file__" in namespace or namespace.get("__name__") == "__main__"
            is_own = is_written and self._ownership.has_namespace(namespace)
            self._is_own_module[id(namespace)] = is_own
        return self._is_own_module[id(namespace)]


def _is_registry(name: str, kind: type) -> bool:
    """Return whether a value may hold the user's code, going by its name and its class."""
    is_public_table = issubclass(kind, dict) and name.isupper() and not name.startswith("_")
    return is_public_table or bool(_REGISTRY.search(f"{name} {kind.__name__}"))
