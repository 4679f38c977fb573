"""A snapshot says what one rank is doing at one moment.

A rank sends one as its answer to a survey, and every diagnosis is made from those. In the store it
has two parts. The body is the same for ranks in the same place, so it is stored once. The head is
small, and holds the rest.
"""

import enum
import hashlib
import sys
from collections.abc import Mapping
from typing import Any

import attrs

from pglife._diagnostics.calls import Call
from pglife._diagnostics.clues import Clues, Frame
from pglife._diagnostics.failure import Failure
from pglife._diagnostics.pace import Pace
from pglife._text import from_json, to_json


class Detail(enum.IntEnum):
    """How much a survey asks for. Each level includes the ones before it."""

    PLACE = 0  # where the rank is, which takes microseconds
    PROOF = 1  # what a blocked rank waits for, which reads the flight recorder
    STATUS = 2  # the same for any rank, with its stack
    CONDITION = 3  # what the kernel says of the rank, which takes a moment


FOR_GOOD = (sys.maxsize,) * len(Detail)  # the answers of a rank that has left the job


class Activity(enum.IntEnum):
    """What a rank is doing, as far as blame and advice depend on it."""

    RUNNING = enum.auto()  # its own code
    WAITING = enum.auto()  # in any way but those below
    FINISHED = enum.auto()  # at the end of its stage, or of the job
    BARRIER = enum.auto()
    P2P = enum.auto()
    BACKWARD = enum.auto()
    BUFFER_SYNC = enum.auto()
    FORWARD = enum.auto()  # of an FSDP model
    STEP = enum.auto()  # between two steps of a lockstep loop
    ANY = enum.auto()  # in `Stage.any`
    WEIGHT_TRANSFER = enum.auto()  # at the start of a `Stage.transfer`


@attrs.frozen(kw_only=True)
class Need:
    """What a wait needs: that each of ``ranks`` has counted ``counter`` up to ``number``."""

    owner: str  # the key of a group or a stage
    counter: str
    number: int
    ranks: str  # packed job ranks
    op: str = ""


@attrs.frozen(kw_only=True)
class OpenStage:
    """One scope that a rank is in."""

    key: str
    name: str
    attempt: int = 1
    age: float = 0.0
    part: str | None = None
    is_stage: bool = True  # False for the block of a `group`
    is_member: bool = True
    items: int | None = None  # the number of items, if it is a map


@attrs.frozen(kw_only=True)
class Snapshot:
    """One rank's state. The fields that its level of detail leaves out have their defaults."""

    rank: int
    answers: tuple[int, ...] = (0,) * len(Detail)  # the latest question at each level of detail
    detail: int = Detail.PLACE

    # Where the rank is. `doing`, `context` and `source` are only for display.
    stages: tuple[OpenStage, ...] = ()  # outermost first
    activity: Activity = attrs.field(default=Activity.RUNNING, converter=Activity)
    op: str = ""  # the operation or the function of torch that it waits in
    place: str = ""  # a file and line
    doing: str = ""
    context: str = ""  # the part of training, such as "backward"
    source: str = ""  # the text of that line
    inside: str = ""  # the function of a library that the line has led to
    frames: tuple[Frame, ...] = ()  # the user's and the libraries', outermost first, if it waits
    still: float = 0.0  # seconds since it last moved
    mark: str = ""  # a value that changes whenever it moves

    # What it waits for, and what it has done for the others.
    blocked: bool = False
    inferred: bool = False  # True if only its stack suggests the wait
    alone: bool = True  # True if none of its other threads may communicate
    companion: str = ""  # a thread that may, and where that is
    awaits: Need | None = None  # a rough need, which is known without the flight recorder
    needs: tuple[Need, ...] = ()  # It goes on when any one of these is met.
    needs_all: bool = False  # If True, it goes on only when all of them are.
    pending: tuple[Need, ...] = ()  # its unfinished collectives
    queued: tuple[Need, ...] = ()  # what its device must finish before it can leave its stage
    # Its counters, by a need's `owner` and `counter`.
    progress: Mapping[str, Mapping[str, int]] = attrs.field(factory=dict)
    is_idle: bool = False  # True if its process has used little CPU since the last round
    handling: Failure | None = None  # an exception that it is cleaning up after
    calls: tuple[Call, ...] = ()  # its latest operations, and its unfinished ones

    # Why it may be slow.
    pace: Pace | None = None
    is_dormant: bool = False  # True if it and its children have long done next to nothing
    condition: str = ""  # such as "sleeping"
    neighbours: Mapping[str, str] = attrs.field(factory=dict)  # the state of each rank on its host

    # The evidence for a remedy.
    advice: str = ""  # a remedy that the rank knows by itself
    through: str = ""  # a function of torch that it is in, and that hides its collectives
    sharing: str = ""  # two threads that have just used one group
    loops: tuple[str, ...] = ()  # the places of the user's loops that it is in, outermost first
    paced: Mapping[str, str] = attrs.field(factory=dict)  # the stage of each lockstep loop
    library_loops: Mapping[str, str] = attrs.field(factory=dict)  # the library of each such loop
    loop_trains: bool = False  # True if the source of its innermost loop has a backward or a step
    branch: str = ""  # an `if` for one rank that it is under, with its place
    clues: Clues = attrs.field(factory=Clues)
    uses_any: bool = False  # True if it has called `Stage.any`
    is_async: bool = False  # True if it waits on a Work that it was given
    is_joined: bool = False  # True if it has run out of batches under join()
    is_evaluating: bool = False  # True under no_grad, or if a DDP model is in eval mode
    last: str = ""  # its latest collective
    stack: str = ""

    @property
    def is_training(self) -> bool:
        """Return whether the rank waits in some part of a training step.

        Its peers may be in another part of the same step.
        """
        is_forward = (
            self.activity in (Activity.FORWARD, Activity.BUFFER_SYNC) and not self.is_evaluating
        )
        return is_forward or self.activity is Activity.BACKWARD

    @property
    def is_farewell(self) -> bool:
        """Return whether this is the last snapshot of a rank that has left the job."""
        return self.answers == FOR_GOOD

    def encode(self) -> tuple[bytes, bytes]:
        """Return its head, and a body that is the same for ranks in the same place."""
        fields = attrs.asdict(self)
        del fields["rank"]
        own = {name: fields.pop(name) for name in _HEAD_FIELDS}
        own["ages"] = [each.pop("age") for each in fields["stages"]]
        body = to_json(fields)
        return to_json({**own, "body": body_digest(body)}), body

    @staticmethod
    def decode(body: bytes) -> "Snapshot":
        """Return the snapshot that a body describes. ``Head.on`` adds the remaining fields."""
        return from_json(body, Snapshot._of, "a rank's snapshot")

    @staticmethod
    def _of(fields: dict[str, Any]) -> "Snapshot":
        fields["stages"] = tuple(OpenStage(**each) for each in fields["stages"])
        for name in ("needs", "pending", "queued"):
            fields[name] = tuple(Need(**each) for each in fields[name])
        fields["calls"] = tuple(Call(**each) for each in fields["calls"])
        fields["frames"] = tuple(Frame(**each) for each in fields["frames"])
        fields["clues"] = Clues.of(fields["clues"])
        fields["loops"] = tuple(fields["loops"])
        for name, kind in (("handling", Failure), ("awaits", Need)):
            if fields[name]:
                fields[name] = kind(**fields[name])
        return Snapshot(rank=0, **fields)


_HEAD_FIELDS = "answers", "still", "mark", "is_idle", "pace", "neighbours"


@attrs.frozen(kw_only=True)
class Head:
    """The fields of a snapshot that may be one rank's alone, and the digest of the rest."""

    body: str
    ages: list[float]  # the age of each open stage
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
        """Build a head from its decoded JSON."""
        pace = fields["pace"] and Pace(**fields["pace"])
        return attrs.evolve(Head(**fields), answers=tuple(fields["answers"]), pace=pace)

    def on(self, body: Snapshot, rank: int) -> Snapshot:
        """Return the whole snapshot of ``rank``, from this head and its decoded body."""
        aged = zip(body.stages, self.ages, strict=True)
        stages = tuple(attrs.evolve(stage, age=age) for stage, age in aged)
        own = {name: getattr(self, name) for name in _HEAD_FIELDS}
        return attrs.evolve(body, rank=rank, stages=stages, **own)


def body_digest(body: bytes) -> str:
    return hashlib.sha256(body).hexdigest()[:16]


Snapshots = Mapping[int, Snapshot]

FINISHED = "finished"  # what a rank is shown as doing at the end of its stage
COLLECTIVE = "collective"  # the counter of all of a lane's collectives
LAUNCHED = "launched"  # the counter of the collectives that pglife has seen, which may not be all
