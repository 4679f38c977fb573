"""``pglife records export``, which writes ordinary state dicts to a file for ``torch.load``."""

import contextlib
import os
import pickle
from collections.abc import Sequence
from typing import Any

import torch

from pglife._cli import folder as status
from pglife._errors import UsageError
from pglife._resume.loading import contents
from pglife._resume.records import shown_path
from pglife._storage.location import Location
from pglife._storage.parsing import location_of
from pglife._text import one_line, shown


def run(
    folder: Location,
    stage: str,
    names: Sequence[str],
    *,
    record: str | None,
    output: str,
    overwrites: bool,
) -> int:
    """Write one name's value as it is, or a dict of several, and return the exit code."""
    file = _file_at(output)
    if file.name.lower().endswith((".safetensors", ".onnx", ".gguf", ".npz", ".json")):
        raise UsageError(
            f"{shown_path(file)} is named like a file of another format, and this writes one for "
            "torch.load. Give --output a name that ends in .pt."
        )
    _require_free(file, overwrites=overwrites)
    found = contents.Contents(folder, stage, record)
    try:
        values = found.read(names) if names else found.read_all()
    except KeyError as error:
        raise UsageError(error.args[0]) from None
    left_out = [] if names else [e for e in found if e not in values and f"{e}@0" not in values]
    if not values:
        found.read(left_out)  # If there are any, this raises the reason why.
        raise UsageError(f"{found.name} holds no result and no object. Give another --record.")
    _require_free(file, overwrites=overwrites)  # The reading may have taken minutes.
    try:
        _write(values[names[0]] if len(names) == 1 else values, file)
    except (OSError, RuntimeError, pickle.PicklingError) as error:
        cause = one_line(getattr(error, "strerror", None) or str(error)).rstrip(".")
        raise UsageError(
            f"cannot write {shown_path(file)}: {cause}. Give --output another place."
        ) from None
    listed = one_line(", ".join(values), 400)
    print(f"Wrote {listed} of {found.title} to {shown_path(file)} ({status.size_of(file.size())}).")
    if left_out:
        print(f"It lacks {shown(left_out)}, which refer to objects that the record does not hold.")
    if file.local and (needed := torch.serialization.get_unsafe_globals_in_checkpoint(file.local)):
        print(f"It names {shown(sorted(needed))}, so torch.load needs weights_only=False.")
    return 0


def _file_at(output: str) -> Location:
    """Return the file's location, as a name in the folder that holds it."""
    place = location_of(output, "--output")
    if place.local:
        return place.absolute()
    url, mark, query = place.address.partition("?")
    above, _, name = url.rstrip("/").rpartition("/")
    return (
        location_of((above + "/" if above.endswith(":/") else above) + mark + query, "--output")
        / name
    )


def _require_free(file: Location, *, overwrites: bool) -> None:
    if file.is_folder():
        raise UsageError(f"{shown_path(file)} is a folder. Give --output the name of a file.")
    if not overwrites and file.name in file.parent.names():
        raise UsageError(f"{shown_path(file)} exists. Give --output another name, or add --force.")


def _write(value: Any, file: Location) -> None:
    """Write the file. A local one gets its name last, so a failure leaves an older one whole."""

    def save(target: Location) -> None:
        with target.writing() as stream:
            torch.save(value, stream)

    file.parent.make()
    draft = file.parent / f".{file.name}.pglife-{os.urandom(4).hex()}" if file.local else file
    try:
        draft.retrying(lambda: save(draft))
        if file.local:
            os.replace(draft.path, file.path)
    except BaseException:
        with contextlib.suppress(OSError):
            draft.remove()
        raise
