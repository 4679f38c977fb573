"""``pglife.Stage``, the object that a stage gives its body.

Its methods check their arguments and that the stage is still open, and then call the core.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NoReturn, TypeAlias, TypeVar, cast

import attrs
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from pglife._api.ddp import wrap
from pglife._api.lockstep import Lockstep
from pglife._core import steps
from pglife._core.job import Job
from pglife._core.scope import Scope
from pglife._errors import UsageError
from pglife._groups import owned
from pglife._groups.owned import ScopeResources
from pglife._options import validation
from pglife._os import handlers
from pglife._resume.resuming import resuming_of
from pglife._teams.transferring import Transfers
from pglife._text import shown
from pglife._world.runtime import Runtime

T = TypeVar("T")
# As in typeshed, `X | MaybeNone` lets the user test for None, and does not force them to.
MaybeNone: TypeAlias = Any


@attrs.define(kw_only=True, eq=False, on_setattr=attrs.setters.frozen)
class Stage:
    """A stage as one rank sees it. ``pglife.stage``, ``split`` and ``world`` make these.

    The attributes can still be read after the stage has ended, except that ``group`` is then None.
    """

    __module__ = "pglife"

    name: str
    rank: int
    """This rank's number in the stage, or -1 on a non-member."""
    ranks: tuple[int, ...]
    """The members' job ranks, in the stage's order. In a split, those of this rank's part only."""
    job_rank: int
    part: str | None
    """In a split, the name of this rank's part."""
    parts: Mapping[str, tuple[int, ...]] = attrs.field(repr=False)
    """In a split, each part's ranks in the parent's numbering. Other stages have none."""
    attempt: int
    """The number of this attempt at the stage, which counts from 1."""
    parent: "Stage | MaybeNone" = attrs.field(repr=False)
    """The enclosing stage, or None at the root."""
    devices: tuple[torch.device, ...] = attrs.field(repr=False)
    _runtime: Runtime = attrs.field(repr=False)
    _scope: Scope = attrs.field(repr=False)
    _transfers: Transfers = attrs.field(repr=False)

    @property
    def member(self) -> bool:
        """This is true if the rank is one of the stage's members."""
        return self.rank >= 0

    @property
    def size(self) -> int:
        """The number of members. In a split, only those of this rank's part count."""
        return len(self.ranks)

    @property
    def device(self) -> torch.device:
        """The first of this rank's ``devices``."""
        return self.devices[0]

    @property
    def group(self) -> dist.ProcessGroup | MaybeNone:
        """The stage's default group, or None on a non-member."""
        return cast(ScopeResources, self._scope.groups).default_group

    @property
    @handlers.deferring
    def folder(self) -> str:
        """The path or URL of a folder for this record's own files, such as a trainer's checkpoints.

        It is the same on all members, and in each attempt and later run that has the same inputs.
        Only a stage with ``resume`` has one. On the root stage, it is the run's folder.
        """
        if resuming := resuming_of(self._scope):
            return resuming.own_folder()
        if ended := cast(ScopeResources, self._scope.groups).folder:
            return ended
        if self.parent is None and (run := self._runtime.folders.default):
            return run.address
        raise UsageError(
            f"stage {shown(self.name)} has no `folder`, because it has no records here. Give it "
            "`resume`, or ask the stage around it that has."
        )

    def barrier(
        self, name: str | None = None, *, timeout: validation.Duration | None = None
    ) -> None:
        """Wait for the members, which must give the same ``name``.

        It goes through the store, so it can never pair with a collective. After ``timeout``, by
        default the stage's, the stage fails with the missing ranks.
        """
        name = None if name is None else validation.text(name, "name")
        seconds = validation.optional_seconds(timeout, "timeout")
        job, scope = self._require_member("barrier()")
        steps.barrier(job, scope, name, seconds or scope.plan.timeout)

    def any(self, flag: object) -> bool:
        """Return whether ``flag`` is true on any member. All members call it, and get one answer.

        Use it to skip a batch or to stop early on all ranks together. It goes over pglife's own
        direct connections between the ranks, so it can never pair with a collective.
        """
        job, scope = self._require_member("any()")
        return steps.any_of(job, scope, validation.truth(flag))

    def check(self) -> None:
        """Raise now if the stage has failed on another rank. This never blocks."""
        owned.check(self._require_open("check()"))

    def ddp(self, module: torch.nn.Module, **ddp_options: Any) -> DistributedDataParallel:
        """Wrap ``module`` for this stage, with the right ``device_ids``. Every member calls it.

        A module that lies wholly on the CPU is moved to ``device``. If the members' models differ,
        the stage fails with the tensor that does. The wrapper trains only until the stage ends.
        """
        job, scope = self._require_member("ddp()")
        if scope is not owned.innermost_stage(job)[0]:
            raise UsageError(
                f"ddp() was called on stage {shown(self.name)} from a stage inside it. Call it on "
                "pglife.current(), or before entering that stage."
            )
        return wrap(job, scope, self.devices, module, ddp_options)

    @handlers.deferring
    def transfer(
        self,
        state: torch.nn.Module | Mapping[str, Any],
        *,
        source: str,
        to: str | Iterable[str] | None = None,
    ) -> None:
        """In a split, copy a module's weights and buffers, or a dict of tensors, between parts.

        Every member of the part ``source`` and of the parts ``to``, by default all others, calls it
        with its own object. The receivers' are changed in place, whatever the wrapping, sharding or
        precision on either side. On any other part it does nothing.
        """
        _, scope = self._require_member("transfer()")
        if not self.parts:
            raise UsageError(
                f"transfer() was called on stage {shown(self.name)}, which has no parts. Call it "
                "on the stage that pglife.split() gives, which is a nested stage's `parent`."
            )
        (source,) = validation.part_names(validation.text(source, "source"), "source", self.parts)
        others = sorted(self.parts.keys() - {source})
        receivers = others if to is None else validation.part_names(to, "to", self.parts)
        if source in receivers:
            raise UsageError(f"to={shown(to)} holds the source. Name only the parts that receive.")
        if receivers and scope.plan.part_name in (source, *receivers):
            self._transfers.run(state, source, receivers)

    def wait_for(self, future: T) -> T:
        """Tie background work to the stage: its exit waits for it, and its failure is the stage's.

        This takes a future of ``concurrent.futures`` or of torch, and returns it.
        """
        self._require_open("wait_for()")
        cast(ScopeResources, self._scope.groups).background.add(future)
        return future

    @handlers.deferring
    def lockstep(
        self,
        iterable: Iterable[T],
        *,
        keep: bool | Mapping[str, object] | None = None,
        save_every: validation.Duration | None = None,
        keep_last: int = 1,
    ) -> Lockstep[T]:
        """Iterate until the first member runs out or leaves the loop. Every member calls it.

        All stop after the same step, so a ``break`` belongs after that step's collectives.
        ``len()`` is the least length among the members.

        With ``keep=True``, in a stage with ``resume``, whatever the loop changes is saved with its
        position: every ``save_every``, at a stop, and at the end. A later run, or a retry, loads
        that and goes on from there. A dict names objects to keep besides those that are found.
        The newest ``keep_last`` records of its progress stay.
        """
        seconds = validation.optional_seconds(save_every, "save_every")
        count = validation.positive(keep_last, "keep_last")
        self._require_member("lockstep()")
        self._runtime.stop_signals.renew()
        return Lockstep(lambda: self._require_member("lockstep()"), iterable, keep, seconds, count)

    def _require_open(self, call: str) -> Job:
        """Return the job, or raise if the stage has ended or belongs to another process."""
        if self._scope not in self._runtime.job.stack:
            raise UsageError(
                f"{call} was called on stage {shown(self.name)}, which has ended. Call it inside "
                "the stage, or on pglife.current()."
            )
        self._runtime.require_own_process()
        return self._runtime.job

    def _require_member(self, call: str) -> tuple[Job, Scope]:
        """Return the job and the scope, or raise unless this is a member of the open stage."""
        job = self._require_open(call)
        if not self.member:
            raise UsageError(
                f"{call} was called on job rank {self.job_rank}, which is not a member of stage "
                f"{shown(self.name)}. Put the call under `if stage.member:`."
            )
        return job, self._scope

    def __enter__(self) -> NoReturn:
        raise UsageError(
            f"stage {shown(self.name)} has already been entered, and a Stage is used once. "
            "Open another with pglife.stage(...)."
        )

    def __exit__(self, *_: object) -> None:
        """This never runs. Without it, ``with`` would raise a TypeError before ``__enter__``."""


def handle_of(runtime: Runtime, scope: Scope) -> Stage:
    """Return the ``Stage`` of an open world, stage or split. It is the same object each time."""
    groups, plan = cast(ScopeResources, scope.groups), scope.plan
    if groups.handle is None:
        outer = groups.parent.parent if groups.parent and groups.parent.is_unseen else groups.parent
        parent = next((each for each in runtime.job.stack if each.groups is outer), None)
        groups.handle = Stage(
            name=plan.name,
            rank=groups.rank,
            ranks=groups.ranks,
            job_rank=runtime.job.rank,
            part=plan.part_name,
            parts=dict(groups.parts),
            attempt=plan.attempt,
            parent=handle_of(runtime, parent) if parent else None,
            devices=groups.devices,
            runtime=runtime,
            scope=scope,
            transfers=Transfers(runtime.job, scope),
        )
    return cast(Stage, groups.handle)
