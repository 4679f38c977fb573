"""Saving what code has changed among the objects in an inventory, and putting it back.

An object is saved in one of two ways. A model, an optimizer or an array is saved *whole*, as an
item of its own. Of containers and plain instances only the changed entries are saved, all in one
item. ``Rollback`` holds copies of both in memory, for a retry.
"""

import contextlib
import copy
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch

from pglife._resume import snapshot, torch_settings
from pglife._resume.inputs import kinds
from pglife._resume.inputs.kinds import Input, Inputs
from pglife._resume.reading import Reader
from pglife._resume.values import holders, nodes, worker_state
from pglife._resume.values.anatomy import ATOMS
from pglife._resume.values.holders import Holder
from pglife._resume.values.models import Model
from pglife._resume.values.objects import ObjectTable
from pglife._resume.values.unchanged import Unchanged
from pglife._text import one_line, shown
from pglife._torch import tensors

# These name the items of a record.
WHOLE = "state."  # the prefix for an object that is saved whole
CHANGES = "changes"  # the changed entries of all other objects, and the loop's variables
UNCHANGED = "unchanged"  # their other entries, which only `pglife.load` reads
_GROUPS = "groups."  # the prefix for the parameters in each group of an optimizer


def title_of(path: str) -> str:
    """Return a node's path as a message shows it."""
    return one_line(path.removeprefix("keep.").removesuffix(".__dict__").removesuffix(" ="))


def is_random(item: str) -> bool:
    """Return whether the item is a random state: the rank's own, or that of a loader's workers."""
    return item.startswith("random.") or item.endswith(worker_state.SUFFIX)


def is_outcome(item: str) -> bool:
    """Return whether the item holds something that the stage has made.

    torch's settings may depend on the host, and those that matter are inputs of later stages.
    """
    return not is_random(item) and item not in (UNCHANGED, torch_settings.ITEM)


@attrs.define
class Taken:
    """The items of one member's snapshot, and what they could not hold."""

    items: dict[str, snapshot.Item] = attrs.field(factory=dict)
    divided: list[str] = attrs.field(factory=list)  # the items of which each rank has a part
    paths: list[str] = attrs.field(factory=list)  # the objects that the items hold
    problems: dict[str, str] = attrs.field(factory=dict)  # why an object is not held, by its path

    def inputs(self) -> Inputs:
        """Return inputs by which a later run checks that it still has each saved object."""
        return {f"the state of {each}": Input(kinds.STATE, "", each) for each in self.paths}


class Saver:
    """Builds one snapshot in ``taken``. A trial copies no tensor, and only finds the problems."""

    def __init__(
        self, objects: ObjectTable, context: snapshot.SnapshotContext, *, is_trial: bool = False
    ) -> None:
        self._objects = objects
        self._context = context
        self._is_trial = is_trial
        self.taken = Taken()

    def _wholes_to_save(
        self, always: Collection[int], never: Collection[int]
    ) -> dict[str, nodes.Whole]:
        found: dict[str, nodes.Whole] = {}
        for path, node in self._objects.nodes.items():
            if not isinstance(node, nodes.Whole) or node.value is None or id(node.value) in never:
                continue
            if self._is_trial and isinstance(node, worker_state.WorkersNode):
                continue
            if (id(node.value) in always and node.holder) or node.has_changed():
                found[path] = node
            elif isinstance(node, Model) and node.flags.has_changed():
                found[path] = node.flags
        return found

    def add_wholes(self, always: Collection[int], never: Collection[int] = ()) -> None:
        """Save each object that is saved whole and has changed.

        Changed or not, the objects whose ids are in ``always`` are saved, and those in ``never``
        are not. A model that is a part of another saved model is left to that one.
        """
        found = self._wholes_to_save(always, never)
        models = [each.value for each in found.values() if isinstance(each, Model)]
        inside = {id(each) for model in models for each in model.modules() if each is not model}
        for path, node in found.items():
            if not self._is_trial and worker_state.draw_unsaved(node.value, is_in_pass=False):
                self.taken.problems[path] = worker_state.UNSAVED
            if node.holder and id(node.value) not in inside:
                self.add_holder(WHOLE + path, path, node.holder(node.value))
                self.taken.paths.append(path)
                self._add_groups(path, node.value)
            elif not (node.holder or node.is_excused):
                kind = type(node.value)
                verb = "moves on" if hasattr(kind, "__next__") else "has changed"
                self.taken.problems[path] = f"it is a {kind.__name__} that {verb}"

    def _add_groups(self, path: str, value: object) -> None:
        """Save which parameters an optimizer's groups have, since a loop may add groups."""
        if isinstance(value, torch.optim.Optimizer) and len(value.param_groups) > 1:
            known = self._objects.known()
            ids = set(map(id, known.values()))
            groups = [each["params"] for each in value.param_groups]
            if all(id(each) in ids for group in groups for each in group):
                self.taken.items[_GROUPS + path] = self.take(_GROUPS + path, groups, known)

    def add_holder(self, name: str, path: str, holder: Holder) -> None:
        """Save a holder's state as the item ``name``, or note the problem under ``path``."""
        known = self._objects.known() if type(holder) is holders.Bulk else self._objects.fixed()
        try:
            state = holder.capture(self._context.roles)
        except Exception as error:
            self.taken.problems[path] = f"its state cannot be taken ({shown(error)})"
            return
        try:
            self.taken.items[name] = self.take(name, state, known)
            if holder.is_divided:
                self.taken.divided.append(name)
        except snapshot.Unpicklable as error:
            self.taken.problems[path] = f"its state cannot be pickled ({error.why})"

    def add_changes(
        self,
        variables: Mapping[Any, object],
        known: Mapping[str, object],
        optional: Collection[object] = (),
    ) -> None:
        """Save the changed entries of containers and instances, and these variables.

        One pickle holds them all, so that what was one object comes back as one. The ``optional``
        variables are left out if they cannot be pickled.
        """
        shallow = {p: n for p, n in self._objects.nodes.items() if isinstance(n, nodes.Shallow)}
        changes: dict[Any, object] = {}
        for path, node in shallow.items():
            if node.value is not None and (change := node.change()) is not None:
                changes[path] = change
        changes.update(variables)
        try:
            self.taken.items[CHANGES] = self.take(CHANGES, changes, known)
        except snapshot.Unpicklable:
            for key, why in list(self._unpicklable(changes, known)):
                del changes[key]
                if not (key in optional or (key in shallow and shallow[key].is_excused)):
                    path = key if key in shallow else key[1]
                    self.taken.problems[path] = f"it holds what cannot be pickled ({why})"
            self.taken.items[CHANGES] = self.take(CHANGES, changes, known)
        if not self._is_trial:
            self._add_unchanged({p: (n, changes[p]) for p, n in shallow.items() if p in changes})
        self.taken.paths += [path for path in changes if path in shallow]

    def _add_unchanged(self, changed: Mapping[str, tuple[nodes.Shallow, object]]) -> None:
        """Save the other entries of these nodes, each of which is given with its change."""
        wholes = {path: self._objects.nodes[path].value for path in self.taken.paths}
        unchanged = Unchanged(set(map(id, wholes.values())))
        found = {
            path: unchanged.of(path, node, change)
            for path, (node, change) in changed.items()
            if type(node) is not nodes.Binding
        }
        if found:
            with contextlib.suppress(snapshot.Unpicklable):  # A key may be of any class.
                self.taken.items[UNCHANGED] = self.take(UNCHANGED, found, wholes)

    def _unpicklable(
        self, changes: Mapping[Any, object], known: Mapping[str, object]
    ) -> Iterator[tuple[Any, str]]:
        """Yield the key of each change that cannot be pickled, with the reason."""
        context = snapshot.knowing(self._context, known)
        for key, each in changes.items():
            try:
                snapshot.take(CHANGES, each, context, copy=False)
            except snapshot.Unpicklable as error:
                yield key, error.why

    def take(self, name: str, value: object, known: Mapping[str, object]) -> snapshot.Item:
        """Snapshot a value, which refers to the ``known`` objects in place of copying them."""
        context = snapshot.knowing(self._context, known)
        return snapshot.take(name, value, context, copy=not self._is_trial)


def restore_wholes(
    reader: Reader, objects: ObjectTable, only: Collection[str] | None = None
) -> None:
    """Load the objects that were saved whole, or ``only`` those with these kinds of holders."""
    found = {}
    for path in reader.names_under(WHOLE):
        node = objects.nodes.get(path)
        if isinstance(node, nodes.Whole) and node.holder and node.value is not None:
            holder = node.holder(node.value)
            if reader.is_resized and isinstance(node, worker_state.WorkersNode):
                continue  # Every rank would get the first one's random numbers.
            if reader.member and reader.record.is_only_first_members(WHOLE + path):
                continue
            if only is None or holder.kind in only:
                found[path] = holder
    known = objects.known()
    for path in found.keys() & set(reader.names_under(_GROUPS)):
        optimizer = found[path].value
        for group in reader.load(_GROUPS + path, known)[len(optimizer.param_groups) :]:
            optimizer.add_param_group({"params": group})
    reader.restore(WHOLE, found, known)


def apply_changes(changes: Mapping[Any, object], objects: ObjectTable, *, adds: bool) -> None:
    """Write the saved entries into the containers and instances.

    With ``adds``, what this run has changed in them stays. Without, that is undone.
    """
    for path, node in objects.nodes.items():
        if not isinstance(node, nodes.Shallow) or node.value is None:
            continue
        if path in changes or not (adds or node.is_excused):
            node.apply(changes.get(path), adds=adds)


def parts_of_result(value: Any, path: str = "the result", depth: int = 3) -> dict[str, object]:
    """Return a result and the objects in it, by their paths.

    A stage may both return an object and store it in another, and it must come back as one.
    """
    if type(value) in ATOMS:
        return {}
    found = {path: value}
    if depth and type(value) in (dict, list, tuple) and len(value) <= 100:
        for index, (_, each) in enumerate(holders.entries_of(value)):
            found |= parts_of_result(each, f"{path}[{index}]", depth - 1)
    return found


class Rollback:
    """Copies, on the host, of the objects that outlive an attempt of a stage.

    They are taken as the ``keep`` loop first begins, so that a retry can start from there.
    """

    _LARGEST = 2**26  # A larger tensor that is not trained is taken for data, and is not copied.

    def __init__(self, objects: ObjectTable, random: Mapping[str, Any]) -> None:
        self.random = random
        self._nodes: list[tuple[str, nodes.Node, Any]] = []
        for path, first in objects.nodes.items():
            if first.value is not None:
                node = copy.copy(first)
                node.reset()
                self._nodes.append((path, node, self._copy_of(node)))

    def _copy_of(self, node: Any) -> Any:
        """Return what ``apply`` needs to restore the node's object, or None if it has no copy."""
        if isinstance(node, nodes.Shallow):
            return node.held()  # This holds the entries alive.
        value = node.value
        is_data = getattr(type(value), "nbytes", None) and not getattr(value, "requires_grad", 0)
        if not node.holder or (is_data and value.nbytes > self._LARGEST):
            return None
        if isinstance(node, worker_state.WorkersNode):
            with contextlib.suppress(worker_state.Unreachable):
                return worker_state.Workers(value).capture(holders.TensorRoles())
        if isinstance(value, torch.utils.data.DataLoader):
            return None  # To ask for its state would start it, and its loop begins it anew.
        state = node.holder(value).capture(holders.TensorRoles())
        if node.holder is holders.Bulk:
            return state
        found = [each for _, each in holders.tensors_in(state)]
        if any(map(tensors.is_sharded, found)):
            return None
        return copy.deepcopy(
            state, {id(each): each.detach().to("cpu", copy=True) for each in found}
        )

    def apply(self) -> Sequence[str]:
        """Restore the objects. Return the paths of those that have changed and have no copy."""
        lost = []
        for path, node, state in self._nodes:
            if node.value is None:
                continue
            if isinstance(node, nodes.Shallow):
                node.apply(None, adds=False)
            elif isinstance(node, nodes.Whole) and (isinstance(node, Model) or node.has_changed()):
                if state is not None and node.holder:
                    is_bulk = node.holder is holders.Bulk
                    node.holder(node.value).restore(state if is_bulk else copy.deepcopy(state))
                elif node.has_changed() and not isinstance(node.value, torch.utils.data.DataLoader):
                    lost.append(path)
        return lost
