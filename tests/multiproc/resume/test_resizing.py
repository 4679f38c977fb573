"""Another number of ranks: nothing is trained twice, and no rank's state is lost in silence."""

import textwrap

import pytest
import torch

import pglife
from pglife._cli.main import main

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
    "a share from the top": """
        for epoch in stage.lockstep(range(3), keep=True):
            share = rows.roll(epoch, 0)[stage.rank :: stage.size]
            width = 6 // stage.size
            for start in stage.lockstep(range(0, len(share), width)):
                step(*objects, share[start : start + width])
    """,
}


def accept(oracle):
    assert main(["records", "accept", str(oracle.folder / "run"), "train"]) == 0


@pytest.mark.parametrize(
    ("loop", "before", "after"),
    [("ordinary", 2, 3), ("in a function", 3, 2), ("a share from the top", 1, 2)],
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


def test_load_and_export_name_each_value_that_differs_by_rank(oracle, caplog):
    before = "total = same = 0; own = torch.zeros(()); tally = None"
    step = "total += stage.rank; same += torch.ones(1); own += stage.rank; tally = Tally(total)"
    classes = """
        @dataclasses.dataclass
        class Tally:
            count: int
    """
    oracle.run(classes + script(before, step=step, result="total, same, own, repr(tally)"), 2)
    record = pglife.load(oracle.folder / "run", "train")
    assert (record["same"].item(), record["epoch"], caplog.text) == (8, 1, "")
    for name in "total", "own", "tally", "result":
        record[name]
        assert f"had each their own '{name}'. This is that of rank" in caplog.text
    caplog.clear()
    output = ["--output", str(oracle.folder / "total.pt")]
    assert main(["records", "export", str(oracle.folder / "run"), "train", "total", *output]) == 0
    assert "had each their own 'total'" in caplog.text
