"""Gathers this rank's clues from the libraries that it uses, for its snapshots and the store."""

import contextlib

from pglife._core import keys, ops
from pglife._core.job import Job
from pglife._core.ports import StoreLost
from pglife._diagnostics.clues import Clues
from pglife._libraries import trainers
from pglife._os import handlers
from pglife._os.stacks import Stack
from pglife._text import to_json
from pglife._timing import timing
from pglife._torch import sharding
from pglife._torch.patching.installing import Patches


class Witness:
    """Follows FSDP2 and Lightning for as long as a world is open."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._patches = Patches()
        self._sharding = sharding.Sharding(self._publish)
        self._logged = trainers.LoggedKeys(self._stage, self._publish)
        self._may_publish = job.size > 1
        self._sharding.follow(self._patches)
        self._logged.follow(self._patches)

    def close(self) -> None:
        self._patches.remove()

    def _stage(self) -> str:
        """Return the key of the innermost stage, or of this rank's part of it."""
        plans = (each.plan for each in reversed(self._job.scopes))
        return next((each.space for each in plans if each.is_stage), "")

    def clues(self, thread: int = 0, stack: Stack | None = None) -> Clues:
        """Return the rank's clues, with those that this stack of a thread gives."""
        return Clues(
            trainer=trainers.training(thread, stack or []),
            logged=self._logged.all,
            shards=self._sharding.shards(),
            forwards=sharding.forwards(thread, stack or []),
            can_reduce_unused=sharding.can_reduce_unused(),
        )

    @handlers.deferring
    def _publish(self) -> None:
        """Put the clues in the store, since the next collective may be the end of this process.

        If the store does not answer, training goes on, and is never held up for this again.
        """
        job = self._job
        scopes = job.scopes
        if not (self._may_publish and scopes) or job.failure:
            return
        key = keys.clues(job.key, job.rank)
        scopes[0].written_keys.add(key)
        self._may_publish = False
        with contextlib.suppress(StoreLost):
            job.store.call(ops.put(key, to_json(self.clues())), within=timing.meeting_answer)
            self._may_publish = True
