"""One attempt of a stage with ``resume``: what it finds at its entry, and leaves at its exit."""

import functools
import json
import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Protocol, cast

import attrs

from pglife._core import blame, life, news
from pglife._core import records as protocol
from pglife._core.catching import Catching
from pglife._core.job import Job
from pglife._core.ports import Fault
from pglife._core.scope import Scope
from pglife._diagnostics.failure import chain
from pglife._diagnostics.handlers import raise_if_a_handlers
from pglife._errors import ResumeError
from pglife._resume import randomness, records, snapshot
from pglife._resume.call import Invocation, NotRecorded
from pglife._resume.draft import Draft
from pglife._resume.history import History
from pglife._resume.holders import Holder
from pglife._resume.locks import Locks
from pglife._resume.reading import Reader
from pglife._resume.records import Key, Record, digest_of
from pglife._runtime import owned
from pglife._runtime.options import Request
from pglife._runtime.owned import DefaultGroups
from pglife._text import shown
from pglife._torch import saves, threads

logger = logging.getLogger("pglife")

Items = Mapping[str, snapshot.Item]

# A member's news at the exit
_AGAIN = "again-"  # a later run cannot skip the body; then the member's number
_KEPT = "kept"  # it has had a loop with `keep`
_NOT_LEFT = "not-left"  # it has no state of that loop yet to write
_NOT_STOPPED = "not-stopped"  # by pglife


class KeepLoop(Protocol):
    holders: Mapping[str, Holder]
    position: list[int]

    def left_early(self) -> "Save | None": ...


@attrs.frozen(kw_only=True)
class Save:
    state: str
    items: Items
    divided: Sequence[str] = ()
    step: list[int] = attrs.field(factory=list)
    loop: str = ""


class Resuming:
    """The core's ``Shelf`` and a ``Commit``."""

    needs_all = True

    def __init__(
        self,
        job: Job,
        scope: Scope,
        request: Request,
        call: Invocation | None,
        locks: Locks,
        history: History,
    ) -> None:
        assert request.resume
        self._job, self._scope, self._call, self._locks = job, scope, call, locks
        self._version, self._shares = request.version, request.share
        self._folder = Path(os.path.realpath(request.resume))
        self.groups, self.records = cast(DefaultGroups, scope.groups), history
        self.reader: Reader | None = None  # of the record that it found
        self.loop: KeepLoop | None = None
        self._writing: Future[None] | None = None
        self._thread: threading.Thread | None = None
        self._result: object = None
        self._finished: Save | None = None
        self._left: Save | None = None
        self._reason = ""  # why a later run cannot skip it

    # The entry

    def history(self) -> str:
        return self.records.digest

    def look(self, history: str, /) -> str:
        # An item goes by its map's name, since its own holds an index that may change.
        plans = [e.plan for e in self._job.scopes[1:] if e.plan.is_stage and not e.plan.is_item]
        repeat = [self._call.item.repeat] if self._call and self._call.item else []
        loops = filter(None, (each.loop for each in map(resuming_of, self._job.scopes) if each))
        arguments, notes = self._call.digests if self._call else ({}, {})
        key = Key(
            stage=[
                name for plan in plans for name in (plan.name, plan.part_name) if name is not None
            ],
            version=self._version,
            is_call=self._call is not None,
            arguments=arguments,
            position=[number for loop in loops for number in loop.position] + repeat,
            history=history,
        )
        with _using(self._folder):
            self._locks.hold(self._folder)
            records.prune(home := self._folder / key.home)
            path = records.newest(home)
            found = (path, records.read(path)) if path else None
            self.records.explain(self._folder, key, self._scope.plan, notes, found)
        # Work that is done again may come out otherwise, so what follows it must run again too.
        is_done = found and found[1].state != records.PROGRESS
        token = found[1].token if found and is_done else os.urandom(8).hex()
        size = len(self._scope.plan.members)
        self._template = Record(key=key, state="", token=token, size=size, notes=notes)
        return json.dumps([key.home, path and path.name, token, os.urandom(4).hex()])

    def inspect(self, finding: str, /) -> bool:
        self._home, name, self._token, self._nonce = json.loads(finding)
        self._number, groups = records.number_of(name or ""), self.groups
        self.records.digest = self._home
        if groups.rank >= 0:
            with _using(self._folder):
                self._locks.require_shared(self._folder, f"rank {self._job.rank} ({self._job.who})")
                if name:
                    record = records.read(path := self._folder / self._home / name)
                    self.reader = Reader(
                        path, record, groups.rank, len(groups.ranks), groups.devices
                    )
                    self.reader.require_portable(but="result" if self._shares else "")
                    records.verify(path, record, groups.rank, len(groups.ranks))
        return bool(name == records.FINISHED)

    # The body

    def run(self) -> Any:
        """On a member of a decorated stage."""
        assert self._call
        if not self._scope.is_skipped:
            self._result = self._call.run()
            return self._result
        assert self.reader
        self.reader.restore("argument.", self._call.holders)
        result = None
        if self._has_result:
            name = "result" if "result" in self.reader.record.items else "shared"
            if name == "shared" and not self._shares:
                how = "it was written with share=True, and holds only the first member's result"
                raise records.misfit(self.reader.path, how, "Give it share=True again")
            result = self.reader.load(name, self._call.known())
        randomness.restore(self.reader.random_state(), self.groups.devices)
        return result

    @property
    def _has_result(self) -> bool:
        return self.groups.rank == 0 or not self._shares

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
        self._number += 1
        group, record = self.connect(), None
        if self.groups.rank == 0:
            record = attrs.evolve(self._template, state=save.state, step=save.step, loop=save.loop)
        path = self._folder / self._home / f"{records.DRAFT}{self._nonce}-{self._number}"
        name = records.name_of(save.state, self._number)
        draft = Draft(path, name, record, save.items, save.divided, group)
        earlier = self.groups.background.before_record()
        self._writing = done = Future[None]()
        self.groups.background.add_save(done, group)
        try:
            task = functools.partial(self._write, draft, earlier)
            self._thread = threads.in_background("record", task, done)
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
        try:
            # A later run would not make an earlier save again, and so would lose it.
            if lost := earlier():
                self._fail(lost, lost)
            else:
                protocol.write(draft, self.groups.rank, len(self.groups.ranks))
        except Exception as error:
            self._fail(error, self._unwritten(error))
        finally:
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
        home = self._folder / self._home
        cause = next((each for each in chain(error) if isinstance(each, OSError)), None)
        found = records.unusable(home, cause or OSError(f"writing a record raised {error!r}"))
        found.__cause__ = error
        return found

    # The exit

    def prepare(self, job: Job, scope: Scope) -> Sequence[str]:
        if self.groups.rank < 0 or scope.is_skipped:
            return ()
        self._left = self.loop.left_early() if self.loop else None
        words = [_KEPT] * bool(self.loop) + [_NOT_LEFT] * (not self._left)
        words += [_NOT_STOPPED] * (not job.has_stopped)
        if scope.is_cut_short and not job.has_stopped:
            message = (
                "pglife: rank %d left a loop of stage %s early, after a signal that your own "
                "handler takes. That may be why, so a later run goes on from the record before."
            )
            logger.warning(message, job.rank, shown(scope.plan.name))
        if self._call and self._call.has_returned and not scope.is_cut_short:
            try:
                self._finished = self._take(self._call)
            except NotRecorded as reason:
                self._reason = str(reason)
                words.append(f"{_AGAIN}{self.groups.rank}")
        return words

    def _take(self, call: Invocation) -> Save:
        result = {"shared" if self._shares else "result": self._result} if self._has_result else {}
        kept = list(self.loop.holders.values()) if self.loop else []
        items = call.take(result, kept, self.groups.devices, len(self.groups.ranks))
        divided = [f"argument.{name}" for name, each in call.holders.items() if each.is_divided]
        return Save(state=records.FINISHED, items=items, divided=divided)

    def commit(self, job: Job, scope: Scope, words: news.News) -> None:
        if news.CUT_SHORT in words:
            # A loop that had been left before the stop came has ended all the same.
            if self._left and words.isdisjoint([_NOT_LEFT, _NOT_STOPPED]):
                self.write(self._left)
                self.await_record()
            return
        again = [int(word.removeprefix(_AGAIN)) for word in words if word.startswith(_AGAIN)]
        if self._call and not again:
            save, before = self._finished, self._home  # the same if it is skipped
        elif self._call or _KEPT in words:
            save, before = None if _NOT_LEFT in words else self._left, self.records.digest
        else:
            return
        if again and self.groups.rank == min(again):
            message = "pglife: stage %s cannot be skipped by a later run, because %s"
            logger.warning(message, shown(scope.plan.name), self._reason)
        if save:
            self.write(save)
            self.await_record()
        self.records.digest = digest_of(before, self._token)


def _using(folder: Path) -> Catching:
    def explain(error: OSError) -> None:
        raise_if_a_handlers(error)
        raise records.unusable(folder, error) from error

    return Catching(OSError, explain)


def claim_folder(locks: Locks, given: Path) -> None:
    with _using(folder := Path(os.path.realpath(given))):
        locks.hold(folder)


def resuming_of(scope: Scope) -> Resuming | None:
    return cast("Resuming | None", scope.shelf)


def commits_of(scope: Scope) -> list[life.Commit]:
    return [found] if (found := resuming_of(scope)) else []
