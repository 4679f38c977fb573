"""Finds out which tensors an abort spoils, by comparing each before and after.

While the queue is stuck, the device's memory holds only sound values, and another stream can read
them. Whatever differs once the queue has run was written behind the aborted operation.
"""

import threading
from collections.abc import Callable, Collection

import torch

from pglife._timing import timing
from pglife._torch import threads
from pglife._torch.aborts import garbage, samples


class Quarantine:
    """One thread takes it through ``enclose``, ``sample`` and ``decide``."""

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
        self._before: dict[int, bytes | None] = {}  # by the id of each suspect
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

    def sample(self) -> None:
        """Before the abort. A tensor that cannot be read now will count as changed."""
        done = threading.Event()
        suspects = list(self._suspects)
        found: dict[int, bytes | None] = {}

        def read(_: object) -> None:
            try:
                for device in self._devices:
                    samples.use_idle_stream(device)
                for tensor, _ in suspects:
                    found[id(tensor)] = samples.sample(tensor)
            except RuntimeError:
                pass  # the device has an error
            finally:
                done.set()

        # The driver may make these copies wait for the stuck queue after all.
        thread = threads.in_background("sample", read, None)
        progress = -1
        while len(found) > progress:
            progress = len(found)
            if done.wait(timing.device_sample):
                break
        self._before = dict(found)
        threads.let_go(thread, done.is_set())

    def lift(self) -> None:
        """In place of ``sample`` and ``decide``, where no work turned out to be stuck."""
        suspects, self._suspects = self._suspects, []
        for tensor, _ in suspects:
            garbage.clear(tensor)

    def decide(self) -> None:
        """Once the released work has run."""
        suspects, self._suspects = self._suspects, []
        for tensor, mark in suspects:
            mark.content = samples.sample(tensor)
            if mark.content is not None and mark.content == self._before.get(id(tensor)):
                garbage.clear(tensor)
            else:
                self.has_garbage = True
        sound = {id(tensor) for tensor, _ in suspects if not garbage.is_marked(tensor)}
        with torch._C.DisableTorchFunctionSubclass():
            for tensor, _ in suspects:
                if tensor.is_leaf and tensor.requires_grad:
                    gradient = tensor.grad
                    self._trainable.append((tensor, gradient if id(gradient) in sound else None))
        self._before = {}

    def drop_gradients(self) -> None:
        """Keep only those that are known to be sound. Call it when no backward is running.

        A backward adds to a gradient, or makes a new one, where no mark can stop it.
        """
        with torch._C.DisableTorchFunctionSubclass():
            for tensor, sound_gradient in self._trainable:
                if tensor.grad is not sound_gradient:
                    tensor.grad = None
        self._trainable = []
