"""``strict``: the members of a group compare what they are about to do.

The first to come writes its side, and each later one compares its own. Nobody waits, so no call
blocks that did not before. A rank that differs never launches, and so the calls that do all match.
"""

import collections
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from pglife._core import ops
from pglife._core.barrier import Barrier, offers_in
from pglife._core.comparing import digest_of, first_value
from pglife._core.job import Job
from pglife._core.scope import Scope
from pglife._diagnostics import advice, calls, report
from pglife._diagnostics.calls import Call
from pglife._diagnostics.failure import Failure
from pglife._text import shown, to_json
from pglife._timing import timing

_MOST_SUMS = 20_000  # This many checksums fit in one value of the store.


class Comparisons:
    """Compares one group's calls between its ranks, and deletes the store keys of old calls."""

    def __init__(self, window: int = 16) -> None:
        """Keep the keys of ``window`` calls. A rank that is further behind compares with nobody."""
        self._window = window
        self._held: collections.deque[tuple[Scope, list[str]]] = collections.deque()

    def same_call(self, job: Job, scope: Scope, key: str, ranks: Sequence[int], call: Call) -> None:
        """Fail the scope if an earlier member's call differs."""
        barrier = Barrier(key, ranks)
        spent: list[str] = []
        if len(self._held) >= self._window:
            holder, spent = self._held.popleft()
        self._held.append((scope, [barrier.first, barrier.signature_key_of(job.rank)]))
        mine = to_json(call)
        first = _offer(job, scope, barrier, mine, mine, spent)
        if spent:
            holder.written_keys.difference_update(spent)
        if first != mine and (term := calls.difference([Call(**json.loads(first)), call])):
            sides = {rank: Call(**each) for rank, each in _sides(job, scope, barrier).items()}
            term = calls.difference(sides.values()) or term
            _fail(job, scope, report.calls_differ(scope.plan.name, term, sides or {job.rank: call}))


def same_replica(
    job: Job, scope: Scope, key: str, ranks: Sequence[int], sums: Mapping[str, str], place: str
) -> None:
    """Fail the scope if an earlier member's model differs. ``sums`` has a checksum by name."""
    barrier = Barrier(key, ranks)
    whole = to_json(dict(itertools.islice(sums.items(), _MOST_SUMS)))
    side = to_json(digest_of(whole.decode())[:8])
    first = json.loads(_offer(job, scope, barrier, whole, side, []))
    if differing := next((each for each in sums if first.get(each, sums[each]) != sums[each]), ""):
        name = differing.partition("\0")[0]
        cause = f"the replicas of a DDP model differ, first in parameter {shown(name)}"
        sides = _sides(job, scope, barrier)
        rows = {
            rank: (f"checksum {each}", f"wrapped at {place}", "") for rank, each in sides.items()
        }
        _fail(job, scope, report.odd_first(scope.plan.name, cause, rows, sides, advice.FOR_DRIFT))


def _offer(
    job: Job, scope: Scope, barrier: Barrier, whole: bytes, side: bytes, spent: Sequence[str]
) -> bytes:
    """Add this rank's ``side`` to the list, and return the ``whole`` value of the first rank."""
    job.check()
    sides_key = barrier.signature_key_of(job.rank)
    scope.written_keys.add(sides_key)
    note = ops.append(sides_key, b"%d %s\n" % (job.rank, side))
    deletes = [ops.delete(key) for key in spent]
    within = scope.plan.timeout
    first, _ = first_value(job, scope, barrier.first, whole, within, before=[note], after=deletes)
    return first


def _sides(job: Job, scope: Scope, barrier: Barrier) -> dict[int, Any]:
    """Wait briefly for every member's side, since only they tell which rank is the odd one."""
    deadline = job.clock.monotonic() + timing.strict_gathering
    with job.waiting("comparing calls"):
        while True:
            offers = offers_in(job, barrier, scope.plan.timeout)
            sides = {rank: json.loads(side) for rank, side in offers.items()}
            is_over = len(sides) == len(barrier.ranks) or job.clock.monotonic() > deadline
            if is_over or scope.failed.wait(0.02):
                job.check()
                return sides


def _fail(job: Job, scope: Scope, failure: Failure) -> None:
    job.fail(scope, failure)
    job.check()
