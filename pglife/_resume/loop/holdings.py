"""What a loop keeps: the objects that it reaches and changes, and the variables that it rebinds.

``Holdings`` takes an inventory as the loop begins. From that it gives the loop's inputs, takes a
snapshot for each record, and loads a record back into the same objects.
"""

import functools
import inspect
from collections.abc import Collection, Mapping, Sequence
from types import CodeType
from typing import Any

import attrs
import torch

from pglife._errors import UsageError
from pglife._resume import format1, snapshot, state
from pglife._resume.body import Body
from pglife._resume.exits import signal_flags
from pglife._resume.exits.loop_exits import LoopExits
from pglife._resume.inputs import files, kinds
from pglife._resume.inputs.kinds import Input, Inputs
from pglife._resume.loop import (
    call_site,
    kept_variables,
    outputs,
    partial_sums,
    rank_state,
    rates,
    replayable,
    settings,
)
from pglife._resume.loop.call_site import Site
from pglife._resume.loop.cursor import Cursor
from pglife._resume.reach.attributes import namespace_in
from pglife._resume.reach.flow import Region, flow_of
from pglife._resume.reach.variables import UNBOUND
from pglife._resume.reading import Reader
from pglife._resume.state import Saver, Taken
from pglife._resume.values import holders, nodes, timers, worker_state
from pglife._resume.values.anatomy import ATOMS
from pglife._resume.values.digest import hashed
from pglife._resume.values.models import Model
from pglife._resume.values.objects import Coverage
from pglife._text import shown

# These prefixes begin the names of a record's items.
_NAMED = "keep."  # an object that was named in a dict for `keep`
_OF_STEP = "step."  # an object that the top of the step makes, and that is loaded in place
_FILE = "file."  # a file that the loop writes piece by piece

# A load without weights restores only the holders of these kinds.
_LIGHT_KINDS = frozenset(["generator", "tensor", "array", "long container"])


def checked(keep: object) -> dict[str, object]:
    """Return the objects that ``keep`` names. Raise unless it is True or a dict with names."""
    if keep is True:
        return {}
    if not isinstance(keep, Mapping) or not all(isinstance(name, str) for name in keep):
        raise UsageError(
            f"keep={shown(keep)} is neither True nor a dict with names. Give keep=True, or a dict "
            "such as {'model': model}."
        )
    return dict(keep)


class Holdings:
    """The objects, variables and files of one ``keep`` loop.

    ``sites`` are the frames that take the outer loop's items. Where a method takes ``inner``, those
    are the frames down to the inner loop, and there are none between outer steps.
    """

    def __init__(
        self,
        body: Body,
        named: dict[str, object],
        iterable: object,
        sites: Sequence[Site],
        devices: Sequence[torch.device],
    ) -> None:
        self._devices = devices
        self._body = body
        self._named = named
        self.sites = sites
        self._ignored = body.ignored.with_flags(body.requests.begin_loop(sites[0].frame.f_code))
        inventory = body.new_inventory(self._ignored)
        inventory.installed = body.inventory.installed
        self._inventory = inventory
        self._objects = inventory.objects
        self._fill_inventory(iterable)
        self._flags = signal_flags.Writes(functools.partial(nodes.entries_of, self._objects.nodes))
        # These are the stage's inputs and strings, without those that only later code reaches.
        self._entered, self._texts = body.before(self._regions())
        self._texts |= inventory.named
        self._unseeded = body.unseeded_weights()
        given = (
            node.value for path, node in self._objects.nodes.items() if path.startswith(_NAMED)
        )
        # The objects with these ids are saved whether or not they have changed.
        self._always = self._unseeded | {id(each) for each in given if _has_state(each)}
        self.settings = settings.of(self._objects, sites)
        first = sites[0]
        carried = first.flow.stored(first.body) & first.flow.live(first.head, first.body)
        self._carried = [name for name in sorted(carried) if not self._ignored.covers(name)]
        self._pinned: dict[str, object] = {}  # the objects that are held from one load to the next
        self._moved: dict[str, str] = {}  # this run's output folder for each of the record's
        # A load without weights holds these, so that the full load puts the same objects back.
        self._changes: dict[Any, object] | None = None
        self.differences = rank_state.Differences()  # between the ranks of a resized record
        self.shares: list[str] = []  # the variables whose size has changed with the ranks
        self._outputs = outputs.Outputs(body.files.activity, inventory.open_files)

    def _fill_inventory(self, iterable: object) -> None:
        """Add the named objects with the models first, the iterable, and the loop's code."""
        inventory = self._inventory
        named = self._named
        with self._body.contents.unchanging():
            for name in sorted(named, key=lambda n: not isinstance(named[n], torch.nn.Module)):
                inventory.add_value(_NAMED + name, named[name])
            # A replay brings an iterator back to its place.
            with self._objects.within(Coverage.EXCUSED):
                inventory.add_value("the loop's iterable", iterable)
            for site in self.sites:
                live = site.flow.live(site.head, site.body)
                inventory.add_code(namespace_in(site.frame), site.body, live)
            inventory.finish()
        inventory.close()

    def close(self) -> None:
        """Drop the references to the user's frames and objects."""
        self.sites = ()
        self._pinned = {}
        self._changes = None

    def _regions(self) -> dict[CodeType, Region]:
        """Return, for each running code, the part that may run before the loop or in it.

        What comes after the loop cannot change what the loop does.
        """
        regions = {}
        for frame in call_site.outwards():
            flow = flow_of(frame.f_code)
            site = next((each for each in self.sites if each.frame is frame), None)
            last = site.body if site else [flow.index_at(frame.f_lasti)]
            regions[frame.f_code] = flow.up_to(last, flow.whole)
        return regions

    def exits(self) -> LoopExits:
        """Return a new follower of the requests that may end the loop."""
        return LoopExits(self._body.requests, self.sites[0], self._inventory.regions, self._objects)

    @property
    def paths(self) -> Collection[str]:
        """Return the paths of the objects into which a record could be loaded."""
        return self._objects.nodes.keys()

    def kept(self) -> list[object]:
        """Return the objects with a state that were named, and all generators."""
        found = [
            node.value for node in self._objects.nodes.values() if isinstance(node, nodes.Whole)
        ]
        return [each for each in found if id(each) in self._always or holders.is_generator(each)]

    def generators(self) -> list[holders.Holder]:
        """Return a holder for each random generator that the loop reaches."""
        found = filter(holders.is_generator, self.kept())
        return [kind(each) for each in found if (kind := holders.kind_of_holder(each))]

    def cursor(self, iterable: Any) -> Cursor:
        return Cursor(iterable, self.kept(), self._devices, self.digest)

    def models(self) -> list[torch.nn.Module]:
        found = (node.value for node in self._objects.nodes.values() if isinstance(node, Model))
        return [each for each in found if each is not None]

    # Inputs

    def _made(self) -> Inputs:
        """Return the values that the stage's code has made, such as a split of the data."""
        found = self._inventory.inputs.items()
        return {
            name: attrs.evolve(each, at_loop=each.kind != kinds.CODE)
            for name, each in found
            if name not in self._body.inputs or each.kind in (kinds.WEIGHTS, kinds.VALUE)
        }

    def inputs(self) -> Inputs:
        """Return this run's inputs of the loop, for comparing with a record's."""
        return _joined(self._entered, self._made())

    def noted(self, taken: Taken, held: kept_variables.KeptVariables, *, is_over: bool) -> Inputs:
        """Return the inputs that a record with this snapshot notes."""
        rebound = [name for _, name in held.values]
        entry = self._body.inventory  # the inventory from the stage's entry
        changed = [*taken.paths, *rebound]
        outliving = [path for path, node in entry.objects.nodes.items() if node.has_changed()]
        found = _joined(
            entry.noted(self._entered, [*outliving, *rebound], self._unseeded),
            self._inventory.noted(self._made(), changed, self._unseeded),
        )
        found |= {f"the lack of {each}": Input(kinds.DROPPED, "", each) for each in held.dropped}
        for path, problem in taken.problems.items():
            text = (
                f"its loop has changed {state.title_of(path)}, which could not be kept: {problem}"
            )
            found[f"the loss of {path}"] = Input(kinds.REFUSAL, "", text)
        found |= taken.inputs() | self._body.file_inputs(
            self._texts, [self._inventory], is_over=is_over
        )
        for name in taken.items:
            if name.startswith(_FILE):  # The record itself answers for this file.
                found |= files.as_appended(name.removeprefix(_FILE))
        return found

    def numbers(self) -> dict[str, object]:
        """Return the numbers that the loop carries from step to step, such as a count."""
        values = {name: self.sites[0].variable(name).read() for name in self._carried}
        found = {name: each for name, each in values.items() if type(each) in (int, float, bool)}
        return {name: each for name, each in found.items() if not timers.is_time_of_this_run(each)}

    # Saving

    def take(
        self,
        context: snapshot.SnapshotContext,
        inner: Sequence[Site],
        sources: Sequence[object],
        *,
        is_trial: bool = False,
    ) -> tuple[Taken, kept_variables.KeptVariables]:
        """Snapshot the loop's objects, variables and files. A trial only finds the problems.

        ``sources`` are the iterables of the loops that are running, the innermost last.
        """
        known = self._objects.known()
        ids = set(map(id, known.values()))
        source = sources[-1] if inner else None
        found = kept_variables.find(self.sites, inner, self._ignored, ids, source)
        saver = Saver(self._objects, context, is_trial=is_trial)
        self._save_wholes(saver, sources, is_trial=is_trial)
        for name, value in found.in_place.items():
            kind = holders.kind_of_holder(value)
            assert kind
            saver.add_holder(_OF_STEP + name, name.rpartition(" ")[2], kind(value))
        saver.add_changes(found.values, known, found.values.keys() - found.needed)
        self._save_files(saver, inner, is_trial=is_trial)
        saver.taken.problems |= found.problems
        self._note_altered_models(saver.taken)
        if not is_trial:
            self._save_digests_of_named(saver)
        return saver.taken, found

    def _save_wholes(self, saver: Saver, sources: Sequence[object], *, is_trial: bool) -> None:
        """Save the models, optimizers and other objects that are saved in one piece."""
        # To ask a loader for its state would start it, and the cursor saves that of a source.
        # The loader inside one of Accelerate's has to start from its beginning, for the replay.
        own = [*sources, *map(worker_state.loader_in, sources)]
        never = {id(e) for e in own if holders.is_stateful(e) or worker_state.is_persistent(e)}
        loaders = {
            id(e)
            for e in self.kept()
            if hasattr(type(e), "__iter__") and not isinstance(e, torch.nn.Module | torch.Tensor)
        }
        saver.add_wholes(self._always - loaders if is_trial else self._always, never)

    def _save_files(self, saver: Saver, inner: Sequence[Site], *, is_trial: bool) -> None:
        states, problems = self._outputs.take(self._handles(inner), is_trial=is_trial)
        saver.taken.problems |= problems
        for name, each in states.items():
            saver.taken.items[_FILE + name] = saver.take(_FILE + name, each, {})

    def _note_altered_models(self, taken: Taken) -> None:
        """Note a problem for each saved model that now has other layers than a later run's."""
        for path, node in self._objects.nodes.items():
            if not (isinstance(node, Model) and node.value is not None and path in taken.paths):
                continue
            if (part := node.altered_part(only_names=True)) is not None:
                taken.problems[path] = f"its part {shown(part)} has been added or replaced"

    def _save_digests_of_named(self, saver: Saver) -> None:
        """Save a digest of each named value that has no holder, for ``require_portable``."""
        for name, value in self._named.items():
            if type(value) not in ATOMS and not _has_state(value):
                digest = self._digest_without_state(value)
                saver.taken.items[_NAMED + name] = saver.take(_NAMED + name, digest, {})

    def _handles(self, inner: Sequence[Site]) -> dict[str, Any]:
        """Return the files that the loop has open for writing, by their names."""
        values = *self._objects.fixed().values(), *kept_variables.values_in(self.sites, inner)
        return outputs.handles_among(values)

    def is_replayable(self, source: Any, context: snapshot.SnapshotContext) -> bool:
        return replayable.is_replayable(source, self._objects, self._body.ownership, context)

    def _digest_without_state(self, value: Any, depth: int = 3) -> str:
        """Return a digest of a value that leaves out the objects with a state inside it."""
        if _has_state(value):
            return ""  # It has an item of its own.
        if depth and type(value) in (dict, list, tuple) and len(value) <= 100:
            return hashed(
                [
                    (k, self._digest_without_state(e, depth - 1))
                    for k, e in holders.entries_of(value)
                ]
            )
        return self.digest(value)

    def digest(self, value: object) -> str:
        """Return a digest of any value, without raising."""
        try:
            return self._objects.digest(value)
        except Exception:
            return kinds.UNREADABLE

    # Loading

    def require_portable(self, reader: Reader) -> None:
        """Raise if the number of ranks has changed, and a named object differed between them."""
        for name in reader.record.items:
            if name.removeprefix(state.WHOLE).startswith(_NAMED):
                reader.require_alike(name)

    def compare_ranks(self, reader: Reader, size: int) -> str:
        """Return this member's share of what differed between a record's ranks, for merging."""
        return rank_state.compare_share(reader, size, self._objects, self.sites)

    def shared_generators(self, reader: Reader) -> bool:
        """Return whether each saved generator had the same state on all ranks."""
        found = (p for p, node in self._objects.nodes.items() if holders.is_generator(node.value))
        names = (state.WHOLE + path for path in found)
        return all(reader.is_alike(name) for name in names if name in reader.record.items)

    def objects_by_rank(self, reader: Reader) -> list[str]:
        """Return the objects from before the loop of which each rank had a state of its own."""
        return list(rank_state.objects_that_differ(reader, self._objects, self.differences))

    def variables_by_rank(
        self, reader: Reader, inner: Sequence[Site], *, is_over: bool = False
    ) -> list[str]:
        """Return the variables that the loop carries on, and of which each rank had its own."""
        made = kept_variables.in_place(self.sites, inner, reader.names_under(_OF_STEP))
        return [
            *rank_state.variables_that_differ(self.sites, inner, self.differences, is_over=is_over),
            *(
                name.rpartition(" ")[2]
                for name, value in made.items()
                if rank_state.differs(reader, _OF_STEP + name, value)
            ),
        ]

    def parts_of_sums(self, inner: Sequence[Site], *, is_over: bool) -> list[str]:
        """After a load, return what may hold this rank's part of a sum over the ranks."""
        body = self._body
        codes = [*body.inventory.regions, *self._inventory.regions]
        search = partial_sums.Search(self.sites, inner, body.ownership, codes, is_over=is_over)
        excused = self.differences.of_first_rank  # No other rank has got a copy of these.
        known = set(map(id, self._objects.known().values()))
        variables = search.variables(known, excused)
        return [
            *search.objects(self._objects, excused),
            *(each for each in variables if not body.ignored.covers(each)),
        ]

    def _for_these_ranks(
        self, reader: Reader, inner: Sequence[Site], changes: dict[Any, object]
    ) -> dict[Any, object]:
        """Return the first rank's changes, without those that are not for this rank."""
        self.shares = rank_state.shares_of_the_top(self.sites, inner, changes)
        left_out = rank_state.following_the_ranks(self.sites, inner, self.differences, changes)
        if reader.member:
            left_out |= self.differences.of_first_rank
        return {key: each for key, each in changes.items() if key not in left_out}

    def load(
        self,
        reader: Reader,
        inner: Sequence[Site],
        but: tuple[object, ...],
        *,
        weights: bool = True,
    ) -> None:
        """Load the record into the loop's objects and variables.

        Without ``weights``, models and optimizers stay as they are. ``but`` are the objects that a
        cursor has restored, and that a record of format 1 must leave alone.
        """
        if reader.record.has_format_1:
            names = reader.names_under(_NAMED)
            found = {name: self.sites[0].variable(name).read() for name in names}
            found = {name: each for name, each in found.items() if each is not UNBOUND}
            if weights:
                format1.restore(reader, _NAMED, found | self._named, but)
            return
        # One load may drop an object to which the record refers in the next.
        self._pinned |= self._objects.known()
        state.restore_wholes(reader, self._objects, None if weights else _LIGHT_KINDS)
        if inner and weights:
            self._load_objects_of_step(reader, inner)
        changes = self._changes
        if changes is None:
            changes = reader.load(state.CHANGES, self._pinned | self._objects.known()) or {}
            if reader.is_resized:
                changes = self._for_these_ranks(reader, inner, changes)
        self._changes = None if weights else changes
        state.apply_changes(changes, self._objects, adds=False)
        kept_variables.write(self.sites, inner, changes)

    def _load_objects_of_step(self, reader: Reader, inner: Sequence[Site]) -> None:
        """Load the objects with a state that the top of the step has just made again."""
        made = kept_variables.in_place(self.sites, inner, reader.names_under(_OF_STEP))
        found = {}
        for name, value in made.items():
            if kind := holders.kind_of_holder(value):
                found[name] = kind(value)
        reader.restore(_OF_STEP, found, self._pinned)

    def follow(self, saved: Inputs) -> None:
        """Note where the output folder of a record's run is in this run."""
        self._moved = files.moves(saved, self.inputs())

    def saved_iterable(self, given: object) -> object:
        """After a load without weights, return the inner loop's iterable as it was saved."""
        return (self._changes or {}).get(kept_variables.ITERABLE, given)

    def load_files(self, reader: Reader, inner: Sequence[Site], *, cuts: bool) -> None:
        """Put the loop's files back as they were saved. With ``cuts``, remove later appends."""
        if reader.is_resized and reader.member:
            return
        states = {each: reader.load(_FILE + each) for each in reader.names_under(_FILE)}
        writers = {each: [row[0] for row in reader.record.items[_FILE + each]] for each in states}
        # With several writers, no one size is the right one.
        own = [name for name, each in writers.items() if each == [str(reader.member)]]
        handles = self._handles(inner)
        if inner:
            self._outputs.undo_appends(handles)
        self._outputs.restore(states, handles, self._moved, own, cuts=cuts and not inner)

    def settle_loaders(self, reader: Reader, but: tuple[object, ...]) -> None:
        """Have each stateful loader take in its loaded state, before the random state is loaded.

        torchdata's would do so as its next pass begins, and draw one seed more than the first run.
        """
        for path, node in self._objects.nodes.items():
            value = node.value
            is_loader = isinstance(value, torch.utils.data.DataLoader) and holders.is_stateful(
                value
            )
            is_saved = state.WHOLE + path in reader.record.items
            if is_loader and is_saved and not any(value is each for each in but):
                value.state_dict()

    def unpin(self) -> None:
        """Drop the objects that were held for a second load, once it is clear that none follows."""
        self._pinned = {}

    def rate_schedules(self) -> list[rates.RateSchedule]:
        """Return the loop's schedulers as this run has made them. Call this before a load."""
        return rates.schedules_in(self._objects)

    def apply_changed_settings(self, then: settings.Settings) -> None:
        """Put back the settings that the user has changed since the run that had ``then``."""
        settings.apply_changed_settings(self._objects, self.sites[0], then, self.settings)


def _has_state(value: object) -> bool:
    return not inspect.isclass(value) and holders.kind_of_holder(value) is not None


def _joined(entered: Inputs, made: Inputs) -> Inputs:
    """Join the inputs from the stage's entry and from the loop's start.

    A value may be among both. The name of the second then gets a trailing space.
    """
    return entered | {f"{name} " if name in entered else name: each for name, each in made.items()}
