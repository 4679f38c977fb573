"""The events of a job, as its file ``events.jsonl`` and the logger ``pglife.events`` get them."""

import collections
import datetime
import functools
import logging
from typing import Any

from pglife._os import logs

Event = dict[str, Any]

# These are the kinds of events.
START = "start"
STAGE_START = "stage_start"
STAGE_END = "stage_end"
SAVE = "save"
STALL = "stall"
SLOW = "slow"
DRIFT = "drift"
SIGNAL = "signal"  # A signal has come while the job was stuck.
STOP = "stop"
FAILURE = "failure"
END = "end"

MOST_OF_A_KIND = 500  # After so many, a process stores only the newest event of that kind.
_LEVELS = {
    FAILURE: logging.ERROR,
    **dict.fromkeys([STALL, SLOW, DRIFT, SIGNAL, STOP], logging.WARNING),
}


def utc(seconds: float) -> str:
    """Return a reading of ``time.time`` in ISO 8601. Such texts sort as their times do."""
    moment = datetime.datetime.fromtimestamp(seconds, datetime.timezone.utc)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def seconds_of(text: str) -> float:
    """Return the reading of which ``utc`` has made this text."""
    return datetime.datetime.fromisoformat(text.replace("Z", "+00:00")).timestamp()


def for_people(text: str) -> str:
    """Return a text of ``utc`` as a message shows it."""
    return f"{text[:10]} {text[11:19]} UTC"


@functools.lru_cache(1)
def counts_of(job: str) -> collections.Counter[str]:
    """Return how many events of each kind this process has had, in all the worlds of the job."""
    return collections.Counter()


def logger() -> logging.Logger:
    """Return the logger of events, which passes them only to handlers of its own.

    The logger ``pglife`` has already told a reader whatever matters to one.
    """
    found = logs.kept_logger("pglife.events")
    found.propagate = False
    if found.level == logging.NOTSET:
        found.setLevel(logging.INFO)
    return found


def has_handlers(found: logging.Logger) -> bool:
    """Return whether anyone wants the events. pytest adds handlers to such a logger unasked."""
    return any(not type(each).__module__.startswith("_pytest.") for each in found.handlers)


def log(event: Event) -> None:
    """Give an event to the handlers, as the attribute ``event`` of a log record."""
    level = _LEVELS.get(event["event"], logging.INFO)
    logger().log(level, "%s", event["text"], extra={"event": event})
