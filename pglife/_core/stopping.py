"""How a request to stop spreads from the rank that got the signal, and where it may take effect."""

import contextlib
import logging

from pglife._core import keys, ops, voting
from pglife._core.job import BRIEFLY, Job
from pglife._core.ports import StoreLost
from pglife._errors import Stopped, signal_name

logger = logging.getLogger("pglife")


def spread(job: Job) -> None:
    """Tell the other ranks of this rank's signal.

    This runs on the liveness thread, which tries again at its next turn if the store is silent.
    """
    if not job.stop_signal or job.has_spread or job.failure:
        return
    key = keys.stop(job.key)
    mine = b"%d %d" % (job.stop_signal, job.rank)
    with contextlib.suppress(StoreLost):
        if job.store.call(ops.claim(key, mine), within=BRIEFLY / 2) == [mine]:
            job.store.call(*job.notify(range(job.size)), within=BRIEFLY / 2)
            message = "pglife: rank %d got %s, so the job stops at its next step or stage."
            logger.warning(message, job.rank, signal_name(job.stop_signal))
        job.has_spread = True


def learn(job: Job, request: bytes | None) -> None:
    """Take note of the value of the job's stop key, which may be empty."""
    if request:
        job.has_spread = True
        job.ask_to_stop(int(request.split()[0]))


def votes(job: Job) -> list[str]:
    """Return the vote to stop, at a step or an entry that has no record of its own.

    Inside a ``keep`` loop there is none, because that loop stops the job once it has saved.
    """
    return (
        voting.stop(job.stop_signal)
        if job.stop_signal and not any(s.keeps for s in job.scopes)
        else []
    )


def note_early_exit(job: Job) -> None:
    """Count the open stages as cut short, if a loop was left after a signal that the user handles.

    The user's handler may have set a flag, which made the loop end early.
    """
    if job.stop_signal and not job.has_stopped and job.user_handles(job.stop_signal):
        for scope in job.scopes:
            scope.is_cut_short = True


def stopped(job: Job, signal: int) -> Stopped:
    """Return the exception to raise. Even if the user catches it, no open stage has finished."""
    job.ask_to_stop(signal)
    job.has_stopped = True
    for scope in job.scopes:
        scope.is_cut_short = True
    return Stopped(signal)
