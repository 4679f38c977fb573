"""How a loop finds its place again from a record, and gets its state back.

``keeper.py`` uses this once the members have chosen a record.
"""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.utils.data import DataLoader

from pglife._core import steps, stopping, voting
from pglife._core.job import Job
from pglife._core.scope import Scope
from pglife._errors import ResumeError
from pglife._resume import randomness, records, torch_settings
from pglife._resume.disk import homes, marks
from pglife._resume.inputs import comparison, watching
from pglife._resume.loop import rank_state, resizing
from pglife._resume.loop.call_site import Site
from pglife._resume.loop.cursor import Cursor, length_of
from pglife._resume.loop.ddp_state import DDPState
from pglife._resume.loop.holdings import Holdings
from pglife._resume.loop.interface import RecordWriter
from pglife._resume.loop.phases import LoopEvent
from pglife._resume.loop.rates import RateSchedule
from pglife._resume.reading import Reader
from pglife._resume.values.holders import Misfit
from pglife._text import shown
from pglife._timing import timing

logger = logging.getLogger("pglife")


class Restorer:
    """Brings one member's loop to the position and the state in a record.

    ``to_outer`` runs as the loop begins. If the record was saved inside an inner loop, the top of
    that step then runs again, and ``to_inner`` finishes as the inner loop begins.
    """

    def __init__(
        self,
        job: Job,
        scope: Scope,
        writer: RecordWriter,
        holdings: Holdings,
        ddp_state: DDPState,
        reader: Reader,
    ) -> None:
        self._job = job
        self._scope = scope
        self._writer = writer
        self._attempt = writer.attempt
        self._holdings = holdings
        self._ddp_state = ddp_state
        self._reader = reader
        self._devices = writer.attempt.membership.devices
        # These are this run's states of the seeded generators that the record's never drew from.
        self._undrawn: dict[str, Any] = {}
        holdings.require_portable(reader)
        holdings.follow(writer.attempt.saved)
        self._saved = self._load_position()
        if reader.is_resized and not reader.record.has_format_1:
            with writer.reading():
                share = holdings.compare_ranks(reader, self._attempt.membership.size)
            merged = steps.gather_for_keep(job, scope, share, rank_state.merged)
            holdings.differences = rank_state.decoded(merged)

    def _load_position(self) -> dict[str, Any]:
        """Return the item ``loop``. A new rank takes the last rank's, with its own random state."""
        reader = self._reader
        if not reader.is_resized:
            return reader.load("loop")  # type: ignore[no-any-return]
        last = reader.record.size - 1
        saved: dict[str, Any] = reader.load("loop", member=min(reader.member, last))
        if reader.member <= last or not saved["inner"]:
            return saved
        own = randomness.capture(self._devices)
        shares = self._holdings.shared_generators(reader)
        return resizing.for_a_new_rank(saved, reader, own, shares_generators=shares)

    def to_outer(self, cursor: Cursor) -> tuple[Iterator[Any], LoopEvent]:
        """Restore the outer loop. Return the items that are left, and how the loop begins."""
        reader = self._reader
        saved = self._saved
        # An inner loop may run under `no_grad`, which the top of its step will enter again.
        torch_settings.restore((saved.get("top") or saved).get("torch_settings", {}))
        may_have_more = self._attempt.is_continuing and saved.get("has_run_out")
        if reader.record.state == records.ENDED and not may_have_more:
            if self._attempt.is_continuing:
                self._require_same_break()
            self._require_no_state_by_rank((), is_over=True)
            cursor.pass_over(saved["outer"])
            self._load((), (), is_over=True)
            return iter(()), LoopEvent.RUN_OUT
        has_begun = saved["outer"]["index"] > 0 and "place" in reader.record.items
        if reader.is_resized and has_begun and not reader.is_alike("place"):
            raise self.other_data("each rank had items of its own")
        is_inside = bool(saved["inner"]) and self._can_go_inside()
        is_over = saved["outer"]["index"] == length_of(cursor.iterable)
        if not is_inside:
            self._require_no_state_by_rank((), is_over=is_over)
        own = randomness.capture(self._devices)
        items = self._catch_up(cursor, saved["outer"], reader.load("iterable"))
        randomness.restore(own, self._devices)
        if not reader.is_resized:
            self._ddp_state.restore_buckets(saved["wrappers"])
        schedules = self._holdings.rate_schedules() if may_have_more else ()
        self._load((), cursor.parts, schedules, is_over=is_over, is_last=not is_inside)
        if may_have_more and cursor.index == length_of(cursor.iterable):
            items = iter(())  # An iterable with a state of its own would begin another pass.
        if is_inside:
            drawn = self._attempt.body.seeds.restorable(own, self._attempt.saved)
            self._undrawn = {kind: each for kind, each in own.items() if kind not in drawn}
            self._return_to_top(saved["top"])
            return items, LoopEvent.BEGIN_INSIDE
        self._holdings.unpin()
        if reader.is_resized:
            self._log_resize(f"the start of step {cursor.index}")
        return items, LoopEvent.BEGIN if saved["nests"] else LoopEvent.BEGIN_FLAT

    def _can_go_inside(self) -> bool:
        """Return whether the saved place in the inner loop means something to these ranks.

        If not, raise unless the user has accepted that the outer step begins again.
        """
        if not self._reader.is_resized:
            return True
        why = self._any(resizing.obstacle_in(self._saved["inner"]))
        if why:
            self._require_accepted_repeat(why)
        return not why

    def _require_accepted_repeat(self, why: str) -> None:
        """Raise unless the user has accepted that the inner loop begins again."""
        if not self._attempt.is_accepted:
            raise self._resize_refusal(
                f"its place in the inner loop is not known, since {why}",
                "that loop begins again, and repeats the steps that were done",
            )

    def _require_no_state_by_rank(self, inner: Sequence[Site], *, is_over: bool = False) -> None:
        """Raise if other ranks would carry on with the first rank's part of some state."""
        reader = self._reader
        if not reader.is_resized or reader.record.has_format_1 or self._attempt.is_accepted:
            return
        names = [
            *self._holdings.objects_by_rank(reader),
            *self._holdings.variables_by_rank(reader, inner, is_over=is_over),
        ]
        if listed := self._listed(names):
            raise self._resize_refusal(
                f"it cannot carry on what differed between its ranks: {listed}",
                "every rank gets the first rank's value",
            )

    def _require_no_part_of_a_sum(self, inner: Sequence[Site], *, is_over: bool) -> None:
        """After a load, raise if each rank has got a copy of what a collective will add up."""
        if not self._reader.is_resized or self._attempt.is_accepted:
            return
        if listed := self._listed(self._holdings.parts_of_sums(inner, is_over=is_over)):
            raise self._resize_refusal(
                f"it cannot carry on each rank's part of a sum over the ranks: {listed}",
                "every rank gets the first rank's part, and the total is another. To go on with "
                "any number of ranks, all-reduce each step's value before you add it",
            )

    def _listed(self, names: list[str]) -> str:
        """Return one member's names as a message lists them, or "" if no member has any."""
        return self._any(comparison.summary([shown(name) for name in comparison.outermost(names)]))

    def _any(self, own: str) -> str:
        """Return one of the members' texts, which is empty only if all are."""
        return steps.gather_for_keep(self._job, self._scope, own, lambda each: max(each.values()))

    def _resize_refusal(self, reason: str, if_accepted: str) -> ResumeError:
        reader = self._reader
        size = reader.record.size
        return records.unfinished(
            reader.path,
            reader.record,
            self._attempt.name,
            f"with {_ranks(self._attempt.membership.size)} in place of {size}, {reason}",
            advice=f"Start the job with {_ranks(size)}. If you accept, {if_accepted}.",
        )

    def _log_resize(self, place: str) -> None:
        if self._attempt.membership.member == 0:
            logger.warning(
                "pglife: stage %s had %s, so it goes on from %s, with its objects as they were "
                "saved.",
                shown(self._scope.plan.name),
                _ranks(self._reader.record.size),
                place,
            )

    def _require_same_break(self) -> None:
        """Raise unless a loop that was left by ``break`` would be left at the same step now.

        Its record is from the middle of a step, so no run could go on with the next one.
        """
        attempt = self._attempt
        if attempt.membership.member != 0:
            return
        if changed := attempt.changed_in_loop(self._holdings.inputs()):
            raise attempt.refuse_to_continue(
                f"its loop was left by `break`, which may now come at another step, since "
                f"{changed[0]} has changed. Only a loop that runs out, such as one over "
                "range(steps), can be made longer"
            )
        message = "pglife: the loop of stage %s was left early, so it runs no more steps."
        logger.warning(message, shown(self._scope.plan.name))

    def _return_to_top(self, top: dict[str, Any]) -> None:
        """Restore the random state and the numbers with which the saved step began.

        The code between the top of the step and its inner loop must draw what it drew.
        """
        self._attempt.history.chain = top.get("history", "")
        randomness.restore(top["random"], self._devices)
        for holder, saved in zip(
            self._holdings.generators(), top.get("generators", ()), strict=False
        ):
            holder.restore(saved)
        for name, value in top.get("numbers", {}).items():
            self._holdings.sites[0].variable(name).write(value)

    def to_inner(
        self, given: object, sites: Sequence[Site], outer: Cursor
    ) -> tuple[Cursor, Iterator[Any]]:
        """Restore the inner loop, and return its cursor and the items that are left.

        The top of the step has run again and may have changed the state, so that is loaded again.
        """
        holdings = self._holdings
        self._require_no_state_by_rank(sites)
        holdings.load(self._reader, sites, (), weights=False)
        if self._reader.is_resized:  # The saved iterable was made for one of the earlier ranks.
            cursor = holdings.cursor(given)
            items = self._to_what_is_left(cursor, outer.index - 1)
        else:
            cursor = holdings.cursor(holdings.saved_iterable(given))
            items = self._catch_up(cursor, self._saved["inner"], self._saved["own"])
        randomness.restore(self._undrawn, self._devices)
        self._load(sites, (*outer.parts, *cursor.parts))
        holdings.unpin()
        torch_settings.restore(self._saved.get("torch_settings_of_inner") or {})
        return cursor, items

    def _to_what_is_left(self, cursor: Cursor, step: int) -> Iterator[Any]:
        """Pass over the part of the inner loop that another number of ranks has done."""
        saved = self._saved["inner"]
        own = resizing.index_in(cursor, saved)
        offer = "" if own is None else str(own)
        agreed = steps.gather_for_keep(self._job, self._scope, offer, resizing.earliest)
        if not agreed:
            self._require_accepted_repeat("its iterable now has no length, or a state of its own")
        index = int(agreed or 0)
        if agreed and (saved["index"] or saved["began"].get("dealt")):
            items = self._catch_up(cursor, resizing.moved_to(saved, index, cursor), None)
            self._require_same_rest(cursor, saved)
        else:
            items = cursor.begin()
        self._log_resize(f"step {step}, inner step {index}")
        return items

    def _require_same_rest(self, cursor: Cursor, saved: dict[str, Any]) -> None:
        """Raise unless the rest of the inner loop is the data that was left, or is accepted."""
        if self._attempt.is_accepted:
            return
        why = self._any(resizing.doubt_about(cursor, saved, self._holdings.shares))
        if not why:
            # A loader's items are compared by their indices, so the ranks need the same data set.
            loader = cursor.iterable
            is_left = saved["index"] < saved["length"] and resizing.rows_done(cursor, saved) is None
            is_compared = is_left and isinstance(loader, DataLoader)
            own = self._holdings.digest(loader.dataset) if is_compared else ""
            why = steps.gather_for_keep(self._job, self._scope, own, resizing.doubt_about_data_sets)
        if why:
            raise self._resize_refusal(
                f"the rest of its inner loop may be other data, since {why}",
                "that loop goes on at the same fraction of its length, which may repeat some rows "
                "and leave out others. To go on with any number of ranks, split the data with a "
                "DistributedSampler",
            )

    def _catch_up(self, cursor: Cursor, saved: Any, own: object) -> Iterator[Any]:
        """Bring an iterable to its saved place. All members do, and a signal stops them all."""
        job = self._job
        reader = self._reader
        # A range that has grown is what the user has asked for, with any number of ranks.
        has_grown = self._attempt.is_continuing and type(cursor.iterable) is range
        checks = (reader.is_resized and not has_grown) or not self._attempt.is_accepted
        items: Iterator[Any] = iter(())
        try:
            items = cursor.go_on(saved, own, self._replay_callback(saved["index"]), checks=checks)
        except Misfit as error:
            if not job.stop_signal:
                raise self.other_data(str(error)) from None
        votes = steps.tell(job, self._scope, "replay", "lockstep", voting.stop(job.stop_signal))
        if signal := voting.signal_in(votes):
            raise stopping.stopped(job, signal)
        return items

    def _replay_callback(self, total: int) -> Callable[[int], bool]:
        """Return a callback that logs a long replay, and returns False once a stop is asked for."""
        told = time.monotonic()

        def report(count: int) -> bool:
            nonlocal told
            if (
                time.monotonic() > told + timing.replay_report
                and self._attempt.membership.member == 0
            ):
                told = time.monotonic()
                message = "pglife: stage %s has passed over %d of the %d steps that were done."
                logger.warning(message, shown(self._scope.plan.name), count, total)
            self._job.check()
            return not self._job.stop_signal

        return report

    def _load(
        self,
        inner: Sequence[Site],
        but: tuple[object, ...],
        schedules: Sequence[RateSchedule] = (),
        *,
        is_over: bool = False,
        is_last: bool = True,
    ) -> None:
        """Load the objects, variables, files and random state from the record.

        ``schedules`` are those of a loop that had ended, and that now gets more steps. ``is_over``
        means that no step is left, and ``is_last`` that no other load follows.
        """
        reader = self._reader
        saved = self._saved
        holdings = self._holdings
        is_accepted = self._attempt.is_accepted
        with self._writer.reading():
            holdings.load(reader, inner, but)
        if is_last:
            self._require_no_part_of_a_sum(inner, is_over=is_over)
        with self._writer.reading():
            holdings.settle_loaders(reader, but)
            try:
                holdings.load_files(reader, inner, cuts=self._has_gone_further())
            except Misfit as error:
                if not is_accepted:
                    raise self._refusal(str(error)) from None
            if reader.record.state == records.ENDED and not self._attempt.is_continuing:
                with watching.paused():  # Every later run of a block uses this record too.
                    marks.clear_rolled_back(reader.path, reader.member)
        for each in schedules:
            each.compare()  # This comes first, since a changed setting hides the record's plan.
        if is_accepted:
            holdings.apply_changed_settings(saved.get("settings", {}))
        for each in schedules:
            each.bring_up_to_date()
        self._ddp_state.restore_syncing(saved["wrappers"], is_resized=reader.is_resized)
        self._attempt.history.chain = saved.get("history", "")
        self._attempt.restore_random(reader)

    def _has_gone_further(self) -> bool:
        """Return whether a run may have gone past the record, and so appended to its files.

        After a stop or the loop's end, whatever has been appended is otherwise somebody else's.
        """
        reader = self._reader
        if self._saved.get("is_periodic"):
            return True
        if self._attempt.is_continuing:
            return False
        with watching.paused():
            has_diverged = homes.newest(reader.path.parent) != reader.path
            return has_diverged or marks.is_rolled_back(reader.path, reader.member)

    def _refusal(self, reason: str) -> ResumeError:
        if self._attempt.is_continuing:
            return self._attempt.refuse_to_continue(reason)
        return records.unfinished(
            self._reader.path, self._reader.record, self._attempt.name, reason
        )

    def other_data(self, why: str) -> ResumeError:
        """Return the error for an iterable that is not the one that the record was saved with."""
        if not self._reader.is_resized:
            return self._refusal(f"its loop has other data: {why}")
        size = self._reader.record.size
        now = self._attempt.membership.size
        return records.misfit(
            self._reader.path,
            f"with {now} ranks in place of {size}, its steps stand for other data ({why})",
            f"Start the job with {size} ranks. To go on with any number, keep a loop over epochs",
        )

    def no_inner_loop(self, step: int) -> ResumeError:
        """Return the error for a repeated step that has not begun its inner loop."""
        how = f"it was saved in the inner loop of step {step}, which had none now"
        return records.misfit(self._reader.path, how, "Run that loop in this step again")


def _ranks(count: int) -> str:
    return "1 rank" if count == 1 else f"{count} ranks"
