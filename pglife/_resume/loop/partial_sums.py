"""The loaded values that may be each rank's part of a sum over the ranks.

Another number of ranks cannot go on with those, even if they were equal on all ranks: each rank
would get a copy, and the total would be another. ``reach/sums.py`` reads the code for this.
"""

import collections
import re
from collections.abc import Collection, Iterator, Sequence
from types import CodeType
from typing import Any

import torch

from pglife._resume import state
from pglife._resume.loop import call_site, kept_variables, rank_state
from pglife._resume.loop.call_site import Site
from pglife._resume.reach import sums
from pglife._resume.reach.attributes import namespace_in
from pglife._resume.reach.instructions import ATTRIBUTE, LOAD
from pglife._resume.reach.ownership import Ownership
from pglife._resume.reach.sums import Name
from pglife._resume.reach.variables import UNBOUND
from pglife._resume.values import anatomy, holders, nodes
from pglife._resume.values.objects import ObjectTable

_RESETS = "reset", "zero_", "clear"
_DEEPEST = 4  # A part is looked for inside this many containers and instances.
_SEQUENCES = list, tuple, set, collections.deque


class Search:
    """A search of one loop's objects and variables, after a record has been loaded into them.

    ``codes`` is what the stage is known to reach. ``is_over`` means that no step is left.
    """

    def __init__(
        self,
        outer: Sequence[Site],
        inner: Sequence[Site],
        ownership: Ownership,
        codes: Collection[CodeType],
        *,
        is_over: bool,
    ) -> None:
        self._outer = outer
        self._inner = inner
        self._ownership = ownership
        self._is_over = is_over
        # The code that has called the stage may reduce its result.
        frames = (each for each in call_site.outwards() if ownership.has_namespace(each.f_globals))
        self._running = list(map(namespace_in, frames))
        self._sums = sums.Sums([*codes, *sums.code_reached_by(self._running, ownership)])

    def objects(self, objects: ObjectTable, excused: Collection[object]) -> Iterator[str]:
        """Yield the title of each object from before the loop that holds a part."""
        variables = self._variables_by_id()
        roots = {
            path.removesuffix(".__dict__"): id(node.value) for path, node in objects.nodes.items()
        }
        for path, node in objects.nodes.items():
            if path in excused or not node.has_changed():
                continue
            above = [path[: each.start()] for each in re.finditer(r"[.\[]|$", path)]
            held_by = [each for root in above for each in variables.get(roots.get(root, 0), ())]
            names = {*re.findall(r"\w+", path), *held_by}
            changed = node.value
            if isinstance(node, nodes.Shallow) and not holders.is_metric(changed):
                change = node.change()
                changed = change[0] if isinstance(node, nodes.Entries) else change[1]
            if self._holds_part(changed, names) and not any(map(self._is_reset_first, held_by)):
                yield state.title_of(path)

    def variables(self, known: Collection[int], excused: Collection[object]) -> Iterator[str]:
        """Yield each variable that holds a part. ``known`` are the ids of the loop's objects."""
        for where, site in kept_variables.frames(self._outer, self._inner):
            code = site.frame.f_code
            is_outer = where.startswith("outer")
            stored = site.flow.stored(site.body if is_outer else site.flow.whole)
            for name in sorted(stored):
                value = site.variable(name).read()
                if (where, name) in excused or id(value) in known:
                    continue
                own = sums.variable(code, name)
                is_read = self._is_read(site, name) and not self._is_reset_first(own)
                if is_read and self._holds_part(value, {own}):
                    yield name

    def _variables_by_id(self) -> dict[int, list[Name]]:
        """Return the variables of the running code, by the ids of their values."""
        found = collections.defaultdict[int, list[Name]](list)
        for namespace in self._running:
            code = namespace.code
            for name in {*code.co_varnames, *code.co_cellvars, *code.co_freevars, *code.co_names}:
                if (value := namespace.read(name)) is not UNBOUND and value is not None:
                    found[id(value)].append(sums.variable(code, name))
        return found

    def _is_read(self, site: Site, name: str) -> bool:
        """Return whether the code may read the variable before it assigns to it."""
        if self._inner and site is self._outer[0]:
            return name in self._inner[0].needed()
        if site in self._inner:
            return name in site.needed()
        return rank_state.is_read_after_step(site, name, is_over=self._is_over)

    def _is_reset_first(self, name: Name) -> bool:
        """Return whether the loop's frame resets this variable's object before any other use."""
        site = self._inner[0] if self._inner else self._outer[0]
        flow = site.flow
        text = name if isinstance(name, str) else name[1]
        if (
            self._is_over
            or name != sums.variable(flow.code, text)
            or text in flow.read_by_functions
        ):
            return False
        listed = flow.instructions
        uses = {i for i, each in enumerate(listed) if (each.name, each.value) == (LOAD, text)}
        resets = {
            i for i in uses if listed[i + 1].name == ATTRIBUTE and listed[i + 1].value in _RESETS
        }
        # Between outer steps, the next step comes before the code after the loop.
        within = flow.whole if self._inner else site.body
        ahead = flow.after(site.head, within - resets)
        is_certain = bool(self._inner) or site.head not in ahead
        return bool(resets) and is_certain and uses.isdisjoint(ahead)

    def _holds_part(self, value: Any, names: set[Name], depth: int = _DEEPEST) -> bool:
        """Return whether a value with these names is, or holds, a part that is not zero."""
        if holders.is_metric(value):
            return bool(value.sync_on_compute and value.update_called)
        if isinstance(value, torch.Tensor) or anatomy.is_array(value):
            is_weight = isinstance(value, torch.nn.Parameter)
            return not is_weight and self._sums.is_part(names) and bool((value != 0).any())
        if isinstance(value, _SEQUENCES) and self._sums.is_part(names):
            return any(type(each) not in (int, float) or each for each in value)
        entries = self._entries_of(value)
        if entries is None:
            is_number = hasattr(type(value), "__float__")
            return is_number and self._sums.is_part(names) and bool(value)
        return depth > 0 and any(
            self._holds_part(each, names | {key} if isinstance(key, str) else names, depth - 1)
            for key, each in entries
        )

    def _entries_of(self, value: Any) -> list[tuple[object, object]] | None:
        """Return the keys and values in a container, a model or an instance of the user's."""
        if isinstance(value, torch.nn.Module):
            return [*value.named_buffers(recurse=False), *value.named_children()]
        if isinstance(value, dict):
            return list(value.items())
        if isinstance(value, _SEQUENCES):
            return list(enumerate(value))
        kind = type(value)
        if self._ownership.has_class(kind) or kind.__module__ in ("types", "argparse"):
            return list(anatomy.attributes_of(value).items())
        return None
