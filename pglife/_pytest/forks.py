"""New ranks in milliseconds: each is a fork of one that has collected the tests, and run none."""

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

from pglife._os.processes import die_with_parent, start_of, status_of
from pglife._spawn.children import Channel, Children, Message

_BUFFERED = {io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom}
_is_leaving: list[bool] = []


def holdings() -> set[object]:
    """What a fork would share with its parent, or would lack. Nothing is known but on Linux.

    That is threads, such as OpenMP's, open files, sockets and devices, shared memory and children.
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
    """Run a fork's exit handlers, but none that it has inherited: the next fork needs those."""
    _is_leaving.append(True)
    atexit._run_exitfuncs()


def flush_files() -> None:
    """Those that tests have left open, for an exit that finalises no object."""
    for each in (sys.stdout, *(e for e in gc.get_objects() if type(e) in _BUFFERED)):
        with contextlib.suppress(OSError, ValueError):
            each.flush()


def _last_of_its_own() -> None:
    if _is_leaving:
        flush_files()
        os._exit(0)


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
        gc.freeze()  # or the fork's first collection would copy most of its parent's pages
        if not (last := os.fork()):
            die_with_parent()
            atexit.register(_last_of_its_own)  # handlers run newest first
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
