"""torch's flight recorder: which collective each group has reached, whoever launched it."""

import os
import pickle
import time
from collections.abc import Sequence
from typing import Any

import attrs
import torch

from pglife._torch.backends import environment
from pglife._torch.groups import Tracked
from pglife._torch.names import native

_SIZE = "TORCH_FR_BUFFER_SIZE"


@attrs.frozen
class Collective:
    group: Tracked
    number: int  # the same on every rank of the group
    op: str
    finished: bool
    thread: int
    age: float
    timeout: float


def recorder_environment() -> dict[str, str]:
    """The recorder is off by default on torch 2.8. A size that the user chose stands."""
    chosen = _SIZE in os.environ or "TORCH_NCCL_TRACE_BUFFER_SIZE" in os.environ
    return {} if chosen else {_SIZE: "2000"}


def start_recorder() -> None:
    """The recorder reads its size on first use."""
    with environment(recorder_environment()):
        native._dump_fr_trace(False, False, True)


def collectives(groups: Sequence[Tracked], *, only_active: bool = False) -> list[Collective]:
    """The recorded collectives of ``groups``, oldest first. Takes 50 ms or more when full."""
    dumps = []
    if any(not each.nccl for each in groups):
        dumps.append(native._dump_fr_trace(True, False, only_active))
    if any(each.nccl for each in groups):
        dumps.append(native._dump_nccl_trace(True, False, only_active))
    # The bytes come from this process's own recorder.
    entries = [entry for dump in dumps for entry in pickle.loads(dump).get("entries", ())]
    return parse(entries, groups, time.time())


def parse(entries: list[dict[str, Any]], groups: Sequence[Tracked], now: float) -> list[Collective]:
    by_name = {each.name: each for each in groups}
    return [
        Collective(
            group=by_name[entry["process_group"][0]],
            number=0 if entry["is_p2p"] else entry["collective_seq_id"],
            op=entry["profiling_name"].rpartition(":")[2].split(" ")[0],
            finished=entry["retired"] or entry["state"] == "completed",
            thread=int(entry.get("thread_id") or 0),
            age=now - entry["time_created_ns"] / 1e9,
            timeout=entry["timeout_ms"] / 1e3,
        )
        for entry in entries
        if entry["process_group"][0] in by_name
    ]


def is_profiling() -> bool:
    """Whether torch's profiler records this thread."""
    return bool(torch.autograd._profiler_enabled())
