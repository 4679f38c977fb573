"""A scope's work on other threads: saves, records and the futures of ``Stage.wait_for``.

The scope does not end before this work has, and an error of the work fails the scope.
"""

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
    """One piece of background work."""

    future: Future[Any]
    is_save: bool
    group: int = 0  # the id() of the process group that a save uses
    is_observed: bool = False  # The user has asked for the outcome, and so must handle an error.

    def error(self) -> BaseException | None:
        """Return the error with which the future has ended, unless the user has seen it."""
        future = self.future
        if not future.done() or future.cancelled() or self.is_observed:
            return None
        return Future.exception(future)


class Background:
    """The background work of one scope. Any thread may add to it, and the user's waits for it."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._tasks: list[_Task] = []
        self._side_groups: dict[str, Any] = {}
        self._has_given_up = False

    @property
    def address(self) -> str:
        """This is the address at which other ranks can reach this host."""
        return directory_of(self._job).public_address

    def side_group(self, purpose: str = "saves") -> Any:
        """Return a gloo group of the members that is used for only this purpose.

        All members must call this, and the first call waits for all of them.
        """
        group = self._side_groups.get(purpose)
        if group is None or not registry.is_registered(group):
            group = dist.new_group(backend="gloo")
            self._side_groups[purpose] = group
        return group

    def saves_on(self, group: Any, /) -> list[Future[Any]]:
        """Return the unfinished saves that use this process group."""
        return _pending(self._saves(id(group)))

    def add_save(self, future: Future[Any], group: Any, /) -> None:
        """Track a save that uses ``group``, whose abort then first gives the save time to finish.

        The future's ``result`` and ``exception`` are wrapped, to learn whether the user sees its
        error.
        """
        task = self._add(_Task(future, is_save=True, group=id(group)))
        for name in ("result", "exception"):
            vars(future)[name] = functools.partial(_observe, task, getattr(Future, name))
        used = followed.get(id(group))
        if used and not used.is_saving:
            used.is_saving = True
            used.before_abort = functools.partial(self._before_abort, id(group), used.before_abort)

    def add(self, given: Any) -> None:
        """Track a future that the user has given to ``wait_for``."""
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
        """Add a task, and forget those that have ended with no error left to raise."""
        for each in list(self._tasks):
            if each.future.done() and not each.error():
                self._forget(each)
        self._tasks.append(task)
        return task

    def _forget(self, task: _Task) -> None:
        with contextlib.suppress(ValueError):  # Another thread may just have removed it.
            self._tasks.remove(task)
        if task.is_save:
            for name in ("result", "exception"):
                vars(task.future).pop(name, None)

    def check(self, *, saves: bool = False) -> None:
        """Raise the first error of finished work that the user has not seen.

        Saves count only with ``saves``, since until the exit the user may yet ask one for its
        outcome.
        """
        for task in list(self._tasks):
            if (saves or not task.is_save) and (error := task.error()):
                self._forget(task)
                try:
                    raise error
                finally:
                    del error, task  # They would make a cycle with the traceback.

    def before_record(self) -> Callable[[], BaseException | None]:
        """Return a function that waits for the saves so far, and returns any error up to then.

        Another future may last until the loop has ended, so a record does not wait for it.
        """
        tasks = list(self._tasks)

        def settle() -> BaseException | None:
            concurrent.futures.wait([each.future for each in tasks if each.is_save])
            errors = (each.error() for each in tasks)
            return next((error for error in errors if error is not None), None)

        return settle

    @property
    def has_other_work(self) -> bool:
        """This says whether any work other than a save is unfinished."""
        return bool(_pending([each for each in self._tasks if not each.is_save]))

    def finish_saves(self, group: int | None = None) -> None:
        """Wait for all saves, or for those on the group with this ``id()``.

        It takes an id because the traceback of an exception would hold on to the group itself.
        """
        self._wait(lambda: self._saves(group), lambda: None)

    def _saves(self, group: int | None) -> list[_Task]:
        return [each for each in list(self._tasks) if each.is_save and group in (None, each.group)]

    def finish(self) -> None:
        """Wait for all the work at the scope's exit. Like the rank's own, it has no time limit."""
        self._wait(lambda: self._tasks, self.check)
        self.check(saves=True)

    def _wait(self, tasks: Callable[[], list[_Task]], check: Callable[[], None]) -> None:
        """Wait until the tasks have ended or the job has failed, calling ``check`` meanwhile."""
        job = self._job
        if _pending(tasks()):
            with job.waiting("waiting for its background work"):
                while (pending := _pending(tasks())) and not job.failure:
                    check()
                    concurrent.futures.wait(pending, timing.poll)
                    handlers.checkpoint()
        job.check()

    def finish_after_failure(self) -> None:
        """Give all the work up to ``grace`` to finish. Nothing waits for it after that."""
        try:
            self._wait_briefly(lambda: self._tasks)
        finally:
            self._has_given_up = True

    def await_saves_briefly(self, group: int) -> None:
        """Give the saves on the group with this ``id()`` up to ``grace`` to finish."""
        self._wait_briefly(functools.partial(self._saves, group))

    def _before_abort(self, group: int, then: Callable[[], None]) -> None:
        """Give a group's saves time to finish, and then run its earlier ``before_abort``."""
        self.await_saves_briefly(group)
        then()

    def _wait_briefly(self, tasks: Callable[[], list[_Task]]) -> None:
        deadline = time.monotonic() + self._job.grace
        while (found := _pending(tasks())) and time.monotonic() < deadline:
            if self._has_given_up:
                return
            concurrent.futures.wait(found, timing.poll)
            handlers.checkpoint()

    def close(self) -> list[Any]:
        """Forget all the work, and return the side groups, which the caller must see destroyed."""
        for each in list(self._tasks):
            self._forget(each)
        groups, self._side_groups = list(self._side_groups.values()), {}
        return groups


def _pending(tasks: list[_Task]) -> list[Future[Any]]:
    return [each.future for each in list(tasks) if not each.future.done()]


def _observe(task: _Task, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a future's ``result`` or ``exception``, and note if the user has seen the outcome."""
    try:
        return method(task.future, *args, **kwargs)
    finally:
        task.is_observed = task.future.done()


def _mirror(source: Any) -> Future[None]:
    """Return a ``concurrent.futures`` future that ends as a future of torch's does."""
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
