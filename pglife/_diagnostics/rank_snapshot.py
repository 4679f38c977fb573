"""What one rank is doing at one moment."""

import enum
import hashlib
import sys
from collections.abc import Mapping
from typing import Any

import attrs

from pglife._diagnostics.calls import Call
from pglife._diagnostics.failure import Failure
from pglife._diagnostics.pace import Pace
from pglife._text import from_json, to_json


class Detail(enum.IntEnum):
    PLACE = 0  # where the rank is: microseconds
    PROOF = 1  # what a blocked rank waits for: reads the flight recorder
    STATUS = 2  # the same for any rank, with its stack
    CONDITION = 3  # and what the kernel says of it, which takes a moment


FOR_GOOD = (sys.maxsize,) * len(Detail)  # the answers of a rank that has left the job


class Activity(enum.IntEnum):
    """What a rank is doing, as far as blame and advice depend on it."""

    RUNNING = enum.auto()  # its own code
    WAITING = enum.auto()  # in any way but those below
    FINISHED = enum.auto()
    BARRIER = enum.auto()
    P2P = enum.auto()
    BACKWARD = enum.auto()
    BUFFER_SYNC = enum.auto()
    FORWARD = enum.auto()  # of an FSDP model
    STEP = enum.auto()  # between two of a lockstep loop
    ANY = enum.auto()
    WEIGHT_TRANSFER = enum.auto()  # at the start of a `Stage.transfer`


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
    is_member: bool = True
    items: int | None = None  # how many a map has


@attrs.frozen(kw_only=True)
class Snapshot:
    rank: int
    answers: tuple[int, ...] = (0,) * len(Detail)  # the latest question at each level of detail
    detail: int = Detail.PLACE
    stages: tuple[OpenStage, ...] = ()  # outermost first
    activity: Activity = attrs.field(default=Activity.RUNNING, converter=Activity)
    op: str = ""  # the operation or the function of torch that it waits in
    place: str = ""  # a file and line
    doing: str = ""  # for display, as are the next two
    context: str = ""
    source: str = ""
    still: float = 0.0  # seconds since it last moved
    mark: str = ""  # changes whenever it moves
    blocked: bool = False
    inferred: bool = False  # it is inside torch and idle, rather than seen to wait
    alone: bool = True  # no other thread of it may communicate
    companion: str = ""  # else one that may, and where it is
    awaits: Need | None = None  # roughly, and known without the flight recorder
    needs: tuple[Need, ...] = ()  # it goes on when any one of these is met
    needs_all: bool = False  # or only when all of them are
    pending: tuple[Need, ...] = ()  # its unfinished collectives
    queued: tuple[Need, ...] = ()  # what its device must finish before it can leave its stage
    progress: Mapping[str, Mapping[str, int]] = attrs.field(factory=dict)  # by owner and counter
    is_idle: bool = False  # since the last round, its process has used little of the CPU
    handling: Failure | None = None  # an exception that it is cleaning up after
    calls: tuple[Call, ...] = ()  # its latest and its unfinished
    pace: Pace | None = None
    condition: str = ""  # such as "sleeping"
    neighbours: Mapping[str, str] = attrs.field(factory=dict)  # the state of each rank on its host
    # The evidence for a remedy
    advice: str = ""
    through: str = ""  # a function of torch that it is in, and that hides its collectives
    sharing: str = ""  # two threads that have just used one group
    loops: tuple[str, ...] = ()  # those of its code that it is in, outermost first
    paced: Mapping[str, str] = attrs.field(factory=dict)  # by loop, the stage of its lockstep
    uses_any: bool = False
    is_async: bool = False  # it waits on a Work that it was given
    is_joined: bool = False  # it has run out of batches under join()
    is_evaluating: bool = False
    last: str = ""  # its latest collective
    stack: str = ""

    @property
    def is_training(self) -> bool:
        """Whether it waits in some part of a step. Its peers may be in another part of the same."""
        is_forward = (
            self.activity in (Activity.FORWARD, Activity.BUFFER_SYNC) and not self.is_evaluating
        )
        return is_forward or self.activity is Activity.BACKWARD

    @property
    def is_farewell(self) -> bool:
        return self.answers == FOR_GOOD

    def encode(self) -> tuple[bytes, bytes]:
        """Its head, and a body that is the same for ranks in the same place."""
        fields = attrs.asdict(self)
        del fields["rank"]
        own = {name: fields.pop(name) for name in _OWN}
        own["ages"] = [each.pop("age") for each in fields["stages"]]
        body = to_json(fields)
        return to_json({**own, "body": body_digest(body)}), body

    @staticmethod
    def decode(body: bytes) -> "Snapshot":
        """Without what its head holds."""
        return from_json(body, Snapshot._of, "a rank's snapshot")

    @staticmethod
    def _of(fields: dict[str, Any]) -> "Snapshot":
        fields["stages"] = tuple(OpenStage(**each) for each in fields["stages"])
        for name in ("needs", "pending", "queued"):
            fields[name] = tuple(Need(**each) for each in fields[name])
        fields["calls"] = tuple(Call(**each) for each in fields["calls"])
        fields["loops"] = tuple(fields["loops"])
        for name, kind in (("handling", Failure), ("awaits", Need)):
            fields[name] = fields[name] and kind(**fields[name])
        return Snapshot(rank=0, **fields)


_OWN = "answers", "still", "mark", "is_idle", "pace", "neighbours"


@attrs.frozen(kw_only=True)
class Head:
    """What may be one rank's alone, and the digest of the rest."""

    body: str
    ages: list[float]
    answers: tuple[int, ...]
    still: float
    mark: str
    is_idle: bool
    pace: Pace | None
    neighbours: Mapping[str, str]

    @staticmethod
    def decode(data: bytes) -> "Head":
        return from_json(data, Head.of, "a rank's answer")

    @staticmethod
    def of(fields: dict[str, Any]) -> "Head":
        pace = fields["pace"] and Pace(**fields["pace"])
        return attrs.evolve(Head(**fields), answers=tuple(fields["answers"]), pace=pace)

    def on(self, body: Snapshot, rank: int) -> Snapshot:
        aged = zip(body.stages, self.ages, strict=True)
        stages = tuple(attrs.evolve(stage, age=age) for stage, age in aged)
        own = {name: getattr(self, name) for name in _OWN}
        return attrs.evolve(body, rank=rank, stages=stages, **own)


def body_digest(body: bytes) -> str:
    return hashlib.sha256(body).hexdigest()[:16]


Snapshots = Mapping[int, Snapshot]

FINISHED = "finished"
COLLECTIVE = "collective"
LAUNCHED = "launched"  # counts the collectives that pglife has seen, which may not be all
