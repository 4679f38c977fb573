"""How ranks wait for each other in the store. Entries, exits and all other meetings rest on this.

Each rank appends its signature to a list and adds to a count. The rank that completes the count
writes the result, which the rest wait for. So a barrier costs each rank the same few requests,
whatever the job's size. The list is spread over keys of a bounded length. It is read only to
collect offers or votes, or to name who is missing.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import Any

import attrs

from pglife._core import keys, ops, pages
from pglife._core.job import BRIEFLY, Job
from pglife._core.ops import Op
from pglife._core.scope import Limit, Scope
from pglife._core.survey import expire, for_a_report
from pglife._diagnostics.rank_snapshot import Activity, Need
from pglife._text import duration, name_ranks, pack_ranks
from pglife._timing import timing

Decide = Callable[[dict[int, str]], str]  # It is given each rank's offer, and returns text for all.

# These are a barrier's usual results.
GO = b"go"
OBJECTED = b"go, but not all are willing"
LATE = b"late"  # This one is never in the store. `wait` returns it to a rank that gives up.

# Objections and votes are counted in the higher bits of the count, which saves reading the list.
_OBJECTION = 2**21
_VOTES = 2**42
_ALL_CAME = b"all came"


@attrs.frozen
class Barrier:
    """The keys of one barrier, and the ranks that must come to it."""

    key: str
    ranks: Sequence[int]
    # This is the result, or the function by which the last rank works it out from the offers.
    decide: Decide | bytes = GO
    has_stand_ins: bool = False  # Other ranks sign for one that is lost.

    @property
    def first(self) -> str:
        """The key at which the ranks compare what they have come for, if they do."""
        return keys.part_of(self.key, "first")

    @property
    def signature_keys(self) -> list[str]:
        """The keys that list the ranks which have reached this barrier."""
        return [self._signature_key(number) for number in range(self._signature_key_count)]

    def signature_key_of(self, rank: int) -> str:
        # Without this hash, ranks at a regular stride could all share one key.
        scattered = rank * 2654435761 >> 12
        return self._signature_key(scattered % self._signature_key_count)

    def _signature_key(self, number: int) -> str:
        return keys.part_of(self.key, f"signatures{number or ''}")

    @property
    def _signature_key_count(self) -> int:
        return 1 + len(self.ranks) // pages.RANKS

    @property
    def has_one_list(self) -> bool:
        """Whether all signatures go to one key, which then also shows their order."""
        return self._signature_key_count == 1

    @property
    def count(self) -> str:
        return keys.part_of(self.key, "count")

    @property
    def result(self) -> str:
        return keys.part_of(self.key, "result")

    @property
    def last(self) -> str | None:
        """Return the key that names the last signer, or None if there is no such key.

        It exists only if ranks may sign for a dead one, and the signatures span several keys.
        """
        if self.has_stand_ins and not self.has_one_list:
            return keys.part_of(self.key, "last")
        return None

    def keys(self, rank: int | None = None) -> list[str]:
        """Return all keys but ``first``, or only those that ``rank`` may write."""
        signatures = self.signature_keys if rank is None else [self.signature_key_of(rank)]
        return [*signatures, self.count, self.result, *filter(None, [self.last])]

    def need(self, owner: str, counter: str, number: int) -> Need:
        """Say what a rank that waits here needs of the others, for the proof of a deadlock."""
        return Need(owner=owner, counter=counter, number=number, ranks=pack_ranks(self.ranks))


def decision_in(result: bytes) -> str:
    """Return the text that a barrier's ``Decide`` function gave."""
    return result.removeprefix(GO).decode()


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
    """Sign the barrier. The last rank to come gets the result at once, and the others get None.

    The result is ``OBJECTED`` if any rank ``objects``. If any rank has ``votes``, the result also
    holds the words of all votes and offers.

    ``rank`` is given to sign in another rank's name, and ``again`` if it may have signed before.
    The requests in ``before`` share the round trip, and their replies are added to ``replies``. The
    last rank deletes the keys in ``discard``.
    """
    rank = job.rank if rank is None else rank
    line = f"{rank} {' '.join([offer, *votes]).strip()}\n".encode()
    weight = 1
    if objects:
        weight += _OBJECTION
    if votes or again:  # The last rank then reads the list, where no rank counts twice.
        weight += _VOTES
    requests = list(before)
    if barrier.last:
        requests.append(ops.put(barrier.last, b"%d" % rank))
    requests += [ops.append(barrier.signature_key_of(rank), line), ops.add(barrier.count, weight)]
    found = job.call(*requests, within=within)
    if replies is not None:
        replies += found[: len(before)]
    return _conclude(job, barrier, found[-1], within, discard)


def stand_in(job: Job, barrier: Barrier, lost: int) -> None:
    """Sign the barrier for the dead rank ``lost``, or write the result if it died as last signer.

    The result is written in no other case, since a second write could come too late.
    """
    wanted = filter(None, (barrier.signature_key_of(lost), barrier.count, barrier.last))
    signatures, total, *last = job.call(*map(ops.peek, wanted), within=BRIEFLY)
    came = list(_parse_offers(signatures))
    if lost not in came:
        sign(job, barrier, BRIEFLY, rank=lost, objects=True, again=True)
    elif lost == came[-1] and last in ([], [b"%d" % lost]):
        _conclude(job, barrier, int(total or 0), BRIEFLY)


def _conclude(
    job: Job, barrier: Barrier, total: int, within: float, discard: Sequence[str] = ()
) -> bytes | None:
    """Write and return the result, if the count in ``total`` shows that all ranks have come."""
    has_votes, rest = divmod(total, _VOTES)
    objections, count = divmod(rest, _OBJECTION)
    if count < len(barrier.ranks):
        return None
    result = OBJECTED if objections else barrier.decide
    if callable(result) or has_votes:
        offers = offers_in(job, barrier, within)
        if len(offers) < len(barrier.ranks):
            return None
        if callable(result):
            # The text may be empty, and an empty key would mean that there is no result yet.
            result = GO + result(offers).encode()
        if has_votes:
            votes = sorted(set(" ".join(offers.values()).split()))
            result += b"\n" + " ".join(votes).encode()
    claim = ops.claim(barrier.result, result)
    return bytes(job.call(claim, *map(ops.delete, discard), within=within)[0])


def offers_in(job: Job, barrier: Barrier, within: float) -> dict[int, str]:
    """Return the offer of each rank that has signed."""
    lists = job.call(*map(ops.peek, barrier.signature_keys), within=within)
    return _parse_offers(b"".join(filter(None, lists)))


def _parse_offers(signatures: bytes | None) -> dict[int, str]:
    lines = (line.partition(" ") for line in (signatures or b"").decode().splitlines())
    return {int(rank): offer for rank, _, offer in lines}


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

    ``scope`` fails if one of the ``limits`` is not met. With ``may_give_up`` nothing fails, and the
    result is then ``LATE``.

    A loop of ``loops_of`` may still be open, because the user holds its iterator. If another member
    goes on to that loop's next step while this rank waits here, then this rank has left the loop.
    """
    clock = job.clock
    began = clock.monotonic()
    pending = sorted(limits, key=lambda limit: limit[0])
    patience = max(job.pause, pending[-1][0] if pending else math.inf)
    period = max(scope.plan.timeout, BRIEFLY)
    next_look = began + (pending[0][0] if pending else period)
    has_overslept = False

    def has_ended() -> object:
        return job.call(ops.peek(barrier.result), within=patience)[0]

    with job.waiting(doing, activity=activity, key=barrier.result, need=need):
        while True:
            loops = list(loops_of.loops) if loops_of else []
            seconds = min(next_look - clock.monotonic(), timing.loop_check if loops else math.inf)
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
            if clock.monotonic() > next_look + BRIEFLY and not has_overslept:
                # This rank was stopped, and perhaps the store or the whole job with it.
                next_look = clock.monotonic() + BRIEFLY
                has_overslept = True
            elif clock.monotonic() >= next_look:
                limit = pending.pop(0) if pending else None
                if limit and may_give_up:
                    return _look(job, scope, barrier, doing, None) or LATE
                if result := _look(job, scope, barrier, doing, limit):
                    return result
                next_look = began + pending[0][0] if pending else clock.monotonic() + period


def _look(
    job: Job, scope: Scope, barrier: Barrier, doing: str, limit: Limit | None
) -> bytes | None:
    """Fail the scope if ranks have missed the limit, and conclude the barrier if all have come.

    The last rank may have been stopped between signing and writing the result.
    """
    within = job.pause if limit else math.inf
    if limit and _must_read_signatures(job, scope, barrier, limit):
        seconds, expected = limit
        came = offers_in(job, barrier, within)
        if missing := [rank for rank in expected if rank not in came]:
            cause = f"waited {duration(seconds)} for {name_ranks(missing)} ({doing})"
            expire(job, scope, cause, missing)
        elif not barrier.has_one_list:
            job.call(ops.put(_reader_key(barrier, limit), _ALL_CAME), within=within)
    (total,) = job.call(ops.peek(barrier.count), within=within)
    return _conclude(job, barrier, int(total or 0), within)


def _must_read_signatures(job: Job, scope: Scope, barrier: Barrier, limit: Limit) -> bool:
    """Choose one rank of a large job to read the list. The rest do so only if it says nothing."""
    if barrier.has_one_list:
        return True
    key = _reader_key(barrier, limit)
    mine = b"%d" % job.rank
    scope.written_keys.add(key)
    if job.call(ops.claim(key, mine), within=job.pause) == [mine]:
        return True
    patience = job.pause + for_a_report(job.size)
    with job.reaching_store(job.pause):
        is_over = job.store.wait(barrier.result, patience, lambda: job.failure, job.pause)
    if is_over or job.failure:
        return False
    return job.call(ops.peek(key), within=job.pause) != [_ALL_CAME]


def _reader_key(barrier: Barrier, limit: Limit) -> str:
    _, expected = limit
    return keys.part_of(barrier.key, f"reader-{expected[0]}-{len(expected)}")
