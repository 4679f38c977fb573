"""What counts in a record's key, and the options of `resume`."""

import argparse
import dataclasses
import datetime
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import pglife
from pglife._options.options import Request
from pglife._resume import key_digests
from pglife._resume.reach.ownership import Ownership
from pglife._resume.values.contents import Contents
from tests.support.jobs import ROOT


def key_of(value):
    return key_digests.of_arguments({"a": value}, Ownership(""), Contents()).by_name["a"]


@dataclasses.dataclass
class Config:
    rate: float


class Settings(dict):
    __getattr__ = dict.get


def loader(rows, size=1):
    data = TensorDataset(torch.arange(rows))
    return DataLoader(data, 8 // size, sampler=DistributedSampler(data, size, 0))


def adam(rate):
    return torch.optim.Adam(nn.Linear(1, 1).parameters(), rate)


def test_these_all_differ():
    rows = torch.arange(6.0)
    values = [
        *(None, 1, 1.0, True, "1", b"1", [1], [[1]], {1}, {1: 1}, {1: 2}, range(2), range(3)),
        *(rows, rows + 1, rows.double(), rows.view(2, 3), rows.view(3, 2).T, rows.to_sparse()),
        *(rows.bfloat16(), rows.numpy(), rows.numpy() + 1, np.array(["a", None]), np.float32(1)),
        *(Config(0.1), Config(0.2), argparse.Namespace(rate=0.1), datetime.date(2026, 1, 1)),
        *(Settings(rate=1), Settings(rate=2), nn.Linear(2, 1).requires_grad_(False)),
        *(type("CFG", (), {"rate": rate}) for rate in (1, 2)),
        *(nn.Linear(2, 1), nn.Linear(3, 1), adam(0.1), adam(0.2), loader(4), loader(5)),
        *(torch.relu, torch.tanh, nn.ReLU, nn.Tanh, loader, adam, signal.SIGTERM, signal.SIGINT),
    ]
    assert len({key_of(each) for each in values}) == len(values)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: nn.Linear(2, 1),
        lambda n: loader(8, n),
        lambda n: ["a/b", Path("a/b")][n - 1],
        lambda n: dict.fromkeys("ab"[:: [1, -1][n - 1]]),
        lambda n: [torch.ones(3, 2).T, torch.ones(2, 3)][n - 1],
        lambda n: object(),
    ],
)
def test_these_are_the_same(make):
    assert key_of(make(1)) == key_of(make(2))


def test_a_list_that_holds_itself():
    (rows := []).append(rows)
    assert key_of(rows) != key_of([])


PLAIN = st.recursive(
    st.none() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


@given(PLAIN, PLAIN)
def test_plain_data_counts_by_value(a, b):
    assert (key_of(a) == key_of(b)) == (a == b)


def test_a_key_does_not_depend_on_the_hash_seed():
    code = "from tests.test_keys import key_of; print(key_of({*'abcdef'}))"
    environment = {**os.environ, "PYTHONHASHSEED": "7"}
    found = subprocess.check_output(
        [sys.executable, "-c", code], cwd=ROOT, env=environment, timeout=90
    )
    assert found.decode().strip() == key_of({*"abcdef"})


@pytest.mark.parametrize(
    "value",
    [
        "SIGTERM, SIGUSR1",
        "usr1 term",
        [15, "10"],
        {signal.SIGUSR1, signal.SIGTERM},
        (" Term ", 10, 10),
    ],
)
def test_ways_to_name_signals(value):
    assert Request.of("stage", stop_on=value).signals == (signal.SIGUSR1, signal.SIGTERM)


@pytest.mark.parametrize(
    "options",
    [
        *({"resume": each} for each in ("", " ", 7, "a\0b", "~nobody7/x")),
        *({"resume": each} for each in (Path("s3://bucket") / "run", "$SCRATCH/run")),
        *({"ignore": each} for each in (7, [None], [["a"]])),
        *(
            {"stop_on": each}
            for each in ("SIGKILL", "STOP", "TERMINATE", 0, 999, True, [1.5], [None])
        ),
        *({"version": each} for each in (object(), [print], nn.ReLU())),
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_bad_option_is_refused_with_its_name(options):
    with pytest.raises(pglife.UsageError, match=rf"^{next(iter(options))}=.*\. Give "):
        pglife.stage("a", **options)
