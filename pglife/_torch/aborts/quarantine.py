"""Finds out which tensors an abort spoils, by comparing each before and after.

While the queue is stuck, the device's memory holds only sound values, and another stream can read
them. Whatever differs once the queue has run was written behind the aborted operation.
"""

import contextlib
import time
from collections.abc import Callable, Collection, Iterable

import torch

from pglife._os.threads import ThreadCall
from pglife._torch.aborts import garbage, samples

_SMALL = 1 << 20  # bytes
_MOST_CHASES = 10


class Quarantine:
    """The tensors that one abort may spoil.

    One thread calls ``enclose`` and ``read``, perhaps several times, and then ``decide``.
    """

    def __init__(
        self,
        devices: Collection[torch.device],
        await_checksums: Callable[[], None],
        error: Callable[[], Exception],
    ) -> None:
        self._devices = devices
        self._await_checksums = await_checksums
        self._error = error
        self._suspects: list[tuple[torch.Tensor, garbage.Taint]] = []
        self._before: dict[object, int] = {}  # checksums, by the region of each suspect
        # Each trainable tensor is paired with its gradient, if that is sound.
        self._trainable: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        self.has_garbage = False

    def enclose(self) -> bool:
        """Make every use of a live tensor wait until it is known whether the abort has changed it.

        Return whether any tensor was new to the quarantine.
        """
        if not self._enclose_among(samples.live(torch.Tensor)):
            return False
        # Listing takes so long that a running thread has made more. Those are quick to list.
        for _ in range(_MOST_CHASES):
            if not self._enclose_among(samples.young(torch.Tensor)):
                break
        return True

    def _enclose_among(self, tensors: list[torch.Tensor]) -> bool:
        before = len(self._suspects)
        for tensor in samples.reachable_from(self._devices, tensors):
            if not garbage.is_tainted(tensor):
                taint = garbage.taint(tensor, self._await_checksums, self._error)
                self._suspects.append((tensor, taint))
        return len(self._suspects) > before

    def read(self, within: float) -> None:
        """Take the checksum of each tensor that has none yet, before the abort.

        A tensor that cannot be read within that many seconds will count as changed.
        """
        if within <= 0:
            return
        suspects = sorted((tensor for tensor, _ in self._suspects), key=_reading_order)
        found = dict(self._before)
        deadline = time.monotonic() + within

        def take_checksums() -> None:
            with contextlib.suppress(RuntimeError):  # The device has an error.
                for device in self._devices:
                    samples.use_idle_stream(device)
                _add_checksums(found, suspects, lambda: time.monotonic() < deadline)

        # The driver may make these copies wait for the stuck queue after all.
        call = ThreadCall("sample", take_checksums, forwards_errors=False)
        call.start_or_run()
        call.join(within)
        self._before = dict(found)
        call.let_go()

    def lift(self) -> None:
        """Make every tensor ordinary again, in place of ``read`` and ``decide``.

        Call this if no work was stuck after all.
        """
        suspects, self._suspects = self._suspects, []
        for tensor, _ in suspects:
            garbage.clear(tensor)

    def decide(self) -> None:
        """Clear the tensors that have not changed. Call it once the released work has run."""
        suspects, self._suspects = self._suspects, []
        known = [each for each, _ in suspects if samples.region_of(each) in self._before]
        after: dict[object, int] = {}
        _add_checksums(after, known, lambda: True)
        for tensor, taint in suspects:
            region = samples.region_of(tensor)
            if region in after and after[region] == self._before[region]:
                garbage.clear(tensor)
            else:
                taint.content = samples.sample(tensor)
                self.has_garbage = True
        sound = {id(tensor) for tensor, _ in suspects if not garbage.is_tainted(tensor)}
        with torch._C.DisableTorchFunctionSubclass():
            for tensor, _ in suspects:
                if tensor.is_leaf and tensor.requires_grad:
                    gradient = tensor.grad
                    self._trainable.append((tensor, gradient if id(gradient) in sound else None))
        self._before = {}

    def discard_lost_step(self) -> None:
        """Drop unsound gradients, and reset scalers. Call it when no backward is running.

        A backward adds to a gradient, or makes a new one, where no taint can stop it.
        """
        with torch._C.DisableTorchFunctionSubclass():
            for tensor, sound_gradient in self._trainable:
                if tensor.grad is not sound_gradient:
                    tensor.grad = None
        self._trainable = []
        if self.has_garbage:
            _abandon_scaled_steps()


def _abandon_scaled_steps() -> None:
    """Reset each GradScaler, which between ``unscale_`` and ``update`` is still in the lost step.

    It would skip the next unscaling, and read its old check for infinities. No ``state_dict``
    holds this state, so loading a checkpoint does not reset it.
    """
    for scaler in samples.live(torch.amp.GradScaler):
        getattr(scaler, "_per_optimizer_states", {}).clear()


def _reading_order(tensor: torch.Tensor) -> tuple[bool, bool, int]:
    """Return a sort key that puts small tensors first, and then frozen weights.

    Frozen weights have probably not changed.
    """
    size = samples.size_of(tensor)
    is_frozen = isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad
    return size > _SMALL, not is_frozen, size


def _add_checksums(
    found: dict[object, int], tensors: Iterable[torch.Tensor], may_go_on: Callable[[], bool]
) -> None:
    """Add to ``found`` the checksum of each tensor that can be read while ``may_go_on`` holds."""
    for tensor in tensors:
        region = samples.region_of(tensor)
        if region not in found and (checksum := samples.checksum(tensor, may_go_on)) is not None:
            found[region] = checksum
