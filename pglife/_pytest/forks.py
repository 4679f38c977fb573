"""New ranks in milliseconds: each is a fork of one that has collected the tests, and run none."""

import contextlib
import importlib
import os
import random
import signal
import subprocess
import sys
import time
from multiprocessing import reduction
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from pglife._rendezvous.process import die_with_parent, start_of, status_of
from pglife._spawn.children import Channel, Children, Message

_HARMLESS = "/dev/null", "/dev/pts/", "/dev/tty", "/dev/shm/", "/dev/urandom", "/dev/zero"


def thread_count() -> int:
    return len(os.listdir("/proc/self/task")) if sys.platform == "linux" else 0


def can_fork(threads: int) -> bool:
    """Not once it has more than so many threads, as OpenMP starts, or has opened a device."""
    opened = []
    for path in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            opened.append(os.readlink(path))
    has_device = any(each.startswith("/dev/") and not each.startswith(_HARMLESS) for each in opened)
    return 0 < thread_count() <= threads and not has_device


def serve(channel: Channel) -> tuple[Channel, Message]:
    """Follow the pool's orders. Returns in the process that is to run tests, with its own."""
    last = 0
    while (order := channel.receive()[0])["do"] in ("import", "fork"):
        if order["do"] == "import":
            importlib.import_module(order["module"])
            continue
        descriptor, state = reduction.recv_handle(channel.connection), random.getstate()
        if last:  # until now, the pool could read how it had ended
            os.waitpid(last, 0)
        sys.stdout.flush()
        if not (last := os.fork()):
            die_with_parent()
            random.setstate(state)  # which Python has just seeded anew
            channel.connection.close()
            os.set_inheritable(descriptor, False)
            return Channel(Connection(descriptor)), order
        os.close(descriptor)
        channel.send({"event": "forked", "pid": last})
    return channel, order


class _Fork:
    """As much of a ``Popen`` as a pool uses, for a process that its parent has not reaped."""

    def __init__(self, pid: int) -> None:
        self.pid, self._start = pid, start_of(pid)
        self.returncode: int | None = None

    def poll(self) -> int | None:
        if self.returncode is None and (self._start is None or start_of(self.pid) != self._start):
            status = status_of(self.pid)
            self.returncode = os.waitstatus_to_exitcode(
                signal.SIGKILL if status is None else status
            )
        return self.returncode

    def wait(self, timeout: float = 60) -> int:
        deadline = time.monotonic() + timeout
        while (code := self.poll()) is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("a rank", timeout)
            time.sleep(0.002)
        return code

    def send_signal(self, number: int) -> None:
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        self.send_signal(signal.SIGKILL)


class Forks(Children):
    """One of each of the ``parents``. Raises ``EOFError`` or ``OSError`` if one has gone."""

    def __init__(self, parents: Children, order: Message) -> None:
        self._begin(len(parents.processes))
        self._marked, self._spared = parents.job, {each.pid for each in parents.processes}
        try:
            for rank, parent in enumerate(parents.channels):
                ours, theirs = Pipe()
                self._add_channel(rank, ours)
                with theirs:
                    parent.send({**order, "do": "fork", "job": self.job})
                    reduction.send_handle(parent.connection, theirs.fileno(), 0)
            for parent in parents.channels:
                if not parent.connection.poll(60):
                    raise TimeoutError("it does not answer")
                self.processes.append(_Fork(parent.receive()[0]["pid"]))
        except BaseException:
            self.close()
            raise
