"""Small files by which this user's processes on one host find each other."""

import os
import stat
import tempfile
from pathlib import Path

from pglife._errors import UsageError
from pglife._text import shown


def private_directory() -> Path:
    """Return a folder that only this user can read, and make it if it is missing.

    It ignores TMPDIR, which launchers and shells set differently for processes that must meet.
    """
    base = "/tmp" if os.access("/tmp", os.W_OK) else tempfile.gettempdir()
    path = Path(base, f"pglife-{os.getuid()}")
    path.mkdir(mode=0o700, exist_ok=True)
    found = path.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise UsageError(
            f"{shown(str(path))} is not a folder private to this user, so pglife cannot trust "
            "the addresses in it. Remove it."
        )
    return path


def write_whole(path: Path, data: bytes, mode: int = 0o600) -> None:
    """Write a file so that a reader finds the old one or the new one, and never a part."""
    scratch = path.with_name(f".{path.name}.{os.urandom(4).hex()}")
    try:
        with open(scratch, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)
