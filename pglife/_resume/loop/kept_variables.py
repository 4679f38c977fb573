"""The variables that a loop rebinds, such as ``best`` or ``step``: which to save, and how.

Functions here take the ``outer`` sites, which are the frames that take the outer loop's items, and
the ``inner`` ones, which lead from there to the inner loop if one is running.
"""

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

VariableKey = tuple[str, str]  # a label for the variable's frame, and its name

# The top of a step makes values of these types again, so a record can do without them.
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
class KeptVariables:
    """The variables of a loop, sorted by what a record does with them."""

    values: dict[VariableKey, object] = attrs.field(factory=dict)  # saved as copies
    needed: set[VariableKey] = attrs.field(factory=set)  # the copies that must not be left out
    dropped: list[str] = attrs.field(factory=list)  # not saved, since nothing reads them again
    # The top of the step makes these objects again, and their state is then loaded in place.
    in_place: dict[str, Any] = attrs.field(factory=dict)
    problems: dict[str, str] = attrs.field(factory=dict)  # why a variable cannot be kept


def frames(outer: Sequence[Site], inner: Sequence[Site]) -> Iterator[tuple[str, Site]]:
    """Yield each frame once, with its label. ``inner`` begins with the outer loop's frame."""
    yield from ((f"outer {depth}", each) for depth, each in enumerate(outer))
    yield from ((f"inner {depth}", each) for depth, each in enumerate(inner) if depth)


def find(
    outer: Sequence[Site],
    inner: Sequence[Site],
    ignored: Ignored,
    known: Collection[int],
    source: object,
) -> KeptVariables:
    """Decide what a record does with each variable that the loop has assigned to.

    ``known`` are the ids of the objects from before the loop, and ``source`` is the inner loop's
    iterable.
    """
    found = KeptVariables()
    for where, site in frames(outer, inner):
        code = site.frame.f_code
        is_outer = where.startswith("outer")
        carried = site.needed() if is_outer else frozenset()
        needed = site.needed(inner[0].head if inner and site is outer[0] else None)
        names = site.flow.stored(site.body) if is_outer else {*code.co_varnames, *code.co_cellvars}
        for name in sorted(names):
            value = site.variable(name).read()
            if value is UNBOUND or ignored.covers(name) or nodes.is_left_alone(value):
                continue
            is_of_step = name not in carried and id(value) not in known  # This step has made it.
            if name not in needed:
                if is_outer and _is_small(value):
                    found.values[where, name] = value
                elif site is outer[0] and name not in carried and not inner:
                    found.dropped.append(name)
            elif is_of_step and _has_own_state(value) and value is not source:
                found.in_place[f"{where} {name}"] = value
            elif not (is_of_step and _is_left_to_the_top(value, known, source)):
                found.values[where, name] = value
                if not (is_of_step and (value is source or issubclass(type(value), _MADE_AGAIN))):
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
    """Return whether the value has a state that a holder can load in place."""
    if issubclass(type(value), torch.Tensor):
        return is_trainable(value)
    is_loader = issubclass(type(value), data.DataLoader)
    return not is_loader and holders.kind_of_holder(value) is not None


def _is_left_to_the_top(value: Any, known: Collection[int], source: object) -> bool:
    """Return whether no copy of the value would do, so that the step has to make it again."""
    is_view = anatomy.is_array(value) and id(value.base) in known
    is_replayed = value is source and isinstance(value, Iterator)
    return is_view or is_replayed or (holders.is_stateful(value) and hasattr(value, "__iter__"))


def _awaits_backward(site: Site, name: str, value: Any) -> bool:
    """Return whether the variable holds a graph that the loop adds to, for a later ``backward``."""
    if not (issubclass(type(value), torch.Tensor) and value.grad_fn):
        return False
    reads = uses_in(site.flow, site.flow.whole).reads
    is_called = any(each.name == name and Part("backward") in each.parts for each in reads)
    return is_called and name in site.flow.live(site.head, site.body) and _is_summed(site, name)


def _is_summed(site: Site, name: str) -> bool:
    """Return whether the loop's body never calls ``backward`` on this variable."""
    inside = uses_in(site.flow, site.body).reads
    return not any(each.name == name and Part("backward") in each.parts for each in inside)


def values_in(outer: Sequence[Site], inner: Sequence[Site]) -> Iterator[object]:
    """Yield the values of the variables that the loop has assigned to."""
    for where, site in frames(outer, inner):
        code = site.frame.f_code
        names = site.flow.stored(site.body) if where.startswith("outer") else code.co_varnames
        yield from (site.variable(each).read() for each in names)


def in_place(
    outer: Sequence[Site], inner: Sequence[Site], names: Collection[str]
) -> dict[str, Any]:
    """Return the present values of the variables that ``in_place`` named in the saving run."""
    sites = dict(frames(outer, inner))
    found = {}
    for each in names:
        where, _, name = each.rpartition(" ")
        if where in sites:
            found[each] = sites[where].variable(name).read()
    return found


def write(outer: Sequence[Site], inner: Sequence[Site], saved: Mapping[Any, object]) -> None:
    """Assign the saved values to their variables in the running frames."""
    sites = dict(frames(outer, inner))
    for key, value in saved.items():
        if isinstance(key, tuple) and key[0] in sites:
            variable = sites[key[0]].variable(key[1])
            # A timer goes on by this run's clock.
            if not timers.is_time_of_this_run(variable.read()):
                variable.write(value)
