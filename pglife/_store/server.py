"""torch's TCPStore server, on a socket that we bind."""

import contextlib
import os
import socket
from datetime import timedelta

import torch.distributed as dist

from pglife._store.connection import Address, family_of


def listen(host: str, port: int) -> socket.socket:
    """Listen on ``host``, or with ``""`` on every interface. A taken port is an OSError."""
    dual = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual else family_of(host)
    return socket.create_server(
        (host, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=dual
    )


class Server:
    """Serves from a thread of torch's own, so it answers while this process holds the GIL."""

    def __init__(self, host: str, port: int) -> None:
        # Left to itself, the server binds every interface whatever host it is given.
        with listen(host, port) as sock:
            self.address: Address = (host or "127.0.0.1", sock.getsockname()[1])
            self._descriptor = sock.detach()
        self._store: dist.TCPStore | None = dist.TCPStore(
            *self.address,
            is_master=True,
            wait_for_workers=False,
            timeout=timedelta(seconds=30),
            master_listen_fd=self._descriptor,
        )

    def close(self) -> None:
        self._store = None

    def disown(self) -> None:
        """In a forked child: let go of the port, which would otherwise outlive the job."""
        if self._store is not None:
            _inherited.append(self._store)
            with contextlib.suppress(OSError), open(os.devnull) as null:
                os.dup2(null.fileno(), self._descriptor, inheritable=False)


# Freeing a server joins its thread, which a forked child does not have.
_inherited: list[dist.TCPStore] = []
