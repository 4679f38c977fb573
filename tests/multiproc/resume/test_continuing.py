"""After `pglife records accept`, a finished training goes on as if it had always been longer."""

import pathlib
import signal

import pytest

from pglife._cli.main import main
from tests.support.oracle import needs
from tests.support.runs import records_in

TRAINING = """
    torch.manual_seed(0)
    rows = torch.randn(12, 5)

    @pglife.stage("train", resume="run")
    def train(args):
        stage = pglife.current()
        layers = nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Dropout(0.2), nn.Linear(7, 1)
        model = stage.ddp(nn.Sequential(*layers))
        optimizer = torch.optim.Adam(model.parameters(), args.rate)
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        loader, losses = DataLoader(rows * (stage.rank + 1), 6, shuffle=True), []
        for epoch in stage.lockstep(range(args.epochs), keep=True):
            for batch in stage.lockstep(loader):
                optimizer.zero_grad()
                (loss := model(batch).square().mean()).backward()
                optimizer.step()
                work()
            schedule.step()
            losses.append(loss.item())
        return model.module, losses, optimizer.state_dict()

    RESULT = train(argparse.Namespace(epochs=%d, rate=0.1))
"""


def accept(oracle, *words):
    assert main(["records", "accept", str(oracle.folder / "run"), "train", *words]) == 0


@pytest.mark.extended
def test_more_epochs_give_the_bits_of_a_longer_run(oracle, capsys):
    size = 3  # With three ranks, the order of DDP's buckets decides how a sum is rounded.
    oracle.run(TRAINING % 2, size)
    accept(oracle)
    assert "takes up the loop where it ended" in capsys.readouterr().out
    found, expected = oracle.compare(TRAINING % 5, size)
    assert (found.results, found.work) == (expected.results, 6), found.error
    assert "takes up its loop at step 2" in found.output


@pytest.mark.extended
def test_a_stateful_loader_that_was_saved_between_passes_draws_no_more_seeds(oracle):
    needs("torchdata")
    source = """
        from torchdata.stateful_dataloader import StatefulDataLoader
        torch.manual_seed(0)
        with pglife.stage("train", resume="run") as stage:
            loader, RESULT = StatefulDataLoader(range(4), 2, shuffle=True), []
            for epoch in stage.lockstep(range(3), keep=True):
                for batch in loader:
                    RESULT.append(batch + torch.rand(1))
                work()
    """
    assert oracle.run(source, stop_after=1).error == "Stopped"
    found, expected = oracle.compare(source)
    assert (found.results, found.work) == (expected.results, 2), found


COUNTING = """
    @pglife.stage("train", resume="run")
    def train(steps, rate):
        total = 0
        for step in pglife.current().lockstep(range(steps), keep=True):
            total += rate * (step + 1)
            work()
        return total
    RESULT = [train(%d, rate) for rate in %s]
"""


def test_each_call_of_a_sweep_continues_its_own_record(oracle, capsys):
    oracle.run(COUNTING % (2, [1, 10]))
    accept(oracle)
    assert "only for a call with the same rate" in capsys.readouterr().out
    found = oracle.run(COUNTING % (3, [100, 10, 1]))
    assert (found.results, found.work) == ([[600, 60, 6]], 3 + 1 + 1), found


@pytest.mark.extended
def test_a_named_record_is_continued_at_another_rate_and_never_shortened(oracle):
    oracle.run(COUNTING % (3, [1, 10]))
    first = records_in(oracle.folder / "run")[0]["name"]
    accept(oracle, "--record", first)
    error = oracle.run(COUNTING % (2, [1])).error
    assert "it ends before step 3" in error
    assert "The accept has been withdrawn" in error
    accept(oracle, "--record", first)
    found = oracle.run(COUNTING % (4, [10, 100]))
    assert (found.results, found.work) == ([[100, 6 + 400]], 4 + 1), found


@pytest.mark.extended
def test_a_training_is_continued_on_other_ranks_through_a_kill_and_then_once_more(oracle):
    oracle.run(COUNTING % (1, [1]), 2)
    accept(oracle)
    with pytest.raises(AssertionError, match="exit codes"):
        oracle.run(COUNTING % (3, [1]), stop_after=1, by=signal.SIGKILL)
    found = oracle.run(COUNTING % (3, [1]))
    assert (found.results, found.work) == ([[6]], 2), found
    accept(oracle)
    # The second call shows that an accept serves only once.
    found = oracle.run(COUNTING % (4, [1, 10]))
    assert (found.results, found.work) == ([[10, 100]], 1 + 4), found


def test_a_run_that_changes_nothing_withdraws_an_accept(oracle):
    oracle.run(COUNTING % (2, [1]))
    accept(oracle)
    assert oracle.run(COUNTING % (2, [1])).work == 0
    found = oracle.run(COUNTING % (3, [10]))
    assert (found.results, found.work) == ([[60]], 3), found


SCHEDULED = """
    from torch.optim.lr_scheduler import *
    STEPS, RATE = %d, %s

    def warm(optimizer):
        return LinearLR(optimizer, 0.5, 1, 2)

    PLANS = {
        "cosine": lambda o: [CosineAnnealingLR(o, STEPS)],
        "one cycle": lambda o: [OneCycleLR(o, RATE, STEPS)],
        "lambda": lambda o: [LambdaLR(o, lambda step: 1 - step / STEPS)],
        "sequence": lambda o: [SequentialLR(o, [warm(o), CosineAnnealingLR(o, STEPS - 2)], [2])],
        "chain": lambda o: [ChainedScheduler([warm(o), CosineAnnealingLR(o, STEPS)])],
        "two": lambda o: [CosineAnnealingLR(o, STEPS), warm(o)],
        "by hand": lambda o: [ExponentialLR(o, 0.5)],
        "by hand after a warm-up": lambda o: [LambdaLR(o, lambda step: (step + 1) / 3)],
    }
    with pglife.stage("train", resume="run") as stage:
        optimizers = {name: torch.optim.SGD([nn.Parameter(torch.ones(1))], RATE) for name in PLANS}
        schedulers = {name: PLANS[name](each) for name, each in optimizers.items()}
        RESULT = {name: [] for name in optimizers}
        for step in stage.lockstep(range(STEPS), keep=True):
            for name, optimizer in optimizers.items():
                RESULT[name].append(optimizer.param_groups[0]["lr"])
                optimizer.step()
                for each in schedulers[name] if step < 2 or "warm-up" not in name else ():
                    each.step()
                if step == 3 and "by hand" in name:
                    optimizer.param_groups[0]["lr"] /= 4
            work()
"""


def test_the_added_steps_follow_the_longer_schedule_at_the_new_rate(oracle):
    (short,) = oracle.run(SCHEDULED % (5, 1.0)).results
    accept(oracle)
    found, expected = oracle.compare(SCHEDULED % (9, 0.5))
    assert found.work == 4, found
    for name, rates in expected.results[0].items():
        assert found.results[0][name] == pytest.approx(short[name] + rates[5:], rel=1e-12), name


def test_a_loop_that_was_left_by_break_is_not_made_longer_in_silence(oracle):
    source = """
        LAST = %d
        with pglife.stage("train", resume="run") as stage:
            for step in stage.lockstep(itertools.count(), keep=True):
                work()
                if step == LAST:
                    break
            RESULT = step
    """
    oracle.run(source % 1)
    accept(oracle)
    error = oracle.run(source % 3).error
    assert "was left by `break`" in error
    assert "LAST has changed" in error
    assert oracle.run(source % 3).results == [3]


@pytest.mark.extended
def test_a_trainer_goes_on_with_the_files_of_the_accepted_record(oracle):
    source = """
        @pglife.stage("train", resume="run")
        def train(steps):
            file = pathlib.Path(pglife.current().folder, "checkpoint")
            for step in range(int(file.read_text()) if file.exists() else 0, steps):
                file.write_text(str(step + 1))
                work()
            return file.read_text()
        RESULT = train(%d)
    """
    oracle.run(source % 2)
    accept(oracle)
    found = oracle.run(source % 5)
    assert (found.results, found.work) == (["5"], 3), found
    # The longer call has had a copy, so each keeps its own files.
    assert oracle.run(source % 2).work == 0
    first, second = records_in(run := str(oracle.folder / "run"))
    assert pathlib.Path(first["folder"], "checkpoint").read_text() == "2"
    assert main(["records", "drop", run, "train", "--record", first["name"], "--yes"]) == 0
    assert pathlib.Path(second["folder"], "checkpoint").read_text() == "5"
