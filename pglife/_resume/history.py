"""What a process knows of its run's records, and what it says about them."""

import contextlib
import itertools
import logging
import time
from collections.abc import Mapping
from pathlib import Path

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

    def explain(
        self, folder: Path, key: Key, notes: Mapping[str, str], found: tuple[Path, Record] | None
    ) -> None:
        """Log one line on what becomes of this call."""
        if (folder, key.slug) not in self._unused:
            earlier = sorted(records.all_in(folder, key.slug), key=lambda p: p.stat().st_mtime)
            self._unused[folder, key.slug] = {path.parent.name: path for path in earlier}
        unused, stage = self._unused[folder, key.slug], shown(key.stage[-1])
        unused.pop(key.home, None)
        if found:
            logger.warning("pglife: stage %s %s", stage, _outcome(*found, notes))
        elif differences := _nearest(key, unused):
            message = "pglife: stage %s runs from its start, because its record in %s is for %s."
            logger.warning(message, stage, shown_path(folder), " and ".join(differences))
        else:
            logger.info("pglife: stage %s has no record in %s yet.", stage, shown_path(folder))


def _nearest(key: Key, unused: Mapping[str, Path]) -> list[str]:
    found = []
    for path in itertools.islice(unused.values(), _COMPARED):
        if records.is_from_later(path):
            records.read(path)  # which raises: it may be this call's, under another kind of key
        with contextlib.suppress(ResumeError, OSError):
            if (other := records.read(path).key).stage == key.stage:
                found.append(key.differences(other))
    return min(found, key=len, default=[])


def _outcome(path: Path, record: Record, notes: Mapping[str, str]) -> str:
    when = f"{duration(max(0, time.time() - record.written))} ago ({shown_path(path)})"
    text = {
        records.FINISHED: f"is skipped, because it finished {when}.",
        records.ENDED: f"skips its loop, which ended {when}.",
        records.PROGRESS: f"goes on from step {step_of(record)}, saved {when}.",
    }[record.state]
    changes = [
        "its source has changed"
        if name == "source"
        else f"{shown(name.removeprefix('argument '))} began with other values"
        for name, digest in notes.items()
        if digest != record.notes.get(name, digest)
    ]
    if changes:
        text += f" But {' and '.join(changes)}: if that matters, change the stage's `version`."
    return text


def step_of(record: Record) -> str:
    return ", inner step ".join(map(str, record.step))
