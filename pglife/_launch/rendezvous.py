"""How ranks meet.

Rank 0 opens a door in the store, which names a prefix never used before. Every rank claims its
slot there, and rank 0 writes the roster. A store can outlive a world, so a door may be stale: a
rank trusts only a roster that holds its own ticket, and moves on when the door changes.
"""

import contextlib
import time
from collections.abc import Sequence

import attrs

from pglife._launch import boards, roster
from pglife._launch.guest import Guest
from pglife._launch.keeper import Keeper
from pglife._launch.party import Session, await_readers
from pglife._launch.placement import Placement
from pglife._store.connection import StoreLost


def meet(
    placement: Placement,
    timeout: float,
    *,
    gpus: Sequence[str] = (),
    worlds: int = 0,
    board: boards.Board | None = None,
) -> Session:
    """Blocks until every rank has come, for ``timeout`` seconds at most."""
    deadline = time.monotonic() + timeout
    board = board or boards.board_for(placement)
    party = Keeper if placement.rank == 0 else Guest
    session = party(placement, board, timeout, deadline, gpus, worlds).run()
    if placement.one_host or not roster.on_one_host(session.members):
        return session
    # Only now is it known that loopback is enough, so meet again there.
    with session.resources, contextlib.suppress(StoreLost):
        if placement.rank == 0:
            await_readers(session.store, session.door, placement.size, deadline)
    host = "127.0.0.1" if placement.server == "pglife" else placement.host
    narrow = attrs.evolve(placement, one_host=True, host=host)
    return party(narrow, board, timeout, max(deadline, time.monotonic() + 1), gpus, worlds).run()
