"""A stage's work on other threads: saves, records and the futures of ``wait_for``."""

import asyncio
import concurrent.futures
import contextlib
import functools
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import attrs
import torch
import torch.distributed as dist

from pglife._core.job import Job
from pglife._errors import UsageError
from pglife._os import handlers
from pglife._rendezvous.directory import directory_of
from pglife._text import shown
from pglife._timing import timing
from pglife._torch import registry
from pglife._torch.following.lanes import followed


@attrs.define(eq=False)
class _Task:
    future: Future[Any]
    is_save: bool
    group: int = 0  # the id() of the one that it uses
    is_heeded: bool = False  # the user has asked for its outcome, and so answers for it

    def error(self) -> BaseException | None:
        future = self.future
        is_open = future.done() and not (future.cancelled() or self.is_heeded)
        return Future.exception(future) if is_open else None


class Background:
    """Any thread adds, and the user's waits."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._tasks: list[_Task] = []
        self._side_groups: dict[str, Any] = {}
        self._has_given_up = False

    @property
    def address(self) -> str:
        return directory_of(self._job).public_address

    def side_group(self, purpose: str = "saves") -> Any:
        """A gloo group of the members. All of them call this, and the first call waits for all."""
        group = self._side_groups.get(purpose)
        if group is None or not registry.is_registered(group):
            group = self._side_groups[purpose] = dist.new_group(backend="gloo")
        return group

    def saves_on(self, group: Any, /) -> list[Future[Any]]:
        return _pending(self._saves(id(group)))

    def add_save(self, future: Future[Any], group: Any, /) -> None:
        task = self._add(_Task(future, is_save=True, group=id(group)))
        for name in ("result", "exception"):
            vars(future)[name] = functools.partial(_heed, task, getattr(Future, name))
        if (used := followed.get(id(group))) and not used.is_saving:
            used.is_saving, before = True, used.before_abort
            used.before_abort = functools.partial(self._spare, id(group), before)

    def add(self, given: Any) -> None:
        future = getattr(given, "upload_completion", given)
        if isinstance(future, torch.futures.Future | torch.Future):
            future = _mirror(future)
        if not isinstance(future, Future):
            kind = "which needs its event loop" if asyncio.isfuture(future) else "which is none"
            raise UsageError(
                f"wait_for() takes a future, and got {shown(given)}, {kind}. Give it one of "
                "concurrent.futures or of torch, such as pool.submit(...) or work.get_future()."
            )
        self._add(_Task(future, is_save=False))

    def _add(self, task: _Task) -> _Task:
        for each in list(self._tasks):
            if each.future.done() and not each.error():
                self._forget(each)
        self._tasks.append(task)
        return task

    def _forget(self, task: _Task) -> None:
        with contextlib.suppress(ValueError):  # another thread has just done so
            self._tasks.remove(task)
        for name in ("result", "exception") if task.is_save else ():
            vars(task.future).pop(name, None)

    def check(self, *, saves: bool = False) -> None:
        """Until the exit, the user may yet ask a save for its outcome."""
        for task in list(self._tasks):
            if (saves or not task.is_save) and (error := task.error()):
                self._forget(task)
                try:
                    raise error
                finally:
                    del error, task

    def before_record(self) -> Callable[[], BaseException | None]:
        """Gives what waits for the saves so far, and gives any error of the work so far.

        Another future may last until the loop has ended, so a record does not wait for it.
        """
        tasks = list(self._tasks)

        def settle() -> BaseException | None:
            concurrent.futures.wait([each.future for each in tasks if each.is_save])
            return next((error for each in tasks if (error := each.error()) is not None), None)

        return settle

    @property
    def has_other_work(self) -> bool:
        return bool(_pending([each for each in self._tasks if not each.is_save]))

    def finish_saves(self, group: int | None = None) -> None:
        """All of them, or those on the group with this id. An exception would keep the group."""
        self._wait(lambda: self._saves(group), lambda: None)

    def _saves(self, group: int | None) -> list[_Task]:
        return [each for each in list(self._tasks) if each.is_save and group in (None, each.group)]

    def finish(self) -> None:
        """At the exit. Like the rank's own work, it takes as long as it takes."""
        self._wait(lambda: self._tasks, self.check)
        self.check(saves=True)

    def _wait(self, tasks: Callable[[], list[_Task]], check: Callable[[], None]) -> None:
        job = self._job
        if _pending(tasks()):
            with job.waiting("waiting for its background work"):
                while (pending := _pending(tasks())) and not job.failure:
                    check()
                    concurrent.futures.wait(pending, timing.poll)
                    handlers.checkpoint()
        job.check()

    def finish_after_failure(self) -> None:
        try:
            self._linger(lambda: self._tasks)
        finally:
            self._has_given_up = True

    def linger_on(self, group: int) -> None:
        self._linger(functools.partial(self._saves, group))

    def _spare(self, group: int, then: Callable[[], None]) -> None:
        """Before that group is aborted."""
        self.linger_on(group)
        then()

    def _linger(self, tasks: Callable[[], list[_Task]]) -> None:
        deadline = time.monotonic() + self._job.grace
        while (found := _pending(tasks())) and time.monotonic() < deadline:
            if self._has_given_up:
                return
            concurrent.futures.wait(found, timing.poll)
            handlers.checkpoint()

    def close(self) -> list[Any]:
        """Gives the side groups."""
        for each in list(self._tasks):
            self._forget(each)
        groups, self._side_groups = list(self._side_groups.values()), {}
        return groups


def _pending(tasks: list[_Task]) -> list[Future[Any]]:
    return [each.future for each in list(tasks) if not each.future.done()]


def _heed(task: _Task, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return method(task.future, *args, **kwargs)
    finally:
        task.is_heeded = task.future.done()


def _mirror(source: Any) -> Future[None]:
    mirror: Future[None] = Future()

    def copy(done: Any) -> None:
        try:
            done.wait()
        except Exception as error:
            mirror.set_exception(error)
        else:
            mirror.set_result(None)

    source.add_done_callback(copy)
    return mirror
