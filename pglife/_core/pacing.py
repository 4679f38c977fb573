"""What happens between two steps of a lockstep loop: fetch an item, meet, and save or stop.

A member usually fetches first, so that one meeting shows that all have an item. But a record must
hold the state from before the fetch. So a member that wants to save or stop meets without one, and
if another has fetched already and cannot put its item back, all act one step later.
"""

from collections.abc import Sequence
from typing import Protocol

from pglife._core import stopping, voting
from pglife._core.job import Job
from pglife._core.loop import RAN_OUT, Loop


class Source(Protocol):
    """Where one member's items come from, and what that member wants between two steps."""

    can_put_back: bool  # Fetching changes nothing that a record holds, or that the user saves.
    ends_together: bool  # The loop's end is saved, so all must know that none left by a `break`.

    def fetch(self) -> bool:
        """Take the next item, and return whether there was one."""

    def own_votes(self) -> Sequence[str]:
        """Return this member's votes: for a stop or a save, and whether that has to wait."""

    def act(self, votes: voting.Votes, *, now: bool) -> None:
        """Do what the members have voted for, either ``now`` or at the next step that allows it."""


def step(job: Job, loop: Loop, source: Source) -> bool:
    """Return whether every member has an item for the next step.

    This raises ``Stopped`` on all members, or on none.
    """
    own = source.own_votes()
    has_fetched = not own
    if has_fetched and not source.fetch():
        return _run_out(loop, source)
    is_late = has_fetched and not source.can_put_back
    votes = loop.advance(own or source.own_votes(), voting.WAIT if is_late else "")
    if votes == frozenset():  # Every member has an item, and none wants anything.
        return True
    if votes is None or voting.END in votes:
        if not has_fetched:
            source.fetch()  # A run without votes fetches here too, and that may draw numbers.
        return _end(loop, source, votes)
    _act(job, loop, source, votes)
    if not (has_fetched or source.fetch()):
        return _run_out(loop, source)
    votes = loop.advance()
    return votes == frozenset() or _end(loop, source, votes)


def _act(job: Job, loop: Loop, source: Source, votes: voting.Votes) -> None:
    """Save or stop as the members have voted."""
    signal = voting.signal_in(votes)
    job.ask_to_stop(signal)
    source.act(votes, now=voting.WAIT not in votes)
    if signal and voting.WAIT not in votes:
        loop.stop("was stopped")
        raise stopping.stopped(job, signal)


def _run_out(loop: Loop, source: Source) -> bool:
    """End the loop because this member has no item, and return False."""
    votes = loop.advance([voting.END]) if source.ends_together else None
    return _end(loop, source, votes)


def _end(loop: Loop, source: Source, votes: voting.Votes | None) -> bool:
    """End the loop and return False. There are ``votes`` only if every member came to this step."""
    loop.stop(RAN_OUT)
    if votes:
        loop.has_run_out = True
        source.act(frozenset([voting.END]), now=True)
    return False
