"""What the libraries in a rank are doing, as far as that can explain a failure."""

from typing import Any

import attrs

from pglife._diagnostics.calls import Call
from pglife._text import as_strings, from_json


@attrs.frozen
class Frame:
    """One frame of a stack, in the user's code or in a library's."""

    function: str  # with its library, as in "transformers: Trainer.train"
    place: str
    source: str


@attrs.frozen
class Unused:
    """The parameters of one FSDP2 module that have had no gradient, from one backward on."""

    since: int  # the count of the module's gradient reductions, from 1
    names: tuple[str, ...] = attrs.field(converter=as_strings)


@attrs.frozen
class Shard:
    """A module that FSDP2 has sharded, and whose gradients it reduces in one collective."""

    name: str  # empty for the root
    peers: str  # the packed job ranks with which this rank shares it
    twin: int  # how many modules of other models had this name and these peers before
    reductions: int
    changes: tuple[Unused, ...]  # the latest few, oldest first

    def unused_in(self, reduction: int) -> tuple[str, ...] | None:
        """Return the parameters that one reduction left out, or None if that is forgotten."""
        earlier = [each.names for each in self.changes if each.since <= reduction]
        return earlier[-1] if earlier else None


@attrs.frozen
class Forward:
    """A module of FSDP2 whose forward has run in this step."""

    name: str
    peers: str  # as in a `Shard`


@attrs.frozen
class LoggedKey:
    """A key that Lightning averages over the ranks, and the line that first logged it."""

    name: str
    hook: str  # the key of its stage, and a method such as "validation_step"
    place: str
    source: str


@attrs.frozen
class Training:
    """The state of a library's trainer."""

    stop_flag: str  # the attribute that asks it to stop, as its user would write it
    is_stopping: bool  # True if that is set before the last step


@attrs.frozen(kw_only=True)
class Clues:
    """One rank's clues. Those of a library that it does not use are empty."""

    trainer: Training | None = None
    logged: tuple[LoggedKey, ...] = ()
    shards: tuple[Shard, ...] = ()
    forwards: tuple[Forward, ...] = ()  # in their order, and only while it is inside FSDP2
    can_reduce_unused: bool = False  # True if this torch has set_reduce_scatter_unused_params
    in_pipeline: bool = False
    # This is what it last launched on the host: a collective, and sends of different shapes.
    recent: tuple[Call, ...] = ()

    @staticmethod
    def decode(data: bytes) -> "Clues":
        return from_json(data, Clues.of, "a rank's clues")

    @staticmethod
    def of(fields: dict[str, Any]) -> "Clues":
        """Build the clues from their decoded JSON."""
        fields["trainer"] = fields["trainer"] and Training(**fields["trainer"])
        fields["logged"] = tuple(LoggedKey(**each) for each in fields["logged"])
        fields["forwards"] = tuple(Forward(**each) for each in fields["forwards"])
        fields["recent"] = tuple(Call(**each) for each in fields["recent"])
        for shard in fields["shards"]:
            shard["changes"] = tuple(Unused(**each) for each in shard["changes"])
        fields["shards"] = tuple(Shard(**each) for each in fields["shards"])
        return Clues(**fields)
