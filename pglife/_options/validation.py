"""The checks of what a user passes to pglife, which run before anything is created.

Most take the value and the argument's name. They return the value in the form that pglife uses, or
raise a ``UsageError`` that names the argument and says what to give instead.
"""

import contextlib
import inspect
import itertools
import math
import numbers
import operator
import os
import signal
from collections.abc import Callable, Collection, Iterable, Mapping, Set
from datetime import timedelta
from typing import Any, SupportsIndex

from pglife._errors import UsageError
from pglife._rendezvous.values import LONGEST, MOST_RANKS, clean, parse_duration
from pglife._storage.location import Location
from pglife._storage.parsing import location_of
from pglife._text import shown

Duration = float | timedelta | str
Ranks = Iterable[SupportsIndex]
Folder = str | os.PathLike[str]
Names = str | Iterable[str]
Signals = int | str | Iterable[int | str]
ExceptionTypes = type[BaseException] | tuple[type[BaseException], ...]

MOST_ITEMS = 10**6
LONGEST_TEXT = 10_000  # Names are limited, since each report and snapshot holds them.
# These signals cannot be caught, or they report an event and are no request to stop.
_UNFIT_TO_STOP = {
    signal.SIGKILL,
    signal.SIGSTOP,
    signal.SIGCHLD,
    signal.SIGPIPE,
    signal.SIGSEGV,
    signal.SIGBUS,
    signal.SIGFPE,
    signal.SIGILL,
    signal.SIGABRT,
}


def seconds(value: object, name: str) -> float:
    """Return a positive, finite number, ``timedelta`` or text such as ``"10m"`` as seconds."""
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(number, str):
        try:
            return parse_duration(clean(number))
        except ValueError as error:
            problem = str(error)
    elif isinstance(number, bool) or not isinstance(number, numbers.Real):
        problem = "is not a duration"
    elif not 0 < number <= LONGEST:  # type: ignore[operator]
        problem = "is not a positive, finite duration"
    else:
        return float(number)
    raise UsageError(
        f"{name}={shown(value)} {problem}. Give seconds above zero, such as 90, a text such as "
        "'10m' or '1:30:00', or a timedelta."
    )


def optional_seconds(value: object, name: str) -> float | None:
    return None if value is None else seconds(value, name)


def _as_integer(value: Any) -> int | None:
    """Return the value as an int, or None if it is no integer. A bool does not count as one."""
    try:
        is_flag = isinstance(value, bool) or "bool" in str(getattr(value, "dtype", ""))
        return None if is_flag else operator.index(value)
    except TypeError:
        return None


def whole(value: object, name: str, least: int = 0) -> int:
    """Return an integer that is at least ``least``."""
    number = _as_integer(value)
    if number is None or number < least:
        raise UsageError(
            f"{name}={shown(value)} is not a whole number of {least} or more. Give one that is."
        )
    return number


def truth(value: Any) -> bool:
    """Return the truth of a single value. A list of flags would be true whatever it held."""
    is_many = isinstance(value, Iterable) and not hasattr(value, "shape")
    if is_many or callable(value) or math.prod(getattr(value, "shape", ())) != 1:
        raise UsageError(
            f"flag={shown(value)} is not one truth value. Give one, such as `not loss.isfinite()` "
            "or `flags.any()`."
        )
    return bool(value)


def positive(value: object, name: str) -> int:
    return whole(value, name, 1)


def flag(value: object, name: str) -> bool:
    if not isinstance(value, bool):
        raise UsageError(f"{name}={shown(value)} is not a bool. Give True or False.")
    return value


def text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise UsageError(f"{name}={shown(value)} is not a string. Give one, such as 'train'.")
    if len(value) > LONGEST_TEXT:
        raise UsageError(
            f"{name}={shown(value[:40] + '...')} has {len(value):,} characters, and the limit is "
            f"{LONGEST_TEXT:,}. Give a shorter one."
        )
    return str.__str__(value)  # This gives the plain text of a subclass, such as an enum's member.


def rank_list(value: Any, name: str) -> tuple[int, ...]:
    """Return one or more distinct ranks, in the order given."""
    try:
        items = None if isinstance(value, (str, bytes)) else iter(value)
    except TypeError:
        items = None
    if items is None:
        raise UsageError(
            f"{name}={shown(value)} is no iterable of ranks. Give a list, such as [0]."
        )
    ranks: dict[int, None] = {}
    for item in items:
        rank = _as_integer(item)
        if rank is None:
            problem = f"holds {shown(item)}, which is not an integer. Give whole numbers"
            if "bool" in str(getattr(item, "dtype", type(item))):
                problem += ", and for a mask its nonzero()"
        elif not 0 <= rank < MOST_RANKS:
            problem = f"holds {rank}, which is out of range. Ranks count from 0 to the size less 1"
        elif rank in ranks:
            problem = f"holds rank {rank} twice. Name each rank once"
        else:
            ranks[rank] = None
            continue
        raise UsageError(f"{name}={shown(value)} {problem}.")
    if not ranks:
        raise UsageError(f"{name}={shown(value)} is empty. Name at least one rank.")
    return tuple(ranks)


def disjoint_parts(value: object) -> dict[str, tuple[int, ...]]:
    """Return the ranks of each part of a split, by name. No rank may be in two parts."""
    if not isinstance(value, Mapping) or not value:
        raise UsageError(
            f"parts={shown(value)} is empty or no mapping. Give names and ranks, such as "
            "{'actor': [0, 1], 'learner': [2, 3]}."
        )
    parts = {
        text(name, "a part's name"): rank_list(value[name], f"parts[{shown(name)}]")
        for name in value
    }
    owners: dict[int, str] = {}
    for name, ranks in parts.items():
        for rank in ranks:
            if owners.setdefault(rank, name) != name:
                raise UsageError(
                    f"parts {shown(owners[rank])} and {shown(name)} overlap: both hold rank "
                    f"{rank}. Give each rank to one part at most."
                )
    return parts


def _one_or_several(value: Any, most: int) -> list[Any]:
    """Return a single value as a list of one, or the first ``most`` items of an iterable."""
    if isinstance(value, str) or not isinstance(value, Iterable):
        return [value]
    return list(itertools.islice(value, most))


def part_names(value: Any, name: str, parts: Collection[str]) -> list[str]:
    """Return the sorted names of one or several of a split's ``parts``."""
    found = _one_or_several(value, MOST_RANKS)
    if not found or not all(isinstance(each, str) and each in parts for each in found):
        raise UsageError(
            f"{name}={shown(value)} does not name a part of the split. Its parts are "
            f"{shown(list(parts))}."
        )
    return sorted({text(each, name) for each in found})


def item_count(items: Any) -> int:
    """Return the number of a map's items.

    They must have the same item at each index on every rank, and be readable in any order.
    """
    is_indexed = hasattr(items, "__len__") and hasattr(items, "__getitem__")
    if not is_indexed or hasattr(items, "keys") or getattr(items, "ndim", 1) == 0:
        remedy = "sorted(items)" if isinstance(items, Set) else "list(items)"
        raise UsageError(
            f"items is a {type(items).__name__}, and not a sequence from which a team can take "
            f"any item by its index. Give one, such as {remedy}."
        )
    with contextlib.suppress(OverflowError):
        if len(items) <= MOST_ITEMS:
            return len(items)
    raise UsageError(
        f"items={shown(items)} is longer than the {MOST_ITEMS:,} that a map takes. Put several "
        "pieces of work in each item."
    )


def folder(value: object, name: str) -> Location:
    """Return a folder. A relative path is made absolute only when it is first used."""
    return location_of(value, name)


def folder_or_flag(value: object, name: str) -> Location | bool | None:
    """Return a folder, or True for the run's folder. False is the same as None."""
    if isinstance(value, bool):
        return value or None
    return location_of(value, name)


def name_list(value: Any, name: str) -> tuple[str, ...]:
    """Return one or several names of variables, such as ``args.run_name``, in sorted order."""
    found = _one_or_several(value, MOST_ITEMS)
    if not all(isinstance(each, str) for each in found):
        raise UsageError(
            f"{name}={shown(value)} holds what is no name. Give names as strings, such as "
            "['args.run_name', 'connection']."
        )
    return tuple(sorted({word.strip() for each in found for word in each.split(",")} - {""}))


def signal_list(value: Any, name: str) -> tuple[int, ...]:
    """Return the sorted numbers of one or several signals, each given by number or by name."""
    found = set()
    for item in _one_or_several(value, signal.NSIG):
        words = item.replace(",", " ").upper().split() if isinstance(item, str) else [item]
        for word in words:
            number = _signal_number(word)
            if number is None or number not in signal.valid_signals() - _UNFIT_TO_STOP:
                raise UsageError(
                    f"{name}={shown(value)} holds {shown(word)}, which is no signal that can ask a "
                    "job to stop. Give one such as signal.SIGTERM or 'SIGUSR1', or a list."
                )
            found.add(int(number))
    return tuple(sorted(found))


def _signal_number(word: object) -> int | None:
    if not isinstance(word, str):
        return _as_integer(word)
    if word.isdecimal():
        return int(word)
    return signal.Signals.__members__.get(f"SIG{word.removeprefix('SIG')}")


def plain_function(function: object, what: str) -> Callable[..., Any]:
    """Return the function, if calling it runs its body. ``what`` names the caller in an error."""
    if not callable(function) or isinstance(function, type):
        raise UsageError(f"{what} runs a function, and {shown(function)} is none. Give it one.")
    deferred = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
    if any(test(function) for test in deferred):
        raise deferred_body(function, what)
    return function


def deferred_body(function: object, what: str) -> UsageError:
    """Return the error for a generator or coroutine function, whose body would run too late."""
    name = getattr(function, "__qualname__", function)
    return UsageError(
        f"{what} cannot run {shown(name)}: the body of a generator or coroutine would run after "
        "the stage had ended. Use a plain function, or a `with` block around the code that runs it."
    )
