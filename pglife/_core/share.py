"""How the results of a stage with ``share=True``, or of a map, reach every rank.

Either every rank has them, or the stage fails. They travel through a process group, so that nothing
read from the store is ever unpickled.
"""

from collections.abc import Sequence
from typing import Protocol

import attrs

from pglife._core import entry
from pglife._core.job import Job
from pglife._core.scope import Scope
from pglife._core.voting import Votes, signal_in
from pglife._diagnostics import report

_UNSHARED = "unshared-"  # This vote is followed by a rank that has no result.


class Delivery(Protocol):
    """Carries the results. ``_teams`` has the real one."""

    def pack(self) -> None:
        """Serialise this rank's result. This runs on the first member of each part."""

    def deliver(self, scope: Scope, /, *, is_wanted: bool) -> None:
        """Connect, and pass the results round. All the scope's ranks have just met to do so."""


@attrs.frozen
class Share:
    """The ``Commit`` that shares a stage's results."""

    needs_all = True

    delivery: Delivery
    is_leaving: bool = False  # The body has called sys.exit(0), so it has no result and wants none.

    def prepare(self, job: Job, scope: Scope) -> Sequence[str]:
        if job.rank not in scope.plan.members[:1] or not scope.plan.ranks[1:]:
            return ()
        if self.is_leaving:
            return [f"{_UNSHARED}{job.rank}"]
        self.delivery.pack()
        return ()

    def commit(self, job: Job, scope: Scope, votes: Votes) -> None:
        plan = scope.plan
        scope.groups.tear_down()  # A value is then unpickled as it would be after the stage.
        gone = [int(vote.removeprefix(_UNSHARED)) for vote in votes if vote.startswith(_UNSHARED)]
        if signal_in(votes) or not plan.ranks[1:] or (gone and self.is_leaving):
            return
        if gone:
            how = "It called sys.exit() before it had returned the result that the others wait for."
            who = str(job.members[min(gone)])
            job.fail(scope, report.left(plan.name, min(gone), who, how, plan.ranks))
            job.check()
        entry.gather(job, scope, "share", at_least=job.grace)
        self.delivery.deliver(scope, is_wanted=not self.is_leaving)
