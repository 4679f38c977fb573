"""A stage's first cause, in the form that every rank sees.

A ``Failure`` is written to the store as the stage's verdict. Each rank makes its exception from
that, and tags the exception with it, so that an outer stage knows what was reported already.
"""

import os
import re
import traceback
from collections.abc import Iterable, Iterator

import attrs

from pglife import _errors
from pglife._diagnostics import places
from pglife._errors import PeerFailedError, ResumeError, StageError, UsageError
from pglife._text import (
    as_strings,
    from_json,
    one_line,
    pack_ranks,
    printable,
    shown,
    to_json,
    unpack_ranks,
)

# Exceptions take no weak references, so the cause is an attribute of the exception. It is text, so
# that a pickled exception needs nothing of pglife.
_TAG = "_pglife_cause"
# A lost rank's report has one of these if that is known to be why it has ended.
CRASHED = "It crashed"
OUT_OF_MEMORY = "Its cgroup has counted an out-of-memory kill since the job began."
_LONGEST_SUMMARY = 300  # characters
# This is how torch raises the exception of a loader's worker again in its rank.
_FROM_A_WORKER = re.compile(r"Caught (?P<kind>\w+) (?P<where>in .*)\.\nOriginal (?P<trace>(?s:.*))")
_ERRORS: dict[str, type[StageError]] = {
    "raised": PeerFailedError,
    "lost": _errors.PeerLostError,
    "mismatch": _errors.StageMismatchError,
    "deadlock": _errors.DeadlockError,
    "timeout": _errors.StageTimeoutError,
}


def _as_ranks(ranks: Iterable[int] | str) -> tuple[int, ...]:
    """Accept both forms: errors pickled before 0.2 hold a list, and later ones packed text."""
    return tuple(unpack_ranks(ranks) if isinstance(ranks, str) else ranks)


@attrs.frozen(kw_only=True)
class Failure:
    """Why a stage has failed, who is to blame, and the report that says so."""

    kind: str = attrs.field(validator=attrs.validators.in_(_ERRORS))
    stage: str
    ranks: tuple[int, ...] = attrs.field(converter=_as_ranks)  # the job ranks that are blamed
    report: str
    reporter: int  # the rank that prints the whole report if nobody catches the error
    # If a rank has raised, these are its exception's class and bases, its text and its traceback.
    types: tuple[str, ...] = attrs.field(default=(), converter=as_strings)
    message: str = ""
    traceback: str = ""
    remedy: str = ""  # what pglife knows of that exception's cause
    path: str = ""  # the path of a ResumeError
    index: int | None = None  # the position of the map's item that failed
    origin: int = 0  # the raised exception's id() on its own rank
    through: str = ""  # the key of the last scope that the exception came out of
    strands: bool = False  # True if its rank may have left the others to connect without it
    token: str = attrs.field(factory=lambda: os.urandom(6).hex())  # tells failures apart

    def encode(self) -> bytes:
        return to_json({**attrs.asdict(self, recurse=False), "ranks": pack_ranks(self.ranks)})

    @staticmethod
    def decode(data: bytes | str) -> "Failure":
        return from_json(data, lambda fields: Failure(**fields), "a stage's verdict")

    def error(self) -> StageError:
        """Return what a rank raises when the fault is not its own exception."""
        error = _ERRORS[self.kind](
            printable(self.report, 64_000), stage=self.stage, ranks=self.ranks
        )
        if self.index is not None:
            error.index = self.index
        if isinstance(error, PeerFailedError):
            error.type = one_line(short_name(self.types[0]))
            error.message = printable(self.message, 64_000)
            error.traceback = printable(self.traceback, 64_000)
        self.tag(error)
        return error

    def error_at_exit(self) -> Exception:
        """Return the error as it comes out of the stage.

        Every rank raises a ``ResumeError`` alike.
        """
        if not self.is_a(ResumeError):
            return self.error()
        return ResumeError(printable(self.message, 64_000), path=self.path)

    def tag(self, error: BaseException) -> None:
        """Attach this failure to the exception, where ``cause_of`` finds it."""
        vars(error)[_TAG] = self.encode().decode()

    def with_evidence(self, lines: str) -> "Failure":
        """Return this failure with more lines after the first of its report."""
        first, _, rest = self.report.partition("\n")
        return attrs.evolve(self, report=f"{first}\n{lines}\n{rest}") if lines else self

    def is_about(self, error: BaseException) -> bool:
        """Return whether this is the report of this very exception."""
        return self.kind == "raised" and self.origin == id(error)

    def is_a(self, *types: type[BaseException]) -> bool:
        """Return whether the first cause was an instance of one of these types."""
        names = self.types or type_names(_ERRORS[self.kind])
        return any(type_names(each)[0] in names for each in types)

    @property
    def headline(self) -> str:
        return one_line(self.report.partition("\n")[0], 500)


def cause_of(error: BaseException) -> Failure | None:
    """Return the failure that ``error`` has already reported, if it has come out of a stage."""
    tag = vars(error).get(_TAG)
    return Failure.decode(tag) if tag else None


def caused_by(error: BaseException, *types: type[BaseException]) -> bool:
    """Return whether the first cause of the stage that raised ``error`` was one of ``types``.

    The answer is the same on every rank, although the culprit raises its own exception and the
    others raise ``PeerFailedError``. For an error that came from no stage, it is ``isinstance``.
    """
    if not isinstance(error, BaseException):
        raise UsageError(f"error={shown(error)} is no exception. Pass the one that was caught.")
    checked = exception_types(types, "types")
    failure = cause_of(error)
    return failure.is_a(*checked) if failure else isinstance(error, checked)


def exception_types(value: object, name: str) -> tuple[type[BaseException], ...]:
    """Return the user's argument ``name`` as a flat tuple of types, or raise ``UsageError``."""
    if isinstance(value, type) and issubclass(value, BaseException):
        return (value,)
    if isinstance(value, (tuple, list)) and value:
        return tuple(each for item in value for each in exception_types(item, name))
    raise UsageError(
        f"{name}={shown(value)} is no exception type. Give one, such as OSError, or a tuple."
    )


def type_names(kind: type) -> tuple[str, ...]:
    """Return the names of a class and its bases, in a form that compares across processes.

    The main module has another name in a spawned process.
    """
    names = (f"{each.__module__}:{each.__qualname__}" for each in kind.__mro__[:-1])
    return tuple(name.replace("__mp_main__:", "__main__:") for name in names)


def short_name(type_name: str) -> str:
    """Return the bare class name in one of ``type_names``."""
    return type_name.partition(":")[2].rpartition(".")[2]


def chain(error: BaseException) -> Iterator[BaseException]:
    """Yield the error and those behind it, newest first."""
    seen: set[int] = set()
    link: BaseException | None = error
    while link is not None and id(link) not in seen:
        seen.add(id(link))
        yield link
        link = link.__cause__ or link.__context__


def _summary(kind: str, message: str) -> str:
    """Return an exception in one line. The traceback below it has the whole message."""
    wrapped = _FROM_A_WORKER.fullmatch(message)
    if not wrapped:
        first = message.strip().partition("\n")[0]
        return _shortened(f"{kind}: {first}" if first else kind)
    # The exception's own line is the first that is not indented, after the last frame.
    last_frames = wrapped["trace"].rpartition("Traceback (most recent call last):\n")[2]
    own = next((line for line in last_frames.split("\n") if not line.startswith(" ")), "")
    original = own.partition(": ")[2]
    said = _shortened(f"{wrapped['kind']}: {original}" if original else wrapped["kind"])
    place = "  ".join(places.in_printed_traceback(last_frames)).rstrip()
    return f"{said} ({one_line(wrapped['where'])}{f', at {place}' if place else ''})"


def _shortened(line: str) -> str:
    """Return a long line's first sentences, or else its two ends."""
    sentences, stop, _ = line[:_LONGEST_SUMMARY].rpartition(". ")
    if stop and len(line) > _LONGEST_SUMMARY:
        line = f"{sentences}. [...]"
    return one_line(line, _LONGEST_SUMMARY)


def raised(error: BaseException, stage: str, rank: int, where: str, advice: str = "") -> Failure:
    """Describe this rank's own exception, whatever it does when printed."""
    types = type_names(type(error))
    try:
        message = printable(str(error), 4_000)
    except Exception:
        message = "<the exception cannot be printed>"
    try:
        trace = printable("".join(traceback.format_exception(error)).rstrip())
    except Exception:
        trace = printable("".join(traceback.format_tb(error.__traceback__)).rstrip())
    summary = _summary(short_name(types[0]), message)
    lines = [f"stage {shown(stage)} failed: rank {rank} ({where}) raised {summary}"]
    lines += [f"  {line}" for line in trace.split("\n")]
    if advice not in message:  # This also skips empty advice.
        lines.append(advice)
    return Failure(
        kind="raised",
        stage=stage,
        ranks=[rank],
        report="\n".join(lines),
        reporter=rank,
        types=types,
        message=message,
        traceback=trace,
        remedy="" if advice in message else advice,
        path=error.path if isinstance(error, ResumeError) else "",
        origin=id(error),
    )
