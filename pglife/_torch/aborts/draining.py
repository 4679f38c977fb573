"""Waiting for devices to finish their queues, in a way that can be given up."""

import contextlib
import threading
import time
from collections.abc import Collection, Iterable

import torch

from pglife._os import threads
from pglife._os.threads import Thread
from pglife._torch.adapters.base import Adapter
from pglife._torch.following.lanes import Lane


def devices_of(lanes: Iterable[Lane]) -> list[torch.device]:
    return list(dict.fromkeys(lane.device for lane in lanes if lane.device is not None))


class Draining:
    """Synchronizes the devices on a thread. That cannot be interrupted, but can be left behind."""

    def __init__(self, devices: Collection[torch.device], *, every_stream: bool = True) -> None:
        """Without ``every_stream``, it only looks at each device's current stream."""
        self._devices = devices
        self._done = threading.Event()
        self._thread: Thread | None = None
        if every_stream:
            with contextlib.suppress(
                RuntimeError
            ):  # Python 3.12 starts no thread in an exit handler
                self._thread = Thread("drain", self._run)

    def _run(self) -> None:
        with contextlib.suppress(RuntimeError):  # a device that has an error runs nothing more
            for device in self._devices:
                torch.accelerator.set_device_index(device)
                Adapter.drain(device)
        self._done.set()

    def has_drained(self, within: float) -> bool:
        """Whether every stream is known to have finished. Waits this long for that."""
        return self._done.wait(within)

    def has_drained_as_far_as_seen(self, within: float) -> bool:
        if self._thread is not None:
            return self.has_drained(within)
        time.sleep(within)
        with contextlib.suppress(RuntimeError):
            return all(torch.accelerator.current_stream(each).query() for each in self._devices)
        return True

    def __enter__(self) -> "Draining":
        return self

    def __exit__(self, *_: object) -> None:
        threads.let_go(self._thread, self._done.is_set())
