"""New ranks for a pool in milliseconds, by forking.

Each rank is a fork of a parent that has collected the tests, and runs none. When a test spoils its
ranks, the parents fork new ones. ``ForkedRanks`` is the pool's side of that, and ``serve`` a
parent's.
"""

import atexit
import contextlib
import gc
import importlib
import io
import os
import random
import signal
import subprocess
import sys
import time
from multiprocessing import reduction
from multiprocessing.connection import Connection, Pipe
from pathlib import Path

from pglife._os import instances
from pglife._os.processes import die_with_parent, start_of, status_of
from pglife._spawn.children import Channel, Children, Message

_BUFFERED: list[type[io.IOBase]] = [io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom]
_is_leaving = False  # This is true once a fork has called `leave`.


def resources() -> set[object]:
    """Return what a fork would share with this process, or would lack.

    That is threads, such as OpenMP's, open files, sockets and devices, shared memory and children.
    Only Linux tells, so elsewhere each call returns something new, and no fork seems safe.
    """
    if sys.platform != "linux":
        return {object()}
    found: set[object] = {*os.listdir("/proc/self/task")}
    for path in list(Path("/proc/self/fd").iterdir()):
        with contextlib.suppress(OSError):
            found.add(os.readlink(path))
    maps = Path("/proc/self/maps").read_bytes().splitlines()
    found.update(line for line in maps if line.split()[1] == b"rw-s")
    with contextlib.suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        found.add("a child")
    return found - {os.devnull}


def leave() -> None:
    """End a fork, after its own exit handlers. The next fork needs those that it has inherited."""
    global _is_leaving
    _is_leaving = True
    atexit._run_exitfuncs()


def flush_files() -> None:
    """Flush the files that tests have left open, before an exit that finalises no object."""
    files = [each for kind in _BUFFERED for each in instances.of(kind) if type(each) is kind]
    for file in (sys.stdout, *files):
        with contextlib.suppress(OSError, ValueError):
            file.flush()


def _exit_before_inherited_handlers() -> None:
    """End a fork that is leaving. Exit handlers run newest first, so its own have run by now."""
    if _is_leaving:
        flush_files()
        os._exit(0)


def serve(channel: Channel) -> tuple[Channel, Message]:
    """Follow the pool's orders to import and to fork, and return in a process that is to run tests.

    That is each new fork, or this process itself after any other order. The result is the
    process's own channel to the pool, and the order that it has been given.
    """
    last_fork = 0
    while True:
        order, _ = channel.receive()
        if order["do"] == "import":
            importlib.import_module(order["module"])
            continue
        if order["do"] != "fork":
            return channel, order
        descriptor = reduction.recv_handle(channel.connection)
        random_state = random.getstate()
        if last_fork:
            # It is reaped only now, so that the pool could read how it had ended.
            os.waitpid(last_fork, 0)
        sys.stdout.flush()
        gc.freeze()  # Otherwise the fork's first collection would copy most of its parent's memory.
        last_fork = os.fork()
        if last_fork == 0:
            die_with_parent()
            atexit.register(_exit_before_inherited_handlers)
            random.setstate(random_state)  # Python reseeds `random` in a fork.
            channel.connection.close()
            os.set_inheritable(descriptor, False)
            return Channel(Connection(descriptor)), order
        os.close(descriptor)
        channel.send({"event": "forked", "pid": last_fork})


class _Fork:
    """A stand-in for ``Popen``, for another process's child that has not been reaped yet."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._start = start_of(pid)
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


class ForkedRanks(Children):
    """A job whose ranks are forks, one of each of the ``parents``.

    Making it raises ``EOFError`` or ``OSError`` if a parent has gone.
    """

    def __init__(self, parents: Children, order: Message) -> None:
        self._init_empty(len(parents.processes))
        # A fork has its parent's environment, and so its mark. The parents themselves must stay.
        self._marked_job = parents.job
        self._spared = {each.pid for each in parents.processes}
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
