"""The report of one failure, as a job's history has it, and whether a restart can help."""

import collections
import hashlib
import json
import re
from collections.abc import Mapping, Sequence

import attrs

from pglife._diagnostics.failure import CRASHED, OUT_OF_MEMORY, Failure, short_name
from pglife._errors import UsageError
from pglife._history import events
from pglife._storage.location import Location
from pglife._text import name_ranks, pack_ranks, printable, unpack_ranks, without_credentials

FORMAT = 1
AS_TEXT = "report.txt"
AS_JSON = "report.json"
PREFIX = "failure-"  # of a report's folder
# These are the answers to whether a restart can help.
YES = "yes"
NO = "no"
UNKNOWN = "unknown"
_CRASHES = re.compile(r"killed by SIG(SEGV|ABRT|BUS|FPE|ILL)")
_ASKED_TO_END = re.compile(r"killed by SIG(TERM|INT|HUP|USR|XCPU)")
_OF_A_MACHINE = re.compile(r"AcceleratorError|DistBackendError|CUDA error|NCCL|\[Errno (5|116)\]")


@attrs.frozen(kw_only=True)
class Position:
    """How far the rank that reports a failure had come."""

    step: list[int] = attrs.field(factory=list)  # that of each open lockstep loop, outermost first
    # A `keep` loop counts from the start of its first run, and any other from that of this one.
    is_kept: bool = False
    operations: int = 0  # the collectives and transfers of the stage

    @property
    def text(self) -> str:
        if self.step:
            return "step " + ", inner step ".join(map(str, self.step))
        return f"after {self.operations} operations"


@attrs.frozen(kw_only=True)
class Report:
    """The content of ``report.json``."""

    format: int = FORMAT
    time: str
    kind: str
    error: str  # the name of the first cause's class
    stage: str
    cause: str  # the first line of `text`
    text: str
    ranks: list[int]  # those at fault
    hosts: list[str]  # their hosts
    step: list[int]
    operations: int
    fingerprint: str  # This is equal for the same failure at the same step.
    restart: str
    restart_reason: str
    versions: dict[str, str]
    stacks: list[dict[str, str]] = attrs.field(factory=list)  # each with its `ranks`, packed
    recorder: list[str] = attrs.field(factory=list)  # the folders that have the ranks' dumps

    @property
    def may_be_a_hosts_fault(self) -> bool:
        """Whether a machine can fail in this way. A mistake in the script or a request cannot."""
        if self.kind == "raised":
            return bool(_OF_A_MACHINE.search(self.cause))
        return self.kind in ("lost", "timeout") and not _ASKED_TO_END.search(self.cause)

    def encode(self) -> bytes:
        text = json.dumps(attrs.asdict(self), indent=2, ensure_ascii=False)
        return f"{text}\n".encode(errors="backslashreplace")

    def as_text(self) -> str:
        position = Position(step=self.step, operations=self.operations)
        at_fault = f"{name_ranks(self.ranks)}, on {', '.join(self.hosts)}" if self.ranks else "none"
        facts = {
            "Time": events.for_people(self.time),
            "At fault": at_fault,
            "Position": position.text,
            "Can a restart help": f"{self.restart}, {self.restart_reason}",
            "Versions": ", ".join(f"{name} {each}" for name, each in self.versions.items()),
            "Flight recorder": ", ".join(self.recorder) or "no dump",
        }
        parts = [self.text, "\n".join(f"{name}: {each}" for name, each in facts.items())]
        for each in self.stacks:
            parts.append(f"{name_ranks(unpack_ranks(each['ranks']))}:\n{each['stack']}")
        return printable("\n\n".join(parts), 2**22) + "\n"


def read(folder: Location) -> Report | None:
    """Return the report in this folder, or None if it has no whole one."""
    try:
        found = json.loads((folder / AS_JSON).read())
        return Report(**{each.name: found[each.name] for each in attrs.fields(Report)})
    except (OSError, ValueError, TypeError, KeyError):
        return None


def of_failure(
    failure: Failure,
    *,
    time: str,
    position: Position,
    hosts: Sequence[str],
    versions: Mapping[str, str],
    earlier: Report | None,
) -> Report:
    """Make a failure's report. ``earlier`` is that of the failure which ended the job before."""
    fingerprint = _fingerprint(failure, position)
    is_repeated = earlier is not None and earlier.fingerprint == fingerprint
    restart, reason = _restart(failure, position, is_repeated=is_repeated)
    return Report(
        time=time,
        kind=failure.kind,
        error=short_name(failure.types[0]) if failure.types else type(failure.error()).__name__,
        stage=failure.stage,
        cause=without_credentials(failure.headline),
        text=without_credentials(failure.report),
        ranks=list(failure.ranks),
        hosts=list(dict.fromkeys(hosts)),
        step=position.step,
        operations=position.operations,
        fingerprint=fingerprint,
        restart=restart,
        restart_reason=reason,
        versions=dict(versions),
    )


def _fingerprint(failure: Failure, position: Position) -> str:
    """Return a digest of what has failed, at which lines and at which step.

    It leaves out the ranks, the hosts and the message, which may differ for the same mistake.
    """
    lines = re.findall(r'File "([^"]*)", line (\d+)', failure.traceback)
    if failure.kind != "lost" or CRASHED in failure.report:  # A kill strikes at any line.
        lines = lines or sorted(set(re.findall(r"(\S+\.py):(\d+)", failure.report)))
    where = position.step or position.operations
    text = json.dumps([failure.kind, failure.stage, failure.types[:1], lines, where])
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def _restart(failure: Failure, position: Position, *, is_repeated: bool) -> tuple[str, str]:
    """Return whether a restart can help, and why."""
    if failure.is_a(UsageError):
        return NO, "since the script uses pglife wrongly"
    if failure.kind == "mismatch":
        return NO, "since the ranks do different things"
    is_lost = failure.kind == "lost"
    has_crashed = is_lost and (CRASHED in failure.report or _CRASHES.search(failure.headline))
    may_be_the_code = not is_lost or has_crashed or _is_memory(failure)
    # A script with checkpoints of its own may leak memory for as many steps in each run, and yet
    # get further each time.
    may_have_moved = not position.is_kept and position.operations and _is_memory(failure)
    if is_repeated and may_be_the_code and not may_have_moved:
        return NO, "since the job before failed in the same way at the same step"
    if is_lost and not has_crashed:
        return YES, "since a process or a host was lost"
    return UNKNOWN, "since the same may or may not happen again"


def _is_memory(failure: Failure) -> bool:
    has_raised = any(short_name(each).endswith("MemoryError") for each in failure.types)
    return has_raised or OUT_OF_MEMORY in failure.report


def folded(stacks: Mapping[int, str]) -> list[dict[str, str]]:
    """Return each distinct stack with its ranks, the rarest first."""
    alike = collections.defaultdict(list)
    for rank, stack in sorted(stacks.items()):
        alike[stack].append(rank)
    ordered = sorted(alike.items(), key=lambda each: len(each[1]))
    return [{"ranks": pack_ranks(ranks), "stack": stack} for stack, ranks in ordered]
