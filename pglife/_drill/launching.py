"""Runs the user's command once, waits for it within bounds, and ends whatever it leaves behind."""

import contextlib
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import attrs

from pglife._drill import traces
from pglife._drill.traces import Fault, Trace
from pglife._os.processes import descendants, start_of
from pglife._spawn import strays
from pglife._text import duration, printable
from pglife._timing import timing

PLACEHOLDER = "{folder}"

_SITE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")
_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT
# The cause of a crash comes before the stacks of its threads and the launcher's own traceback.
_TAIL_BYTES = 48_000
_TAIL_LINES = 200


class Interrupted(BaseException):
    """A signal has asked the drill itself to end."""

    def __init__(self, number: int) -> None:
        self.number = number


@contextlib.contextmanager
def noting_signals() -> Iterator[list[int]]:
    """Return a list of the signals that ask for a stop. None of them can cut a cleanup short."""
    received: list[int] = []
    with contextlib.ExitStack() as undo:
        for number in _STOP_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # That is how nohup works.
                previous = signal.signal(number, lambda number, _: received.append(number))
                undo.callback(signal.signal, number, previous or signal.SIG_DFL)
        yield received


def say(text: str) -> None:
    print(f"pglife: {text}", file=sys.stderr, flush=True)


@attrs.frozen
class Launch:
    """One finished launch of the command."""

    trace: Trace
    code: int | None  # None if the drill had to end the command
    seconds: float
    longest_silence: float  # the longest time without a step, the start and the end included

    def last_output(self) -> str:
        """Return the end of what the command has printed."""
        with (self.trace.folder / "output").open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
            lines = file.read().decode(errors="replace").splitlines()
        return printable("\n".join(lines[-_TAIL_LINES:]))


class Launcher:
    """Launches one command, several times. The first launch sets the pace for the others."""

    def __init__(
        self, command: Sequence[str], job: str, scratch: Path, signals: Sequence[int]
    ) -> None:
        self._command = command
        self._job = job  # It marks the command's processes.
        self._scratch = scratch
        self._signals = signals
        self._launches: list[Launch] = []

    def launch(self, title: str, folder: Path, fault: Fault | None = None) -> Launch:
        """Run the command on this folder. However this ends, all its processes are gone."""
        number = len(self._launches) + 1
        say(f"run {number}: {title}")
        # A stage with `resume` takes no file below `.pglife` for its own input or output.
        trace = Trace(self._scratch / ".pglife" / str(number))
        trace.create(fault)
        variables = {
            "PGLIFE_FOLDER": str(folder),
            "PYTHONPATH": os.pathsep.join(filter(None, [_SITE, os.environ.get("PYTHONPATH")])),
            traces.VARIABLE: str(trace.folder),
            **strays.mark(self._job),
        }
        with (trace.folder / "output").open("ab") as output:
            # In a session of its own, a job that signals its process group spares the drill.
            child = subprocess.Popen(
                [word.replace(PLACEHOLDER, str(folder)) for word in self._command],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env={**os.environ, **variables},
                start_new_session=True,
            )
        known = {child.pid: start_of(child.pid)}
        try:
            launch = self._follow(child, trace, known)
        finally:
            strays.end(self._job, known)
            child.poll()
        self._launches.append(launch)
        return launch

    def _limits(self) -> tuple[float, float]:
        """Return how long a job may live on after the fault, and how long it may take no step."""
        if not self._launches:
            return timing.drill_grace, math.inf
        first = self._launches[0]
        # The longest silence has covered a start and a save. A restart may also read its way
        # through all the data that it has already seen.
        return (
            timing.drill_grace + 2 * first.longest_silence,
            timing.drill_silence + 2 * first.seconds,
        )

    def _follow(
        self, child: "subprocess.Popen[bytes]", trace: Trace, known: strays.Processes
    ) -> Launch:
        """Wait until the command and its ranks have ended, or are overdue.

        The command's descendants are added to ``known``, since one may drop its environment.
        """
        grace, patience = self._limits()
        began = last_step_at = last_report_at = time.monotonic()
        fault_at = exit_at = math.inf
        longest_silence = 0.0
        counts: dict[int, int] = {}
        while True:
            _wait_a_moment(child)
            if child.returncode is None:
                known.update({pid: start_of(pid) for pid in descendants(child.pid)})
            if self._signals:
                raise Interrupted(self._signals[0])

            now = time.monotonic()
            longest_silence = max(longest_silence, now - last_step_at)
            if (latest := trace.counts()) != counts:
                counts = latest
                last_step_at = now
            if now - last_report_at > timing.drill_progress:
                last_report_at = now
                say(f"  {self._progress(counts)}, {duration(now - began)}")

            if child.returncode is not None:
                exit_at = min(exit_at, now)
                # A rank that outlives the command may be saving.
                if now - exit_at > grace or not _has_live_ranks(trace):
                    break
            if trace.signalled_ranks():
                fault_at = min(fault_at, now)
            if now - fault_at > grace and not trace.has_restarted():
                say(f"  ending the job, which still runs {duration(grace)} after the fault")
                break
            if now - last_step_at > patience:
                say(f"  ending the job, which has taken no step for {duration(patience)}")
                break
        return Launch(trace, child.returncode, now - began, longest_silence)

    def _progress(self, counts: dict[int, int]) -> str:
        text = f"steps so far: {max(counts.values(), default=0)}"
        if not self._launches:
            return text
        return f"{text} (a whole run has {max(self._launches[0].trace.counts().values())})"


def _wait_a_moment(child: "subprocess.Popen[bytes]") -> None:
    if child.returncode is not None:
        time.sleep(timing.drill_look)
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(timing.drill_look)


def _has_live_ranks(trace: Trace) -> bool:
    return any(each.start and start_of(each.pid) == each.start for each in trace.headers())
