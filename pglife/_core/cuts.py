"""A failure can leave an outer group with work that the other ranks will never match.

Such a group is cut: it is aborted on every member, so that its next use raises. Its stage goes on.
"""

import contextlib

from pglife._core import keys, ops
from pglife._core.job import Job
from pglife._core.scope import Scope
from pglife._diagnostics.failure import Failure
from pglife._errors import StageError


def cut(job: Job, outer: Scope, group: str, cause: Failure) -> None:
    """Cut a group of ``outer``, after ``cause`` has failed that scope or one inside it.

    Any thread may call this.
    """
    scopes = job.scopes
    members = outer.plan.members
    if outer not in scopes or group in outer.cuts:
        return
    if not outer.failed.is_set():
        # Every member may be using the group, so a scope that they all enter must fail.
        inside = reversed(scopes[scopes.index(outer) + 1 :])
        job.fail(next((s for s in inside if len(s.plan.ranks) == len(members)), outer), cause)
        line = b"%s %s\n" % (group.encode(), cause.encode())
        with contextlib.suppress(StageError):
            note = ops.append(keys.cuts(outer.plan.space), line)
            job.call(note, *job.notify(members), within=job.grace)
    job.learn_cut(outer, group, cause)


def cut_unsettled(job: Job, scope: Scope, cause: Failure) -> None:
    """Cut each group on which a failed scope has left unmatched work, as that scope ends."""
    scopes = job.scopes
    if any(each.groups.is_coalescing() for each in scopes):
        job.fail(scopes[0], cause)
    for outer, mark in zip(scopes, scope.marks, strict=False):
        for group in outer.groups.unsettled(mark):
            cut(job, outer, group, cause)
