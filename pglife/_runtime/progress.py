"""A stage's ``keep`` loop: when it saves, and how a later run finds its place again."""

import copy
import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from pglife._core import news, steps
from pglife._core.job import Job
from pglife._core.scope import Scope
from pglife._errors import UsageError
from pglife._resume import randomness, records, snapshot
from pglife._resume.cursor import Cursor, loaders_among
from pglife._resume.holders import Holder, Misfit, holder_of
from pglife._runtime.owned import innermost_stage
from pglife._runtime.resuming import Save, resuming_of
from pglife._text import shown
from pglife._torch import hidden

logger = logging.getLogger("pglife")

_PREFIX = "keep."
_BEFORE, _AFTER = -1, -2  # the places in a step that are outside its inner loop


class Progress:
    def __init__(self, job: Job, scope: Scope, keep: Any, save_every: float | None) -> None:
        """Checks the arguments. Nothing is loaded until the loop begins."""
        stage, resuming = shown(scope.plan.name), resuming_of(scope)
        if resuming is None:
            raise UsageError(
                f"lockstep() was given `keep`, but stage {stage} has no folder to keep it in. Give "
                "the stage `resume`, such as resume='runs/7'."
            )
        if resuming.loop:
            raise UsageError(
                f"stage {stage} already has a loop with `keep`, and a record holds one. Put `keep` "
                "on the outer loop, such as that over epochs, or give each loop a stage."
            )
        self._job, self._scope, self._resuming = job, scope, resuming
        self._devices, self._every = resuming.groups.devices, save_every or math.inf
        self.holders: Mapping[str, Holder] = _holders(keep)
        self._kept = [each.value for holder in self.holders.values() for each in holder.inner()]
        self._require_picklable()
        self.position = [0, _BEFORE]
        self.has_ended = self._has_warned = False
        self._outer: Cursor | None = None
        self._inner: Cursor | None = None  # while the step's first loop runs
        self._pending: dict[str, Any] | None = None  # a saved place in an inner loop, yet to reach
        self._top: dict[str, Any] = {}  # how things stood before this step's item was fetched
        self._random: dict[str, Any] = {}  # before the last fetch of either loop
        self._is_fetched = self._is_due = self._has_moved = self._carries_over = False
        # Whether this step has had a loop, and the last too. A loop that only some steps have may
        # depend on what is kept, and so not come again in the step that is run again.
        self._has_looped = self._nests = True
        self._left: Save | None = None
        self._orders: dict[int, list[str]] = {}
        resuming.loop = self

    def _require_picklable(self) -> None:
        """Now, and not at the first save. To ask a loader for its state would start it."""
        context = snapshot.Context(devices=self._devices, size=len(self._scope.plan.members))
        for name, holder in self.holders.items():
            if not any(e.kind == "object" and hasattr(e.value, "__iter__") for e in holder.inner()):
                _take(name, holder.capture(context.marks), context, copy=False)

    # Beginning, or going on

    def begin(self, iterable: Any) -> tuple[Cursor, Iterator[Any]]:
        job, scope, resuming = self._job, self._scope, self._resuming
        if self._outer or innermost_stage(job)[0] is not scope:
            raise UsageError(
                f"the loop with `keep` of stage {shown(scope.plan.name)} was begun a second time, "
                "or in a stage inside. Run it once, in its own stage, as the outer loop."
            )
        self._outer = cursor = Cursor(iterable, self._kept, self._devices)
        if any(
            hidden.iterator_of(each) is not None for each in loaders_among(self._kept, iterable)
        ):
            self._say(
                "keeps a loader that was begun before the loop. An iterator from then will not go "
                "on from a record: give the loader to lockstep(), or begin it inside the loop."
            )
        self._history = resuming.records.digest = steps.merged(job, scope, resuming.records.digest)
        resuming.connect()
        if resuming.reader and resuming.reader.record.loop != self._history:
            resuming.reader = None
            self._say("starts its loop anew, because a stage before that loop has run again.")
        items = self._go_on(cursor) if resuming.reader else cursor.begin()
        self._next_save, scope.keeps = time.monotonic() + self._every, not self.has_ended
        return cursor, items

    def _go_on(self, cursor: Cursor) -> Iterator[Any]:
        reader = self._resuming.reader
        assert reader
        saved, items = reader.load("loop"), iter(list[Any]())
        self.has_ended = reader.record.state == records.ENDED
        if self.has_ended:
            cursor.index = saved["outer"]["index"]
            length = length_of(cursor.iterable)
            if saved["length"] not in (None, length) and not reader.is_resized:
                self._say(
                    f"had {saved['length']} items in its loop, and now has {length}. To "
                    "run them, change its `version`."
                )
        else:
            own = randomness.capture(self._devices)
            items = self._begin(
                cursor, "the loop's iterable", saved["outer"], reader.load("iterable")
            )
            randomness.restore(own, self._devices)
        if not (reader.is_resized or self.has_ended):
            for wrapper, (order, _) in zip(self._wrappers(), saved["wrappers"], strict=False):
                hidden.restore_buckets(wrapper, order)
        self._has_looped, self._carries_over = saved["nests"], False
        self._load(saved, [] if self.has_ended else cursor.parts)
        if saved["inner"]:
            self._resuming.records.digest = saved["top"]["history"]
        if saved["inner"] and not reader.is_resized:
            self._pending = saved
            randomness.restore(saved["top"]["random"], self._devices)
        elif reader.is_resized and not self.has_ended:
            self._say(
                f"had {reader.record.size} ranks, so it goes on from the start of step "
                f"{cursor.index}, with its objects as they were saved."
            )
        return items

    def _begin(self, cursor: Cursor, what: str, saved: Any, own: object) -> Iterator[Any]:
        assert self._resuming.reader
        try:
            return cursor.begin(saved, own)
        except Misfit as error:
            remedy = "Give it the same data as before"
            raise records.misfit(self._resuming.reader.path, f"{what}: {error}", remedy) from None

    def _load(self, saved: dict[str, Any], but: Sequence[object]) -> None:
        reader = self._resuming.reader
        assert reader
        reader.restore(_PREFIX, self.holders, but)
        for wrapper, (_, syncs) in zip(self._wrappers(), saved["wrappers"], strict=False):
            wrapper.require_forward_param_sync = syncs or reader.is_resized
        self._resuming.records.digest = saved["history"]
        randomness.restore(reader.random_state(), self._devices)

    def begin_inner(self, iterable: Any) -> tuple[Cursor, Iterator[Any]] | None:
        """None unless this loop is part of the position."""
        if not self._scope.keeps or self._has_looped or not self._top or not self._is_innermost():
            return None
        self._has_looped = True
        if not self._nests:
            return None
        self._inner = cursor = Cursor(iterable, self._kept, self._devices)
        if cursor.has_begun and not self._has_warned:
            self._has_warned = True
            self._say(
                "has an inner loop over an iterator that was begun earlier. A later run will begin "
                "that anew, and so see other data: give lockstep() the loader itself."
            )
        if not (saved := self._pending):
            return cursor, cursor.begin()
        return cursor, self._begin(
            cursor, "the inner loop's iterable", saved["inner"], saved["own"]
        )

    # Between steps

    def arrive(self, cursor: Cursor) -> None:
        """The loop is asked for its next item."""
        assert self._outer
        reader, self._is_fetched = self._resuming.reader, False
        if cursor is self._inner and (saved := self._pending):
            self._pending = None
            self._load(saved, [*self._outer.parts, *cursor.parts])
        elif cursor is self._outer:
            if self._pending and self._top and reader:
                how = (
                    f"it was saved in the inner loop of step {cursor.index - 1}, which had none now"
                )
                raise records.misfit(reader.path, how, "Run that loop in this step again")
            self._inner, self._nests = None, self._has_looped

    def fetching(self, cursor: Cursor) -> None:
        # To capture takes 0.1 ms, most of it NumPy's, so only where it may be needed.
        self._is_fetched = cursor.can_put_back and not cursor.is_inert
        if self._is_fetched or (cursor is self._outer and self._nests):
            self._random = randomness.capture(self._devices)
        if cursor is self._outer:
            own = copy.deepcopy(cursor.own_state()) if self._nests else None
            history = self._resuming.records.digest
            self._coming = {"random": self._random, "own": own, "history": history}

    def yielding(self, cursor: Cursor) -> None:
        if cursor is self._outer:
            self._top, self._has_looped, self._carries_over = self._coming, False, False
            self.position = [cursor.index, _BEFORE]
        else:
            self.position = [self.position[0], cursor.index]
        self._has_moved, self._is_fetched = not self._pending, False
        cursor.index += 1

    def wishes(self, cursor: Cursor) -> list[str]:
        resuming = self._resuming
        if cursor is not self._outer and cursor is not self._inner:
            return []  # the user has kept its iterator beyond its step
        is_timer = resuming.groups.rank == 0 and time.monotonic() >= self._next_save
        self._is_due |= is_timer and not resuming.is_writing
        words = news.stop(self._job.asked) + [news.SAVE] * self._is_due
        return words + [news.WAIT] * bool(words and self._has_moved and self._must_wait(cursor))

    def _must_wait(self, cursor: Cursor) -> bool:
        modules = (each for each in self._kept if isinstance(each, torch.nn.Module))
        # What the inner loop's iterable carries over is saved with it, as its next pass begins.
        is_early = cursor is self._outer and self._carries_over
        return (
            is_early
            or not self._is_innermost()
            or any(map(hidden.holds_unreduced_gradients, modules))
        )

    def act(self, cursor: Cursor, words: news.News, *, now: bool) -> None:
        resuming = self._resuming
        if news.END in words:
            resuming.await_record()
            self.has_ended = True
            is_busy = resuming.groups.background.has_other_work
            if steps.merged(self._job, self._scope, str(is_busy)) == str(False):
                resuming.write(self._take(records.ENDED))
            else:  # it has ended only if that work succeeds
                self._left = self._take(records.ENDED)
        elif not now:
            self._is_due |= news.SAVE in words
        else:
            self._is_due, self._next_save = False, time.monotonic() + self._every
            if self._has_moved:
                resuming.await_record()  # before the copy, so that there is one at a time
                self._has_moved = False
                resuming.write(self._take(records.PROGRESS, is_inside=cursor is self._inner))
            if news.signal_in(words):
                resuming.await_record()

    def end(self, cursor: Cursor) -> None:
        """The loop has ended, or has been left. This may be a finaliser."""
        if cursor is self._inner:
            self._inner, self._carries_over = None, cursor.carries_over
            self.position = [self.position[0], _AFTER]
        elif cursor is self._outer and self._scope.keeps:
            self._scope.keeps, self.position = False, [_AFTER, _AFTER]
            is_lost = self._job.failure or self._scope.is_cut_short or self._pending
            if not (self.has_ended or is_lost):
                # Code after the loop runs again in a later run, so it must not be in the record.
                self._left = self._take(records.ENDED, blocks=False)

    def left_early(self) -> Save | None:
        if self._outer:
            self.end(self._outer)
        return self._left

    # Saving

    def _take(self, state: str, *, is_inside: bool = False, blocks: bool = True) -> Save:
        outer, inner, is_over = (
            self._outer,
            self._inner if is_inside else None,
            state == records.ENDED,
        )
        assert outer
        size, index = len(self._scope.plan.members), outer.index - is_inside
        context = snapshot.Context(devices=self._devices, size=size, blocks=blocks)
        loop = {
            "outer": outer.state(index),
            "inner": inner and inner.state(inner.index),
            "own": inner and inner.own_state(),
            "top": {**self._top, "own": None} if inner else None,
            "nests": is_inside or self._has_looped,
            "length": length_of(outer.iterable),
            "history": self._resuming.records.digest,
            "wrappers": [
                ([] if is_over else self._order(each), each.require_forward_param_sync)
                for each in self._wrappers()
            ],
        }
        own = self._top["own"] if inner else None if is_over else outer.own_state()
        values = {"loop": loop, "iterable": own}
        values |= {_PREFIX + n: each.capture(context.marks) for n, each in self.holders.items()}
        is_ahead = self._is_fetched and not is_over
        values |= randomness.as_items(
            self._random if is_ahead else randomness.capture(self._devices)
        )
        return Save(
            state=state,
            items={name: _take(name, each, context) for name, each in values.items()},
            divided=[_PREFIX + name for name, each in self.holders.items() if each.is_divided],
            step=[index, inner.index] if inner else [index],
            loop=self._history,
        )

    def _wrappers(self) -> list[Any]:
        """The stage's DDP wrappers of the modules that are kept."""
        modules = (each for each in self._kept if isinstance(each, torch.nn.Module))
        inside = {id(each) for module in modules for each in module.modules()}
        wrappers = self._resuming.groups.wrappers
        return [each for each in wrappers if id(getattr(each, "module", None)) in inside]

    def _order(self, wrapper: Any) -> list[str]:
        self._orders[id(wrapper)] = self._orders.get(id(wrapper)) or hidden.bucket_order(wrapper)
        return self._orders[id(wrapper)]

    def _is_innermost(self) -> bool:
        return innermost_stage(self._job)[0] is self._scope

    def _say(self, text: str) -> None:
        if self._resuming.groups.rank == 0:
            logger.warning("pglife: stage %s %s", shown(self._scope.plan.name), text)


def _holders(keep: Any) -> dict[str, Holder]:
    if not isinstance(keep, Mapping) or not all(isinstance(name, str) for name in keep):
        raise UsageError(
            f"keep={shown(keep)} is no dict with names. Give one such as "
            "{'model': model, 'optimizer': optimizer}."
        )
    found = {name: holder_of(each) for name, each in keep.items() if each is not None}
    if name := next((name for name, each in found.items() if each is None), None):
        raise UsageError(
            f"keep[{shown(name)}] is a {type(keep[name]).__name__}, which cannot be loaded in "
            "place. Put it in a dict and keep that, or give it state_dict and load_state_dict."
        )
    return {name: each for name, each in found.items() if each}


def _take(name: str, value: object, context: snapshot.Context, *, copy: bool = True) -> Any:
    try:
        return snapshot.take(name, value, context, copy=copy)
    except snapshot.Unpicklable as error:
        raise UsageError(
            f"the state of {shown(name.removeprefix(_PREFIX))} cannot be pickled: {error.why}. "
            "Keep only plain data and tensors in it."
        ) from error.__cause__


def length_of(iterable: Any) -> int | None:
    try:
        return len(iterable)
    except (TypeError, NotImplementedError):  # as a loader over an IterableDataset raises
        return None
