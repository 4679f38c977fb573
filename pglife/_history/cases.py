"""Takes a rank's evidence at the moment at which it learns of a failure, before any abort."""

import collections
import functools
import sys
import threading
import time
from collections.abc import Callable

import attrs

from pglife._core.comparing import digest_of
from pglife._core.job import Job
from pglife._diagnostics import places
from pglife._diagnostics.failure import Failure
from pglife._errors import is_from_a_handler
from pglife._history import events, reports
from pglife._history.reports import Position, Report
from pglife._os import stacks
from pglife._torch.following import recorder
from pglife._torch.group_set import groups_of

_MOST_REPORTS = 20  # After so many, only a failure that ends the job gets a report.
_REMEMBERED = 8  # So many failures are known when they come out of a stage into the next.

Recorders = dict[str, Callable[[], bytes | None]]  # what gives the dump of each backend


@attrs.define(kw_only=True)
class Case:
    """What one rank has of one failure."""

    name: str  # that of its folder, or "" if it gets none
    failure: Failure
    time: str
    stack: stacks.Stack
    position: Position = attrs.field(factory=Position)
    recorders: Recorders = attrs.field(factory=dict)
    # These say what has been done about it.
    is_noted: bool = False
    has_ended_the_job: bool = False
    has_testified: bool = False
    report: Report | None = None


class Cases:
    """The latest failures that this rank has learnt of. Any thread may use this."""

    def __init__(self, job: Job, counts: collections.Counter[str]) -> None:
        self._job = job
        self._counts = counts
        self._by_token: dict[str, Case] = {}

    def known(self, failure: Failure) -> Case | None:
        return self._by_token.get(failure.token)

    def of(self, failure: Failure, *, is_fatal: bool, is_alone: bool) -> Case:
        """Return the case of a failure, and begin one if it is new. This takes microseconds."""
        job = self._job
        case = self.known(failure) or self._by_token.setdefault(failure.token, self._begin(failure))
        for token in list(self._by_token)[:-_REMEMBERED]:
            self._by_token.pop(token, None)
        if not case.name and (is_fatal or self._counts["reports"] < _MOST_REPORTS):
            self._counts["reports"] += 1
            # Without a verdict in the store, each rank has a token of its own for the same failure.
            is_agreed = job.policy.leaves_together and not is_alone and failure.kind != "lost"
            case.name = reports.PREFIX + digest_of(failure.token if is_agreed else job.key)[:8]
        return case

    def _begin(self, failure: Failure) -> Case:
        case = Case(name="", failure=failure, time=events.utc(time.time()), stack=self._stack())
        try:
            case.position = self._position()
            case.recorders = self._recorders()
        except Exception as error:  # Another thread may be making or ending the groups.
            if is_from_a_handler(error):
                raise
        return case

    def _position(self) -> Position:
        scopes = self._job.scopes
        loops = [loop for scope in scopes for loop in list(scope.loops) if loop.index >= 0]
        is_kept = any(each.is_kept for each in loops)
        lanes = (lane for scope in scopes[-1:] for lane in groups_of(scope).lanes)
        operations = sum(max(lane.launches, lane.sequence()) for lane in lanes)
        return Position(step=[e.index for e in loops], is_kept=is_kept, operations=operations)

    def _recorders(self) -> Recorders:
        """Return what dumps each recorder. It holds no backend, so it keeps none from its end."""
        lanes = [lane for scope in self._job.scopes for lane in groups_of(scope).lanes]
        groups = {lane.name: lane.ranks for lane in lanes}
        adapters = {lane.backend.name(): lane.adapter for lane in lanes if lane.backend}
        return {
            name: functools.partial(recorder.of_groups, functools.partial(each.dump, name), groups)
            for name, each in adapters.items()
        }

    def _stack(self) -> stacks.Stack:
        """Return where the user's thread is or, if it is unwinding, where it has raised."""
        scopes = self._job.scopes
        thread = scopes[-1].thread if scopes else threading.get_ident()
        stack = stacks.stack(thread)
        error = stacks.handled_exception(thread)
        if not any(places.is_users(code) for code, _ in stack):  # The script has ended.
            error = getattr(sys, "last_value", error)
        if error and error.__traceback__ and all(each.ambient != id(error) for each in scopes):
            inner = places.stack_of_traceback(error.__traceback__)
            codes = [code for code, _ in stack]
            stack = stack[: codes.index(inner[0][0]) if inner[0][0] in codes else 0] + inner
        return [each for each in stack if not each[0].co_filename.startswith(places.PGLIFE)]
