"""How ranks check that they have the same thing, with one request each and without waiting.

The first rank to come writes its value to a key. Every later rank gets that value back in place of
its own, and compares the two. Stages, barriers, new groups, models, transfers and ``strict`` all
work this way.
"""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from pglife._core import ops
from pglife._core.job import Job
from pglife._core.ops import Op
from pglife._core.scope import Scope
from pglife._diagnostics import places, report
from pglife._text import from_json

_LONGEST_SHOWN = 2000  # characters of a request


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def first_value(
    job: Job,
    scope: Scope,
    key: str,
    mine: bytes,
    within: float,
    *,
    before: Sequence[Op] = (),
    after: Sequence[Op] = (),
) -> tuple[bytes, list[Any]]:
    """Return the value of the first rank to come, and the replies to ``after``.

    The requests in ``before`` and ``after`` share the round trip. The key goes with the scope.
    """
    scope.written_keys.add(key)
    replies = job.call(*before, ops.claim(key, mine), *after, within=within)
    first, *later = replies[len(before) :]
    return first, later


class Statement:
    """What this rank asks for, such as a stage with its options, and the line that asks."""

    def __init__(self, job: Job, text: str) -> None:
        self._digest = digest_of(text)
        self._side: list[Any] = [job.rank, text[:_LONGEST_SHOWN], *places.here()]
        self.value = json.dumps([self._digest, *self._side]).encode()

    def sides(self, first: bytes) -> Sequence[report.Side]:
        """Return the first rank's side and this one's if they differ, and otherwise nothing."""
        return from_json(first, self._compare, "a rank's request")

    def _compare(self, first: list[Any]) -> Sequence[report.Side]:
        digest, *side = first
        if digest == self._digest:
            return ()
        return report.Side(*side), report.Side(*self._side)


def compare(
    job: Job, scope: Scope, key: str, text: str, within: float, *after: Op
) -> tuple[Sequence[report.Side], list[Any]]:
    """Return both sides if the first rank asked for other than ``text``, and the other replies."""
    statement = Statement(job, text)
    first, replies = first_value(job, scope, key, statement.value, within, after=after)
    return statement.sides(first), replies
