"""Waits for devices to finish their queues, in a way that can be given up."""

import contextlib
import functools
import time
from collections.abc import Collection, Iterable

import torch

from pglife._os.threads import ThreadCall
from pglife._torch.adapters.base import Adapter
from pglife._torch.following.lanes import Lane


def devices_of(lanes: Iterable[Lane]) -> list[torch.device]:
    """Return each accelerator that the lanes use, once."""
    return list(dict.fromkeys(lane.device for lane in lanes if lane.device is not None))


class Draining:
    """Synchronizes the devices on a thread. That cannot be interrupted, but can be left behind."""

    def __init__(self, devices: Collection[torch.device], *, every_stream: bool = True) -> None:
        """Without ``every_stream``, it only looks at each device's current stream."""
        self._devices = devices
        self._call = ThreadCall("drain", functools.partial(_drain, devices), forwards_errors=False)
        if every_stream:
            # Python 3.12 starts no thread in an exit handler.
            with contextlib.suppress(RuntimeError):
                self._call.start()

    def has_drained(self, within: float) -> bool:
        """Wait up to ``within`` seconds, and return whether every stream is known to be done."""
        return self._call.wait(within)

    def has_drained_as_far_as_seen(self, within: float) -> bool:
        """Do as ``has_drained`` does, but go by the current streams if there is no thread."""
        if self._call.thread is not None:
            return self.has_drained(within)
        time.sleep(within)
        with contextlib.suppress(RuntimeError):
            return all(torch.accelerator.current_stream(each).query() for each in self._devices)
        return True

    def __enter__(self) -> "Draining":
        return self

    def __exit__(self, *_: object) -> None:
        self._call.let_go()


def _drain(devices: Collection[torch.device]) -> None:
    with contextlib.suppress(RuntimeError):  # A device that has an error runs nothing more.
        for device in devices:
            torch.accelerator.set_device_index(device)
            Adapter.drain(device)
