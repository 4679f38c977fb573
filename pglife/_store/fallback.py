"""The job's store through torch's own client, for a server that pglife's cannot talk to.

torch's client cannot be woken, so a wait polls. A call to a frozen server blocks until it thaws.
"""

import math
import socket
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from pglife._core import keys
from pglife._core.ops import Op, peek
from pglife._core.ports import StoreLost
from pglife._os import handlers
from pglife._store import wire
from pglife._store.adapter import native_client
from pglife._store.client import Store, Watch
from pglife._store.connection import Address, host_in
from pglife._timing import timing


class TorchStore(Store):
    """A ``Store`` that sends every request through one client of torch's."""

    def __init__(self, address: Address) -> None:
        super().__init__(address)
        self._client: Any = None
        self._route = "", ""
        self._connecting = threading.RLock()

    def call(self, *ops: Op, within: float = math.inf) -> list[Any]:
        return self.run([wire.encode(op) for op in ops], within)

    @handlers.deferring
    def run(self, requests: list[wire.Command], within: float = math.inf) -> list[Any]:
        """Run requests that are already encoded, and return their replies."""
        handlers.checkpoint()
        try:
            client = self._connect(min(within, timing.torch_store_connect))
            replies = [request.through(client) for request in requests]
            # A write has no reply of its own, and would succeed against a dead server.
            if not requests or not requests[-1].reply:
                wire.ping().through(client)
        except (OSError, RuntimeError) as error:
            raise StoreLost(str(error).partition("\n")[0]) from None
        return replies

    def watch(self, key: str, stop: Callable[[], object] = lambda: False) -> Watch:
        return _Poll(self, key, stop)

    def watch_for_ring(self, key: str, stop: Callable[[], object]) -> Watch:
        return _RingPoll(self, keys.rings(key), stop)

    def await_any(self, watches: Sequence[Watch], within: float) -> None:
        time.sleep(min(within, timing.poll))

    def reserve(self, count: int) -> None:
        """Do nothing, since all threads share torch's one connection."""

    def route(self) -> tuple[str, str]:
        return self._route

    def close(self) -> None:
        self._closed = True
        self._client = None

    def _connect(self, seconds: float) -> Any:
        with self._connecting:
            if self._closed:
                raise StoreLost("the connection is closed")
            if (client := self._client) is None:
                # With nobody listening, torch's constructor goes on trying, and prints each try.
                with socket.create_connection(self.address, seconds) as probe:
                    self._route = host_in(probe.getsockname()), host_in(probe.getpeername())
                client = self._client = native_client(self.address, timing.torch_store_connect)
            return client


class _Poll(Watch):
    """A watch that asks again and again whether its key exists, with growing pauses."""

    _store: TorchStore
    _pause = 0.0005

    def arrived(self, within: float) -> bool:
        deadline = time.monotonic() + within
        while not self._arrived:
            self._arrived = self._has_happened()
            if self._arrived or self._stop():
                break
            left = deadline - time.monotonic()
            if left <= 0:
                break
            self._pause = min(2 * self._pause, timing.poll)
            time.sleep(min(self._pause, left))
        return self._arrived

    def _has_happened(self) -> bool:
        return bool(self._store.run([wire.wait(self._key)])[0])


class _RingPoll(_Poll):
    """A watch for the next ring, which it sees as a change in the count of rings."""

    def __init__(self, store: TorchStore, key: str, stop: Callable[[], object]) -> None:
        super().__init__(store, key, stop)
        self._count = store.ask(peek(key))

    def _has_happened(self) -> bool:
        return bool(self._store.ask(peek(self._key)) != self._count)
