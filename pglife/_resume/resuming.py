"""The link between the core and the records, for one attempt of a stage with ``resume``.

At the stage's entry, the core calls ``Resuming`` to find a finished record that lets it skip the
body. While the body runs, ``Resuming`` writes the records of a ``keep`` loop in the background. At
the exit it writes the finished record. ``attempt.py`` has the rules for choosing a record.
"""

import contextlib
import functools
import json
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, cast

import attrs

from pglife._core import blame, comparing, life, voting
from pglife._core import record_protocol as protocol
from pglife._core.catching import Catching
from pglife._core.job import Job
from pglife._core.ports import Fault
from pglife._core.scope import Scope
from pglife._diagnostics.failure import chain
from pglife._errors import ResumeError, UsageError
from pglife._groups import owned
from pglife._groups.owned import ScopeResources
from pglife._options.options import Request
from pglife._os import handlers, threads
from pglife._os.threads import Thread
from pglife._resume import attempt as attempts
from pglife._resume import finished, format1, own_folder, records
from pglife._resume.attempt import Attempt, Membership
from pglife._resume.body import Body, Invocation
from pglife._resume.disk import amendments, homes
from pglife._resume.draft import Draft, Save
from pglife._resume.exits.requests import Requests
from pglife._resume.folders import Folders
from pglife._resume.history import History
from pglife._resume.inputs import files, watching
from pglife._resume.loop.interface import KeepOptions
from pglife._resume.loop.keeper import Keeper
from pglife._resume.records import Key, digest_of
from pglife._resume.values import stamps
from pglife._storage.location import Location
from pglife._text import shown
from pglife._torch.checkpoints import saves

logger = logging.getLogger("pglife")

# These are the votes that a member can bring to the stage's exit.
_CANNOT_SKIP = "again-"  # A later run cannot skip the body. The member's number follows.
_OUTCOME = "gave-"  # A digest of the member's outcome follows.
_HAD_LOOP = "kept"  # The member has had a loop with `keep`.
_NO_FINAL_SAVE = "not-left"  # The member has no last state of that loop that is still to write.
_HAD_FOLDER = "folder"  # The member has asked for `Stage.folder`.
_NOT_STOPPED = "not-stopped"  # pglife has not stopped this member.


class Resuming:
    """One rank's dealings with records during one attempt of a stage.

    This class has three roles. It is the core's ``RecordStore`` at the entry, a ``Commit`` at the
    exit, and the ``RecordWriter`` of the stage's ``keep`` loop in between. Ranks that are no
    members have one too, and their ``groups.rank`` is negative.
    """

    needs_all = True

    def __init__(
        self,
        job: Job,
        scope: Scope,
        request: Request,
        body: Body,
        folders: Folders,
        history: History,
    ) -> None:
        assert request.resume
        self._job = job
        self._scope = scope
        self._request = request
        self._body = body
        self._claims = folders.claims
        self._usage = folders.usage
        self._history = history
        self._folder = folders.of(request)
        self.groups = cast(ScopeResources, scope.groups)
        self.keeper: Keeper | None = None
        # This digest tells the call from all others. The keys of the stages inside it include it.
        self.identity = ""
        self.writing_time = 0.0  # the seconds that the last record took to write
        self._writing: Future[None] | None = None
        self._thread: Thread | None = None
        self._interruptions = job.interruptions()
        self._returned: list[object] = []  # the body's result, once it has returned one
        self._finished: Save | None = None
        # This is the last record that this attempt has begun to write.
        self._written: Location | None = None
        self._note: own_folder.StartNote | None = None
        self._is_running = False  # whether this member is in the body
        self._pid = os.getpid()
        self._token = ""  # a digest of all members' outcomes
        self._reason = ""  # why a later run cannot skip the stage

    def reading(self) -> Catching:
        """Return a context in which an ``OSError`` becomes a ``ResumeError`` about the folder."""
        return _using(self._folder)

    # The entry. The core calls these methods in this order.

    def history(self) -> str:
        """Take the body's inventory, and return this rank's history of earlier calls as JSON."""
        groups = self.groups
        request = self._request
        membership = Membership(
            member=groups.rank, size=len(self._scope.plan.members), devices=groups.devices
        )
        self.attempt = Attempt(
            self._folder,
            request.name,
            self._scope.plan.name,
            self._body,
            self._history,
            membership,
            shares=request.share,
        )
        if groups.rank >= 0:
            stamps.run_folders.append(f"{self._folder}/")
            groups.undo.callback(stamps.run_folders.pop)
            with watching.paused():
                self._body.take_inventory(
                    request.ignore,
                    self._job.rank,
                    has_version=request.version is not None,
                    is_first=groups.rank == 0,
                )
            inventory = self._body.inventory
            if inventory.installed:
                groups.undo.callback(inventory.installed.after_stage, inventory.assigned)
            self._body.inputs |= files.place_of_records(self._folder)
        return json.dumps([self._history.chain, self._history.latest()])

    def merge(self, histories: dict[int, str], /) -> str:
        """Combine the ranks' histories into one, which all of them then use."""
        chains, given = zip(*map(json.loads, set(histories.values())), strict=True)
        chain = comparing.digest_of(" ".join(sorted(set(chains) - {""})))
        return json.dumps([chain, sorted({tuple(each) for row in given for each in row})])

    def look(self, history: str, /) -> str:
        """Claim the folder, and return what a search finds there. This runs on the first member."""
        job = self._job
        body = self._body
        key = Key(
            stage=names_of(job),
            version=self._request.version,
            is_call=body.is_call,
            arguments=body.digests.by_name,
            position=position_in(job) + ([body.item.repeat] if body.item else []),
            history=around(job, self._history),
        )
        with self.reading(), watching.paused():
            if self._history.item:  # The map's first rank has made the claim.
                self._claims.share(self._folder)
            else:
                self._claims.hold(self._folder)
            self._usage.begin(self._folder, self._history.run)
            finding = self.attempt.search(key, json.loads(history)[0])
        return finding

    def compare(self, history: str, finding: str, /) -> str | None:
        """Return this rank's objections to the finished records, or None if there are none such."""
        attempt = self.attempt
        body = self._body
        attempt.learn(finding, map(tuple, json.loads(history)[1]), " / ".join(names_of(self._job)))
        self.identity = attempt.finding.identity
        candidates = attempt.at_entry
        if self.groups.rank < 0:
            return "" if candidates else None
        with self.reading(), watching.paused():
            self._claims.require_shared(self._folder, f"rank {self._job.rank} ({self._job.who})")
            found = attempt.objections(candidates, body.inputs, body.inventory.objects.nodes)
        return found if candidates else None

    def weigh(self, objections: dict[int, str], /) -> str:
        """Return the strongest of the ranks' objections to each record."""
        return attempts.first_objections(objections)

    def inspect(self, objections: str, /) -> bool:
        """Choose a finished record, and return whether the stage is skipped.

        Each member also verifies its share of the record that the attempt will load first.
        """
        attempt = self.attempt
        is_member = self.groups.rank >= 0
        chosen = attempt.choose_at_entry(objections)
        with self.reading():
            if chosen:
                attempt.use(chosen, self._body.inputs if is_member else {})
            else:
                self._prepare_to_run()
        self._history.use(self._folder / attempt.home)
        self._note_usage()
        self._savepoint = self._history.savepoint()
        return bool(chosen)

    def _prepare_to_run(self) -> None:
        attempt = self.attempt
        attempt.use_start()
        if self.groups.rank < 0:
            return
        with watching.paused():
            self._claims.try_saving(self._folder)
        attempt.copy_folder()
        has_own = any(each.is_own for each in attempt.finding.candidates)
        if attempt.of_loop:
            attempt.verify(attempt.of_loop[0])
        elif self.groups.rank == 0 and not (has_own or attempt.folder_of):
            attempt.log_no_record()

    def _note_usage(self) -> None:
        """Note the homes that this call has taken, for ``records prune`` and for ``Stage``."""
        attempt = self.attempt
        used = []
        if attempt.used and not attempt.used.is_copied:
            used = [attempt.used.folder, attempt.used.home]
        for home in attempt.home, attempt.own_folder.parent.name, *used:
            self._usage.add(self._folder / home)
        self.groups.folder = attempt.own_folder.address

    # The body

    @handlers.deferring
    def begin_body(self) -> None:
        """Put back the state in which the body first began, and start to note its files."""
        if self.groups.rank >= 0:
            self.groups.undo.callback(self._close)
            with self.reading():
                self.attempt.begin_body(self.attempt.roll_back())
            self._body.files.activity.start(self.groups.undo)
            self._is_running = True
            start = self.attempt.folder_of
            if start and start.state == records.STARTED and start.accepted_in:
                self.own_folder()
                with self.reading(), watching.paused():
                    self.attempt.settle_accept()
            elif len(self.groups.ranks) > 1 and self._body.may_ask_for_folder:
                with self.reading():
                    self._begin_note()

    def own_folder(self) -> str:
        """Return ``Stage.folder``. A member in the body first notes its inputs, and makes it."""
        attempt = self.attempt
        folder = attempt.own_folder
        if not self._is_running or os.getpid() != self._pid:
            return folder.address
        if not attempt.has_given_folder:
            with self.reading():
                self._begin_note()
                if self._note:
                    record = attempt.template()
                    self._note.publish(
                        attrs.evolve(record, state=records.STARTED, written=time.time())
                    )
                with watching.paused():
                    folder.make()
            attempt.has_given_folder = True
            self._body.files.activity.before_write = self._before_write
        elif self._note and not self.keeper:
            self._note.update()
        return folder.address

    def _begin_note(self) -> None:
        """Note this member's inputs, unless the record of a loop already answers for the folder."""
        attempt = self.attempt
        if attempt.reader or (attempt.folder_of and attempt.folder_of.state != records.STARTED):
            self._note = None
            return
        if self._note:
            self._note.update()
            return
        path = self._folder / attempt.home / records.STARTED
        self._note = own_folder.StartNote(path, self._body, self.groups.rank, attempt.late_inputs)
        self._note.begin(attempt.start)
        activity = self._body.files.activity
        activity.before_write = self._before_write
        if len(self.groups.ranks) > 1:
            activity.before_read = self._before_read

    def _before_write(self, path: str) -> None:
        if self.attempt.has_given_folder:
            own_folder.refuse_as_path(self.attempt.own_folder, path)
        if self._note and not self.keeper:
            self._note.update(path)

    def _before_read(self) -> None:
        if self._note and not self.keeper:
            self._note.update_for_read()

    def _note_at_close(self) -> None:
        """Bring the note up to date, or begin one if a library has asked on another member."""
        if self._note:
            self._note.update()
        elif self._is_running and len(self.groups.ranks) > 1:
            with contextlib.suppress(OSError), watching.paused():
                if records.manifest_of(self._folder / self.attempt.home / records.STARTED):
                    self._begin_note()

    def _close(self) -> None:
        self._note_usage()
        if not (self.keeper or self._written):
            self._note_at_close()
        self._is_running = False
        self._body.files.activity.before_write = None
        self._body.files.activity.before_read = None
        self._note = None
        if self.keeper:
            self.keeper.close()
        self.keeper = None
        self._finished = None
        self._returned = []

    def run(self) -> Any:
        """Run a decorated stage's body on a member, or get its result from the record."""
        body = self._body
        assert isinstance(body, Invocation)
        if not self._scope.is_skipped:
            self.begin_body()
            result = body.function()
            self._returned = [result]
            return result
        return self._put_back(body)

    @handlers.deferring
    def _put_back(self, body: Invocation) -> Any:
        """Repeat the changes of a skipped stage from its record, and return its result."""
        reader = self.attempt.reader
        assert reader
        if reader.record.has_format_1:
            result = format1.put_back(reader, body, has_result=self._has_result)
        else:
            result = finished.put_back(reader, body, has_result=self._has_result)
        self.attempt.restore_random(reader)
        return result

    @property
    def _has_result(self) -> bool:
        """Return whether this member's result is recorded.

        With ``share``, only the first one's is.
        """
        return self.groups.rank == 0 or not self._request.share

    @property
    def is_innermost(self) -> bool:
        return owned.innermost_stage(self._job)[0] is self._scope

    @property
    def is_cut_short(self) -> bool:
        """Return whether the body may have returned early because of a stop or a signal."""
        return self._scope.is_cut_short or bool(self._interruption() or self.requests.reason())

    @property
    def requests(self) -> Requests:
        return self._body.requests

    def _interruption(self) -> str:
        """Return why a signal may have made the body return early, or "" if none has come."""
        if self._job.interruptions() > self._interruptions:
            return "it has returned after Ctrl-C, or after a signal that your own code handles"
        return ""

    @property
    def has_other_work(self) -> bool:
        return self.groups.background.has_other_work

    @property
    def wrappers(self) -> Sequence[Any]:
        return self.groups.wrappers

    @property
    def is_writing(self) -> bool:
        return bool(self._writing and not self._writing.done())

    def await_record(self) -> None:
        """Wait for the record that is being written, and raise if the job has failed."""
        if self.is_writing:
            self.groups.background.finish_saves(id(self.connect()))
        self._job.check()

    def connect(self) -> Any:
        """Return the process group over which records are written. Every member calls this."""
        return self.groups.background.side_group("records")

    def write(self, save: Save) -> None:
        """Wait for the previous record, then start to write this one in the background.

        Every member calls this.
        """
        self.await_record()
        self._require_sound(save)
        if self._writing is None:
            self.groups.undo.callback(self._drop_thread)
        self._drop_thread()
        attempt = self.attempt
        group = self.connect()
        record = None
        attempt.number += 1
        if self.groups.rank == 0:
            record = attrs.evolve(
                attempt.template(), state=save.state, step=save.step, token=self._token
            )
        name = homes.name_of(save.state, attempt.number, attempt.finding.nonce)
        self._written = self._folder / attempt.home / name
        draft = Draft(self._written, self._claims, record, save, group)
        earlier = self.groups.background.before_record()
        done = Future[None]()
        self._writing = done
        self.groups.background.add_save(done, group)
        try:
            task = functools.partial(self._write, draft, earlier, done)
            self._thread = threads.in_background("record", task)
        except BaseException as error:
            blame.interrupt(self._job, self._scope, error)  # The thread may or may not have begun.
            raise

    def _require_sound(self, save: Save) -> None:
        """Wait until the copies have reached the host, and raise if they may hold garbage.

        An abort releases a device's queued work with garbage in its tensors. But the failure or
        the backend's fault is known before that, so copies that are whole before either are good.
        """
        arrivals = [each for item in save.items.values() for each in item.arrivals]
        if arrivals:
            with self._job.waiting("waiting for the GPU"):
                for each in arrivals:
                    each.synchronize()
        owned.check(self._job)

    def _write(
        self, draft: Draft, earlier: Callable[[], BaseException | None], done: Future[None]
    ) -> None:
        """Write the draft. This runs on the background thread.

        An error fails the stage, so that no rank trains on in the belief that it is saved.
        ``earlier`` waits for the user's own saves, and returns the error of one that has failed.
        """
        thread = threading.get_ident()
        saves.savers.add(thread)
        began = time.monotonic()
        try:
            # A later run would not make an earlier save again, and so would lose it.
            if lost := earlier():
                self._fail(lost, lost)
            else:
                with watching.paused():
                    protocol.write(draft, self.groups.rank, len(self.groups.ranks))
                    self.attempt.settle_accept()
                if self.groups.rank == 0:
                    name = self._scope.plan.name
                    self._job.history.saved(name, *draft.position, time.monotonic() - began)
                if draft.is_last:  # No run goes back behind this record, so it needs no spares.
                    self._body.files.activity.spares = None
        except Exception as error:
            self._fail(error, self._unwritten(error))
        finally:
            self.writing_time = time.monotonic() - began
            draft.close()
            saves.savers.discard(thread)
            done.set_result(None)

    def _fail(self, error: BaseException, reported: BaseException) -> None:
        """Fail the stage with ``reported``, unless ``error`` is a symptom of a backend's fault."""
        job = self._job
        scope = self._scope
        if isinstance(error, Exception) and (symptom := job.symptom_of(error)):
            protocol.declare(job, scope, Fault(error, symptom))
        else:
            job.fail(scope, attrs.evolve(blame.describe(job, scope, reported), origin=0))

    def _drop_thread(self) -> None:
        thread, self._thread = self._thread, None
        threads.let_go(thread, not self.is_writing)

    def _unwritten(self, error: Exception) -> ResumeError:
        """Return the error that tells the user why a record could not be written."""
        if isinstance(error, ResumeError):
            return error
        home = self._folder / self.attempt.home
        cause = next((each for each in chain(error) if isinstance(each, OSError)), None)
        found = records.unusable(home, cause or OSError(f"writing a record raised {error!r}"))
        found.__cause__ = error
        return found

    # The exit

    def prepare(self, job: Job, scope: Scope) -> Sequence[str]:
        """Snapshot what this member has made, and return its votes for the exit."""
        if self.groups.rank < 0 or scope.is_skipped:
            return ()
        keeper = self.keeper
        votes = []
        if keeper:
            votes.append(_HAD_LOOP)
        if self.attempt.has_given_folder:
            votes.append(_HAD_FOLDER)
        if not (keeper and keeper.final_save):
            votes.append(_NO_FINAL_SAVE)
        if not job.has_stopped:
            votes.append(_NOT_STOPPED)
        reason = self._interruption() or self.requests.reason_at_end()
        scope.is_cut_short |= bool(reason)
        if reason and not job.has_stopped and (self._returned or keeper):
            message = (
                "pglife: on rank %d, stage %s may have ended early, so a later run goes on from "
                "its last save, or begins it again if it has none. The reason is that %s."
            )
            logger.warning(message, job.rank, shown(scope.plan.name), reason)
        if self._returned and not scope.is_cut_short:
            try:
                votes.append(_OUTCOME + self._take())
            except finished.NotRecorded as reason:
                self._reason = str(reason)
                votes.append(f"{_CANNOT_SKIP}{self.groups.rank}")
        return votes

    def _take(self) -> str:
        """Take this member's part of the finished record, and return a digest of its outcome."""
        body = self._body
        name = finished.SHARED if self._request.share else finished.RESULT
        result = {name: self._returned[0]} if self._has_result else {}
        with body.contents.unchanging():
            taken, unseeded = finished.take(
                body, result, self.groups.devices, len(self.groups.ranks)
            )
            inputs = body.inventory.noted(body.inputs, taken.paths, unseeded)
        inputs |= taken.inputs() | self.attempt.late_inputs()
        self._finished = Save(
            state=records.FINISHED, items=taken.items, divided=taken.divided, inputs=inputs
        )
        outcome = finished.outcome_of(taken, body)
        if self.attempt.has_given_folder and self._folder.local is None:
            # What it has written there is not seen, so later stages must take it for changed.
            return digest_of(outcome, self.attempt.finding.nonce)
        return outcome

    def commit(self, job: Job, scope: Scope, votes: voting.Votes) -> None:
        """Write the stage's last record, given the votes of all members."""
        final_save = None
        if self.keeper and _NO_FINAL_SAVE not in votes:
            final_save = self.keeper.final_save
        if voting.CUT_SHORT in votes:
            # A loop that had been left before the stop came has ended all the same.
            if _NOT_STOPPED not in votes:
                self._write_last(final_save)
            return

        unskippable = [
            int(vote.removeprefix(_CANNOT_SKIP)) for vote in votes if vote.startswith(_CANNOT_SKIP)
        ]
        if unskippable and self.groups.rank == min(unskippable):
            message = "pglife: stage %s cannot be skipped by a later run, because %s"
            logger.warning(message, shown(scope.plan.name), self._reason)
        is_recorded = self._body.is_call and not unskippable
        if scope.is_skipped and self.attempt.used:
            self._token = self.attempt.used.token
        elif is_recorded:
            self._token = digest_of(sorted(vote for vote in votes if vote.startswith(_OUTCOME)))

        if is_recorded and self._finished:
            self._write_last(final_save)  # This has what the loop kept, such as its optimizer.
            self._write_last(self._with_files(self._finished))
        elif not is_recorded:
            self._write_last(final_save)
            self._note_later_writes()
            if _HAD_FOLDER in votes and self.groups.rank == 0:
                with self.reading(), watching.paused():
                    homes.mark_over(self._folder / self.attempt.home)
        self._add_to_history(is_recorded=is_recorded, had_loop=_HAD_LOOP in votes)

    def _add_to_history(self, *, is_recorded: bool, had_loop: bool) -> None:
        """Note the stage's success for later calls of this run."""
        attempt = self.attempt
        history = self._history
        history.rollbacks.pop(attempt.call, None)
        if is_recorded:
            # A run that skips this stage never makes the calls inside it, so they must not count.
            history.rewind(self._savepoint)
            history.give(attempt.full_name, self._token)
        if self._body.is_call or had_loop:
            old = attempt.used if attempt.used and attempt.used.has_format_1 else None
            history.chain = digest_of(history.chain, old.token if old else "")

    def _with_files(self, save: Save) -> Save:
        """Add the stage's files to the inputs of the finished record.

        Every member has returned by now, so each sees the files as the stage leaves them.
        """
        body = self._body
        named = body.inventory.named | files.named_in(self._returned[0])
        return attrs.evolve(save, inputs=save.inputs | body.file_inputs(named, [], is_over=True))

    def _write_last(self, save: Save | None) -> None:
        if save:
            self.write(save)
            self.await_record()

    def _note_later_writes(self) -> None:
        """Amend the record of an ended loop with the present digests of the files that it wrote.

        Code after the loop may write over such a file, and a later run will do so again.
        """
        attempt = self.attempt
        self.await_record()
        path = self._written or (attempt.reader.path if attempt.reader else None)
        with self.reading(), watching.paused():
            if path and (record := records.read(path)).state == records.ENDED:
                saved = amendments.inputs_of(path, record, self.groups.rank)
                if (inputs := files.with_writes_as_they_are(saved)) != saved:
                    amendments.amend(path, self.groups.rank, inputs)


def keep_loop(job: Job, scope: Scope, options: KeepOptions) -> None:
    """Give the stage its ``keep`` loop. Raise if it has no folder, or has such a loop already."""
    stage = shown(scope.plan.name)
    resuming = resuming_of(scope)
    if resuming is None:
        raise UsageError(
            f"lockstep() was given `keep`, but stage {stage} has no folder to keep it in. Give "
            "the stage `resume`, such as resume='runs/7'."
        )
    if resuming.keeper:
        raise UsageError(
            f"stage {stage} already has a loop with `keep`, and a record holds one. Put `keep` "
            "on the outer loop, such as that over epochs, or give each loop a stage."
        )
    resuming.keeper = Keeper(job, scope, resuming, options)


def names_of(job: Job) -> list[str]:
    """Return the names of the open stages and their parts, the outermost first.

    An item goes by its map's name, since its own name holds an index that may change.
    """
    plans = [each.plan for each in job.scopes[1:] if each.plan.is_stage and not each.plan.is_item]
    return [name for plan in plans for name in (plan.name, plan.part_name) if name is not None]


def position_in(job: Job) -> list[int]:
    """Return the positions of the ``keep`` loops of all open stages, as one list."""
    keepers = (each.keeper for each in map(resuming_of, job.scopes) if each)
    return [number for keeper in keepers if keeper for number in keeper.position]


def around(job: Job, history: History) -> str:
    """Return a digest of the calls with ``resume``, and the item of a map, that are running."""
    calls = [each.identity for each in map(resuming_of, job.scopes) if each and each.identity]
    return digest_of(calls, history.item)


def _using(folder: Location) -> Catching:
    """Return a context that turns an ``OSError`` into a ``ResumeError`` about this folder."""

    def explain(error: OSError) -> None:
        raise records.unusable(folder, error) from error

    return Catching(OSError, explain)


def claim_folder(folders: Folders, request: Request) -> None:
    """Make the request's folder if it is missing, and claim it for this job."""
    folder = folders.of(request)
    with _using(folder), watching.paused():
        folders.claims.hold(folder)


def resuming_of(scope: Scope) -> Resuming | None:
    """Return the scope's ``Resuming``, or None if it has no ``resume``."""
    return cast("Resuming | None", scope.record_store)


def commits_of(scope: Scope) -> list[life.Commit]:
    """Return what the core has to commit at the scope's exit for the sake of its records."""
    return [found] if (found := resuming_of(scope)) else []
