"""How ranks wait for each other in the store: entry, exit, barriers and votes.

Each rank signs a roll and counts itself, and the last writes the result that the rest wait for.
So a barrier costs each rank the same few requests, whatever the job's size. The roll has pages of
a bounded length, and is read only for offers or votes, or to name who is missing.
"""

import hashlib
import json
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import attrs

from pglife._core import keys, ops, pages
from pglife._core.job import BRIEFLY, Job
from pglife._core.ops import Op
from pglife._core.scope import Limit, Scope
from pglife._core.survey import expire, for_a_report
from pglife._diagnostics import places, report
from pglife._diagnostics.rank_snapshot import Activity, Need
from pglife._text import duration, from_json, name_ranks, pack_ranks
from pglife._timing import timing

Decide = Callable[[dict[int, str]], bytes]

GO, OBJECTED = b"go", b"go, but not all are willing"
_OBJECTION, _NEWS = 2**21, 2**42  # these ride on the count, which saves reading the roll
LATE = b"late"
_ALL_CAME = b"all came"


@attrs.frozen
class Barrier:
    key: str
    ranks: Sequence[int]
    decide: Decide | bytes = GO  # the result, or what works it out from the offers
    has_stand_ins: bool = False  # others sign for a rank that is lost

    @property
    def first(self) -> str:
        return keys.part_of(self.key, "first")

    @property
    def pages(self) -> list[str]:
        """Those of its roll."""
        return [keys.part_of(self.key, f"roll{n or ''}") for n in range(self._pages)]

    def page_of(self, rank: int) -> str:
        scattered = rank * 2654435761 >> 12  # or ranks at a stride could all share one
        return keys.part_of(self.key, f"roll{scattered % self._pages or ''}")

    @property
    def _pages(self) -> int:
        return 1 + len(self.ranks) // pages.RANKS

    @property
    def count(self) -> str:
        return keys.part_of(self.key, "count")

    @property
    def result(self) -> str:
        return keys.part_of(self.key, "result")

    @property
    def last(self) -> str | None:
        """Says who signed last, where that is needed and the roll's pages cannot tell."""
        return keys.part_of(self.key, "last") if self.has_stand_ins and self._pages > 1 else None

    def keys(self, rank: int | None = None) -> list[str]:
        """All, or those that this rank writes. Without ``first``, which is ``compare``'s."""
        roll = self.pages if rank is None else [self.page_of(rank)]
        return [*roll, self.count, self.result, *filter(None, [self.last])]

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
    votes: Collection[str] = (),
    again: bool = False,
    before: Sequence[Op] = (),
    replies: list[Any] | None = None,
    discard: Sequence[str] = (),
) -> bytes | None:
    """Sign in, for ``rank`` if not for this one. The last to come gets the result at once.

    That is ``OBJECTED`` if any rank ``objects``. If any has ``votes``, the result also holds the
    votes of all the votes and offers. ``again``: the rank may have signed before. The last rank
    deletes ``discard``, and ``replies`` gets those to ``before``.
    """
    rank = job.rank if rank is None else rank
    line = f"{rank} {' '.join([offer, *votes]).strip()}\n".encode()
    weight = 1 + objects * _OBJECTION + bool(votes or again) * _NEWS
    signature = ops.append(barrier.page_of(rank), line), ops.add(barrier.count, weight)
    noted = [ops.put(last, b"%d" % rank)] if (last := barrier.last) else []
    *found, _, tally = job.call(*before, *noted, *signature, within=within)
    if replies is not None:
        replies += found[: len(before)]
    return _conclude(job, barrier, tally, within, discard)


def stand_in(job: Job, barrier: Barrier, lost: int) -> None:
    """Do what a lost rank has left undone, and no more: a second conclusion could come too late."""
    wanted = filter(None, (barrier.page_of(lost), barrier.count, barrier.last))
    page, tally, *last = job.call(*map(ops.peek, wanted), within=BRIEFLY)
    if lost not in (came := list(_offers_on(page))):
        sign(job, barrier, BRIEFLY, rank=lost, objects=True, again=True)
    elif lost == came[-1] and last in ([], [b"%d" % lost]):
        _conclude(job, barrier, int(tally or 0), BRIEFLY)


def _conclude(
    job: Job, barrier: Barrier, tally: int, within: float, discard: Sequence[str] = ()
) -> bytes | None:
    is_notified, tally = divmod(tally, _NEWS)
    objections, count = divmod(tally, _OBJECTION)
    if count < len(barrier.ranks):
        return None
    result, votes = OBJECTED if objections else barrier.decide, b""
    if callable(result) or is_notified:
        offers = offers_in(job, barrier, within)
        if len(offers) < len(barrier.ranks):
            return None
        result = result(offers) if callable(result) else result
        if is_notified:
            votes = b"\n" + " ".join(sorted(set(" ".join(offers.values()).split()))).encode()
    claim = ops.claim(barrier.result, result + votes)
    return bytes(job.call(claim, *map(ops.delete, discard), within=within)[0])


def offers_in(job: Job, barrier: Barrier, within: float) -> dict[int, str]:
    return _offers_on(
        b"".join(filter(None, job.call(*map(ops.peek, barrier.pages), within=within)))
    )


def _offers_on(page: bytes | None) -> dict[int, str]:
    lines = (line.partition(" ") for line in (page or b"").decode().splitlines())
    return {int(rank): offer for rank, _, offer in lines}


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def compare(
    job: Job, scope: Scope, barrier: Barrier, text: str, within: float, *more: Op
) -> tuple[Sequence[report.Side], list[Any]]:
    """Both sides, if the first to come asked for other than ``text``; and replies to ``more``."""
    claim, sides_of = comparing(job, scope, barrier, text)
    first, *replies = job.call(claim, *more, within=within)
    return sides_of(first), replies


def comparing(
    job: Job, scope: Scope, barrier: Barrier, text: str
) -> tuple[Op, Callable[[bytes], Sequence[report.Side]]]:
    """The request of ``compare``, and what reads its reply."""
    mine: list[Any] = [digest_of(text), job.rank, text[:2000], *places.here()]
    scope.garbage.add(barrier.first)

    def sides(first: Any) -> Sequence[report.Side]:
        return () if first[0] == mine[0] else (report.Side(*first[1:]), report.Side(*mine[1:]))

    claim = ops.claim(barrier.first, json.dumps(mine).encode())
    return claim, lambda data: from_json(data, sides, "a rank's request")


def wait(
    job: Job,
    scope: Scope,
    barrier: Barrier,
    doing: str,
    need: Need | None,
    limits: Sequence[Limit],
    *,
    activity: Activity = Activity.WAITING,
    loops_of: Scope | None = None,
    may_give_up: bool = False,
) -> bytes:
    """Wait for the result, or raise the failure that ends the wait.

    ``scope`` fails if one of the ``limits`` is not met. A loop of ``loops_of`` that is still open,
    because its iterator was kept, has been left if another member goes on to its next step.
    With ``may_give_up`` nothing fails, and the result is then ``LATE``.
    """
    clock, patience = job.clock, max(job.pause, *(each for each, _ in limits or [(math.inf, ())]))
    pending, began = sorted(limits, key=lambda limit: limit[0]), clock.monotonic()
    period = max(scope.plan.timeout, BRIEFLY)
    look, was_stopped = began + (pending[0][0] if pending else period), False

    def has_ended() -> object:
        return job.call(ops.peek(barrier.result), within=patience)[0]

    with job.waiting(doing, activity=activity, key=barrier.result, need=need):
        while True:
            loops = list(loops_of.loops) if loops_of else []
            seconds = min(look - clock.monotonic(), timing.loop_check if loops else math.inf)
            with job.reaching_store(patience):
                result = job.store.wait(
                    barrier.result, max(seconds, 0), lambda: job.failure, patience
                )
            if result:
                return result
            job.check()
            for loop in loops:
                if loop.others_have_gone_on(has_ended):
                    loop.stop("left the loop")
            if clock.monotonic() > look + BRIEFLY and not was_stopped:
                # This rank has overslept, and perhaps the store or the whole job with it.
                look, was_stopped = clock.monotonic() + BRIEFLY, True
            elif clock.monotonic() >= look:
                limit = pending.pop(0) if pending else None
                if limit and may_give_up:
                    return _look(job, scope, barrier, doing, None) or LATE
                if result := _look(job, scope, barrier, doing, limit):
                    return result
                look = began + pending[0][0] if pending else clock.monotonic() + period


def _look(
    job: Job, scope: Scope, barrier: Barrier, doing: str, limit: Limit | None
) -> bytes | None:
    """The last rank may have been stopped between signing and writing the result."""
    within = job.pause if limit else math.inf
    if limit and _must_read_the_roll(job, scope, barrier, limit):
        came = offers_in(job, barrier, within)
        if missing := [rank for rank in limit[1] if rank not in came]:
            cause = f"waited {duration(limit[0])} for {name_ranks(missing)} ({doing})"
            expire(job, scope, cause, missing)
        elif barrier.pages[1:]:
            job.call(ops.put(_reader(barrier, limit), _ALL_CAME), within=within)
    (tally,) = job.call(ops.peek(barrier.count), within=within)
    return _conclude(job, barrier, int(tally or 0), within)


def _must_read_the_roll(job: Job, scope: Scope, barrier: Barrier, limit: Limit) -> bool:
    """Of many ranks that wait for the same, one does. The rest do only if it has said nothing."""
    if not barrier.pages[1:]:
        return True
    scope.garbage.add(key := _reader(barrier, limit))
    if job.call(ops.claim(key, mine := b"%d" % job.rank), within=job.pause) == [mine]:
        return True
    patience = job.pause + for_a_report(job.size)
    with job.reaching_store(job.pause):
        is_over = job.store.wait(barrier.result, patience, lambda: job.failure, job.pause)
    return not (is_over or job.failure or job.call(ops.peek(key), within=job.pause) == [_ALL_CAME])


def _reader(barrier: Barrier, limit: Limit) -> str:
    return keys.part_of(barrier.key, f"reader-{limit[1][0]}-{len(limit[1])}")
