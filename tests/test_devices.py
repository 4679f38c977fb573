"""The choice of GPUs, which needs none."""

import pytest
import torch

from pglife import UsageError
from pglife._api.ddp import plan
from pglife._cli import checks
from pglife._rendezvous.devices import choose_devices, require_own_gpus
from pglife._rendezvous.locating import place
from pglife._rendezvous.placement import Ancestry
from pglife._rendezvous.roster import Member
from tests.test_placement import BY_HAND, SRUN

CPU, META, FIRST, SECOND = map(torch.device, ("cpu", "meta", "cuda:0", "cuda:1"))


@pytest.mark.parametrize(
    ("local_rank", "visible", "per_rank", "expected"),
    [(3, 8, 1, (3,)), (3, 1, 1, (0,)), (1, 4, 2, (2, 3)), (1, 2, 2, (0, 1))],
    ids=["one of many", "slurm shows one", "two of many", "slurm shows two"],
)
def test_choice(local_rank, visible, per_rank, expected):
    assert choose_devices(local_rank, visible, per_rank) == expected


def members(*gpus):
    fields = {"host": "node1", "machine": "m", "pid": 1, "ticket": ""}
    return [Member(rank=r, local_rank=r, gpus=each, **fields) for r, each in enumerate(gpus)]


def test_a_shared_gpu_is_refused_by_name():
    require_own_gpus(members("a", "b"), 1)
    with pytest.raises(UsageError, match="ranks 0, 2 would share GPU a on node1"):
        require_own_gpus(members("a", "b", "a"), 1)


def test_more_devices_than_the_host_has():
    with pytest.raises(
        UsageError, match="rank 1 on node1.*devices_per_rank=2 needs 4 GPUs.*sees 3"
    ):
        require_own_gpus(members("abc", "abc"), 2)


def test_doctor_flags_a_shared_gpu():
    names = dict.fromkeys(("host", "device", "interface", "torch", "pglife"), "")
    rest = {"loopback": True, "unknown_interface": False, "descriptors": 4096, "stale": []}
    facts = [checks.RankFacts(rank=rank, backend="nccl", **names, **rest) for rank in range(2)]
    assert not list(checks.flags(facts, members("ab", "ab")))
    (flag,) = checks.flags(facts, members("a", "a"))
    assert flag.fatal
    assert "ranks 0-1 would share GPU a" in flag.problem
    assert "CUDA_VISIBLE_DEVICES" in flag.remedy


@pytest.mark.parametrize(
    ("variables", "stale"),
    [
        (BY_HAND, []),
        ({"MASTER_ADDR": "old"}, ["MASTER_ADDR='old'"]),
        ({**SRUN, **BY_HAND}, ["RANK='1'", "WORLD_SIZE='2'"]),
    ],
)
def test_doctor_flags_stale_variables(variables, stale):
    assert checks.stale_variables(variables, place(variables, Ancestry())) == stale


@pytest.mark.parametrize(
    ("found", "own", "expected"),
    [
        ({CPU}, [CPU], (None, None)),
        ({CPU}, [SECOND], (SECOND, [SECOND])),
        ({SECOND}, [FIRST, SECOND], (None, [SECOND])),
        ({FIRST, SECOND}, [FIRST, SECOND], (None, None)),
    ],
    ids=["cpu", "moved", "one gpu", "split over two"],
)
def test_device_ids(found, own, expected):
    assert plan(found, own) == expected


@pytest.mark.parametrize("found", [{FIRST}, {CPU, SECOND}, {META}])
def test_a_module_on_the_wrong_devices(found):
    with pytest.raises(UsageError, match="the module lies on"):
        plan(found, [SECOND])
