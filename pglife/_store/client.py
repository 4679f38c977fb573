"""pglife's own client of the job's store, which any number of threads can share."""

import contextlib
import math
import select
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from pglife._core.ops import Op, peek
from pglife._core.ports import StoreLost
from pglife._os import handlers
from pglife._os.threads import is_main_thread
from pglife._store import wire
from pglife._store.connection import Address, Connection, host_in
from pglife._timing import timing

_BATCH = 512  # requests in one write, so that unread replies cannot pile up without bound


def slack_for(size: int) -> float:
    """Return the seconds for which a call may queue behind the other ranks' calls in such a job."""
    return size / 2000


class Store:
    """A client that lends a connection to each call, so one thread's wait never blocks another."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.slack = 0.0  # seconds that each call gets beyond its bound
        self._lock = threading.RLock()  # A signal handler may re-enter.
        self._idle: list[Connection] = []
        self._lent: set[Connection] = set()
        self._watches: set[Watch] = set()
        self._closed = False
        # The first call finds out whether the server is that of USE_LIBUV=0.
        self._is_classic: bool | None = None

    @handlers.deferring
    def call(self, *ops: Op, within: float = math.inf) -> list[Any]:
        """Run the requests in order, and return their replies once the server has run them all.

        Raises ``StoreSilent`` after ``within`` seconds, ``StoreLost`` if the store is gone.
        """
        handlers.checkpoint()
        deadline = time.monotonic() + within + self.slack
        requests = tuple(map(wire.encode, ops))
        connection = self._borrow()
        reusable = False
        try:
            if self._is_classic is None:
                connection.greet(deadline)
                (self._is_classic,) = connection.exchange([wire.is_classic()], deadline)
            if self._is_classic:
                requests = tuple(r._replace(data=r.classic()) if r.classic else r for r in requests)
            replies = []
            for start in range(0, max(len(requests), 1), _BATCH):
                batch = [*requests[start : start + _BATCH]]
                # A write has no reply of its own, and would succeed against a dead server.
                confirm = [] if batch and batch[-1].reply else [wire.ping()]
                replies += connection.exchange(batch + confirm, deadline)[: len(batch)]
            reusable = True
            return replies
        finally:
            self._give_back(connection, reusable)

    def ask(self, request: Op, within: float = math.inf) -> Any:
        """Run one request, as ``call`` does, and return its reply."""
        return self.call(request, within=within)[0]

    def watch(self, key: str, stop: Callable[[], object] = lambda: False) -> "Watch":
        """Return a wait for the key to exist. ``wake`` ends it once ``stop`` returns true."""
        return Watch(self, key, stop)

    def watch_for_ring(self, key: str, stop: Callable[[], object]) -> "Watch":
        """Return a wait for the next write of the key, which the server already has on return.

        A write ends every wait that the server has, so others may delete the key at once.
        """
        watch = Watch(self, key, stop)
        try:
            watch.renew()
        except BaseException:
            watch.close()
            raise
        return watch

    def await_any(self, watches: Sequence["Watch"], within: float) -> None:
        """Wait at most ``within`` seconds, until one of the watches may have ended."""
        if not any(each.arrived(0) or each._cancelled for each in watches):
            poller = select.poll()
            for connection in filter(None, (each._connection for each in watches)):
                poller.register(connection.socket, select.POLLIN)
            poller.poll(1000 * min(within, 3600))

    @handlers.deferring
    def wait(
        self,
        key: str,
        within: float,
        stop: Callable[[], object] = lambda: False,
        patience: float = 1.0,
    ) -> bytes | None:
        """Return the key's value, or None if the time passes or ``stop`` comes true first.

        Once the key exists, reading it may take ``patience`` seconds.
        """
        deadline = time.monotonic() + within
        tick = timing.signal_tick if is_main_thread() else math.inf
        with self.watch(key, stop) as watch:
            while not watch.arrived(max(0, min(tick, deadline - time.monotonic()))):
                if stop() or time.monotonic() >= deadline:
                    return None
        return self.ask(peek(key), patience) or b""

    @handlers.deferring
    def wake(self) -> None:
        """End the waits whose ``stop`` has come true."""
        with self._lock:
            for watch in list(self._watches):
                watch.reconsider()

    def reserve(self, count: int) -> None:
        """Take descriptors now, for when the process has none. Each connects at its first use."""
        with self._lock:
            for _ in range(count - len(self._idle) - len(self._lent)):
                self._idle.insert(0, Connection(self.address))

    def route(self) -> tuple[str, str]:
        """Return this host's address and the store's, as an answered connection has them."""
        sock = self._idle[-1].socket
        return host_in(sock.getsockname()), host_in(sock.getpeername())

    @handlers.deferring
    def close(self) -> None:
        """End every call in progress, and refuse new ones."""
        with self._lock:
            self._closed = True
            for watch in self._watches:
                watch._cancel()
            for connection in self._lent:
                connection.interrupt()
            while self._idle:
                self._idle.pop().close()

    def disown(self) -> None:
        """Close the descriptors in a forked child, and leave the parent's connections up."""
        self._lock = threading.RLock()
        self._closed = True
        for connection in [*self._idle, *self._lent]:
            connection.close()

    def _borrow(self) -> Connection:
        with self._lock:
            if self._closed:
                raise StoreLost("the connection is closed")
            connection = self._idle.pop() if self._idle else Connection(self.address)
            self._lent.add(connection)
            return connection

    def _give_back(self, connection: Connection, reusable: bool) -> None:
        with self._lock:
            self._lent.discard(connection)
            if reusable and not self._closed:
                self._idle.append(connection)
            else:
                connection.close()


class Watch:
    """A standing wait for one key, which costs the store nothing more while it lasts."""

    def __init__(self, store: Store, key: str, stop: Callable[[], object]) -> None:
        self._store = store
        self._key = key
        self._stop = stop
        self._connection: Connection | None = None
        self._sent = False
        self._arrived = False
        self._cancelled = False
        self._cancel_confirmed = False

    def __enter__(self) -> "Watch":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def arrived(self, within: float) -> bool:
        """Return whether the key exists, waiting up to ``within`` seconds unless stopped."""
        deadline = time.monotonic() + within
        if self._connection is None:
            self._connection = self._store._borrow()
            self._connection.send(wire.wait(self._key), deadline=deadline + timing.store_connect)
            self._register()
        if not (self._arrived or self._cancelled):
            self._read(self._connection, deadline)
        elif self._store._closed and not (self._arrived or self._stop()):
            raise StoreLost("the connection is closed")
        return self._arrived

    def renew(self) -> None:
        """Delete the key, and return once the server has the wait for it."""
        self._connection = self._store._borrow()
        requests = [wire.delete(self._key), wire.wait_now(self._key)]
        _, self._arrived = self._connection.exchange(requests, math.inf)
        self._register()

    def _register(self) -> None:
        """Make a wait that has been sent known to the store's ``wake`` and ``close``."""
        with self._store._lock:
            self._sent = True
            self._store._watches.add(self)
            self.reconsider()

    def reconsider(self) -> None:
        """Cancel the wait if its ``stop`` has come true."""
        if self._stop():
            self._cancel()

    def close(self) -> None:
        """Cancel the wait if it still stands, and give its connection back."""
        if (connection := self._connection) is None:
            return
        with self._store._lock:
            self._store._watches.discard(self)
            self._cancel()
        try:
            # Merely hanging up can race with the key's arrival, and the server then complains.
            deadline = time.monotonic() + timing.store_cancel
            with contextlib.suppress(StoreLost):
                while (
                    self._cancelled
                    and not self._cancel_confirmed
                    and self._read(connection, deadline)
                ):
                    pass
        finally:
            reusable = self._cancel_confirmed if self._cancelled else self._arrived
            self._store._give_back(connection, reusable)
            self._connection = None

    def _cancel(self) -> None:
        if self._connection and self._sent and not (self._arrived or self._cancelled):
            self._cancelled = True
            self._connection.nudge(wire.CANCEL_WAIT)

    def _read(self, connection: Connection, deadline: float) -> bool:
        """Read one reply of the server, and return whether it came before the deadline."""
        reply = connection.next_byte(deadline)
        self._arrived |= reply == wire.KEY_ARRIVED
        self._cancel_confirmed |= reply == wire.WAIT_CANCELLED
        return reply is not None
