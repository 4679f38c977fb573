"""Finding, in the user's bytecode, the writes that no cheap look at a value would show.

There are three: writes to weights through ``.data``, writes to a few elements of a large array,
and an inner loop's writes to what the top of its step has made.
"""

import inspect
import math
import re
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any

import attrs
import torch

from pglife._os.signatures import parameters_of
from pglife._resume.reach import assignments, attributes
from pglife._resume.reach.assignments import CALL, NAME, NEW, OPERATION, Effect, Expression
from pglife._resume.reach.attributes import Namespace
from pglife._resume.reach.flow import Region, flow_of
from pglife._resume.reach.instructions import CONSTANT
from pglife._resume.reach.ownership import Ownership, package_of
from pglife._resume.reach.uses import Part, own_reads_in, uses_in
from pglife._resume.reach.variables import UNBOUND

_OF_WEIGHTS = frozenset(["parameters", "named_parameters", "state_dict", "weight", "bias"])
# These methods only initialise a tensor.
_INITIALISERS = "normal_", "uniform_", "zero_", "fill_", "requires_grad_", "share_memory_"
_OF_TORCH_INIT = re.compile(r"(\w*(normal|uniform)|zeros?|ones|constant|fill|orthogonal|eye)_")
# What stands before `.data` in an alias of weights, as in `w = layer.weight.data` or `w = p.data`.
_BEFORE_DATA = (), (Part("weight"),), (Part("bias"),)
_VIEWS = "reshape", "view", "ravel", "numpy", "asarray", "from_numpy", "as_tensor", "get"
_MUTATORS = "put", "putmask", "place", "copyto", "fill_diagonal", "at", "setitem", "__setitem__"
_ONLY_READING = "print", "len", "append", "extend", "save", "info", "debug"
_FEWEST_SAMPLED = 2**16  # An array with fewer elements is always read whole.
_DEEPEST_CALL = 4


@attrs.define
class WeightWrites:
    """What the code that has led to a stage may have done to weights, and no value shows."""

    is_changed: bool = False  # whether it has changed some through `.data`
    initialisers: list[str] = attrs.field(factory=list)  # its calls of those, with their settings


def weight_writes(ownership: Ownership, stage: Collection[types.CodeType]) -> WeightWrites:
    """Return what the code that has led here may have done to weights.

    torch does not count a change through ``.data``. The ``stage``'s own code has yet to run.
    """
    seen = set(stage)
    frame: types.FrameType | None = sys._getframe(1)
    running = []
    while frame:
        if ownership.has_namespace(frame.f_globals):
            flow = flow_of(frame.f_code)
            past = flow.up_to([flow.index_at(frame.f_lasti)], flow.whole)
            running.append((attributes.namespace_in(frame), past))
            seen.add(frame.f_code)
        frame = frame.f_back
    found = WeightWrites()
    for start in running:
        for namespace, region in _called_from(*start, ownership, seen, _DEEPEST_CALL):
            for effect in assignments.effects_in(namespace.code):
                if effect.place not in region:
                    continue
                found.is_changed = found.is_changed or _changes_weights(
                    effect, namespace, ownership
                )
                if text := _initialiser_in(effect, namespace, ownership):
                    found.initialisers.append(text)
    found.initialisers.sort()
    return found


def _called_from(
    namespace: Namespace,
    region: Region,
    ownership: Ownership,
    seen: set[types.CodeType],
    depth: int,
) -> Iterator[tuple[Namespace, Region]]:
    """Yield the region, and the user's code within ``depth`` calls of it."""
    yield namespace, region
    if not depth:
        return
    called = [
        attributes.namespace_of(each, {}) for each in functions_named(namespace, region, ownership)
    ]
    # Running code shows which of its named functions it calls. Other code has yet to define them.
    is_running = depth == _DEEPEST_CALL
    for place, each in enumerate(flow_of(namespace.code).instructions):
        code = each.value
        is_defined = place in region and isinstance(code, types.CodeType)
        if is_defined and (code.co_name.startswith("<") or not is_running):
            called.append(Namespace(code, namespace.globals, lambda name: None))
    for inner in called:
        if inner.code not in seen:
            seen.add(inner.code)
            yield from _called_from(inner, flow_of(inner.code).whole, ownership, seen, depth - 1)


def _changes_weights(effect: Effect, namespace: Namespace, ownership: Ownership) -> bool:
    """Return whether an assignment or a call may change weights through ``.data``."""
    code = namespace.code
    if "data" not in code.co_names and "vector_to_parameters" not in code.co_names:
        return False
    # Many objects have `data`, but only a tensor's has methods such as `mul_`.
    if effect.target and _OF_WEIGHTS.isdisjoint(code.co_names):
        return False
    owners = map(_written_through_data, [effect, *_without_alias(effect, code)])
    return any(_may_be_tensor(each, namespace, ownership) for each in owners if each)


def _without_alias(effect: Effect, code: types.CodeType) -> Iterator[Effect]:
    """For a change such as ``w *= 2`` after ``w = p.data``, yield ``p.data *= 2``."""
    written = effect.target or effect.value.operands[0]
    is_in_place = effect.value.kind == OPERATION and str(effect.value.value).endswith("=")
    if written.kind != NAME or not (written.parts or is_in_place):
        return
    for value in assignments.assigned_in(code).get(written.value, ()):
        if value.parts[-1:] == (Part("data"),) and value.parts[-2:-1] in _BEFORE_DATA:
            whole = value._replace(parts=value.parts + written.parts)
            call = effect.value._replace(operands=(whole,))
            yield effect._replace(target=whole) if effect.target else effect._replace(value=call)


def _initialiser_in(effect: Effect, namespace: Namespace, ownership: Ownership) -> str:
    """Describe a call such as ``p.data.normal_(0, 0.02)``, or else return an empty string.

    Two draws are the same start only if they are made alike. Names of variables do not count.
    """
    if effect.target:
        return ""
    function, *arguments = effect.value.operands
    name = str(function.last_name)
    if _OF_TORCH_INIT.fullmatch(name) is None:
        return ""
    parts = [part.key for each in (function, *arguments[:1]) for part in each.parts]
    names = [function.value if function.kind == NAME else None, *parts]
    if "grad" in parts or {"init", "data", *_OF_WEIGHTS}.isdisjoint(names):
        return ""
    settings = [_setting(each, namespace, ownership) for each in arguments]
    return ascii([name, parts, effect.value.value, settings])


def _setting(expression: Expression, namespace: Namespace, ownership: Ownership) -> object:
    """Return the numbers and the operations that an argument is computed from."""
    if expression.kind == NAME:
        value = namespace.read(expression.value)
        reached = attributes.follow(value, expression.parts, ownership)
        return reached.value if type(reached.value) in (int, float, str) else None
    own = expression.value if type(expression.value) in (int, float, str) else None
    operands = [_setting(each, namespace, ownership) for each in expression.operands]
    return [own, *operands] if operands else own


def _written_through_data(effect: Effect) -> Expression | None:
    """Return ``x`` for code like ``x.data = y``, ``x.data[0] = y`` or ``x.data.add_(y)``."""
    written = effect.target
    if written is None:
        function = effect.value.operands[0]
        method = str(function.last_name)
        if method == "vector_to_parameters":
            return assignments.UNKNOWN
        if not method.endswith("_") or method in _INITIALISERS:
            return None
        written = function._replace(parts=function.parts[:-1])
    parts = list(written.parts)
    while parts and parts[-1].is_item:
        parts.pop()
    if parts[-1:] != [Part("data")] or Part("grad") in parts:
        return None
    return written._replace(parts=tuple(parts[:-1]))


def _may_be_tensor(expression: Expression, namespace: Namespace, ownership: Ownership) -> bool:
    """Return whether the owner of an attribute ``data`` may be a tensor."""
    if expression.kind != NAME:
        return True
    reached = attributes.follow(namespace.read(expression.value), expression.parts, ownership)
    if reached.value is UNBOUND or reached.rest:
        return expression != Expression(NAME, "self")
    return issubclass(type(reached.value), torch.Tensor)


def functions_named(
    namespace: Namespace, region: Region, ownership: Ownership
) -> Iterator[types.FunctionType]:
    """Yield the user's own functions, methods and constructors that the region names."""
    for use in own_reads_in(flow_of(namespace.code), region):
        reached = attributes.follow(namespace.read(use.name), use.parts, ownership)
        value = reached.value
        if reached.rest:
            value = inspect.getattr_static(value, str(reached.rest[0].key), None)
        elif issubclass(type(value), type):
            value = inspect.getattr_static(value, "__init__")
        if type(value) in (classmethod, staticmethod):
            value = value.__func__
        if type(value) is types.FunctionType and ownership.has_namespace(value.__globals__):
            yield value


def may_write_to_elements(code: types.CodeType) -> bool:
    """Return whether the code may write to elements of a container that it has not made."""
    for each in assignments.nested_in(code):
        effects = assignments.effects_in(each)
        made = _made_in(each, effects)
        if any(
            expression.kind != NAME or expression.value not in made
            for expression in _written_by(effects)
        ):
            return True
    return False


def may_change(code: types.CodeType, region: Region, name: str) -> bool:
    """Return whether the region may change the container or tensor in this variable in place.

    It does not if it only takes items from it, or asks for its size.
    """
    flow = flow_of(code)
    for use in uses_in(flow, region).reads:
        named = [part.key for part in use.parts if not part.is_item]
        is_passed = not use.parts and use.callee is not None and use.callee.name != "len"
        if use.name == name and (is_passed or not set(named) <= {"shape", "size"}):
            return True
    for place, target, call in assignments.effects_in(code):
        is_dropped = not target and flow.instructions[place + 1].name == "POP_TOP"
        affected = [target] if target else call.operands if is_dropped else []
        if place in region and any(_root_of(each) == name for each in affected):
            return True
    return False


def _root_of(expression: Expression) -> object:
    """Return the variable whose attribute, item or method the expression is, if there is one."""
    while expression.kind != NAME and expression.operands:
        expression = expression.operands[0]
    return expression.value if expression.kind == NAME else None


def hands_out_array(namespace: Namespace, region: Region, ownership: Ownership) -> bool:
    """Return whether the region gives an array or a tensor to code that may write to it unseen.

    That is any call whose result is dropped, since it is made for its effect. It is also a call of
    a library other than NumPy and torch that is given the whole array.
    """
    instructions = flow_of(namespace.code).instructions
    for place, target, call in assignments.effects_in(namespace.code):
        if target or place not in region or call.operands[0].last_name in _ONLY_READING:
            continue
        function, *arguments = call.operands
        is_dropped = instructions[place + 1].name == "POP_TOP"
        if is_dropped and str(function.last_name).endswith("_"):  # It is one of torch's methods.
            arguments = [function]
        for argument in arguments:
            while argument.kind != NAME and argument.operands:
                argument = argument.operands[-1 if argument.kind == CALL else 0]
            if argument.kind != NAME:
                continue
            reached = attributes.follow(namespace.read(argument.value), argument.parts, ownership)
            is_whole = not any(each.is_item for each in reached.rest)
            is_foreign = is_whole and _is_foreign(function, namespace, ownership)
            if _is_array(reached.value) and (is_dropped or is_foreign):
                return True
    return False


def _is_array(value: object) -> bool:
    """Return whether the value is an array or a tensor that is large enough to be sampled."""
    kinds: Any = torch.Tensor, getattr(sys.modules.get("numpy"), "ndarray", ())
    return issubclass(type(value), kinds) and math.prod(value.shape) > _FEWEST_SAMPLED  # type: ignore[attr-defined]


def _is_foreign(function: Expression, namespace: Namespace, ownership: Ownership) -> bool:
    """Return whether the function is of a library whose ways of writing are not known here."""
    if function.kind != NAME:
        return False
    value = attributes.follow(namespace.read(function.value), function.parts, ownership).value
    if type(value) is types.FunctionType:
        module = value.__globals__.get("__name__")
    elif type(value) is types.ModuleType:
        module = value.__name__
    elif type(value) is types.BuiltinFunctionType or issubclass(type(value), type):
        module = value.__module__
    else:
        module = type(value).__module__
    if value is UNBOUND or package_of(module) in ("numpy", "torch", "builtins"):
        return False
    loaded = sys.modules.get(module or "")
    return not ownership.has_namespace(vars(loaded) if loaded else {"__name__": module})


def _made_in(code: types.CodeType, effects: Collection[Effect]) -> set[str]:
    """Return the local variables that only ever hold what this code has made."""
    made = {*code.co_varnames, *code.co_cellvars} - set(parameters_of(code))
    for effect in effects:
        if effect.target and not effect.target.parts and not _is_new(effect.value):
            made.discard(effect.target.value)
    return made


def _is_new(expression: Expression) -> bool:
    """Return whether the expression makes a new object, and not a view of an existing one."""
    if expression.kind == CALL:
        return expression.operands[0].last_name not in _VIEWS
    return expression.kind in (NEW, CONSTANT, OPERATION, assignments.TEXT, assignments.FORMATTED)


def _written_by(effects: Collection[Effect]) -> Iterator[Expression]:
    """Yield each expression whose elements these assignments and calls write to."""
    for effect in effects:
        if effect.target and effect.target.parts[-1:] and effect.target.parts[-1].is_item:
            yield effect.target
        elif not effect.target:
            function, *arguments = effect.value.operands
            keywords = effect.value.value
            if "out" in keywords:
                yield arguments[keywords.index("out") - len(keywords)]
            elif function.last_name in _MUTATORS and arguments:
                yield arguments[0]
            elif function.last_name == "fill" or _written_through_data(effect):
                yield function
