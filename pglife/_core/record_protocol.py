"""How ranks agree on what earlier runs have left, and how they leave a record themselves."""

import contextlib

from pglife._core import blame, entry
from pglife._core.barrier import Decide
from pglife._core.job import Job
from pglife._core.ports import Draft, Fault, RecordStore
from pglife._core.scope import Scope
from pglife._core.survey import expire
from pglife._errors import StageError
from pglife._text import duration
from pglife._timing import timing


def consult(job: Job, scope: Scope, record_store: RecordStore) -> bool:
    """Return whether the stage is skipped. This runs at the entry, before the ranks connect.

    One rank searches for records, and any member may object to what it finds.
    """

    def gather(name: str, offer: str, decide: Decide = _distinct) -> str:
        # Another job's claim may have to be waited out, and a record read through.
        patience = job.grace + (timing.claim_silence if name == "finding" else 0)
        return entry.gather(job, scope, name, offer, decide, at_least=patience)

    history = gather("history", record_store.history(), record_store.merge)
    is_first = job.rank in scope.plan.members[:1]
    finding = gather("finding", record_store.look(history) if is_first else "")
    own = record_store.compare(history, finding)
    objections = "" if own is None else gather("compared", own, record_store.weigh)
    skips = record_store.inspect(objections)
    gather("inspected", "")
    return skips


def _distinct(offers: dict[int, str]) -> str:
    """Join the distinct offers into one text, which does not depend on the number of ranks."""
    return " ".join(sorted(set(offers.values()) - {""}))


def write(draft: Draft, member: int, size: int) -> None:
    """Write one member's share of a record. The first member directs the others.

    A record gets its manifest only once every share is on the disk, and the last record stays until
    then. This needs no store, so a save in flight outlives a failure, and the launcher too.

    A job that takes the folder over first deletes this job's claim, and then its drafts. So if the
    claim is still there after the manifest, the record is whole and the ones before it can go.
    """
    if member:
        draft.send(0, draft.plan())
        draft.send(0, draft.write(draft.receive(0)))
        draft.receive(0)  # The first member answers once the record is complete.
        return
    others = range(1, size)
    try:
        shares = draft.divide([draft.plan(), *map(draft.receive, others)])
        for other in others:
            draft.send(other, shares[other])
        draft.seal([draft.write(shares[0]), *map(draft.receive, others)])
        draft.confirm()
        draft.publish()
        draft.confirm()
    except BaseException:
        draft.discard()
        raise
    draft.prune()
    for other in others:
        draft.send(other, b"whole")


def declare(job: Job, scope: Scope, fault: Fault) -> None:
    """Fail the stage from the thread that writes, whose connection to another member has failed."""
    with contextlib.suppress(StageError):
        if fault.symptom.timed_out and not job.failure:
            cause = (
                f"rank {job.rank} waited {duration(scope.plan.timeout)} for a record's other shares"
            )
            expire(job, scope, cause, in_background=True)
        else:
            blame.declare_fault(job, scope, fault)
