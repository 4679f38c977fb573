"""The world of a script that never asked for a stage's rules: torch's groups, only followed."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import attrs
import torch.distributed as dist

from pglife._core import blame, keys, leaving, life, parting
from pglife._core.job import Job
from pglife._core.parting import Announced
from pglife._core.ports import Symptom
from pglife._core.scope import Phase, Plan, Scope
from pglife._diagnostics import places
from pglife._diagnostics.failure import Failure
from pglife._diagnostics.rank_snapshot import FINISHED, Activity, Detail, Snapshot
from pglife._errors import StageError
from pglife._groups.stage_groups import Services
from pglife._groups.world_groups import WorldGroups
from pglife._options.options import WorldOptions
from pglife._os import handlers
from pglife._os.threads import Thread, in_background
from pglife._protect.lingering import Lingering
from pglife._protect.plain_factory import PlainFactory
from pglife._rendezvous.rendezvous import Session
from pglife._store.adapter import native_client
from pglife._store.server import is_listening
from pglife._text import printable
from pglife._timing import timing
from pglife._torch import creation, frames
from pglife._torch.following.lanes import followed
from pglife._torch.following.ledger import is_p2p
from pglife._torch.patching.world_patches import WorldPatches
from pglife._world import uncaught
from pglife._world.runtime import Runtime

_RULE = "=" * 30


@attrs.frozen(kw_only=True)
class Exit:
    """How a rank leaves."""

    destroy: Callable[[], None] | None = None  # None: torch keeps its groups
    is_final: bool = False  # the process is exiting
    handling: Failure | None = None  # an exception that it is cleaning up after
    place: tuple[str, str] = "", ""


class ProtectedGroups(WorldGroups):
    def __init__(
        self,
        services: Services,
        plan: Plan,
        backend: str,
        close_world: Callable[[bool], None],
        init: Callable[[], None],
        snapshot: Callable[[], Snapshot],
    ) -> None:
        flags = {"is_adopted": False, "is_implicit": True}
        super().__init__(services, plan, backend, **flags, close_world=close_world)
        self._init, self._snapshot = init, snapshot
        self.users_store: dist.Store | None = None  # until the default group holds it
        self.exit, self.last = Exit(destroy=self.destroy_all), Snapshot(rank=self.job.rank)

    def set_up(self, scope: Scope, /, *, reuse: bool) -> None:
        with self.services.factory.making(scope):
            self._init()
        self.default = followed.get(id(dist.group.WORLD))
        if (
            self.default
        ):  # A store in Python, or a server, lives only as long as something holds it.
            self.default.keep = self.users_store
        self.users_store = None
        handlers.checkpoint()  # Any later, a handler's exception would leave the world open.

    def drain(self) -> None:
        """The destroy comes before the farewell, since it may block until a failure ends it."""
        job, root, how = self.job, self.job.scopes[0], self.exit
        for loop in list(root.loops):
            loop.stop("left the loop")
        self.background.finish_saves()
        if not (how.destroy or how.is_final):
            return
        if not how.handling:
            self.review()
        root.counts["exit"] = 1
        waiting = {"key": keys.verdict(root.key), "need": parting.need_of(root)}
        with job.waiting(FINISHED, activity=Activity.FINISHED, place=how.place, **waiting):
            with contextlib.suppress(StageError), job.reaching_store():
                self.last = attrs.evolve(self._snapshot(), handling=how.handling)
            self._destroy()

    def _destroy(self) -> None:
        destroy, self.exit = self.exit.destroy, attrs.evolve(self.exit, destroy=None)
        if destroy and creation.has_default():
            destroy()

    def destroy_all(self) -> None:
        """In the script's stead, and so within a bound."""
        self.services.disposal.destroy(self.all, self._plan.timeout)

    def tear_down(self) -> None:
        self.background.close()
        self._destroy()


class ProtectedWorld(Runtime):
    groups: ProtectedGroups
    factory_class = PlainFactory

    def __init__(self, session: Session, settings: WorldOptions, arguments: dict[str, Any]) -> None:
        """``arguments`` are those for torch's init."""
        super().__init__(session, settings, implicit=False)
        self._arguments, self._announcing = arguments, threading.RLock()
        self._has_announced = self._has_noted_desertion = False
        self._ending: Thread | None = None
        self.lingering: Lingering | None = None

    def _plan(self) -> Plan:
        number = self.services.ordinal
        name = "world" if number == 1 else f"world {number}"
        return attrs.evolve(super()._plan(), name=name, request="init_process_group()")

    def _world_groups(self, plan: Plan, *, adopted: bool) -> WorldGroups:
        assert self.settings.backend
        return ProtectedGroups(
            self.services,
            plan,
            self.settings.backend,
            self._close,
            self._init,
            lambda: self.sampler.snapshot(Detail.STATUS, (), 0),
        )

    def _init(self) -> None:
        """A prefix never used before keeps it from reading the addresses of an earlier group."""
        plan, arguments = self.job.scopes[0].plan, self._arguments
        self.groups.users_store = arguments.pop("store")
        store = self.groups.users_store or native_client(self.session.store.address, plan.timeout)
        creation.init_default(
            store=dist.PrefixStore(keys.for_torch(plan.space), store), **arguments
        )

    def _follow_users(self, patches: WorldPatches, *, adopted: bool) -> None:
        self.traffic.explain = self._explain
        self.liveness.on_failure = self._during_failure

    def _note_wrapper(self, wrapper: Any) -> None:
        self.groups.add_wrapper(wrapper)

    # Failures

    def _explain(self, error: RuntimeError) -> None:
        """Raise the cause of a broken connection, if it can be found. A timeout is the script's."""
        if not frames.is_transport_error(error) or not (scopes := self.job.scopes):
            return
        if not (self.job.failure or frames.is_timeout(error)) and scopes[0].phase is Phase.RUNNING:
            call = frames.public_call(reversed([code for code, _ in places.outwards()]))
            symptom = Symptom(
                doing=call or "a collective", is_p2p=is_p2p(call), place=places.here()
            )
            if desertion := blame.explain_broken_connection(self.job, scopes[0], symptom):
                self._note_desertion(desertion)
        if failure := self.job.failure:
            self.announce(failure)
            self._before_raising()
            self.job.told = failure.token
            raise failure.error() from None

    def _before_raising(self) -> None:
        super()._before_raising()
        self.release.finish()
        self._at_garbage()

    def _at_garbage(self) -> None:
        """Plain torch would hang here, and then end the process. So no handler expects garbage.

        One that saves in a ``finally`` would empty its file before it came to a spoilt tensor.
        """
        if self.release.has_garbage and self._is_fatal() and (failure := self.job.failure):
            self._end_process(failure, "the abort has spoilt its tensors")

    def _during_failure(self, failure: Failure) -> None:
        """On the liveness thread, again and again. A call that still connects will never return."""
        self.announce(failure)
        launch = self.traffic.launches.get(self.root.thread)
        is_late = time.monotonic() > self.release.aborted_at + timing.quick_shutdown
        if launch and launch.connecting and is_late and self._ending is None and self._is_fatal():
            why = "it is connecting to a peer that will never come"
            self._ending = in_background("ending", lambda: self._end_process(failure, why))

    def _is_fatal(self) -> bool:
        """Whether the script has left it to torch to end the process at such a failure."""
        return any(lane.adapter.kills_at_an_error() for lane in self.groups.lanes)

    def _end_process(self, failure: Failure, why: str) -> None:
        """Once the other ranks have finished their saves, since a launcher would kill them."""
        job = self.job
        self.announce(failure)
        self.groups.await_background()
        leaving.acknowledge(job, self.root, retry=False, within=job.grace + job.release_time)
        if job.rank in failure.ranks:
            uncaught.tell_torchrun(failure.error())
        uncaught.let_the_culprit_exit_first(job, failure)
        job.threads.end_process(
            f"pglife: rank {job.rank} ends with the {type(failure.error()).__name__} that was "
            f"reported. It runs no more of the script, since {why}."
        )

    def declare(self, error: BaseException) -> Failure | None:
        """``error`` is ending the process. Gives the world's failure."""
        if scopes := self.job.scopes:
            with self._announcing:
                if not frames.is_transport_error(error):  # only this rank knows what it has shown
                    parting.may_announce(self.job, self.root)
                blame.declare(self.job, scopes[0], error)
                if failure := scopes[0].failure:
                    self.announce(failure, is_shown=_is_of(failure, error))
            return scopes[0].failure
        cause = self.groups.last.handling
        if not (self.lingering and cause and cause.origin == id(error)):
            return self.root.failure
        self.announce(cause, is_shown=_is_of(cause, error))
        parting.fail_afterwards(self.job, self.lingering.root, cause)
        return cause

    @handlers.deferring
    def announce(self, failure: Failure, *, is_shown: bool = False) -> None:
        """Print the report, on one rank and once. ``is_shown``: Python prints the traceback."""
        with self._announcing:
            is_first, self._has_announced = not self._has_announced, True
            if not (is_first and parting.may_announce(self.job, self.root)):
                return
            if parting.first_report(self.job, self.root, failure) is not Announced.THE_SAME:
                _print_report(failure, is_shown=is_shown)

    def _note_desertion(self, report: Failure) -> None:
        """Say why the waiting ranks get an error from torch. The script may catch that."""
        if not (self._has_noted_desertion or self.job.failure):
            self._has_noted_desertion = True
            if parting.first_report(self.job, self.root, report) is Announced.NONE:
                _print_report(report, is_shown=False)

    # Leaving

    def exit_from(self, error: BaseException | None, destroy: Callable[[], None] | None) -> Exit:
        """``error`` is being handled, and may yet be caught."""
        handling = None
        if error is not None and not (isinstance(error, SystemExit) or self.job.failure):
            handling = blame.in_case(self.job, self.root, error)
            if handling and frames.is_transport_error(error) and _is_desertion(handling, self.job):
                self._note_desertion(handling)
        return Exit(destroy=destroy, handling=handling, place=places.here())

    @handlers.deferring
    def part(self, how: Exit) -> None:
        """Raises only where the script could otherwise keep a wrong result."""
        job, self.groups.exit = self.job, how
        self.root.thread, told = threading.get_ident(), job.told
        try:
            life.leave(job, self.root, None)
        except StageError:
            failure = self.root.failure
            is_wrong = self.groups.is_spoilt or (
                self.settings.strict and failure and failure.kind == "mismatch"
            )
            is_garbage = is_wrong and failure and failure.token != told
            if is_garbage or not (how.destroy or how.is_final):
                raise
        if how.destroy and not (how.is_final or how.handling):
            self._free_port()

    def _free_port(self) -> None:
        """After its destroy, the script may open the port again. Its peers are seldom late."""
        port = self.session.placement.port
        if self.lingering and port and is_listening(port):
            self.lingering.await_groups_freed()

    def _close(self, settled: bool) -> None:
        job, root, self.is_open = self.job, self.root, False
        with self._resources, contextlib.ExitStack() as steps:  # which run last first
            self._resources.callback(self.services.disposal.finish)
            steps.callback(self._linger)
            steps.callback(self.liveness.lifelines.say_goodbye)
            steps.callback(self.liveness.stop)
            steps.callback(parting.part, job, root, self.groups.last)
            self._stop_watching()
            if root.failure:
                self.announce(root.failure)
            if self._timeline:
                self._timeline.flush()

    def _linger(self) -> None:
        job, resources, lifelines = self.job, self._kept.pop_all(), None
        if job.rank == 0 and (not job.launchers_store or self._timeline):
            lifelines = self.liveness.lifelines.hand_over()
            resources.callback(lifelines.close)
            if self._timeline:
                resources.callback(self._timeline.collect)
        else:
            self.session.listener.close()
        groups = self.groups

        def is_in_use() -> object:
            """A DDP wrapper that frees its own group can deadlock."""
            return groups.exit.is_final or groups.wrappers

        self.lingering = Lingering(job, self.root, resources, lifelines, groups.take(), is_in_use)

    def free(self) -> bool:
        """Whether nothing is left of it."""
        return not self.is_open and (self.lingering is None or self.lingering.free())

    def disown(self) -> None:
        super().disown()
        self.is_open = False
        if self.lingering:
            self.lingering.disown()


def _is_of(failure: Failure, error: BaseException) -> bool:
    return failure.kind == "raised" and failure.origin == id(error)


def _is_desertion(report: Failure, job: Job) -> bool:
    """Whether the report of this rank's broken connection blames ranks that have left."""
    return report.kind != "timeout" and job.rank not in report.ranks


def _print_report(failure: Failure, *, is_shown: bool) -> None:
    error = failure.error()
    lines = [each for each in str(error).split("\n") if not is_shown or each[:1] != " "]
    text = "\n".join(lines).rstrip()
    with contextlib.suppress(OSError, ValueError):
        sys.__stderr__.write(  # type: ignore[union-attr]
            f"\n{_RULE} pglife {_RULE}\npglife.{type(error).__name__}: "
            f"{printable(text, 64_000)}\n{_RULE}========{_RULE}\n"
        )
        sys.__stderr__.flush()  # type: ignore[union-attr]
