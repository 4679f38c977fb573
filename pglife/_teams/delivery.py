"""Carries each part's result to every rank, and sends its tensors without pickling their data."""

import json
from collections.abc import Callable
from typing import Any

import torch

from pglife._core.job import Job
from pglife._core.scope import Scope
from pglife._errors import UsageError
from pglife._teams.bridge import Bridge
from pglife._text import one_line
from pglife._torch import parcels
from pglife._torch.adapters.choice import FALLBACK
from pglife._torch.parcels import Parcel

_CHUNK = 2**25  # bytes, so that a timeout bounds a stall and not a value's size


def packed(value: object, what: str) -> Parcel:
    """Pack a result to be sent. ``what`` says why it is sent, for the error if it cannot be."""
    try:
        return parcels.pack(value)
    except Exception as error:
        raise UsageError(
            f"{what}, but its result, a {type(value).__name__}, cannot be pickled: "
            f"{one_line(str(error))}. Return plain data, such as a full state dict."
        ) from error


class Delivery:
    """This is the core's ``Delivery`` port.

    Once it has delivered, ``values`` has each part's result, by the job rank of the part's first
    member.
    """

    def __init__(self, job: Job, value: object, pack: Callable[[object], Parcel]) -> None:
        self._job = job
        self._pack = pack
        self._parcel: Parcel | None = None
        self.values: dict[int, Any] = {job.rank: value}

    def pack(self) -> None:
        self._parcel = self._pack(self.values[self._job.rank])

    def deliver(self, scope: Scope, /, *, is_wanted: bool) -> None:
        """Broadcast each part's result in turn. Unless it ``is_wanted``, this rank unpacks none."""
        job = self._job
        plan = scope.plan
        bridge = Bridge(scope, "shared", plan.ranks, FALLBACK, max(plan.timeout, job.grace))
        for source in plan.firsts:
            if source == job.rank:
                assert self._parcel
                _send(bridge, source, self._parcel)
                self._parcel = None
            else:
                parcel = _receive(bridge, source)
                self.values[source] = parcels.unpack(parcel) if is_wanted else None


def _send(bridge: Bridge, source: int, parcel: Parcel) -> None:
    """Broadcast the sizes of a parcel's buffers, and then the buffers."""
    storages = [len(each) for each in parcel.storages]
    arrays = [len(each) for each in parcel.arrays]
    bridge.pass_bytes(json.dumps([len(parcel.pickled), storages, arrays]).encode(), source)
    _pass_buffers(bridge, source, parcel)


def _receive(bridge: Bridge, source: int) -> Parcel:
    length, storages, arrays = json.loads(bridge.pass_bytes(b"", source))
    empty = [torch.empty(size, dtype=torch.uint8, device="cpu") for size in storages]
    parcel = Parcel(bytearray(length), empty, list(map(bytearray, arrays)))
    _pass_buffers(bridge, source, parcel)
    return parcel


def _pass_buffers(bridge: Bridge, source: int, parcel: Parcel) -> None:
    """Broadcast a parcel's buffers in chunks, which fills them on every rank but the source."""
    buffers = (
        torch.frombuffer(each, dtype=torch.uint8) for each in (parcel.pickled, *parcel.arrays)
    )
    for flat in (*buffers, *parcel.storages):
        for chunk in flat.split(_CHUNK):
            bridge.start(chunk.cpu(), source).wait()
