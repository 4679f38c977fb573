"""A note on each host of the jobs that run there, for ``pglife status``.

A pid means nothing to a reader in another pid namespace, or on another host with the same folder.
So the note's writer holds a lock on it, and only a note that nobody holds is ever removed.
"""

import contextlib
import fcntl
import json
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO

import attrs

from pglife._errors import UsageError
from pglife._os.processes import ancestors, start_of
from pglife._rendezvous import local, network
from pglife._rendezvous.directory import Directory
from pglife._rendezvous.roster import Member
from pglife._store.connection import Address
from pglife._text import to_json


@attrs.frozen(kw_only=True)
class JobNote:
    """One running job, as a process on this host has described it."""

    world: str
    address: Address
    command: str
    pid: int
    started: str  # With the pid, this tells the process from a later one with its number.
    machine: str
    size: int
    members: tuple[Member, ...]  # the members on this host


def register(world: str, address: Address, members: Directory) -> Callable[[], None]:
    """Write the job's note, and return the function that removes it.

    Where no note can be written, the job runs on without one.
    """
    note = JobNote(
        world=world,
        address=address,
        command=" ".join(sys.argv),
        pid=os.getpid(),
        started=start_of(os.getpid()) or "",
        machine=network.machine_id(),
        size=len(members),
        members=tuple(members.here),
    )
    try:
        path = local.private_directory() / f"job-{world.rpartition('/')[2]}.json"
        held = _write_and_hold(path, to_json(note))
    except (OSError, UsageError):
        return lambda: None

    def remove() -> None:
        path.unlink(missing_ok=True)
        held.close()

    return remove


def _write_and_hold(path: Path, data: bytes) -> BinaryIO:
    """Return the open file. It is locked before it has any content that a reader would accept."""
    with contextlib.ExitStack() as on_error:
        file = on_error.enter_context(
            open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600))
        )
        on_error.callback(path.unlink, missing_ok=True)
        with contextlib.suppress(OSError):  # Some file systems have no locks.
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        file.write(data)
        file.flush()
        on_error.pop_all()
        return file


def _is_abandoned(path: Path) -> bool:
    """Return whether nobody holds the note. Without locks, that cannot be known."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return True
    return False


def _is_in_sight(note: JobNote) -> bool:
    """Return whether the note's writer lives, with the same pid here as it knows itself by."""
    return start_of(note.pid) == note.started


def running() -> Iterator[JobNote]:
    """Yield this user's jobs on this host, and remove the notes of dead ones."""
    for path in sorted(local.private_directory().glob("job-*.json")):
        try:
            fields = json.loads(path.read_bytes())
            members = tuple(Member(**each) for each in fields["members"])
            note = JobNote(**{**fields, "address": tuple(fields["address"]), "members": members})
        except (OSError, ValueError, TypeError, KeyError):
            continue
        if not _is_in_sight(note) and _is_abandoned(path):
            path.unlink(missing_ok=True)
        elif note.machine == network.machine_id():
            yield note


def starter(port: int | None) -> Member | None:
    """Return the rank of a running job from which this process descends, if any.

    With a ``port``, only the job at that port counts.
    """
    with contextlib.suppress(OSError, UsageError):
        jobs = [
            each for each in running() if port in (None, each.address[1]) and _is_in_sight(each)
        ]
        ranks = {m.pid: m for job in jobs for m in job.members if m.machine == job.machine}
        if ranks:
            return next((ranks[pid] for pid in ancestors(os.getpid()) if pid in ranks), None)
    return None
