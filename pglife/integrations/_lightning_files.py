"""Where Lightning's checkpoint goes at a stop, and how each of its checkpoints is written whole."""

import functools
import logging
import os
import shutil
import time
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import fsspec  # type: ignore[import-untyped]

logger = logging.getLogger("pglife")
_TICK = 0.01  # seconds
_MOST_TICKS = 300


def path_at_a_stop(trainer: Any) -> str:
    """Return a path that ``fit(ckpt_path="last")`` finds, if there is a ``ModelCheckpoint``."""
    for each in trainer.checkpoint_callbacks:
        if hasattr(each, "CHECKPOINT_NAME_LAST"):
            name = f"{each.CHECKPOINT_NAME_LAST}-stopped{each.FILE_EXTENSION}"
            return os.path.join(each.dirpath, name)
    return os.path.join(trainer.default_root_dir, "last-stopped.ckpt")


def make_newest(path: str) -> None:
    """Date a local checkpoint after all others in its folder, so that ``"last"`` finds it."""
    if not os.path.exists(path):
        return
    own = Path(path)
    others = max(each.lstat().st_mtime for each in [own, *own.parent.iterdir()])
    for _ in range(_MOST_TICKS):  # A file system's clock may count in whole seconds.
        os.utime(own)
        if own.stat().st_mtime > others + _TICK:
            return
        time.sleep(_TICK)


def warn_of_unused_checkpoint(trainer: Any) -> None:
    """Warn if the fit starts from nothing, although an earlier one was stopped in its folder."""
    if trainer.ckpt_path or trainer.global_step or not trainer.is_global_zero:
        return
    path = path_at_a_stop(trainer)
    file_system, place = fsspec.core.url_to_fs(path)
    if file_system.exists(place):
        message = (
            "pglife: the trainer starts anew. To go on from the stop, give fit() ckpt_path=%r."
        )
        logger.warning(message, path)


def write_whole_files(trainer: Any) -> None:
    """Have the trainer write each checkpoint beside its place, and then rename it.

    Lightning writes to the temporary folder and moves the file from there. Across file systems that
    is a copy over the checkpoint before, so a kill during it loses both. This stays in place after
    the fit, since a thread may still be saving.
    """
    plugin = trainer.strategy.checkpoint_io
    plugin = getattr(
        plugin, "checkpoint_io", plugin
    )  # AsyncCheckpointIO wraps the one that writes.
    if type(plugin).__name__ == "TorchCheckpointIO" and "save_checkpoint" not in vars(plugin):
        plugin.save_checkpoint = functools.partial(_save_and_rename, plugin.save_checkpoint)


def _save_and_rename(
    save: Callable[..., None], checkpoint: Any, path: Any, *args: Any, **kwargs: Any
) -> None:
    path = os.fspath(path)
    if "://" in path:  # An object store shows a file only once it is whole.
        save(checkpoint, path, *args, **kwargs)
        return
    # Lightning looks for checkpoints by parts of their names, so this name has none of them.
    folder, name = os.path.split(os.path.expanduser(path))
    draft = os.path.join(folder, f".unfinished-{zlib.crc32(os.fsencode(name)):08x}")
    save(checkpoint, draft, *args, **kwargs)
    shutil.move(draft, os.path.join(folder, name))
