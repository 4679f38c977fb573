"""Following a name in the user's code to the narrowest value that the code reads through it.

For ``args.lr`` that is the one option, so that a change to another option costs no record.
"""

import functools
import inspect
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import torch

from pglife._os.signatures import parameters_of
from pglife._resume.reach.flow import flow_of
from pglife._resume.reach.ownership import Ownership
from pglife._resume.reach.uses import Part, Use, uses_in
from pglife._resume.reach.variables import UNBOUND, Argument, Cell, Global, Variable, variable_in
from pglife._resume.values import configs, tools

_DEEPEST_CALL = 4  # A value that is passed on through more functions counts as a whole.
_SETTINGS_OF_LIBRARIES = ("sys", "argv"), ("wandb", "config")


@attrs.frozen(eq=False)
class Namespace:
    """The variables that one piece of code can name."""

    code: types.CodeType
    globals: dict[str, Any]
    # This gives a variable of the function or of one around it, or None if it is not set yet.
    local: Callable[[str], Variable | None]

    def variable(self, name: str) -> Variable | None:
        return self.local(name) if self.is_local(name) else Global(self.globals, name)

    def is_local(self, name: str) -> bool:
        code = self.code
        if not code.co_flags & inspect.CO_OPTIMIZED:
            return False
        return name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars)

    def read(self, name: str) -> Any:
        """Return the value that this name has for the code, or ``UNBOUND``."""
        variable = self.variable(name)
        return variable.read() if variable else UNBOUND


def namespace_of(function: types.FunctionType, arguments: Mapping[str, object]) -> Namespace:
    """Return the namespace that a call of the function with these arguments would begin with."""
    variables: dict[str, Variable] = {name: Argument(each) for name, each in arguments.items()}
    cells = map(Cell, function.__closure__ or ())
    variables.update(zip(function.__code__.co_freevars, cells, strict=True))
    return Namespace(function.__code__, function.__globals__, variables.get)


def namespace_in(frame: types.FrameType) -> Namespace:
    """Return the namespace of a running frame."""
    return Namespace(frame.f_code, frame.f_globals, functools.partial(variable_in, frame))


@attrs.frozen
class Reached:
    """How far ``follow`` got from a value."""

    suffix: str  # the path that it followed, as in ".lr" or "['lr']"
    value: Any
    rest: tuple[Part, ...]  # the parts that could not be followed without running code


def follow(value: Any, parts: tuple[Part, ...], ownership: Ownership) -> Reached:
    """Take these attributes and items from the value, as far as that needs no code to run."""
    suffix = ""
    for index, part in enumerate(parts):
        is_get = part == Part("get") and parts[index + 1 : index + 2] and parts[index + 1].is_item
        if is_get and (type(value) is dict or configs.is_config(value)):
            key = parts[index + 1].key
            inner = _part_of(value, parts[index + 1], ownership)
            return Reached(f"{suffix}[{key!r}]", None if inner is UNBOUND else inner, ())
        is_wandb = type(value) is types.ModuleType and vars(value).get("__name__") == "wandb"
        if is_wandb and parts[index : index + 2] == (Part("run"), Part("config")):
            continue  # That is `wandb.config`.
        inner = _part_of(value, part, ownership)
        if inner is UNBOUND:
            return Reached(suffix, value, parts[index:])
        suffix += f"[{part.key!r}]" if part.is_item or part.is_test else f".{part.key}"
        value = inner
    return Reached(suffix, value, ())


def _part_of(value: Any, part: Part, ownership: Ownership) -> Any:
    """Return an attribute or item of the value, or ``UNBOUND`` unless it is plainly stored."""
    kind = type(value)
    if part.is_test:
        return part.key in value if value is sys.argv else UNBOUND
    if value is sys.argv and type(part.key) is int:
        return value[part.key] if -len(value) <= part.key < len(value) else UNBOUND
    if configs.is_config(value):
        return configs.entry_of(value, part.key)
    if part.is_item:
        return value.get(part.key, UNBOUND) if kind is dict else UNBOUND
    if part.key == "config" and (config := configs.wandbs_config_of(value)) is not UNBOUND:
        return config
    if kind is types.ModuleType:
        is_setting = (vars(value).get("__name__"), part.key) in _SETTINGS_OF_LIBRARIES
        is_followed = is_setting or ownership.has_namespace(vars(value))
        return vars(value).get(str(part.key), UNBOUND) if is_followed else UNBOUND
    if issubclass(kind, torch.nn.Module | torch.Tensor) or tools.is_tool(value):
        return UNBOUND
    is_record = kind.__module__ in ("argparse", "types") or hasattr(kind, "__dataclass_fields__")
    if not (is_record or ownership.has_class(value if issubclass(kind, type) else kind)):
        return UNBOUND
    inner = inspect.getattr_static(value, str(part.key), UNBOUND)
    # A method or a property may read any other attribute.
    return UNBOUND if hasattr(type(inner), "__get__") else inner


def has_plain_attribute(value: object, name: str) -> bool:
    """Return whether an assignment to this attribute only stores the value."""
    kind = type(value)
    if configs.is_omegaconf(value) or configs.is_wandbs(value):
        return True
    is_computed = type(inspect.getattr_static(kind, name, None)) is property
    return not is_computed and type(kind.__setattr__) is not types.FunctionType


def narrowed(use: Use, namespace: Namespace, ownership: Ownership, depth: int = 0) -> Iterator[Use]:
    """Yield the use, or what the user's own function reads of it if it is passed to one."""
    callee = UNBOUND
    if use.callee and depth < _DEEPEST_CALL:
        reached = follow(namespace.read(use.callee.name), use.callee.parts, ownership)
        callee = UNBOUND if reached.rest else reached.value
    if type(callee) is not types.FunctionType or not ownership.has_namespace(callee.__globals__):
        yield use
        return
    code = callee.__code__
    named = parameters_of(code)
    by_position = dict(enumerate(named[: code.co_argcount]))
    parameter = by_position.get(use.parameter) if isinstance(use.parameter, int) else use.parameter
    flow = flow_of(code)
    reads = uses_in(flow, flow.whole).reads
    inner = [each for each in reads if each.name == parameter]
    if parameter not in named or not inner or sees_all_variables(reads):
        yield use
        return
    for each in inner:
        for further in narrowed(each, namespace_of(callee, {}), ownership, depth + 1):
            yield Use(use.name, use.parts + further.parts, assigns=further.assigns)


def sees_all_variables(reads: tuple[Use, ...]) -> bool:
    """Return whether the code may read any variable, through ``locals``, ``eval`` or their like."""
    return any(each.name in ("locals", "globals", "eval", "exec") for each in reads)


def reads_environment(use: Use, value: Any) -> bool:
    """Return whether the use is of ``os.environ`` or ``os.getenv``, however that was imported."""
    if value is os.environ or value is os.getenv:
        return True
    is_os = value is os or (value is UNBOUND and use.name == "os")
    return is_os and use.parts[:1] in ((Part("environ"),), (Part("getenv"),))
