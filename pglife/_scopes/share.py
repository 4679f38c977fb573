"""The result of a stage with ``share=True``."""

import io
import pickle
from typing import Any

import torch

from pglife._control.job import Job, Scope
from pglife._errors import UsageError
from pglife._store import blobs
from pglife._text import one_line, shown


def publish(job: Job, scope: Scope, value: object) -> list[str]:
    """Returns the keys that the value takes."""
    buffer = io.BytesIO()
    try:
        torch.save(value, buffer, pickle_protocol=pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        raise UsageError(
            f"stage {shown(scope.name)} has share=True, but its result, a {type(value).__name__}, "
            f"cannot be pickled: {one_line(str(error))}. Return plain data, such as a state dict."
        ) from error
    with job.reaching_store():
        return blobs.write(job.store, f"{scope.key}/share", buffer.getbuffer())


def fetch(job: Job, scope: Scope) -> tuple[bytes, list[str]]:
    with job.reaching_store():
        return blobs.read(job.store, f"{scope.key}/share")


def unpack(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)
