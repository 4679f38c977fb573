"""One attempt of a stage with ``resume``: what it finds at its entry, and leaves at its exit."""

import functools
import json
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, cast

import attrs

from pglife._core import barrier, blame, life, voting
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
from pglife._resume import finished, format1, records
from pglife._resume.attempt import Attempt, Membership
from pglife._resume.body import Body, Invocation
from pglife._resume.draft import Draft, Save
from pglife._resume.history import History
from pglife._resume.inputs import files, watching
from pglife._resume.locks import Locks
from pglife._resume.loop.host import Options
from pglife._resume.loop.keeper import Keeper
from pglife._resume.records import Key, digest_of
from pglife._text import shown
from pglife._torch.checkpoints import saves

logger = logging.getLogger("pglife")

# A member's votes at the exit
_AGAIN = "again-"  # a later run cannot skip the body; then the member's number
_GAVE = "gave-"  # then a digest of its outcome
_KEPT = "kept"  # it has had a loop with `keep`
_NOT_LEFT = "not-left"  # it has no state of that loop yet to write
_NOT_STOPPED = "not-stopped"  # by pglife


class Resuming:
    """The core's ``RecordStore``, a ``Commit``, and the ``Host`` of its loop."""

    needs_all = True

    def __init__(
        self, job: Job, scope: Scope, request: Request, body: Body, locks: Locks, history: History
    ) -> None:
        assert request.resume
        self._job, self._scope, self._request = job, scope, request
        self._body, self._locks, self._history = body, locks, history
        self._folder = Path(os.path.realpath(request.resume))
        self.groups = cast(ScopeResources, scope.groups)
        self.keeper: Keeper | None = None
        self.identity = ""  # tells this call from all others, for the stages inside it
        self.writing_time = 0.0
        self._writing: Future[None] | None = None
        self._thread: Thread | None = None
        self._interruptions = job.interruptions()
        self._returned: list[object] = []
        self._finished: Save | None = None
        self._written: Path | None = None  # its last record
        self._token = ""
        self._reason = ""  # why a later run cannot skip it

    def reading(self) -> Catching:
        return _using(self._folder)

    # The entry

    def history(self) -> str:
        groups, request = self.groups, self._request
        membership = Membership(
            member=groups.rank, size=len(self._scope.plan.members), devices=groups.devices
        )
        name, title = request.name, self._scope.plan.name
        self.attempt = Attempt(
            self._folder, name, title, self._body, self._history, membership, shares=request.share
        )
        if groups.rank >= 0:
            with watching.paused():
                self._body.look(
                    request.ignore,
                    self._job.rank,
                    has_version=request.version is not None,
                    is_first=groups.rank == 0,
                )
        return json.dumps([self._history.chain, self._history.latest()])

    def merge(self, histories: dict[int, str], /) -> str:
        chains, given = zip(*map(json.loads, set(histories.values())), strict=True)
        chain = barrier.digest_of(" ".join(sorted(set(chains) - {""})))
        return json.dumps([chain, sorted({tuple(each) for row in given for each in row})])

    def look(self, history: str, /) -> str:
        job, body = self._job, self._body
        key = Key(
            stage=names_of(job),
            version=self._request.version,
            is_call=body.is_call,
            arguments=body.digests.by_name,
            position=position_in(job) + ([body.item.repeat] if body.item else []),
            history=around(job, self._history),
        )
        with self.reading(), watching.paused():
            self._locks.hold(self._folder)
            finding = self.attempt.search(key, json.loads(history)[0])
        return finding

    def compare(self, history: str, finding: str, /) -> str | None:
        attempt, body = self.attempt, self._body
        attempt.learn(finding, map(tuple, json.loads(history)[1]), " / ".join(names_of(self._job)))
        self.identity = attempt.finding.identity
        candidates = attempt.candidates(are_finished=True)
        if self.groups.rank < 0:
            return "" if candidates else None
        with self.reading(), watching.paused():
            self._locks.require_shared(self._folder, f"rank {self._job.rank} ({self._job.who})")
            found = attempt.objections(candidates, body.inputs, body.survey.objects.nodes)
        return found if candidates else None

    def weigh(self, objections: dict[int, str], /) -> str:
        return attempts.first_objections(objections)

    def inspect(self, objections: str, /) -> bool:
        attempt, is_member = self.attempt, self.groups.rank >= 0
        chosen = objections and attempt.choose(attempt.candidates(are_finished=True), objections)
        with self.reading():
            if chosen:
                attempt.use(chosen, self._body.inputs if is_member else {})
            elif is_member and (loops := attempt.candidates(are_finished=False)):
                attempt.verify(loops[0])
            elif self.groups.rank == 0 and not any(e.is_own for e in attempt.finding.candidates):
                attempt.tell_of_none()
        self._history.use(attempt.home)
        self._mark = self._history.mark()
        return bool(chosen)

    # The body

    @handlers.deferring
    def begin_body(self) -> None:
        if self.groups.rank >= 0:
            self.groups.undo.callback(self._close)
            with self.reading():
                self.attempt.begin_body(self.attempt.roll_back())
            self._body.files.watch.start(self.groups.undo)

    def _close(self) -> None:
        if self.keeper:
            self.keeper.close()
        self.keeper = self._finished = None
        self._returned = []

    def run(self) -> Any:
        """On a member of a decorated stage."""
        body = self._body
        assert isinstance(body, Invocation)
        if not self._scope.is_skipped:
            self.begin_body()
            self._returned = [result := body.function()]
            return result
        return self._put_back(body)

    @handlers.deferring
    def _put_back(self, body: Invocation) -> Any:
        reader = self.attempt.reader
        assert reader
        if reader.record.has_format_1:
            result = format1.put_back(reader, body, has_result=self._has_result)
        else:
            moved = files.moves(self.attempt.saved, body.inputs)
            result = finished.put_back(reader, body, moved, has_result=self._has_result)
        self.attempt.restore_random(reader)
        return result

    @property
    def _has_result(self) -> bool:
        return self.groups.rank == 0 or not self._request.share

    @property
    def is_innermost(self) -> bool:
        return owned.innermost_stage(self._job)[0] is self._scope

    @property
    def is_cut_short(self) -> bool:
        """After a signal that the user's code may have acted on, it may have returned early."""
        return self._scope.is_cut_short or self._job.interruptions() > self._interruptions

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
        if self.is_writing:
            self.groups.background.finish_saves(id(self.connect()))
        self._job.check()

    def connect(self) -> Any:
        """Gives the group for records. Every member calls this."""
        return self.groups.background.side_group("records")

    def write(self, save: Save) -> None:
        """In the background, after the last. Every member calls this."""
        self.await_record()
        self._require_sound(save)
        if self._writing is None:
            self.groups.undo.callback(self._let_go)
        self._let_go()
        attempt, group, record = self.attempt, self.connect(), None
        attempt.number += 1
        if self.groups.rank == 0:
            record = attrs.evolve(
                attempt.template(), state=save.state, step=save.step, token=self._token
            )
        draft_name = f"{records.DRAFT}{attempt.finding.nonce}-{attempt.number}"
        self._written = self._folder / attempt.home / records.name_of(save.state, attempt.number)
        draft = Draft(self._written.with_name(draft_name), self._written.name, record, save, group)
        earlier = self.groups.background.before_record()
        self._writing = done = Future[None]()
        self.groups.background.add_save(done, group)
        try:
            task = functools.partial(self._write, draft, earlier, done)
            self._thread = threads.in_background("record", task)
        except BaseException as error:
            blame.interrupt(self._job, self._scope, error)  # it may or may not have begun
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
        """Its trouble fails the stage, so that no rank trains on in the belief that it is saved."""
        saves.savers.add(thread := threading.get_ident())
        began = time.monotonic()
        try:
            # A later run would not make an earlier save again, and so would lose it.
            if lost := earlier():
                self._fail(lost, lost)
            else:
                protocol.write(draft, self.groups.rank, len(self.groups.ranks))
        except Exception as error:
            self._fail(error, self._unwritten(error))
        finally:
            self.writing_time = time.monotonic() - began
            draft.close()
            saves.savers.discard(thread)
            done.set_result(None)

    def _fail(self, error: BaseException, told: BaseException) -> None:
        job, scope = self._job, self._scope
        if isinstance(error, Exception) and (symptom := job.symptom_of(error)):
            protocol.declare(job, scope, Fault(error, symptom))
        else:
            job.fail(scope, attrs.evolve(blame.describe(job, scope, told), origin=0))

    def _let_go(self) -> None:
        thread, self._thread = self._thread, None
        threads.let_go(thread, not self.is_writing)

    def _unwritten(self, error: Exception) -> ResumeError:
        home = self._folder / self.attempt.home
        cause = next((each for each in chain(error) if isinstance(each, OSError)), None)
        found = records.unusable(home, cause or OSError(f"writing a record raised {error!r}"))
        found.__cause__ = error
        return found

    # The exit

    def prepare(self, job: Job, scope: Scope) -> Sequence[str]:
        if self.groups.rank < 0 or scope.is_skipped:
            return ()
        keeper = self.keeper
        votes = [_KEPT] * bool(keeper) + [_NOT_LEFT] * (not (keeper and keeper.left))
        votes += [_NOT_STOPPED] * (not job.has_stopped)
        scope.is_cut_short = self.is_cut_short
        if scope.is_cut_short and not job.has_stopped and (self._returned or keeper):
            message = (
                "pglife: on rank %d, stage %s ended after Ctrl-C, or a signal that another "
                "handler takes. That may be why, so a later run goes on from the record before."
            )
            logger.warning(message, job.rank, shown(scope.plan.name))
        if self._returned and not scope.is_cut_short:
            try:
                votes.append(_GAVE + self._take())
            except finished.NotRecorded as reason:
                self._reason = str(reason)
                votes.append(f"{_AGAIN}{self.groups.rank}")
        return votes

    def _take(self) -> str:
        """Take this member's part of the finished record, and return a digest of its outcome."""
        body, name = self._body, finished.SHARED if self._request.share else finished.RESULT
        result = {name: self._returned[0]} if self._has_result else {}
        with body.contents.unchanging():
            taken, unseeded = finished.take(
                body, result, self.groups.devices, len(self.groups.ranks)
            )
            inputs = body.survey.noted(body.inputs, taken.paths, unseeded)
        inputs |= taken.inputs() | self.attempt.late_inputs()
        self._finished = Save(
            state=records.FINISHED, items=taken.items, divided=taken.divided, inputs=inputs
        )
        return finished.outcome_of(taken, body)

    def commit(self, job: Job, scope: Scope, votes: voting.Votes) -> None:
        left = self.keeper.left if self.keeper and _NOT_LEFT not in votes else None
        if voting.CUT_SHORT in votes:
            # A loop that had been left before the stop came has ended all the same.
            self._write_last(left if _NOT_STOPPED not in votes else None)
            return
        attempt, history = self.attempt, self._history
        again = [int(word.removeprefix(_AGAIN)) for word in votes if word.startswith(_AGAIN)]
        if again and self.groups.rank == min(again):
            message = "pglife: stage %s cannot be skipped by a later run, because %s"
            logger.warning(message, shown(scope.plan.name), self._reason)
        is_recorded = self._body.is_call and not again
        if scope.is_skipped and attempt.used:
            self._token = attempt.used.token
        elif is_recorded:
            self._token = digest_of(sorted(word for word in votes if word.startswith(_GAVE)))
        if is_recorded and self._finished:
            self._write_last(self._with_files(self._finished))
        elif not is_recorded:
            self._write_last(left)
            self._note_later_writes()
        history.rollbacks.pop(self.identity, None)
        if is_recorded:
            history.rewind(self._mark)
            history.give(attempt.full_name, self._token)
        if self._body.is_call or _KEPT in votes:
            old = attempt.used if attempt.used and attempt.used.has_format_1 else None
            history.chain = digest_of(history.chain, old.token if old else "")

    def _with_files(self, save: Save) -> Save:
        """Every member has returned, so each sees the files as the stage leaves them."""
        body = self._body
        named = body.survey.named | files.named_in(self._returned[0])
        return attrs.evolve(save, inputs=save.inputs | body.file_inputs(named, [], is_over=True))

    def _write_last(self, save: Save | None) -> None:
        if save:
            self.write(save)
            self.await_record()

    def _note_later_writes(self) -> None:
        """Code after a loop may write over a file that the loop wrote, and will do so again."""
        attempt = self.attempt
        self.await_record()
        path = self._written or (attempt.reader.path if attempt.reader else None)
        with self.reading(), watching.paused():
            if path and (record := records.read(path)).state == records.ENDED:
                saved = records.inputs_of(path, record, self.groups.rank)
                if (inputs := files.with_writes_as_they_are(saved)) != saved:
                    records.amend(path, self.groups.rank, inputs)


def keep_loop(job: Job, scope: Scope, options: Options) -> None:
    stage, resuming = shown(scope.plan.name), resuming_of(scope)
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
    """An item goes by its map's name, since its own holds an index that may change."""
    plans = [each.plan for each in job.scopes[1:] if each.plan.is_stage and not each.plan.is_item]
    return [name for plan in plans for name in (plan.name, plan.part_name) if name is not None]


def position_in(job: Job) -> list[int]:
    keepers = (each.keeper for each in map(resuming_of, job.scopes) if each)
    return [number for keeper in keepers if keeper for number in keeper.position]


def around(job: Job, history: History) -> str:
    """Return a digest of the calls with ``resume``, and the item of a map, that are running."""
    calls = [each.identity for each in map(resuming_of, job.scopes) if each and each.identity]
    return digest_of(calls, history.item)


def _using(folder: Path) -> Catching:
    def explain(error: OSError) -> None:
        raise records.unusable(folder, error) from error

    return Catching(OSError, explain)


def claim_folder(locks: Locks, given: Path) -> None:
    with _using(folder := Path(os.path.realpath(given))):
        locks.hold(folder)


def resuming_of(scope: Scope) -> Resuming | None:
    return cast("Resuming | None", scope.record_store)


def commits_of(scope: Scope) -> list[life.Commit]:
    return [found] if (found := resuming_of(scope)) else []
