"""The oracle of resuming: a run that finds records must give what a run in an empty folder gives.

A program is the text of a script. It leaves its outcome in `RESULT`, and calls `work()` wherever
it does what a record should spare it. Each run is a process of its own, with unseeded generators.
"""

import contextlib
import importlib.util
import os
import random
import runpy
import signal
import sys
import textwrap
from pathlib import Path

import attrs
import numpy as np
import pytest
import torch
import torch.distributed as dist

import pglife

HEADER = """\
import argparse, collections, copy, dataclasses, itertools, logging, os, pathlib, random, time
import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset
import pglife
from tests.support import oracle
work = oracle.work
"""

_work = []
_stop = {}


def _note_work():
    _work.append(None)
    if len(_work) == _stop.get("after") and (not dist.is_initialized() or dist.get_rank() == 0):
        os.kill(os.getpid(), _stop["signal"])


def as_a_librarys(function):
    """Return a copy of the function that is no input of a stage, since it seems to be installed."""
    namespace = {**function.__globals__, "__name__": "oracle", "__file__": os.__file__}
    return type(function)(function.__code__, namespace, closure=function.__closure__)


work = as_a_librarys(_note_work)  # It stands for work outside the program.
count = _work.__len__


@attrs.frozen
class Run:
    results: list  # Each rank has one, which is None unless the script came to its end.
    work: int
    error: str  # This is the name and the text of pglife's error, or "Stopped".
    output: str


def plain(value):
    if isinstance(value, torch.nn.Module):
        return plain(value.state_dict())
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return value.tolist() if hasattr(value, "tolist") else value


def _script(folder, stop_after, stop_signal):
    os.chdir(folder)
    sys.path.insert(0, os.getcwd())
    sys.dont_write_bytecode = True
    torch.default_generator.seed()
    random.seed()
    np.random.set_bit_generator(np.random.MT19937())
    _stop.update(after=stop_after, signal=stop_signal)
    result, error = None, ""
    try:
        with pglife.world():
            result = plain(runpy.run_path("script.py", run_name="__main__")["RESULT"])
    except pglife.Stopped:
        error = "Stopped"
    except (pglife.ResumeError, pglife.UsageError) as raised:
        error = f"{type(raised).__name__}: {raised}"
    return result, len(_work), error


def needs(package):
    """Only the script imports it, since that takes seconds and may set variables."""
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")


class Oracle:
    def __init__(self, jobs):
        self._jobs, self._count = jobs, 0
        self.folder = self._new_folder()

    def _new_folder(self):
        self._count += 1
        (folder := self._jobs.folder / f"project{self._count}").mkdir()
        return folder

    def _start(self, folder, source, size, files, stop_after, stop_signal, variables):
        for name, text in {**files, "script.py": HEADER + textwrap.dedent(source)}.items():
            (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(FileNotFoundError):
                path.unlink()
            path.write_text(text)

        def program():
            return _script(Path(folder), stop_after, stop_signal)

        return self._jobs.start(program, size, tidy=False, **variables)

    def run(self, source, size=1, *, files=(), stop_after=None, by=signal.SIGTERM, **variables):
        """Run it among the records of the earlier runs. The files are written anew."""
        return _outcome(
            self._start(self.folder, source, size, dict(files), stop_after, by, variables)
        )

    def compare(self, source, size=1, *, files=(), **variables):
        """Return that run, and one in an empty folder."""
        jobs = [
            self._start(folder, source, size, dict(files), None, None, variables)
            for folder in (self.folder, self._new_folder())
        ]
        for each in jobs:
            each.wait()
        found, expected = map(_outcome, jobs)
        assert not expected.error, expected
        return found, expected


def _outcome(job):
    results, counts, errors = zip(*job.results, strict=True)
    return Run(list(results), counts[0], errors[0], job.output)
