"""What a process knows of the calls with ``resume`` that its run has made so far.

Two things come from here. A record's key includes the number of equal calls that came before it. A
record's inputs include the *token* of each earlier stage, which is a digest of what that stage
returned, changed and wrote.
"""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from pglife._resume.catalogue import Catalogue
from pglife._resume.state import Rollback
from pglife._storage.location import Location

_LATEST = 64  # A record notes what this many earlier stages gave.
_ABSENT = object()


class History:
    """The count of each call, the record folders (homes) in use, and each finished stage's token.

    Changes to these go through a journal. So the history can be rewound, and a retry or a resumed
    step sees what the first try saw.
    """

    def __init__(self) -> None:
        self.catalogue = Catalogue()
        self.run = ""  # the key of the job's first world, which stands for the whole job
        self.chain = ""  # the digest of all earlier calls, which keys of format 1 have
        self.item = ""  # what tells the running item of a map from all others
        self.attempted: set[str] = set()  # the calls that have begun and may be retried
        self.told_versions: set[str] = set()  # the changes of packages that have been logged
        self.rollbacks: dict[str, Rollback] = {}
        self._retrying = 0
        self._counts: dict[tuple[str, Location | None], int] = {}
        self._latest: dict[str, tuple[int, str]] = {}
        self.given: dict[tuple[str, str], bool] = {}  # the set of all stages and their tokens
        self.used: dict[Location, bool] = {}  # the set of homes that this run's calls have taken
        self._journal: list[tuple[dict[Any, Any], object, object]] = []

    def _set(self, table: dict[Any, Any], key: object, value: object) -> None:
        self._journal.append((table, key, table.get(key, _ABSENT)))
        table[key] = value

    def savepoint(self) -> int:
        """Return a point in the journal to which ``rewind`` can go back."""
        return len(self._journal)

    def rewind(self, savepoint: int) -> None:
        while len(self._journal) > savepoint:
            table, key, value = self._journal.pop()
            if value is _ABSENT:
                del table[key]
            else:
                table[key] = value

    def count_of(self, call: str, folder: Location | None = None) -> int:
        """Return how many calls with this digest the run has made in the folder."""
        return self._counts.get((call, folder), 0)

    def count(self, call: str, number: int, folder: Location | None = None) -> None:
        """Note a call that had ``number`` equal calls before it."""
        self._set(self._counts, (call, folder), number + 1)

    def use(self, home: Location) -> None:
        """Note that this home belongs to a call, so that no later call takes its records."""
        self._set(self.used, home, True)

    def give(self, stage: str, token: str) -> None:
        """Note the token of a finished stage, which is a digest of its outcome."""
        self._set(self._latest, stage, (len(self._journal), token))
        self._set(self.given, (stage, token), True)

    def latest(self) -> list[tuple[str, str]]:
        """Return the name and the last token of each stage that has recently given one."""
        ordered = sorted(self._latest.items(), key=lambda each: each[1], reverse=True)
        return [(stage, token) for stage, (_, token) in itertools.islice(ordered, _LATEST)]

    @property
    def may_retry(self) -> bool:
        return self._retrying > 0

    @contextlib.contextmanager
    def retrying(self) -> Iterator[None]:
        """Mark the block as a stage that may be retried.

        The copies in ``rollbacks`` are dropped once no such block is open.
        """
        self._retrying += 1
        try:
            yield
        finally:
            self._retrying -= 1
            if not self._retrying:
                self.rollbacks.clear()
