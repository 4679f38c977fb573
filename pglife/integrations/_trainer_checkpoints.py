"""Finds the checkpoint that a killed Hugging Face ``Trainer`` has left half written.

The ``Trainer`` writes into ``checkpoint-N`` itself, and resumes from the highest N whatever is in
it. The first rank writes ``trainer_state.json`` last, and each other rank its random state. No rank
waits for another, so a checkpoint is whole only if all of those files are.
"""

import json
import logging
import re
import shutil
import zipfile
from pathlib import Path
from typing import Any

logger = logging.getLogger("pglife")

_NAME = re.compile(r"checkpoint-(\d+)")
# This entry of `stateful_callbacks` says which files to expect. The trainer warns of an entry that
# has no callback's name.
_NOTE = "StopTogether"


def note_random_states(state: Any, count: int) -> None:
    """Have the trainer's next checkpoints say how many ranks write a random state into them."""
    state.stateful_callbacks[_NOTE] = {"random_states": count}


def set_aside_unfinished(folder: str, *, keeps_one: bool) -> None:
    """Move the newest checkpoint out of the trainer's sight, if it is half written.

    ``keeps_one`` means that the trainer deletes each checkpoint as it finishes the next.
    """
    found = (each for each in Path(folder).glob("checkpoint-*") if each.is_dir())
    numbered = {int(match[1]): each for each in found if (match := _NAME.fullmatch(each.name))}
    if not numbered:
        return
    *older, newest = (numbered[step] for step in sorted(numbered))
    missing = _missing_random_states(newest)
    if missing == []:
        return
    can_go_back = _missing_random_states(older[-1]) == [] if older else not keeps_one
    if missing and not can_go_back:
        # All the training is worth more than an exact resume. A torn file would fail to load.
        for each in missing:
            each.unlink(missing_ok=True)
        message = "pglife: %s lacks %s, so a run that goes on from it draws other random numbers."
        logger.warning(message, newest, missing[0].name)
        return
    aside = _aside(newest)
    shutil.rmtree(aside, ignore_errors=True)
    shutil.move(newest, aside)
    logger.warning("pglife: %s was only half written, and is now %s.", newest, aside.name)


def discard_unfinished(folder: str, step: int) -> None:
    """Delete what was set aside of a checkpoint that the trainer has now written again."""
    shutil.rmtree(_aside(Path(folder, f"checkpoint-{step}")), ignore_errors=True)


def _aside(checkpoint: Path) -> Path:
    return checkpoint.with_name(f"unfinished-{checkpoint.name}")


def _missing_random_states(checkpoint: Path) -> list[Path] | None:
    """Return the random states that are missing or torn, or None if the trainer's own state is."""
    try:
        state = json.loads((checkpoint / "trainer_state.json").read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    count = (state.get("stateful_callbacks") or {}).get(_NOTE, {}).get("random_states", 0)
    expected = (checkpoint / f"rng_state_{rank}.pth" for rank in range(count))
    return [each for each in expected if not zipfile.is_zipfile(each)]
