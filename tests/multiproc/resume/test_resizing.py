"""Another number of ranks: nothing is trained twice, and no rank's state is lost in silence."""

import itertools
import os
import re
import textwrap

import pytest
import torch

import pglife
from pglife._cli.main import main
from tests.support.oracle import needs, plain

# Each step has 6 of the 24 rows, whatever the number of ranks.
TRAINING = """
import torch.distributed as dist

def make_loader(stage, rows):
    return DataLoader(rows, 6 // stage.size, sampler=DistributedSampler(rows))

def step(model, optimizer, scheduler, batch):
    work()
    optimizer.zero_grad()
    loss = (model(batch) - 1).square().mean()
    loss.backward()
    optimizer.step()
    scheduler.step()
    return loss

def one_epoch(stage, rank, loader, *objects):
    for batch in stage.lockstep(loader):
        loss = step(*objects, batch)
    return loss.item(), rank

@pglife.stage("train", resume="run")
def train():
    stage = pglife.current()
    torch.manual_seed(0)
    rows = torch.randn(24, 4)
    model = stage.ddp(nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=12)
    objects = model, optimizer, scheduler
    torch.manual_seed(stage.rank)
    noise = torch.Generator().manual_seed(stage.rank)
    count, best, history, logged = 0, 1e9, [], torch.zeros(())
%s
    return model.module, scheduler.last_epoch

RESULT = train()
"""
LOOPS = {
    "ordinary": """
        loader = make_loader(stage, rows)
        for epoch in stage.lockstep(range(3), keep=True):
            began = time.time()
            loader.sampler.set_epoch(epoch)
            for batch in stage.lockstep(loader):
                loss = step(*objects, batch)
                count += 1
                torch.rand(1, generator=noise)
                if stage.rank == 0:
                    best = min(best, loss.item())
                    history.append(loss.item())
                    logged.add_(1)
            loss = loss.item()
            print(loss, time.time() - began)
        assert (count, len(history)) == (12, 0 if stage.rank else 12), (count, history, loss)
        assert logged == len(history)
        assert (best < 1e9) == (stage.rank == 0)
    """,
    "in a function": """
        for epoch in stage.lockstep(range(3), keep=True):
            loader = make_loader(stage, rows)
            loader.sampler.set_epoch(epoch)
            loss, rank = one_epoch(stage, stage.rank, loader, *objects)
            assert rank == loader.sampler.rank == stage.rank
    """,
    "a range": """
        for epoch in stage.lockstep(range(3), keep=True):
            for number in stage.lockstep(range(4)):
                step(*objects, rows[6 * number : 6 * number + 6][stage.rank :: stage.size])
    """,
}


def accept(oracle):
    assert main(["records", "accept", str(oracle.folder / "run"), "train"]) == 0


@pytest.mark.parametrize(
    ("loop", "before", "after"),
    [("ordinary", 2, 3), ("in a function", 3, 2), ("a range", 1, 2)],
)
def test_training_ends_as_if_it_had_always_had_these_ranks(oracle, loop, before, after):
    source = TRAINING % textwrap.indent(textwrap.dedent(LOOPS[loop]), "    ")
    stopped = oracle.run(source, before, stop_after=6)
    assert stopped.error == "Stopped"
    found, expected = oracle.compare(source, after)
    assert (found.error, stopped.work + found.work) == ("", 12)
    torch.testing.assert_close(found.results, expected.results, atol=1e-5, rtol=0)


def script(before="", top="pass", step="pass", result="0", inner="range(4)"):
    return f"""
        @pglife.stage("train", resume="run")
        def train():
            stage = pglife.current()
            {before}
            for epoch in stage.lockstep(range(2), keep=True):
                {top}
                for item in stage.lockstep({inner}):
                    work()
                    {step}
            return {result}
        RESULT = train()
    """


def test_more_steps_of_fewer_ranks_take_the_rows_that_are_left(oracle):
    source = script(
        "loader = DataLoader(range(25), 2, sampler=DistributedSampler(range(25)))",
        "loader.sampler.set_epoch(epoch)",
        "os.write(1, b'epoch %d rows %r\\n' % (epoch, item.tolist()))",
        inner="loader",
    )
    stopped = oracle.run(source, 2, stop_after=12)
    found, expected = oracle.compare(source, 1)

    def rows(output):
        lines = (line.partition("epoch 1 rows [")[2] for line in output.splitlines())
        return [int(row) for line in lines if line for row in line.rstrip("]").split(",")]

    assert rows(found.output) == rows(expected.output)[20:]
    assert sorted(rows(stopped.output) + rows(found.output)) == [*range(25)]


def test_no_row_is_lost_or_repeated_if_the_place_falls_inside_a_step(oracle):
    source = script(
        "loader = DataLoader(range(30), 3, sampler=DistributedSampler(range(30)))",
        "loader.sampler.set_epoch(epoch)",
        "os.write(1, b'epoch %d rows %r\\n' % (epoch, item.tolist()))",
        inner="loader",
    )
    # One rank takes 9 rows of the second epoch, three take 9 and 9, and one the last 3.
    runs = [(1, 13), (3, 1), (3, 1), (1, None)]
    found = [oracle.run(source, size, stop_after=steps) for size, steps in runs]
    assert [each.error for each in found] == ["Stopped", "Stopped", "Stopped", ""]
    rows = [re.findall(r"epoch 1 rows \[(.*)\]", each.output) for each in found]
    rows = [[int(row) for batch in each for row in batch.split(",")] for each in rows]
    assert list(map(len, rows)) == [9, 9, 9, 3]
    assert sorted(itertools.chain(*rows)) == [*range(30)]


OTHER_DATA = {
    "a part of a list": ("pass", "[*range(8)][stage.rank :: stage.size]", "it had 8 steps"),
    "items of its own": ("pass", "range(stage.rank, stage.rank + 8)", "it now has other items"),
    "a share": ("share = torch.ones(16).chunk(stage.size)[stage.rank]", "range(8)", "the size of"),
    "a data set": ("share = [stage.rank] * 8", "DataLoader(share)", "each rank has a data set"),
}


@pytest.mark.parametrize(
    "case",
    [pytest.param(e, marks=() if e == "a share" else pytest.mark.extended) for e in OTHER_DATA],
)
def test_data_that_is_split_by_hand_goes_on_only_if_accepted(oracle, case):
    top, inner, why = OTHER_DATA[case]
    source = script(top=top, inner=inner, step="share[item]" if case == "a share" else "pass")
    oracle.run(source, 1, stop_after=12)
    refused = oracle.run(source, 2)
    assert f"the rest of its inner loop may be other data, since {why}" in refused.error
    assert refused.work == 0
    if case == "a part of a list":
        accept(oracle)
        assert oracle.run(source, 2).work == 2


def test_an_inner_loop_with_no_length_begins_again_only_if_accepted(oracle):
    source = script(inner="each for each in range(4)")
    oracle.run(source, 2, stop_after=6)
    error = oracle.run(source, 1).error
    assert "with 1 rank in place of 2, its place in the inner loop is not known" in error
    assert "pglife records accept" in error
    assert "pglife records drop" in error
    accept(oracle)
    accepted = oracle.run(source, 1)
    assert (accepted.error, accepted.work) == ("", 4)


BY_RANK = {
    "a sum": script("total = 0", step="total += stage.rank + 1", result="total"),
    "a sum of the epoch": script(top="total = 0", step="total += stage.rank + 1", result="total"),
    "a list of the epoch": script(
        top="total = []", step="total.append(stage.rank)", result="total"
    ),
    "an entry": script("total = {'a': 0}", step="total['a'] += stage.rank + 1", result="total"),
    "a tensor": script("total = torch.zeros(())", step="total.add_(stage.rank + 1)"),
}


@pytest.mark.parametrize("source", BY_RANK.values(), ids=BY_RANK)
def test_state_that_differs_by_rank_is_refused_by_name(oracle, source):
    oracle.run(source, 2, stop_after=6)
    refused = oracle.run(source, 1)
    assert refused.error.startswith("ResumeError")
    assert "what differed between its ranks: 'total'." in refused.error
    assert "pglife records accept" in refused.error
    assert "pglife records drop" in refused.error
    assert refused.work == 0


SUMS = """
    import torch.distributed as dist

    def summed(value):
        total = torch.tensor(value, device="cpu" if dist.is_initialized() else None)
        dist.all_reduce(total)
        return total.tolist()

    class Meter:
        def __init__(self): self.rows = 0
        def add(self, count): self.rows += count
        def total(self): return summed(self.rows)
"""


def test_each_ranks_part_of_a_sum_is_refused_though_all_ranks_had_the_same(oracle):
    source = (
        SUMS
        + """
    pglife._resume.inputs.comparison.summary = " ".join  # A message lists only three names.
    with pglife.stage("train", resume="run") as stage:
        seen = count = 0
        counts, kept, log, logs = torch.zeros(2), [], {"n": 0}, {"m": 0}
        state, early = argparse.Namespace(step=0), Meter()
        for epoch in stage.lockstep(range(2), keep=True):
            meter = Meter()
            for item in stage.lockstep(range(4)):
                work()
                seen += 3
                count += 1
                state.step += 1
                counts[item % 2] += 3
                kept.append(item)
                log["n"] += 3
                logs["m"] += 3
                meter.add(3)
                early.add(3)
            print(meter.total(), count, state.step)
    dist.all_reduce(counts, group=None if kept else dist.group.WORLD)
    dist.all_gather_object([0] * stage.size, kept)
    RESULT = summed(seen), early.total(), summed(log["n"])
    summed([each for each in logs.values()])
    """
    )
    oracle.run(source, 2, stop_after=6)
    error = oracle.run(source, 1).error
    assert "ranks: 'counts' 'early' 'kept' 'log' 'logs' 'meter' 'seen'. Start" in error
    assert "all-reduce each step's value before you add it" in error


@pytest.mark.extended
def test_a_part_that_the_caller_reduces_is_refused(oracle):
    source = SUMS + textwrap.indent(
        textwrap.dedent(script("seen = 0", step="seen += 6 // stage.size", result="seen")), "    "
    )
    source += "\n    RESULT = summed(RESULT)"
    oracle.run(source, 1, stop_after=6)
    assert "part of a sum over the ranks: 'seen'." in oracle.run(source, 2).error


def test_counters_reduced_sums_and_parts_that_are_reset_go_on(oracle):
    source = (
        SUMS
        + """
    def step():
        global STEPS
        STEPS += 1
        state.step += 1
        return 6 // pglife.current().size

    STEPS, state = 0, argparse.Namespace(step=0)
    with pglife.stage("train", resume="run") as stage:
        count, best, seen, totals = 0, 99, 0, []
        weight, checked, late = torch.ones((), requires_grad=True), torch.zeros(()), Meter()
        for epoch in stage.lockstep(range(3), keep=True):
            for item in stage.lockstep(range(4)):
                work()
                count += 1
                loss = weight * count / stage.size
                loss.backward()
                best = min(best, summed(loss.item()))
                seen += summed(step())
            checked.zero_()
            rows = 0
            for item in range(2):
                checked += 6 // stage.size
                rows += 6 // stage.size
                late.add(6 // stage.size)
            totals.append((summed(checked.item()), summed(rows), late.total()))
            late.rows = 0
        RESULT = count, best, seen, totals, STEPS, state.step
    """
    )
    oracle.run(source, 1, stop_after=6)
    found, expected = oracle.compare(source, 2)
    assert (found.error, found.work, found.results) == ("", 6, expected.results)


@pytest.mark.extended
@pytest.mark.libraries
def test_a_metric_is_refused_only_if_it_has_rows_that_will_count(oracle):
    needs("torchmetrics")
    source = """
        from torchmetrics import SumMetric
        with pglife.stage("train", resume="run") as stage:
            rows, emptied, unread = SumMetric(), SumMetric(), SumMetric()
            for epoch in stage.lockstep(range(3), keep=True):
                unread.reset()
                for each in rows, emptied, unread:
                    each.update(6 / stage.size)
                print(emptied.compute(), unread.compute())
                emptied.reset()
                work()
            RESULT = rows.compute()
    """
    oracle.run(source, 1, stop_after=2)
    assert "part of a sum over the ranks: 'rows'." in oracle.run(source, 2).error


BLOCK = """
    with pglife.stage("train", resume="run") as stage:
        total = 0
        for item in stage.lockstep(range(8), keep=True):
            work()
            total += stage.rank + 1
        RESULT = total
"""


@pytest.mark.parametrize(("source", "left"), [(BY_RANK["a sum"], 2), (BLOCK, 0)], ids=["in", "end"])
def test_an_accept_gives_every_rank_the_first_ranks_value(oracle, source, left):
    oracle.run(source, 3, stop_after=6 if left else None)
    assert "'total'" in oracle.run(source, 2).error
    accept(oracle)
    accepted = oracle.run(source, 2)
    assert (accepted.results, accepted.work) == ([8, 8 + left], left)


def test_load_and_export_give_a_value_that_differs_only_with_its_rank(oracle, capsys):
    before = "total = same = 0; own = torch.zeros(()); tally = first = None"
    step = (
        "total += stage.rank; same += torch.ones(1); own += stage.rank + 1; tally = Tally(total); "
        "holder = [own]; first = None if stage.rank else 5"
    )
    classes = """
        @dataclasses.dataclass
        class Tally:
            count: int
    """
    result = "total, same, own, repr(tally), holder, first"
    found = oracle.run(classes + script(before, step=step, result=result), 2)
    folder = oracle.folder / "run"
    record = pglife.load(folder, "train")
    assert (record["same"].item(), record["epoch"], record["first"]) == (8, 1, 5)
    for name in "total", "own", "tally", "result":
        assert name not in record
        with pytest.raises(KeyError, match=f"each their own '{name}'.*'{name}@0', '{name}@1'"):
            record[name]
    with pytest.raises(pglife.ResumeError, match=r"refers to own, of which .* such as 'holder@0'"):
        record["holder"]
    for rank, (total, _, own, *_) in enumerate(found.results):
        assert plain(record[f"result@{rank}"]) == found.results[rank]
        names = "total", "own", "tally", "holder"
        values = [record[f"{name}@{rank}"] for name in names]
        assert plain(values) == [total, own, {"count": total}, [own]]
    export = ["records", "export", str(folder), "train", "--output", str(oracle.folder / "all.pt")]
    assert main([*export[:4], "total", *export[4:]]) != 0
    assert "'total@0', 'total@1'" in capsys.readouterr().err
    assert main(export) == 0
    exported = torch.load(oracle.folder / "all.pt")
    assert (exported["total@0"], exported["total@1"], "total" in exported) == (0, 8, False)
    assert plain(exported["holder@1"]) == [16]


@pytest.mark.extended
def test_load_gives_a_result_that_only_the_first_rank_has_returned(oracle):
    oracle.run(script(result="None if stage.rank else 7"), 2)
    assert pglife.load(oracle.folder / "run", "train")["result"] == 7


@pytest.mark.extended
def test_a_skip_gives_a_rank_with_fewer_cores_no_more_threads_than_cores(oracle):
    source = """
        @pglife.stage("set", resume="run", share=True)
        def use_many_threads():
            work()
            torch.set_num_threads(len(os.sched_getaffinity(0)) + 1)
        use_many_threads()
        RESULT = torch.get_num_threads()
    """
    cores = len(os.sched_getaffinity(0))
    if cores < 2:
        pytest.skip("needs two cores")
    oracle.run(source, 1)
    found = oracle.run(source, 2)
    assert (found.work, found.results) == (0, [cores // 2] * 2)
