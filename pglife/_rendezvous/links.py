"""Short messages straight from rank to rank, for what would cost the store too much.

A rank connects to another when it first has something to tell it. Nothing reads but a thread that
waits, and only the latest message from each rank on each topic is kept.
"""

import contextlib
import errno
import json
import select
import socket
import threading
from collections.abc import Callable, Sequence

from pglife._core.catching import Catching
from pglife._errors import UsageError
from pglife._os import handlers
from pglife._rendezvous.roster import Member, address_of
from pglife._store.connection import family_of, for_socket, keep_alive
from pglife._timing import timing

_LONGEST = 2**16  # bytes in a message


class Links:
    """The core's."""

    def __init__(
        self, job: str, rank: int, members: Sequence[Member], listener: socket.socket
    ) -> None:
        self._job, self._rank, self._members, self._listener = job, rank, members, listener
        self._outgoing: dict[int, socket.socket] = {}
        self._incoming: dict[socket.socket, bytes] = {}  # each with the start of its next line
        self._latest: dict[tuple[int, str], str] = {}
        self._lock = threading.RLock()
        self._woken, self._waker = socket.socketpair()
        for each in (listener, self._woken, self._waker):
            each.setblocking(False)

    @handlers.deferring
    def send(self, rank: int, topic: str, message: str, stop: Callable[[], object]) -> None:
        line = json.dumps([self._job, self._rank, topic, message]).encode() + b"\n"
        for _ in range(2):  # a connection may have broken since its last use
            with Catching(OSError, _unless_it_is_ours):
                if self._connected(rank, stop).send(line) == len(line):
                    return
            if broken := self._outgoing.pop(rank, None):
                broken.close()

    def _connected(self, rank: int, stop: Callable[[], object]) -> socket.socket:
        if known := self._outgoing.get(rank):
            return known
        host = address_of(member := self._members[rank], self._members[self._rank])
        with contextlib.ExitStack() as stack:
            link = stack.enter_context(socket.socket(family_of(host)))
            link.setblocking(False)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            keep_alive(link)  # which also bounds the wait below
            code = link.connect_ex(for_socket((host, member.links)))
            if code not in (0, errno.EINPROGRESS):
                raise OSError(code)
            (poller := select.poll()).register(link, select.POLLOUT)
            while not (poller.poll(1000 * timing.signal_tick) or stop()):
                pass
            self._outgoing[rank] = link
            stack.pop_all()
        return link

    def latest(self, rank: int, topic: str) -> str:
        return self._latest.get((rank, topic), "")

    @handlers.deferring
    def wait(self, within: float, /) -> None:
        handlers.checkpoint()
        poller, found = select.poll(), {}
        for each in (self._listener, self._woken, *self._incoming):
            if (number := each.fileno()) >= 0:
                poller.register(number, select.POLLIN)
                found[number] = each
        ready = poller.poll(1000 * max(0, min(within, timing.signal_tick)))
        with self._lock:
            for each in (found[number] for number, _ in ready):
                if each in self._incoming:
                    self._read(each)
                    continue
                with Catching(OSError, _unless_it_is_ours):
                    each.recv(4096) if each is self._woken else self._accept()

    def _accept(self) -> None:
        link = self._listener.accept()[0]
        self._incoming[link] = b""
        link.setblocking(False)
        keep_alive(link)
        self._read(link)

    def _read(self, link: socket.socket) -> None:
        """It peeks first, so that a signal handler that raises in here loses no message."""
        try:
            data = link.recv(_LONGEST, socket.MSG_PEEK)
            *lines, rest = (self._incoming[link] + data).split(b"\n")
            if data and len(rest) < _LONGEST:
                self._latest.update(parse(self._job, line) for line in lines)
                self._incoming[link] = rest
                link.recv(len(data))
                return
        except BlockingIOError:
            return
        except (OSError, ValueError):
            pass
        del self._incoming[link]  # its rank has gone, or it is a stranger's
        link.close()

    @handlers.deferring
    def wake(self) -> None:
        with contextlib.suppress(OSError):
            self._waker.send(b"!")

    def close(self) -> None:
        ends = self._listener, self._woken, self._waker
        for each in (*ends, *self._outgoing.values(), *self._incoming):
            each.close()


def _unless_it_is_ours(error: OSError) -> None:
    """Any other error means that the other rank has gone, or that there is nothing to read."""
    if error.errno in (errno.EMFILE, errno.ENFILE):
        raise UsageError(
            "this rank has run out of descriptors, and needs one for a connection to another. "
            "Raise `ulimit -n`, or close some files."
        ) from error


def parse(job: str, line: bytes) -> tuple[tuple[int, str], str]:
    match json.loads(line[:_LONGEST]) if line.count(b"[") < 10 else None:
        case [str() as key, int() as rank, str() as topic, str() as message] if key == job:
            return (rank, topic), message
    raise ValueError("it is no message from a rank of this job")
