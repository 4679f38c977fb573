"""No member aborts stuck work on a device until the others are shielded from its garbage.

An aborted kernel stops waiting, but still passes its data on. So one member's abort can finish the
same collective on the others, with a wrong result and no error. Each member therefore signs a
barrier of the group once it is shielded, or has no work that could be released.
"""

import contextlib
import enum
from collections.abc import Sequence

import attrs

from pglife._core import keys, leaving, ops
from pglife._core.barrier import GO, Barrier, offers_in, sign
from pglife._core.job import BRIEFLY, Job
from pglife._core.scope import Scope
from pglife._diagnostics.failure import Failure
from pglife._errors import StageError
from pglife._timing import timing


class Peers(enum.Enum):
    """What is known of a group's other members, before this rank aborts the group."""

    SHIELDED = enum.auto()  # Every living member has signed.
    EXPOSED = enum.auto()  # Some living member has not signed, and may be unable to.
    UNKNOWN = enum.auto()  # The store is gone.


@attrs.frozen
class Shield:
    """The barrier before the abort of one group, which belongs to the scope ``owner``."""

    owner: Scope
    group: str
    members: Sequence[int]
    cause: Failure

    @property
    def is_needed(self) -> bool:
        """Return whether the barrier is needed, as it is if two members can both be stuck.

        In a group of two, that happens only in a deadlock, where their calls differ.
        """
        fewest = 2 if self.cause.kind == "deadlock" else 3
        return len(self.members) >= fewest

    @property
    def barrier(self) -> Barrier:
        lost = set(self.cause.ranks) if self.cause.kind == "lost" else set()
        living = [rank for rank in self.members if rank not in lost]
        return Barrier(keys.barrier(self.group, "shielded"), living)


def declare(job: Job, shield: Shield) -> None:
    """Tell the others that no garbage from this group can reach this rank's user any more."""
    if shield.is_needed:
        barrier = shield.barrier
        shield.owner.written_keys.update(barrier.keys(job.rank))
        with contextlib.suppress(StageError):  # This error means that the store is gone.
            sign(job, barrier, job.grace)


def await_peers(job: Job, shield: Shield, deadline: float) -> Peers:
    """Wait for the others to be shielded. Call this after ``declare``, and before the abort."""
    if not shield.is_needed:
        return Peers.SHIELDED
    barrier = shield.barrier
    pause = timing.shield_look + len(shield.members) * timing.answers_per_rank
    try:
        while True:
            with job.reaching_store(job.grace):
                if job.store.wait(barrier.result, pause, patience=job.grace):
                    return Peers.SHIELDED
            if _only_absent_ranks_are_missing(job, barrier):
                job.call(ops.claim(barrier.result, GO), within=job.grace)
                return Peers.SHIELDED
            if job.clock.monotonic() > deadline:
                return Peers.EXPOSED
    except StageError:
        return Peers.UNKNOWN


def _only_absent_ranks_are_missing(job: Job, barrier: Barrier) -> bool:
    """Return whether every rank that has not signed has died, or has left a protected world."""
    departures = leaving.departures(job.scopes[0])
    if job.call(ops.peek(departures.count), within=BRIEFLY) == [None]:
        return False
    present = set(barrier.ranks).difference(offers_in(job, departures, job.grace))
    return present.issubset(offers_in(job, barrier, job.grace))
