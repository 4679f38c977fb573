"""Fails the job when one of pglife's own threads raises, since it would otherwise run unwatched."""

import contextlib
import logging
from collections.abc import Iterator

import attrs

from pglife._core.job import BRIEFLY, Job
from pglife._diagnostics import failure
from pglife._errors import PglifeError
from pglife._os import threads

logger = logging.getLogger("pglife")


class ThreadStopped(Exception):
    """Unwinds one of pglife's threads from the middle of a turn, once it has been told to stop."""


class Guard:
    """Wraps each turn of a thread's loop, so that the thread lives to see the job end."""

    def __init__(self, job: Job, thread: str) -> None:
        self._job = job
        self._thread = thread
        self.has_tripped = False

    @contextlib.contextmanager
    def turn(self, *expected: type[BaseException]) -> Iterator[None]:
        """Let the ``expected`` errors through. Swallow any other, and fail the job at the first."""
        try:
            yield
        except expected:
            raise
        except BaseException as error:
            if not self.has_tripped:
                self.has_tripped = True
                self._fail_job(error)
        finally:
            threads.stay_unlisted()

    def _fail_job(self, cause: BaseException) -> None:
        job = self._job
        logger.error("pglife: the %s of rank %d raised.", self._thread, job.rank, exc_info=cause)
        error = PglifeError(
            f"pglife's own {self._thread} raised {cause!r}, so the job is no longer watched. This "
            "is a fault in pglife: please report it, with this traceback."
        )
        error.__cause__ = cause
        found = failure.raised(error, job.stage_of(job.rank), job.rank, job.who)
        if scopes := job.scopes:
            job.fail(scopes[0], attrs.evolve(found, origin=0), 2 * BRIEFLY)
