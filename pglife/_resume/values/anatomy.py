"""Taking any value apart into a head and children, for digests and for the inventory.

This runs none of the user's code, and consumes no iterator.
"""

import collections
import contextlib
import copyreg
import enum
import functools
import gc
import inspect
import io
import itertools
import operator
import os
import pathlib
import re
import struct
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import attrs
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils import data

from pglife._resume.reach.ownership import Ownership, package_of
from pglife._resume.values import configs, holders, tools
from pglife._torch import hidden, operators
from pglife._torch.loaders import samplers

ATOMS = frozenset([type(None), bool, int, float, complex, str, bytes])  # These have no parts.
CONTAINERS = dict, list, tuple, set, frozenset, collections.deque
LONG = 1000  # The entries of a longer container are read in bulk, and not one by one.

_WRITTEN_IN_C = 1 << 8  # This is Py_TPFLAGS_IMMUTABLETYPE.
# Values of these types count by their `repr`.
_PRINTED = (
    range,
    slice,
    torch.finfo,
    torch.iinfo,
    torch.dtype,
    torch.layout,
    torch.memory_format,
    type(...),
    itertools.count,
)
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module())) - {"training"}
_OF_A_LOADER = (
    *("dataset", "batch_size", "drop_last", "sampler", "batch_sampler", "collate_fn"),
    *("generator", "worker_init_fn"),
)
# Python, torch and pglife set attributes of these names on the user's functions.
_LIBRARYS_MARK = re.compile("__|_.*(torch|dynamo|pglife)")
# These attributes of a DistributedSampler follow from the ranks, and do not count.
_BY_RANK = "rank", "num_replicas", "num_samples", "total_size", samplers.ORIGIN


class Form(enum.Enum):
    """How a value can change in place."""

    CONSTANT = enum.auto()  # The value cannot change, though its children may.
    TOOL = enum.auto()  # Its changes do not count. See `tools.py`.
    FUNCTION = enum.auto()  # It is the user's own function, whose code is read in turn.
    MAPPING = enum.auto()
    ATTRIBUTES = enum.auto()  # It is an instance, a class or a module of Python.
    SEQUENCE = enum.auto()  # It is a list, a deque or a set.
    BULK = enum.auto()  # It is a container that is too long to read entry by entry.
    TENSOR = enum.auto()
    ARRAY = enum.auto()
    MODULE = enum.auto()  # It is a `torch.nn.Module`.
    WHOLE = enum.auto()  # Only its holder can save and load it.
    ITERATOR = enum.auto()  # It moves on, and nothing can put it back.


# Each child comes with what its path adds to its parent's, as in ".lr".
Children = list[tuple[str, Any]]


@attrs.frozen
class Parts:
    """What one value consists of."""

    form: Form
    head: object  # plain data that counts beside the children
    children: Children = attrs.field(factory=list)
    has_fields: bool = False  # whether a message should name the child that differs
    path: str = ""  # the file or folder that the value stands for


def name_of(thing: Any) -> str:
    """Return the full name of a class or function, which is the same in a spawned process."""
    module = getattr(thing, "__module__", "")
    name = getattr(thing, "__qualname__", "")
    return f"{module}.{name}".replace("__mp_main__", "__main__")


def is_array(value: object) -> bool:
    """Return whether the value is a NumPy array, without importing NumPy."""
    return issubclass(type(value), getattr(sys.modules.get("numpy"), "ndarray", ()))


def parts_of(value: Any, ownership: Ownership, longest: int = LONG) -> Parts:
    """Take a value apart, or raise if it cannot be read.

    A container with more than ``longest`` entries gets the form ``BULK``.
    """
    kind = type(value)  # `isinstance` would run a proxy's code.
    if issubclass(kind, enum.Enum):
        return Parts(Form.CONSTANT, name_of(kind), [(".value", value._value_)])
    if issubclass(kind, pathlib.PurePath):
        return Parts(Form.CONSTANT, None, path=os.fspath(value))
    if issubclass(kind, _PRINTED):
        return Parts(Form.ITERATOR if kind is itertools.count else Form.CONSTANT, repr(value))
    if kind in (memoryview, struct.Struct):
        return Parts(
            Form.CONSTANT, None, [("<0>", bytes(value) if kind is memoryview else value.format)]
        )
    if issubclass(kind, CONTAINERS):
        return _of_container(value, longest)
    if issubclass(kind, torch.Tensor):
        return Parts(Form.TENSOR, None)
    if is_array(value):
        return Parts(Form.ARRAY, None, path=os.fspath(getattr(value, "filename", None) or ""))
    if (file := file_behind(value)) is not None:
        return _of_file(file)
    if configs.is_wandbs(value):
        return Parts(Form.CONSTANT, None, _named(configs.settings_of_wandb(value)), True)
    if tools.is_tool(value):
        return Parts(Form.TOOL, None)
    for reader in _of_code, _of_torch, _of_other_libraries:
        if parts := reader(value, ownership):
            return parts
    return _of_object(value, ownership)


def _of_container(value: Any, longest: int) -> Parts:
    kind = type(value)
    base = next(each for each in (collections.OrderedDict, *CONTAINERS) if issubclass(kind, each))
    is_constant = base in (tuple, frozenset)
    head: object = base.__name__
    children: Children = []
    if kind is not base:
        own = attributes_of(value) if _dict_of(value) is not value else {}
        children = [(".__class__", kind), *_named(own)]
    if issubclass(kind, collections.defaultdict):
        children.append((".__factory__", value.default_factory))
    if base.__len__(value) > longest:
        return Parts(Form.BULK, head, children)
    if issubclass(base, dict):
        entries = entries_of(value)
        head = [key if type(key) in ATOMS else None for key in entries]
        for index, (key, each) in enumerate(entries.items()):
            if type(key) not in ATOMS:
                children.append((f".keys()[{index}]", key))
            children.append((f"[{key!r}]" if type(key) in ATOMS else f".values()[{index}]", each))
        return Parts(Form.MAPPING, head, children, all(type(key) is str for key in entries))
    is_unordered = base in (set, frozenset)
    for index, each in enumerate(base.__iter__(value)):
        children.append(("{}" if is_unordered else f"[{index}]", each))
    head = head, getattr(value, "maxlen", None) if base is collections.deque else None
    return Parts(Form.CONSTANT if is_constant else Form.SEQUENCE, head, children)


def entries_of(mapping: Any) -> dict[Any, Any]:
    """Return the entries of a dict, without running the methods of a subclass."""
    is_ordered = issubclass(type(mapping), collections.OrderedDict)
    return dict((collections.OrderedDict if is_ordered else dict).items(mapping))


def file_behind(value: object) -> Any:
    """Return the value if it is a file, or the file of a CSV writer, or else None."""
    if (type(value).__module__, type(value).__name__) == ("_csv", "writer"):
        held = (getattr(each, "__self__", None) for each in gc.get_referents(value))
        return next(filter(None, map(file_behind, held)), None)
    return value if issubclass(type(value), io.IOBase) and tools.is_tool(value) else None


def _of_file(file: Any) -> Parts:
    """Take a file apart. One that is open for reading is an input, and moves like an iterator."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        if type(file.name) is str and os.path.isfile(file.name):
            if file.writable():
                return Parts(Form.TOOL, None, path=file.name)
            return Parts(Form.ITERATOR, os.lseek(file.fileno(), 0, os.SEEK_CUR), path=file.name)
    return Parts(Form.TOOL, None)


def _of_code(value: Any, ownership: Ownership) -> Parts | None:
    """Take apart a function, a class, a module or their like. Return None for any other value."""
    kind = type(value)
    if kind is types.FunctionType:
        return _of_function(value, ownership)
    if kind is types.MethodType:
        return Parts(Form.CONSTANT, None, _got(value, "__self__", "__func__"))
    if kind is types.BuiltinFunctionType:
        is_capsule = (
            type(value.__self__).__module__.startswith("pybind11")
            or type(value.__self__).__name__ == "PyCapsule"
        )
        is_bound = not (is_capsule or is_default_generator(value.__self__))
        return Parts(Form.CONSTANT, name_of(value), _got(value, "__self__") if is_bound else [])
    if kind in (staticmethod, classmethod):
        return Parts(Form.CONSTANT, kind.__name__, _got(value, "__func__"))
    if kind is property:
        return Parts(Form.CONSTANT, None, _got(value, "fget", "fset"))
    if kind is functools.partial:
        return Parts(Form.CONSTANT, None, _got(value, "func", "args", "keywords"))
    if is_cached_function(value):
        return Parts(Form.CONSTANT, None, _got(value, "__wrapped__"))
    if issubclass(kind, type):
        return _of_class(value, ownership)
    if issubclass(kind, types.ModuleType):
        if not ownership.has_namespace(_dict_of(value)):
            return Parts(Form.CONSTANT, _dict_of(value).get("__name__"))
        return Parts(Form.ATTRIBUTES, None, _named(attributes_of(value)), True)
    is_descriptor = kind.__module__ in ("builtins", "collections") and hasattr(kind, "__get__")
    if package_of(kind.__module__) == "typing":
        return Parts(Form.CONSTANT, _text_of_hint(value))
    if is_descriptor or kind is object:
        return Parts(Form.CONSTANT, (kind.__name__, getattr(value, "__name__", None)))
    return None


def _text_of_hint(hint: Any) -> str:
    """Return a type hint as text that is the same in every process."""
    text = repr(hint)
    if type(hint).__name__ == "TypeAliasType":  # Its own text is only its name.
        with contextlib.suppress(NameError):  # It may name what only a type checker imports.
            text = f"{hint!r} = {hint.__value__!r}"
    # `Annotated` may hold any object, whose text may have an address or the order of a set.
    text = re.sub(r" at 0x[0-9a-f]+", "", text)
    return re.sub(r"\{([^{}]+)\}", _with_sorted_items, text)


def _with_sorted_items(braces: re.Match[str]) -> str:
    """Return the text of a set with its items in alphabetical order."""
    items = sorted(braces[1].split(", "))
    return "{" + ", ".join(items) + "}"


def _of_function(function: types.FunctionType, ownership: Ownership) -> Parts:
    if ownership.has_namespace(function.__globals__):
        defaults = _named(function.__kwdefaults__ or {})
        children = [(".__defaults__", function.__defaults__), *defaults]
        return Parts(Form.FUNCTION, None, children + _named(attributes_of(function)))
    # A library's decorator holds the user's function, and its factory the user's settings.
    wrapped = {k: v for k, v in vars(function).items() if k in ("__wrapped__", "_pglife_version")}
    cells = [gc.get_referents(each) for each in function.__closure__ or ()]
    held = [(f".__closure__[{n}]", each[0]) for n, each in enumerate(cells) if each]
    return Parts(Form.CONSTANT, name_of(function), _named(wrapped) or held)


def _of_class(kind: type, ownership: Ownership) -> Parts:
    if not ownership.has_class(kind):
        return Parts(Form.CONSTANT, name_of(kind))
    children = [*_named(attributes_of(kind)), (".__bases__", kind.__bases__)]
    return Parts(Form.ATTRIBUTES, kind.__name__, children, has_fields=True)


def is_cached_function(value: object) -> bool:
    return type(value).__name__ == "_lru_cache_wrapper"


def cached_by(function: Any) -> list[tuple[object, object]]:
    """Return the keys and the results that an ``lru_cache`` holds."""
    held = gc.get_referents(function)
    cache = [each for each in held if type(each) is dict and each is not vars(function)][-1]
    if function.cache_info().maxsize is None:
        return list(cache.items())
    # A cache with a limit holds links, and shows the collector each key before its result.
    keys = set(map(id, cache))
    found = []
    rest = iter(held)
    for each in rest:
        if id(each) in keys:
            keys.remove(id(each))
            found.append((each, next(rest)))
    return found


def is_default_generator(value: object) -> bool:
    """Return whether this is one of the rank's default generators, which are saved apart."""
    numpy = sys.modules.get("numpy.random")
    own = (
        torch.default_generator,
        sys.modules["random"].random.__self__,
        numpy and numpy.rand.__self__,
    )
    return value is not None and any(value is each for each in own)


def _of_torch(value: Any, ownership: Ownership) -> Parts | None:
    """Take apart a model, an optimizer, a generator or a loader. Return None for anything else."""
    kind = type(value)
    if is_default_generator(value):
        return Parts(Form.TOOL, None)
    if issubclass(kind, DistributedDataParallel):
        return Parts(Form.CONSTANT, None, [("", value.module)])
    if issubclass(kind, torch.nn.Module):
        hooks = [each for each in hidden.hooks_of(value) if is_own(each, ownership)]
        children = [(".__class__", kind), *_named(attributes_of(value))]
        children += [(f".hooks[{index}]", each) for index, each in enumerate(hooks)]
        return Parts(
            Form.MODULE, _script_of(value), children + _named(dict(value.named_children()))
        )
    if operator_name := operators.name_of(value):
        functions = operators.functions_of(operator_name)
        own = [each for each in functions if is_own(inspect.unwrap(each), ownership)]
        return Parts(Form.CONSTANT, operator_name, _numbered(own))
    if kind.__name__ in ("ScriptMethod", "ScriptFunction"):
        return Parts(Form.CONSTANT, _script_of(value))
    if issubclass(kind, torch.optim.Optimizer):
        children = [(".__class__", kind), (".state", list(value.state.values()))]
        for index, group in enumerate(value.param_groups):
            children += [(f".param_groups[{index}][{k!r}]", each) for k, each in group.items()]
        return Parts(Form.WHOLE, None, children, has_fields=True)
    if holders.is_generator(value):
        return Parts(Form.WHOLE, name_of(kind), [(".state", holders.state_of_generator(value))])
    if hidden.is_loading(value) and not issubclass(kind, data.DataLoader):
        return Parts(Form.ITERATOR, hidden.count_loaded(value), _named(hidden.sources_of(value)))
    if issubclass(kind, data.DataLoader) and holders.is_stateful(value):
        loaded = hidden.count_loaded(hidden.iterator_of(value))
        return Parts(Form.WHOLE, loaded, [(".__class__", kind), *_named(attributes_of(value))])
    return None


def _script_of(value: Any) -> str | None:
    """Return the source of what TorchScript has compiled, without the numbers in its names."""
    if any(each.__name__.startswith("Script") for each in type(value).__mro__):
        with contextlib.suppress(AttributeError, RuntimeError):  # A module need have no `forward`.
            return re.sub(r"___torch_mangle_\d+\.", "", value.code)
    return None


def is_own(function: Any, ownership: Ownership) -> bool:
    """Return whether a callable is the user's own code."""
    if type(function) is functools.partial:
        function = function.func
    if type(function) is types.MethodType:
        function = function.__func__
    if type(function) is types.FunctionType:
        return ownership.has_namespace(function.__globals__)
    return ownership.has_class(type(function))


def _of_other_libraries(value: Any, ownership: Ownership) -> Parts | None:
    """Take apart an object of OmegaConf, datasets or pandas. Return None for anything else."""
    kind = type(value)
    if configs.is_omegaconf(value):
        entries = configs.entries_of(value)
        children = [(f"[{k}]" if type(k) is int else f".{k}", v) for k, v in entries.items()]
        return Parts(Form.WHOLE, list(map(str, entries)), children, has_fields=True)
    package = package_of(kind.__module__)
    if package == "datasets" and "_fingerprint" in _dict_of(value):
        # Its rows may fill a disk, and the library has a digest of how they were made.
        names = "_fingerprint", "_format_type", "_format_columns", "_format_kwargs"
        return Parts(Form.CONSTANT, name_of(kind), _named({n: _dict_of(value)[n] for n in names}))
    if package == "pandas" and kind.__name__.endswith("Index"):
        return Parts(Form.CONSTANT, None, [(".values", value.to_numpy())])
    if package == "pandas" and kind.__name__ in ("DataFrame", "Series"):
        columns = value.items() if kind.__name__ == "DataFrame" else [(value.name, value)]
        children = [(f"[{name!r}]", each.to_numpy()) for name, each in columns]
        head = [path for path, _ in children], str(value.dtypes)
        return Parts(Form.WHOLE, head, [(".index", value.index.to_numpy()), *children])
    return None


def _of_object(value: Any, ownership: Ownership) -> Parts:
    """Take apart an object for which there is no special rule."""
    kind = type(value)
    native = next(each for each in kind.__mro__ if _is_native(each))
    children = [(".__class__", kind), *_named(attributes_of(value))]
    if native in (object, types.SimpleNamespace):
        is_sealed = holders.is_stateful(value) and not ownership.has_class(kind)
        return Parts(Form.WHOLE if is_sealed else Form.ATTRIBUTES, None, children, True)
    if hasattr(native, "__next__") and not issubclass(native, io.IOBase):
        return _of_iterator(value)
    if native is types.MappingProxyType or native.__name__.startswith(("dict_", "odict_")):
        return Parts(Form.CONSTANT, native.__name__, _numbered(gc.get_referents(value)))
    if native is os.stat_result or native is types.CodeType:
        return Parts(Form.TOOL, None)
    # A compiled class says what it consists of when it is pickled.
    reduce: Any = (native if ownership.has_class(kind) else kind).__reduce_ex__
    registered: Any = copyreg.dispatch_table.get(kind)
    reduced = registered(value) if registered else reduce(value, 4)
    if isinstance(reduced, str):  # This is the name of a global, as for NumPy's functions.
        return Parts(Form.CONSTANT, reduced)
    _, *rest = reduced
    rest[2:4] = [each and list(each) for each in rest[2:4]]
    return Parts(Form.WHOLE, None, children + _numbered(rest))


def _of_iterator(value: Any) -> Parts:
    """Take apart an iterator or a generator, into its place and the objects that it holds."""
    held = gc.get_referents(value)
    frame = value.gi_frame if inspect.isgenerator(value) else None
    if any(each is frame for each in held):  # Python 3.10 holds a generator's values there.
        held += gc.get_referents(frame)
    hidden_kinds = types.FrameType, types.CodeType, types.CellType
    cells = [each for each in held if type(each) is types.CellType]
    held = [each for each in held + gc.get_referents(*cells) if type(each) not in hidden_kinds]
    held = [each for each in held if not (type(each) is dict and "__name__" in each)]
    place = frame.f_lasti if frame else operator.length_hint(value, -1)
    is_range = type(value) is type(iter(range(0)))
    return Parts(Form.ITERATOR, (place, is_range and value.__reduce__()[1:]), _numbered(held))


def _is_native(kind: type) -> bool:
    """Return whether the class is written in compiled code."""
    has_own_new = type(vars(kind).get("__new__")) is types.BuiltinFunctionType
    return has_own_new or bool(kind.__flags__ & _WRITTEN_IN_C)


def _dict_of(value: object) -> dict[str, Any]:
    """Return the value's ``__dict__``, without running a ``__getattr__`` of its own."""
    try:
        found: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}
    return found


def attributes_of(value: Any) -> dict[str, Any]:
    """Return the attributes stored in a value, without the bookkeeping of Python and torch."""
    kind = type(value)
    if issubclass(kind, type | types.ModuleType):
        return {name: each for name, each in vars(value).items() if _is_declared(name, each)}
    if kind is types.FunctionType:
        return {name: each for name, each in vars(value).items() if not _LIBRARYS_MARK.match(name)}
    found = dict(_dict_of(value))
    for base in kind.__mro__:
        if "__slots__" not in vars(base):
            continue
        for name, slot in vars(base).items():
            if type(slot) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    found[name] = slot.__get__(value)
    names: Iterable[str] = found
    is_torchs = package_of(kind.__module__) == "torch"
    if issubclass(kind, torch.nn.Module):
        names = hidden.settings_of(value) if is_torchs else found.keys() - _OF_EVERY_MODULE
    elif issubclass(kind, data.DataLoader):
        names = _OF_A_LOADER if is_torchs or "dataset" in found else found
    elif issubclass(kind, data.DistributedSampler):
        names = found.keys() - _BY_RANK
    chosen = set(names)
    return {name: each for name, each in found.items() if name in chosen}


def _is_declared(name: str, value: object) -> bool:
    """Return whether this entry of a class or module is the user's, and not generated."""
    is_special = name.startswith("_") and name.endswith("_")
    if type(value) is types.FunctionType:
        return not (is_special and inspect.unwrap(value).__code__.co_filename.startswith("<"))
    return not (is_special or name == "_abc_impl")


def data_in(roots: list[Any], ownership: Ownership, skipped: list[Any]) -> Iterator[Any]:
    """Yield the tensors, arrays and lists that these values hold, without looking into them."""
    seen = {id(each): each for each in skipped}
    pending = list(roots)
    while pending and len(seen) < 10 * LONG:
        value = pending.pop()
        if type(value) in ATOMS or id(value) in seen or issubclass(type(value), type):
            continue
        seen[id(value)] = value
        with contextlib.suppress(Exception):  # What cannot be read shows no data.
            parts = parts_of(value, ownership)
            if parts.form in (Form.TENSOR, Form.ARRAY, Form.BULK, Form.SEQUENCE):
                yield value
            elif parts.form is not Form.MODULE and not holders.is_generator(value):
                pending += [each for _, each in parts.children]


def _named(entries: dict[str, Any]) -> Children:
    return [(f".{name}", entries[name]) for name in sorted(entries, key=str)]


def _got(value: object, *names: str) -> Children:
    """Return these attributes of the value as its children."""
    return [(f".{name}", getattr(value, name)) for name in names]


def _numbered(values: Iterable[object]) -> Children:
    return [(f"<{index}>", each) for index, each in enumerate(values)]
