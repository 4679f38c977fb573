"""What a process knows of the calls with ``resume`` that its run has made so far."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from pglife._resume.catalogue import Catalogue
from pglife._resume.state import Rollback

_LATEST = 64  # A record notes what this many earlier stages gave.
_ABSENT = object()


class History:
    """It can be rewound, so that a retry or a resumed step sees what the first try saw."""

    def __init__(self) -> None:
        self.catalogue = Catalogue()
        self.chain = ""  # Format 1 has this digest of all earlier calls in each key.
        self.item = ""  # This tells the item of a map that is running from all others.
        self.attempted: set[str] = set()  # These calls have begun in this process.
        self.rollbacks: dict[str, Rollback] = {}
        self._retrying = 0
        self._counts: dict[str, int] = {}
        self._latest: dict[str, tuple[int, str]] = {}
        self.given: dict[tuple[str, str], bool] = {}
        self.used: dict[str, bool] = {}  # These homes belong to earlier calls of this run.
        self._journal: list[tuple[dict[Any, Any], object, object]] = []

    def _set(self, table: dict[Any, Any], key: object, value: object) -> None:
        self._journal.append((table, key, table.get(key, _ABSENT)))
        table[key] = value

    def mark(self) -> int:
        return len(self._journal)

    def rewind(self, mark: int) -> None:
        while len(self._journal) > mark:
            table, key, value = self._journal.pop()
            if value is _ABSENT:
                del table[key]
            else:
                table[key] = value

    def count_of(self, call: str) -> int:
        return self._counts.get(call, 0)

    def count(self, call: str, number: int) -> None:
        self._set(self._counts, call, number + 1)

    def use(self, home: str) -> None:
        self._set(self.used, home, True)

    def give(self, stage: str, token: str) -> None:
        self._set(self._latest, stage, (len(self._journal), token))
        self._set(self.given, (stage, token), True)

    def latest(self) -> list[tuple[str, str]]:
        """Return what each stage has given last, by its name."""
        ordered = sorted(self._latest.items(), key=lambda each: each[1], reverse=True)
        return [(stage, token) for stage, (_, token) in itertools.islice(ordered, _LATEST)]

    @property
    def may_retry(self) -> bool:
        return self._retrying > 0

    @contextlib.contextmanager
    def retrying(self) -> Iterator[None]:
        """A stage that may be retried is open meanwhile."""
        self._retrying += 1
        try:
            yield
        finally:
            self._retrying -= 1
            if not self._retrying:
                self.rollbacks.clear()
