"""The course of a drill: an untouched run, a run with a fault, and its restart."""

import json
import os
import shutil
import sys
import tempfile
import uuid
from collections.abc import Sequence
from pathlib import Path

import attrs

from pglife._drill import verdicts
from pglife._drill.comparison import Reference, changes_in
from pglife._drill.guardian import guarding
from pglife._drill.launching import PLACEHOLDER, Interrupted, Launch, Launcher, noting_signals, say
from pglife._drill.traces import Fault, Series
from pglife._drill.verdicts import Concluded, Verdict, cannot_tell
from pglife._os.processes import describe_exit
from pglife._run.command import remedy_for_missing, with_interpreter
from pglife._text import name_ranks, shown

_FORMAT = 1
_EXIT_CODES = {verdicts.AGREE: 0, verdicts.DIFFER: 1, verdicts.UNKNOWN: 2}
_OPTIONS = "--fault", "--rank", "--at", "--json"


def run(
    command: Sequence[str], *, kind: str, rank: int | None, at: int | None, as_json: bool
) -> int:
    """Drill the command, print the verdict, and return the exit code."""
    command = with_interpreter(command)
    if not shutil.which(command[0]):
        remedy = remedy_for_missing(command[0], "drill")
        say(f"{shown(command[0])} was not found, or is not executable. {remedy}")
        return _EXIT_CODES[verdicts.UNKNOWN]
    if not any(PLACEHOLDER in word for word in command):
        say(f"the command has no {PLACEHOLDER}, so the job must save in PGLIFE_FOLDER")

    drill = _Drill(kind, rank, at)
    job = uuid.uuid4().hex
    try:
        with (
            noting_signals() as signals,
            tempfile.TemporaryDirectory(prefix="pglife-drill-") as scratch,
            guarding(job, Path(scratch)),
        ):
            verdict = drill.run(Launcher(command, job, Path(scratch), signals), Path(scratch))
    except Concluded as early:
        verdict = early.verdict
    except OSError as error:  # As a traceback, it would exit with the code for runs that differ.
        verdict = cannot_tell("drill_failed", f"it could not run the command: {error}.").verdict
    except Interrupted as interruption:
        return 128 + interruption.number

    if verdict.reason == "command_failed":
        _mention_misplaced_options(command)
    if as_json:
        fault = drill.fault._asdict() if drill.fault else None
        fields = {"format": _FORMAT, **attrs.asdict(verdict), "steps": drill.steps, "fault": fault}
        print(json.dumps(fields))
    else:
        print(verdict.message)
    return _EXIT_CODES[verdict.outcome]


def _mention_misplaced_options(command: Sequence[str]) -> None:
    given = {word.partition("=")[0] for word in command}
    if options := [each for each in _OPTIONS if each in given]:
        say(f"the command was given {', '.join(options)}. The drill's own options go before it.")


class _Drill:
    """One drill. ``steps`` and ``fault`` are known once the untouched run has ended."""

    def __init__(self, kind: str, rank: int | None, at: int | None) -> None:
        self._kind = kind
        self._rank = rank
        self._at = at
        self.steps: int | None = None
        self.fault: Fault | None = None

    def run(self, launcher: Launcher, scratch: Path) -> Verdict:
        untouched = _run_untouched(launcher, scratch, "untouched")
        reference = _reference_from(untouched)
        counts = untouched.trace.counts()
        self.steps = max(counts.values())
        self.fault = self._place_fault(reference, counts)

        with tempfile.TemporaryDirectory(prefix="run-", dir=scratch) as folder:
            interrupted, restart, saved = _interrupt_and_restart(
                launcher, Path(folder), reference, self.fault
            )

        def run_again() -> list[Series]:
            title = "untouched again, to see whether the job repeats itself"
            return _run_untouched(launcher, scratch, title).trace.series()

        return verdicts.judge(reference, interrupted, restart, saved, self.fault, run_again)

    def _place_fault(self, reference: Reference, counts: dict[int, int]) -> Fault:
        """By default the fault hits the first rank that trains, after two thirds of its steps."""
        training = {series.rank for series in reference.run}
        rank = min(training) if self._rank is None else self._rank
        if rank not in training:
            why = f"the fault would never fire with --rank {rank}. Give one that trains"
            raise cannot_tell("never_fired", f"{why}: {name_ranks(training)}.")
        at = self._at or max(1, counts[rank] * 2 // 3)
        # A scheduler sends its SIGTERM to every rank.
        is_for_all = self._kind == "term" and self._rank is None
        most = max(counts.values()) if is_for_all else counts[rank]
        if at > most:
            why = f"the fault would never fire with --at {at}. Give a step from 1 to {most}."
            raise cannot_tell("never_fired", why)
        return Fault(self._kind, None if is_for_all else rank, at)


def _run_untouched(launcher: Launcher, scratch: Path, title: str) -> Launch:
    with tempfile.TemporaryDirectory(prefix="run-", dir=scratch) as folder:
        launch = launcher.launch(title, Path(folder))
    if launch.code != 0:
        raise _failed_untouched(launch)
    return launch


def _reference_from(untouched: Launch) -> Reference:
    """Return the untouched run's steps, or conclude if they cannot stand for the whole job."""
    run = untouched.trace.series()
    if not untouched.trace.counts():
        _show_output(untouched)
        why = (
            "no optimizer stepped. The job may have found the last checkpoint of an earlier run, "
            "if it saves somewhere other than {folder} or PGLIFE_FOLDER. Otherwise, the drill sees "
            "only subclasses of torch.optim.Optimizer, in processes on this host that keep the "
            "variables which it sets, PYTHONPATH among them."
        )
        raise cannot_tell("no_steps", why)
    if not run:
        raise cannot_tell("no_steps", "no optimizer step changed any weight.")
    size = max(series.steps[0].size for series in run)
    if unseen := untouched.trace.unseen_ranks(size):
        why = (
            f"it saw nothing of {name_ranks(unseen)} of {size}. Run all ranks on this host, "
            "under the command."
        )
        raise cannot_tell("unseen_ranks", why)
    return Reference(run)


def _interrupt_and_restart(
    launcher: Launcher, folder: Path, reference: Reference, fault: Fault
) -> tuple[list[Series], list[Series], list[str] | None]:
    """Return the steps of a run with the fault, those of its restart, and what it had saved.

    The last is the names in the folder, or None if a launcher has restarted the job by itself.
    """
    whom = "every rank" if fault.rank is None else f"rank {fault.rank}"
    title = f"with SIG{fault.kind.upper()} for {whom} at step {fault.at}"
    faulted = launcher.launch(title, folder, fault)
    has_fired = bool(faulted.trace.signalled_ranks())
    if not has_fired and faulted.code != 0:
        raise _failed_untouched(faulted)

    has_restarted = faulted.trace.has_restarted()
    run = faulted.trace.series()
    interrupted = [each for each in run if not (has_restarted and each.is_after_fault)]
    first_part = _before_the_fault(interrupted)
    if first_part or not has_fired:  # The steps before an early fault may have changed nothing.
        verdicts.require_repeatable(reference, first_part, is_whole=False)
    if not has_fired:
        why = f"the fault never fired, since this time {whom} did not come to step {fault.at}."
        raise cannot_tell("never_fired", why)

    if has_restarted:
        say("  the launcher has restarted the job by itself")
        _require_success(faulted)
        return interrupted, [each for each in run if each.is_after_fault], None
    if faulted.code == 0 and not reference.first_gap(changes_in(interrupted)):
        raise verdicts.not_interrupted()
    saved = sorted(os.listdir(folder)) if folder.is_dir() else []  # The job may have deleted it.
    restart = launcher.launch("the restart, in the same folder", folder)
    _require_success(restart)
    return interrupted, restart.trace.series(), saved


def _before_the_fault(run: Sequence[Series]) -> list[Series]:
    """Leave out the steps after the fault, which a survivor may have taken on garbage."""
    cut = (
        attrs.evolve(series, steps=[step for step in series.steps if not step.is_after_fault])
        for series in run
    )
    return [series for series in cut if series.steps]


def _require_success(restart: Launch) -> None:
    if restart.code == 0:
        return
    _show_output(restart)
    if restart.code is None:
        raise cannot_tell("restart_hung", "the restart stood still, and was ended.")
    message = (
        f"The runs differ: the restart {describe_exit(restart.code)}.\nIf it found a checkpoint "
        "that was cut short, save under another name, and then rename the file with os.replace."
    )
    raise Concluded(Verdict(verdicts.DIFFER, "restart_failed", message))


def _failed_untouched(launch: Launch) -> Concluded:
    _show_output(launch)
    how = "stood still" if launch.code is None else describe_exit(launch.code)
    return cannot_tell("command_failed", f"the command {how} without any fault.")


def _show_output(launch: Launch) -> None:
    if output := launch.last_output():
        say("the command's last output:")
        print(output, file=sys.stderr, flush=True)
