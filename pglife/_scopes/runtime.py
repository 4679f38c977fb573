"""An open world on one rank: its job, its threads, its hooks in torch, and its stack of frames."""

import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from pglife._control import blame, verdict
from pglife._control.job import Job, Scope, Waiting
from pglife._control.meeting import waiting
from pglife._control.observer import Observer
from pglife._control.sentinel import Sentinel
from pglife._control.watcher import Watcher
from pglife._errors import UsageError
from pglife._launch import devices, records
from pglife._launch.party import Session
from pglife._scopes.factory import Factory
from pglife._scopes.frame import Frame
from pglife._scopes.options import WorldOptions
from pglife._scopes.root import RootFrame
from pglife._scopes.stage_frame import StageFrame
from pglife._scopes.timeline import Timeline
from pglife._text import shown
from pglife._torch import backends, creation, recorder, registry, threads, wrappers
from pglife._torch.groups import Tracked
from pglife._torch.patches import Patches
from pglife._torch.reaper import Reaper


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
        self.kept: dict[object, tuple[Tracked, registry.Entry]] = {}
        self.factory, self.reaper = Factory(self.job), Reaper()
        self.timeline: Timeline | None = None
        self.resources = contextlib.ExitStack()
        self.resources.callback(threads.await_left_behind)  # last, once the store has closed
        self.resources.push(session.resources)
        self.on_adopted_destroy: Callable[[], None] = lambda: None
        self.is_open = True
        self._watcher: Watcher | None = None
        self._making: tuple[int, Scope] | None = None
        self._adopted_devices: tuple[torch.device, ...] = ()

    def open(self, *, adopted: bool, trace: str | None) -> None:
        job = self.job
        try:
            if adopted and "nccl" in backends.resolved(self.backend) and self.devices_per_rank == 1:
                self._adopted_devices = _chosen_by_user()
            if not self._adopted_devices:
                self.require_devices(self.backend, range(job.size))
            self.timeline = Timeline(job, trace) if trace else None
            here = [m.rank for m in job.members if m.machine == job.members[job.rank].machine]
            if job.rank == here[0]:
                self.resources.callback(records.register(job.key, job.store.address, job.members))
            assert self.settings.timeout
            self.root = RootFrame(self, self.backend, self.settings.timeout, adopted)
        except BaseException:
            self.is_open = False
            self.resources.close()
            raise
        self.root.open()

    def start_threads(self) -> None:
        recorder.start_recorder()
        self._patches = Patches(
            check=self.job.check,
            create=self._create_group,
            wrapped=self._note_wrapper,
            dropped=self._note_dropped,
            destroying=self._note_destroy,
        )
        self.resources.callback(self._patches.remove)
        observer = Observer(self.job, self._patches.waits, self._patches.communicators)
        self.sentinel = Sentinel(self.job, observer)
        self.resources.callback(self.sentinel.close)
        self._watcher = Watcher(self.job, observer)

    def close(self, root: Scope, *, settled: bool) -> None:
        job, self.is_open = self.job, False
        with self.resources:
            self.resources.callback(self.reaper.finish)
            self.resources.callback(self.factory.close)
            self.resources.callback(job.pop, root)
            for each, _ in reversed(self.kept.values()):
                each.group.shutdown()
            self.reaper.free([self.kept.pop(key)[0] for key in list(self.kept)])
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

    def keep(self, key: object, group: Tracked, entry: registry.Entry) -> None:
        if old := self.kept.pop(key, None):
            old[0].group.shutdown()
            self.reaper.free([old[0]])
        self.kept[key] = group, entry

    # Devices

    def devices_for(self, backend: str) -> tuple[torch.device, ...]:
        if self._adopted_devices:
            return self._adopted_devices
        if not any("nccl" in backends.resolved(each) for each in (backend, self.backend)):
            return (torch.device("cpu"),)
        me = self.job.members[self.job.rank]
        indices = devices.choose_devices(me.local_rank or 0, len(me.gpus), self.devices_per_rank)
        return tuple(torch.device("cuda", index) for index in indices)

    def require_devices(self, backend: str, ranks: Sequence[int]) -> None:
        if "nccl" in backends.resolved(backend) and not self._adopted_devices:
            members = [self.job.members[rank] for rank in ranks]
            devices.require_own_gpus(members, self.devices_per_rank)

    def drain_devices(self, scope: Scope) -> None:
        """Collectives on a GPU have only been queued, and may yet fail."""
        for device in self.innermost_stage().stage.devices:
            if device.type == "cuda":
                with waiting(self.job, Waiting(doing="waiting for the GPU")):
                    torch.cuda.synchronize(device)

    # What torch tells us

    @contextlib.contextmanager
    def making(self, scope: Scope) -> Iterator[None]:
        """The next group that this thread makes is the scope's own."""
        self._making = threading.get_ident(), scope
        try:
            yield
        finally:
            self._making = None

    def _create_group(self, build: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        order, frame = creation.Order(build, arguments), self.innermost_stage()
        if self._making and self._making[0] == threading.get_ident():
            return self.factory.make(order, self._making[1], frame.stage.ranks, gated=True)
        if not order.ranks or frame.scope is None:
            raise creation.refuse_init()
        frame.free_destroyed_groups(frame.scope)
        return self.factory.make(order, frame.scope, frame.stage.ranks, gated=False)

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

    def _note_destroy(self, group: dist.ProcessGroup) -> None:
        scope = self.root.scope
        at_root = scope and scope.adopted and self.frames == [self.root] and scope.in_body
        if at_root and group is self.root.default_group():
            self.on_adopted_destroy()


def _chosen_by_user() -> tuple[torch.device, ...]:
    """The GPU that the user bound the adopted group or this thread to."""
    world: Any = dist.group.WORLD
    return (world.bound_device_id or torch.device("cuda", torch.cuda.current_device()),)
