"""Outer groups that a failure leaves with work which the other ranks will never match.

Such a group is cut: aborted on every member, so that its next use raises. Its stage goes on.
"""

import contextlib

from pglife._core import keys, ops
from pglife._core.job import Job
from pglife._core.scope import Scope
from pglife._diagnostics.failure import Failure
from pglife._errors import StageError


def cut(job: Job, outer: Scope, group: str, cause: Failure) -> None:
    """On any thread, after ``cause`` has failed ``outer`` or a scope inside it."""
    scopes, members = job.scopes, outer.plan.members
    if outer not in scopes or group in outer.cuts:
        return
    if not outer.failed.is_set():
        # Every member may be using the group, so a scope that they all enter must fail.
        inside = reversed(scopes[scopes.index(outer) + 1 :])
        job.fail(next((s for s in inside if len(s.plan.ranks) == len(members)), outer), cause)
        line = b"%s %s\n" % (group.encode(), cause.encode())
        with contextlib.suppress(StageError):
            votes = ops.append(keys.cuts(outer.plan.space), line), *job.notify(members)
            job.call(*votes, within=job.grace)
    job.learn_cut(outer, group, cause)


def cut_unsettled(job: Job, scope: Scope, cause: Failure) -> None:
    """As ``scope`` ends."""
    scopes = job.scopes
    if any(each.groups.hold_the_thread() for each in scopes):
        job.fail(scopes[0], cause)
    for outer, mark in zip(scopes, scope.marks, strict=False):
        for group in outer.groups.unsettled(mark):
            cut(job, outer, group, cause)
