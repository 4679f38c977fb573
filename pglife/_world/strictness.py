"""The checks of ``strict``: each collective before its launch, and DDP's replicas at the end.

This module finds out what to compare. ``_core/strict.py`` has the ranks compare it.
"""

import contextlib
import sys
import threading
import weakref
from collections.abc import Collection, Iterator
from typing import Any

import attrs
import torch

from pglife._core import keys, strict
from pglife._core.comparing import digest_of
from pglife._core.job import Job
from pglife._core.scope import Scope
from pglife._diagnostics import places
from pglife._errors import StageError
from pglife._groups.owned import innermost_stage
from pglife._monitor import evidence
from pglife._torch import replicas
from pglife._torch.checkpoints import saves
from pglife._torch.following.lanes import Lane, followed
from pglife._torch.following.ledger import Operation
from pglife._torch.following.traffic import Traffic
from pglife._torch.patching.world_patches import WorldPatches
from pglife._torch.replicas import Replica


@attrs.define
class _Wrapped:
    """A module that DDP has wrapped, and whose replicas are compared as its stage ends."""

    replica: Replica
    scope: str  # the key of the stage in which it was wrapped
    key: str  # the store key under which the ranks compare it
    ranks: tuple[int, ...]
    place: str


class Strictness:
    """Runs the strict checks of one world, while they are switched on."""

    def __init__(self, job: Job, traffic: Traffic, patches: WorldPatches) -> None:
        self._job = job
        self._traffic = traffic
        self._patches = patches
        self._lanes = weakref.WeakKeyDictionary[Lane, strict.Comparisons]()
        self._undo = contextlib.ExitStack()
        self._replicas: list[_Wrapped] = []

    def switch(self, is_on: bool) -> None:
        self._traffic.compare = self._compare if is_on else None
        self._undo.close()
        if is_on:
            self._patches.follow_launches()  # torch's hooks are not told the reduce op.
            self._undo.callback(replicas.after_each_step(self._note_step).remove)

    def _note_step(self, stepped: Collection[int]) -> None:
        """Tell each replica which parameters an optimizer has just stepped."""
        for each in self._replicas:
            each.replica.note_step(stepped)

    def _compare(self, lane: Lane, operation: Operation) -> None:
        """Raise, before a launch, unless all the lane's ranks are making the same call."""
        job = self._job
        number = lane.next_number()
        is_real = not (torch.compiler.is_compiling() or threading.get_ident() in saves.savers)
        if not (is_real and number and len(lane.ranks) > 1):
            return
        scope = self._scope_of(lane)
        if scope is None:
            return
        place, source = places.here()
        numbering = innermost_stage(job)[1].numbering
        call = evidence.call_of(operation, scope.thread, numbering, place=place, source=source)
        call = attrs.evolve(call, owner="", ranks="")
        if lane not in self._lanes:
            self._lanes[lane] = strict.Comparisons()
        with self._unless_unwatched():
            key = keys.step(lane.key, "call", number)
            self._lanes[lane].same_call(job, scope, key, lane.ranks, call)

    def _scope_of(self, lane: Lane) -> Scope | None:
        """Return the innermost scope that all the lane's ranks enter."""
        for scope in reversed(self._job.scopes):
            ranks = scope.plan.ranks
            if ranks == lane.ranks or set(ranks) >= set(lane.ranks):
                return scope
        return None

    @contextlib.contextmanager
    def _unless_unwatched(self) -> Iterator[None]:
        """Swallow the error of a lost store, after which a protected script goes on."""
        try:
            yield
        except StageError:
            if self._job.failure:
                raise

    def note_wrapper(self, wrapper: Any, module: torch.nn.Module) -> None:
        """Note a DDP wrapper that is being built, so that its replicas are compared later."""
        group = followed.get(id(getattr(wrapper, "process_group", None)))
        if not (self._traffic.compare and group and len(group.ranks) > 1):
            return
        scope, _ = innermost_stage(self._job)
        open_keys = {each.key for each in self._job.scopes}
        # Only the latest wrapper of a module is compared, so an earlier one is forgotten.
        current = (each for each in self._replicas if each.scope in open_keys)
        self._replicas = [each for each in current if each.replica.module() is not module]
        series = f"replica-{digest_of(group.key)}"
        key = keys.step(scope.key, series, scope.count(series))
        place = "  ".join(places.here())
        self._replicas.append(
            _Wrapped(Replica(wrapper, module), scope.key, key, group.ranks, place)
        )

    def note_dropped(self, wrapper: Any) -> None:
        """Note that a DDP wrapper is being freed."""
        if self._job.failure:
            return
        for each in self._replicas:
            each.replica.note_dropped(wrapper)

    def compare_replicas(self, scope: Scope) -> None:
        """Compare the replicas of a finished stage, unless an exit has cut a step short."""
        mine = [each for each in self._replicas if each.scope == scope.key]
        self._replicas = [each for each in self._replicas if each.scope != scope.key]
        if not mine or id(sys.exc_info()[1]) != scope.ambient:
            return
        for each in mine:
            if sums := each.replica.checksums():
                with self._unless_unwatched():
                    strict.same_replica(self._job, scope, each.key, each.ranks, sums, each.place)
