"""Records each optimizer step of one process, and injects the fault.

It runs on the thread that steps. An error here is the job's error, so no step is missed in silence.
"""

import itertools
import json
import os
import signal
import sys
import threading
import uuid
from pathlib import Path
from typing import Any

import attrs
import torch
import torch.distributed as dist
from torch.utils.weak import WeakIdKeyDictionary

from pglife._drill import digests
from pglife._drill.holders import SCALER, Holders
from pglife._drill.traces import CHECKSUM_LENGTH, Header, Step, Trace
from pglife._errors import UsageError
from pglife._os.processes import start_of
from pglife._torch import seeding
from pglife._torch.compiler import untraced

_SIGNALS = {"kill": signal.SIGKILL, "term": signal.SIGTERM}
# A search for modules is slow, and some scripts make a new optimizer for every step.
_MOST_SEARCHES = 100
# An optimizer's first step may only create its state, or come before an average of the weights.
_STEPS_WITH_A_SEARCH = 2


@attrs.frozen
class _Weights:
    digest: str
    offset: int  # of the parameters' checksums, in the details


@attrs.define
class _Followed:
    """What the probe knows of one optimizer."""

    index: int
    rank: int
    size: int
    parameters: list[int] = attrs.field(factory=list)  # their ids
    layout: str = ""
    names_at: int = 0
    weights: _Weights | None = None  # as they were last seen
    steps: int = 0
    holders: Holders = attrs.field(factory=Holders)
    untrained_names: list[str] | None = None
    untrained_names_at: int = 0


class Probe:
    """The hooks of one process."""

    def __init__(self, folder: str, *, is_after_fault: bool) -> None:
        self._folder = Path(folder)
        self._fault = None if is_after_fault else Trace(self._folder).planned_fault()
        self._name = uuid.uuid4().hex
        self._followed: Any = WeakIdKeyDictionary()
        self._begun: Any = WeakIdKeyDictionary()  # the weights and facts of each open step
        self._indices = itertools.count()
        self._searches = 0
        self._holders = Holders()  # those of the last search
        self._lock = threading.RLock()
        pid = os.getpid()
        rank, _ = _place_in_job()
        self._write("steps", Header(pid, start_of(pid), os.getppid(), rank, is_after_fault))

    @untraced
    def before_step(self, optimizer: Any) -> None:
        if _is_capturing():
            raise UsageError(
                "pglife drill cannot see an optimizer step that a CUDA graph replays. Drill the "
                "job with the step outside the graph."
            )
        with self._lock:
            if optimizer not in self._followed:
                self._followed[optimizer] = _Followed(next(self._indices), *_place_in_job())
            self._begun[optimizer] = self._weigh(optimizer), digests.of_optimizer(optimizer)

    @untraced
    def after_step(self, optimizer: Any) -> None:
        with self._lock:
            if optimizer not in self._begun:
                return
            step = self._record(optimizer)
            self._forget_steps_around(optimizer)
        fault = self._fault
        if fault and step.number == fault.at and fault.rank in (None, step.rank):
            self._append("fault", f"{step.rank}\n")
            os.kill(os.getpid(), _SIGNALS[fault.kind])

    def _record(self, optimizer: Any) -> Step:
        followed = self._followed[optimizer]
        before, facts = self._begun.pop(optimizer)
        after = self._weigh(optimizer)
        followed.steps += 1
        if followed.steps <= _STEPS_WITH_A_SEARCH:
            followed.holders = self._search()
        self._describe(optimizer)
        untrained_at = self._write_untrained(optimizer)
        facts[SCALER] = " ".join(followed.holders.of_scalers())
        # A closure runs the forward within the step, so only now are its random numbers drawn.
        facts_at = self._write("details", {"optimizer": facts, "random": digests.of_generators()})
        step = Step(
            rank=followed.rank,
            size=followed.size,
            number=self._append(f"count-{followed.rank}", ".") + 1,
            optimizer=followed.index,
            layout=followed.layout,
            before=before.digest,
            after=after.digest,
            is_after_fault=(self._folder / "fault").exists(),
            names_at=followed.names_at,
            before_at=before.offset,
            after_at=after.offset,
            facts_at=facts_at,
            untrained_names_at=followed.untrained_names_at,
            untrained_at=untrained_at,
        )
        self._write("steps", step)
        return step

    def _forget_steps_around(self, inner: Any) -> None:
        """Count a step once where one optimizer wraps another, as ZeroRedundancyOptimizer does."""
        stepped = set(self._followed[inner].parameters)
        for outer in list(self._begun):
            if not stepped.isdisjoint(map(id, _parameters_of(outer))):
                del self._begun[outer]

    def _weigh(self, optimizer: Any) -> _Weights:
        """Digest the weights, and store each parameter's checksum unless all are as last seen."""
        followed = self._followed[optimizer]
        checksums = [digests.of_tensor(each) for each in _parameters_of(optimizer)]
        digest = digests.of_text("".join(checksums))
        weights: _Weights | None = followed.weights
        if weights is None or weights.digest != digest:
            short = "".join(each[:CHECKSUM_LENGTH] for each in checksums)
            weights = followed.weights = _Weights(digest, self._write("details", short))
        return weights

    def _describe(self, optimizer: Any) -> None:
        """Store the parameters' names, at the first step and whenever the parameters change."""
        followed = self._followed[optimizer]
        parameters = _parameters_of(optimizer)
        if followed.parameters == list(map(id, parameters)):
            return
        followed.parameters = list(map(id, parameters))
        is_fresh = followed.steps <= _STEPS_WITH_A_SEARCH
        known = (followed.holders if is_fresh else self._search()).names()
        kind = type(optimizer).__name__
        names = [
            known.get(id(each), f"parameter {index} of {kind}")
            for index, each in enumerate(parameters)
        ]
        shapes = [each.shape for each in parameters if not torch.nn.parameter.is_lazy(each)]
        followed.layout = digests.of_text(f"{kind} {shapes}")[:CHECKSUM_LENGTH]
        followed.names_at = self._write("details", names)

    def _search(self) -> Holders:
        self._searches += 1
        if self._searches <= _MOST_SEARCHES:
            self._holders = Holders.search()
        return self._holders

    def _write_untrained(self, optimizer: Any) -> int:
        """Store the checksums of what the optimizer does not train, and return their offset."""
        followed = self._followed[optimizer]
        state = followed.holders.untrained(_parameters_of(optimizer))
        names = [name for name, _ in state]
        if names != followed.untrained_names:
            followed.untrained_names = names
            followed.untrained_names_at = self._write("details", names)
        return self._write("details", "".join(digest[:CHECKSUM_LENGTH] for _, digest in state))

    def _write(self, suffix: str, value: object) -> int:
        """Add a line to one of this process's files, and return its offset."""
        return self._append(f"{self._name}.{suffix}", json.dumps(value) + "\n")

    def _append(self, name: str, text: str) -> int:
        """Append ASCII text, and return its offset. No file stays open, and nothing buffered."""
        with (self._folder / name).open("ab") as file:
            file.write(text.encode())
            file.flush()
            return file.tell() - len(text)


def _parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _is_capturing() -> bool:
    ask = getattr(seeding.accelerator_module(), "is_current_stream_capturing", None)
    return bool(ask and seeding.initialised_devices() and ask())


def _place_in_job() -> tuple[int, int]:
    """Return this process's rank and the number of ranks. A stage numbers its members anew."""
    world = sys.modules.get("pglife._world.process")
    if world and (runtime := world.process.runtime):
        return runtime.job.rank, runtime.job.size
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else 0, 1
