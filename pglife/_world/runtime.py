"""An open world on one rank: its job, its threads and its patches in torch.

This is where the parts of pglife are built and handed to each other.
"""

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
from pglife._groups.default_group import DefaultGroup
from pglife._groups.disposal import Disposal
from pglife._groups.factory import Factory
from pglife._groups.hardware import Hardware
from pglife._groups.owned import ScopeResources, Setup, innermost_stage, resources_of
from pglife._groups.services import Services
from pglife._groups.world_groups import AdoptedSetup, WorldSetup
from pglife._history.job_history import JobHistory
from pglife._history.timeline import Timeline
from pglife._monitor.alerts import Alerts
from pglife._monitor.console import Console
from pglife._monitor.exit_watch import exit_watch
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
from pglife._resume.folders import Folders
from pglife._store.connection import show_address
from pglife._text import one_line, shown
from pglife._timing import timing
from pglife._torch import ended, registry, wrappers
from pglife._torch.checkpoints import saves
from pglife._torch.following import recorder
from pglife._torch.following.lanes import FollowedGroup
from pglife._torch.following.traffic import Traffic
from pglife._torch.group_set import GroupSet
from pglife._torch.loaders.samplers import SamplerStage
from pglife._torch.patching import handling
from pglife._torch.patching.world_patches import WorldPatches
from pglife._world import exits
from pglife._world.drift import Drift
from pglife._world.real_ports import RealThreads, symptom_of
from pglife._world.strictness import Strictness
from pglife._world.witness import Witness

logger = logging.getLogger("pglife")

# The store serves the watcher's standing waits, and one call for each thread.
_CALLS_AT_ONCE = 6


def job_of(session: Session, grace: float, threads: RealThreads | None = None) -> Job:
    """Build the core's ``Job`` from a session whose ranks have met, with the real ports."""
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
        threads=threads or RealThreads(),
        symptom_of=symptom_of,
    )


class Runtime:
    """Builds, opens and closes one world.

    ``settings`` are those in force, with the defaults filled in, and ``trace`` is the path of the
    timeline. An ``implicit`` world has no block of its own. An ``adopted`` one uses the default
    group that the user has made, and calls ``on_adopted_destroy`` if the user destroys that outside
    any stage.
    """

    factory_class = Factory

    def __init__(
        self,
        session: Session,
        settings: WorldOptions,
        *,
        trace: str | None,
        implicit: bool = False,
        adopted: bool = False,
        on_adopted_destroy: Callable[[], None] | None = None,
    ) -> None:
        assert settings.grace and settings.devices_per_rank and settings.backend
        self.session = session
        self.settings = settings
        self.implicit = implicit
        self._backend = settings.backend
        self._trace = trace
        self._is_adopted = adopted
        self._on_adopted_destroy = on_adopted_destroy
        self.pid = os.getpid()
        self.is_open = True

        job = job_of(session, settings.grace, RealThreads(lambda c: self.history.before_exit(c)))
        self.job = job
        hardware = Hardware(job, settings.backend, settings.devices_per_rank)
        disposal = Disposal(job)
        factory = self.factory_class(job, hardware, disposal, session.store.address, self._follow)
        self.services = Services(job, hardware, factory, disposal, monitoring=self)
        self.stop_signals = StopSignals(job)
        self.folders = Folders(job.key, settings.folder, lambda: job.raised_token)
        self.alerts = Alerts(job, Console(job, session.placement.source))
        self._timeline: Timeline | None = None
        self.history = JobHistory(
            job, session.invitation.name, self.services.ordinal, settings.folder
        )
        job.history = self.history

        self._cleanup = contextlib.ExitStack()  # all that is undone as the world closes
        self._cleanup.callback(threads.await_left_behind)  # This runs last, with the store closed.
        self._cleanup.callback(self.alerts.console.close)
        # These are two parts of the cleanup. A forked child runs only the first, and a protected
        # world puts off the second until the other ranks have left too.
        self._fork_cleanup = contextlib.ExitStack()
        self._session_cleanup = self._cleanup.enter_context(contextlib.ExitStack())
        self._session_cleanup.push(session.resources)

    # Opening and closing

    def _plan(self) -> Plan:
        """Return the plan of the world's own scope."""
        settings = self.settings
        ranks = tuple(range(self.job.size))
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

    def _make_setup(self, plan: Plan, group_set: GroupSet) -> Setup:
        """Check that the ranks have enough devices, and return what sets the world up."""
        services = self.services
        services.hardware.require(self._backend, plan.ranks)
        if self._is_adopted:
            return AdoptedSetup(services, plan, is_implicit=self.implicit)
        default = DefaultGroup(services, plan, self._backend)
        return WorldSetup(services, default, is_implicit=self.implicit)

    def _make_resources(self, plan: Plan) -> ScopeResources:
        group_set = GroupSet(
            self.job.grace,
            self.services.devices_for(plan, self._backend),
            are_adopted=self._is_adopted,
            cached=self.services.disposal.cached,
        )
        return ScopeResources(
            self.job,
            self,
            self._make_setup(plan, group_set),
            group_set,
            name=plan.name,
            ranks=plan.ranks,
            backend=self._backend,
            on_close=self._close,
        )

    def open(self) -> None:
        """Patch torch, start the threads, and enter the world's scope with the other ranks."""
        job = self.job
        plan = self._plan()
        try:
            self.groups = self._make_resources(plan)
            self.history.begin()
            self._cleanup.callback(self.history.close)
            if self._trace:
                self._timeline = Timeline(job, self._trace)
                job.listener = self._timeline
            if job.rank == self.session.members.here[0].rank:
                address = self.session.store.address
                members = self.session.members
                self._session_cleanup.callback(job_notes.register(job.key, address, members))
            self.root = life.new_scope(job, plan, self.groups)
            job.push(self.root)  # Without it, the threads would have no scope to report a death in.
            self._follow_torch()
            self._start_threads()
            self._follow_script()
        except BaseException:
            self.is_open = False
            with self._cleanup:
                self.session.abandon(time.monotonic() + job.grace)
            raise
        life.enter(job, self.root)

    def _follow_torch(self) -> None:
        """Patch torch, so that pglife sees each group, operation, wrapper, save and loader."""
        job = self.job
        self._cleanup.callback(handling.hold())
        saves.await_earlier()
        recorder.start_recorder()
        self._last_resort = LastResort(job)
        self._cleanup.callback(self._last_resort.close)
        self.traffic = Traffic(self._check_call, self._last_resort.cover, job.grace, self._explain)
        self.release = Release(job, self.traffic, self._at_garbage)
        self._patches = WorldPatches(
            self.traffic,
            self.services.factory,
            hooks=torch_support.has_hooks(),
            in_stages=job.policy.directs_torch,
            wrapped=self._note_wrapped,
            dropped=self._note_dropped,
            shutting_down=self._note_destroy,
        )
        self.strictness = Strictness(job, self.traffic, self._patches)
        self.strictness.switch(bool(self.settings.strict))
        self._fork_cleanup.callback(self.strictness.switch, False)
        self._drift = Drift(job, self.alerts)
        self._fork_cleanup.callback(self._drift.close)
        self.traffic.waited = self._timeline.waited if self._timeline else None
        self._cleanup.callback(self.traffic.end_launches)
        self._cleanup.push(self._fork_cleanup)
        self._fork_cleanup.callback(self._patches.remove)
        self._witness = Witness(job)
        self._fork_cleanup.callback(self._witness.close)
        self._fork_cleanup.callback(self.stop_signals.close)
        self._cleanup.callback(self._release_folders)
        self._patches.follow_saves_and_loaders(
            lambda: innermost_stage(job)[1].background, self.stop_signals.survived
        )

    def _start_threads(self) -> None:
        """Start the liveness thread, the timekeeper and the watcher."""
        job = self.job
        self.session.store.reserve(_CALLS_AT_ONCE)
        sampler = Sampler(job, self.traffic, self._advice, self._witness.clues)
        self.sampler = sampler
        self.liveness = Liveness(
            job,
            self.session,
            sampler,
            self.stop_signals,
            self.release,
            self._last_resort,
            self._during_failure,
            self.alerts,
        )
        self._fork_cleanup.callback(self.liveness.close)
        self._cleanup.callback(self.liveness.stop)
        job.posted = sampler.posted
        after = self.settings.warn_after or WARN_AFTER
        self._timekeeper = Timekeeper(
            job, sampler, self.alerts, after, is_traced=self._timeline is not None
        )
        self._cleanup.callback(self._timekeeper.stop)
        if exit_watch.follow(self.alerts, after):
            exits.at_childs_exit(exit_watch.begin)
        if self._timeline:
            self._cleanup.callback(self._timeline.keep_current(sampler.glance))
        self.watcher = Watcher(
            job,
            self.session.store,
            sampler,
            self.liveness.launcher,
            self._note_desertion,
            self.alerts.console,
        )

    def _follow_script(self) -> None:
        """Answer the script's own init and destroy, and follow its distributed samplers."""
        job = self.job
        self._patches.divert_init_and_destroy(
            functools.partial(whole_job.init, job), functools.partial(whole_job.destroy, job)
        )

        def here() -> SamplerStage:
            scope, stage = innermost_stage(job)
            return SamplerStage(scope.plan.name, stage.ranks)

        samplers = self._patches.follow_samplers(here)
        if self._is_adopted:
            samplers.note_adopted(here(), job.rank)

    def _close(self, settled: bool) -> None:
        """Leave the job, and undo all that ``open`` did.

        ``settled`` means that no other rank is still inside the world.
        """
        job = self.job
        disposal = self.services.disposal
        self.is_open = False
        root = job.scopes[0]
        with self._cleanup:
            self._cleanup.callback(self.liveness.sigterm.outlive_the_world)
            self._cleanup.callback(disposal.finish)
            self._cleanup.callback(self.services.factory.connector.close)
            self._cleanup.callback(self._stop_watching)
            if not disposal.cached.await_abort(job.grace) and job.failure:
                life.stuck_too_long(job, job.failure, "the teardown of an aborted group")
            disposal.drop_cached(root.plan.timeout)
            if self._timeline:
                self._timeline.flush()
            is_last = leaving.leave_job(
                job,
                root,
                settled=settled,
                stop_watcher=self._stop_watching,
                stop_liveness=self.liveness.stop,
            )
            if self._timeline and job.rank == 0:
                self._timeline.collect()
            if is_last and self.session.server is None:
                leaving.sweep(job, root, self.session.keys())

    def _release_folders(self) -> None:
        job = self.job
        self.folders.close(has_ended=not (job.failure or job.has_stopped))

    def _stop_watching(self) -> None:
        """Stop the two threads that write keys, which must not come back once they are deleted."""
        self._timekeeper.stop()
        self.watcher.stop()

    def disown(self) -> None:
        """Drop the sockets in a forked child, so that the parent's death closes them."""
        session = self.session
        session.store.disown()
        session.listener.close()
        session.links.close()
        if session.server:
            session.server.disown()
        self._fork_cleanup.close()
        self.history.disown()

    # The open scopes

    @property
    def open_stage(self) -> Scope | None:
        """This is the innermost scope, unless that is the world."""
        stack = self.job.stack
        return stack[-1] if len(stack) > 1 else None

    def require_own_process(self) -> None:
        if self.pid != os.getpid():
            raise UsageError(
                "pglife was used in a process forked from a rank, which is not part of the job. "
                "Use it in the rank itself, or start a new job with pglife.spawn()."
            )

    def require_own_thread(self) -> None:
        self.require_own_process()
        scope = self.open_stage
        if scope and scope.thread != threading.get_ident():
            raise UsageError(
                f"another thread has stage {shown(scope.plan.name)} open. There is one default "
                "group for the process, so open stages from one thread at a time."
            )

    @handlers.deferring
    def leave(
        self, scope: Scope, error: BaseException | None, commits: Sequence[life.Commit] = ()
    ) -> bool:
        """Do as ``life.leave`` does, after closing any inner scopes, which only an error may do."""
        job = self.job
        request = scope.plan.request
        try:
            if self.pid != os.getpid():
                return False  # A forked child is leaving its parent's `with` block.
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
            del error  # It would make a cycle with its traceback.
            self.alerts.moved()

    def leave_if_open(self, scope: Scope, error: BaseException) -> None:
        """Leave a scope whose exit a signal handler may have cut short, or prevented."""
        if self.open_stage is scope or (self.is_open and self.job.stack == [scope]):
            self.leave(scope, error)

    def prepare_for(self, request: Request) -> None:
        """Check that the scope can be opened here, and get ready for its entry."""
        if len(self.job.stack) > DEEPEST:
            raise UsageError(
                f"{one_line(request.describe())} would be inside {DEEPEST} other stages and "
                "groups, which is the limit. Look for a recursion without end, or for stages "
                "that are entered and never left."
            )
        self._last_resort.begin_stage()
        self.alerts.moved()  # This frees SIGTERM, so that `stop_on` finds it as the user left it.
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
        if request.resume:
            self.history.offer(self.folders.of(request))  # This raises if the run has no folder.
        if request.kind != "group":  # A save's thread needs torch's tables to stay as they are.
            with contextlib.suppress(StageError):  # The entry raises it.
                innermost_stage(self.job)[1].background.finish_saves()

    # What the scopes call, through their `Monitoring` protocol

    def install_signal_wakeup(self) -> None:
        self.liveness.wakeup.install()

    def review(self, scope: Scope, /) -> None:
        self.strictness.compare_replicas(scope)
        self._drift.compare(scope)
        self._timekeeper.look_for_slow(scope)

    def free_devices(self) -> None:
        self.release.end_stage()

    # What torch's patches and the threads call

    def _follow(self, group: FollowedGroup) -> None:
        """Track the operations of a new group."""
        self._patches.follow(group)
        if any(lane.queued for lane in group.lanes.values()):
            self.job.release_time = timing.device_release

    def _check_call(self) -> None:
        """Raise if the stage has failed.

        This runs before a launch, and after a call that an abort may have ended.
        """
        if self.job.failure:
            self._before_raising()
            self.job.check()

    @handlers.deferring
    def _before_raising(self) -> None:
        self.release.before_raising()

    def _advice(self) -> str:
        """Return advice about a DDP wrapper of the innermost scope, living or freed."""
        resources = resources_of(self.job.scopes[-1])
        return resources.advice() or resources.dropped_advice

    def _note_wrapped(self, wrapper: Any, module: Any) -> None:
        """Note a DDP wrapper that is being built, with its module if that is known."""
        self._note_wrapper(wrapper)
        if module is not None:
            self.strictness.note_wrapper(wrapper, module)
            if not self.traffic.compare:
                self._drift.note_wrapper(wrapper, module)

    def _note_wrapper(self, wrapper: Any) -> None:
        """Give a DDP wrapper to the open stage, or raise if its group cannot be used."""
        group = getattr(wrapper, "process_group", dist.group.WORLD)
        if isinstance(group, registry.NoGroup):
            group.rank()  # This raises the error that a non-member should get.
        if isinstance(group, ended.EndedGroup):
            ended.refuse(group)
        innermost_stage(self.job)[1].add_wrapper(wrapper)

    def _note_dropped(self, wrapper: Any) -> None:
        """Save the advice about a DDP wrapper that is being freed.

        A function's wrapper is gone before its peers are found waiting for its gradients.
        """
        self.strictness.note_dropped(wrapper)
        advice = wrappers.unreduced(wrapper) if self.job.stack else ""
        if advice:
            innermost_stage(self.job)[1].dropped_advice = advice

    def _note_destroy(self, group: dist.ProcessGroup, shutdown: Callable[[], None]) -> None:
        """Shut down a group that torch is destroying, after any world that ends with it."""
        is_at_root = [each.phase for each in self.job.stack] == [Phase.RUNNING]
        is_adopted_default = self._is_adopted and group is self.groups.default_group
        if is_at_root and is_adopted_default and self._on_adopted_destroy:
            self._on_adopted_destroy()
        self.services.disposal.shutting_down(group, shutdown)

    # Events that only a protected world acts on

    def _explain(self, error: RuntimeError) -> None:
        """Do nothing when a call of torch has raised, since the stage's exit finds the cause.

        ``ProtectedWorld`` overrides this and the three methods below.
        """

    def _during_failure(self, failure: Failure) -> None:
        """Do nothing. The liveness thread calls this repeatedly while the job has a failure."""

    def _at_garbage(self) -> None:
        """Do nothing. This is called before a thread raises, if tensors may hold garbage."""

    def _note_desertion(self, report: Failure) -> None:
        """Do nothing when ranks wait for one that has left, as a verdict follows anyway."""
