import logging
import os
import threading
import unittest
import warnings

import pytest
import torch
import torch.distributed as dist

import pglife
from tests.programs.plugin.notes import note


@pytest.mark.pglife(world_size=[1, 2])
def test_sum(pglife_stage, tmp_path, tmp_path_factory):
    value = torch.ones(1)
    dist.all_reduce(value)
    assert value.item() == pglife_stage.size
    folders = [tmp_path, tmp_path_factory.mktemp("data"), tmp_path_factory.mktemp("data")]
    folders.append(tmp_path_factory.mktemp(f"of{pglife_stage.size}", numbered=False))
    for folder in folders:
        (folder / str(pglife_stage.rank)).touch(exist_ok=False)
    dist.barrier()
    assert [len(os.listdir(each)) for each in folders] == [pglife_stage.size] * 4
    assert folders[1].parent == tmp_path_factory.getbasetemp()
    if pglife_stage.rank == 0:
        tmp_path_factory.mktemp("data")


@pytest.fixture(scope="session")
def session():
    yield
    note("session down")


@pytest.fixture(scope="module")
def module(session):
    note("module up")
    yield
    dist.barrier()
    note("module down")


@pytest.fixture
def group():
    yield dist.group.WORLD
    dist.barrier()


@pytest.mark.pglife(timeout=44)
class TestClass:
    @pytest.mark.parametrize("argument", [threading.Lock(), lambda: 1], ids=["lock", "lambda"])
    def test_fixtures(self, group, module, argument, monkeypatch, capsys, caplog, record_property):
        assert group is pglife.current().group
        assert group._get_backend(torch.device("cpu")).options._timeout.seconds == 44
        monkeypatch.setenv("X", "1")
        print("out")
        logging.warning("logged")
        assert (capsys.readouterr().out, caplog.messages) == ("out\n", ["logged"])
        record_property("rank", dist.get_rank())
        note(f"pid {os.getpid()}")


@pytest.mark.pglife
class TestUnit(unittest.TestCase):
    def test_size(self):
        self.assertEqual(dist.get_world_size(), 2)


def test_a_finalizer_runs_inside_the_stage(pglife_stage, request):
    request.addfinalizer(pglife_stage.barrier)


@pytest.mark.xfail("not dist.is_initialized()", strict=True)
def test_marks_are_evaluated_in_the_ranks(pglife_stage): ...


def test_ordinary_tests_join_no_group():
    assert not dist.is_initialized() and "X" not in os.environ


def test_one_rank_skips(pglife_stage):
    if pglife_stage.rank:
        pytest.skip("not here")
    dist.barrier()


@pytest.mark.skipif(True, reason="never")
def test_skipped(pglife_stage): ...


@pytest.mark.pglife(backend="nccl", world_size=64)
def test_gpus(): ...


def test_stages_of_its_own(pglife_stage):
    with pytest.raises(pglife.StageMismatchError), pglife.stage(str(pglife_stage.rank)):
        pass
    with pglife.stage("more"):
        warnings.warn("careful", DeprecationWarning, stacklevel=1)
        note(f"pid {os.getpid()}")


@pytest.mark.pglife(world_size=0)
def test_zero(): ...
@pytest.mark.pglife(worldsize=2)
def test_misspelt(): ...
@pytest.mark.pglife(2)
def test_positional(): ...
@pytest.mark.pglife(deadline=-1)
def test_negative(): ...
async def test_async(pglife_stage): ...


def test_deselected(pglife_stage):
    pytest.fail("it ran")
