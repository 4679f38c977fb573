"""The driver of a stage's loop with ``keep``: its phase, its position and its saves.

``_api/lockstep.py`` tells the ``Keeper`` of each thing that happens to the loop, and to the inner
loop in each step. Between two steps, the calls are ``arrive``, then ``fetching`` before the next
item is taken, and ``yielding`` as the user's code gets it. Meanwhile the members vote with
``own_votes``, and follow the outcome with ``act``.
"""

import copy
import inspect
import logging
import time
from collections.abc import Iterator, Sequence
from typing import Any

from pglife._core import steps, voting
from pglife._core.job import Job
from pglife._core.scope import Scope
from pglife._errors import UsageError
from pglife._resume import attempt as attempts
from pglife._resume import randomness, records, snapshot, state, torch_settings
from pglife._resume.draft import Save
from pglife._resume.inputs import comparison
from pglife._resume.loop import call_site, phases
from pglife._resume.loop.call_site import Site
from pglife._resume.loop.cursor import Cursor, length_of
from pglife._resume.loop.ddp_state import DDPState
from pglife._resume.loop.holdings import Holdings
from pglife._resume.loop.interface import KeepOptions, RecordWriter
from pglife._resume.loop.phases import LoopEvent, LoopPhase
from pglife._resume.loop.restoring import Restorer
from pglife._resume.loop.schedule import Schedule
from pglife._resume.reading import Reader
from pglife._resume.values import holders, worker_state
from pglife._text import shown
from pglife._torch import hidden

logger = logging.getLogger("pglife")

# These stand for the inner loop's step while a step is outside its inner loop.
_BEFORE = -1
_AFTER = -2

# These are the remedies for an object that cannot be kept.
_NO_ITERATOR = "Give that to lockstep() too, as in lockstep(zip(steps, batches))."
_OTHER = "Give it state_dict and load_state_dict. If no result depends on it, name it in `ignore`."

_NOT_SAVED = (
    "pglife: stage %s stops without a save, since your own code may have cut an inner loop short. "
    "To save at the very batch, give that loop to lockstep() and leave the signal to pglife."
)


class Keeper:
    """One member's side of a ``keep`` loop, and of the inner loops in its steps."""

    def __init__(self, job: Job, scope: Scope, writer: RecordWriter, options: KeepOptions) -> None:
        self._job = job
        self._scope = scope
        self._writer = writer
        self._options = options
        self._attempt = writer.attempt
        self._devices = writer.attempt.membership.devices
        self._history = writer.attempt.history
        self.phase = LoopPhase.NEW
        self.position = [0, _BEFORE]  # the steps of the outer and the inner loop
        self._schedule = Schedule(options.save_every)
        self._outer: Cursor | None = None
        self._inner: Cursor | None = None
        self._last_inner: Cursor | None = None  # the inner loop that has ended in this step
        self._inner_sites: Sequence[Site] = ()
        self._is_saved = True  # whether a save at this position would hold nothing new
        # A request to end has cut an inner loop short, so a later run has to do that step again.
        self._has_skipped_work = False
        self._top: dict[str, Any] = {}  # the state at the top of the present step
        self._before_fetch: dict[str, Any] | None = None  # the random state before the latest fetch
        self._unchecked = {"outer", "inner"}  # the loops whose first step is yet to be checked
        self._checkpoints_at_top = 0
        self._warned: set[str] = set()
        self._had_been_left = False  # whether it has ended only because its record had
        # These are the history's savepoints from the start of the outer and of the inner loop.
        self._outer_savepoint = 0
        self._inner_savepoint = 0
        # This is the state in which the loop was left. It is written only if the stage succeeds.
        self.final_save: Save | None = None

    def _move(self, event: LoopEvent) -> None:
        self.phase = phases.TRANSITIONS[self.phase][event]

    @property
    def has_ended(self) -> bool:
        return self.phase is LoopPhase.ENDED

    # Beginning, or going on

    def begin(self, iterable: Any) -> tuple[Cursor, Iterator[Any]]:
        """Begin the outer loop, from a record if one matches. Return its cursor and its items.

        This runs as the loop is asked for its first item.
        """
        attempt = self._attempt
        sites = self._checked_sites()
        rollback = attempt.roll_back()
        if self._history.may_retry and not rollback:
            objects = attempt.body.inventory.objects
            self._history.rollbacks[attempt.call] = state.Rollback(objects, attempt.start)
        self._settings_at_first = torch_settings.now()
        self._holdings = Holdings(attempt.body, self._options.named, iterable, sites, self._devices)
        self._exits = self._holdings.exits()
        self._ddp_state = DDPState(self._writer, self._holdings)
        cursor = self._holdings.cursor(iterable)
        self._outer = cursor
        self._history.chain = steps.gather_for_keep(
            self._job, self._scope, self._history.chain, steps.common_digest
        )
        self._writer.connect()
        self._choose_record()
        self._outer_savepoint = self._history.savepoint()
        if attempt.reader:
            items = self._go_on(cursor, attempt.reader)
        else:
            items = cursor.begin()
            self._move(LoopEvent.BEGIN)
        self._schedule.restart()
        self._scope.keeps = not self.has_ended
        if self.has_ended:
            if attempt.is_continuing:  # The new home needs a record of the loop too.
                self._writer.write(self._take(records.ENDED))
            self._drop_references()
        elif attempt.is_continuing:
            # With a record of its own from the start, a kill is as safe as in any other run.
            self._is_saved = False
            self._schedule.is_due = True
        return cursor, items

    def _checked_sites(self) -> list[Site]:
        """Return the frames that take the loop's items. Raise if they could not be resumed."""
        stage = shown(self._scope.plan.name)
        if self._outer or not self._writer.is_innermost:
            raise UsageError(
                f"the loop with `keep` of stage {stage} was begun a second time, or in a stage "
                "inside. Run it once, in its own stage, as the outer loop."
            )
        sites = call_site.consumers()
        if call_site.collects(sites):
            raise UsageError(
                f"the items of the loop with `keep` of stage {stage} go into a call or a "
                "comprehension, which would get only the later ones in a resumed run. Write a "
                "`for` statement, and append to a list."
            )
        call_site.refuse_counting(sites, self._options.loop_class)
        return sites

    def _choose_record(self) -> None:
        """Agree with the other members on the record to go on from, if there is one."""
        attempt = self._attempt
        holdings = self._holdings
        if not (candidates := attempt.of_loop):
            return
        inputs = holdings.inputs()
        with self._writer.reading():
            own = attempt.objections(candidates, inputs, holdings.paths, holdings.sites[0].needed())
            found = steps.gather_for_keep(self._job, self._scope, own, attempts.first_objections)
            if chosen := attempt.choose(candidates, found):
                attempt.use(chosen, inputs)
                # After this, each member has verified its share.
                steps.gather_for_keep(self._job, self._scope, "", steps.common_digest)

    def _go_on(self, cursor: Cursor, reader: Reader) -> Iterator[Any]:
        """Load the chosen record, and return the items that are left."""
        self._restorer = Restorer(
            self._job, self._scope, self._writer, self._holdings, self._ddp_state, reader
        )
        self._unchecked.clear()
        if reader.record.state == records.PROGRESS:
            self._attempt.preserve_deleted_files()
        items, event = self._restorer.to_outer(cursor)
        self._move(event)
        self._had_been_left = self.has_ended
        return items

    def begin_inner(self, iterable: Any) -> tuple[Cursor, Iterator[Any]] | None:
        """Begin another ``lockstep`` loop as this step's inner loop, or return None if it is not.

        This runs as that loop is asked for its first item.
        """
        if not (phases.allows(self.phase, LoopEvent.LOOP) and self._writer.is_innermost):
            return None
        sites = call_site.inside(self._holdings.sites[0])
        if sites is None:
            return None
        consumers = call_site.consumers()
        if call_site.collects(consumers):
            return None
        is_repeated = self.phase is LoopPhase.REPEATING
        self._move(LoopEvent.LOOP)
        if self.phase is not LoopPhase.INNER:
            return None
        call_site.refuse_counting(consumers, self._options.loop_class)
        self._exits.note_inner_loop(consumers[0])
        self._check_plain_loops()
        self._inner_sites = sites
        self._inner_savepoint = self._history.savepoint()
        self._settings_at_inner = torch_settings.now()
        if not is_repeated:
            cursor = self._holdings.cursor(iterable)
            self._inner = cursor
            # To run the top of this step again would save later weights over that checkpoint.
            if self._checkpoints() > self._checkpoints_at_top and not cursor.carries_over:
                cursor.hold_saves()
            return cursor, cursor.begin()
        assert self._outer
        cursor, items = self._restorer.to_inner(iterable, sites, self._outer)
        self._inner = cursor
        self._is_saved = True
        return cursor, items

    def _checkpoints(self) -> int:
        """Return how often the stage has written a file that is named like a checkpoint."""
        return self._attempt.body.files.activity.checkpoints

    # Between steps

    def arrive(self, cursor: Cursor) -> None:
        """Note that a loop is asked for its next item, and check it after its first step."""
        self._before_fetch = None
        self._exits.note_step()
        if cursor is self._outer:
            self._check_plain_loops()
            if self.phase is LoopPhase.REPEATING:
                raise self._restorer.no_inner_loop(cursor.index - 1)
            self._move(LoopEvent.NEXT)
            self._inner = None
            self._inner_sites = ()
        if cursor is self._outer:
            which = "outer"
        elif cursor is self._inner:
            which = "inner"
        else:
            return
        if which in self._unchecked and cursor.index:
            self._unchecked.remove(which)
            self._check(logs=which == "outer")

    def _check_plain_loops(self) -> None:
        """Note if a request may have cut a loop without ``lockstep`` short in the present step."""
        if not self._has_skipped_work:
            self._has_skipped_work = self._exits.may_have_ended_plain_loop()

    def _check(self, *, logs: bool) -> None:
        """Try a snapshot, and raise now for what a later run could not go on from.

        With ``logs``, also log what the loop keeps.
        """
        with self._attempt.body.contents.unchanging():
            taken, found = self._holdings.take(
                self._context(), self._inner_sites, self._sources(), is_trial=True
            )
        for path, problem in taken.problems.items():
            remedy = _NO_ITERATOR if problem.endswith("moves on") else _OTHER
            raise UsageError(
                f"the loop of stage {shown(self._scope.plan.name)} changes {state.title_of(path)}, "
                f"which cannot be kept: {problem}. {remedy}"
            )
        if logs and self._attempt.membership.member == 0:
            names = comparison.outermost(
                [*map(state.title_of, taken.paths), *(n for _, n in found.needed)]
            )
            more = ["more"] if len(names) > 30 else []
            listed = ", ".join([*names[:30], *more, "its position"])
            logger.info(
                "pglife: stage %s keeps %s and the random state.",
                shown(self._scope.plan.name),
                listed,
            )

    def fetching(self, cursor: Cursor) -> None:
        """Note what a save may need from before the next item is taken from the iterable."""
        # Capturing the random state takes 0.1 ms, so it is done only where it may be needed.
        may_nest = cursor is self._outer and self.phase is not LoopPhase.BETWEEN_FLAT
        is_put_back = cursor.can_put_back and not cursor.is_inert
        random = randomness.capture(self._devices) if may_nest or is_put_back else None
        self._before_fetch = random if is_put_back else None
        if may_nest:
            self._top = {
                "random": random,
                "own": copy.deepcopy(cursor.own_state()),
                "generators": [
                    each.capture(holders.TensorRoles()) for each in self._holdings.generators()
                ],
                "numbers": self._holdings.numbers(),
                "torch_settings": torch_settings.changed_since(self._settings_at_first),
            }

    def yielding(self, cursor: Cursor, item: object) -> None:
        """Move the position on, since the user's code is about to get this item."""
        if cursor is self._outer:
            self._move(LoopEvent.STEP)
            self._checkpoints_at_top = self._checkpoints()
            self.position = [cursor.index, _BEFORE]
            self._last_inner = None
        elif cursor is self._inner:
            self.position = [self.position[0], cursor.index]
        self._history.rewind(
            self._outer_savepoint if cursor is self._outer else self._inner_savepoint
        )
        self._is_saved = False
        self._before_fetch = None
        cursor.note(item)
        cursor.index += 1

    def own_votes(self, cursor: Cursor) -> list[str]:
        """Return this member's votes before a step: to stop, to save, or to wait with either."""
        writer = self._writer
        schedule = self._schedule
        if cursor is not self._outer and cursor is not self._inner:
            return []  # The user still holds an inner loop's iterator from an earlier step.
        if self._attempt.membership.member == 0 and not writer.is_writing:
            schedule.is_due |= schedule.has_come(writer.writing_time)
        votes = voting.stop(self._job.stop_signal)
        if schedule.is_due:
            votes.append(voting.SAVE)
        if self._has_skipped_work:
            votes.append(voting.NO_SAVE)
        elif votes and not self._is_saved and self._must_wait(cursor):
            votes.append(voting.WAIT)
        return votes

    def _must_wait(self, cursor: Cursor) -> bool:
        """Return whether a save or a stop must wait, since no record from here would do."""
        # What the inner loop's iterable carries over is saved with it, as its next pass begins.
        is_early = cursor is self._outer and self._last_inner and self._last_inner.carries_over
        is_accumulating = any(map(hidden.holds_unreduced_gradients, self._holdings.models()))
        if is_early or cursor.holds_saves or is_accumulating or not self._writer.is_innermost:
            return True
        if cursor is not self._inner or cursor.carries_over:
            return False
        is_replayable = self._holdings.is_replayable(cursor.iterable, self._context())
        if cursor.has_lost_track or not is_replayable:
            cursor.hold_saves()
        return cursor.holds_saves

    def act(self, cursor: Cursor, votes: voting.Votes, *, now: bool) -> None:
        """Do what the members have voted for: write the loop's end, save ``now``, or save later."""
        writer = self._writer
        if voting.END in votes:
            writer.await_record()
            if self.phase is LoopPhase.RETURNING:
                raise self._restorer.other_data("it ends before the step that was saved")
            self._move(LoopEvent.RUN_OUT)
            is_unsure = writer.has_other_work or self._has_skipped_work
            if not steps.any_member(self._job, self._scope, is_unsure):
                writer.write(self._take(records.ENDED))
            elif not self._has_skipped_work:  # It has ended only if the other work succeeds.
                self.final_save = self._take(records.ENDED)
        elif not now:
            self._schedule.is_due |= voting.SAVE in votes
        else:
            began = time.monotonic()
            if not (self._is_saved or voting.NO_SAVE in votes):
                writer.await_record()  # This comes before the copy, so that there is one at a time.
                self._is_saved = True
                writer.write(self._take(records.PROGRESS))
                if self._attempt.is_continuing:
                    writer.await_record()
                self._attempt.preserve_deleted_files()
            self._schedule.restart(time.monotonic() - began)
            if voting.signal_in(votes):
                writer.await_record()
                if self._has_skipped_work:
                    logger.warning(_NOT_SAVED, shown(self._scope.plan.name))

    def end(self, cursor: Cursor, *, is_dropped: bool) -> None:
        """Note that a loop gives no more items, or that the user's code has dropped it.

        With ``is_dropped``, this runs in a finaliser.
        """
        if cursor is self._inner:
            if is_dropped and not self._has_skipped_work:
                self._has_skipped_work = self._is_inner_ended_by_request()
            self._inner = None
            self._inner_sites = ()
            self._last_inner = cursor
            self.position = [self.position[0], _AFTER]
            self._history.rewind(self._inner_savepoint)
            if phases.allows(self.phase, LoopEvent.LOOP_ENDS):
                self._move(LoopEvent.LOOP_ENDS)
        elif cursor is self._outer and self._scope.keeps:
            self._scope.keeps = False
            self._history.rewind(self._outer_savepoint)
            if not self.has_ended:
                self._leave(is_dropped=is_dropped)
            self._drop_references()

    def _is_inner_ended_by_request(self) -> bool:
        """Return whether the inner loop was just left for a time limit, a signal or their like."""
        sites = self._inner_sites
        # Generators only hand the items on to the frame with the `for` statement.
        plain = [each for each in sites if not each.frame.f_code.co_flags & inspect.CO_GENERATOR]
        return self._exits.has_ended_inner_loop((plain or sites)[-1])

    def _leave(self, *, is_dropped: bool) -> None:
        """Leave the outer loop early. If that is as good as its end, snapshot its final state."""
        has_moved = self.phase not in (LoopPhase.RETURNING, LoopPhase.REPEATING)
        self._move(LoopEvent.LEAVE)
        self._exits.leave(is_at_exit=is_dropped)
        self._check_plain_loops()
        is_sound = has_moved and not (self._job.failure or self._writer.is_cut_short)
        if is_sound and (not is_dropped or self._holdings.sites[0].leaves_plainly()):
            # The code after the loop runs again in a later run, so it must come after this.
            self._inner = None
            self._inner_sites = ()
            self.final_save = self._take(records.ENDED, blocks=False)

    def _drop_references(self) -> None:
        """Drop the loop's frames and objects, since the rest of the stage may need their memory."""
        self.position = [_AFTER, _AFTER]
        self._inner = None
        self._inner_sites = ()
        self._last_inner = None
        self._top = {}
        self._options.named.clear()
        self._holdings.close()
        self._exits.close()

    def close(self) -> None:
        """Drop everything, so that a loop which the user still has holds no frames or copies."""
        vars(self).clear()
        self.phase = LoopPhase.LEFT

    # Saving

    def _context(self, *, blocks: bool = True) -> snapshot.SnapshotContext:
        return snapshot.SnapshotContext(
            devices=self._devices, size=self._attempt.membership.size, blocks=blocks
        )

    def _sources(self) -> list[object]:
        """Return the iterables of the running loops, the outer one first."""
        return [each.iterable for each in (self._outer, self._inner) if each]

    def _position_items(self, index: int, *, is_over: bool) -> dict[str, object]:
        """Return the items with the position, the loops' own state and the random state."""
        outer = self._outer
        inner = self._inner
        assert outer
        has_run_out = self.has_ended and not self._had_been_left
        loop = {
            "outer": outer.state(index),
            "inner": inner and inner.state(inner.index),
            "own": inner and inner.own_state(),
            "top": {**self._top, "own": None} if inner else None,
            "nests": self.phase is not LoopPhase.BETWEEN_FLAT,
            "is_periodic": not (is_over or self._job.stop_signal),
            "has_run_out": has_run_out,
            "settings": self._holdings.settings,
            "torch_settings": torch_settings.changed_since(self._settings_at_first),
            "torch_settings_of_inner": inner
            and torch_settings.changed_since(self._settings_at_inner),
            "wrappers": self._ddp_state.state(may_go_on=has_run_out or not is_over),
        }
        if inner:
            state_of_iterable = self._top["own"]  # A later run fetches this step's item again.
        elif is_over and not self.has_ended:
            state_of_iterable = None  # A finaliser is running, in which it must not be asked.
        else:
            state_of_iterable = outer.own_state()
        values = {
            "loop": loop,
            "iterable": state_of_iterable,
            "place": (outer.state(index)["first"], length_of(outer.iterable)),
            attempts.START: self._attempt.start,
        }
        random = None if is_over else self._before_fetch
        return values | randomness.as_items(random or randomness.capture(self._devices))

    def _take(self, kind: str, *, blocks: bool = True) -> Save:
        """Snapshot this member's part of a record whose state is ``kind``.

        Without ``blocks``, it does not wait for the copies to reach the host.
        """
        outer = self._outer
        inner = self._inner
        assert outer
        is_over = kind == records.ENDED
        # From inside an inner loop, a later run goes on in the outer step that is running.
        index = outer.index - 1 if inner else outer.index
        context = self._context(blocks=blocks)
        values = self._position_items(index, is_over=is_over)
        sources = self._sources()
        if is_over:  # No cursor answers any more for workers that later code may use.
            sources = [
                e for e in sources if not worker_state.is_persistent(worker_state.loader_in(e))
            ]
        with self._attempt.body.contents.unchanging():
            taken, found = self._holdings.take(context, self._inner_sites, sources)
            if not is_over and (problem := outer.problem()):
                taken.problems["the loop's iterable"] = problem
            if inner and not inner.has_lost_track and (problem := inner.problem()):
                taken.problems["the inner loop's iterable"] = problem
            self._warn_of(taken.problems)
            inputs = self._holdings.noted(taken, found, is_over=is_over)
        for name, each in values.items():
            try:
                taken.items[name] = snapshot.take(name, each, context)
            except snapshot.Unpicklable as error:
                raise UsageError(
                    f"the state of the loop's iterable cannot be pickled: {error.why}. Keep only "
                    "plain data and tensors in it."
                ) from error.__cause__
        return Save(
            state=kind,
            items=taken.items,
            divided=taken.divided,
            step=[index, inner.index] if inner else [index],
            inputs=inputs | self._attempt.late_inputs(),
            keep_last=self._options.keep_last,
        )

    def _warn_of(self, problems: dict[str, str]) -> None:
        """Warn, once for each, of the objects that a record could not hold."""
        for path in problems.keys() - self._warned:
            self._warned.add(path)
            message = "pglife: a later run will not go on in stage %s, since %s cannot be kept: %s."
            logger.warning(
                message, shown(self._scope.plan.name), state.title_of(path), problems[path]
            )
