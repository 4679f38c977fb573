"""A request to stop: how it spreads from the rank that got the signal, and where it may act."""

import contextlib
import logging

from pglife._core import keys, ops, voting
from pglife._core.job import BRIEFLY, Job
from pglife._core.ports import StoreLost
from pglife._errors import Stopped, signal_name

logger = logging.getLogger("pglife")


def spread(job: Job) -> None:
    """On the liveness thread, which tries again at its next turn if the store is silent."""
    if not job.asked or job.has_spread or job.failure:
        return
    key, mine = keys.stop(job.key), b"%d %d" % (job.asked, job.rank)
    with contextlib.suppress(StoreLost):
        if job.store.call(ops.claim(key, mine), within=BRIEFLY / 2) == [mine]:
            job.store.call(*job.notify(range(job.size)), within=BRIEFLY / 2)
            message = "pglife: rank %d got %s, so the job stops at its next step or stage."
            logger.warning(message, job.rank, signal_name(job.asked))
        job.has_spread = True


def learn(job: Job, request: bytes | None) -> None:
    if request:
        job.has_spread = True
        job.ask_to_stop(int(request.split()[0]))


def wish(job: Job) -> list[str]:
    """For a place with no record of its own. Inside a loop that keeps, that loop stops the job."""
    return voting.stop(job.asked) if job.asked and not any(s.keeps for s in job.scopes) else []


def suspect(job: Job) -> None:
    """A loop has been left early. The user's own handler may have set a flag that says so."""
    if job.asked and not job.has_stopped and job.user_handles(job.asked):
        for scope in job.scopes:
            scope.is_cut_short = True


def stopped(job: Job, signal: int) -> Stopped:
    """What to raise. Even if the user catches it, no stage that is open now has finished."""
    job.ask_to_stop(signal)
    job.has_stopped = True
    for scope in job.scopes:
        scope.is_cut_short = True
    return Stopped(signal)
