"""The job's store in the shape that torch's process groups take."""

from collections.abc import Callable, MutableSet, Sequence
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from pglife._core import ops
from pglife._store.connection import Address
from pglife._text import duration


class GroupStore(dist.Store):
    """A ``dist.Store`` under a prefix, which notes its keys in ``written`` for deletion.

    ``call`` runs requests. ``await_key(key, seconds)`` gives a key's value, or None when the time
    has passed. It raises if a failure ends the wait.
    """

    timeout: timedelta

    def __init__(
        self,
        call: Callable[..., list[Any]],
        prefix: str,
        await_key: Callable[[str, float], bytes | None],
        timeout: float,
        written: MutableSet[str],
    ) -> None:
        super().__init__()
        self._call = call
        self._prefix = prefix
        self._wait = await_key
        self.set_timeout(timedelta(seconds=timeout))
        self._written = written

    def _ask(self, request: ops.Op) -> Any:
        return self._call(request)[0]

    def _await_key(self, key: str, seconds: float) -> bytes:
        if (value := self._wait(key, seconds)) is None:
            raise dist.DistStoreError(f"timed out after {duration(seconds)} on key {key}")
        return value

    def _note_written(self, key: str) -> str:
        """Note the key for later deletion, and return it with its prefix."""
        self._written.add(self._prefix + key)
        return self._prefix + key

    def set(self, key: str, value: str | bytes) -> None:
        self._call(ops.put(self._note_written(key), _bytes(value)))

    def append(self, key: str, value: str | bytes) -> None:
        self._call(ops.append(self._note_written(key), _bytes(value)))

    def add(self, key: str, value: int) -> int:
        return int(self._ask(ops.add(self._note_written(key), value)))

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        request = ops.swap(self._note_written(key), _bytes(expected), _bytes(desired))
        return bytes(self._ask(request))

    def get(self, key: str) -> bytes:
        value = self._ask(ops.peek(self._prefix + key))
        if value is None:
            return self._await_key(self._prefix + key, self.timeout.total_seconds())
        return bytes(value)

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        for key in keys:
            self._await_key(self._prefix + key, (timeout or self.timeout).total_seconds())

    def check(self, keys: Sequence[str]) -> bool:
        return None not in self._call(*(ops.peek(self._prefix + key) for key in keys))

    def delete_key(self, key: str) -> bool:
        return bool(self._ask(ops.delete(self._prefix + key)))

    def num_keys(self) -> int:
        return int(self._ask(ops.count_keys()))

    def clone(self) -> "GroupStore":
        return self


def _bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else value


def native_client(address: Address, timeout: float) -> dist.Store:
    """Return torch's own client, for backends whose threads use the store without the GIL."""
    client = dist.TCPStore(*address, wait_for_workers=False, timeout=timedelta(seconds=60))
    # torch takes 0 ms to mean for ever.
    client.set_timeout(timedelta(seconds=max(timeout, 0.001)))
    return client
