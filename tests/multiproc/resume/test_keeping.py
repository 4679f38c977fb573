"""`lockstep(keep=...)`: a job that is stopped or killed, and run again, ends as if untouched."""

import concurrent.futures
import itertools
import os
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils.data import DataLoader

import pglife
from pglife import ResumeError, Stopped, UsageError
from pglife._cli.main import main
from tests import kills
from tests.support import pipeline
from tests.support.runs import SPIES, anew, ask_to_stop, records_in, stopped
from tests.support.training import caught

pytestmark = pytest.mark.no_teardown

WAYS = {
    "ddp, scaler and sampler": {},
    "accumulation": {"accumulate": 3},
    "fsdp": {"way": "fsdp"},
    "fsdp with accumulation": {"way": "fsdp", "accumulate": 3},
    "zero": {"way": "zero", "loader": "shuffle"},
    "workers": {"loader": "workers"},
    "persistent workers": {"loader": "persistent"},
    "a loader's generator": {"loader": "generator"},
    "stateful loader": {"loader": "stateful"},
}


def interrupted_at(stops, **options):
    """Gives an untouched run's result, that of one that stops after those steps, and its steps."""
    ran = []

    def after_step(step):
        ran.append(step)
        if step in stops and dist.get_rank() == step % 2:
            ask_to_stop()

    def run(folder, after_step):
        pipeline.seed(0)
        with anew(), pglife.stage("train", resume=folder, ignore=SPIES):
            return pipeline.train(after_step, **options)

    expected = run("whole", int)
    for count in range(len(stops) + 1):
        try:
            return expected, run("stopped", after_step), ran, count
        except Stopped:
            pass
    raise AssertionError("it never ends")


@pytest.mark.parametrize("options", WAYS.values(), ids=WAYS)
@pytest.mark.extended
def test_a_stopped_job_ends_with_the_same_bits(jobs, options):
    tidy = "way" not in options  # FSDP2 and ZeRO hold their groups until they are collected
    results = jobs.run(lambda: interrupted_at({0, 3, 6}, **options), tidy=tidy)
    for expected, found, ran, stops in results:
        assert found == expected
        assert ran == list(range(12))
        assert stops >= 2


def test_three_ranks_sum_in_the_same_order_after_a_stop(jobs):
    for expected, found, _, _ in jobs.run(lambda: interrupted_at({0, 5}), 3):
        assert found == expected


@pytest.mark.extended
@pytest.mark.parametrize("seed", range(2))
def test_a_killed_job_ends_with_the_same_bits(jobs, seed):
    expected = kills.start(jobs, "whole", 2).results
    results, found = kills.survive(jobs, seed, 2, 3)
    assert results == expected
    assert found["kills"]


def count(folder, after=lambda index: None, items=range(6), **options):
    """A loop whose state is the list of its items."""
    state = {}
    with anew(), pglife.stage("count", resume=folder, ignore=SPIES) as s:
        for item in (loop := s.lockstep(items, keep={"state": state}, **options)):
            state.setdefault("items", []).append(item)
            after(loop.index)
    return state["items"]


def test_a_loop_that_has_ended_yields_nothing_and_fills_an_empty_dict(jobs):
    def program():
        return [(count("run", (ran := []).append), ran) for _ in range(2)]

    assert jobs.run(program) == [[([*range(6)], [*range(6)]), ([*range(6)], [])]] * 2
    assert [each["state"] for each in records_in(jobs.folder / "run")] == ["ended"]


def test_only_the_newest_progress_stays(jobs):
    def program():
        most = []

        def after(index):
            pglife.current()._scope.record_store.await_record()
            dist.barrier()
            most.append(len(list(Path("run").glob("count-*/*"))))

        count("run", after, range(8), save_every=1e-6)
        return most

    assert jobs.run(program) == [[0, 1, 1, 1, 1, 1, 1, 1]] * 2


def test_keep_last(jobs):
    def after(index):
        pglife.current()._scope.record_store.await_record()
        if index == 4:
            ask_to_stop()

    jobs.run(lambda: stopped(lambda: count("run", after, save_every=1e-6, keep_last=3)) and 0, 1)
    assert len(list(jobs.folder.glob("run/*/progress-*"))) == 3


def test_a_retry_goes_on_from_the_last_record(jobs):
    def program():
        ran = []

        @pglife.stage("train", resume="run", ignore=SPIES, retries=1)
        def train():
            s, state = pglife.current(), {"sum": 0}
            for item in s.lockstep(range(6), keep={"state": state}, save_every=1e-6):
                ran.append(item)
                s._scope.record_store.await_record()
                s.barrier()
                state["sum"] += item
                if (item, s.attempt, s.rank) == (4, 1, 1):
                    raise OSError
            return state["sum"]

        return train(), ran

    assert jobs.run(program) == [(15, [0, 1, 2, 3, 4, 4, 5])] * 2


@pytest.mark.parametrize("who", [{0}, {0, 1}])
def test_code_after_a_break_is_not_in_the_record(jobs, who):
    def run(fails=False):
        state, ran = {"value": 0}, []
        with anew(), pglife.stage("train", resume="run", ignore=SPIES) as s:
            for item in s.lockstep(range(9), keep={"state": state}):
                state["value"] += 1
                ran.append(item)
                if item == 2 and s.rank in who:
                    break
            state["value"] *= 10
            if fails:
                s.barrier()
                raise OSError
        return state["value"], ran

    def program():
        caught(lambda: run(fails=True))
        return run(), run()

    assert jobs.run(program) == [((30, [0, 1, 2]), (30, []))] * 2


def test_a_loop_that_gives_up_at_the_users_own_flag_has_not_ended(jobs):
    def run(stops):
        flag, state = [], {"steps": 0}
        signal.signal(signal.SIGTERM, lambda *_: flag.append(1))

        @pglife.stage("train", resume="run", ignore=SPIES)
        def train():
            for item in pglife.current().lockstep(range(5), keep={"state": (own := dict(state))}):
                own["steps"] += 1
                if stops and item == 1:
                    os.kill(os.getpid(), signal.SIGTERM)
                if flag:
                    break
            return own["steps"]

        with anew():
            return train()

    assert jobs.run(lambda: (run(True), run(False))) == [(2, 5)] * 2


@pytest.mark.parametrize("when", ["before", "after"])
def test_a_stop_near_a_break_loses_nothing(jobs, when):
    def run(ran):
        with anew(), pglife.stage("train", resume="run", ignore=SPIES) as s:
            for item in s.lockstep(range(9), keep={"state": (state := {})}):
                ran.append(state.setdefault(item, item))
                if item == 2:
                    if when == "before":
                        ask_to_stop()
                    break
            if ran:
                ask_to_stop()
            list(s.lockstep(range(2)))
        return state, ran

    assert jobs.run(lambda: stopped(lambda: run([])) and run([])) == [({0: 0, 1: 1, 2: 2}, [])] * 2


@pytest.mark.parametrize("work", ["save", "future"])
def test_no_record_passes_background_work_that_then_fails(jobs, work):
    def run(fails):
        ran, future = [], concurrent.futures.Future()

        class Writer(dcp.FileSystemWriter):
            def write_data(self, *args):
                future.result(60)
                return super().write_data(*args)

        every = 1e-6 if work == "save" else None
        with anew(), pglife.stage("train", resume="run", ignore=SPIES) as s:
            for item in s.lockstep(range(2), keep={}, save_every=every):
                ran.append(item)
                if item == 0 and work == "save":
                    dcp.async_save({"a": torch.ones(1)}, storage_writer=Writer("best"))
                elif item == 0:
                    s.wait_for(future)
                elif work == "save":  # a record has been begun by now
                    future.set_exception(OSError()) if fails else future.set_result(None)
            if work == "future":
                future.set_exception(OSError()) if fails else future.set_result(None)
        return ran

    assert jobs.run(lambda: caught(run, True) and run(False), tidy=False) == [[0, 1]] * 2
    assert [each["state"] for each in records_in(jobs.folder / "run")] == ["ended"]


def test_uneven_ranks_end_together_and_say_so(jobs):
    job = jobs.start(lambda: count("run", items=range(3 + 2 * int(os.environ["RANK"]))))
    assert job.results == [[0, 1, 2]] * 2
    assert "rank 1 drops 2 of its batches in stage 'count', because another rank ran" in job.output


def test_a_stage_inside_the_loop_is_skipped_at_its_own_step_and_does_not_stop(jobs):
    def run(ran, stop_at):
        @pglife.stage("evaluate", ranks=[0], share=True, resume="run", ignore=SPIES)
        def evaluate():
            ran.append("evaluate")
            return torch.rand(()).item()

        scores = []
        torch.manual_seed(0)
        with anew(), pglife.stage("train", resume="run", ignore=SPIES) as s:
            for epoch in s.lockstep(range(3), keep={"scores": scores}):
                if epoch == stop_at:
                    ask_to_stop()
                scores.append(evaluate())
                for _ in s.lockstep(range(2)):
                    pass
                for _ in s.lockstep(range(2)):
                    ran.append("second loop")
        return scores

    def program():
        stopped(lambda: run(first, 1))
        return run(second, None), first.count("evaluate"), second.count("evaluate")

    first, second = [], []
    (scores, *counts), other = jobs.run(program)
    torch.manual_seed(0)
    assert scores == other[0] == [torch.rand(()).item() for _ in range(3)]
    assert counts == [2, 1]


def test_entries_of_a_dict_are_restored_in_place_only_if_they_were_never_replaced(jobs):
    def run():
        model, average = nn.Linear(1, 1, bias=False), torch.zeros(1)
        state = {"model": model, "average": average, "best": model.state_dict()}
        with anew(), pglife.stage("train", resume="run", ignore=SPIES) as s:
            for item in s.lockstep(range(3), keep={"state": state}):
                nn.init.constant_(model.weight, item)
                average += item
                if item == 1:
                    state["best"] = {"weight": model.weight.detach().clone()}
                    model.eval().requires_grad_(False)
        flags = model.training, model.weight.requires_grad
        return model.weight.item(), average.item(), state["best"]["weight"].item(), flags

    assert jobs.run(lambda: (run(), run()), 1) == [((2, 3, 1, (False, False)),) * 2]


@pytest.mark.parametrize(("way", "size"), [("ddp", 3), ("fsdp", 3), ("fsdp", 1), ("zero", 3)])
def test_another_number_of_ranks_goes_on_inside_the_epoch(jobs, way, size):
    def program(stops):
        def state():
            if way == "zero":
                optimizer.consolidate_state_dict()
            moments = optimizer.state_dict()["state"] if s.rank == 0 or way != "zero" else {}
            return pipeline.whole(module.state_dict()), [*map(pipeline.whole, moments.values())]

        with pglife.stage("train", resume="run", ignore=SPIES) as s:
            module = pipeline.network()
            if way == "fsdp":
                module[1] = nn.Identity()
            model = pipeline.fully_shard(module) if way == "fsdp" else s.ddp(module)
            optimizer = torch.optim.Adam(model.parameters())
            if way == "zero":
                optimizer = pipeline.ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
            try:
                for epoch in s.lockstep(range(3), keep={"model": model, "optimizer": optimizer}):
                    for batch in s.lockstep(range(3)):
                        if not stops:
                            return epoch, batch, state()
                        model(torch.randn(4, 6) + s.rank).sum().backward()
                        optimizer.step()
                        if (epoch, batch) == (1, 1):
                            ask_to_stop()
            except Stopped:
                return state()

    saved = jobs.run(lambda: program(True), tidy=way == "ddp")[0]
    job = jobs.start(lambda: program(False), size, tidy=way == "ddp")
    assert job.results[0] == (1, 2, saved)
    assert [each[2][0] for each in job.results] == [saved[0]] * size
    assert "had 2 ranks, so it goes on from step 1, inner step 2" in job.output


def test_state_that_differs_by_rank_is_kept_for_each_and_fits_no_other_number(jobs):
    def program():
        return count("run", items=[10 + int(os.environ["RANK"])])

    assert jobs.run(program) == jobs.run(program) == [[10], [11]]
    for error in jobs.run(lambda: caught(program), 3):
        assert type(error) is ResumeError
        assert "'keep.state' differs between its 2 ranks, so it cannot be given to 3" in str(error)


def adam(width=2):
    return torch.optim.Adam(nn.Linear(width, 1).parameters())


@pytest.mark.parametrize(
    ("later", "text"),
    [
        (lambda: {"a": nn.Linear(3, 1), "b": adam()}, "size mismatch for weight"),
        (lambda: {"a": nn.Linear(2, 1), "b": adam(3)}, "parameters of other shapes"),
        (lambda: {"a": adam(), "b": adam()}, "kind 'module', and is now 'optimizer'"),
    ],
)
def test_objects_that_no_longer_fit_even_if_accepted(jobs, later, text):
    def run(keep):
        with anew(), pglife.stage("train", resume="run") as s:
            for _ in s.lockstep(range(2), keep=keep):
                pass

    jobs.run(lambda: run({"a": nn.Linear(2, 1), "b": adam()}))
    assert main(["records", "accept", str(jobs.folder / "run"), "train"]) == 0
    for error in jobs.run(lambda: caught(lambda: run(later()))):
        assert type(error) is ResumeError
        assert text in str(error)
        assert "`version`" in str(error)
        assert Path(error.path, "record.json").exists()


def test_an_iterable_that_has_become_too_short(jobs):
    def program():
        stopped(lambda: count("run", lambda index: index == 3 and ask_to_stop()))
        assert main(["records", "accept", "run", "count"]) == 0
        return str(caught(lambda: count("run", items=range(2))))

    assert "it ends before step 4" in jobs.run(program, 1)[0]


def test_generators_of_each_kind_go_on(jobs):
    def run(folder, stop_at):
        own = [torch.Generator().manual_seed(1), pipeline.random.Random(1)]
        own += [pipeline.np.random.default_rng(1), pipeline.np.random.RandomState(1)]
        items = (own[1].random() + own[2].random() + own[3].rand() for _ in range(4))
        with anew(), pglife.stage("train", resume=folder, ignore=SPIES) as s:
            for item in (loop := s.lockstep(items, keep={"own": own, "log": (log := [])})):
                log.append(item + torch.rand((), generator=own[0]).item())
                if loop.index == stop_at:
                    ask_to_stop()
        return log

    def program():
        stopped(lambda: run("stopped", 1))
        return run("stopped", None), run("whole", None)

    ((found, expected),) = jobs.run(program, 1)
    assert found == expected
    assert len(set(found)) == 4


def test_a_loader_that_could_not_go_on_is_refused(jobs):
    def program():
        from torchdata.stateful_dataloader import StatefulDataLoader
        from tqdm import tqdm

        def run(make):
            loader = StatefulDataLoader(range(3))
            with pglife.stage("train", resume="run", ignore=SPIES) as s:
                for count, _ in s.lockstep(make(loader), keep={"loader": loader}):
                    return count

        def inner(make, times=1):
            with pglife.stage("inner", resume="run", ignore=SPIES) as s:
                for _ in (loop := s.lockstep(range(times), keep={})):
                    for _ in s.lockstep(make()):
                        pass
                return loop.index

        seeded = DataLoader(range(3), shuffle=True, generator=torch.Generator())
        endless, plain = iter(DataLoader(range(9))), DataLoader(range(3), shuffle=True)
        wrapped = [caught(run, each) for each in (enumerate, lambda x: (e for e in x))]
        wrapped += [
            caught(inner, lambda w=w: w(seeded))
            for w in (enumerate, lambda x: tqdm(x, disable=True))
        ]
        assert inner(lambda: enumerate(plain), 2) == 1
        return list(map(str, wrapped)), str(caught(inner, lambda: itertools.islice(endless, 2), 3))

    job = jobs.start(program, 1, tidy=False)
    ((errors, begun),) = job.results
    assert ["Give it the loader itself" in each for each in errors] == [True] * 4
    assert "changes endless, which cannot be kept" in begun


def test_mistakes_with_keep(jobs):
    def mistake(body, resume="run", ignore=SPIES):
        def run():
            with pglife.stage("train", resume=resume) as s:
                body(s)

        error = caught(run)
        assert type(error) is UsageError
        return str(error)

    def program():
        def twice(s):
            for each in [s.lockstep([1], keep={})] * 2:
                for _ in each:
                    pass

        assert "Give the stage `resume`" in mistake(lambda s: s.lockstep([], keep={}), None)
        assert "nothing to save" in mistake(lambda s: s.lockstep([], save_every=5))
        assert "nor a dict with names" in mistake(lambda s: s.lockstep([], keep=[adam()]))
        assert "keep_last=0 is not" in mistake(lambda s: s.lockstep([], keep=True, keep_last=0))
        assert "already has a loop" in mistake(lambda s: [s.lockstep([], keep={}) for _ in "ab"])
        assert "a second time" in mistake(twice)

    assert jobs.run(program, 1) == [None]
