"""Finds the checkpoint that a killed Hugging Face ``Trainer`` has left half written.

The ``Trainer`` writes into ``checkpoint-N`` itself, and resumes from the highest N whatever is in
it. The first rank writes ``trainer_state.json`` last, once the callback has made it wait for the
others' files. So a checkpoint is whole only if that file is.
"""

import json
import logging
import re
import shutil
from pathlib import Path

logger = logging.getLogger("pglife")

_NAME = re.compile(r"checkpoint-(\d+)")


def set_aside_unfinished(folder: str) -> None:
    """Move the newest checkpoint out of the trainer's sight, if it is half written."""
    found = (each for each in Path(folder).glob("checkpoint-*") if each.is_dir())
    numbered = {int(match[1]): each for each in found if (match := _NAME.fullmatch(each.name))}
    if not numbered or _is_whole(newest := numbered[max(numbered)]):
        return
    aside = _aside(newest)
    shutil.rmtree(aside, ignore_errors=True)
    shutil.move(newest, aside)
    logger.warning("pglife: %s was only half written, and is now %s.", newest, aside.name)


def discard_unfinished(folder: str, step: int) -> None:
    """Delete what was set aside of a checkpoint that the trainer has now written again."""
    shutil.rmtree(_aside(Path(folder, f"checkpoint-{step}")), ignore_errors=True)


def has_only_model(checkpoint: str) -> bool:
    """Return whether the checkpoint was written with ``save_only_model``."""
    return not any(Path(checkpoint).glob("rng_state*.pth"))


def _aside(checkpoint: Path) -> Path:
    return checkpoint.with_name(f"unfinished-{checkpoint.name}")


def _is_whole(checkpoint: Path) -> bool:
    try:
        json.loads((checkpoint / "trainer_state.json").read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    return True
