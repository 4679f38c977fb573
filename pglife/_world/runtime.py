"""An open world on one rank: its job, its threads and its hooks in torch."""

import contextlib
import functools
import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

from pglife._core import blame, keys, leaving, life
from pglife._core.job import Job
from pglife._core.scope import Phase, Plan, Scope
from pglife._diagnostics.failure import Failure
from pglife._errors import StageError, UsageError
from pglife._groups import torch_support, whole_job
from pglife._groups.disposal import Disposal
from pglife._groups.factory import Factory
from pglife._groups.hardware import Hardware
from pglife._groups.owned import innermost_stage
from pglife._groups.stage_groups import Services
from pglife._groups.world_groups import WorldGroups
from pglife._history.timeline import Timeline
from pglife._monitor.last_resort import LastResort
from pglife._monitor.liveness import Liveness
from pglife._monitor.release.control import Release
from pglife._monitor.sampler import Sampler
from pglife._monitor.stop_signals import StopSignals
from pglife._monitor.timekeeper import Timekeeper
from pglife._monitor.watcher import Watcher
from pglife._options.options import DEEPEST, WARN_AFTER, Request, WorldOptions
from pglife._os import handlers, threads
from pglife._os.threads import is_main_thread
from pglife._rendezvous import job_notes
from pglife._rendezvous.rendezvous import Session
from pglife._resume.locks import Locks
from pglife._store.connection import show_address
from pglife._text import one_line, shown
from pglife._timing import timing
from pglife._torch import ended, registry, wrappers
from pglife._torch.checkpoints import saves
from pglife._torch.following import recorder
from pglife._torch.following.lanes import FollowedGroup
from pglife._torch.following.traffic import Traffic
from pglife._torch.loaders.samplers import SamplerStage
from pglife._torch.patching import handling
from pglife._torch.patching.world_patches import WorldPatches
from pglife._world.real_ports import RealThreads, symptom_of
from pglife._world.strictness import Strictness

logger = logging.getLogger("pglife")

_CALLS_AT_ONCE = 6  # to the store: the standing waits of the watcher, and one for each thread


def job_of(session: Session, grace: float) -> Job:
    is_launchers = session.placement.server == "launcher"
    return Job(
        key=session.invitation.key,
        rank=session.placement.rank,
        members=session.members,
        launchers_store=show_address(session.store.address) if is_launchers else "",
        grace=grace,
        policy=session.placement.policy,
        store=session.store,
        links=session.links,
        clock=time,
        threads=RealThreads(),
        symptom_of=symptom_of,
    )


class Runtime:
    factory_class = Factory

    def __init__(self, session: Session, settings: WorldOptions, *, implicit: bool) -> None:
        """``settings`` are those in force, with the defaults filled in."""
        assert settings.grace and settings.devices_per_rank and settings.backend
        self.session, self.settings, self.implicit = session, settings, implicit
        self.job = job = job_of(session, settings.grace)
        self.pid, self.is_open = os.getpid(), True
        hardware, disposal = (
            Hardware(job, settings.backend, settings.devices_per_rank),
            Disposal(job),
        )
        factory = self.factory_class(job, hardware, disposal, session.store.address)
        self.services = Services(job, hardware, factory, disposal, self._hear_signals, self._review)
        self.stop_signals, self.locks = StopSignals(job), Locks(job.key)
        self.on_adopted_destroy: Callable[[], None] = lambda: None
        self._timeline: Timeline | None = None
        self._resources, self._after_fork = contextlib.ExitStack(), contextlib.ExitStack()
        self._resources.callback(threads.await_left_behind)  # last, once the store has closed
        self._kept = self._resources.enter_context(contextlib.ExitStack())  # which may outlive it
        self._kept.push(session.resources)

    def _plan(self) -> Plan:
        settings, ranks = self.settings, tuple(range(self.job.size))
        assert settings.timeout
        request = (
            f"world(backend={settings.backend!r}, devices_per_rank={settings.devices_per_rank})"
        )
        return Plan(
            key=keys.world(self.job.key),
            name="world",
            request=request,
            ranks=ranks,
            members=ranks,
            timeout=settings.timeout,
            # A rank may work on alone after its last stage, as it may in plain torch.
            times_exit=not self.implicit,
        )

    def _world_groups(self, plan: Plan, *, adopted: bool) -> WorldGroups:
        assert self.settings.backend
        self.services.hardware.require(self.settings.backend, plan.ranks)
        return WorldGroups(
            self.services,
            plan,
            self.settings.backend,
            is_adopted=adopted,
            is_implicit=self.implicit,
            close_world=self._close,
        )

    def open(self, *, adopted: bool, trace: str | None) -> None:
        job, plan = self.job, self._plan()
        try:
            self.groups = self._world_groups(plan, adopted=adopted)
            if trace:
                job.listener = self._timeline = Timeline(job, trace)
            if job.rank == self.session.members.here[0].rank:
                address, members = self.session.store.address, self.session.members
                self._kept.callback(job_notes.register(job.key, address, members))
            self.root = root = life.new_scope(job, plan, self.groups)
            job.push(root)  # or the threads would have nothing to report a death in
            self._start_threads(adopted=adopted)
        except BaseException:
            self.is_open = False
            with self._resources:
                self.session.abandon(time.monotonic() + job.grace)
            raise
        life.enter(job, root)

    def _start_threads(self, *, adopted: bool) -> None:
        job, factory = self.job, self.services.factory
        self._resources.callback(handling.hold())
        saves.await_earlier()
        recorder.start_recorder()
        self._last_resort = last_resort = LastResort(job)
        self._resources.callback(last_resort.close)
        self.traffic = traffic = Traffic(self._check_call, last_resort.cover, job.grace)
        self.release = Release(job, traffic, self._at_garbage)
        job.free_devices = self.release.end_stage
        patches = WorldPatches(
            traffic,
            factory,
            hooks=torch_support.has_hooks(),
            in_stages=job.policy.directs_torch,
            wrapped=self._note_wrapped,
            dropped=self._note_dropped,
            shutting_down=self._note_destroy,
        )
        factory.follow = functools.partial(self._follow, patches)
        self.strictness = Strictness(job, traffic, patches)
        self.strictness.switch(bool(self.settings.strict))
        self._after_fork.callback(self.strictness.switch, False)
        traffic.waited = self._timeline.waited if self._timeline else None
        self._resources.callback(traffic.end_launches)
        self._resources.push(self._after_fork)
        self._after_fork.callback(patches.remove)
        self._after_fork.callback(self.stop_signals.close)
        self._after_fork.callback(self.locks.close)
        patches.follow_saves_and_loaders(
            lambda: innermost_stage(job)[1].background, self.stop_signals.survived
        )
        self.session.store.reserve(_CALLS_AT_ONCE)
        self.sampler = sampler = Sampler(job, traffic, self._advice)
        self.liveness = Liveness(
            job, self.session, sampler, self.stop_signals, self.release, last_resort
        )
        self._after_fork.callback(self.liveness.close)
        self._resources.callback(self.liveness.stop)
        job.posted, is_traced = sampler.posted, self._timeline is not None
        after = self.settings.warn_after or WARN_AFTER
        self._timekeeper = Timekeeper(job, sampler, after, is_traced=is_traced)
        self._resources.callback(self._timekeeper.stop)
        self.watcher = Watcher(
            job, self.session.store, sampler, self.liveness.launcher, self._note_desertion
        )
        self._follow_users(patches, adopted=adopted)

    def _follow(self, patches: WorldPatches, group: FollowedGroup) -> None:
        patches.follow(group)
        if any(lane.queued for lane in group.lanes.values()):
            self.job.release_time = timing.device_release

    def _follow_users(self, patches: WorldPatches, *, adopted: bool) -> None:
        """Follow the user's own init and destroy, and samplers."""
        job = self.job
        init, destroy = (
            functools.partial(each, job) for each in (whole_job.init, whole_job.destroy)
        )
        patches.divert_init_and_destroy(init, destroy)

        def here() -> SamplerStage:
            scope, stage = innermost_stage(job)
            return SamplerStage(scope.plan.name, stage.ranks)

        samplers = patches.follow_samplers(here)
        if adopted:
            samplers.note_adopted(here(), job.rank)

    def _close(self, settled: bool) -> None:
        job, disposal, self.is_open = self.job, self.services.disposal, False
        root = job.scopes[0]
        with self._resources:
            self._resources.callback(self.liveness.sigterm.outlive_the_world)
            self._resources.callback(disposal.finish)
            self._resources.callback(self.services.factory.connector.close)
            self._resources.callback(self._stop_watching)
            if not disposal.kept.await_abort(job.grace) and job.failure:
                life.stuck_too_long(job, job.failure, "the teardown of an aborted group")
            disposal.drop_kept(root.plan.timeout)
            if self._timeline:
                self._timeline.flush()
            stops = {"stop_watcher": self._stop_watching, "stop_liveness": self.liveness.stop}
            is_last = leaving.leave_job(job, root, settled=settled, **stops)
            if self._timeline and job.rank == 0:
                self._timeline.collect()
            if is_last and self.session.server is None:
                leaving.sweep(job, root, self.session.keys())

    def _stop_watching(self) -> None:
        """Both threads write keys, which must not come back once they are deleted."""
        self._timekeeper.stop()
        self.watcher.stop()

    def disown(self) -> None:
        """In a forked child: drop the sockets, so that the parent's death closes them."""
        session = self.session
        session.store.disown()
        session.listener.close()
        session.links.close()
        if session.server:
            session.server.disown()
        self._after_fork.close()

    # The open scopes

    @property
    def open_stage(self) -> Scope | None:
        """The innermost scope, unless that is the world."""
        return stack[-1] if len(stack := self.job.stack) > 1 else None

    def require_own_process(self) -> None:
        if self.pid != os.getpid():
            raise UsageError(
                "pglife was used in a process forked from a rank, which is not part of the job. "
                "Use it in the rank itself, or start a new job with pglife.spawn()."
            )

    def require_own_thread(self) -> None:
        self.require_own_process()
        if (scope := self.open_stage) and scope.thread != threading.get_ident():
            raise UsageError(
                f"another thread has stage {shown(scope.plan.name)} open. There is one default "
                "group for the process, so open stages from one thread at a time."
            )

    @handlers.deferring
    def leave(
        self, scope: Scope, error: BaseException | None, commits: Sequence[life.Commit] = ()
    ) -> bool:
        """As ``life.leave``, after closing what is open inside, which only an error may do."""
        job, request = self.job, scope.plan.request
        try:
            if self.pid != os.getpid():
                return False  # a forked child is leaving its parent's `with` block
            if scope not in job.stack:
                raise UsageError(
                    f"{request} has already ended. Leave stages in the reverse order of entering "
                    "them, as nested `with` blocks do."
                )
            if job.stack[-1] is not scope and blame.is_success(error):
                raise UsageError(
                    f"{request} was left while {job.stack[-1].plan.request} is still open inside "
                    "it. Leave stages in the reverse order of entering them."
                )
            for inner in reversed(job.stack[job.stack.index(scope) + 1 :]):
                with contextlib.suppress(Exception):
                    life.leave(job, inner, error)
            return life.leave(job, scope, error, commits)
        finally:
            del error  # which would make a cycle with its traceback

    def leave_if_open(self, scope: Scope, error: BaseException) -> None:
        """For a scope whose exit a signal handler may have cut short, or prevented."""
        if self.open_stage is scope or (self.is_open and self.job.stack == [scope]):
            self.leave(scope, error)

    # What torch and the threads ask

    def _check_call(self) -> None:
        """Before a launch, and after a call that an abort may have ended."""
        if self.job.failure:
            self._before_raising()
        self.job.check()

    @handlers.deferring
    def _before_raising(self) -> None:
        self.release.before_raising()

    def _at_garbage(self) -> None:
        """A thread is about to raise, and tensors may be spoilt. A stage lets it go on."""

    def _note_desertion(self, report: Failure) -> None:
        """Ranks wait for one that has left. Where ranks leave together, that is a verdict."""

    def _hear_signals(self) -> None:
        self.liveness.wakeup.install()

    def prepare_for(self, request: Request) -> None:
        """Before a stage's entry."""
        if len(self.job.stack) > DEEPEST:
            raise UsageError(
                f"{one_line(request.describe())} would be inside {DEEPEST} other stages and "
                "groups, which is the limit. Look for a recursion without end, or for stages "
                "that are entered and never left."
            )
        self._last_resort.begin_stage()
        if is_main_thread():
            self.stop_signals.add(request.signals, are_defaults=request.stop_on is None)
        elif request.stop_on:
            raise UsageError(
                f"{request.describe()} was opened on a thread, and Python lets only the main one "
                "handle signals. Open it there, or leave stop_on out."
            )
        elif request.signals and self.job.rank == 0:
            message = "pglife: stage %s is not on the main thread, so no signal can stop it."
            logger.warning(message, shown(request.name))
        if request.kind != "group":  # a save's thread needs torch's tables to stay as they are
            with contextlib.suppress(StageError):  # the entry raises it
                innermost_stage(self.job)[1].background.finish_saves()

    def _advice(self) -> str:
        groups = self.job.scopes[-1].groups
        return groups.advice() or getattr(groups, "dropped_advice", "")

    def _review(self, scope: Scope) -> None:
        """This rank has finished the stage."""
        self.strictness.compare_replicas(scope)
        self._timekeeper.look_for_slow(scope)

    def _note_wrapped(self, wrapper: Any, module: Any) -> None:
        self._note_wrapper(wrapper)
        if module is not None:
            self.strictness.note_wrapper(wrapper, module)

    def _note_wrapper(self, wrapper: Any) -> None:
        group = getattr(wrapper, "process_group", dist.group.WORLD)
        if isinstance(group, registry.NoGroup):
            group.rank()  # raises the error that a non-member should get
        if isinstance(group, ended.EndedGroup):
            ended.refuse(group)
        innermost_stage(self.job)[1].add_wrapper(wrapper)

    def _note_dropped(self, wrapper: Any) -> None:
        """A function's wrapper is gone before its peers are found waiting for its gradients."""
        self.strictness.note_dropped(wrapper)
        if self.job.stack and (advice := wrappers.unreduced(wrapper)):
            innermost_stage(self.job)[1].dropped_advice = advice

    def _note_destroy(self, group: dist.ProcessGroup, shutdown: Callable[[], None]) -> None:
        is_at_root = [each.phase for each in self.job.stack] == [Phase.RUNNING]
        if is_at_root and self.groups.is_adopted and group is self.groups.default_group:
            self.on_adopted_destroy()
        self.services.disposal.shutting_down(group, shutdown)
