"""The exception types, and the mark on an exception that a signal handler has raised.

An error's facts are attributes, which are pickled with it. Each type names ``pglife`` as its
module, so that tracebacks and pickles show the public name.
"""

import signal
from collections.abc import Iterable
from typing import Any

_SIGNAL = "_pglife_signal"  # the attribute that marks what a signal handler has raised


class PglifeError(RuntimeError):
    """The base of every error that pglife raises."""

    __module__ = "pglife"


class UsageError(PglifeError):
    """A bad argument, or a call in the wrong place."""

    __module__ = "pglife"


class RendezvousError(PglifeError):
    """The ranks could not meet at ``address``. ``ranks`` are those missing or in conflict."""

    __module__ = "pglife"

    def __init__(self, report: str, *, address: str = "", ranks: Iterable[int] = ()) -> None:
        super().__init__(report)
        self.address = address
        self.ranks = tuple(ranks)


class ResumeError(PglifeError):
    """A record at ``path`` cannot be written or trusted."""

    __module__ = "pglife"

    def __init__(self, report: str, *, path: str = "") -> None:
        super().__init__(report)
        self.path = path


class StageError(PglifeError):
    """A stage failed. ``stage`` is where the cause arose, ``ranks`` the job ranks at fault."""

    __module__ = "pglife"

    index: int | None = None
    """In an error from ``pglife.map``, this is the index of the item that failed."""

    def __init__(self, report: str, *, stage: str = "", ranks: Iterable[int] = ()) -> None:
        super().__init__(report)
        self.stage = stage
        self.ranks = tuple(ranks)


class PeerFailedError(StageError):
    """Another rank raised. ``type``, ``message`` and ``traceback`` hold its exception as text."""

    __module__ = "pglife"

    def __init__(
        self,
        report: str,
        *,
        stage: str = "",
        ranks: Iterable[int] = (),
        type: str = "",
        message: str = "",
        traceback: str = "",
    ) -> None:
        super().__init__(report, stage=stage, ranks=ranks)
        self.type = type
        self.message = message
        self.traceback = traceback


class PeerLostError(StageError):
    """A process or host is gone. The job cannot go on."""

    __module__ = "pglife"


class StageMismatchError(StageError):
    """Ranks entered different stages, gave different options, or one left the job."""

    __module__ = "pglife"


class DeadlockError(StageError):
    """Ranks are in waits that provably cannot finish."""

    __module__ = "pglife"


class StageTimeoutError(StageError):
    """A timeout or deadline passed. The message says where each rank was."""

    __module__ = "pglife"


class Stopped(SystemExit):
    """The job was asked to stop by ``signal``. The exit code is 128 plus its number."""

    __module__ = "pglife"

    def __init__(self, signal: int) -> None:
        super().__init__(128 + signal)
        self.signal = _signal_of(signal)

    def __str__(self) -> str:
        return f"the job was asked to stop by {signal_name(self.signal)}"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (int(self.signal),), vars(self)


def mark_with_signal(error: BaseException, number: int) -> None:
    """Note that the handler of this signal has raised the exception."""
    vars(error).setdefault(_SIGNAL, int(number))


def signal_behind(error: BaseException) -> int | None:
    """Return the signal whose handler has raised the exception, if one has."""
    return vars(error).get(_SIGNAL)


def is_from_a_handler(error: BaseException) -> bool:
    """Return whether a signal handler has raised the exception."""
    return _SIGNAL in vars(error)


def _signal_of(number: int) -> int:
    """Return the member of ``signal.Signals`` with this number, or the number if there is none."""
    return next((each for each in signal.Signals if each == number), number)


def signal_name(number: int) -> str:
    return getattr(_signal_of(number), "name", f"signal {number}")
