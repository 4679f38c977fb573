"""What differed between the ranks of a record, and what that means for another number of ranks.

Those all load the first rank's values. That is wrong for state that the loop carries on, such as
each rank's sum of losses. It is harmless for a value that the next step replaces.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch.utils import data

from pglife._resume import state
from pglife._resume.loop import kept_variables
from pglife._resume.loop.call_site import Site
from pglife._resume.reach import writes
from pglife._resume.reach.flow import Region
from pglife._resume.reach.variables import UNBOUND
from pglife._resume.reading import Reader
from pglife._resume.values import anatomy, holders, nodes, timers, worker_state
from pglife._resume.values.anatomy import ATOMS
from pglife._resume.values.objects import ObjectTable
from pglife._text import unpack_ranks

Changes = Mapping[Any, Any]  # the item `changes`, whose keys are paths and variables

_UNCHANGING = range, torch.device, torch.dtype, data.Dataset, data.Sampler, data.DataLoader


@attrs.frozen
class Differences:
    """The keys of the item ``changes`` whose values were not the same on all ranks."""

    # Only the first rank had changed these, as under `if rank == 0`. It alone gets them back.
    of_first_rank: frozenset[Any] = frozenset()
    others: frozenset[Any] = frozenset()


def compare_share(reader: Reader, size: int, objects: ObjectTable, outer: Sequence[Site]) -> str:
    """Compare this member's share of the earlier ranks with the first, before anything is loaded.

    Return JSON with two lists of keys for each such rank: those that differ, and those among them
    that this rank had left as they were when the loop began.
    """
    rows = reader.record.items.get(state.CHANGES, [])
    later_ranks = [[rank for rank in unpack_ranks(row[0]) if rank] for row in rows]
    share = [ranks[0] for ranks in later_ranks if ranks][reader.member :: size]
    known = objects.known()
    first = reader.load(state.CHANGES, known) if share else {}
    sites = dict(kept_variables.frames(outer, ()))

    def is_same(key: Any, one: Any, other: Any) -> bool:
        node = objects.nodes.get(key)
        if isinstance(node, nodes.Entries):
            one, other = _without_timers(one, node), _without_timers(other, node)
        return one is other or objects.digest(one) == objects.digest(other)

    def is_untouched(key: Any, value: Any) -> bool:
        if value is UNBOUND or not (isinstance(key, tuple) and key[0] in sites):
            return value is UNBOUND
        return is_same(key, value, sites[key[0]].variable(key[1]).read())

    found = []
    for rank in share:
        theirs = reader.load(state.CHANGES, known, member=rank)
        differing = [
            key
            for key in first.keys() | theirs.keys()
            if not is_same(key, first.get(key, UNBOUND), theirs.get(key, UNBOUND))
        ]
        untouched = [key for key in differing if is_untouched(key, theirs.get(key, UNBOUND))]
        found.append([differing, untouched])
    return json.dumps(found)


def _without_timers(change: Any, node: nodes.Entries) -> Any:
    """Return a change of entries without the clock readings, which a load leaves alone."""
    written, *rest = ({}, [], None) if change is UNBOUND else change
    now = node.with_ignored()
    kept = {
        k: each
        for k, each in written.items()
        if not timers.is_time_of_this_run(now.get(k), node.value)
    }
    return kept, *rest


def merged(offers: dict[int, str]) -> str:
    """Join the members' results of ``compare_share`` into the argument of ``decoded``."""
    ranks = [each for offer in offers.values() for each in json.loads(offer)]
    differing = {_key_of(key) for keys, _ in ranks for key in keys}
    untouched = differing.intersection(*(map(_key_of, keys) for _, keys in ranks))
    return json.dumps([sorted(untouched, key=str), sorted(differing - untouched, key=str)])


def decoded(text: str) -> Differences:
    of_first_rank, others = (frozenset(map(_key_of, keys)) for keys in json.loads(text))
    return Differences(of_first_rank, others)


def _key_of(stored: Any) -> Any:
    return tuple(stored) if isinstance(stored, list) else stored


# Objects


def differs(reader: Reader, item: str, value: object) -> bool:
    """Return whether an object that is saved whole had a state of its own on each rank."""
    # A loader's state is its place in a pass, and its workers' random numbers.
    is_excused = holders.is_generator(value) or isinstance(value, data.DataLoader)
    if item not in reader.record.items or is_excused or item.endswith(worker_state.SUFFIX):
        return False
    return not (reader.record.is_only_first_members(item) or reader.is_alike(item))


def objects_that_differ(reader: Reader, objects: ObjectTable, found: Differences) -> Iterator[str]:
    """Yield the title of each object from before the loop whose state differed between ranks."""
    for path, node in objects.nodes.items():
        is_changed = path in found.others and not node.is_excused  # Else its owner's state counts.
        if is_changed or differs(reader, state.WHOLE + path, node.value):
            yield state.title_of(path)


# Variables


def variables_that_differ(
    outer: Sequence[Site], inner: Sequence[Site], found: Differences, *, is_over: bool
) -> Iterator[str]:
    """Yield the name of each variable that differed between ranks, and that the code carries on.

    With ``inner``, the top of the step has just run. ``is_over`` means that no step is left.
    """
    made = _made_by_the_top(outer, inner)
    keys = sorted(key for key in found.others - made.keys() if isinstance(key, tuple))
    sites = dict(kept_variables.frames(outer, inner))
    for where, name in keys:
        site = sites.get(where)
        if site is None or timers.is_time_of_this_run(site.variable(name).read()):
            continue
        if inner and (site is outer[0] or site in inner):
            at = inner[0] if site is outer[0] else site
            is_rebound = name in at.flow.stored(_loop_of(at)) and not _is_carried(site, name)
            if name in at.needed() and not is_rebound:
                yield name
        elif is_read_after_step(site, name, is_over=is_over) and _is_carried(site, name):
            yield name


def _loop_of(site: Site) -> Region:
    """Return the body of the ``for`` at which the site waits. At a call, that is empty."""
    return site.body if site.flow.instructions[site.head].name == "FOR_ITER" else Region()


def is_read_after_step(site: Site, name: str, *, is_over: bool) -> bool:
    """Return whether the next step may read the variable, or the code after the loop's last."""
    flow = site.flow
    if is_over:
        return name in site.needed(flow.instructions[site.head].target)
    return name in flow.live(site.head, site.body) | flow.read_by_functions


def _is_carried(site: Site, name: str) -> bool:
    """Return whether an innermost loop that assigns to the variable may read it before that.

    So ``loss`` is not carried, even if it is printed after a loop that might have had no step.
    """
    flow = site.flow
    heads = [index for index in site.body if flow.instructions[index].name == "FOR_ITER"]
    bodies = {head: flow.loop_at(head, flow.whole) for head in {*heads, site.head}}
    storing = {head: body for head, body in bodies.items() if name in flow.stored(body)}
    return any(
        name in flow.live(head, body)
        for head, body in storing.items()
        if not any(other < body for other in storing.values())
    )


def _made_by_the_top(outer: Sequence[Site], inner: Sequence[Site]) -> dict[Any, object]:
    """Return the variables that the top of a step has made, and that its inner loop only reads."""
    if not inner:
        return {}
    candidates: dict[Any, object] = {}
    is_only_read: dict[int, bool] = {}  # by the id of a value, which several frames may have
    for where, site in kept_variables.frames(outer[:1], inner):
        flow = site.flow
        code = site.frame.f_code
        if site is outer[0]:
            body = _loop_of(inner[0])
            names = flow.stored(site.body) - flow.live(site.head, site.body)
        else:
            body = _loop_of(site)
            names = frozenset([*code.co_varnames, *code.co_cellvars])
        for name in names - flow.stored(body) - flow.read_by_functions:
            value = site.variable(name).read()
            if value is not UNBOUND:
                candidates[where, name] = value
            if body and is_only_read.get(id(value), True):
                is_only_read[id(value)] = not writes.may_change(code, body, name)
    return {
        key: value
        for key, value in candidates.items()
        if type(value) in ATOMS
        or issubclass(type(value), _UNCHANGING)
        or (_shape_of(value) is not None and is_only_read.get(id(value), False))
    }


def _shape_of(value: Any) -> tuple[int, ...] | None:
    """Return the shape of a tensor, an array, a list or a tuple, and None for any other value."""
    if type(value) is torch.Tensor or anatomy.is_array(value):
        return tuple(value.shape)
    return (len(value),) if type(value) in (list, tuple) else None


def shares_of_the_top(outer: Sequence[Site], inner: Sequence[Site], saved: Changes) -> list[str]:
    """Return the variables in which the top of the step has put data of another size than then."""
    return sorted(
        key[1]
        for key, value in _made_by_the_top(outer, inner).items()
        if key in saved and _shape_of(value) != _shape_of(saved[key])
    )


def following_the_ranks(
    outer: Sequence[Site], inner: Sequence[Site], found: Differences, saved: Changes
) -> set[Any]:
    """Return the variables that must stay as the top of the step has made them for these ranks.

    Those are a loader, a count of its steps, a rank's share of the data, and their like. Any other
    may come from weights that have changed since, so it gets its saved value.
    """
    return {
        key
        for key, value in _made_by_the_top(outer, inner).items()
        if key in found.others
        or type(value) is int
        or issubclass(type(value), _UNCHANGING)
        or _shape_of(value) != _shape_of(saved.get(key))
    }
