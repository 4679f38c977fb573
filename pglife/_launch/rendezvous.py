"""How ranks meet.

Rank 0 opens a door in the store, which names a prefix never used before. Every rank claims its
slot there, and rank 0 writes the roster. A store can outlive a world, so a door may be stale: a
rank trusts only a roster that holds its own ticket, and moves on when the door changes.
"""

import time

import attrs

from pglife._launch import boards, roster
from pglife._launch.guest import Guest
from pglife._launch.keeper import Keeper
from pglife._launch.party import Session
from pglife._launch.placement import Placement


def meet(
    placement: Placement,
    timeout: float,
    holding: roster.Holding,
    board: boards.Board | None = None,
) -> Session:
    """Blocks until every rank has come, for ``timeout`` seconds at most."""
    deadline = time.monotonic() + timeout
    board = board or boards.board_for(placement)
    party = Keeper if placement.rank == 0 else Guest
    session = party(placement, board, timeout, deadline, holding).run()
    one_host = roster.on_one_host(session.members)
    if all(member.is_narrow == one_host for member in session.members):
        return session
    # Only now is it known whether loopback is enough, so all meet again, listening accordingly.
    session.abandon(deadline)
    host = "127.0.0.1" if one_host and placement.server == "pglife" else placement.host
    known = attrs.evolve(placement, one_host=one_host, host=host)
    return party(known, board, timeout, max(deadline, time.monotonic() + 1), holding).run()
