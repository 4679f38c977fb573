"""Recognising moments that lie ahead by a clock, such as ``time.time() + 3600``.

Like a clock's readings, they differ in every run, and a record does not overwrite them.
"""

import datetime
import re
import time
from typing import Any

from pglife._resume.values import stamps

_FURTHEST = 90 * 86400
_NAME = re.compile(r"(deadline|(end|stop|exit)_?(time|at|by)|until)[a-z_]*('\])?$", re.IGNORECASE)


def is_deadline(value: Any, path: str = "") -> bool:
    """Return whether a clock will soon show this value, and it seems to be no setting.

    A whole number, or a value of the monotonic clock, may be anything else. It counts only at a
    path such as ``args.end_time``.
    """
    is_named = bool(path) and type(value) in (int, float) and bool(_NAME.search(path))
    if type(value) is datetime.datetime and 2000 < value.year < 3000:
        return bool(value.microsecond) and _is_ahead(value.timestamp(), time.time())
    if type(value) in (int, float) and 10**9 < value < 10**10:
        return bool(is_named or value % 1) and _is_ahead(value, time.time())
    return is_named and may_be_monotonic(value)


def may_be_monotonic(value: object) -> bool:
    """Return whether the value may be a reading of the monotonic clock plus a setting."""
    return type(value) is float and value != round(value, 4) and _is_ahead(value, time.monotonic())


def has_passed(deadline: Any) -> bool:
    if type(deadline) is datetime.datetime:
        return deadline.timestamp() <= time.time()
    return bool(deadline <= (time.time() if deadline > 10**9 else time.monotonic()))


def _is_ahead(moment: float, now: float) -> bool:
    """Return whether the moment lay ahead as the process began, on a clock that shows ``now``."""
    return -stamps.age_of_process() <= moment - now <= _FURTHEST
