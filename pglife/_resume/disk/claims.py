"""The claim that lets only one live job use a ``resume`` folder, on storage that has no locks.

A claim is an empty file in the folder's bookkeeping, whose name says which process made it. A job
writes its claim and then lists the others, so of two that come at once at least one sees the other.

A killed job leaves its claim behind. On the same host, the kernel tells at once that its process is
gone. From another host, the sign of life is a file beside the claim that a thread keeps changing.
A job that only seemed dead finds its claim gone before it commits or deletes a record, and stops.
"""

import collections
import contextlib
import enum
import functools
import logging
import os
import re
import socket
import threading
import time
from collections.abc import Callable

import attrs
import tenacity

from pglife._errors import ResumeError
from pglife._os import processes
from pglife._os.threads import Thread
from pglife._resume.disk.homes import BOOKKEEPING
from pglife._resume.records import digest_of, shown_path
from pglife._storage.location import Location
from pglife._text import duration
from pglife._timing import timing

logger = logging.getLogger("pglife")

_MOST = 64  # Only so many folders stay claimed, so that one for each trial costs little.
_NAME = re.compile(r"claim-(\w+)-(\w+)-(\w+)-(\d+)-(\d*)-([\w.-]*)\.live")
_BEAT = ".beat"
_LONG_AGO = 600.0  # A beat this many seconds old is stale, even if the hosts' clocks differ.


@attrs.frozen
class Claim:
    """One process's claim on one folder."""

    job: str  # a digest of the job's key
    folder: str  # a digest of the folder's path, which tells a claim from its copy elsewhere
    system: str  # a digest of the kernel's boot and the namespace in which `pid` counts
    pid: int
    start: str  # when the process began, since a pid may be used again
    host: str

    @property
    def name(self) -> str:
        return f"claim-{'-'.join(map(str, attrs.astuple(self)))}.live"

    @property
    def who(self) -> str:
        return f"{self.host}, pid {self.pid}"


def _claims_in(folder: Location) -> list[Claim]:
    found = filter(None, map(_NAME.fullmatch, (folder / BOOKKEEPING).names()))
    return [Claim(e[1], e[2], e[3], int(e[4]), e[5], e[6]) for e in found]


def _delete(folder: Location, claim: Claim) -> None:
    (folder / BOOKKEEPING / claim.name).remove()
    (folder / BOOKKEEPING / (claim.name + _BEAT)).remove()


def _beat_of(folder: Location, claim: Claim) -> bytes:
    try:
        return (folder / BOOKKEEPING / (claim.name + _BEAT)).read()
    except FileNotFoundError:
        return b""


def _is_long_ago(beat: bytes) -> bool:
    return (
        beat.endswith(b"\n")
        and beat.strip().isdigit()
        and int(beat) / 1e9 < time.time() - _LONG_AGO
    )


class _Holder(enum.Enum):
    """What is known of the process that has made a claim."""

    LIVE = enum.auto()
    GONE = enum.auto()
    UNKNOWN = enum.auto()


def _holder_of(claim: Claim, own: Claim) -> _Holder:
    """Ask this host's kernel about the process."""
    if claim.system != own.system:
        return _Holder.UNKNOWN
    if processes.start_of(claim.pid) != claim.start:
        return _Holder.GONE
    return _Holder.LIVE if claim.folder == own.folder else _Holder.UNKNOWN


class _InUse(ResumeError):
    """Another job has the folder. It may be about to end, or to give way."""


def _in_use(folder: Location, claim: Claim) -> _InUse:
    return _InUse(
        f"another job is using {shown_path(folder)} ({claim.who}). Wait for it to end, or give "
        "this one a folder of its own.",
        path=str(folder),
    )


def _briefly(task: Callable[[], None], seconds: float) -> None:
    """Run the task until it raises no ``ResumeError``, for at most this long."""
    tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(ResumeError),
        stop=tenacity.stop_after_delay(seconds),
        wait=tenacity.wait_random_exponential(0.02, max=0.4),
        reraise=True,
    )(task)


class Claims:
    """The folders that this process has claimed for its job. Several ranks may claim one."""

    def __init__(
        self,
        job: str,
        quietly: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
    ) -> None:
        """``quietly`` gives the context in which the thread that beats uses its files."""
        self._job = digest_of(job)[:12]
        self._quietly = quietly
        self._pid = os.getpid()
        # The folder that was used last comes last.
        self._held = collections.OrderedDict[Location, Claim]()
        self._last_task: Callable[[], None] | None = None
        self._tried: set[Location] = set()
        self._closing = threading.Event()
        self._beating: Thread | None = None

    # Claiming

    def hold(self, folder: Location) -> None:
        """Make the folder, and claim it for this process. Raise if another live job has it."""
        own = self._held.get(folder)
        if own is None or own not in _claims_in(folder):
            own = self._own_claim(folder)
            try:
                _briefly(functools.partial(self._claim, folder, own), timing.folder_release)
            except _InUse as error:
                raise ResumeError(str(error), path=error.path) from None
        self._held[folder] = own
        self._held.move_to_end(folder)
        if len(self._held) > _MOST:
            self._release(next(iter(self._held)))
        if self._beating is None:
            self._beating = Thread("claim", self._keep_beating, is_listed=False)

    def share(self, folder: Location) -> None:
        """Claim the folder, unless another rank of this job has."""
        if folder in self._held or not self._is_ours(folder):
            self.hold(folder)

    def _is_ours(self, folder: Location) -> bool:
        return any(each.job == self._job for each in _claims_in(folder))

    def _own_claim(self, folder: Location) -> Claim:
        host = re.sub(r"[^A-Za-z0-9.-]", "_", socket.gethostname())[:64]
        start = processes.start_of(self._pid) or ""
        return Claim(
            self._job, digest_of(str(folder))[:12], processes.system_id(), self._pid, start, host
        )

    def _claim(self, folder: Location, own: Claim) -> None:
        (folder / BOOKKEEPING).make()
        for other in self._rivals(folder):
            self._outlast(folder, other, own)
            _delete(folder, other)
        (folder / BOOKKEEPING / own.name).touch()
        if rivals := self._rivals(folder):
            _delete(folder, own)
            raise _in_use(folder, rivals[0])
        self._beat(folder, own)

    def _rivals(self, folder: Location) -> list[Claim]:
        return [each for each in _claims_in(folder) if each.job != self._job]

    def _outlast(self, folder: Location, claim: Claim, own: Claim) -> None:
        """Return once the claim's job is known to be over, and raise if it is live.

        All the claims of a job fall silent together, so they are watched together.
        """
        holder = _holder_of(claim, own)
        if holder is _Holder.LIVE:
            raise _in_use(folder, claim)
        if holder is _Holder.GONE:
            return
        watched = {e: _beat_of(folder, e) for e in self._rivals(folder) if e.job == claim.job}
        began = time.monotonic()
        has_logged = False
        while claim in watched and not all(map(_is_long_ago, watched.values())):
            waited = time.monotonic() - began
            if waited >= timing.claim_silence:
                break
            if waited > 1.5 * timing.claim_beat and not has_logged:
                has_logged = True
                message = (
                    "pglife: the job that used %s (%s) seems to be gone. Waiting %s to be sure."
                )
                logger.warning(
                    message, shown_path(folder), claim.who, duration(timing.claim_silence - waited)
                )
            time.sleep(timing.claim_beat / 5)
            present = self._rivals(folder)
            watched = {each: beat for each, beat in watched.items() if each in present}
            for each, beat in watched.items():
                if _beat_of(folder, each) not in (beat, b""):
                    raise _in_use(folder, each)
        for each in watched:
            _delete(folder, each)

    # Checking

    def confirm(self, folder: Location) -> None:
        """Raise unless the folder is still this job's."""
        if not self._is_ours(folder):
            raise ResumeError(
                f"this job no longer has {shown_path(folder)}: the folder was deleted, or another "
                "job took it over while this one stood still for "
                f"{duration(timing.claim_silence)}. Start the job again once no other is using it.",
                path=str(folder),
            )

    def require_shared(self, folder: Location, who: str) -> None:
        """Raise unless this rank sees the folder that the stage's first member has claimed."""
        if self._is_ours(folder):
            return

        def look() -> None:
            # A network mount may remember the folder as missing, until it is asked to make it.
            with contextlib.suppress(OSError):
                (folder / BOOKKEEPING).make()
            if not self._is_ours(folder):
                raise ResumeError(
                    f"{who} cannot see the stage's folder: {shown_path(folder)} there is not the "
                    "one that its first member uses. Give `resume` a folder that every rank has "
                    "mounted.",
                    path=str(folder),
                )

        was_there = folder.is_folder()
        try:
            _briefly(look, timing.folder_visibility)
        except ResumeError:
            if folder.local and not was_there:
                with contextlib.suppress(OSError):
                    (folder.local / BOOKKEEPING).rmdir()
                    folder.local.rmdir()
            raise

    def try_saving(self, folder: Location) -> None:
        """Do once to a small file all that a save does, so that no stage trains in vain."""
        if folder in self._tried:
            return
        trial = folder / BOOKKEEPING / f"trial-{os.urandom(8).hex()}"
        file = trial / "file"
        try:
            trial.make()
            file.write(b"pglife")
            trial.sync()
            if file.name not in trial.names() or file.read() != b"pglife":
                raise OSError("a file that was written there cannot be read back")
            file.remove()
        finally:
            with contextlib.suppress(OSError):
                trial.remove_tree()
        self._tried.add(folder)

    # The sign of life, and the end

    def _beat(self, folder: Location, claim: Claim) -> None:
        """Change the file beside the claim. An error only makes this job seem dead sooner."""
        file = folder / BOOKKEEPING / (claim.name + _BEAT)
        data = b"%d\n" % time.time_ns()
        with contextlib.suppress(OSError):
            try:
                file.write(data)
            except PermissionError:  # Some mounts of buckets cannot overwrite a file.
                file.remove()
                file.write(data)

    def _keep_beating(self) -> None:
        with self._quietly():
            while not self._closing.wait(timing.claim_beat):
                for folder, claim in list(self._held.items()):
                    self._beat(folder, claim)
                    if folder not in self._held:  # It has been released meanwhile.
                        self._release_claim(folder, claim)
            if self._last_task:
                self._last_task()
            for folder in list(self._held):
                self._release(folder)

    def _release(self, folder: Location) -> None:
        if claim := self._held.pop(folder, None):
            self._release_claim(folder, claim)

    def _release_claim(self, folder: Location, claim: Claim) -> None:
        with contextlib.suppress(OSError):
            _delete(folder, claim)

    def close(self, last_task: Callable[[], None] | None = None) -> None:
        """Run the last task, and release the claims.

        That happens on the thread that beats, so storage that hangs holds up the exit only briefly.
        """
        if self._beating and self._pid == os.getpid():
            self._last_task = last_task
            self._closing.set()
            self._beating.join(timing.claim_release)
