"""Finds out which tensors an abort spoils, by comparing each before and after.

While the queue is stuck, the device's memory holds only sound values, and another stream can read
them. Whatever differs once the queue has run was written behind the aborted operation.
"""

import threading
import time
from collections.abc import Callable, Collection, Iterable

import torch

from pglife._os import threads
from pglife._torch.aborts import garbage, samples

_SMALL = 1 << 20  # bytes


class Quarantine:
    """One thread takes it through ``enclose``, ``read`` and ``decide``."""

    def __init__(
        self,
        devices: Collection[torch.device],
        await_verdict: Callable[[], None],
        error: Callable[[], Exception],
    ) -> None:
        self._devices = devices
        self._await_verdict = await_verdict
        self._error = error
        self._suspects: list[tuple[torch.Tensor, garbage.Mark]] = []
        self._before: dict[object, int] = {}  # checksums, by the place of each suspect
        self._trainable: list[tuple[torch.Tensor, torch.Tensor | None]] = []  # and its gradient
        self.has_garbage = False

    def enclose(self) -> bool:
        """Make every use of a live tensor wait for the verdict. Gives whether any was new."""
        before = len(self._suspects)
        for tensor in samples.live_tensors(self._devices):
            if not garbage.is_marked(tensor):
                mark = garbage.mark(tensor, self._await_verdict, self._error)
                self._suspects.append((tensor, mark))
        return len(self._suspects) > before

    def read(self, within: float) -> None:
        """Before the abort. A tensor that cannot be read in that time will count as changed."""
        done = threading.Event()
        suspects = sorted((tensor for tensor, _ in self._suspects), key=_reading_order)
        found: dict[object, int] = {}
        deadline = time.monotonic() + within

        def take_checksums() -> None:
            try:
                for device in self._devices:
                    samples.use_idle_stream(device)
                _add_checksums(found, suspects, lambda: time.monotonic() < deadline)
            except RuntimeError:
                pass  # the device has an error
            finally:
                done.set()

        # The driver may make these copies wait for the stuck queue after all.
        thread = threads.in_background("sample", take_checksums)
        done.wait(within)
        self._before = dict(found)
        threads.let_go(thread, done.is_set())

    def lift(self) -> None:
        """In place of ``read`` and ``decide``, where no work turned out to be stuck."""
        suspects, self._suspects = self._suspects, []
        for tensor, _ in suspects:
            garbage.clear(tensor)

    def decide(self) -> None:
        """Once the released work has run."""
        suspects, self._suspects = self._suspects, []
        known = [each for each, _ in suspects if samples.place_of(each) in self._before]
        after: dict[object, int] = {}
        _add_checksums(after, known, lambda: True)
        for tensor, mark in suspects:
            place = samples.place_of(tensor)
            if place in after and after[place] == self._before[place]:
                garbage.clear(tensor)
            else:
                mark.content = samples.sample(tensor)
                self.has_garbage = True
        sound = {id(tensor) for tensor, _ in suspects if not garbage.is_marked(tensor)}
        with torch._C.DisableTorchFunctionSubclass():
            for tensor, _ in suspects:
                if tensor.is_leaf and tensor.requires_grad:
                    gradient = tensor.grad
                    self._trainable.append((tensor, gradient if id(gradient) in sound else None))
        self._before = {}

    def discard_lost_step(self) -> None:
        """Drop unsound gradients, and reset scalers. Call it when no backward is running.

        A backward adds to a gradient, or makes a new one, where no mark can stop it.
        """
        with torch._C.DisableTorchFunctionSubclass():
            for tensor, sound_gradient in self._trainable:
                if tensor.grad is not sound_gradient:
                    tensor.grad = None
        self._trainable = []
        if self.has_garbage:
            _abandon_scaled_steps()


def _abandon_scaled_steps() -> None:
    """A GradScaler that is between ``unscale_`` and ``update`` would go on with the lost step.

    It would skip the next unscaling, and read its old check for infinities. No ``state_dict``
    holds this state, so loading a checkpoint does not reset it.
    """
    for scaler in samples.live(torch.amp.GradScaler):
        getattr(scaler, "_per_optimizer_states", {}).clear()


def _reading_order(tensor: torch.Tensor) -> tuple[bool, bool, int]:
    """Small tensors are read first, and then frozen weights, which have probably not changed."""
    size = samples.size_of(tensor)
    is_frozen = isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad
    return size > _SMALL, not is_frozen, size


def _add_checksums(
    found: dict[object, int], tensors: Iterable[torch.Tensor], may_go_on: Callable[[], bool]
) -> None:
    for tensor in tensors:
        place = samples.place_of(tensor)
        if place not in found and (checksum := samples.checksum(tensor, may_go_on)) is not None:
            found[place] = checksum
