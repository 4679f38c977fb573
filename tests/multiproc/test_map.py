"""``pglife.map``, and results that travel to every rank."""

import functools
import json
import logging
import os
import pickle
import pty
import random
import re
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import pglife
from pglife import (
    DeadlockError,
    PeerFailedError,
    PeerLostError,
    StageMismatchError,
    StageTimeoutError,
    UsageError,
)
from pglife._cli.main import main
from pglife._core import ops
from tests.support import leaks
from tests.support.accelerators import everywhere, outcome
from tests.support.jobs import free_port
from tests.support.runs import SPIES
from tests.support.training import caught, runtime_here, total

pooled = pytest.mark.pglife(world_size=4)


def where(item):
    stage = pglife.current()
    assert (dist.get_rank(), total()) == (stage.rank, stage.size)
    return item, stage.name, stage.ranks, stage.parent.name


@pooled
@pytest.mark.parametrize("each", [1, 2, 4])
@pytest.mark.parametrize("count", [0, 1, 7])
def test_every_rank_gets_the_results_in_order(pglife_stage, each, count):
    found = pglife.map(where, range(10, 10 + count), ranks_each=each)
    assert [item[:2] for item in found] == [(10 + n, f"where[{n}]") for n in range(count)]
    teams = {tuple(range(first, first + each)) for first in range(0, 4, each)}
    assert all(ranks in teams and parent == pglife_stage.name for *_, ranks, parent in found)
    dist.all_gather_object(everyone := [None] * 4, found)
    assert everyone == [found] * 4


@pooled
def test_a_free_team_takes_the_next_item(tmp_path):
    def work(item):
        (tmp_path / str(item)).touch()
        if item == 0:
            leaks.until((tmp_path / "5").exists, "the other team to do all the rest")
        return pglife.current().ranks

    slow, *rest = pglife.map(work, range(6), ranks_each=2)
    assert len(set(rest)) == 1 and slow not in rest


def troubled(item):
    stage = pglife.current()
    if item == "raises" and stage.rank == 1:
        raise OSError("no such fold")
    if item == "deadlock" and stage.rank == 1:
        dist.barrier()
    if item == "unpicklable":
        return threading.Lock()
    if item == "destroys":
        return dist.destroy_process_group()
    return total()


@pooled
def test_a_failure_stays_with_its_item():
    items = ["a", "raises", "deadlock", "b", "unpicklable", "destroys", "c", "d"]
    found = pglife.map(troubled, items, ranks_each=2, return_exceptions=True)
    assert [found[n] for n in (0, 3, 5, 6, 7)] == [2, 2, None, 2, 2]
    errors = found[1], found[2], found[4]
    assert list(map(type, errors)) == [PeerFailedError, DeadlockError, PeerFailedError]
    assert [(each.index, each.stage) for each in errors] == [
        (n, f"troubled[{n}]") for n in (1, 2, 4)
    ]
    assert pglife.caused_by(found[1], OSError) and pglife.caused_by(found[4], UsageError)
    copy = pickle.loads(pickle.dumps(found[1]))
    assert (copy.index, copy.message, pglife.caused_by(copy, OSError)) == (1, "no such fold", True)


@pooled
@pytest.mark.parametrize("limit", ["timeout", "deadline"])
def test_a_late_member_fails_only_its_item(tmp_path, limit):
    def work(item):
        stage = pglife.current()
        if item == 0 and stage.rank == 1:  # for longer than the limit, once the item has failed
            leaks.until(lambda: runtime_here().job.failure, "the item to fail")
            time.sleep(3.3)
        return total()

    late, *rest = pglife.map(work, range(4), ranks_each=4, return_exceptions=True, **{limit: 3})
    assert (type(late), late.index, late.ranks, rest) == (StageTimeoutError, 0, (1,), [4] * 3)


@pooled
def test_the_first_failure_is_raised_at_the_end_and_passes_through_a_stage(tmp_path):
    def work(item):
        (tmp_path / str(item)).touch()
        return [1, 0, 1, "x", 1][item] ** -1

    error = caught(pglife.stage("outer")(lambda: pglife.map(work, range(5))))
    assert (type(error), error.index, error.type) == (PeerFailedError, 1, "ZeroDivisionError")
    assert pglife.caused_by(error, ArithmeticError) and len(os.listdir(tmp_path)) == 5


@pooled
def test_each_item_has_its_retries():
    def work(item):
        stage = pglife.current()
        if stage.attempt <= item and stage.rank == 1:
            raise OSError if item < 5 else KeyError
        return stage.attempt * total()

    found = pglife.map(
        work, [0, 1, 2, 3, 5], ranks_each=2, retries=2, retry_on=OSError, return_exceptions=True
    )
    assert found[:3] == [2, 4, 6] and [each.type for each in found[3:]] == ["OSError", "KeyError"]


@pooled
def test_a_retry_gets_the_item_as_it_was_given():
    def work(item):
        rate = item["optimizer"].pop("rate", 0)
        return rate / (pglife.current().attempt - 1)

    items = [{"optimizer": {"rate": rate}} for rate in (1, 2)]
    assert pglife.map(work, items, retries=1) == pglife.map(work, items, retries=1) == [1, 2]


@pooled
def test_an_item_that_cannot_be_read_fails_alone():
    class Files:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return 2 // (index - 1)

    first, error, last = pglife.map(abs, Files(), return_exceptions=True)
    assert (first, error.index, error.type, last) == (2, 1, "ZeroDivisionError", 2)


@pooled
def test_a_shard_does_not_pass_for_a_result():
    def work(item=None):
        return fully_shard(nn.Linear(4, 4)).state_dict()

    (error,) = pglife.map(work, [0], ranks_each=2, return_exceptions=True)
    for each in (error, caught(pglife.stage("a", share=True)(work))):
        assert pglife.caused_by(each, UsageError) and "has only a part" in str(each)


class Settings:
    def __init__(self, rate):
        self.optimizer = {"rate": rate}


OBJECTS = {
    "attributes": (Settings, lambda item: item.optimizer["rate"]),
    "modules": (lambda rate: nn.Sequential(nn.Dropout(rate)), lambda item: item[0].p),
    "closures": (lambda rate: lambda: rate, lambda item: item()),
}


@pytest.mark.parametrize("kind", OBJECTS)
def test_items_that_are_objects_keep_their_own_records(jobs, kind):
    def program(rates):
        (make, read), ran = OBJECTS[kind], []
        work = lambda item: ran.append(read(item)) or read(item)  # noqa: E731
        return pglife.map(work, list(map(make, rates)), resume="run", ignore=SPIES), ran

    jobs.run(lambda: program([0.1, 0.2]), 1)
    assert jobs.run(lambda: program([0.3, 0.1, 0.2]), 1) == [([0.3, 0.1, 0.2], [0.3])]


def draws(item=None):
    return random.random(), np.random.rand(), torch.rand(()).item()


def seed(number):
    random.seed(number), np.random.seed(number), torch.manual_seed(number)


@pooled
def test_an_items_random_state_does_not_depend_on_its_team(pglife_stage):
    def sweep():
        seed(pglife.current().job_rank)
        return pglife.map(draws, range(6)), pglife.map(draws, range(6)), draws()

    first, second, after = sweep()
    for ranks in ([0], [0, 1]):
        assert pglife.stage("fewer", ranks=ranks, share=True)(sweep)()[:2] == (first, second)
    assert len({number for each in first + second for number in each}) == 36
    assert sweep()[2] == after
    seed(pglife_stage.rank)
    assert pglife.map(draws, [9, 0, 1])[1:] == first[:2]


@pooled
@pytest.mark.parametrize("is_alike", [True, False])
def test_members_draw_alike_if_they_were_seeded_alike(pglife_stage, is_alike):
    def work(item):
        dist.all_gather_object(both := [None] * 2, draws())
        return both[0] == both[1]

    seed(0 if is_alike else pglife_stage.rank)
    assert pglife.map(work, range(3), ranks_each=2) == [is_alike] * 3


@pooled
def test_a_result_is_taken_as_its_item_ends():
    large, array = torch.zeros(100_000), np.zeros(100_000)

    def work(item):
        array.fill(item)
        return large.fill_(item), array

    found = pglife.map(work, range(9))
    assert [(a.max().item(), b.min()) for a, b in found] == [(n, n) for n in range(9)]


@pooled
def test_maps_nest_and_run_in_parts(pglife_stage):
    def outer(item):
        return sum(pglife.map(functools.partial(pow, item), [1, 2]))

    assert pglife.map(outer, [2, 3, 4], ranks_each=2) == [6, 12, 20]
    with pglife.split("apart", {"a": [3, 1], "b": [0]}) as s:
        found = pglife.map(abs, torch.tensor([-1, -2]))
    assert found == ([1, 2] if s.member else None)


BAD = {
    "a generator, and not a sequence.*list": lambda: pglife.map(print, (n for n in range(3))),
    "a set, .*sorted": lambda: pglife.map(print, {1, 2}),
    "a dict, ": lambda: pglife.map(print, {0: 1}),
    "a int, ": lambda: pglife.map(print, 5),
    "longer than the 1,000,000": lambda: pglife.map(print, range(10**30)),
    "ranks_each=3 does not divide the 4 ranks.*1, 2, 4": lambda: pglife.map(
        print, [], ranks_each=3
    ),
    "ranks_each=8 does not divide": lambda: pglife.map(print, [1], ranks_each=8),
    "ranks_each=0 is not": lambda: pglife.map(print, [1], ranks_each=0),
    "runs a function": lambda: pglife.map([1], print),
    "generator or coroutine": lambda: pglife.map(lambda item: (yield), [1]),
    "return_exceptions='yes'": lambda: pglife.map(print, [1], return_exceptions="yes"),
}


@pooled
def test_bad_input_is_refused_before_anything_runs(pglife_stage, capsys):
    for message, call in BAD.items():
        with pytest.raises(UsageError, match=message):
            call()
    is_odd = pglife_stage.rank == 2
    for items in (range(3 + is_odd), ["a", "b"][:: 1 - 2 * is_odd], [torch.ones(2) * is_odd]):
        with pytest.raises(StageMismatchError, match=r"(?s)<\d items.*the same items"):
            pglife.map(print, items)
    assert capsys.readouterr().out == ""


@pooled
def test_a_map_leaves_no_key_group_or_thread(pglife_stage):
    def count():
        with pglife.stage("quiet") as s:
            s.barrier()
            keys = runtime_here().job.store.ask(ops.count_keys())
            s.barrier()
        return keys, leaks.resources()[0]

    def work(item):
        if item % 10 == 3:
            raise OSError
        return runtime_here().job.store.ask(ops.count_keys())

    logging.disable()
    try:
        before = count()
        found = pglife.map(work, range(100), ranks_each=2, return_exceptions=True)
    finally:
        logging.disable(logging.NOTSET)
    after = count()
    assert max(each for each in found if isinstance(each, int)) < before[0] + 70
    assert after[0] <= before[0] + 8 and after[1] <= before[1]  # a barrier's keys come and go


@pooled
def test_a_split_shares_each_parts_result(pglife_stage):
    @pglife.split("rl", {"learner": [3, 1], "actor": [0]}, share=True)
    def play():
        stage = pglife.current()
        assert stage.parts == {"learner": (3, 1), "actor": (0,)}
        return stage.part, torch.full([50_000], stage.job_rank)

    found = [(name, part, each.sum().item()) for name, (part, each) in play().items()]
    assert found == [("learner", "learner", 150_000), ("actor", "actor", 0)]
    assert pglife_stage.parts == {}
    with pytest.raises(UsageError, match="Use pglife.split as a decorator"):
        pglife.split("rl", {"a": [0]}, share=True).__enter__()


@pooled
def test_a_shared_value_never_passes_the_store(pglife_stage, monkeypatch):
    sent, call = [], (store := runtime_here().job.store).call
    monkeypatch.setattr(store, "call", lambda *ops, **kw: sent.extend(ops) or call(*ops, **kw))
    value = "a secret"
    assert pglife.stage("a", ranks=[1], share=True)(lambda: value)() == value
    assert sent and value not in repr(sent)


def test_a_job_of_one_rank(jobs):
    (found,) = jobs.run(lambda: pglife.map(where, "ab", name="letters"), 1)
    assert found == [("a", "letters[0]", (0,), "world"), ("b", "letters[1]", (0,), "world")]


@everywhere
def test_on_an_accelerator(accelerator):
    def work(item):
        stage = pglife.current()
        if item == 1 and stage.rank == 1:
            raise OSError
        return torch.full([20_000], total(), device=stage.device)

    def program():
        found = pglife.map(work, range(3), ranks_each=2, return_exceptions=True)
        return [(each.device.type, each[0].item()) for each in found[::2]], found[1].type

    assert accelerator.run(program) == [([("cpu", 2)] * 2, "OSError")] * 2


def raise_from_a_handler():
    def handler(number, frame):
        raise OSError("pre-empted")

    signal.signal(signal.SIGUSR1, handler)
    signal.raise_signal(signal.SIGUSR1)


ENDS = {
    "an exit": (lambda: sys.exit(0), StageMismatchError, StageMismatchError),
    "Ctrl-C": (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt, PeerFailedError),
    "a handler": (raise_from_a_handler, OSError, PeerFailedError),
}


@pytest.mark.parametrize(("end", "own", "others"), ENDS.values(), ids=ENDS)
def test_what_ends_a_job_ends_every_team(jobs, end, own, others):
    def work(item):
        stage = pglife.current()
        if stage.job_rank == 1:
            end()
        leaks.until(stage.check, "the map to fail")

    errors = jobs.run(lambda: outcome(lambda: pglife.map(work, range(9))), 3)
    assert list(map(type, errors)) == [others, own, others]


def test_a_lost_rank_ends_the_map(jobs):
    def work(item):
        if pglife.current().job_rank == 3:
            os.kill(os.getpid(), signal.SIGKILL)
        leaks.until(pglife.current().check, "the map to fail")

    def program():
        return outcome(lambda: pglife.map(work, range(4), ranks_each=2, return_exceptions=True))

    *living, dead = jobs.start(program, 4, tidy=False)
    assert [(type(each.result), each.result.ranks) for each in living] == [
        (PeerLostError, (3,))
    ] * 3
    assert dead.wait() == -signal.SIGKILL


def sweep(items=(1, 2, 2, 3, 4), stop_in=None, version=None):
    """Gives the results, the steps that this rank has run, and whether a later stage has run."""
    ran = []

    def fit(item):
        stage = pglife.current()
        model = stage.ddp(nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        for step in stage.lockstep(range(4), keep={"model": model, "optimizer": optimizer}):
            ran.append((item, step))
            optimizer.zero_grad()
            model(torch.rand(2) * item).sum().backward()
            optimizer.step()
            if (item, step) == stop_in:
                signal.raise_signal(signal.SIGTERM)
        return model.module.weight.tolist()

    seed(0)
    try:
        found = pglife.map(fit, items, ranks_each=2, resume="run", ignore=SPIES, version=version)
    except pglife.Stopped:
        return None, ran, False
    later = []
    pglife.stage("later", resume="run", ignore=SPIES, share=True)(lambda: later.append(True))()
    return found, ran, bool(later)


def steps_of(results):
    return sorted(step for _, ran, _ in results[::2] for step in ran)


def test_a_stopped_map_goes_on_with_other_teams(jobs):
    whole = jobs.run(sweep, 2)
    (jobs.folder / "run").rename(jobs.folder / "whole")
    first = jobs.run(lambda: sweep(stop_in=(3, 1)), 4)
    assert [found for found, _, _ in first] == [None] * 4
    job = jobs.start(sweep, 2)
    assert job.results[0][0] == whole[0][0]
    assert sorted(steps_of(first) + steps_of(job.results)) == steps_of(whole)
    assert re.search(r"stage 'fit\[3\]' goes on from step 2", job.output)
    assert re.search(r"5 of 5 done \([234] in an earlier run\)", job.output)
    assert jobs.run(sweep, 4) == [(whole[0][0], [], False)] * 4
    more = jobs.run(lambda: sweep((7, 1, 2, 2, 3, 4)), 2)
    assert (more[0][0][1:], more[0][2]) == (whole[0][0], True)
    assert steps_of(more) == [(7, step) for step in range(4)]
    job = jobs.start(lambda: sweep((1,), version=2), 2)
    assert len(steps_of(job.results)) == 4 and "is for another version" in job.output


def test_a_stage_inside_an_item_has_that_items_record(jobs):
    def program():
        def work(item):
            return pglife.stage("inner", resume="run", ignore=SPIES)(lambda: (item, os.getpid()))()

        return pglife.map(work, ["a", "b", "b"])

    (first, _), (second,) = jobs.run(program), jobs.run(program, 1)
    assert first == second and [item for item, _ in first] == ["a", "b", "b"]
    assert len(list((jobs.folder / "run").glob("inner-*"))) == 3


def test_a_folder_that_cannot_be_used_fails_the_map_and_not_each_item(jobs):
    (jobs.folder / "file").touch()
    job = jobs.start(lambda: outcome(lambda: pglife.map(print, range(50), resume="file/run")))
    assert list(map(type, job.results)) == [pglife.ResumeError] * 2
    assert job.output == ""


def test_progress_shows_in_the_log_the_status_and_the_timeline(jobs, capsys):
    def work(item):
        if item == 1:
            raise OSError
        if item > 1:
            print("inside")
            leaks.until(Path("go").exists, "the test")

    def program():
        logging.basicConfig(level=logging.INFO)
        pglife.map(work, range(5), return_exceptions=True)

    job = jobs.start(program, MASTER_PORT=(port := free_port()), PGLIFE_TRACE="trace.json")
    job.await_text("inside")
    assert main(["status", f"127.0.0.1:{port}"]) == main(["status", "--json", f"127.0.0.1:{port}"])
    *text, data = capsys.readouterr().out.splitlines()
    (jobs.folder / "go").touch()
    assert re.search(r"'work'.*: 1 of 5 done, 1 failed, 2 running, about \d+ s left", text[2])
    (found,) = json.loads(data)["jobs"][0]["maps"]
    assert [found[name] for name in ("name", "done", "failed", "running")] == ["work", 1, 1, 2]
    assert job.results and "map 'work': 4 of 5 done, 1 failed, in " in job.output
    assert re.search(r"stage 'work\[1\]' failed: .* raised OSError; the other items", job.output)
    events = json.loads((jobs.folder / "trace.json").read_text())["traceEvents"]
    assert {"done": 4, "failed": 1, "running": 0} in [e["args"] for e in events if e["ph"] == "C"]
    assert {f"work[{n}]" for n in range(5)} < {each["name"] for each in events}


def test_progress_is_one_line_on_a_terminal(jobs):
    def program():
        def read_to(end):
            """A terminal may pass one write on in several pieces."""
            text = b""
            while not text.endswith(end):
                text += reader.read(1)
            return text

        screen, terminal = pty.openpty()
        with open(terminal, "w") as sys.stderr, open(screen, "rb", buffering=0) as reader:
            (first,) = pglife.map(lambda item: read_to(b"running\r"), [0], name="a\x1b[2J")
            seen = first + read_to(b"\n")
        sys.stderr = sys.__stderr__
        return first, seen

    ((first, seen),) = jobs.run(program, 1, TERM="xterm")
    assert first == b"\r\x1b[Kpglife: map 'a\\x1b[2J': 0 of 1 done, 0 failed, 1 running\r"
    assert re.search(rb"\x1b\[K[^\n]*1 of 1 done, 0 failed, in [\d.]+ s\r\n$", seen)
