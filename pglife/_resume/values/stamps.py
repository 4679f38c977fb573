"""Recognising values that only say when or where this run was started, such as ``time.time()``.

These *stamps* differ in every run, and so must not count as inputs.
"""

import contextlib
import datetime
import functools
import os
import re
import socket
import time
from typing import Any

from pglife._os.processes import read_stat
from pglife._resume.disk import homes

# The launcher, or the first rank, may have named a folder a little before this process began.
_EARLIER = 120.0
_DATE_AND_TIME = re.compile(
    r"(?<!\d)(20\d\d)[-_./]?(\d\d)[-_./]?(\d\d)[-_./ T]?(\d\d)[-_.:h]?(\d\d)([-_.:m]?\d\d)?(\.\d+)?"
)
_WITHOUT_YEAR = re.compile(r"(\d\d)[-_.]?(\d\d)[-_. T](\d\d)[-_.:h]?(\d\d)([-_.:m]?\d\d)?(?!\d)")
_SECONDS = re.compile(r"(?<!\d)\d{10}(?!\d)")
_TEMPORARY = re.compile(r"(?<=/)tmp[a-z0-9_]{8}(?![^/.])")
_JOB_NUMBERS = "SLURM_JOB_ID", "TORCHELASTIC_RUN_ID", "PBS_JOBID", "LSB_JOBID", "FLUX_JOB_ID"
_SHORTEST_NAME = 5  # A shorter host name or job number may stand in any text by chance.

run_folders: list[str] = []  # that of each open stage with `resume`, with a slash at its end


@functools.cache
def _start_of_process() -> float:
    """Return the time on the wall clock at which this process began."""
    ticks = read_stat("self").start_ticks
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.time() - age


def age_of_process() -> float:
    return time.time() - _start_of_process()


def _is_recent(reading: float, now: float, earlier: float = 1.0) -> bool:
    """Return whether a clock that shows ``now`` has shown this reading since the process began."""
    return -1 <= now - reading <= age_of_process() + earlier


def may_be_monotonic(value: object) -> bool:
    """Return whether the monotonic clock may have shown the value.

    Soon after a boot, a loss passes too.
    """
    is_precise = type(value) is float and value != round(value, 4)
    return is_precise and _is_recent(value, time.monotonic())  # type: ignore[arg-type]


def is_clock_reading(value: Any) -> bool:
    """Return whether the wall clock has shown this value since the process began.

    A changed setting could pass for that only by following the clock from one run to the next. A
    round number, such as a budget of tokens, never does.
    """
    kind = type(value)
    if kind in (int, float) and 10**9 < value < 10**19 and value % 10_000:
        units = (1, 1e3, 1e9) if kind is int else (1,)
        return any(_is_recent(value / unit, time.time()) for unit in units)
    if kind is datetime.datetime and 2000 < value.year < 3000:
        return _is_recent(value.timestamp(), time.time())
    return False


def without_stamps(text: str) -> str:
    """Replace this run's date and time, its host, its job's number and its temporary folders.

    In the path of a ``Stage.folder``, also replace the run's folder, which may be moved or copied.
    """
    if not 5 <= len(text) <= 4096:
        return text
    if run_folders and homes.is_among_files(text, run_folders[-1]):
        text = "<run>/" + text.removeprefix(run_folders[-1])
    text = _DATE_AND_TIME.sub(_without_date, text)
    text = _WITHOUT_YEAR.sub(_without_date, text)
    text = _SECONDS.sub(lambda m: "<time>" if is_clock_reading(int(m[0])) else m[0], text)
    text = _TEMPORARY.sub("<temporary>", text)
    for name in _JOB_NUMBERS:
        if len(number := os.environ.get(name, "")) >= _SHORTEST_NAME:
            text = text.replace(number, "<job>")
    return "<host>" if text == socket.gethostname() else text


def _without_date(found: re.Match[str]) -> str:
    """Return "<time>" for a matched date and time of this run, and any other match unchanged."""
    with contextlib.suppress(ValueError):
        this_year = [time.localtime().tm_year] if found.re is _WITHOUT_YEAR else []
        year, month, day, hour, minute = map(int, [*this_year, *found.groups()][:5])
        local = datetime.datetime(year, month, day, hour, minute)
        for each in local, local.replace(tzinfo=datetime.timezone.utc):
            if _is_recent(each.timestamp(), time.time(), _EARLIER):
                return "<time>"
    return found[0]
