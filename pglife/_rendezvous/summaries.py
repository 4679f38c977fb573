"""How a large job's members are summarised: the first rank of each page does that page's.

The parts add up only if no machine or GPU is in two. So a machine that spans two pages goes with
the first, and each part claims its own. If any part fails, rank 0 reads every slot.
"""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from pglife._core import keys, ops, pages
from pglife._core.comparing import digest_of
from pglife._core.ports import StoreLost
from pglife._rendezvous.directory import Summary
from pglife._rendezvous.roster import Invitation, Member
from pglife._store.client import Store
from pglife._text import from_json, to_json

_BEYOND = 16  # slots to read at once past a page's end


class _Absent(Exception):
    """A rank has not filled its slot."""


@contextlib.contextmanager
def offered(store: Store, invitation: Invitation, page: range, within: float) -> Iterator[None]:
    """Write this page's summary, and hold the claims on its hardware within the block.

    Leave the block only once the meeting has a result, since that deletes the claims.
    """
    job = invitation.key
    mine = b"%d" % page.start
    parts = None  # This tells rank 0 that the page has no summary.
    try:
        members = _members(store, invitation, page, within)
    except _Absent:
        claims = []
    else:
        names = {name for each in members for name in (each.machine, *each.gpus)}
        claims = [keys.hardware(job, digest_of(name)) for name in names]
        if set(store.call(*(ops.claim(key, mine) for key in claims), within=within)) <= {mine}:
            parts = [Summary.of(members, invitation)] if members else []
    store.call(ops.put(keys.summary(job, page.start), to_json(parts)), within=within)
    yield
    with contextlib.suppress(StoreLost):
        store.call(*map(ops.delete, claims), within=within)


def gather(store: Store, invitation: Invitation, within: float) -> Summary | None:
    """Join the summaries of all pages, or return None if one has failed or is late."""
    deadline = time.monotonic() + within
    parts: list[Summary] = []
    for page in pages.of(invitation.size):
        left = max(0, deadline - time.monotonic())
        data = store.wait(keys.summary(invitation.key, page.start), left, patience=within)
        if not data or (found := from_json(data, _parts, "a page's summary")) is None:
            return None
        parts += found
    return Summary.joined(parts)


def _parts(listed: Any) -> list[Summary] | None:
    return None if listed is None else [Summary(**each) for each in listed]


def _members(store: Store, invitation: Invitation, page: range, within: float) -> list[Member]:
    """Return the members of the machines whose first rank is in this page."""
    known: dict[int, Member] = {}

    def member(rank: int, ahead: int = _BEYOND) -> Member:
        """Return one member, and read the next few slots with it."""
        if rank not in known:
            ranks = range(rank, min(rank + ahead, invitation.size))
            slots = store.call(*(ops.peek(invitation.slot(each)) for each in ranks), within=within)
            if not all(slots):
                raise _Absent
            known.update(zip(ranks, map(Member.decode, slots), strict=True))
        return known[rank]

    def next_machine(rank: int) -> int:
        """Return the first rank from this one on that begins a run on a machine."""
        while 0 < rank < invitation.size and member(rank - 1).machine == member(rank).machine:
            rank += 1
        return rank

    member(max(page.start - 1, 0), len(page) + 2)  # This reads the whole page in one call.
    return [member(rank) for rank in range(next_machine(page.start), next_machine(page.stop))]
