"""An open world on one rank: its job, its threads, its hooks in torch, and its stack of frames."""

import contextlib
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from pglife._control import blame, verdict
from pglife._control.job import Job, Scope
from pglife._control.observer import Observer
from pglife._control.sentinel import Sentinel, stuck_too_long
from pglife._control.watcher import Watcher
from pglife._errors import UsageError
from pglife._launch import records
from pglife._launch.party import Session
from pglife._scopes import support
from pglife._scopes.disposal import Disposal
from pglife._scopes.factory import Factory
from pglife._scopes.frame import Frame
from pglife._scopes.hardware import Hardware
from pglife._scopes.options import WorldOptions
from pglife._scopes.root import RootFrame
from pglife._scopes.stage_frame import StageFrame
from pglife._scopes.timeline import Timeline
from pglife._text import shown
from pglife._torch import recorder, registry, threads, wrappers
from pglife._torch.patches import Patches
from pglife._torch.traffic import Traffic


class Runtime:
    sentinel: Sentinel
    root: RootFrame

    def __init__(self, session: Session, settings: WorldOptions, *, implicit: bool) -> None:
        """``settings`` are those in force, with the defaults filled in."""
        assert settings.grace and settings.devices_per_rank and settings.backend
        self.settings, self.implicit = settings, implicit
        self.backend, self.devices_per_rank = settings.backend, settings.devices_per_rank
        self.job = Job(session, settings.grace)
        self.pid = os.getpid()
        self.ordinal = max(member.worlds for member in session.members) + 1
        self.frames: list[Frame] = []
        self.hardware = Hardware(self.job, self.backend, self.devices_per_rank)
        self.factory = Factory(self.job, self.hardware, self.innermost_stage)
        self.disposal = Disposal(self.job)
        self.timeline: Timeline | None = None
        self.resources = contextlib.ExitStack()
        self.resources.callback(threads.await_left_behind)  # last, once the store has closed
        self.resources.push(session.resources)
        self.on_adopted_destroy: Callable[[], None] = lambda: None
        self.is_open = True
        self._watcher: Watcher | None = None

    def open(self, *, adopted: bool, trace: str | None) -> None:
        job = self.job
        try:
            self.hardware.require(self.backend, range(job.size))
            self.timeline = Timeline(job, trace) if trace else None
            here = [m.rank for m in job.members if m.machine == job.members[job.rank].machine]
            if job.rank == here[0]:
                self.resources.callback(records.register(job.key, job.store.address, job.members))
            assert self.settings.timeout
            self.root = RootFrame(self, self.backend, self.settings.timeout, adopted)
        except BaseException:
            self.is_open = False
            with self.resources:
                job.session.abandon(time.monotonic() + job.grace)
            raise
        self.root.open()

    def start_threads(self) -> None:
        recorder.start_recorder()
        traffic = Traffic(self.job.check, self.job.grace)
        self._patches = Patches(
            traffic,
            self.factory,
            hooks=support.has_hooks(),
            wrapped=self._note_wrapper,
            dropped=self._note_dropped,
            shutting_down=self._note_destroy,
        )
        self.factory.follow = self._patches.follow
        self.resources.callback(self._patches.remove)
        self.resources.callback(traffic.end_launches)
        observer = Observer(self.job, traffic)
        self.sentinel = Sentinel(self.job, observer)
        self.resources.callback(self.sentinel.close)
        self._watcher = Watcher(self.job, observer)

    def close(self, root: Scope, *, settled: bool) -> None:
        job, self.is_open = self.job, False
        with self.resources:
            self.resources.callback(self.disposal.finish)
            self.resources.callback(self.factory.connector.close)
            self.resources.callback(job.pop, root)
            if not job.kept.await_abort(job.grace) and job.failure:
                stuck_too_long(job, job.failure, "the teardown of an aborted group")
            self.disposal.drop_kept(root.timeout)
            if self.timeline:
                self.timeline.flush()
            if self._watcher is None:
                return
            self.resources.callback(self.sentinel.stop)
            self._watcher.stop()
            if job.rank != 0:  # rank 0 goes on signing for any rank that dies
                self.sentinel.stop()
            last = verdict.leave_job(job, root, settled=settled)
            self.sentinel.stop()
            if self.timeline and job.rank == 0:
                self.timeline.collect()
            if last and job.session.server is None:
                verdict.sweep(job, root)

    def disown(self) -> None:
        """In a forked child: drop the sockets, so that the parent's death closes them."""
        session = self.job.session
        session.store.disown()
        session.listener.close()
        if session.server:
            session.server.disown()
        if self._watcher:
            self.sentinel.close()
            self._patches.remove()

    # The stack of frames

    def innermost_stage(self) -> StageFrame:
        return next(each for each in reversed(self.frames) if isinstance(each, StageFrame))

    def require_own_process(self) -> None:
        if self.pid != os.getpid():
            raise UsageError(
                "pglife was used in a process forked from a rank, which is not part of the job. "
                "Use it in the rank itself, or start a new job with pglife.spawn()."
            )

    def require_own_thread(self) -> None:
        self.require_own_process()
        if len(self.frames) > 1 and self.frames[-1].thread != threading.get_ident():
            raise UsageError(
                f"another thread has stage {shown(self.innermost_stage().stage.name)} open. There "
                "is one default group for the process, so open stages from one thread at a time."
            )

    def unwind_to(self, frame: Frame, error: BaseException | None) -> None:
        """Close what was left open inside ``frame``, which only an error may do."""
        if frame not in self.frames:
            raise UsageError(
                f"{frame.request.describe()} has already ended. Leave stages in the reverse "
                "order of entering them, as nested `with` blocks do."
            )
        if self.frames[-1] is not frame and blame.is_success(error):
            raise UsageError(
                f"{frame.request.describe()} was left while {self.frames[-1].request.describe()} "
                "is still open inside it. Leave stages in the reverse order of entering them."
            )
        while self.frames[-1] is not frame:
            with contextlib.suppress(Exception):
                self.frames[-1].close(error)

    # What torch tells us

    def _note_wrapper(self, wrapper: Any) -> None:
        group = getattr(wrapper, "process_group", dist.group.WORLD)
        if isinstance(group, registry.NoGroup):
            group.rank()  # raises the error that a non-member should get
        self.innermost_stage().wrappers.add(wrapper)
        self.job.scopes[-1].last_advice = ""

    def _note_dropped(self, wrapper: Any) -> None:
        """A function's wrapper is gone before its peers are found waiting for its gradients."""
        if (scopes := self.job.scopes) and (advice := wrappers.unreduced(wrapper)):
            scopes[-1].last_advice = advice

    def _note_destroy(self, group: dist.ProcessGroup, shutdown: Callable[[], None]) -> None:
        scope = self.root.scope
        at_root = scope and scope.adopted and self.frames == [self.root] and scope.in_body
        if at_root and group is self.root.default_group():
            self.on_adopted_destroy()
        self.disposal.shutting_down(group, shutdown)
