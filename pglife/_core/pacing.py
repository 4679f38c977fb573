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
    """One member's side of the loop."""

    can_put_back: bool  # to fetch changes nothing that a record holds, or that the user saves
    ends_together: bool  # its end is saved, so all must know that none has left by a `break`

    def fetch(self) -> bool:
        """Whether there is an item."""

    def wishes(self) -> Sequence[str]:
        """Its votes: a stop or a save, and whether that has to wait."""

    def act(self, votes: voting.Votes, *, now: bool) -> None:
        """The members have agreed on these, for this step or for the next that allows it."""


def step(job: Job, loop: Loop, source: Source) -> bool:
    """Whether every member has an item for the next step. Raises ``Stopped`` on all, or on none."""
    wishes = source.wishes()
    has_fetched = not wishes
    if has_fetched and not source.fetch():
        return _run_out(loop, source)
    is_late = has_fetched and not source.can_put_back
    votes = loop.advance(wishes or source.wishes(), voting.WAIT * is_late)
    if votes == frozenset():
        return True
    if votes is None or voting.END in votes:
        if not has_fetched:
            source.fetch()  # as in a run with no votes, since it may draw random numbers
        return _end(loop, source, votes)
    _act(job, loop, source, votes)
    if not (has_fetched or source.fetch()):
        return _run_out(loop, source)
    votes = loop.advance()
    return votes == frozenset() or _end(loop, source, votes)


def _act(job: Job, loop: Loop, source: Source, votes: voting.Votes) -> None:
    job.ask_to_stop(signal := voting.signal_in(votes))
    source.act(votes, now=voting.WAIT not in votes)
    if signal and voting.WAIT not in votes:
        loop.stop("was stopped")
        raise stopping.stopped(job, signal)


def _run_out(loop: Loop, source: Source) -> bool:
    return _end(loop, source, loop.advance([voting.END]) if source.ends_together else None)


def _end(loop: Loop, source: Source, votes: voting.Votes | None) -> bool:
    loop.stop(RAN_OUT)
    if votes:
        loop.has_run_out = True
        source.act(frozenset([voting.END]), now=True)
    return False
