"""The options of stages and worlds.

Each option of a stage is one field of ``Request``, which gives its default, its check and how it is
shown. The public signatures, the refusal of unknown keywords and the comparison between ranks all
follow from that. To add an option:

1. Add its field to ``Request``. Ranks compare it, unless its declaration says otherwise.
2. Add the type that a caller may give to one of the ``...Keywords`` classes below. Which one
   decides which functions take it.
3. Read ``request.NAME`` where it takes effect, and describe it in the public docstring.
"""

from collections.abc import Iterable
from typing import Any, TypedDict

import attrs

from pglife._diagnostics.failure import exception_types, short_name, type_names
from pglife._errors import UsageError, signal_name
from pglife._monitor.stop_signals import USUAL
from pglife._options import validation
from pglife._options.declaring import Compare, declaration_of, option, with_checks
from pglife._options.validation import Duration, ExceptionTypes, Folder, Names, Signals
from pglife._storage.location import Location
from pglife._text import pack_ranks, shown
from pglife._torch.backends import checked_backend

WARN_AFTER = 30.0  # the default of `world(warn_after=)`, in seconds
DEEPEST = 64  # the most scopes that may be open inside a world, since each holds a group


class SplitKeywords(TypedDict, total=False):
    """The options that ``split``, ``map`` and ``stage`` all take, as a caller may give them."""

    backend: str | None
    timeout: Duration | None
    deadline: Duration | None


class MapKeywords(SplitKeywords, total=False):
    """The options that ``map`` and ``stage`` take."""

    retries: int
    retry_on: ExceptionTypes
    resume: Folder | bool | None
    version: object
    ignore: Names


class StageKeywords(MapKeywords, total=False):
    """The options that ``stage`` takes.

    ``ranks`` and ``share`` decide its return type, so its overloads name those two themselves.
    """

    reuse: bool
    stop_on: Signals | None


def _show_ranks(ranks: tuple[int, ...]) -> str:
    return str(list(ranks)) if len(ranks) <= 8 else f"[{pack_ranks(ranks)}]"


def _show_digest(digest: str) -> str:
    return f"<{digest}>"


def _show_signals(numbers: Iterable[int]) -> str:
    return f"[{', '.join(map(signal_name, numbers))}]"


def _show_exception_types(kinds: Iterable[type]) -> str:
    names = sorted({short_name(type_names(kind)[0]) for kind in kinds})
    return f"({', '.join(names)})"


@attrs.frozen(kw_only=True, field_transformer=with_checks)
class Request:
    """The checked arguments of one call of ``stage``, ``split``, ``map`` or ``group``.

    ``describe`` writes the options in the order of these fields.
    """

    # --- What is run.
    kind: str = option(attrs.NOTHING, is_leading=True)  # the name of the public function
    name: str = option("", validation.text, is_leading=True)
    parts: dict[str, tuple[int, ...]] | None = option(None, is_leading=True)
    items: int | None = option(None, is_leading=True)  # the number of a map's items
    items_digest: str = option("", is_leading=True)
    ranks_each: int = option(1, validation.positive, is_leading=True)

    # --- The options.
    ranks: tuple[int, ...] | None = option(None, validation.rank_list, show=_show_ranks)
    backend: str | None = option(None, checked_backend)
    timeout: float | None = option(None, validation.seconds)
    deadline: float | None = option(None, validation.seconds)
    reuse: bool = option(False, validation.flag)
    retries: int = option(0, validation.whole)
    share: bool = option(False, validation.flag)
    # True stands for the run's folder. Ranks may reach one folder by different paths.
    resume: Location | bool | None = option(
        None, validation.folder_or_flag, compare=Compare.PRESENCE
    )
    # This is a digest of the user's value. It takes `_resume` to check the value and to digest it,
    # and that is a higher layer, so `_api/keywords.py` does both.
    version: str | None = option(None, show=_show_digest, only_with="resume")
    ignore: tuple[str, ...] = option((), validation.name_list, compare=Compare.NOTHING)
    stop_on: tuple[int, ...] | None = option(None, validation.signal_list, show=_show_signals)
    retry_on: tuple[type[BaseException], ...] = option(
        Exception, exception_types, show=_show_exception_types
    )

    @classmethod
    def of(cls, kind: str, **given: Any) -> "Request":
        """Build a request from the user's arguments, whose types are wider than the fields'."""
        return cls(kind=kind, **given)

    @property
    def signals(self) -> tuple[int, ...]:
        """The signals that stop the stage: those of ``stop_on``, or the default for ``resume``."""
        if self.stop_on is not None:
            return self.stop_on
        return USUAL if self.resume else ()

    def require_within(self, size: int, enclosing: str) -> None:
        """Raise if a rank is named that the ``enclosing`` stage, of ``size`` ranks, lacks."""
        if self.parts:
            lists = {f"parts[{shown(name)}]": ranks for name, ranks in self.parts.items()}
        else:
            lists = {"ranks": self.ranks or ()}
        for name, ranks in lists.items():
            if max(ranks, default=0) >= size:
                raise UsageError(
                    f"{name}={shown(list(ranks))} holds {max(ranks)}, which is out of range: the "
                    f"enclosing stage {shown(enclosing)} has size {size}. Give ranks from 0 to "
                    f"{size - 1}, in that stage's numbering."
                )

    def describe(self) -> str:
        """Return the call as it could have been written, without the options left at default.

        Ranks agree on a stage by comparing this text.
        """
        arguments = [*self._leading_arguments(), *self._keyword_arguments()]
        return f"{self.kind}({', '.join(arguments)})"

    def _leading_arguments(self) -> list[str]:
        arguments = []
        if self.kind != "group":
            arguments.append(repr(self.name))
        if self.parts:
            parts = (f"{name!r}: {_show_ranks(self.parts[name])}" for name in sorted(self.parts))
            arguments.append(f"{{{', '.join(parts)}}}")
        if self.items is not None:
            arguments.append(
                f"<{self.items} items, {self.items_digest}>, ranks_each={self.ranks_each}"
            )
        return arguments

    def _keyword_arguments(self) -> list[str]:
        arguments = []
        for field in attrs.fields(type(self)):
            declared = declaration_of(field)
            if declared.is_leading or declared.compare is Compare.NOTHING:
                continue
            value = getattr(self, field.name)
            default = field.converter(field.default) if field.converter else field.default
            if value == default:
                continue
            if declared.only_with and not getattr(self, declared.only_with):
                continue
            text = "..." if declared.compare is Compare.PRESENCE else declared.show(value)
            arguments.append(f"{field.name}={text}")
        return arguments


@attrs.frozen(kw_only=True, field_transformer=with_checks)
class WorldOptions:
    """The checked arguments of ``world``, with None for each that was not given.

    An open world holds the settings that are in force in one of these too.
    """

    # `world()` checks the user's backend itself, since this field may hold an adopted group's.
    backend: str | None = None
    timeout: float | None = option(None, validation.seconds)
    rendezvous_timeout: float | None = option(None, validation.seconds)
    rank: int | None = option(None, validation.whole)
    world_size: int | None = option(None, validation.positive)
    init_method: str | None = option(None, validation.text)
    # `world()` checks these two as well, since a user may not give None for them.
    devices_per_rank: int | None = None
    grace: float | None = None
    warn_after: float | None = option(None, validation.seconds)
    strict: bool | None = option(None, validation.flag)
    folder: Location | None = option(None, validation.folder)

    @classmethod
    def of(cls, **given: Any) -> "WorldOptions":
        """Build the options from the user's arguments, whose types are wider than the fields'."""
        return cls(**given)

    def given(self) -> dict[str, Any]:
        """Return the options that are not None, by name."""
        values = attrs.asdict(self, recurse=False)
        return {name: value for name, value in values.items() if value is not None}
