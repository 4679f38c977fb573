"""The world of a protected script, whose groups are torch's own and are only followed.

The script never asked for a stage's rules. So a rank leaves without waiting for the others, and
only an uncaught exception, a death or a proven deadlock fails the world.
"""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import attrs

from pglife._core import blame, leaving, life, parting
from pglife._core.job import Job
from pglife._core.parting import Announced
from pglife._core.ports import Symptom
from pglife._core.scope import Phase, Plan
from pglife._diagnostics import advice, places
from pglife._diagnostics.failure import Failure
from pglife._diagnostics.rank_snapshot import Detail, Snapshot
from pglife._errors import StageError
from pglife._groups import explaining
from pglife._options.options import WorldOptions
from pglife._os import handlers
from pglife._os.threads import Thread, in_background
from pglife._protect.lingering import Lingering
from pglife._protect.plain_factory import PlainFactory
from pglife._protect.protected_setup import Exit, ProtectedSetup
from pglife._rendezvous.rendezvous import Session
from pglife._text import printable
from pglife._timing import timing
from pglife._torch import creation, frames
from pglife._torch.following.ledger import is_p2p
from pglife._torch.group_set import GroupSet
from pglife._world import root_cause
from pglife._world.runtime import Runtime

_RULE = "=" * 30


class ProtectedWorld(Runtime):
    """The world from one ``init_process_group`` to its destroy.

    ``arguments`` are those for torch's init. Unlike a stage, this world has no exit that could
    raise a failure, so it prints the report itself.
    """

    factory_class = PlainFactory
    setup: ProtectedSetup  # from `open` on

    def __init__(
        self,
        session: Session,
        settings: WorldOptions,
        arguments: dict[str, Any],
        *,
        trace: str | None,
    ) -> None:
        super().__init__(session, settings, trace=trace)
        self._arguments = arguments
        self._announcing = threading.RLock()
        self._has_announced = False
        self._has_noted_desertion = False
        self._printed_desertion = ""  # the headline of such a report, once some rank has printed it
        self._ending: Thread | None = None  # the thread that ends the process, if one has begun
        self.lingering: Lingering | None = None

    def _plan(self) -> Plan:
        number = self.services.ordinal
        name = "world" if number == 1 else f"world {number}"
        return attrs.evolve(super()._plan(), name=name, request="init_process_group()")

    def _make_setup(self, plan: Plan, group_set: GroupSet) -> ProtectedSetup:
        self.setup = ProtectedSetup(
            self.services,
            plan,
            group_set,
            arguments=self._arguments,
            store=self.session.store.address,
            snapshot=self._snapshot,
        )
        return self.setup

    def _snapshot(self) -> Snapshot:
        return self.sampler.snapshot(Detail.STATUS, (), 0)

    def _follow_script(self) -> None:
        """Do nothing: ``protection`` answers the init and destroy, and samplers are left alone."""

    def _note_wrapper(self, wrapper: Any) -> None:
        self.groups.add_wrapper(wrapper)

    # Failures

    def _explain(self, error: RuntimeError) -> None:
        """Raise the cause of a broken connection, if it can be found.

        A timeout is left as it is, for the script to handle.
        """
        scopes = self.job.scopes
        if not (frames.is_transport_error(error) and scopes):
            return
        if not (self.job.failure or frames.is_timeout(error)) and scopes[0].phase is Phase.RUNNING:
            stack = list(places.outwards())[::-1]
            call = frames.public_call(code for code, _ in stack)
            symptom = Symptom(doing=call or "a collective", is_p2p=is_p2p(call), stack=stack)
            desertion = blame.explain_broken_connection(self.job, scopes[0], symptom)
            if desertion:
                self._note_desertion(desertion)
        if failure := self.job.failure:
            self.announce(failure)
            self._before_raising()
            self.job.raised_token = failure.token
            raise failure.error() from None

    def _before_raising(self) -> None:
        super()._before_raising()
        self.release.finish()
        self._at_garbage()

    def _at_garbage(self) -> None:
        """End the process if tensors are spoilt, and plain torch would have ended it too.

        Plain torch would hang here and then end the process, so no handler expects garbage. One
        that saves in a ``finally`` would empty its file before it came to a spoilt tensor.
        """
        if self.release.has_garbage and self._is_fatal() and (failure := self.job.failure):
            self._end_process(failure, "the abort has spoilt its tensors")

    def _during_failure(self, failure: Failure) -> None:
        """Print the report, and end the process if a call still connects, as it will never return.

        This runs again and again on the liveness thread.
        """
        self.announce(failure)
        launch = self.traffic.launches.get(self.root.thread)
        is_late = time.monotonic() > self.release.aborted_at + timing.quick_shutdown
        if launch and launch.connecting and is_late and self._ending is None and self._is_fatal():
            why = "it is connecting to a peer that will never come"
            self._ending = in_background("ending", lambda: self._end_process(failure, why))

    def _is_fatal(self) -> bool:
        """Return whether the script has left it to torch to end the process at such a failure."""
        return any(lane.adapter.kills_at_an_error() for lane in self.groups.group_set.lanes)

    def _end_process(self, failure: Failure, why: str) -> None:
        """End the process, but first let the others save, since a launcher would kill them."""
        job = self.job
        self.announce(failure)
        self.groups.await_background()
        leaving.acknowledge(job, self.root, retry=False, within=job.grace + job.release_time)
        if job.rank in failure.ranks:
            root_cause.tell_torchrun(failure.error())
        root_cause.let_the_culprit_exit_first(job, failure)
        job.threads.end_process(
            f"pglife: rank {job.rank} ends with the {type(failure.error()).__name__} that was "
            f"reported. It runs no more of the script, since {why}."
        )

    def declare(self, error: BaseException) -> Failure | None:
        """Fail the world with an error that is ending the process, and return the world's failure.

        A rank that has left the world while it handled this same error fails it afterwards.
        """
        if scopes := self.job.scopes:
            with self._announcing:
                if not frames.is_transport_error(error):  # Only this rank knows what it has shown.
                    parting.may_announce(self.job, self.root)
                blame.declare(self.job, scopes[0], error)
                if failure := scopes[0].failure:
                    self.announce(failure, is_shown=failure.is_about(error))
            return scopes[0].failure
        cause = self.setup.farewell.handling
        if not (self.lingering and cause and cause.origin == id(error)):
            self._name_the_destroy(error)
            if not (self.root.failure or frames.is_transport_error(error)):
                self.history.raised_afterwards(error)
            return self.root.failure
        self.announce(cause, is_shown=cause.is_about(error))
        parting.fail_afterwards(self.job, self.lingering.root, cause)
        return cause

    def _name_the_destroy(self, error: BaseException) -> None:
        """Print the line that has ended this world, if the script has since missed its group."""
        evidence = explaining.evidence_for(error, (), (), self.groups.destroys)
        if not creation.has_default() and (remedy := advice.for_error(evidence)):
            with contextlib.suppress(OSError):
                line = f"[rank{self.job.rank}]: pglife: {remedy}\n"
                os.write(2, line.encode(errors="backslashreplace"))

    @handlers.deferring
    def announce(self, failure: Failure, *, is_shown: bool = False) -> None:
        """Print the report, once and on one rank.

        ``is_shown`` says that Python prints the exception's traceback itself.
        """
        with self._announcing:
            is_first, self._has_announced = not self._has_announced, True
            if not (is_first and parting.may_announce(self.job, self.root)):
                return
            if self._is_printed(failure):
                self.history.confirm(failure)
            else:
                self.history.report(failure, is_fatal=True)
                _print_report(failure, self.history.pointer(failure), is_shown=is_shown)

    def _is_printed(self, failure: Failure) -> bool:
        """Return whether some rank has printed this report. If none has printed any, claim that."""
        if failure.headline == self._printed_desertion:  # The store may have gone since.
            return True
        return parting.first_report(self.job, self.root, failure) is Announced.THE_SAME

    def _note_desertion(self, report: Failure) -> None:
        """Say why the waiting ranks get an error from torch. The script may catch that."""
        if not (self._has_noted_desertion or self.job.failure):
            self._has_noted_desertion = True
            earlier = parting.first_report(self.job, self.root, report)
            if earlier is not Announced.ANOTHER:
                self._printed_desertion = report.headline
            if earlier is Announced.NONE:
                self.history.report(report, is_fatal=False)
                _print_report(report, self.history.pointer(report), is_shown=False)

    def note_failed_exit(self, cause: Failure) -> None:
        """Report an exception that the script has caught, and over which it exits with an error.

        This rank has left, and the store may go with it. So if ranks are still at work and none
        has reported this, none may ever be able to.
        """
        is_needed = self.lingering and not self.lingering.have_all_left(0)
        if is_needed and parting.first_report(self.job, self.root, cause) is Announced.NONE:
            self.history.report(cause, is_fatal=True)
            _print_report(cause, self.history.pointer(cause), is_shown=False)
        else:
            self.history.confirm(cause)

    # Leaving

    def exit_from(self, error: BaseException | None, destroy: Callable[[], None] | None) -> Exit:
        """Describe an exit from here. ``error`` is being handled, and may yet be caught."""
        handling = None
        if error is not None and not (isinstance(error, SystemExit) or self.job.failure):
            handling = blame.report_if_uncaught(self.job, self.root, error)
            if handling and frames.is_transport_error(error) and _is_desertion(handling, self.job):
                self._note_desertion(handling)
        return Exit(destroy=destroy, handling=handling, place=places.here())

    @handlers.deferring
    def part(self, how: Exit) -> None:
        """Leave the world, without waiting for the other ranks.

        A failure is raised only if the script could otherwise go on with a wrong result, or if the
        group is being handed over to pglife's own API.
        """
        job = self.job
        self.setup.exit = how
        self.root.thread = threading.get_ident()
        told = job.raised_token
        try:
            life.leave(job, self.root, None)
        except StageError:
            failure = self.root.failure
            is_mismatch = self.settings.strict and failure and failure.kind == "mismatch"
            is_wrong = self.groups.is_spoilt or is_mismatch
            is_unseen = failure and failure.token != told
            is_handed_over = not (how.destroy or how.is_final)
            if (is_wrong and is_unseen) or is_handed_over:
                raise
        if how.destroy and not (how.is_final or how.handling):
            self._free_port()

    def _free_port(self) -> None:
        """Wait for the store to close, since the script may open the port again after its destroy.

        Its peers are seldom late, so this is brief.
        """
        port = self.session.placement.port
        if self.lingering and port:
            self.lingering.await_port(port)

    def _close(self, settled: bool) -> None:
        """Write the farewell, stop the threads, and leave the groups and the store to linger."""
        job = self.job
        root = self.root
        self.is_open = False
        with self._cleanup, contextlib.ExitStack() as steps:  # These run last first.
            self._cleanup.callback(self.services.disposal.finish)
            steps.callback(self._linger)
            steps.callback(self.liveness.lifelines.say_goodbye)
            steps.callback(self.liveness.stop)
            steps.callback(parting.part, job, root, self.setup.farewell)
            self._stop_watching()
            if root.failure:
                self.announce(root.failure)
            if self._timeline:
                self._timeline.flush()

    def _linger(self) -> None:
        """Hand over to a ``Lingering`` what other ranks may still need of this one."""
        job = self.job
        resources = self._session_cleanup.pop_all()
        lifelines = None
        if job.rank == 0 and (not job.launchers_store or self._timeline):
            lifelines = self.liveness.lifelines.hand_over()
            resources.callback(lifelines.close)
            if self._timeline:
                resources.callback(self._timeline.collect)
        else:
            self.session.listener.close()
        groups = self.groups.group_set.take()
        self.lingering = Lingering(job, self.root, resources, lifelines, groups, self._is_in_use)

    def _is_in_use(self) -> bool:
        """Return whether exit handlers or DDP wrappers may still use the groups.

        A wrapper that became the last holder of its group could deadlock as it freed it.
        """
        return self.setup.exit.is_final or bool(self.groups.wrappers)

    def free(self) -> bool:
        """Free what can be freed of a closed world, and return whether nothing is left of it."""
        return not self.is_open and (self.lingering is None or self.lingering.free())

    def disown(self) -> None:
        super().disown()
        self.is_open = False
        if self.lingering:
            self.lingering.disown()


def _is_desertion(report: Failure, job: Job) -> bool:
    """Return whether the report of this rank's broken connection blames ranks that have left."""
    return report.kind != "timeout" and job.rank not in report.ranks


def _print_report(failure: Failure, pointer: str, *, is_shown: bool) -> None:
    """Print a report between two rules, and then the line that says where it is stored.

    With ``is_shown``, its indented lines are left out.
    """
    error = failure.error()
    lines = str(error).split("\n")
    if is_shown:
        lines = [line for line in lines if not line.startswith(" ")]
    text = "\n".join(lines).rstrip()
    with contextlib.suppress(OSError, ValueError):
        sys.__stderr__.write(  # type: ignore[union-attr]
            f"\n{_RULE} pglife {_RULE}\npglife.{type(error).__name__}: "
            f"{printable(text, 64_000)}\n{_RULE}========{_RULE}\n{pointer}\n"
        )
        sys.__stderr__.flush()  # type: ignore[union-attr]
