"""The variables that a loop rebinds, such as ``best`` or ``step``."""

import sys
import types
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch.utils import data

from pglife._resume.inputs.kinds import Ignored
from pglife._resume.loop.call_site import Site
from pglife._resume.reach.uses import Part, uses_in
from pglife._resume.reach.variables import UNBOUND
from pglife._resume.values import anatomy, holders, nodes, timers
from pglife._resume.values.anatomy import ATOMS
from pglife._resume.values.digest import is_trainable

Key = tuple[str, str]  # This says which frame it is in, and gives its name.

_MADE_AGAIN = (
    types.FunctionType,
    types.ModuleType,
    type,
    data.Dataset,
    data.Sampler,
    data.DataLoader,
)
ITERABLE = "iterable", "the inner loop's iterable"
_SMALL = 64  # A value with no more elements is saved even if nothing reads it yet.


@attrs.define
class Found:
    values: dict[Key, object] = attrs.field(factory=dict)  # These are saved as copies.
    needed: set[Key] = attrs.field(factory=set)
    dropped: list[str] = attrs.field(factory=list)  # Nothing reads these again.
    in_place: dict[str, Any] = attrs.field(factory=dict)  # The top of the step makes these again.
    problems: dict[str, str] = attrs.field(factory=dict)


def _frames(outer: Sequence[Site], inner: Sequence[Site]) -> Iterator[tuple[str, Site]]:
    """``inner`` begins with the frame that runs the outer loop."""
    yield from ((f"outer {depth}", each) for depth, each in enumerate(outer))
    yield from ((f"inner {depth}", each) for depth, each in enumerate(inner) if depth)


def find(
    outer: Sequence[Site],
    inner: Sequence[Site],
    ignored: Ignored,
    known: Collection[int],
    source: object,
) -> Found:
    """``known`` are the ids of the objects from before the loop, and ``source`` is the inner's."""
    found = Found()
    for where, site in _frames(outer, inner):
        code, is_outer = site.frame.f_code, where.startswith("outer")
        carried = site.needed() if is_outer else frozenset()
        needed = site.needed(inner[0].head if inner and site is outer[0] else None)
        names = site.flow.stored(site.body) if is_outer else {*code.co_varnames, *code.co_cellvars}
        for name in sorted(names):
            value = site.variable(name).read()
            if value is UNBOUND or ignored.covers(name) or nodes.is_left_alone(value):
                continue
            is_steps = name not in carried and id(value) not in known
            if name not in needed:
                if is_outer and _is_small(value):
                    found.values[where, name] = value
                elif site is outer[0] and name not in carried and not inner:
                    found.dropped.append(name)
            elif is_steps and _has_own_state(value) and value is not source:
                found.in_place[f"{where} {name}"] = value
            elif not (is_steps and _is_left_to_the_top(value, known, source)):
                found.values[where, name] = value
                if not (is_steps and (value is source or issubclass(type(value), _MADE_AGAIN))):
                    found.needed.add((where, name))
                if _awaits_backward(site, name, value):
                    found.problems[name] = "it holds a graph for a later backward()"
    # The top of the step may have made it from a state that has changed since.
    if inner and not _is_left_to_the_top(source, known, source):
        found.values[ITERABLE] = source
    return found


def _is_small(value: Any) -> bool:
    if isinstance(value, torch.Tensor) and type(value) is torch.Tensor:
        return value.numel() <= _SMALL
    if type(value) in (tuple, list, dict):
        inner = value.values() if type(value) is dict else value
        return len(value) <= _SMALL and all(type(each) in (int, float, bool) for each in inner)
    numpy = sys.modules.get("numpy")
    is_number = numpy is not None and issubclass(type(value), numpy.number)
    return is_number or (type(value) in ATOMS and sys.getsizeof(value) < 1000)


def _has_own_state(value: object) -> bool:
    if issubclass(type(value), torch.Tensor):
        return is_trainable(value)
    is_loader = issubclass(type(value), data.DataLoader)
    return not is_loader and holders.kind_of_holder(value) is not None


def _is_left_to_the_top(value: Any, known: Collection[int], source: object) -> bool:
    """Whether a copy would not do, and the top of the step has to make it again."""
    is_view = anatomy.is_array(value) and id(value.base) in known
    is_replayed = value is source and isinstance(value, Iterator)
    return is_view or is_replayed or (holders.is_stateful(value) and hasattr(value, "__iter__"))


def _awaits_backward(site: Site, name: str, value: Any) -> bool:
    if not (issubclass(type(value), torch.Tensor) and value.grad_fn):
        return False
    reads = uses_in(site.flow, site.flow.whole).reads
    is_called = any(each.name == name and Part("backward") in each.parts for each in reads)
    return is_called and name in site.flow.live(site.head, site.body) and _is_summed(site, name)


def _is_summed(site: Site, name: str) -> bool:
    """Whether ``backward`` is called on it only after this loop."""
    inside = uses_in(site.flow, site.body).reads
    return not any(each.name == name and Part("backward") in each.parts for each in inside)


def values_in(outer: Sequence[Site], inner: Sequence[Site]) -> Iterator[object]:
    """Yield what the variables hold that the loop has assigned to."""
    for where, site in _frames(outer, inner):
        code = site.frame.f_code
        names = site.flow.stored(site.body) if where.startswith("outer") else code.co_varnames
        yield from (site.variable(each).read() for each in names)


def in_place(
    outer: Sequence[Site], inner: Sequence[Site], names: Collection[str]
) -> dict[str, Any]:
    sites = dict(_frames(outer, inner))
    pairs = ((each, *each.rpartition(" ")[::2]) for each in names)
    return {
        each: sites[where].variable(name).read() for each, where, name in pairs if where in sites
    }


def write(outer: Sequence[Site], inner: Sequence[Site], saved: Mapping[Any, object]) -> None:
    sites = dict(_frames(outer, inner))
    for key, value in saved.items():
        if isinstance(key, tuple) and key[0] in sites:
            variable = sites[key[0]].variable(key[1])
            if not timers.is_reading(variable.read()):  # A timer goes on by this run.
                variable.write(value)
