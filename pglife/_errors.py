"""The exception types. Their facts are attributes, which pickle with them."""

from collections.abc import Iterable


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


class StageError(PglifeError):
    """A stage failed. ``stage`` is where the cause arose, ``ranks`` the job ranks at fault."""

    __module__ = "pglife"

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
