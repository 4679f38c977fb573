"""What one rank is doing at one moment."""

import enum
import json
import sys
from collections.abc import Mapping
from typing import Any

import attrs

from pglife._diagnostics.failure import Failure


class Detail(enum.IntEnum):
    PLACE = 0  # where the rank is: microseconds
    PROOF = 1  # what a blocked rank waits for: reads the flight recorder
    STATUS = 2  # the same for any rank, with its stack


FOR_GOOD = (sys.maxsize,) * len(Detail)  # the answers of a rank that has left the job


class Stance(enum.IntEnum):
    """What a rank is doing, as far as blame and advice depend on it."""

    RUNNING = enum.auto()  # its own code
    WAITING = enum.auto()  # in any way but those below
    FINISHED = enum.auto()
    BARRIER = enum.auto()
    TRANSFER = enum.auto()
    BACKWARD = enum.auto()
    BUFFER_SYNC = enum.auto()


@attrs.frozen(kw_only=True)
class Need:
    """A wait that ends only once each of ``ranks`` has counted ``counter`` up to ``number``."""

    owner: str  # the key of a group or a stage
    counter: str
    number: int
    ranks: str  # packed job ranks
    op: str = ""


@attrs.frozen(kw_only=True)
class OpenStage:
    key: str
    name: str
    attempt: int = 1
    age: float = 0.0
    part: str | None = None
    is_stage: bool = True  # else the block of a ``group``


@attrs.frozen(kw_only=True)
class Snapshot:
    rank: int
    answers: tuple[int, ...] = (0, 0, 0)  # the latest question at each level of detail
    stages: tuple[OpenStage, ...] = ()  # outermost first
    stance: Stance = attrs.field(default=Stance.RUNNING, converter=Stance)
    doing: str = ""  # for display, as are the next three
    context: str = ""
    place: str = ""
    source: str = ""
    still: float = 0.0  # seconds since it last moved
    mark: str = ""  # changes whenever it moves
    blocked: bool = False
    inferred: bool = False  # it is inside torch and idle, rather than seen to wait
    alone: bool = True  # no other thread of it may communicate
    needs: tuple[Need, ...] = ()  # it goes on when any one of these is met
    needs_all: bool = False  # or only when all of them are
    pending: tuple[Need, ...] = ()  # its unfinished collectives
    queued: tuple[Need, ...] = ()  # what its device must finish before it can leave its stage
    progress: Mapping[str, Mapping[str, int]] = attrs.field(factory=dict)  # by owner and counter
    clock: float = 0.0
    cpu: float = 0.0  # of the whole process but its watcher
    handling: Failure | None = None  # an exception that it is cleaning up after
    advice: str = ""
    last: str = ""  # its latest collective
    stack: str = ""

    @property
    def is_farewell(self) -> bool:
        return self.answers == FOR_GOOD

    @staticmethod
    def decode(data: bytes) -> "Snapshot":
        fields: dict[str, Any] = json.loads(data)
        fields["answers"] = tuple(fields["answers"])
        fields["stages"] = tuple(OpenStage(**each) for each in fields["stages"])
        for name in ("needs", "pending", "queued"):
            fields[name] = tuple(Need(**each) for each in fields[name])
        fields["handling"] = fields["handling"] and Failure(**fields["handling"])
        return Snapshot(**fields)


Snapshots = Mapping[int, Snapshot]

FINISHED = "finished"
COLLECTIVE = "collective"
