"""One socket to the store, on which nothing blocks past its deadline."""

import contextlib
import math
import os
import select
import socket
import time
from collections.abc import Sequence
from typing import Any

from pglife._core.ports import StoreLost, StoreSilent
from pglife._os import handlers
from pglife._os.threads import is_main_thread
from pglife._store import wire
from pglife._timing import timing

Address = tuple[str, int]


class NotAStore(StoreLost):
    """Something else listens at the address."""


def family_of(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def for_socket(address: Address) -> tuple[Any, ...]:
    """Return the address as ``connect`` takes it. From a pair, Python drops a link-local scope."""
    host, port = address
    if "%" not in host:
        return address
    return socket.getaddrinfo(host, port, socket.AF_INET6, flags=socket.AI_NUMERICHOST)[0][4]


def host_in(socket_address: tuple[Any, ...]) -> str:
    """Return the host of a socket's address, with its interface if it is link-local."""
    host = str(socket_address[0]).partition("%")[0]
    scope = socket_address[3] if len(socket_address) == 4 else 0
    return f"{host}%{socket.if_indextoname(scope)}" if scope else host


def show_address(address: Address) -> str:
    """Return the address as ``host:port``, with brackets around an IPv6 host."""
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def keep_alive(sock: socket.socket) -> None:
    """Have the kernel call a host lost after 20 s of silence. A stopped process still answers."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {"TCP_KEEPIDLE": 4, "TCP_KEEPINTVL": 2, "TCP_KEEPCNT": 8, "TCP_SYNCNT": 4}
    for name, value in options.items():
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


class Connection:
    """A connection for one thread at a time. Any thread may ``nudge`` or ``interrupt`` it."""

    def __init__(self, address: Address) -> None:
        self._address = address
        self.socket = socket.socket(family_of(address[0]))
        self.socket.setblocking(False)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        keep_alive(self.socket)
        self._poller = select.poll()
        self._connected = False
        self._nonce: bytes | None = None  # the bytes of the greeting that the store has yet to echo
        self._received = bytearray()
        self._deadline = math.inf

    def exchange(self, requests: Sequence[wire.Command], deadline: float) -> list[Any]:
        """Send the requests in one write and read their replies."""
        self.send(*requests, deadline=deadline)
        return [request.reply(self._read) if request.reply else None for request in requests]

    def send(self, *requests: wire.Command, deadline: float = math.inf) -> None:
        """Send the requests without reading their replies, and connect first if that is needed."""
        self._deadline = deadline
        data = b"".join(request.data for request in requests)
        if not self._connected:
            self._connect()
            self._connected = True
            self._nonce = os.urandom(4)
            data = wire.greeting(self._nonce) + data
        self._write(data)

    def greet(self, deadline: float) -> None:
        """Connect, and wait for the store to echo the greeting.

        That is only one reply, which a store that wakes after the client has gone can write without
        an error.
        """
        self.send(deadline=deadline)
        self._read(0)

    def next_byte(self, deadline: float) -> bytes | None:
        """Return the next byte from the store, or None if none comes before the deadline."""
        self._deadline = deadline
        try:
            return self._read(1)
        except StoreSilent:
            return None

    def nudge(self, data: bytes) -> None:
        """Send a byte from any thread, while another waits for a reply."""
        with contextlib.suppress(OSError):
            self.socket.send(data)

    def interrupt(self) -> None:
        """Make the call that another thread has in progress raise ``StoreLost``."""
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()

    def _connect(self) -> None:
        try:
            self.socket.connect(for_socket(self._address))
        except BlockingIOError:
            pass
        except OSError as error:
            raise _lost(error) from None
        self._await(select.POLLOUT)
        try:
            if code := self.socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                raise OSError(code, os.strerror(code))
        except OSError as error:
            raise _lost(error) from None

    def _await(self, event: int) -> None:
        """Wait for a poll event until the deadline.

        The main thread passes checkpoints meanwhile.
        """
        if self.socket.fileno() < 0:
            raise StoreLost("the connection is closed")
        self._poller.register(self.socket, event)
        tick = timing.signal_tick if is_main_thread() else 3600
        while not self._poller.poll(1000 * max(0, min(self._deadline - time.monotonic(), tick))):
            handlers.checkpoint()
            if time.monotonic() >= self._deadline:
                raise StoreSilent("it does not answer")

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                sent = self.socket.send(rest)
            except BlockingIOError:
                sent = 0
            except OSError as error:
                raise _lost(error) from None
            rest = rest[sent:]
            if not sent:
                self._await(select.POLLOUT)

    def _read(self, size: int) -> bytes:
        """Return the next bytes of a reply, after checking the greeting's echo if that is due."""
        if self._nonce is not None:
            if self._take(4) != self._nonce:
                raise NotAStore("the listener there is not a torch store")
            self._nonce = None
        return self._take(size)

    def _take(self, size: int) -> bytes:
        while len(self._received) < size:
            self._await(select.POLLIN)
            try:
                chunk = self.socket.recv(1 << 16)
            except OSError as error:
                raise _lost(error) from None
            if not chunk:
                raise StoreLost("it closed the connection")
            self._received += chunk
        data = bytes(self._received[:size])
        del self._received[:size]
        return data


def _lost(error: OSError) -> StoreLost:
    return StoreLost(error.strerror or str(error))
