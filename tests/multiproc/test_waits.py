"""Each kind of wait against each kind of mistake by the last rank, which alone is blamed."""

import time

import pytest
import torch.distributed as dist

import pglife
from tests.support.training import caught
from tests.support.waits import WAITS, one

pytestmark = [
    pytest.mark.pglife(world_size=3),
    pytest.mark.parametrize("wait", WAITS),
    pytest.mark.filterwarnings("ignore:.* is deprecated", "ignore:Implicitly cleaning up"),
]


def raises(s):
    time.sleep(0.1)
    raise KeyError("bad batch")


MISTAKES = {
    "leaves": (lambda s: None, pglife.DeadlockError),
    "another collective": (lambda s: dist.barrier(), pglife.DeadlockError),
    "a store barrier": (lambda s: s.barrier(), pglife.DeadlockError),
    "raises": (raises, KeyError),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_the_last_rank_is_blamed(pglife_stage, wait, mistake):
    instead, kind = MISTAKES[mistake]
    if (wait, mistake) == ("barrier", "another collective"):
        instead = lambda s: dist.all_reduce(one())  # noqa: E731

    @pglife.stage("train", timeout=25)
    def train():
        s = pglife.current()
        call = WAITS[wait](s)
        s.barrier()
        instead(s) if s.rank == 2 else call()

    error = caught(train)
    assert pglife.caused_by(error, kind), error
    assert getattr(error, "ranks", (2,)) == (2,), error


@pytest.mark.real_timings
def test_a_rank_that_is_only_late_is_no_mistake(pglife_stage, wait):
    with pglife.stage("train") as s:
        call = WAITS[wait](s)
        s.barrier()
        time.sleep(0.9 * (s.rank == 2))
        call()
        assert s.any(s.rank == 2)
