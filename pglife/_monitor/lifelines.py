"""Notices a rank's death by the end of a lifeline, a connection that is otherwise silent.

Each rank holds one to its nearest living neighbour on each side, and one to rank 0. A process that
is slow, stopped or holding the GIL keeps its sockets, and its kernel answers the keepalives.

A rank that gives up on the store sends its reason here, or its neighbours would blame its exit.
"""

import contextlib
import copy
import errno
import os
import selectors
import socket
from collections.abc import Sequence

from pglife._diagnostics.failure import Failure
from pglife._rendezvous.directory import Directory
from pglife._rendezvous.roster import address_of
from pglife._store.connection import family_of, for_socket, keep_alive

_GOODBYE = b"goodbye"
_PROCESS_GONE = (0, errno.ECONNRESET, errno.ECONNREFUSED, errno.EPIPE)


class Lifelines:
    """This rank's lifelines: those by which it watches others, and those that watch it.

    The liveness thread selects on their sockets, and passes those that are ready to ``losses``.
    """

    def __init__(
        self,
        members: Directory,
        rank: int,
        listener: socket.socket,
        selector: selectors.BaseSelector,
    ) -> None:
        self._members = members
        self._rank = rank
        self._listener = listener
        self._selector = selector
        # The rank that each line watches, or None for a line by which another rank watches this.
        self._lines: dict[socket.socket, int | None] = {}
        self._lost: set[int] = set()
        self._unreachable: list[tuple[int, int]] = []  # (rank, errno) of losses not yet reported
        self._heard: dict[int, bytes] = {}  # what each watched rank has sent
        self._informed: set[socket.socket] = set()  # the lines on which this rank has sent
        listener.setblocking(False)
        selector.register(listener, selectors.EVENT_READ)
        self._connect()

    def losses(self, ready: Sequence[object]) -> list[tuple[list[int], str]]:
        """Handle the sockets that are ready. Return the ranks newly lost, with the reason."""
        if self._listener in ready:
            self._accept()
        for line in [each for each in ready if each in self._lines]:
            code = self._read(line)
            if code is None:
                continue
            self._selector.unregister(line)
            line.close()
            rank = self._lines.pop(line)
            if rank is None:
                continue
            if self._has_left(rank):
                self._lost.add(rank)
                self._connect()
            else:
                self._unreachable.append((rank, code))
        losses = []
        while self._unreachable:
            rank, code = self._unreachable.pop(0)
            if rank not in self._lost:
                losses.append(self._lose(rank, code))
                self._connect()
        return losses

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                line, _ = self._listener.accept()
                keep_alive(line)
                self._hold(line, None)

    def give_reason(self, failure: Failure) -> None:
        """Tell the ranks that watch this one why it is about to go. This never blocks."""
        self._tell(failure.encode())

    def say_goodbye(self) -> None:
        """Tell the ranks that watch this one that it leaves a protected world, and is no loss."""
        self._accept()
        self._tell(_GOODBYE)

    def _has_left(self, rank: int) -> bool:
        return self._heard.get(rank) == _GOODBYE

    def hand_over(self) -> "Lifelines":
        """Move the lines that watch this rank to a new object, out of reach of ``close``."""
        heir = copy.copy(self)
        heir._lines = {}
        heir._selector = selectors.PollSelector()
        for line in [line for line, rank in self._lines.items() if rank is None]:
            heir._hold(line, self._lines.pop(line))
        return heir

    def await_unwatched(self, seconds: float) -> bool:
        """Wait up to this long for a line to close, and return whether none is left.

        Rank 0 calls this after ``hand_over``. Every rank watches it until that rank leaves or dies.
        """
        if self._lines:
            self.losses([key.fileobj for key, _ in self._selector.select(seconds)])
        return not self._lines

    def _tell(self, data: bytes) -> None:
        """Send this on each line that watches this rank, unless that has had a message already."""
        for line, rank in list(self._lines.items()):
            if rank is None and line not in self._informed:
                self._informed.add(line)
                with contextlib.suppress(OSError):
                    line.send(data, socket.MSG_DONTWAIT)

    def reason_of(self, rank: int) -> Failure | None:
        """Return why a lost rank went, if it said so and all of that arrived."""
        try:
            return Failure.decode(self._heard.get(rank, b""))
        except (ValueError, TypeError):
            return None

    def close(self) -> None:
        for line in list(self._lines):
            line.close()

    def _read(self, line: socket.socket) -> int | None:
        """Return the errno with which the line has ended, 0 if it was closed, or None if open."""
        try:
            data = line.recv(1 << 16, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return None
        except OSError as error:
            return error.errno or 0
        if not data or (rank := self._lines[line]) is None:
            return 0
        self._heard[rank] = self._heard.get(rank, b"") + data
        return None

    def _lose(self, rank: int, code: int) -> tuple[list[int], str]:
        """Note the loss of a rank, or of its whole host if that is unreachable.

        Return who and why.
        """
        ranks = [rank]
        why = "its process ended without leaving the job"
        beside = self._members.summary.machines.beside(rank)
        if code not in _PROCESS_GONE and self._rank not in beside:
            ranks = beside
            why = f"its host cannot be reached ({os.strerror(code)})"
        self._lost.update(ranks)
        return ranks, why

    def _connect(self) -> None:
        """Open the missing lines: to rank 0, and to the nearest living rank on each side."""
        size = len(self._members)
        wanted = {0}
        for direction in (1, -1):
            around = ((self._rank + direction * step) % size for step in range(1, size))
            wanted.add(next((rank for rank in around if rank not in self._lost), 0))
        for rank in wanted - self._lost - {self._rank} - set(self._lines.values()):
            member = self._members[rank]
            if not member.lifeline:
                continue  # The store has gone, and with it that rank's address.
            host = address_of(member, self._members[self._rank])
            line = socket.socket(family_of(host))
            line.setblocking(False)
            keep_alive(line)
            code = line.connect_ex(for_socket((host, member.lifeline)))
            if code in (0, errno.EINPROGRESS):
                self._hold(line, rank)
            else:
                line.close()
                self._unreachable.append((rank, code))

    def _hold(self, line: socket.socket, rank: int | None) -> None:
        self._lines[line] = rank
        self._selector.register(line, selectors.EVENT_READ)
