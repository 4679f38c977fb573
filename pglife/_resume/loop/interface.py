"""What a loop with ``keep`` is given from outside: the writer of its records, and its options."""

from collections.abc import Sequence
from typing import Any, Protocol

import attrs

from pglife._core.catching import Catching
from pglife._resume.attempt import Attempt
from pglife._resume.draft import Save


class RecordWriter(Protocol):
    """What a loop needs of its stage. ``Resuming`` provides it."""

    attempt: Attempt
    writing_time: float  # the seconds that the last record took to write

    @property
    def is_writing(self) -> bool:
        """Return whether a record is being written in the background."""

    @property
    def is_innermost(self) -> bool:
        """Return whether no other stage is open inside this one."""

    @property
    def is_cut_short(self) -> bool:
        """Return whether a stop or a signal may have made the user's code leave early."""

    @property
    def has_other_work(self) -> bool:
        """Return whether the stage has other work in the background, which may yet fail it."""

    @property
    def wrappers(self) -> Sequence[Any]:
        """Return the stage's DDP wrappers."""

    def connect(self) -> object:
        """Make the process group over which records are written. Every member calls this."""

    def await_record(self) -> None:
        """Wait for the record that is being written, and raise if the job has failed."""

    def write(self, save: Save) -> None:
        """Start to write a record in the background. Every member calls this."""

    def reading(self) -> Catching:
        """Return a context in which an ``OSError`` becomes a ``ResumeError``."""


@attrs.frozen(kw_only=True)
class KeepOptions:
    """The arguments of ``lockstep`` that concern ``keep``."""

    named: dict[str, object]  # the objects in a dict for `keep`
    save_every: float | None
    keep_last: int
    loop_class: type  # the class of what `lockstep` returns
