"""Writes the folder of one failure. Only the history's own thread uses this.

Each rank adds its stack and its flight recorder's dump by itself, so that needs no store. One rank
writes the report at once, since a launcher may soon kill it, and again when the stacks have come.
"""

import contextlib
import platform
import time
from collections.abc import Callable, Sequence

import attrs
import torch

from pglife._core.job import Job
from pglife._diagnostics import places
from pglife._history import job_folder, jobs, last_words, reports
from pglife._history.cases import Case
from pglife._history.journal import Journal
from pglife._rendezvous.directory import directory_of
from pglife._storage.location import Location
from pglife._text import without_credentials
from pglife._timing import timing
from pglife._version import version

_STACKS = "stacks"
_RECORDER = "recorder-"  # The backend's name follows.
_MOST_STACKS = 1024  # A report folds no more stacks than this.
_MOST_HOSTS = 64  # A report names the hosts of no more ranks than this.


class Clerk:
    """One rank's part in the folders of failures."""

    def __init__(self, job: Job, journal: Journal, private: Location | None) -> None:
        self._job = job
        self._journal = journal
        self._private = private

    def testify(self, case: Case) -> None:
        """Add this rank's stack and dumps, and the stacks of ranks that have crashed beside it."""
        if case.name and not case.has_testified:
            case.has_testified = True
            self._journal.writing(lambda job: self._testify(job / case.name, case))

    def _testify(self, folder: Location, case: Case) -> None:
        rank = self._job.rank
        for backend, dump in case.recorders.items():
            with contextlib.suppress(RuntimeError):  # torch has no recorder for this backend.
                if data := dump():  # `torchfrtrace` takes the rank from the end of the name.
                    job_folder.replace(folder / f"{_RECORDER}{backend}" / f"rank_{rank}", data)
        if self._private and case.failure.kind == "lost":
            for lost in case.failure.ranks[:_MOST_HOSTS]:
                if (words := last_words.read(self._private, lost)) and words.dump:
                    _add_stack(folder, lost, words.dump.rstrip())
        _add_stack(folder, rank, places.format_stack(case.stack))

    def draw_up(self, case: Case) -> None:
        """Write the report without its stacks, unless it has been written."""
        if case.report is None:
            self._journal.writing(lambda job: self._draw_up(job, case))

    def _draw_up(self, job: Location, case: Case) -> None:
        members = self._job.members
        versions = {
            "pglife": version(),
            "torch": str(torch.__version__),
            "python": platform.python_version(),
        }
        if cuda := torch.version.cuda:
            versions["CUDA"] = cuda
        case.report = reports.of_failure(
            case.failure,
            time=case.time,
            position=case.position,
            hosts=[members[rank].host for rank in case.failure.ranks[:_MOST_HOSTS]],
            versions=versions,
            earlier=jobs.failure_before(job),
        )
        _write(job / case.name, case.report)

    def complete(self, case: Case, ranks: Sequence[int]) -> None:
        """Write the report again, with what these ranks have added after a moment."""
        self.testify(case)
        self._journal.writing(lambda job: self._complete(job, case, ranks))

    def _complete(self, job: Location, case: Case, ranks: Sequence[int]) -> None:
        folder = job / case.name
        at_fault = set(case.failure.ranks)
        expected = set(ranks) - at_fault if case.failure.kind == "lost" else set(ranks)
        if job == self._private:
            expected &= {each.rank for each in directory_of(self._job).here}
        _briefly(lambda: expected <= _ranks_in(folder))
        stacks = {}
        for rank in sorted(_ranks_in(folder), key=lambda r: (r not in at_fault, r))[:_MOST_STACKS]:
            with contextlib.suppress(FileNotFoundError):
                stacks[rank] = (folder / _STACKS / f"rank_{rank}").read().decode(errors="replace")
        recorder = sorted(name for name in folder.names() if name.startswith(_RECORDER))
        if case.report:
            whole = attrs.evolve(case.report, stacks=reports.folded(stacks), recorder=recorder)
            if whole != case.report:
                _write(folder, whole)
                case.report = whole

    def awaits_report(self, case: Case) -> bool:
        """Wait a moment for another rank to write the report, and return whether it has."""
        job = self._journal.folder
        with contextlib.suppress(OSError):
            return job is None or _briefly(lambda: reports.AS_JSON in (job / case.name).names())
        return False


def _add_stack(folder: Location, rank: int, stack: str) -> None:
    data = without_credentials(stack).encode(errors="backslashreplace")
    job_folder.replace(folder / _STACKS / f"rank_{rank}", data)


def _ranks_in(folder: Location) -> set[int]:
    """Return the ranks that have added their stacks."""
    numbers = (name.removeprefix("rank_") for name in (folder / _STACKS).names())
    return {int(each) for each in numbers if each.isdecimal()}


def _write(folder: Location, report: reports.Report) -> None:
    job_folder.replace(folder / reports.AS_TEXT, report.as_text().encode(errors="backslashreplace"))
    job_folder.replace(folder / reports.AS_JSON, report.encode())


def _briefly(condition: Callable[[], bool]) -> bool:
    """Wait a moment for what other ranks are writing, and return whether it has come."""
    deadline = time.monotonic() + timing.history_peers
    pause = 0.001
    while not (is_met := condition()) and time.monotonic() < deadline:
        time.sleep(pause)
        pause = min(2 * pause, 0.1)
    return is_met
