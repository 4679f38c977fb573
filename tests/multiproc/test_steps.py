"""How members meet at each step of a loop."""

import threading

import pytest

import pglife
from pglife._core import ops
from tests.support.training import runtime_here

pooled = pytest.mark.pglife(world_size=3)


@pooled
def test_a_healthy_loop_asks_the_store_nothing(pglife_stage, monkeypatch):
    asked, call = [], (store := runtime_here().job.store).call
    main = threading.get_ident()
    for step in pglife_stage.lockstep(range(30)):
        if step == 1:

            def counted(*requests, **options):
                asked.extend(requests * (threading.get_ident() == main))
                return call(*requests, **options)

            monkeypatch.setattr(store, "call", counted)
        assert pglife_stage.any(step % 3 == pglife_stage.rank == 1) == (step % 3 == 1)
        assert not asked
    assert step == 29 and ops.Op in map(type, asked)


def outer_step(stage, batches):
    steps = []
    for _ in stage.lockstep(range(2)):
        batches = enumerate(stage.lockstep(range(5)))
        for step, _ in batches:
            if step == stage.rank == 1:
                break
        steps.append(step)
    return max(steps)


def earlier_loop(stage, batches):
    validation = stage.lockstep(range(2))
    for step, _ in batches:
        if step == stage.rank == 1:
            break
    return step * (list(validation) == [0, 1])


def barrier(stage, batches):
    for step, _ in batches:
        if step == stage.rank == 1:
            break
    stage.barrier()
    return step


@pooled
@pytest.mark.parametrize("then", [outer_step, earlier_loop, barrier])
def test_a_break_from_a_kept_iterator_is_seen_at_the_next_call(pglife_stage, then):
    stage = pglife_stage
    assert [then(stage, enumerate(stage.lockstep(range(5)))) for _ in range(2)] == [1, 1]


def test_a_tree_of_two_levels(jobs):
    def program():
        with pglife.stage("wide", ranks=range(10, -1, -1)) as s:
            loop = s.lockstep(range(4 if s.rank == 10 else 9))
            return [s.any(s.rank == 7 + step and step != 1) for step in loop]

    assert jobs.run(program, 11) == [[True, False, True, True]] * 11
