"""Looking at values for a record: what counts as the same, and what is never run."""

import argparse
import collections.abc
import contextlib
import copy
import io
import itertools
import os
import pathlib
import re
import shutil
import sqlite3
import struct
import subprocess
import sys
import time
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import BaseTorchDispatchMode
from torch.utils.data import DataLoader

from pglife._resume import key_digests
from pglife._resume.inputs import filenames, files, sampling, watching
from pglife._resume.inputs.kinds import Ignored
from pglife._resume.inventory import Inventory
from pglife._resume.loop import phases
from pglife._resume.loop.schedule import Schedule
from pglife._resume.reach import writes
from pglife._resume.reach.installed import Installed
from pglife._resume.reach.ownership import Ownership
from pglife._resume.values import initial, timers
from pglife._resume.values.contents import Contents
from pglife._torch import hidden, tensors
from tests.support import leaks
from tests.support.jobs import ROOT


def inputs_of(value):
    survey = Inventory(Ownership("tests"), Ignored(()), Contents(), job_rank=0, counts_code=False)
    survey.add_value("value", value)
    survey.finish()
    return survey.inputs


def with_normal_weights(spread):
    model = nn.Sequential(nn.Embedding(50, 16), nn.LayerNorm(16), nn.Linear(16, 16))
    for each in model[0].weight, model[2].weight:
        nn.init.normal_(each, std=spread)
    nn.init.zeros_(model[2].bias)
    return model


MODELS = {
    "one weight": lambda: nn.Linear(1, 1),
    "convolutions": lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Linear(8, 4)),
    "recurrent": lambda: nn.LSTM(4, 8),
    "a transformer": lambda: nn.Transformer(8, 2, 2, 2, 16, batch_first=True),
    "its own initialisation": lambda: with_normal_weights(0.02),
    "a copy": lambda: copy.deepcopy(nn.Linear(8, 8)),
    "half precision": lambda: nn.Linear(64, 64).bfloat16(),
}


def is_same_start(first, second):
    then, now = (inputs_of(each)["the weights of value"] for each in (first, second))
    return then.loose == now.loose != "" and initial.is_same_spread(then.spread, now.spread)


def trained(model):
    for each in model.parameters():
        each.grad = torch.randn_like(each)
    torch.optim.SGD(model.parameters(), 0.01).step()
    model.zero_grad()
    return model


def loaded(model):
    torch.save(model, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("make", MODELS.values(), ids=MODELS)
def test_two_initialisations_are_the_same_start_and_two_checkpoints_are_not(make):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        assert all(is_same_start(make(), make()) for _ in range(5))
        assert not is_same_start(trained(make()), trained(make()))
        assert not is_same_start(loaded(trained(make())), loaded(trained(make())))


def test_another_spread_is_another_start():
    assert not is_same_start(with_normal_weights(0.02), with_normal_weights(0.04))


def test_one_draw_that_was_changed_unseen_is_another_start():
    def scaled(factor):
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            model = nn.Linear(16, 16)
        model.weight.data.mul_(factor)
        return model

    assert not is_same_start(scaled(0.99), scaled(0.98))


def test_looking_runs_no_lazy_code_and_consumes_no_iterator():
    def fail(*_):
        pytest.fail("it ran")

    methods = dict.fromkeys(["__getitem__", "__iter__", "__len__", "__repr__"], fail)
    lazy = type("Lazy", (collections.abc.Mapping,), {**methods, "size": property(fail)})()
    iterators = [iter([1]), (each for each in [1]), itertools.count(1), iter(DataLoader([1]))]
    value = [lazy, *iterators]
    assert "unreadable" not in str(inputs_of(value))
    key_digests.of_arguments({"value": value}, Ownership("tests"), Contents())
    assert [next(each) for each in iterators] == [1, 1, 1, 1]


COMPILED = {
    "a pattern": lambda n: re.compile("a" * n),
    "NumPy's functions": lambda n: [np.add, np.subtract][n - 1],
    "a union": lambda n: [int | None, str | None][n - 1],
    "a struct": lambda n: struct.Struct("i" * n),
    "a view of bytes": lambda n: memoryview(b"a" * n),
    "a type's limits": lambda n: torch.finfo([torch.float16, torch.float32][n - 1]),
    "an operator": lambda n: [torch.ops.aten.add, torch.ops.aten.sub][n - 1],
    "a buffer": lambda n: io.StringIO("a" * n),
    "a parser": lambda n: argparse.ArgumentParser("a" * n),
}


@pytest.mark.parametrize("make", COMPILED.values(), ids=COMPILED)
def test_objects_of_compiled_classes_count_by_content(make):
    assert inputs_of(make(1)) == inputs_of(make(1)) != inputs_of(make(2))
    assert "unreadable" not in str(inputs_of(make(1)))


def test_a_value_that_holds_itself_or_is_very_deep_raises_nothing():
    (circle := []).append(circle)
    deep = []
    for _ in range(5000):
        deep = [deep]
    assert inputs_of(circle) != inputs_of([[]])
    assert inputs_of(deep)["value"].digest == "unreadable"


def sets():
    return inputs_of([{*"abcdef"}, [{"tags": {*"abc"}}] * 2000, set(map(str, range(2000)))])


def test_a_digest_does_not_depend_on_the_hash_seed():
    command = [sys.executable, "-c", "from tests.test_values import sets; print(sets())"]
    environment = {**os.environ, "PYTHONHASHSEED": "7"}
    found = subprocess.check_output(command, cwd=ROOT, env=environment, timeout=90, text=True)
    assert found.strip() == str(sets())


class Stopwatch:
    def __init__(self):
        self.began, self.total, self.laps, self.rate = time.monotonic(), 0, {}, 1 / np.pi
        self.total += now() - self.began
        self.marks = {"first": now(), "size": 1}
        self.laps[str(1)] = (now() - self.began) * 1000


def now():
    return time.monotonic()


def test_a_time_is_what_the_code_has_taken_from_a_clock():
    first, second = Stopwatch(), Stopwatch()
    assert inputs_of(first).keys() == inputs_of(second).keys()
    assert [each.digest for each in inputs_of(first).values()] == [
        each.digest for each in inputs_of(second).values()
    ]
    second.rate = time.clock_gettime(time.CLOCK_MONOTONIC)
    assert timers.is_time_of_this_run(second.began, second)
    assert not timers.is_time_of_this_run(second.rate, second)


def test_wandbs_config_counts_by_the_settings_that_are_read():
    kind = type("Config", (), {"__module__": "wandb.sdk.wandb_config"})
    wandb = types.ModuleType("wandb")
    wandb.__file__, wandb.config = "/site-packages/wandb.py", kind()

    def read():
        wandb.config.update({})
        return wandb.config.lr, wandb.run.config["size"]

    def inputs(**items):
        wandb.config._items = items
        return inputs_of(read)

    first = inputs(lr=1, size=1)
    assert inputs(lr=2, size=1) != first == inputs(lr=1, size=1, name=2) != inputs(lr=1, size=2)


@pytest.mark.parametrize(
    ("body", "may_write"),
    [
        ("DATA[item, :2] = 1", True),
        ("row = DATA[item]; row[0] += 1", True),
        ("np.add(item, 1, out=DATA)", True),
        ("found = {}; found['a'] = DATA[item]; copy = DATA.copy(); copy[item] = 0", False),
    ],
)
def test_code_that_may_write_to_what_items_share(body, may_write):
    assert writes.may_write_to_elements(compile(f"def f(item): {body}", "", "exec")) == may_write


def test_only_what_cannot_be_data_is_passed_over():
    data = "/usr/src/app/a", "/var/lib/data/a", "/etc/app.yaml", "/run/media/a", "/u/.cache/my/a"
    others = "/proc/1/stat", "/etc/hosts", "/u/.triton/a", "/x/site-packages/a", os.__file__
    assert not any(map(filenames.is_installed, data))
    assert all(map(filenames.is_installed, others))


@pytest.fixture
def small_limits(monkeypatch, tmp_path):
    """The working directory has six files of 1 kB, of which two are read one by one."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sampling, "MOST_FILES", 2)
    monkeypatch.setattr(watching, "MOST_READ", 2)
    (tmp_path / "data").mkdir()
    for number in range(6):
        (path := tmp_path / f"data/{number}").write_bytes(bytes(1000))
        os.utime(path, (1, 1))
    return path


def file_inputs(named=(), read=()):
    found = files.Files(counts_code=False)
    with contextlib.ExitStack() as undo:
        found.activity.start(undo)
        for each in read:
            each.read_bytes()
    texts = dict.fromkeys(named, files.Named("source"))
    return found.inputs(texts, is_over=True, is_finished=True)


def differences(inputs):
    return "".join(files.difference(each, {}, is_unfinished=False) for each in inputs.values())


def test_a_folder_that_is_only_synced_is_no_input(tmp_path):
    found = files.Files(counts_code=False)
    with contextlib.ExitStack() as undo:
        found.activity.start(undo)
        os.close(os.open(tmp_path, os.O_RDONLY))
    assert list(found.activity.read) == [str(tmp_path)]
    os.utime(tmp_path, (1, 1))  # Another team adds its record.
    assert found.inputs({}, is_over=True, is_finished=True) == {}


@pytest.mark.parametrize("is_named", [True, False], ids=["a folder", "files that it reads"])
def test_a_file_beyond_the_sample_counts_by_content(small_limits, is_named):
    last = small_limits
    inputs = file_inputs(["data"]) if is_named else file_inputs(read=sorted(last.parent.iterdir()))
    last.write_bytes(bytes(1000))
    assert not differences(inputs)
    last.write_bytes(bytes(999) + b"1")
    assert "one of the files 'data/*" in differences(inputs)


def test_what_is_too_large_to_read_counts_by_its_date_too(small_limits, monkeypatch):
    monkeypatch.setattr(sampling, "WHOLE_FILE", 256)
    of_file, of_folder = file_inputs(["data/5"]), file_inputs(["data"])
    assert not differences(of_file | of_folder)
    small_limits.write_bytes(b"\0\1" + bytes(998))
    assert "'data/5' has a new date, and is too large to read" in differences(of_file)
    assert "'data/**' has a new date" in differences(of_folder)


def edit_in_place(path, content):
    """Change the file, and put its date back."""
    before = path.stat()

    def has_moved():
        with path.open("r+b") as file:
            file.write(content)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        return path.stat().st_ctime_ns > before.st_ctime_ns

    leaks.until(has_moved, "the next tick of the clock")


@pytest.mark.parametrize("limit", [256, 2**30], ids=["too large to read", "read"])
@pytest.mark.parametrize("name", ["data", "data/5"])
def test_an_edit_that_keeps_the_date_counts_and_a_copy_does_not(
    small_limits, monkeypatch, name, limit
):
    monkeypatch.setattr(sampling, "WHOLE_FILE", limit)
    inputs = file_inputs([name])
    os.rename("data", "old")
    shutil.copytree("old", "data")
    assert not differences(inputs)
    inputs = file_inputs([name])
    small_limits.chmod(0o600)
    assert not differences(inputs)
    inputs = file_inputs([name])
    edit_in_place(small_limits, b"\0\1")
    assert ("written over" if limit == 256 else "has changed") in differences(inputs)


def test_a_database_and_a_script_that_it_starts_count(small_limits):
    def change(number):
        with contextlib.closing(sqlite3.connect("rows")) as database:
            database.execute(f"pragma user_version = {number}")
        pathlib.Path("tool.py").write_text(f"N = {number}")
        for each in "rows", "tool.py":
            os.utime(each, (1, 1))

    change(1)
    found = files.Files(counts_code=True)
    with contextlib.ExitStack() as undo:
        found.activity.start(undo)
        sqlite3.connect("file:rows?mode=ro", uri=True).close()
        os.system("true tool.py; cd data && true --from=5")
    inputs = found.inputs({}, is_over=True, is_finished=True)
    assert sorted(each.shown for each in inputs.values()) == ["data/5", "rows", "tool.py"]
    change(2)
    assert differences(inputs).count("has changed") == 2


def test_saves_by_default_are_a_minute_apart_or_as_far_as_their_cost_asks():
    schedule = Schedule(None)
    assert [schedule.interval(writing) for writing in (0, 30)] == [60, 300]
    schedule.restart(blocked=2)
    assert (schedule.interval(0), Schedule(5).interval(30)) == (200, 5)


def test_every_phase_of_a_loop_can_be_reached():
    reached = {each for row in phases.TRANSITIONS.values() for each in row.values()}
    assert reached | {phases.LoopPhase.NEW} == set(phases.LoopPhase) == set(phases.TRANSITIONS)


def test_the_private_names_of_loaders_and_modules():
    loader = DataLoader(data := [5, 6, 7], 1)
    items = hidden.iter_by(loader, lambda sampler: list(sampler)[1:])
    assert (next(items), hidden.count_loaded(items)) == (6, 1)
    assert hidden.sources_of(items)["dataset"] is data
    assert None not in hidden.sources_of(items).values()
    assert len(list(loader)) == 3
    (module := nn.Dropout()).register_forward_pre_hook(print)
    assert (hidden.hooks_of(module), hidden.settings_of(module)) == (
        [print],
        ["training", "p", "inplace"],
    )
    module.register_buffer("saved", torch.ones(1))
    module.register_buffer("unsaved", torch.ones(1), persistent=False)
    assert list(hidden.unsaved_buffers_of(module)) == ["unsaved"]
    assert [tensors.is_loaded(each) for each in (loaded(torch.ones(1)), torch.ones(1))] == [
        True,
        False,
    ]


def test_torch_itself_has_nothing_that_looks_installed():
    assert Installed((), Ownership("")).code == {}


def test_the_private_names_of_modes():
    with torch.overrides.BaseTorchFunctionMode() as outer, BaseTorchDispatchMode() as inner:
        assert hidden.modes() == [outer, inner]
