"""The evidence that a rule is given, for each kind of failure."""

from collections.abc import Iterable, Mapping, Sequence

import attrs

from pglife._diagnostics.calls import Call
from pglife._diagnostics.clues import Clues
from pglife._diagnostics.diagnosis import Deadlock
from pglife._diagnostics.rank_snapshot import Snapshot, Snapshots
from pglife._policy import Policy
from pglife._text import name_ranks, one_line

_MOST_NAMES = 10


@attrs.frozen
class Stuck:
    """A deadlock, with the snapshots of the whole job."""

    proof: Deadlock
    snapshots: Snapshots
    blamed: Sequence[int]
    policy: Policy

    @property
    def ranks(self) -> list[Snapshot]:
        """These are the ranks that wait for each other directly."""
        return [self.snapshots[rank] for rank in self.proof.ends or self.proof.ranks]

    @property
    def clues(self) -> dict[int, Clues]:
        return {each.rank: each.clues for each in self.ranks}


@attrs.frozen
class Death:
    """The end of a process that gloo may have aborted."""

    rank: int
    last_clues: Clues | None  # what it had put in the store, if anything
    others: Snapshots

    @property
    def clues(self) -> dict[int, Clues]:
        found = {rank: each.clues for rank, each in self.others.items()}
        return {**found, self.rank: self.last_clues} if self.last_clues else found


@attrs.frozen(kw_only=True)
class Replica:
    """A model in a DDP wrapper."""

    names: Sequence[str]  # its trained parameters, in the reducer's order
    unreduced: Sequence[str]  # those that the last backward has not reached
    finds_unused: bool


@attrs.frozen(kw_only=True)
class Raised:
    """A rank's own exception, and the state of the rank."""

    message: str = ""
    in_backward: bool = False
    in_reentrant_checkpoint: bool = False
    in_pipeline: bool = False
    replicas: Sequence[Replica] = ()
    sends: Sequence[Call] = ()  # the latest, oldest first
    destroyed_default: str = ""  # the line that destroyed the default group, if it is gone
    destroyed_other: str = ""  # the line that last destroyed any other group
    live_groups: Mapping[str, int] = attrs.field(factory=dict)  # by the line that made them


def subject(chosen: Iterable[Snapshot]) -> str:
    """Name these ranks, for the start of a sentence."""
    return name_ranks(each.rank for each in chosen).capitalize()


def listed(names: Sequence[str]) -> str:
    """Join the names of parameters or modules. Of many, only the first are given."""
    more = len(names) - _MOST_NAMES
    text = ", ".join(map(one_line, names[:_MOST_NAMES]))
    return f"{text} and {more} more" if more > 0 else text
