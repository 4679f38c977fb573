"""How ranks meet.

Rank 0 puts an invitation in the store, which names a prefix never used before. Every rank claims
its slot there, and rank 0 writes a summary of them. A store can outlive a world, so an invitation
may be stale: a rank trusts only one whose slot holds its own ticket, and moves on to a new one.
"""

import time

import attrs

from pglife._rendezvous import postings, roster
from pglife._rendezvous.follower import Follower
from pglife._rendezvous.leader import Leader
from pglife._rendezvous.placement import Placement
from pglife._rendezvous.rendezvous import Session


def meet(
    placement: Placement,
    timeout: float,
    local_facts: roster.LocalFacts,
    posting: postings.Posting | None = None,
) -> Session:
    """Block until every rank has come, for at most ``timeout`` seconds."""
    deadline = time.monotonic() + timeout
    posting = posting or postings.posting_for(placement)
    role = Leader if placement.rank == 0 else Follower
    session = role(placement, posting, timeout, deadline, local_facts).run()
    one_host = session.members.summary.may_narrow
    if session.members.summary.is_settled:
        return session
    # Only now is it known whether loopback is enough, so all meet again, listening accordingly.
    session.abandon(deadline)
    host = "127.0.0.1" if one_host and placement.server == "pglife" else placement.host
    known = attrs.evolve(session.placement, one_host=one_host, is_one_host_a_guess=False, host=host)
    return role(known, posting, timeout, max(deadline, time.monotonic() + 1), local_facts).run()
