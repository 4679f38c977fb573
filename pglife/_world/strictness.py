"""``strict``: has each collective compared before its launch, and DDP's replicas at the end."""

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
    replica: Replica
    scope: str
    key: str
    ranks: tuple[int, ...]
    place: str


class Strictness:
    def __init__(self, job: Job, traffic: Traffic, patches: WorldPatches) -> None:
        self._job, self._traffic, self._patches = job, traffic, patches
        self._lanes = weakref.WeakKeyDictionary[Lane, strict.Comparisons]()
        self._undo = contextlib.ExitStack()
        self._replicas: list[_Wrapped] = []

    def switch(self, is_on: bool) -> None:
        self._traffic.compare = self._compare if is_on else None
        self._undo.close()
        if is_on:
            self._patches.follow_launches()  # a hook is told of no reduce op
            self._undo.callback(replicas.after_each_step(self._note_step).remove)

    def _note_step(self, stepped: Collection[int]) -> None:
        for each in self._replicas:
            each.replica.note_step(stepped)

    def _compare(self, lane: Lane, operation: Operation) -> None:
        job, number = self._job, lane.next_number()
        is_real = not (torch.compiler.is_compiling() or threading.get_ident() in saves.savers)
        if not (is_real and number and lane.ranks[1:] and (scope := self._scope_of(lane))):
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
        """The innermost that all its ranks enter."""
        scopes = reversed(self._job.scopes)
        found = (
            s for s in scopes if s.plan.ranks == lane.ranks or {*s.plan.ranks} >= {*lane.ranks}
        )
        return next(found, None)

    @contextlib.contextmanager
    def _unless_unwatched(self) -> Iterator[None]:
        """A protected script goes on once the store has gone."""
        try:
            yield
        except StageError:
            if self._job.failure:
                raise

    def note_wrapper(self, wrapper: Any, module: torch.nn.Module) -> None:
        """As it is being built."""
        group = followed.get(id(getattr(wrapper, "process_group", None)))
        if not (self._traffic.compare and group and group.ranks[1:]):
            return
        scope, is_open = innermost_stage(self._job)[0], {each.key for each in self._job.scopes}
        # The stage's last word on a module counts, so an earlier wrapper of it is forgotten.
        kept = (each for each in self._replicas if each.scope in is_open)
        self._replicas = [each for each in kept if each.replica.module() is not module]
        series = f"replica-{digest_of(group.key)}"
        key = keys.step(scope.key, series, scope.count(series))
        place = "  ".join(places.here())
        self._replicas.append(
            _Wrapped(Replica(wrapper, module), scope.key, key, group.ranks, place)
        )

    def note_dropped(self, wrapper: Any) -> None:
        for each in self._replicas if not self._job.failure else ():
            each.replica.note_dropped(wrapper)

    def compare_replicas(self, scope: Scope) -> None:
        """Once the rank has finished the stage, unless an exit has cut a step short."""
        mine = [each for each in self._replicas if each.scope == scope.key]
        self._replicas = [each for each in self._replicas if each.scope != scope.key]
        if not mine or id(sys.exc_info()[1]) != scope.ambient:
            return
        for each in mine:
            if sums := each.replica.checksums():
                with self._unless_unwatched():
                    strict.same_replica(self._job, scope, each.key, each.ranks, sums, each.place)
