"""How ``pglife status`` finds running jobs, and asks their ranks what they are doing.

It is one more client of a job's store, and surveys the ranks as they survey each other.
``status.py`` shows what it finds.
"""

import concurrent.futures
import contextlib
import functools
import json
import socket
import sys
import time
from collections.abc import Mapping

import attrs

from pglife._core import keys, ops, queue, survey
from pglife._core.keys import INVITATION
from pglife._core.ports import StoreLost, StoreSilent
from pglife._diagnostics.rank_snapshot import Snapshot
from pglife._diagnostics.tally import Tally
from pglife._errors import UsageError
from pglife._rendezvous import job_notes, network
from pglife._rendezvous.roster import Invitation, Member
from pglife._rendezvous.values import clean, parse_address
from pglife._store.client import Store, slack_for
from pglife._store.connection import Address, show_address
from pglife._text import one_line, shown
from pglife._timing import timing


@attrs.frozen(kw_only=True)
class Findings:
    """What is known of one job, as far as it has answered."""

    address: str
    command: str = ""
    size: int
    members: tuple[Member, ...]  # fewer than ``size`` while the ranks are meeting
    fresh: Mapping[int, Snapshot] = attrs.field(factory=dict)  # from the ranks that answered now
    stale: Mapping[int, Snapshot] = attrs.field(factory=dict)  # the last answers of the others
    tallies: Mapping[str, Tally] = attrs.field(factory=dict)  # by the key of each open map
    meeting: bool = False  # The ranks have not all met yet.
    frozen: bool = False  # The job's store does not answer.


def local_jobs() -> list[Findings]:
    """Ask each of the user's jobs on this host. This raises a ``UsageError`` if there is none."""
    found = list(job_notes.running())
    with concurrent.futures.ThreadPoolExecutor(max(1, min(len(found), 64))) as pool:
        jobs = [job for job in pool.map(_noted_job, found) if job]
    if not jobs:
        raise UsageError(
            f"no job of yours is running on {one_line(socket.gethostname())}. For one on another "
            "host, give its address: pglife status HOST:PORT."
        )
    return jobs


def _noted_job(note: job_notes.JobNote) -> Findings | None:
    """Ask the job that has left this note on the host, or return None if it has ended."""
    known = {each.rank: each for each in note.members}
    job = Findings(
        address=show_address(note.address),
        command=note.command,
        size=note.size,
        members=tuple(known.get(rank) or Member.unknown(rank) for rank in range(note.size)),
    )
    with contextlib.closing(Store(note.address)) as store:
        try:
            return _ask(store, note.world, job)
        except StoreSilent:
            return attrs.evolve(job, frozen=True)
        except StoreLost:
            return None  # The job has just ended.
        except ValueError:
            print(f"pglife: the job at {job.address} runs another version.", file=sys.stderr)
            return None


def job_at(text: str) -> Findings:
    """Ask the job whose store is at ``HOST:PORT``, or raise a ``UsageError`` if there is none."""
    remedy = "Give the job's MASTER_ADDR and MASTER_PORT, as node1:29500, or a folder of records."
    try:
        host, port = parse_address(clean(text))
        if port is None:
            raise ValueError("has no port")
    except ValueError as error:
        raise UsageError(f"{shown(text)} {error}. {remedy}") from None
    problem = "the name does not resolve"
    for numeric in network.resolve(host, 2 * timing.status_store):
        try:
            return _job_in_store((numeric, port))
        except StoreSilent:
            known = (each for each in job_notes.running() if each.address == (numeric, port))
            if job := next(map(_noted_job, known), None):
                return job
            problem = "nothing answers as a store, so it is frozen or is something else"
            break
        except (StoreLost, ValueError, TypeError, KeyError) as error:
            problem = one_line(str(error))
    raise UsageError(f"no pglife job at {show_address((host, port))}: {problem}. {remedy}")


def _job_in_store(address: Address) -> Findings:
    """Find the job that is open in a store, and ask its ranks if they have met."""
    with contextlib.closing(Store(address)) as store:
        if not (data := store.ask(ops.peek(INVITATION), timing.status_store)):
            raise ValueError("a torch store answers, but no pglife world is open in it")
        invitation = Invitation.decode(data)
        job = Findings(address=show_address(address), size=invitation.size, members=())
        result = json.loads(store.ask(ops.peek(invitation.result), timing.status_store) or b"{}")
        if "summary" in result:
            return _ask(store, invitation.key, job)
        return attrs.evolve(job, members=_members(store, invitation.key, job.size), meeting=True)


def _members(store: Store, world: str, size: int) -> tuple[Member, ...]:
    """Return the members that have come to the meeting so far."""
    peeks = (ops.peek(keys.slot(world, rank)) for rank in range(size))
    return tuple(map(Member.decode, filter(None, store.call(*peeks, within=timing.status_store))))


def _ask(store: Store, world: str, job: Findings) -> Findings:
    """Survey the ranks, and return ``job`` with their answers and the tally of each open map."""
    ranks = range(job.size)
    store.slack = slack_for(job.size)
    members = _members(store, world, job.size)
    if len(members) < job.size:
        raise StoreLost("it has just ended")
    ask = functools.partial(
        survey.survey,
        store,
        time,
        world,
        within=timing.status_answers,
        patience=timing.status_store,
    )
    fresh = survey.conditions(ask, ranks)
    silent = [rank for rank in ranks if rank not in fresh]
    stale = survey.last_answers(store, world, silent, timing.status_store)
    maps = {
        stage.key: stage.items
        for snapshot in fresh.values()
        for stage in snapshot.stages
        if stage.items is not None
    }
    tallies = {
        key: queue.tally(store, key, items, timing.status_store) for key, items in maps.items()
    }
    return attrs.evolve(job, members=members, fresh=fresh, stale=stale, tallies=tallies)
