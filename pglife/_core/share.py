"""The results of a stage with ``share=True``, or of a map: every rank has them, or it fails.

They travel through a process group, so that nothing read from the store is ever unpickled.
"""

from collections.abc import Sequence
from typing import Protocol

import attrs

from pglife._core import entry
from pglife._core.job import Job
from pglife._core.scope import Scope
from pglife._core.voting import Votes, signal_in
from pglife._diagnostics import report

_UNSHARED = "unshared-"  # followed by a rank that has no result


class Delivery(Protocol):
    def pack(self) -> None:
        """On the first member of each part."""

    def deliver(self, scope: Scope, /, *, is_wanted: bool) -> None:
        """On all the scope's ranks, which have just met: connect, and pass the values round."""


@attrs.frozen
class Share:
    needs_all = True

    delivery: Delivery
    is_leaving: bool = False  # by a clean exit, so it has no result and wants none

    def prepare(self, job: Job, scope: Scope) -> Sequence[str]:
        if job.rank not in scope.plan.members[:1] or not scope.plan.ranks[1:]:
            return ()
        if self.is_leaving:
            return [f"{_UNSHARED}{job.rank}"]
        self.delivery.pack()
        return ()

    def commit(self, job: Job, scope: Scope, votes: Votes) -> None:
        plan = scope.plan
        scope.groups.tear_down()  # so that a value is unpickled as it would be after the stage
        gone = [int(word.removeprefix(_UNSHARED)) for word in votes if word.startswith(_UNSHARED)]
        if signal_in(votes) or not plan.ranks[1:] or (gone and self.is_leaving):
            return
        if gone:
            how = "It called sys.exit() before it had returned the result that the others wait for."
            who = str(job.members[min(gone)])
            job.fail(scope, report.left(plan.name, min(gone), who, how, plan.ranks))
            job.check()
        entry.gather(job, scope, "share", at_least=job.grace)
        self.delivery.deliver(scope, is_wanted=not self.is_leaving)
