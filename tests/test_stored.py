"""What earlier releases stored still opens. `stored/write.py` wrote it, at commit 7fa6d02."""

import copy
import pickle

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import pglife
from tests.support.jobs import ROOT

STORED = ROOT / "tests/stored/0.1.1"


@pytest.mark.parametrize("name", ["stage.ddp", "plain"])
def test_a_wrapper_opens_whole(name):
    stored = torch.load(STORED / "wrappers.pt", weights_only=False)[name]
    for wrapper in (stored, copy.deepcopy(stored), pickle.loads(pickle.dumps(stored))):
        assert isinstance(wrapper, DistributedDataParallel)
        state = {key: value.tolist() for key, value in wrapper.state_dict().items()}
        assert state == {"module.weight": [[2, 2, 2]], "module.bias": [1]}
        output = wrapper(torch.ones(3))
        assert output.item() == 7
        with pytest.raises(pglife.UsageError, match="built in stage 'teacher'"):
            output.backward()


def errors_of(rank):
    return pickle.loads((STORED / f"errors{rank}.pickle").read_bytes())


def test_a_failure_keeps_its_cause_on_both_ranks():
    peer, own = (errors_of(rank)["raised"] for rank in (0, 1))
    assert (type(own), own.args) == (MemoryError, ("batch 7",))
    assert (type(peer), peer.stage, peer.ranks) == (pglife.PeerFailedError, "train", (1,))
    assert (peer.type, peer.message) == ("MemoryError", "batch 7")
    assert "in run_out_of_memory" in peer.traceback
    for error in (own, peer):
        assert pglife.caused_by(error, MemoryError)
        assert not pglife.caused_by(error, OSError, pglife.PeerFailedError)


@pytest.mark.parametrize(
    ("name", "kind", "text", "facts"),
    [
        ("deadlock", pglife.DeadlockError, "cannot finish", {"stage": "train", "ranks": (0, 1)}),
        ("mismatch", pglife.StageMismatchError, "different barriers", {"ranks": (0, 1)}),
        ("timeout", pglife.StageTimeoutError, "deadline of 0.1 s", {"stage": "train"}),
        ("usage", pglife.UsageError, "timeout=-1", {}),
        ("lost", pglife.PeerLostError, "gone", {"stage": "train", "ranks": (1,)}),
        ("rendezvous", pglife.RendezvousError, "late", {"address": "node1:29500", "ranks": (1,)}),
    ],
)
def test_an_error_opens_with_its_facts(name, kind, text, facts):
    error = errors_of(0)[name]
    assert type(error) is kind
    assert pglife.caused_by(error, kind)
    assert text in str(error)
    assert {fact: getattr(error, fact) for fact in facts} == facts
