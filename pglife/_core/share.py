"""The result of a stage with ``share=True``: every rank has it, or the stage fails."""

from collections.abc import Callable

import attrs

from pglife._core import blobs, keys
from pglife._core.job import Job
from pglife._core.scope import Scope


@attrs.frozen
class Share:
    pack: Callable[[], memoryview]  # on the first member
    unpack: Callable[[bytes], None]  # on every other rank

    def prepare(self, job: Job, scope: Scope) -> None:
        if _is_source(job, scope):
            data, key = self.pack(), keys.shared(scope.key)
            scope.garbage.update(blobs.keys_of(key, len(data)))
            with job.reaching_store(within := _patience(job, scope)):
                blobs.write(job.store, key, data, within)

    def commit(self, job: Job, scope: Scope) -> None:
        if not _is_source(job, scope):
            with job.reaching_store(within := _patience(job, scope)):
                data = blobs.read(job.store, keys.shared(scope.key), within)
            job.check()  # after a failure, the source may have deleted some of it
            self.unpack(data)


def _is_source(job: Job, scope: Scope) -> bool:
    return job.rank in scope.plan.members[:1]


def _patience(job: Job, scope: Scope) -> float:
    """Every member has finished, so even a non-member has nothing more to wait for."""
    return max(scope.plan.timeout, job.grace)
