"""What a loop with ``keep`` is given: the stage that it runs in, and its options."""

from collections.abc import Sequence
from typing import Any, Protocol

import attrs

from pglife._resume.attempt import Attempt
from pglife._resume.draft import Save


class Host(Protocol):
    """The stage, which writes the records."""

    attempt: Attempt
    writing_time: float

    @property
    def is_writing(self) -> bool: ...
    @property
    def is_innermost(self) -> bool: ...
    @property
    def is_cut_short(self) -> bool: ...
    @property
    def has_other_work(self) -> bool: ...
    @property
    def wrappers(self) -> Sequence[Any]: ...
    def connect(self) -> object: ...
    def await_record(self) -> None: ...
    def write(self, save: Save) -> None: ...
    def reading(self) -> Any: ...


@attrs.frozen(kw_only=True)
class Options:
    named: dict[str, object]
    save_every: float | None
    keep_last: int
    loop_class: type  # This is the class of what `lockstep` returns.
