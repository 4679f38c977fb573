"""A report blames the end of the chain of waits, and advises only what its evidence supports."""

import concurrent.futures
import contextlib
import logging
import queue
import re
import signal
import threading
import time
from logging.handlers import QueueListener
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import tqdm
from torch import nn

import pglife
from pglife import DeadlockError, PeerLostError, StageTimeoutError, UsageError
from pglife._timing import timing
from tests.support import leaks, training, waits
from tests.support.jobs import PROGRAMS, torchrun
from tests.support.training import RELEASE, caught, total
from tests.support.waits import one

three = pytest.mark.pglife(world_size=3)


def report(body, ranks, kind=DeadlockError, **options):
    """Its text, with single spaces. ``ranks`` are those that it must blame."""
    staged = pglife.stage("train", **{"timeout": 25, **options})(lambda: body(pglife.current()))
    error = caught(staged)
    assert (type(error), error.ranks) == (kind, ranks), error
    return re.sub(" +", " ", str(error))


def remedy(*arguments, **options):
    return report(*arguments, **options).rpartition("\n")[2]


# Calls that cannot match


@three
@pytest.mark.parametrize("odd", [0, 2])
@pytest.mark.parametrize("call", [dist.broadcast, dist.reduce])
def test_ranks_disagree_on_a_root(call, odd):
    text = report(lambda s: call(one(), odd if s.rank == odd else 1), (odd,))
    word = "src" if call is dist.broadcast else "dst"
    assert f"rank {odd} {call.__name__}(float32[1], {word}={odd})" in text
    assert (f"{word}=1)" in text, "same rank as `src` or `dst`" in text) == (True, True)


@three
def test_a_root_is_shown_as_the_user_counts_it():
    def body(s):
        with pglife.stage("reversed", ranks=[2, 1]) as inner:
            if inner.member:
                dist.broadcast_object_list([1], src=inner.rank)

    text = report(body, (1, 2))
    assert all(f"rank {2 - src} broadcast(int64[1], src={src})" in text for src in (0, 1))


@three
@pytest.mark.parametrize("odd", [one(3), torch.ones(2, dtype=torch.int64)], ids=["size", "dtype"])
def test_tensors_differ(odd):
    def body(s):
        # gloo runs two collectives at a time, so the third is stuck before it can abort a process.
        if s.rank != 1:
            works = [dist.barrier(async_op=True) for _ in range(2)]
            dist.all_reduce(one(2) if s.rank else odd)
            return works
        return leaks.until(s.check, "the failure")

    text = report(body, (0, 2))
    assert f"rank 0 all_reduce({str(odd.dtype)[6:]}[{len(odd)}]) " in text
    assert "rank 2 all_reduce(float32[2]) " in text


@three
def test_tags_that_match_no_receive():
    def body(s):
        if s.rank < 2:
            dist.recv(one(), 0, tag=2) if s.rank else dist.send(one(), 1, tag=1)

    text = report(body, (0, 1))
    assert "rank 0 send to rank 1 with tag 1 " in text
    assert text.endswith("rank 1 receives with tag 2. Give both the same `tag`.")


@three
def test_receives_that_are_already_async_are_not_advised_to_be():
    text = remedy(lambda s: dist.irecv(one(), (s.rank + 1) % 3).wait(), (0, 1, 2))
    assert ("isend" in text, "Post all before any wait" in text) == (False, True)


def gather(batch):
    dist.all_gather([torch.empty_like(batch) for _ in range(3)], batch)


@pytest.mark.parametrize("short", [0, 2])
def test_gloo_aborts_a_process_over_a_shorter_batch(jobs, short, monkeypatch):
    monkeypatch.setattr(timing, "death_answers", 10)  # A rank that answers late is not shown.

    def note_the_post():
        leaks.until(lambda: training.runtime_here().traffic.waits, "this rank's call")
        Path(f"posted{dist.get_rank()}").touch()

    def program():
        with pytest.raises(PeerLostError) as raised, pglife.stage("gather") as s:
            if s.rank == short:
                leaks.until(lambda: len([*Path().glob("posted?")]) == 2, "the others' calls")
            else:
                threading.Thread(target=note_the_post).start()
            gather(torch.ones(2 if s.rank == short else 4, 8))
        return raised.value

    job = jobs.start(program, 3, tidy=False)
    assert job.wait()[short] == -signal.SIGABRT
    for error in (each.result for each in job if each is not job[short]):
        text = re.sub(" +", " ", str(error))
        assert (error.ranks, "had posted:" in text) == ((short,), True), text
        assert "all_gather(float32[4, 8]) test_causes.py" in text
        assert text.index("compare the sizes") < (text + "out-of-memory").index("out-of-memory")


# Calls that hide their collectives


@three
@pytest.mark.parametrize("where", ["branch", "stage"])
@pytest.mark.parametrize(
    ("wait", "name"),
    [("full_tensor", "full_tensor"), ("full_state_dict", "get_model_state_dict")],
)
def test_gathering_on_one_rank(wait, name, where):
    def body(s):
        call = waits.WAITS[wait](s)
        if where == "stage":
            pglife.stage("save", ranks=[0])(lambda: call())()
        elif s.rank == 0:
            call()

    text = remedy(body, (0,))
    assert text.startswith(f"Rank 0 called {name}() alone, but every rank must call it.")
    assert ("Stage 'save' has only some" in text) == (where == "stage")
    assert not re.search("lockstep|ranks=", text)


@three
@pytest.mark.parametrize(
    ("wait", "name"), [("checkpoint", "dcp.save"), ("zero_consolidation", "consolidate_state_dict")]
)
def test_a_collective_save_on_one_rank(wait, name):
    def body(s):
        call = waits.WAITS[wait](s)
        if s.rank == 0:
            call()
        s.barrier()

    assert remedy(body, (0,)).startswith(f"Rank 0 called {name}() alone, but every rank must")


@three
def test_a_consolidation_in_a_subset():
    def body(s):
        optimizer = waits.zero(s)
        pglife.stage("save", ranks=[0])(lambda: optimizer.consolidate_state_dict())()

    error = caught(pglife.stage("train")(lambda: body(pglife.current())))
    assert pglife.caused_by(error, UsageError)
    assert re.search("consolidate_state_dict.. was called .* Every rank .* must call", str(error))


# Chains


@pytest.mark.pglife(world_size=4)
@pytest.mark.parametrize("then", ["finish", "sync"])
def test_a_timeout_blames_the_end_of_the_chain(then):
    def body(s):
        pair, _ = dist.new_subgroups(2)
        if s.rank == 3:
            leaks.until(s.check, "the failure")
        total(group=pair)
        if then == "sync":
            total()

    text = report(body, (3,), StageTimeoutError, timeout=3)
    assert ("Rank 3 did not get there" in text, "ranks 2-3" in text) == (True, False)


@pytest.mark.pglife(world_size=4)
def test_a_timeout_spares_a_busy_rank_that_nobody_waits_for():
    def body(s):
        work = s.rank == 1 and dist.all_reduce(one(), async_op=True)
        if s.rank in (1, 3):
            leaks.until(s.check, f"the failure of {work}")
        total()

    report(body, (3,), StageTimeoutError, timeout=3)


@pytest.mark.pglife(world_size=4)
def test_a_deadlock_blames_the_end_of_the_chain():
    text = report(lambda s: s.rank == 3 or dist.recv(one(), s.rank + 1), (3,))
    assert text.endswith("Rank 3 left without making that call: the matching send is missing.")


@three
def test_a_timeout_follows_a_wait_out_of_its_stage():
    def body(s):
        with pglife.split("parts", {"a": [0, 1], "b": [2]}) as part:
            if part.part == "b":
                leaks.until(part.check, "the failure")
            with pglife.stage("inner", timeout=3) as inner:
                dist.recv(one(), group=s.group, group_src=2) if inner.rank else total()

    report(body, (2,), StageTimeoutError)


def test_torchrun_names_the_late_rank_and_not_the_one_that_waited(jobs):
    command = jobs.command(torchrun(3, PROGRAMS / "late_for_a_pair.py"))
    assert command.wait() == 1
    cause = command.output.partition("Root Cause")[2]
    assert "Rank 2 did not get there in time" in cause, command.output
    assert RELEASE < (2, 13) or re.search(r"rank +: 2 ", cause), command.output


# Loops


def steps(s, net, batches, skip=lambda step: False):
    for step in batches:
        loss = net(torch.ones(1, 4)).sum()
        if skip(step):
            continue
        loss.backward()


@three
def test_a_skipped_backward_is_no_matter_of_batches():
    def body(s):
        steps(s, s.ddp(training.model()), s.lockstep(range(5)), lambda n: (n, s.rank) == (3, 1))

    text = remedy(body, (1,))
    assert text.startswith("Rank 1 skipped this step's backward. ")
    assert ("stage.any(" in text, "lockstep" in text) == (True, False)


@three
def test_any_is_not_advised_to_those_who_use_it():
    def body(s):
        net = s.ddp(training.model())
        steps(s, net, s.lockstep(range(5)), lambda n: s.any(n == 0) or (n, s.rank) == (3, 1))

    text = remedy(body, (1,))
    assert ("skipped this step's backward" in text, "any" in text) == (True, False)


@three
def test_any_skips_a_batch_on_all_ranks(pglife_stage):
    s, skipped = pglife_stage, []
    net = s.ddp(training.model())
    for step in s.lockstep(range(6)):
        loss = net(torch.full((1, 4), torch.nan if step == 2 * s.rank else 1.0)).sum()
        if s.any(~loss.isfinite()):
            skipped.append(step)
            continue
        loss.backward()
    assert skipped == [0, 2, 4]
    assert all(each.grad.isfinite().all() for each in net.parameters())
    assert [s.any(flag) for flag in (0, None, s.rank, torch.ones(1, 1))] == [
        False,
        False,
        True,
        True,
    ]


@three
@pytest.mark.parametrize("flag", [[False], one(2), "False", one().isnan, iter([])], ids=type)
def test_any_takes_one_truth_value(pglife_stage, flag):
    with pytest.raises(UsageError, match="is not one truth value"):
        pglife_stage.any(flag)


@three
@pytest.mark.parametrize("short", [0, 1, 2])
@pytest.mark.parametrize("then", ["finish", "barrier", "skip"])
def test_a_model_with_buffers_spreads_the_others_over_a_step(short, then):
    def body(s):
        net, is_short = s.ddp(nn.BatchNorm1d(4)), s.rank == short
        for step in s.lockstep(range(5)) if then == "skip" else range(4 - is_short):
            if (step, is_short) != (3, True):
                net(torch.randn(2, 4)).sum().backward()
        if then == "barrier":
            dist.barrier()

    text = remedy(body, (short,))
    assert text.startswith(f"Rank {short} {'skipped' if then == 'skip' else 'left the loop'}"), text
    assert "model.module" not in text


@three
def test_a_backward_too_many():
    def body(s):
        net = s.ddp(training.model())
        for step in s.lockstep(range(5)):
            with contextlib.nullcontext() if (step, s.rank) == (3, 0) else net.no_sync():
                net(torch.ones(1, 4)).sum().backward()

    assert remedy(body, (0,)).startswith("Rank 0 began a backward that the others left out")


@three
@pytest.mark.parametrize("call", ["any", "barrier"])
@pytest.mark.parametrize("is_skipped", [False, True])
def test_a_call_that_one_rank_makes_or_skips_does_not_end_the_loop(call, is_skipped):
    def body(s):
        for step in s.lockstep(range(5)):
            if ((step, s.rank) == (2, 1)) != is_skipped:
                s.any(False) if call == "any" else s.barrier()
        saved.append(step)

    saved = []
    text = remedy(body, (1,))
    assert (saved, "called any(), and" in text) == ([], call == "any")


@three
@pytest.mark.parametrize("call", ["any", "barrier"])
def test_a_rank_that_comes_after_the_proof_still_breaks_the_tie(call):
    def body(s):
        for step in s.lockstep(range(5)):
            if (step, s.rank) == (2, 1):
                s.any(False) if call == "any" else s.barrier()
            if (step, s.rank) == (2, 2):
                time.sleep(1)

    assert "ranks 0, 2 " in report(body, (1,))


@three
def test_lockstep_is_recognised_behind_a_progress_bar(monkeypatch):
    monkeypatch.setattr(tqdm.tqdm, "monitor_interval", 0)

    def body(s):
        net = s.ddp(training.model())
        for step in tqdm.tqdm(s.lockstep(range(5)), disable=True):
            if (step, s.rank) == (3, 1):
                break
            net(torch.ones(1, 4)).sum().backward()

    assert "lockstep" not in remedy(body, (1,))


@three
@pytest.mark.parametrize("cleans_up", [False, True])
def test_a_timeout_tells_the_cycle_that_a_thread_kept_from_being_proven(cleans_up):
    def body(s):
        with training.companion():
            try:
                steps(s, s.ddp(training.model()), range(3 + (s.rank != 2)))
            except RuntimeError:
                if cleans_up:  # These ranks time out first, and are then in their own code.
                    leaks.until(s.check, "the failure")
                raise
            time.sleep(1.5 * cleans_up)  # Rank 2 then probes while they do.
            s.barrier()

    # The cycle lasts until the first timeout, and a busy machine takes seconds to probe it.
    text = report(body, (2,), StageTimeoutError, timeout=8)
    assert "unless thread 'heartbeat'" in text, text
    assert "Rank 2 left the loop" in text, text


@three
def test_a_thread_is_not_taken_for_an_ended_one_whose_ident_it_has():
    def body(s):
        total()
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(total).result(60)
        with training.companion():
            total() if s.rank else dist.barrier()

    assert "thread" not in remedy(body, (0,))


@three
def test_a_rank_whose_other_thread_waits_is_not_blamed():
    def body(s):
        if s.rank == 1:
            leaks.until(s.check, "the failure")
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(total).result() if s.rank == 0 else None

    assert "rank 0 all_reduce on another thread" in report(
        body, (1,), StageTimeoutError, deadline=3
    )


@three
def test_a_break_in_the_middle_of_a_step():
    def body(s):
        net = s.ddp(training.model())
        for step in s.lockstep(range(5)):
            if (step, s.rank) == (3, 1):
                break
            net(torch.ones(1, 4)).sum().backward()

    text = remedy(body, (1,))
    assert ("A `break` belongs after" in text, "lockstep" in text) == (True, False)


@three
def test_an_uneven_loop_inside_a_lockstep_one():
    def body(s):
        net = s.ddp(training.model())
        for _ in s.lockstep(range(2)):
            steps(s, net, range(3 + (s.rank != 1)))

    assert remedy(body, (1,)).endswith("`for batch in stage.lockstep(loader)`.")


@three
def test_an_uneven_evaluation():
    def body(s):
        for _ in range(3 + (s.rank != 1)):
            total()

    assert remedy(body, (1,)).startswith("Rank 1 left the loop first.")


@three
@pytest.mark.parametrize("in_a_loop", [False, True])
def test_a_branch_is_no_matter_of_batches(in_a_loop):
    def body(s):
        for _ in range(3):
            total()
            if in_a_loop and s.rank == 0:
                dist.barrier()
        if s.rank == 0:
            total()

    assert "batches" not in remedy(body, (0,))


@three
def test_a_lone_evaluation_is_no_matter_of_batches():
    def body(s):
        net = s.ddp(nn.BatchNorm1d(4))
        for _ in range(3 * (s.rank == 0)):
            net.eval()(torch.ones(2, 4))

    text = remedy(body, (0,))
    assert ("model.module" in text, "batches" in text) == (True, False)


@three
def test_a_collective_that_join_does_not_know_of():
    def body(s):
        net = s.ddp(training.model())
        with net.join():
            for _ in range(3 + (s.rank != 1)):
                net(torch.ones(1, 4)).sum().backward()
                dist.barrier()

    assert "join() stands in only for" in remedy(body, (1,))


@three
def test_parts_of_a_split_are_pointed_to_their_parents_lockstep():
    def body(s, is_mended=False):
        with pglife.split("rl", {"actor": [0, 1], "learner": [2]}) as part:
            paced = part.parent if is_mended else part
            return [total(group=s.group) for _ in paced.lockstep(range(3 + (s.rank < 2)))]

    assert "`for batch in stage.parent.lockstep(loader)`" in remedy(body, (2,))
    with pglife.stage("mended") as s:
        assert body(s, is_mended=True) == [3] * 3


@three
def test_a_stage_of_its_own_is_not_advised_for_ranks_that_wait():
    def body(s):
        with training.companion():  # so that nothing is proven
            dist.recv(one(), (s.rank + 1) % 3)

    assert "ranks=" not in remedy(body, (0, 1, 2), StageTimeoutError, timeout=3)


# Threads


@three
def test_two_threads_on_one_group():
    def log():
        with contextlib.suppress(RuntimeError):
            dist.barrier()

    def body(s):
        total()
        if s.rank != 1:
            total()
        (thread := threading.Thread(target=log, name="logger")).start()
        thread.join(60)

    text = report(body, (1,))
    assert re.search(r"rank 1 barrier, on thread 'logger' test_causes.py:\d+ dist.barrier", text), (
        text
    )
    assert "Two threads of rank 1 use one group: 'MainThread'" in text


@three
def test_a_librarys_daemon_hides_no_deadlock():
    """Not even one that has the id of a thread that aborted a group."""
    for _ in range(2):
        monitor = tqdm.TMonitor(tqdm.tqdm, 60)
        (listener := QueueListener(queue.Queue(), logging.NullHandler())).start()
        report(lambda s: s.rank == 2 or total(), (2,))
        monitor.exit()
        listener.stop()
