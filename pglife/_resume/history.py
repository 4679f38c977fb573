"""What a process knows of its run's records, and what it says about them."""

import itertools
import logging
import time
from collections.abc import Mapping
from pathlib import Path

from pglife._core.scope import Plan
from pglife._diagnostics.handlers import Ignoring
from pglife._errors import ResumeError
from pglife._resume import records
from pglife._resume.records import Key, Record, shown_path
from pglife._text import duration, shown

logger = logging.getLogger("pglife")

_COMPARED = 50  # records, to find the one that is most like a call that has none


class History:
    def __init__(self) -> None:
        # Of every call and record so far, so that a call made twice has two keys.
        self.digest = ""
        self._unused: dict[tuple[Path, str], dict[str, Path]] = {}  # from earlier runs, by home
        self._explained = ""  # the history of the last call that had no record

    def explain(
        self,
        folder: Path,
        key: Key,
        plan: Plan,
        notes: Mapping[str, str],
        found: tuple[Path, Record] | None,
    ) -> None:
        """Log one line on what becomes of this call. A map has one line for all that it skips."""
        if (folder, key.slug) not in self._unused:
            earlier = sorted(records.all_in(folder, key.slug), key=lambda p: p.stat().st_mtime)
            self._unused[folder, key.slug] = {path.parent.name: path for path in earlier}
        unused, stage = self._unused[folder, key.slug], shown(plan.name)
        unused.pop(key.home, None)
        if found:
            changes = _changes(found[1], notes)
            is_usual = plan.is_item and found[1].state == records.FINISHED and not changes
            level = logging.INFO if is_usual else logging.WARNING
            logger.log(level, "pglife: stage %s %s%s", stage, _outcome(*found), changes)
        elif differences := self._nearest(key, unused, is_item=plan.is_item):
            message = "pglife: stage %s runs from its start, because its record in %s is for %s."
            logger.warning(message, stage, shown_path(folder), " and ".join(differences))
        else:
            logger.info("pglife: stage %s has no record in %s yet.", stage, shown_path(folder))

    def _nearest(self, key: Key, unused: Mapping[str, Path], *, is_item: bool) -> list[str]:
        """Of a map's items, only the first that a rank misses looks, and for its own record."""
        if is_item and self._explained == key.history:
            return []
        self._explained, found = key.history, []
        for path in itertools.islice(unused.values(), _COMPARED):
            if records.is_from_later(path):
                records.read(path)  # which raises: it may be this call's, under another kind of key
            with Ignoring(ResumeError, OSError):
                other = records.read(path).key
                is_same = (other.arguments, other.position) == (key.arguments, key.position)
                if other.stage == key.stage and (is_same or not is_item):
                    found.append(key.differences(other))
        return min(found, key=len, default=[])


def _outcome(path: Path, record: Record) -> str:
    when = f"{duration(max(0, time.time() - record.written))} ago ({shown_path(path)})"
    return {
        records.FINISHED: f"is skipped, because it finished {when}.",
        records.ENDED: f"skips its loop, which ended {when}.",
        records.PROGRESS: f"goes on from step {step_of(record)}, saved {when}.",
    }[record.state]


def _changes(record: Record, notes: Mapping[str, str]) -> str:
    changes = [
        "its source has changed"
        if name == "source"
        else f"{shown(name.removeprefix('argument '))} began with other values"
        for name, digest in notes.items()
        if digest != record.notes.get(name, digest)
    ]
    remedy = "if that matters, change the stage's `version`."
    return f" But {' and '.join(changes)}: {remedy}" if changes else ""


def step_of(record: Record) -> str:
    return ", inner step ".join(map(str, record.step))
