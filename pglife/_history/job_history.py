"""One rank's part in the history of its job, for as long as one world is open.

The job's threads only note what has happened, and never touch the folder. A thread of its own does
that, so a slow or full disk holds nothing up. Each event comes from one rank, and none goes
through the store.
"""

import contextlib
import functools
import os
import signal
import sys
import time
from collections.abc import Sequence

from pglife._core.job import Historian, Job
from pglife._core.scope import Scope, Success
from pglife._diagnostics import places, report
from pglife._diagnostics.failure import Failure, raised
from pglife._errors import UsageError, signal_name
from pglife._history import events, job_folder, jobs, last_words, reports
from pglife._history.cases import Case, Cases
from pglife._history.clerk import Clerk
from pglife._history.journal import Journal
from pglife._history.last_words import OwnLastWords
from pglife._history.worker import Worker
from pglife._os import processes, stacks
from pglife._rendezvous.directory import directory_of
from pglife._storage.location import Location
from pglife._text import duration, one_line, shown, without_credentials
from pglife._timing import timing


class JobHistory(Historian):
    """Notes this rank's events and failures, from ``begin`` until ``close``."""

    def __init__(self, job: Job, name: str, world: int, folder: Location | None) -> None:
        """``name`` is the job's, and ``world`` counts the worlds in it."""
        self._job = job
        self._name = name
        self._pid = os.getpid()
        self._world = world
        self._counts = events.counts_of(name)
        self._cases = Cases(job, self._counts)
        self._has_noted_stop = False
        self._has_ended = False
        self._is_closed = False
        self._next_for_a_stage = 0.0  # when the event of a stage may wake the thread again
        self._next_beat = time.monotonic() + timing.history_beat
        self._private: Location | None = None
        self._last_words: OwnLastWords | None = None
        with contextlib.suppress(OSError, UsageError):
            self._private = self._inside(job_folder.private())
        self._chosen = self._inside(folder) if folder else None
        self._offered: Location | None = None
        self._journal = Journal(self._chosen, self._private, job.rank, world)
        self._clerk = Clerk(job, self._journal, self._private)
        self._logger = events.logger()
        self._alerts = Worker("events")
        self._writer = Worker("history", self._tick)

    def begin(self) -> None:
        job = self._job
        if self._private:
            with contextlib.suppress(OSError):
                self._last_words = OwnLastWords(self._private, job.rank)
        self._writer.start()
        if job.rank == 0:
            self._note_start()
        if self._private and self._world == 1 and directory_of(job).here[0].rank == job.rank:
            self._writer.put(functools.partial(jobs.prune_private, self._private.parent.parent))

    def _inside(self, folder: Location) -> Location:
        return folder / job_folder.JOBS / self._name

    # The folder

    def offer(self, folder: Location) -> None:
        """Name a folder for a job that has none. It is taken once a stage has begun or failed."""
        self._offered = self._offered or self._inside(folder)

    def choose(self, folder: Location) -> None:
        """Move to the folder of a world inside this one, unless the job has one already."""
        if not self._chosen:
            self._writer.put(functools.partial(_make, folder))
            self._offered = self._inside(folder)
            self._take_offer()

    def _take_offer(self) -> None:
        if self._offered and not self._chosen:
            self._chosen = self._offered
            self._writer.put(functools.partial(self._journal.move, self._chosen))

    # Events

    def note(self, kind: str, text: str, **fields: object) -> None:
        """Note an event. This never blocks, and any thread may call it."""
        event = {
            "time": events.utc(time.time()),
            "event": kind,
            "rank": self._job.rank,
            "text": without_credentials(text),
            **fields,
        }
        self._counts[kind] += 1
        if events.has_handlers(self._logger):
            self._alerts.put(functools.partial(events.log, {"job": self._name, **event}))
        self._journal.pending.append((event, self._counts[kind]))
        if kind in (events.STAGE_START, events.STAGE_END):
            # Stages may follow each other within milliseconds. The next tick then stores them.
            if time.monotonic() < self._next_for_a_stage:
                return
            self._next_for_a_stage = time.monotonic() + timing.history_tick
        self._writer.put(self._journal.store)

    def _note_start(self) -> None:
        size = self._job.size
        script = os.path.basename(sys.argv[0]) if sys.argv else ""  # Arguments may hold secrets.
        self.note(
            events.START,
            f"the job has started, with {size} {'rank' if size == 1 else 'ranks'}",
            format=reports.FORMAT,
            world=self._world,
            script=script,
            size=size,
            host=self._job.members[0].host,
            pid=os.getpid(),
            process_start=processes.start_of(os.getpid()),
            system=processes.system_id(),
        )

    def _tells_of(self, scope: Scope) -> bool:
        """Return whether the scope is a stage whose events come from this rank."""
        plan = scope.plan
        is_told = plan.is_stage and not plan.is_item and scope is not self._job.scopes[0]
        return is_told and plan.ranks[0] == self._job.rank

    def began(self, scope: Scope) -> None:
        self._take_offer()
        if self._tells_of(scope):
            self.note(
                events.STAGE_START,
                f"stage {shown(scope.plan.name)} has begun",
                stage=one_line(scope.plan.name),
                attempt=scope.plan.attempt,
                resume=scope.record_store is not None,
            )

    def ended(self, scope: Scope) -> None:
        if not self._tells_of(scope):
            return
        outcome = "failed"
        if isinstance(scope.verdict, Success):
            outcome = "stopped" if scope.verdict.signal else "finished"
            outcome = "skipped" if scope.is_skipped else outcome
        seconds = time.monotonic() - scope.began
        self.note(
            events.STAGE_END,
            f"stage {shown(scope.plan.name)}: {outcome} after {duration(seconds)}",
            stage=one_line(scope.plan.name),
            attempt=scope.plan.attempt,
            outcome=outcome,
            seconds=round(seconds, 3),
        )

    def saved(self, stage: str, state: str, step: Sequence[int], seconds: float) -> None:
        self.note(
            events.SAVE,
            f"stage {shown(stage)} has saved a record",
            stage=one_line(stage),
            state=state,
            step=list(step),
            taken=events.utc(time.time() - seconds),
            seconds=round(seconds, 3),
        )

    def warned(self, kind: str, text: str, ranks: Sequence[int]) -> None:
        self.note(kind, text, ranks=list(ranks))
        if self._is_closed:  # The rank hangs in its exit.
            self.finish()

    def is_busy(self) -> bool:
        return self._writer.is_busy

    def flush(self) -> None:
        self._writer.put(self._journal.store)
        self.finish()
        if not self._is_closed:
            self._writer.start()

    def _note_stop(self) -> None:
        number = self._job.stop_signal
        if number and not self._has_noted_stop:
            self._has_noted_stop = True
            name = signal_name(number)
            self.note(events.STOP, f"{name} has asked the job to stop", signal=name)

    def _note_end(self, state: str, text: str, report: str = "") -> None:
        if not self._has_ended or state == jobs.FAILED:
            self._has_ended = True
            self.note(events.END, text, world=self._world, state=state, report=report)

    def _tick(self) -> None:
        """Note where the user's thread is, and on rank 0, that the job lives."""
        scopes = self._job.scopes
        if self._is_closed or not scopes:
            return
        self._journal.store()
        if words := self._last_words:
            place = places.user_place(stacks.stack(scopes[-1].thread))
            words.note("  ".join(place).strip())
        if self._job.rank == 0:
            self._note_stop()
            if time.monotonic() >= self._next_beat:
                self._next_beat = time.monotonic() + timing.history_beat
                self._journal.beat()

    # Failures

    def last_words_of(self, rank: int, killer: int) -> str:
        words = last_words.read(self._private, rank) if self._private else None
        return words.evidence(killer) if words else ""

    def failing(self, scope: Scope, failure: Failure, *, is_alone: bool) -> None:
        job = self._job
        self._take_offer()
        is_fatal = scope in job.scopes[:1]
        case = self._cases.of(failure, is_fatal=is_fatal, is_alone=is_alone)
        if job.policy.leaves_together and failure.reporter == job.rank:
            self._report(case, scope.plan.ranks, is_fatal=is_fatal)
            return
        self._writer.put(functools.partial(self._clerk.testify, case))
        if failure.kind == "lost":  # The rank that is to report this may be lost too.
            self._writer.put(functools.partial(self._stand_in, case, scope.plan.ranks))

    def report(self, failure: Failure, *, is_fatal: bool) -> None:
        """Write the report of a protected world, as the rank that prints it."""
        case = self._cases.of(failure, is_fatal=True, is_alone=False)
        self._report(case, range(self._job.size), is_fatal=is_fatal)
        if self._is_closed:
            self.finish()

    def confirm(self, failure: Failure) -> None:
        """Note that a failure has ended the job, and report it unless some rank already has."""
        case = self._cases.of(failure, is_fatal=True, is_alone=True)

        def task() -> None:
            if self._clerk.awaits_report(case):
                self._note_end(jobs.FAILED, "the job has failed", case.name)
            else:
                self._report(case, [self._job.rank], is_fatal=True)

        self._writer.put(task)
        if self._is_closed:
            self.finish()

    def raised_afterwards(self, error: BaseException) -> None:
        """Report an exception that ends the process after its last world has closed well."""
        if isinstance(error, Exception) and os.getpid() == self._pid:
            job = self._job
            case = self._cases.of(
                raised(error, "world", job.rank, job.who), is_fatal=True, is_alone=True
            )
            self._report(case, [job.rank], is_fatal=True)
            self.finish()

    def _report(self, case: Case, ranks: Sequence[int], *, is_fatal: bool) -> None:
        """Note the events of a failure in a scope of these ranks, and have its report written."""
        failure = case.failure
        if case.name:
            self._writer.put(functools.partial(self._clerk.draw_up, case))
        if not case.is_noted:
            case.is_noted = True
            fields = {"stage": one_line(failure.stage), "ranks": list(failure.ranks)}
            self.note(events.FAILURE, failure.headline, **fields, report=case.name)
        if is_fatal and not case.has_ended_the_job:
            case.has_ended_the_job = True
            self._note_end(jobs.FAILED, "the job has failed", case.name)
        if case.name:
            self._writer.put(functools.partial(self._clerk.complete, case, ranks))

    def _stand_in(self, case: Case, ranks: Sequence[int]) -> None:
        if not (case.is_noted or self._clerk.awaits_report(case)):
            self._report(case, ranks, is_fatal=True)

    def pointer(self, failure: Failure) -> str:
        case = self._cases.known(failure)
        folder = self._journal.folder
        if not self._is_closed and not self._journal.has_fallen_back:
            folder = self._chosen or folder
        if not (case and case.name and folder):
            return ""
        path = one_line(str(folder / case.name / reports.AS_TEXT), 1000)
        return f"pglife: this failed at {events.for_people(case.time)}. The report is in {path}"

    # The end

    def before_exit(self, code: int) -> None:
        """Say why pglife ends this process at once, as far as the history lacks that."""
        job = self._job
        if code == 128 + signal.SIGTERM and job.rank == 0:
            self._note_stop()
            self._note_end(jobs.STOPPED, "the job has exited after SIGTERM, without a save")
        elif job.failure and job.failure.reporter == job.rank and job.policy.leaves_together:
            self.report(job.failure, is_fatal=True)
        self._close_files()

    def launcher_died(self) -> None:
        job = self._job
        if job.rank == directory_of(job).here[0].rank and not job.failure:
            who = f"the launcher on {one_line(job.members[job.rank].host)}"
            lost = report.lost(job.stage_of(job.rank), [], who, "it has died", job.rank)
            self.report(lost, is_fatal=True)

    def close(self) -> None:
        """Note the world's end, and wait a moment for the files. A later report is still taken."""
        job = self._job
        if job.rank == 0:
            self._note_stop()
            if job.scopes and not job.scopes[0].failure:
                state = jobs.STOPPED if job.has_stopped else jobs.FINISHED
                self._note_end(state, f"the job has {state}")
        self._close_files()

    def _close_files(self) -> None:
        self._is_closed = True
        self.disown()
        self._writer.put(self._journal.close)
        self.finish()

    def disown(self) -> None:
        """Let go of the file for this rank's last words. A forked child does only this."""
        words, self._last_words = self._last_words, None
        if words:
            words.close()

    def finish(self) -> None:
        """Wait for what has been noted to be written and logged, unless that hangs."""
        self._writer.finish()
        self._alerts.finish()


def _make(folder: Location) -> None:
    with contextlib.suppress(OSError):  # The history then stays where it is.
        folder.make()
