"""Helps torchrun and ``mp.spawn`` to name the rank that caused a failure, and not a victim."""

import contextlib
import json
import multiprocessing
import os
import time
import traceback
from pathlib import Path

from pglife._core.job import Job
from pglife._diagnostics.failure import Failure
from pglife._os.processes import is_unreaped, start_of
from pglife._rendezvous.directory import directory_of
from pglife._rendezvous.roster import Member
from pglife._timing import timing

_EARLIER = 2  # seconds by which a culprit's error file is backdated


def let_the_culprit_exit_first(job: Job, cause: Failure, *, is_spawned: bool = False) -> None:
    """Wait a moment for the ranks on this node that caused the failure to exit.

    ``mp.spawn`` and an older torchrun find the root cause among the ranks that have exited.
    ``mp.spawn`` takes the lowest of them, so its ranks stay until it has reaped the culprit.
    """
    is_watched = os.environ.get("TORCHELASTIC_ERROR_FILE") or multiprocessing.parent_process()
    if not is_watched or job.rank in cause.ranks:
        return
    if cause.kind in ("timeout", "deadlock"):
        _write_for_late_ranks(job, cause)
    me = job.members[job.rank]
    deadline = time.monotonic() + timing.culprit_exit
    pids = [each.pid for each in _culprits_here(job, cause) if _is_on_same_node(each, me)]
    is_there = is_unreaped if is_spawned else _is_running
    while pids and all(map(is_there, pids)) and time.monotonic() < deadline:
        time.sleep(0.02)


def _is_running(pid: int) -> bool:
    return start_of(pid) is not None


def _is_on_same_node(a: Member, b: Member) -> bool:
    return (a.machine, a.node) == (b.machine, b.node)


def _culprits_here(job: Job, cause: Failure) -> list[Member]:
    return [each for each in directory_of(job).here if each.rank in cause.ranks]


def _write_for_late_ranks(job: Job, cause: Failure) -> None:
    """Write the error files of late ranks, which have not raised and which torchrun will end.

    The folder of each is beside this rank's own.
    """
    me = job.members[job.rank]
    own = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    for each in _culprits_here(job, cause):
        path = own.parent.parent / str(each.local_rank) / own.name
        is_beside = _is_on_same_node(each, me) and own.parent.name == str(me.local_rank)
        if is_beside and not path.exists():
            _write(path, cause.error(), _EARLIER)
    if own.name and not own.exists():  # If torchrun can name only this rank, it still says why.
        _write(own, cause.error(), 0)


def tell_torchrun(error: BaseException) -> None:
    """Make this rank torchrun's root cause, which is the rank with the earliest error file.

    torchrun compares whole seconds, so the file is backdated.
    """
    if path := os.environ.get("TORCHELASTIC_ERROR_FILE"):
        _write(Path(path), error, _EARLIER)


def _write(path: Path, error: BaseException, earlier: int) -> None:
    """Write an error file in torchrun's format, dated ``earlier`` seconds ago."""
    with contextlib.suppress(Exception):
        details = {
            "py_callstack": "".join(traceback.format_exception(error)),
            "timestamp": str(int(time.time()) - earlier),
        }
        summary = traceback.format_exception_only(error)[0].partition("\n")[0]
        path.write_text(json.dumps({"message": {"message": summary, "extraInfo": details}}))
