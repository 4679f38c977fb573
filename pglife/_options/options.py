"""Arguments, checked before anything is created."""

import contextlib
import inspect
import itertools
import math
import numbers
import operator
import os
import re
import signal
from collections.abc import Callable, Collection, Iterable, Mapping, Set
from datetime import timedelta
from pathlib import Path
from typing import Any, SupportsIndex

import attrs

from pglife._diagnostics.failure import exception_types, short_name, type_names
from pglife._errors import UsageError, signal_name
from pglife._monitor.stop_signals import USUAL
from pglife._rendezvous.values import LONGEST, MOST_RANKS
from pglife._resume import key_digests
from pglife._text import pack_ranks, shown
from pglife._torch.backends import checked_backend

Duration = float | timedelta
Ranks = Iterable[SupportsIndex]
Folder = str | os.PathLike[str]
Names = str | Iterable[str]
Signals = int | str | Iterable[int | str]

WARN_AFTER = 30.0
MOST_ITEMS = 10**6
DEEPEST = 64  # scopes inside a world, each of which holds a group
LONGEST_TEXT = 10_000  # characters, since each report and snapshot holds the names
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+]+:/")  # `pathlib` leaves one slash of the two.
_NO_REQUESTS = {
    *(signal.SIGKILL, signal.SIGSTOP, signal.SIGCHLD, signal.SIGPIPE),
    *(signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT),
}


def seconds(value: object, name: str) -> float:
    number = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        problem = "is not a duration"
    elif not 0 < number <= LONGEST:  # type: ignore[operator]
        problem = "is not a positive, finite duration"
    else:
        return float(number)
    raise UsageError(
        f"{name}={shown(value)} {problem}. Give seconds above zero, such as 90, or a timedelta."
    )


def optional_seconds(value: object, name: str) -> float | None:
    return None if value is None else seconds(value, name)


def _index(value: Any) -> int | None:
    try:
        is_flag = isinstance(value, bool) or "bool" in str(getattr(value, "dtype", ""))
        return None if is_flag else operator.index(value)
    except TypeError:
        return None


def whole(value: object, name: str, least: int = 0) -> int:
    number = _index(value)
    if number is None or number < least:
        raise UsageError(
            f"{name}={shown(value)} is not a whole number of {least} or more. Give one that is."
        )
    return number


def truth(value: Any) -> bool:
    """Of one value. A list of flags would count as true whatever it held."""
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
    return str.__str__(value)  # the plain text of a subclass, such as an enum's member


def rank_list(value: Any, name: str) -> tuple[int, ...]:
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
        rank = _index(item)
        if rank is None:
            problem = f"holds {shown(item)}, which is not an integer. Give whole numbers"
            problem += ", and for a mask its nonzero()" * (
                "bool" in str(getattr(item, "dtype", type(item)))
            )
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


def part_names(value: Any, name: str, parts: Collection[str]) -> list[str]:
    """One name or several."""
    is_one = isinstance(value, str) or not isinstance(value, Iterable)
    found = [value] if is_one else list(itertools.islice(value, MOST_RANKS))
    if not found or not all(isinstance(each, str) and each in parts for each in found):
        raise UsageError(
            f"{name}={shown(value)} does not name a part of the split. Its parts are "
            f"{shown(list(parts))}."
        )
    return sorted({text(each, name) for each in found})


def item_count(items: Any) -> int:
    """Of what has the same item at each index on every rank, and can be read in any order."""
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


def folder(value: Any, name: str) -> Path:
    """As it was given. It is made absolute at the stage's entry."""
    written = os.fsdecode(value) if isinstance(value, (str, bytes, os.PathLike)) else ""
    if not written.strip() or "\0" in written or _URL.match(written.strip()):
        raise UsageError(
            f"{name}={shown(value)} is no path of a folder. Give one that every rank has mounted, "
            "such as 'runs/7'."
        )
    if variable := re.match(r"\$\{?[A-Za-z_]\w*\}?", written.strip()):
        raise UsageError(
            f"{name}={shown(value)} begins with {variable[0]}, which only a shell expands. Give "
            "its value, as os.path.expandvars does."
        )
    path = Path(os.path.expanduser(written.strip()))
    if str(path).startswith("~"):
        raise UsageError(f"{name}={shown(value)} begins with an unknown user. Give a full path.")
    return path


def name_list(value: Any, name: str) -> tuple[str, ...]:
    """One name or several, such as ``args.run_name``."""
    is_one = isinstance(value, str) or not isinstance(value, Iterable)
    found = [value] if is_one else list(itertools.islice(value, MOST_ITEMS))
    if not all(isinstance(each, str) for each in found):
        raise UsageError(
            f"{name}={shown(value)} holds what is no name. Give names as strings, such as "
            "['args.run_name', 'connection']."
        )
    return tuple(sorted({word.strip() for each in found for word in each.split(",")} - {""}))


def signal_list(value: Any, name: str) -> tuple[int, ...]:
    """One signal or several, each as a number or a name."""
    is_one = isinstance(value, str) or not isinstance(value, Iterable)
    found = set()
    for item in [value] if is_one else itertools.islice(value, signal.NSIG):
        for word in item.replace(",", " ").upper().split() if isinstance(item, str) else [item]:
            number = _index(word)
            if isinstance(word, str):
                named = signal.Signals.__members__.get(f"SIG{word.removeprefix('SIG')}")
                number = int(word) if word.isdecimal() else named
            if number is None or number not in signal.valid_signals() - _NO_REQUESTS:
                raise UsageError(
                    f"{name}={shown(value)} holds {shown(word)}, which is no signal that can ask a "
                    "job to stop. Give one such as signal.SIGTERM or 'SIGUSR1', or a list."
                )
            found.add(int(number))
    return tuple(sorted(found))


def plain_function(function: object, what: str) -> Callable[..., Any]:
    if not callable(function) or isinstance(function, type):
        raise UsageError(f"{what} runs a function, and {shown(function)} is none. Give it one.")
    deferred = inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction
    if any(test(function) for test in deferred):
        raise deferred_body(function, what)
    return function


def deferred_body(function: object, what: str) -> UsageError:
    name = getattr(function, "__qualname__", function)
    return UsageError(
        f"{what} cannot run {shown(name)}: the body of a generator or coroutine would run after "
        "the stage had ended. Use a plain function, or a `with` block around the code that runs it."
    )


def _check(kind: type, fields: list[Any]) -> list[Any]:
    """Gives each field that has a check its converter, whose errors name the field."""

    def converter(field: Any) -> Callable[[Any], Any]:
        check, is_optional = field.metadata["check"], field.default is None
        return lambda value: None if value is None and is_optional else check(value, field.name)

    return [each.evolve(converter=converter(each)) if each.metadata else each for each in fields]


@attrs.frozen(kw_only=True, field_transformer=_check)
class Request:
    """What ``stage``, ``split``, ``map`` or ``group`` was asked for."""

    kind: str
    name: str = attrs.field(default="", metadata={"check": text})
    ranks: tuple[int, ...] | None = attrs.field(default=None, metadata={"check": rank_list})
    parts: dict[str, tuple[int, ...]] | None = None
    backend: str | None = attrs.field(default=None, metadata={"check": checked_backend})
    timeout: float | None = attrs.field(default=None, metadata={"check": seconds})
    deadline: float | None = attrs.field(default=None, metadata={"check": seconds})
    reuse: bool = attrs.field(default=False, metadata={"check": flag})
    retries: int = attrs.field(default=0, metadata={"check": whole})
    retry_on: tuple[type[BaseException], ...] = attrs.field(
        default=(Exception,), metadata={"check": exception_types}
    )
    share: bool = attrs.field(default=False, metadata={"check": flag})
    resume: Path | None = attrs.field(default=None, metadata={"check": folder})
    version: str | None = attrs.field(  # its digest
        default=None, metadata={"check": key_digests.of_plain_data}
    )
    ignore: tuple[str, ...] = attrs.field(default=(), metadata={"check": name_list})
    stop_on: tuple[int, ...] | None = attrs.field(default=None, metadata={"check": signal_list})
    items: int | None = None  # how many a map has
    sketch: str = ""  # a digest of them
    ranks_each: int = attrs.field(default=1, metadata={"check": positive})

    @property
    def signals(self) -> tuple[int, ...]:
        return USUAL if self.stop_on is None and self.resume else self.stop_on or ()

    @classmethod
    def of(cls, kind: str, **given: Any) -> "Request":
        """From the user's arguments, whose types are wider than the fields'."""
        return cls(kind=kind, **given)

    def of_an_item(self) -> "Request":
        """The map itself hears the signals."""
        alike = {"reuse": True, "share": True, "stop_on": (), "items": None, "ranks_each": 1}
        resume = self.resume and self.resume.absolute()  # an item may change the directory
        return attrs.evolve(self, kind="stage", resume=resume, **alike)  # type: ignore[arg-type]

    def require_within(self, size: int, enclosing: str) -> None:
        lists = {f"parts[{shown(name)}]": ranks for name, ranks in (self.parts or {}).items()}
        for name, ranks in (lists or {"ranks": self.ranks or ()}).items():
            if max(ranks, default=0) >= size:
                raise UsageError(
                    f"{name}={shown(list(ranks))} holds {max(ranks)}, which is out of range: the "
                    f"enclosing stage {shown(enclosing)} has size {size}. Give ranks from 0 to "
                    f"{size - 1}, in that stage's numbering."
                )

    def describe(self) -> str:
        """The call as it could have been written. Ranks agree on a stage by comparing this."""
        arguments = [repr(self.name)] * (self.kind != "group")
        if self.parts:
            parts = (f"{name!r}: {_listed(ranks)}" for name, ranks in sorted(self.parts.items()))
            arguments.append(f"{{{', '.join(parts)}}}")
        if self.items is not None:
            arguments.append(f"<{self.items} items, {self.sketch}>, ranks_each={self.ranks_each}")
        if self.ranks:
            arguments.append(f"ranks={_listed(self.ranks)}")
        for name in ("backend", "timeout", "deadline", "reuse", "retries", "share"):
            if value := getattr(self, name):
                arguments.append(f"{name}={value!r}")
        if self.resume:  # ranks may reach one folder by different paths
            arguments += ["resume=...", *[f"version=<{self.version}>"] * bool(self.version)]
        if self.stop_on is not None:
            arguments.append(f"stop_on=[{', '.join(map(signal_name, self.stop_on))}]")
        if self.retry_on != (Exception,):
            names = sorted({short_name(type_names(kind)[0]) for kind in self.retry_on})
            arguments.append(f"retry_on=({', '.join(names)})")
        return f"{self.kind}({', '.join(arguments)})"


def _listed(ranks: tuple[int, ...]) -> str:
    return str(list(ranks)) if len(ranks) <= 8 else f"[{pack_ranks(ranks)}]"


@attrs.frozen(kw_only=True, field_transformer=_check)
class WorldOptions:
    """What ``world`` was asked for; None where it was not."""

    backend: str | None = None  # unchecked, since it may be an adopted group's
    timeout: float | None = attrs.field(default=None, metadata={"check": seconds})
    rendezvous_timeout: float | None = attrs.field(default=None, metadata={"check": seconds})
    rank: int | None = attrs.field(default=None, metadata={"check": whole})
    world_size: int | None = attrs.field(default=None, metadata={"check": positive})
    init_method: str | None = attrs.field(default=None, metadata={"check": text})
    devices_per_rank: int | None = None
    grace: float | None = None
    warn_after: float | None = attrs.field(default=None, metadata={"check": seconds})
    strict: bool | None = attrs.field(default=None, metadata={"check": flag})

    @classmethod
    def of(cls, **given: Any) -> "WorldOptions":
        return cls(**given)

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in attrs.asdict(self).items() if value is not None}
