"""Small, bounded experiments on CUDA and NCCL, which mean the same on the emulator and on a GPU."""

import os
import pickle
import signal
import threading
import time
from pathlib import Path

import pytest
import torch

from tests.emulator import plain_nccl
from tests.emulator.report import NOT_TRIED
from tests.support.leaks import state_of, until


class Call:
    """A call on a thread of its own, which may never return."""

    def __init__(self, function, *arguments):
        self.result = None
        self._error = None
        self._thread = threading.Thread(target=self._run, args=(function, arguments), daemon=True)
        self._thread.start()

    def _run(self, function, arguments):
        try:
            self.result = function(*arguments)
        except Exception as error:
            self._error = error

    def is_over(self):
        if self._error:
            raise self._error
        return not self._thread.is_alive() and not self._error


def holds_within(seconds, condition):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.005)
    return True


class Rank:
    """What one rank of an experiment works with. Each of its waits is bounded."""

    def __init__(self, lab):
        self.lab = lab
        self.nccl = plain_nccl.Communicator()
        self.number = self.nccl.rank
        self.peer = 1 - self.number
        # A real GPU loads each kernel at its first use, and may wait for a stuck one to do so.
        self.ones = torch.ones(1024, device="cuda")
        self.spare = torch.zeros(1024, device="cuda")
        self.large = torch.zeros(1 << 22, device="cuda")
        self.spare.add_(0)
        torch.cuda._sleep(1)
        torch.cuda.synchronize()

    def join(self):
        """Make the communicator, and use it for nothing yet."""
        assert self.nccl.initialise() in (plain_nccl.SUCCESS, plain_nccl.IN_PROGRESS)
        until(lambda: self.nccl.error() == plain_nccl.SUCCESS, "the communicator", self.lab.long)

    def connect(self):
        """Make the communicator, and connect it for small all-reduces."""
        self.join()
        assert self.nccl.all_reduce(self.spare) == plain_nccl.SUCCESS
        assert self.soon(self.is_idle)

    def is_idle(self):
        return self.nccl.stream.query()

    def has_the_sum(self):
        return self.ones.tolist() == [float(self.nccl.size)] * len(self.ones)

    def capture_all_reduce(self):
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(capture_error_mode="thread_local")
        assert self.nccl.all_reduce(self.ones, self.spare) == plain_nccl.SUCCESS
        graph.capture_end()
        return graph

    def soon(self, condition):
        """Return whether something that should happen does."""
        return holds_within(self.lab.long, condition)

    def not_yet(self, condition):
        """Return whether something that should wait does."""
        return not holds_within(self.lab.short, condition)

    def happens(self, condition, expected):
        """Return whether something happens that may or may not. The emulator's way is known."""
        if self.lab.is_emulated and not expected:
            return holds_within(self.lab.short, condition)
        return self.soon(condition)

    def tell(self, word):
        Path(word).touch()

    def hear(self, word):
        until(Path(word).exists, f"the peer's {word!r}", self.lab.limit)

    def await_peers_death(self):
        self.hear(f"observation{self.peer}")
        pid = Path("dying").read_text()
        # Its sockets are open until its last thread has gone and it has been reaped.
        until(lambda: state_of(pid) == "gone", "the peer's death", self.lab.long)

    def die(self):
        """Leave at once, with no observation and without a word to NCCL."""
        Path("dying").write_text(str(os.getpid()))
        _save(self.number, None)
        os.kill(os.getpid(), signal.SIGKILL)


def _save(rank, observation):
    partial = Path(f"partial{rank}")
    partial.write_bytes(pickle.dumps(observation))
    partial.rename(f"observation{rank}")


class Lab:
    """Runs the experiment of one test, and reports how its guess went."""

    def __init__(self, accelerator, record_property):
        self._accelerator = accelerator
        self._record = record_property
        self.is_emulated = accelerator.is_emulated
        # Seconds: what waits is watched for `short`, and what should happen gets `long`.
        self.short = 0.2 if self.is_emulated else 3
        self.long = 20 if self.is_emulated else 12
        self.limit = 60

    def __getstate__(self):
        return {**vars(self), "_record": None, "_accelerator": None}

    def observe(self, *programs, **variables):
        """Run a program for each rank, which is given its `Rank`, and return what each returns."""

        def program():
            rank = Rank(self)
            _save(rank.number, programs[rank.number](rank))
            time.sleep(self.limit)  # A rank that left would be news to its peer.
            os._exit(1)

        job = self._accelerator.start(program, len(programs), tidy=False, **variables)
        folder = self._accelerator.jobs.folder
        paths = [folder / f"observation{rank}" for rank in range(len(programs))]

        def is_decided():
            ended = [rank for rank, process in enumerate(job) if process.ended()]
            has_crashed = not all(paths[rank].exists() for rank in ended)
            return has_crashed or all(each.exists() for each in paths)

        holds_within(self.limit, is_decided)
        for process in job:
            process.signal(signal.SIGKILL)
        job.wait()
        if not all(each.exists() for each in paths):
            pytest.fail(f"{NOT_TRIED}.\n{job.output}", pytrace=False)
        return [pickle.loads(each.read_bytes()) for each in paths]

    def guess(self, variable):
        """Return which way the emulator goes in this test. On a real GPU it is None."""
        if not self.is_emulated:
            return None
        return bool(int(self._accelerator.jobs.variables[variable]))

    def report(self, observed, emulated):
        """Say how a guess went. Either way is right on a GPU, and only its own on the emulator."""
        self._record("observed", observed)
        assert not self.is_emulated or observed == emulated
