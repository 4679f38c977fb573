"""``pglife.load``, which reads a record outside any job."""

import os
from collections.abc import Mapping
from typing import Any

from pglife._errors import UsageError
from pglife._resume import listing
from pglife._resume.loading.contents import Contents
from pglife._text import shown


def load(
    folder: str | os.PathLike[str], stage: str, *, record: str | os.PathLike[str] | None = None
) -> Mapping[str, Any]:
    """Return a record's ``"result"``, and the state dict of each kept object by its name.

    This needs no process group, and writes nothing. Tensors are on the CPU, with their shards
    joined. A value is read and checked when it is first indexed, so ``load(...)["model"]`` reads no
    optimizer. A model or an optimizer in the result comes as its state dict too. A value that
    differs between ranks has a name for each of them, such as ``"total@1"``.

    ``record`` is a name that ``pglife status`` shows, a prefix of one, or a path. The default is
    the stage's newest record. Records hold pickles, so load only from a folder that you trust.
    """
    if not isinstance(stage, str):
        raise UsageError(f"stage={shown(stage)} is no name. Give the stage's, such as 'train'.")
    if not isinstance(record, str | os.PathLike | None):
        raise UsageError(
            f"record={shown(record)} is no name of a record. Give one that `pglife status` shows, "
            "such as 'progress-4'."
        )
    name = None if record is None else os.fspath(record)
    return Contents(listing.existing_folder(folder, "folder"), stage, name)
