"""The files in which a command's processes record their optimizer steps.

Each launch of the command has a folder of its own, with these files:

    plan          the fault to inject, or null
    fault         made as the fault fires, and lists the ranks that were signalled
    processes     a line for each process that has torch: its parent, and any launcher's rank
    count-R       one byte for each step of rank R, in whichever process
    ID.steps      one process's ``Header``, and then a line for each step
    ID.details    lines that steps refer to by their offsets

Only the steps are read into memory, and their size does not depend on the model. The details have
eight characters for each tensor and step, and are read only where they are needed.
"""

import collections
import json
from pathlib import Path
from typing import Any, NamedTuple

import attrs

VARIABLE = "_PGLIFE_DRILL"  # It names the launch's folder.
CHECKSUM_LENGTH = 8

Change = tuple[str, str]  # digests of an optimizer's weights, before and after a step


class Fault(NamedTuple):
    """A signal that a rank sends itself at the end of one of its steps."""

    kind: str  # "kill" or "term"
    rank: int | None  # None means every rank.
    at: int


class Header(NamedTuple):
    """The first line of a process's steps."""

    pid: int
    start: str | None
    parent: int
    rank: int
    is_after_fault: bool  # whether the process began after the fault


class Step(NamedTuple):
    """One call of an optimizer's ``step``."""

    rank: int
    size: int  # the job's number of ranks
    number: int  # from 1, among the steps of all the rank's optimizers in this launch
    optimizer: int  # from 0, among the optimizers of the process
    layout: str  # a digest of the optimizer's class and its parameters' shapes
    before: str
    after: str
    is_after_fault: bool
    # These are offsets in the details.
    names_at: int
    before_at: int
    after_at: int
    facts_at: int
    untrained_names_at: int
    untrained_at: int

    @property
    def change(self) -> Change:
        return self.before, self.after


@attrs.frozen(eq=False)
class Series:
    """The steps in which one optimizer of one process has changed its weights.

    Other steps say nothing about the course of the training. A fused optimizer takes them where a
    gradient has overflowed, and ``torch.distributed.checkpoint`` takes one to create the state.
    """

    steps: list[Step]
    details: Path
    is_after_fault: bool
    idle_at_end: int  # the steps after these, as where a schedule has come to a rate of 0

    @property
    def rank(self) -> int:
        return self.steps[0].rank

    def detail(self, offset: int) -> Any:
        with self.details.open("rb") as file:
            file.seek(offset)
            return json.loads(file.readline())

    def checksums(self, offset: int) -> list[str]:
        """Return the checksum of each tensor."""
        text = self.detail(offset)
        return [text[at : at + CHECKSUM_LENGTH] for at in range(0, len(text), CHECKSUM_LENGTH)]


@attrs.frozen
class Trace:
    """The files of one launch."""

    folder: Path

    def create(self, fault: Fault | None) -> None:
        self.folder.mkdir(parents=True)
        (self.folder / "plan").write_text(json.dumps(fault))

    def planned_fault(self) -> Fault | None:
        fields = json.loads((self.folder / "plan").read_text())
        return Fault(*fields) if fields else None

    def signalled_ranks(self) -> set[int]:
        return {int(line) for line in _whole_lines(self.folder / "fault")}

    def counts(self) -> dict[int, int]:
        """Return the number of steps that each rank has taken so far."""
        paths = self.folder.glob("count-*")
        return {int(path.name.removeprefix("count-")): path.stat().st_size for path in paths}

    def headers(self) -> list[Header]:
        """Return the header of each process that has begun a step."""
        found = []
        for path in self.folder.glob("*.steps"):
            with path.open() as file:
                line = file.readline()
            if line.endswith("\n"):
                found.append(Header(*json.loads(line)))
        return found

    def has_restarted(self) -> bool:
        """Return whether a launcher has replaced a signalled rank, and that has begun a step."""
        signalled = self.signalled_ranks()
        return any(each.is_after_fault and each.rank in signalled for each in self.headers())

    def series(self) -> list[Series]:
        """Return the series of all optimizers, in the order of their first steps."""
        found = []
        for path in self.folder.glob("*.steps"):
            lines = _whole_lines(path)
            by_optimizer = collections.defaultdict(list)
            idle: collections.Counter[int] = collections.Counter()
            for line in lines[1:]:
                step = Step(*json.loads(line))
                if step.before != step.after:
                    by_optimizer[step.optimizer].append(step)
                    idle[step.optimizer] = 0
                else:
                    idle[step.optimizer] += 1
            details = path.with_suffix(".details")
            for optimizer, steps in by_optimizer.items():
                is_after_fault = Header(*json.loads(lines[0])).is_after_fault
                found.append(Series(steps, details, is_after_fault, idle[optimizer]))
        return sorted(found, key=lambda each: (each.steps[0].number, each.rank))

    def unseen_ranks(self, size: int) -> set[int]:
        """Return those of a job's ranks that have left no sign here, as on another host."""
        processes = [line.split() for line in _whole_lines(self.folder / "processes")]
        launched = {int(words[1]) for words in processes if words[1:] and words[1].isdecimal()}
        # A spawned rank that never steps has no known rank, but has the same parent as its peers.
        children = collections.Counter(int(words[0]) for words in processes)
        if not launched and any(children[each.parent] >= size for each in self.headers()):
            return set()
        return set(range(size)) - launched - set(self.counts())


def _whole_lines(path: Path) -> list[str]:
    """Return the lines of a file that may be missing, without one that a kill has cut short."""
    return path.read_text().split("\n")[:-1] if path.exists() else []
