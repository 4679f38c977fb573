"""The notes of which records the newest job has used, by which ``records prune`` goes.

A rank that searches for records leaves an empty file in the folder's bookkeeping. As its world
closes, it adds the list of the homes that it has used. So a list that is missing shows a kill.
"""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterable

import attrs

from pglife._resume.disk.homes import BOOKKEEPING
from pglife._resume.records import digest_of
from pglife._storage.location import Location
from pglife._text import to_json

_NAME = re.compile(r"used-(\w+)-\w+(\.json)?")


@attrs.frozen
class Usage:
    """What the newest job has said of a folder."""

    homes: frozenset[str]  # the names of the homes that its calls have used or written
    is_whole: bool  # false if a rank was killed, so that `homes` may lack some
    has_ended: bool  # whether it ran to its end, and so has no need of any other home


def read(folder: Location) -> Usage | None:
    """Return what the newest job has used, or None if no job has left a note."""
    names = set(filter(_NAME.fullmatch, (folder / BOOKKEEPING).names()))
    homes: set[str] = set()
    is_whole = True
    has_ended = True
    for name in {each.removesuffix(".json") for each in names}:
        try:
            found = json.loads((folder / BOOKKEEPING / f"{name}.json").read())
            homes.update(found["homes"])
            has_ended = has_ended and found["has_ended"]
        except (FileNotFoundError, ValueError, TypeError, KeyError):
            is_whole = False
    return Usage(frozenset(homes), is_whole, is_whole and has_ended) if names else None


class UsageNotes:
    """One rank's notes in one world."""

    def __init__(self, last_failure: Callable[[], str]) -> None:
        """``last_failure`` gives the token of the last failure that was raised to the user."""
        self._last_failure = last_failure
        self._passed_failure = ""  # the last one after which the job has gone on to another call
        self._nonce = os.urandom(6).hex()
        self._name = ""
        self._homes: dict[Location, set[str]] = {}
        self.ends_early = False  # This is set if the process exits before its program's end.

    def begin(self, folder: Location, run: str) -> None:
        """Note that this job uses the folder, and delete the notes of earlier jobs.

        ``run`` tells the job from others, and is the same in all its worlds.
        """
        self._passed_failure = self._last_failure()
        if folder in self._homes:
            return
        job = digest_of(run)[:12]
        self._name = f"used-{job}-{self._nonce}"
        bookkeeping = folder / BOOKKEEPING
        (bookkeeping / self._name).touch()
        for found in map(_NAME.fullmatch, bookkeeping.names()):
            if found and found[1] != job:
                (bookkeeping / found[0]).remove()
        self._homes[folder] = set()

    def add(self, home: Location) -> None:
        """Note a home that a call has used, if this rank keeps notes of its folder."""
        if home.parent in self._homes:
            self._homes[home.parent].add(home.name)

    def write(self, *, has_ended: bool) -> None:
        """Write the list for each folder, as the world closes."""
        # A script may catch a stage's error, and then give up.
        has_given_up = self._last_failure() != self._passed_failure
        has_ended = has_ended and not (has_given_up or self.ends_early)
        for folder, file in self.lists().items():
            data = to_json({"homes": sorted(self._homes[folder]), "has_ended": has_ended})
            with contextlib.suppress(OSError):
                file.write(data)

    def lists(self) -> dict[Location, Location]:
        """Return, for each folder, the file that ``write`` writes."""
        return {folder: folder / BOOKKEEPING / f"{self._name}.json" for folder in self._homes}


def note_early_end(lists: Iterable[Location]) -> None:
    """Correct the lists of worlds that had closed well, since their job has not run to its end."""
    for file in lists:
        with contextlib.suppress(OSError, ValueError):
            found = json.loads(file.read())
            if found["has_ended"]:
                file.remove()  # Some mounts of buckets cannot overwrite a file.
                file.write(to_json({**found, "has_ended": False}))
