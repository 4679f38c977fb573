"""Parses environment variables as people type them."""

import re
from collections.abc import Mapping
from typing import NoReturn

from pglife._errors import UsageError
from pglife._text import shown

LONGEST = 100 * 365 * 86400.0  # seconds; torch's clocks overflow a little later
MOST_RANKS = 2**20  # the most that a barrier's count can hold

_YES = ("1", "true", "yes", "on", "y", "t")
_NO = ("0", "false", "no", "off", "n", "f")
_NUMBER = r"(?:\d+\.?\d*|\.\d+)"
_UNITS = {
    **dict.fromkeys(("ms", "msec"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}


def clean(value: str) -> str:
    """Strip the spaces, carriage returns and quotes that scripts and env files leave."""
    value = value.strip().removeprefix("\ufeff")
    while len(value) > 1 and value[0] == value[-1] and value[0] in "'\"":
        value = value[1:-1].strip()
    return value


def parse_duration(text: str) -> float:
    """Return the seconds in a duration.

    It is written as ``90``, ``90s``, ``10m``, ``1h30m``, ``1:30:00`` or SLURM's ``2-12:00:00``.
    """
    text = text.lower()
    if len(text) > 100:
        raise ValueError("is not a duration")
    if re.fullmatch(rf"{_NUMBER}(e[+-]?\d+)?", text, re.ASCII):
        seconds = float(text)
    elif clock := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d(?:\.\d+)?)", text, re.ASCII):
        parts = zip(clock.groups("0"), (86400, 3600, 60, 1), strict=True)
        seconds = sum(float(part) * unit for part, unit in parts)
    elif re.fullmatch(r"\d+:\d+", text):
        raise ValueError("could mean minutes and seconds, or hours and minutes")
    else:
        term = rf"({_NUMBER})\s*([a-z]+)\s*"
        terms = re.findall(term, text, re.ASCII)
        if not terms or re.sub(term, "", text) or any(unit not in _UNITS for _, unit in terms):
            raise ValueError("is not a duration")
        seconds = sum(float(number) * _UNITS[unit] for number, unit in terms)
    if not 0 < seconds <= LONGEST:
        raise ValueError("is not above zero and below 100 years")
    return seconds


def parse_address(text: str) -> tuple[str, int | None]:
    """Return the host and any port of an address.

    It is written as ``node``, ``node:29500``, ``::1``, ``[::1]`` or ``tcp://[::1]:29500``.
    """
    text = re.sub(r"^tcp://", "", text, flags=re.IGNORECASE).rstrip("/")
    match = (
        re.fullmatch(r"\[([0-9a-fA-F:.]+(?:%[\w.-]+)?)\](?::(\d+))?", text, re.ASCII)
        or re.fullmatch(r"([\w.-]+)(?::(\d+))?", text, re.ASCII)
        or re.fullmatch(r"([0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*(?:%[\w.-]+)?)()", text)
    )
    if not match:
        raise ValueError("is not one host name or IP address")
    if match[2] and not (len(match[2]) < 6 and 0 < int(match[2]) < 65536):
        raise ValueError("has a port outside 1-65535")
    return match[1], int(match[2]) if match[2] else None


class Variables:
    """A reader of environment variables, which notes in ``used`` those that it has found.

    Each value is cleaned, and an empty variable counts as unset.
    """

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self.used: dict[str, str] = {}

    def has(self, *names: str) -> bool:
        """Return whether all these variables are set."""
        return all(clean(self._environ.get(name, "")) for name in names)

    def text(self, name: str) -> str | None:
        if value := clean(self._environ.get(name, "")):
            self.used[name] = value
        return value or None

    def integer(self, name: str, low: int = 0, high: int = 2**32) -> int | None:
        if (value := self.text(name)) is None:
            return None
        if not re.fullmatch(r"\+?[0-9]{1,10}", value) or not low <= int(value) <= high:
            bounds = f"from {low} to {high}" if high < 2**32 else f"of {low} or more"
            self.reject(name, f"is not a whole number {bounds}", "Correct it or unset it.")
        return int(value)

    def peek_integer(self, name: str) -> int | None:
        """Return a whole number without noting it as used. Any other value counts as unset."""
        value = clean(self._environ.get(name, ""))
        return int(value) if re.fullmatch(r"\+?[0-9]{1,10}", value) else None

    def quote(self, *names: str) -> str:
        """Return those of the variables that are set, with their values, for a message."""
        return ", ".join(f"{name}={shown(self._environ[name])}" for name in names if self.has(name))

    def local_rank(self, name: str) -> int | None:
        """Return a local rank, or None also for -1, which several trainers set for none."""
        return None if clean(self._environ.get(name, "")) == "-1" else self.integer(name)

    def flag(self, name: str) -> bool:
        value = (self.text(name) or "0").lower()
        if value not in _YES + _NO:
            self.reject(name, "is neither on nor off", "Give 1 or 0.")
        return value in _YES

    def is_switch(self, name: str) -> bool:
        """Return whether the variable holds a word for on or off."""
        return clean(self._environ.get(name, "")).lower() in _YES + _NO

    def duration(self, name: str) -> float | None:
        value = self.text(name)
        try:
            return None if value is None else parse_duration(value)
        except ValueError as error:
            self.reject(name, str(error), "Write it as 90, 90s, 10m or 1:30:00.")

    def address(self, name: str) -> tuple[str | None, int | None]:
        value = self.text(name)
        try:
            return (None, None) if value is None else parse_address(value)
        except ValueError as error:
            self.reject(name, str(error), "Give the host of rank 0, as node1 or node1:29500.")

    def reject(self, name: str, problem: str, remedy: str) -> NoReturn:
        """Raise a ``UsageError`` that quotes the variable."""
        raise UsageError(f"{name}={shown(self._environ[name])} {problem}. {remedy}") from None
