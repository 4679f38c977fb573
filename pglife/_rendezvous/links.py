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
    """This rank's sockets to and from other ranks. It implements the core's port ``Links``."""

    def __init__(
        self, job: str, rank: int, members: Sequence[Member], listener: socket.socket
    ) -> None:
        self._job = job
        self._rank = rank
        self._members = members
        self._listener = listener
        self._outgoing: dict[int, socket.socket] = {}
        self._incoming: dict[socket.socket, bytes] = {}  # each with the start of its next line
        self._latest: dict[tuple[int, str], str] = {}
        self._lock = threading.RLock()
        self._woken, self._waker = socket.socketpair()
        for each in (listener, self._woken, self._waker):
            each.setblocking(False)

    @handlers.deferring
    def send(self, rank: int, topic: str, message: str, stop: Callable[[], object]) -> None:
        """Send a message, which is dropped if the other rank has gone."""
        line = json.dumps([self._job, self._rank, topic, message]).encode() + b"\n"
        for _ in range(2):  # A connection may have broken since its last use.
            with Catching(OSError, _raise_if_out_of_descriptors):
                if self._connected(rank, stop).send(line) == len(line):
                    return
            broken = self._outgoing.pop(rank, None)
            if broken:
                broken.close()

    def _connected(self, rank: int, stop: Callable[[], object]) -> socket.socket:
        """Return the socket to a rank. The wait for a new one ends early if ``stop`` comes true."""
        if known := self._outgoing.get(rank):
            return known
        member = self._members[rank]
        host = address_of(member, self._members[self._rank])
        with contextlib.ExitStack() as stack:
            link = stack.enter_context(socket.socket(family_of(host)))
            link.setblocking(False)
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            keep_alive(link)  # This also bounds the wait below.
            code = link.connect_ex(for_socket((host, member.links)))
            if code not in (0, errno.EINPROGRESS):
                raise OSError(code)
            poller = select.poll()
            poller.register(link, select.POLLOUT)
            while not (poller.poll(1000 * timing.signal_tick) or stop()):
                pass
            self._outgoing[rank] = link
            stack.pop_all()
        return link

    def latest(self, rank: int, topic: str) -> str:
        """Return the last message that has been read from a rank on a topic, or ''."""
        return self._latest.get((rank, topic), "")

    @handlers.deferring
    def wait(self, within: float, /) -> None:
        """Read what has come. If nothing has, wait for it for at most ``within`` seconds."""
        handlers.checkpoint()
        poller = select.poll()
        found = {}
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
                with Catching(OSError, _raise_if_out_of_descriptors):
                    if each is self._woken:
                        each.recv(4096)
                    else:
                        self._accept()

    def _accept(self) -> None:
        link = self._listener.accept()[0]
        self._incoming[link] = b""
        link.setblocking(False)
        keep_alive(link)
        self._read(link)

    def _read(self, link: socket.socket) -> None:
        """Read the messages that have come on one socket, and close it if it has ended.

        It peeks first, so that a signal handler that raises in here loses no message.
        """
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
        del self._incoming[link]  # Its rank has gone, or it is a stranger's.
        link.close()

    @handlers.deferring
    def wake(self) -> None:
        """End another thread's ``wait``."""
        with contextlib.suppress(OSError):
            self._waker.send(b"!")

    def close(self) -> None:
        ends = self._listener, self._woken, self._waker
        for each in (*ends, *self._outgoing.values(), *self._incoming):
            each.close()


def _raise_if_out_of_descriptors(error: OSError) -> None:
    """Ignore any other error, which means that the peer has gone or there is nothing to read."""
    if error.errno in (errno.EMFILE, errno.ENFILE):
        raise UsageError(
            "this rank has run out of descriptors, and needs one for a connection to another. "
            "Raise `ulimit -n`, or close some files."
        ) from error


def parse(job: str, line: bytes) -> tuple[tuple[int, str], str]:
    """Return a line's sender and topic, and its message.

    Raise ``ValueError`` for any other line.
    """
    # Deeply nested lists would exhaust the stack of the JSON parser.
    fields = json.loads(line[:_LONGEST]) if line.count(b"[") < 10 else None
    match fields:
        case [str() as key, int() as rank, str() as topic, str() as message] if key == job:
            return (rank, topic), message
    raise ValueError("it is no message from a rank of this job")
