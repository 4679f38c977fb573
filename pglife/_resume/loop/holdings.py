"""What a loop keeps: the objects that it reaches and changes, and the variables that it rebinds."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import attrs
import torch

from pglife._errors import UsageError
from pglife._resume import format1, snapshot, state
from pglife._resume.body import Body
from pglife._resume.inputs import files, kinds
from pglife._resume.inputs.kinds import Input, Inputs
from pglife._resume.loop import call_site, kept_variables, outputs, replayable, settings
from pglife._resume.loop.call_site import Site
from pglife._resume.loop.cursor import Cursor
from pglife._resume.reach.attributes import namespace_in
from pglife._resume.reach.flow import flow_of
from pglife._resume.reach.variables import UNBOUND
from pglife._resume.reading import Reader
from pglife._resume.state import Saver, Taken
from pglife._resume.values import holders, nodes, timers, worker_state
from pglife._resume.values.anatomy import ATOMS
from pglife._resume.values.digest import hashed
from pglife._resume.values.models import Model
from pglife._resume.values.objects import EXCUSED
from pglife._text import shown

_NAMED, _OF_STEP, _FILE = "keep.", "step.", "file."  # These begin the names of items.


def checked(keep: object) -> dict[str, object]:
    if keep is True:
        return {}
    if not isinstance(keep, Mapping) or not all(isinstance(name, str) for name in keep):
        raise UsageError(
            f"keep={shown(keep)} is neither True nor a dict with names. Give keep=True, or a dict "
            "such as {'model': model}."
        )
    return dict(keep)


class Holdings:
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
        self._survey = survey = body.new_survey(only_data=True)
        self._objects = survey.objects
        with body.contents.unchanging():
            order = sorted(named, key=lambda name: not isinstance(named[name], torch.nn.Module))
            for name in order:
                survey.add_value(_NAMED + name, named[name])
            with self._objects.within(EXCUSED):  # A replay brings an iterator back to its place.
                survey.add_value("the loop's iterable", iterable)
            for site in sites:
                survey.add_code(
                    namespace_in(site.frame), site.body, site.flow.live(site.head, site.body)
                )
            survey.finish()
        survey.close()
        self._entered, self._texts = body.before(self._regions())
        self._texts |= survey.named
        self._unseeded = body.unseeded_weights()
        given = (
            node.value for path, node in self._objects.nodes.items() if path.startswith(_NAMED)
        )
        self._always = self._unseeded | {id(each) for each in given if _has_state(each)}
        self.settings = settings.of(self._objects, sites)
        first = sites[0]
        carried = first.flow.stored(first.body) & first.flow.live(first.head, first.body)
        self._carried = [name for name in sorted(carried) if not body.ignored.covers(name)]
        self._pinned: dict[str, object] = {}
        self._moved: dict[str, str] = {}
        # A load without weights keeps these, so that the full load puts the same objects back.
        self._changes: dict[Any, object] | None = None
        self._outputs = outputs.Outputs(body.files.watch, survey.open_files)

    def close(self) -> None:
        self.sites = ()
        self._pinned = {}
        self._changes = None

    def _regions(self) -> dict[Any, Any]:
        """What comes after the loop cannot change what the loop does."""
        regions = {}
        for frame in call_site.outwards():
            flow = flow_of(frame.f_code)
            site = next((each for each in self.sites if each.frame is frame), None)
            last = site.body if site else [flow.index_at(frame.f_lasti)]
            regions[frame.f_code] = flow.up_to(last, flow.whole)
        return regions

    @property
    def paths(self) -> Collection[str]:
        return self._objects.nodes.keys()

    def kept(self) -> list[object]:
        """Return the objects with a state that were named, and all generators."""
        found = [
            node.value for node in self._objects.nodes.values() if isinstance(node, nodes.Whole)
        ]
        return [each for each in found if id(each) in self._always or holders.is_generator(each)]

    def generators(self) -> list[holders.Holder]:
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
        found = self._survey.inputs.items()
        return {
            name: attrs.evolve(each, at_loop=each.kind != kinds.CODE)
            for name, each in found
            if name not in self._body.inputs or each.kind in (kinds.WEIGHTS, kinds.VALUE)
        }

    def inputs(self) -> Inputs:
        return _joined(self._entered, self._made())

    def noted(self, taken: Taken, held: kept_variables.Found, *, is_over: bool) -> Inputs:
        rebound = [name for _, name in held.values]
        entry = self._body.survey
        changed = [*taken.paths, *rebound]
        outliving = [path for path, node in entry.objects.nodes.items() if node.has_changed()]
        found = _joined(
            entry.noted(self._entered, [*outliving, *rebound], self._unseeded),
            self._survey.noted(self._made(), changed, self._unseeded),
        )
        found |= {f"the lack of {each}": Input(kinds.DROPPED, "", each) for each in held.dropped}
        for path, problem in taken.problems.items():
            text = (
                f"its loop has changed {state.title_of(path)}, which could not be kept: {problem}"
            )
            found[f"the loss of {path}"] = Input(kinds.REFUSAL, "", text)
        found |= taken.inputs() | self._body.file_inputs(
            self._texts, [self._survey], is_over=is_over
        )
        for name in taken.items:
            if name.startswith(_FILE):  # The record itself answers for this file.
                found |= files.as_appended(name.removeprefix(_FILE))
        return found

    def numbers(self) -> dict[str, object]:
        """Return the numbers that the loop carries from step to step, such as a count."""
        values = {name: self.sites[0].variable(name).read() for name in self._carried}
        found = {name: each for name, each in values.items() if type(each) in (int, float, bool)}
        return {name: each for name, each in found.items() if not timers.is_reading(each)}

    # Saving

    def take(
        self,
        context: snapshot.Context,
        inner: Sequence[Site],
        sources: Sequence[object],
        *,
        is_trial: bool = False,
    ) -> tuple[Taken, kept_variables.Found]:
        """``sources`` are the iterables of the loops that are running, the innermost last."""
        known = self._objects.known()
        ids = set(map(id, known.values()))
        source = sources[-1] if inner else None
        found = kept_variables.find(self.sites, inner, self._body.ignored, ids, source)
        saver = Saver(self._objects, context, is_trial=is_trial)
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
        for name, value in found.in_place.items():
            kind = holders.kind_of_holder(value)
            assert kind
            saver.add_holder(_OF_STEP + name, name.rpartition(" ")[2], kind(value))
        saver.add_changes(found.values, known, found.values.keys() - found.needed)
        taken = saver.taken
        states, problems = self._outputs.take(self._handles(inner), is_trial=is_trial)
        taken.problems |= problems
        for name, each in states.items():
            taken.items[_FILE + name] = saver.take(_FILE + name, each, {})
        taken.problems |= found.problems
        for path, node in self._objects.nodes.items():
            if not (isinstance(node, Model) and node.value is not None and path in taken.paths):
                continue
            if (part := node.altered_part(only_names=True)) is not None:
                taken.problems[path] = f"its part {shown(part)} has been added or replaced"
        for name, value in self._named.items() if not is_trial else ():
            if type(value) not in ATOMS and not _has_state(value):
                taken.items[_NAMED + name] = saver.take(_NAMED + name, self._likeness(value), {})
        return taken, found

    def _handles(self, inner: Sequence[Site]) -> dict[str, Any]:
        values = *self._objects.fixed().values(), *kept_variables.values_in(self.sites, inner)
        return outputs.handles_among(values)

    def is_replayable(self, source: Any, context: snapshot.Context) -> bool:
        return replayable.is_replayable(source, self._objects, self._body.ownership, context)

    def _likeness(self, value: Any, depth: int = 3) -> str:
        """With another number of ranks, what was named must have been the same on all."""
        if _has_state(value):
            return ""  # It has an item of its own.
        if depth and type(value) in (dict, list, tuple) and len(value) <= 100:
            return hashed([(k, self._likeness(e, depth - 1)) for k, e in holders.entries_of(value)])
        return self.digest(value)

    def digest(self, value: object) -> str:
        try:
            return self._objects.digest(value)
        except Exception:
            return kinds.UNREADABLE

    # Loading

    def require_portable(self, reader: Reader) -> None:
        for name in reader.record.items:
            if name.removeprefix(state.WHOLE).startswith(_NAMED):
                reader.require_alike(name)

    def load(
        self,
        reader: Reader,
        inner: Sequence[Site],
        but: tuple[object, ...],
        *,
        weights: bool = True,
    ) -> None:
        """Without ``weights``, models and optimizers stay as they are."""
        if reader.record.has_format_1:
            names = reader.names_under(_NAMED)
            found = {name: self.sites[0].variable(name).read() for name in names}
            found = {name: each for name, each in found.items() if each is not UNBOUND}
            if weights:
                format1.restore(reader, _NAMED, found | self._named, but)
            return
        # One load may drop an object to which the record refers in the next.
        self._pinned |= self._objects.known()
        light = {"generator", "tensor", "array", "long container"}
        state.restore_wholes(reader, self._objects, None if weights else light)
        if inner and weights:
            made = kept_variables.in_place(self.sites, inner, reader.names_under(_OF_STEP))
            pairs = ((name, holders.kind_of_holder(each), each) for name, each in made.items())
            reader.restore(_OF_STEP, {n: kind(e) for n, kind, e in pairs if kind}, self._pinned)
        changes = (
            self._changes or reader.load(state.CHANGES, self._pinned | self._objects.known()) or {}
        )
        self._changes = None if weights else changes
        files.move_texts(changes, self._moved)
        state.apply_changes(changes, self._objects, adds=False)
        kept_variables.write(self.sites, inner, changes)

    def follow(self, saved: Inputs) -> None:
        """Note where the output folder of a record's run is in this run."""
        self._moved = files.moves(saved, self.inputs())

    def saved_iterable(self, given: object) -> object:
        """After a load without weights, return the inner loop's iterable as it was saved."""
        return (self._changes or {}).get(kept_variables.ITERABLE, given)

    def load_files(self, reader: Reader, inner: Sequence[Site], *, cuts: bool) -> None:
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

    def unpin(self) -> None:
        self._pinned = {}

    def prevail(self, then: settings.Settings) -> None:
        settings.prevail(self._objects, self.sites[0], then, self.settings)


def _has_state(value: object) -> bool:
    return not inspect.isclass(value) and holders.kind_of_holder(value) is not None


def _joined(entered: Inputs, made: Inputs) -> Inputs:
    """A value may count both as the stage began and as its loop began."""
    return entered | {f"{name} " if name in entered else name: each for name, each in made.items()}
