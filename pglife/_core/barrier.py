"""The one way in which ranks wait for each other: entry, exit, barriers, steps and votes.

Each rank signs a roll and counts itself, and the last writes the result that the rest wait for.
So a barrier costs each rank the same few requests, whatever the job's size.
"""

import hashlib
import json
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import attrs

from pglife._core import keys, ops
from pglife._core.job import BRIEFLY, Job
from pglife._core.ops import Op
from pglife._core.scope import Limit, Scope
from pglife._core.survey import expire
from pglife._diagnostics import places, report
from pglife._diagnostics.snapshot import Need, Stance
from pglife._text import duration, name_ranks, pack_ranks

Decide = Callable[[dict[int, str]], bytes]

GO, OBJECTED = b"go", b"go, but not all are willing"
_OBJECTION, _NEWS = 2**21, 2**42  # these ride on the count, which saves reading the roll
_LOOPS = 0.1  # seconds between looks at the loops that a waiting rank has open


@attrs.frozen
class Barrier:
    key: str
    ranks: Sequence[int]
    # The result, or what works it out from the offers. A rank may then sign more than once.
    decide: Decide | bytes = GO

    @property
    def first(self) -> str:
        return keys.part_of(self.key, "first")

    @property
    def roll(self) -> str:
        return keys.part_of(self.key, "roll")

    @property
    def count(self) -> str:
        return keys.part_of(self.key, "count")

    @property
    def result(self) -> str:
        return keys.part_of(self.key, "result")

    def keys(self) -> list[str]:
        """Without ``first``, which only ``compare`` writes."""
        return [self.roll, self.count, self.result]

    def need(self, owner: str, counter: str, number: int) -> Need:
        return Need(owner=owner, counter=counter, number=number, ranks=pack_ranks(self.ranks))


def sign(
    job: Job,
    barrier: Barrier,
    within: float,
    offer: str = "",
    *,
    rank: int | None = None,
    objects: bool = False,
    news: Collection[str] = (),
    before: Sequence[Op] = (),
    discard: Sequence[str] = (),
) -> bytes | None:
    """Sign in, for ``rank`` if not for this one. The last to come gets the result at once.

    That is ``OBJECTED`` if any rank ``objects``. If any has ``news``, the result also holds the
    words of all the news and offers. The last rank deletes ``discard``.
    """
    line = f"{job.rank if rank is None else rank} {' '.join([offer, *news]).strip()}\n".encode()
    weight = 1 + objects * _OBJECTION + bool(news) * _NEWS
    signature = ops.append(barrier.roll, line), ops.add(barrier.count, weight)
    tally = job.call(*before, *signature, within=within)[-1]
    return _conclude(job, barrier, tally, within, discard)


def stand_in(job: Job, barrier: Barrier, lost: int) -> None:
    """Do what a lost rank has left undone, and no more: a second conclusion could come too late."""
    roll, tally = job.call(ops.peek(barrier.roll), ops.peek(barrier.count), within=BRIEFLY)
    if lost not in (came := list(offers_in(roll))):
        sign(job, barrier, BRIEFLY, rank=lost)
    elif lost == came[-1]:
        _conclude(job, barrier, int(tally or 0), BRIEFLY)


def _conclude(
    job: Job, barrier: Barrier, tally: int, within: float, discard: Sequence[str] = ()
) -> bytes | None:
    has_news, tally = divmod(tally, _NEWS)
    objections, count = divmod(tally, _OBJECTION)
    if count < len(barrier.ranks):
        return None
    result, words = OBJECTED if objections else barrier.decide, b""
    if callable(result) or has_news:
        offers = offers_in(job.call(ops.peek(barrier.roll), within=within)[0])
        if len(offers) < len(barrier.ranks):
            return None
        result = result(offers) if callable(result) else result
        if has_news:
            words = b"\n" + " ".join(sorted(set(" ".join(offers.values()).split()))).encode()
    claim = ops.claim(barrier.result, result + words)
    return bytes(job.call(claim, *map(ops.delete, discard), within=within)[0])


def offers_in(roll: bytes | None) -> dict[int, str]:
    lines = (line.partition(" ") for line in (roll or b"").decode().splitlines())
    return {int(rank): offer for rank, _, offer in lines}


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def compare(
    job: Job, scope: Scope, barrier: Barrier, text: str, within: float, *more: Op
) -> tuple[Sequence[report.Side], list[Any]]:
    """Both sides, if the first to come asked for other than ``text``; and replies to ``more``."""
    digest = digest_of(text)
    mine: list[Any] = [digest, job.rank, text[:2000], *places.here()]
    scope.garbage.add(barrier.first)
    claim = ops.claim(barrier.first, json.dumps(mine).encode())
    data, *replies = job.call(claim, *more, within=within)
    first = json.loads(data)
    return () if first[0] == digest else (report.Side(*first[1:]), report.Side(*mine[1:])), replies


def wait(
    job: Job,
    scope: Scope,
    barrier: Barrier,
    doing: str,
    need: Need | None,
    limits: Sequence[Limit],
    *,
    stance: Stance = Stance.WAITING,
    loops_of: Scope | None = None,
) -> bytes:
    """Wait for the result, or raise the failure that ends the wait.

    ``scope`` fails if one of the ``limits`` is not met. A loop of ``loops_of`` that is still open,
    because its iterator was kept, has been left if another member goes on to its next step.
    """
    clock, patience = job.clock, max(BRIEFLY, *(each for each, _ in limits or [(math.inf, ())]))
    pending, began = sorted(limits, key=lambda limit: limit[0]), clock.monotonic()
    period = max(scope.plan.timeout, BRIEFLY)
    look, was_stopped = began + (pending[0][0] if pending else period), False
    with job.waiting(doing, stance=stance, key=barrier.result, need=need):
        while True:
            loops = list(loops_of.loops) if loops_of else []
            seconds = min(look - clock.monotonic(), _LOOPS if loops else math.inf)
            with job.reaching_store(patience):
                result = job.store.wait(
                    barrier.result, max(seconds, 0), lambda: job.failure, patience
                )
            if result:
                return result
            job.check()
            for loop in loops:
                if loop.others_have_gone_on(barrier.result):
                    loop.stop("left the loop")
            if clock.monotonic() > look + BRIEFLY and not was_stopped:
                # This rank has overslept, and perhaps the store or the whole job with it.
                look, was_stopped = clock.monotonic() + BRIEFLY, True
            elif clock.monotonic() >= look:
                limit = pending.pop(0) if pending else None
                if result := _look(job, scope, barrier, doing, limit):
                    return result
                look = began + pending[0][0] if pending else clock.monotonic() + period


def _look(
    job: Job, scope: Scope, barrier: Barrier, doing: str, limit: Limit | None
) -> bytes | None:
    """The last rank may have been stopped between signing and writing the result."""
    within = BRIEFLY if limit else math.inf
    roll, tally = job.call(ops.peek(barrier.roll), ops.peek(barrier.count), within=within)
    came = offers_in(roll)
    if limit and (missing := [rank for rank in limit[1] if rank not in came]):
        cause = f"waited {duration(limit[0])} for {name_ranks(missing)} ({doing})"
        expire(job, scope, cause, missing)
    return _conclude(job, barrier, int(tally or 0), within)
