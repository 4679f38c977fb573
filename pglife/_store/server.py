"""Runs torch's TCPStore server on a socket that pglife has bound."""

import contextlib
import copy
import os
import socket
import stat
import weakref
from datetime import timedelta
from typing import Any

import attrs
import torch.distributed as dist

from pglife._store.connection import Address, family_of


def listen(host: str, port: int) -> socket.socket:
    """Listen on ``host``, or with ``""`` on every interface. A taken port is an OSError."""
    dual = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual else family_of(host)
    return socket.create_server(
        (host, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=dual
    )


@attrs.define(eq=False)
class _Serving:
    """A running server, which ends with the last reference to ``store``."""

    store: dist.TCPStore
    address: Address
    descriptor: int | None = None
    is_narrow: bool = False  # It listens on one address only.


_shared = weakref.WeakValueDictionary[int, _Serving]()  # by port


class Server:
    """A handle on a server, whose thread is torch's own and so answers without the GIL."""

    def __init__(self, host: str, port: int, *, is_shared: bool = False) -> None:
        """With ``is_shared``, this process's later stores on the port share it, as in torch."""
        # Left to itself, the server binds every interface whatever host it is given.
        with listen(host, port) as sock:
            self.address: Address = (host or "127.0.0.1", sock.getsockname()[1])
            descriptor = sock.detach()
        store = _serve(self.address, multi_tenant=is_shared, master_listen_fd=descriptor)
        self._serving: _Serving | None = _Serving(store, self.address, descriptor, bool(host))
        if is_shared:
            _shared[self.address[1]] = self._serving

    @staticmethod
    def of_script(port: int, may_be_narrow: bool) -> "Server | None":
        """Return the server that this process has on the port, for an earlier group or for RPC.

        Return None if there is none, or if it listens on one address only and that is not allowed.
        """
        serving = _shared.get(port)
        if serving is None and is_listening(port):
            with contextlib.suppress(RuntimeError):
                address = "127.0.0.1", port
                serving = _Serving(_serve(address, multi_tenant=True), address)
        if serving is None or (serving.is_narrow and not may_be_narrow):
            return None
        server = object.__new__(Server)
        server.address = serving.address
        server._serving = serving
        return server

    def share(self) -> "Server":
        """Return a second handle. The server runs until both have been closed."""
        return copy.copy(self)

    def close(self) -> None:
        self._serving = None

    def disown(self) -> None:
        """Let go of the port in a forked child, where it would otherwise outlive the job."""
        if serving := self._serving:
            _inherited.append(serving.store)
            _shared.pop(self.address[1], None)
            with contextlib.suppress(OSError), open(os.devnull) as null:
                if serving.descriptor is not None:
                    os.dup2(null.fileno(), serving.descriptor, inheritable=False)


def _serve(address: Address, **options: Any) -> dist.TCPStore:
    timeout = timedelta(seconds=30)
    return dist.TCPStore(
        *address, is_master=True, wait_for_workers=False, timeout=timeout, **options
    )


def is_listening(port: int) -> bool:
    """Return whether this process listens on the port."""
    for number in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if not stat.S_ISSOCK(os.fstat(number).st_mode):
                continue
            # That type keeps Python from changing the mode, which the copy shares.
            with socket.fromfd(number, socket.AF_INET6, socket.SOCK_NONBLOCK) as sock:
                listens = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
                if listens and sock.getsockname()[1:2] == (port,):
                    return True
    return False


# Freeing a server joins its thread, which a forked child does not have.
_inherited: list[dist.TCPStore] = []
