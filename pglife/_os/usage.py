"""Tells a process that is idle from one that works, on any of its threads or in its children."""

import contextlib
import math
import os
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from pglife._os import processes, thread_states, threads

# A wait that polls, a heartbeat or an experiment tracker stays below each of these rates.
_THREAD_SHARE = 0.01  # of one core, for the thread that is watched
_TOTAL_SHARE = 0.05  # of one core, for all other threads and the descendants
_BYTES_PER_SECOND = 100_000
_LONGEST_GAP = 3.0  # seconds between two readings
_LONGEST_BURST = 15.0  # A burst may use up at most so many seconds' worth of those rates.


class _Usage(NamedTuple):
    """The totals so far of this process and its descendants, without pglife's threads."""

    cpu: float  # seconds
    moved: int  # bytes that were read or written


class Idleness:
    """Measures for how long a thread, its process and all descendants have done next to nothing.

    One thread calls ``look`` and ``reset``, and any may read ``seconds``. ``window`` is the length
    of idleness that matters. The processes in ``others`` never count, nor do their descendants.
    """

    def __init__(self, window: float, others: Collection[int] = ()) -> None:
        self._gap = min(window / 10, _LONGEST_GAP)
        self._allowance = min(window / 2, _LONGEST_BURST)
        self._others = others
        self.seconds = 0.0
        self.reset(time.monotonic())

    def reset(self, now: float) -> None:
        """Count anew, as the thread has been seen to move. This reads nothing."""
        self.seconds = 0.0
        self._since = now
        self._looked_at = now
        self._thread_cpu = math.nan  # unknown
        self._usage: _Usage | None = None
        self._excess = 0.0  # the use above the idle rates, in seconds' worth of them

    def look(self, thread: int, now: float) -> None:
        """Bring ``seconds`` up to date, unless the last look was only a moment ago."""
        elapsed = now - self._looked_at
        if elapsed < self._gap:
            return
        thread_cpu = thread_states.cpu_time(thread)
        effort = 0.0
        usage = None
        if not math.isnan(self._thread_cpu):
            effort = (thread_cpu - self._thread_cpu) / _THREAD_SHARE
            if effort - elapsed <= self._allowance:  # A thread that computes saves reading /proc.
                usage = self._read()
        is_measured = bool(usage and self._usage)
        if usage and self._usage:
            cpu = (usage.cpu - self._usage.cpu) / _TOTAL_SHARE
            effort = max(effort, cpu, (usage.moved - self._usage.moved) / _BYTES_PER_SECOND)
        self._looked_at = now
        self._thread_cpu = thread_cpu
        self._usage = usage
        self._excess = max(0.0, self._excess + effort - elapsed)
        if self._excess > self._allowance:
            self._excess = 0.0
            self._since = now
        self.seconds = now - self._since if is_measured else 0.0

    def _read(self) -> _Usage:
        times = os.times()
        cpu = time.process_time() + times.children_user + times.children_system
        moved = _bytes_moved(os.getpid())
        for each in threads.running().values():
            cpu -= _cpu_of_task(each.native_id)
            moved -= _bytes_moved(f"self/task/{each.native_id}")
        for pid in processes.descendants(os.getpid(), self._others):
            with contextlib.suppress(OSError):
                cpu += processes.read_stat(pid).cpu_ticks / os.sysconf("SC_CLK_TCK")
            moved += _bytes_moved(pid)
        return _Usage(cpu, moved)


def _cpu_of_task(task: int | None) -> float:
    """Return the seconds of CPU that a thread has used, or 0 if it has ended.

    This makes the id of the thread's clock as Linux does, since it is unsafe to ask pthreads about
    a thread that may have ended.
    """
    with contextlib.suppress(OSError):
        return time.clock_gettime(~task << 3 | 6) if task else 0.0
    return 0.0


def _bytes_moved(entry: int | str) -> int:
    """Return how many bytes a process or a thread has read and written, or 0 if that is unknown."""
    with contextlib.suppress(OSError, ValueError, IndexError):
        fields = Path(f"/proc/{entry}/io").read_bytes().split()
        return int(fields[1]) + int(fields[3])
    return 0
