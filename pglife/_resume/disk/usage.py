"""The notes of which records the newest job has used, by which ``records prune`` goes.

A rank that searches for records leaves an empty file in the folder's bookkeeping. As its world
closes, it adds the list of the homes that it has used. So a list that is missing shows a kill.
"""

import contextlib
import json
import os
import re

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
    """One rank's notes in one world. ``run`` is the same in all worlds of a job."""

    def __init__(self, run: str) -> None:
        self._run = digest_of(run)[:12]
        self._name = f"used-{self._run}-{os.urandom(6).hex()}"
        self._homes: dict[Location, set[str]] = {}

    def begin(self, folder: Location) -> None:
        """Note that this job uses the folder, and delete the notes of earlier jobs."""
        if folder in self._homes:
            return
        bookkeeping = folder / BOOKKEEPING
        (bookkeeping / self._name).touch()
        for found in map(_NAME.fullmatch, bookkeeping.names()):
            if found and found[1] != self._run:
                (bookkeeping / found[0]).remove()
        self._homes[folder] = set()

    def add(self, home: Location) -> None:
        """Note a home that a call has used, if this rank keeps notes of its folder."""
        if home.parent in self._homes:
            self._homes[home.parent].add(home.name)

    def write(self, *, has_ended: bool) -> None:
        """Write the list for each folder, as the world closes."""
        for folder, homes in self._homes.items():
            data = to_json({"homes": sorted(homes), "has_ended": has_ended})
            with contextlib.suppress(OSError):
                (folder / BOOKKEEPING / f"{self._name}.json").write(data)
