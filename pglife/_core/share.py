"""The result of a stage with ``share=True``: every rank has it, or the stage fails."""

from collections.abc import Callable, Sequence

import attrs

from pglife._core import blobs, keys, ops
from pglife._core.job import Job
from pglife._core.news import News, signal_in
from pglife._core.scope import Scope
from pglife._diagnostics import report
from pglife._diagnostics.failure import Failure


@attrs.frozen
class Share:
    pack: Callable[[], memoryview]  # on the first member
    unpack: Callable[[bytes], None]  # on every other rank
    is_leaving: bool = False  # by a clean exit, so it has no result and wants none

    def prepare(self, job: Job, scope: Scope) -> Sequence[str]:
        if _is_source(job, scope) and scope.plan.ranks[1:]:
            self._offer(job, scope)
        return ()

    def _offer(self, job: Job, scope: Scope) -> None:
        within = _patience(job, scope)
        if self.is_leaving:
            how = "It called sys.exit() before it had returned the result that the others wait for."
            cause = report.left(scope.plan.name, job.rank, job.who, how, scope.plan.ranks)
            scope.garbage.add(key := keys.unshared(scope.key))
            job.call(ops.put(key, cause.encode()), within=within)
            return
        data, key = self.pack(), keys.shared(scope.key)
        scope.garbage.update(blobs.keys_of(key, len(data)))
        with job.reaching_store(within):
            blobs.write(job.store, key, data, within)

    def commit(self, job: Job, scope: Scope, words: News) -> None:
        scope.groups.tear_down()  # so that the value is unpickled as it would be after the stage
        if _is_source(job, scope) or self.is_leaving or signal_in(words):
            return
        with job.reaching_store(within := _patience(job, scope)):
            data = blobs.read(job.store, keys.shared(scope.key), within)
        if not data and (cause := job.call(ops.peek(keys.unshared(scope.key)), within=within)[0]):
            job.fail(scope, Failure.decode(cause))
        job.check()  # after a failure, the source may have deleted some of it
        self.unpack(data)


def _is_source(job: Job, scope: Scope) -> bool:
    return job.rank in scope.plan.members[:1]


def _patience(job: Job, scope: Scope) -> float:
    """Every member has finished, so even a non-member has nothing more to wait for."""
    return max(scope.plan.timeout, job.grace)
