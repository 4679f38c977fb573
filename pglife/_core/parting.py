"""How a rank leaves a protected world: alone, and without waiting for a verdict.

It leaves a farewell in the store, a last snapshot that answers every later question. So the others
can still prove that they wait for it in vain, and can tell its exit from a death.
"""

import contextlib
import enum
import os
from collections.abc import Sequence

import attrs

from pglife._core import keys, leaving, ops
from pglife._core.barrier import Barrier, sign
from pglife._core.comparing import digest_of
from pglife._core.job import BRIEFLY, Job
from pglife._core.ports import StoreLost
from pglife._core.scope import Scope
from pglife._core.survey import answer, last_answers
from pglife._diagnostics.failure import Failure
from pglife._diagnostics.rank_snapshot import FOR_GOOD, Need, Snapshot
from pglife._errors import StageError


class Announced(enum.Enum):
    """Which report some rank has printed so far."""

    NONE = enum.auto()
    THE_SAME = enum.auto()
    ANOTHER = enum.auto()


def need_of(root: Scope) -> Need:
    """Say what a rank that has left counts as waiting for, which is that all others leave."""
    return Barrier(root.key, root.plan.ranks).need(root.key, "exit", 1)


def part(job: Job, root: Scope, last: Snapshot) -> None:
    """Write this rank's farewell, and sign the barriers that others may wait at.

    Call this once the rank's watcher has stopped, and before its lifelines close.
    """
    farewell = answer(job, attrs.evolve(last, answers=FOR_GOOD))

    def sign_off(*, again: bool) -> None:
        with contextlib.suppress(StageError):
            sign(job, leaving.departures(root), BRIEFLY, again=again, before=farewell)
            sign(job, leaving.acknowledgements(root), BRIEFLY, objects=True, again=True)

    try:
        sign_off(again=False)
    except BaseException:  # A signal handler has raised it.
        sign_off(again=True)
        raise


def without_farewell(job: Job, ranks: Sequence[int]) -> list[int]:
    """Return those of these ranks that have died, and not left.

    Without the store, that is known only of the store's own host.
    """
    if 0 in ranks and not job.launchers_store:
        return list(ranks)  # Had rank 0 left in order, it would have said so on its lifelines.
    try:
        found = last_answers(job.store, job.key, ranks, 2 * BRIEFLY)
    except StoreLost:
        return []
    return [rank for rank in ranks if rank not in found or not found[rank].is_farewell]


def fail_afterwards(job: Job, root: Scope, cause: Failure) -> None:
    """Fail a world that this rank has left, because the exception that it was handling ends it."""
    verdict = ops.claim(keys.verdict(root.key), cause.encode())
    with contextlib.suppress(StoreLost):
        job.store.call(verdict, *job.notify(root.plan.ranks), within=BRIEFLY)


def has_failed(job: Job, root: Scope) -> bool:
    """Ask the store whether a world that this rank has left has failed since."""
    with contextlib.suppress(StoreLost):
        return job.store.call(ops.peek(keys.verdict(root.key)), within=BRIEFLY) != [None]
    return False


def first_report(job: Job, root: Scope, report: Failure) -> Announced:
    """Try to make ``report`` the first that the world prints, and return what came before it.

    This does not use the verdict, since the report of a rank that has left may have none.
    """
    digest = digest_of(report.headline)
    mine = f"{os.urandom(6).hex()} {digest}".encode()
    try:
        (first,) = job.store.call(ops.claim(keys.first_report(root.key), mine), within=BRIEFLY)
    except StoreLost:
        return Announced.ANOTHER
    if first == mine:
        return Announced.NONE
    return Announced.THE_SAME if first.endswith(digest.encode()) else Announced.ANOTHER


def may_announce(job: Job, root: Scope) -> bool:
    """Return whether this rank prints the world's failure.

    That is the first rank to ask or, if the store is gone, the failure's ``reporter``.
    """
    mine = b"%d" % job.rank
    try:
        return job.store.call(ops.claim(keys.announcer(root.key), mine), within=BRIEFLY) == [mine]
    except StoreLost:
        return root.failure is not None and job.rank == root.failure.reporter
