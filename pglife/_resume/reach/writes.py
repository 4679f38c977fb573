"""Writes that no cheap look at a value shows, but that the user's bytecode does."""

import inspect
import sys
import types
from collections.abc import Collection, Iterator

from pglife._resume.reach import assignments, names
from pglife._resume.reach.assignments import CALL, NAME, NEW, OPERATION, Action, Term
from pglife._resume.reach.flow import Region, flow_of
from pglife._resume.reach.instructions import CONSTANT
from pglife._resume.reach.names import Namespace
from pglife._resume.reach.ownership import Ownership
from pglife._resume.reach.uses import Part, own_reads_in

_OF_WEIGHTS = frozenset(["parameters", "named_parameters", "state_dict", "weight", "bias"])
# These methods only initialise a tensor.
_INITIALISERS = "normal_", "uniform_", "zero_", "fill_", "requires_grad_", "share_memory_"
_VIEWS = "reshape", "view", "ravel", "numpy", "asarray", "from_numpy", "as_tensor", "get"
_MUTATORS = "put", "putmask", "place", "copyto", "fill_diagonal", "at", "setitem", "__setitem__"
_DEEPEST_CALL = 4


def has_written_weights(ownership: Ownership, stage: Collection[types.CodeType]) -> bool:
    """Whether the code that has led here may have changed weights through ``.data``.

    torch does not count such a change. The code of the ``stage`` itself has yet to run.
    """
    seen = set(stage)
    frame: types.FrameType | None = sys._getframe(1)
    running = []
    while frame:
        if ownership.has_namespace(frame.f_globals):
            flow = flow_of(frame.f_code)
            past = flow.up_to([flow.index_at(frame.f_lasti)], flow.whole)
            running.append((names.namespace_in(frame), past))
            seen.add(frame.f_code)
        frame = frame.f_back
    return any(_writes_weights(*each, ownership, seen, _DEEPEST_CALL) for each in running)


def _writes_weights(
    namespace: Namespace,
    region: Region,
    ownership: Ownership,
    seen: set[types.CodeType],
    depth: int,
) -> bool:
    code = namespace.code
    actions = assignments.actions_in(code) if _OF_WEIGHTS & set(code.co_names) else ()
    if any(each.place in region and _writes_through_data(each) for each in actions):
        return True
    for function in _functions_named(namespace, region, ownership) if depth else ():
        if function.__code__ not in seen:
            seen.add(function.__code__)
            inner, whole = names.namespace_of(function, {}), flow_of(function.__code__).whole
            if _writes_weights(inner, whole, ownership, seen, depth - 1):
                return True
    return False


def _writes_through_data(action: Action) -> bool:
    if action.target:
        is_own_attribute = action.target.value == "self" and len(action.target.parts) == 1
        return Part("data") in action.target.parts and not is_own_attribute
    function = action.value.operands[0]
    method = str(function.last_name)
    is_in_place = method.endswith("_") and method not in _INITIALISERS
    is_of_data = Part("data") in function.parts and Part("grad") not in function.parts
    return (is_in_place and is_of_data) or method == "vector_to_parameters"


def _functions_named(
    namespace: Namespace, region: Region, ownership: Ownership
) -> Iterator[types.FunctionType]:
    """Yield the user's own functions, methods and constructors that the region names."""
    for use in own_reads_in(flow_of(namespace.code), region):
        reached = names.follow(namespace.read(use.name), use.parts, ownership)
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
    """Whether it may assign to some elements of a container or an array that it has not made."""
    for each in assignments.nested_in(code):
        actions = assignments.actions_in(each)
        made = _made_in(each, actions)
        if any(term.kind != NAME or term.value not in made for term in _written_by(actions)):
            return True
    return False


def _made_in(code: types.CodeType, actions: Collection[Action]) -> set[str]:
    """Return the local variables that only ever hold what this code has made."""
    count = code.co_argcount + code.co_kwonlyargcount
    made = {*code.co_varnames, *code.co_cellvars} - set(code.co_varnames[:count])
    for action in actions:
        if action.target and not action.target.parts and not _is_new(action.value):
            made.discard(action.target.value)
    return made


def _is_new(term: Term) -> bool:
    if term.kind == CALL:
        return term.operands[0].last_name not in _VIEWS
    return term.kind in (NEW, CONSTANT, OPERATION)


def _written_by(actions: Collection[Action]) -> Iterator[Term]:
    for action in actions:
        if action.target and action.target.parts[-1:] and action.target.parts[-1].is_item:
            yield action.target
        elif not action.target:
            function, *arguments = action.value.operands
            keywords = action.value.value
            if "out" in keywords:
                yield arguments[keywords.index("out") - len(keywords)]
            elif function.last_name in _MUTATORS and arguments:
                yield arguments[0]
            elif function.last_name == "fill" or _writes_through_data(action):
                yield function
