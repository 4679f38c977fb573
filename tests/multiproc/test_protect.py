"""``pglife.protect()``: plain scripts that end well still do, and those that hang no longer do."""

import atexit
import fcntl
import os
import posix
import signal
import socket
import sys
import threading
import time
import weakref
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed import destroy_process_group, init_process_group
from torch.nn.parallel import DistributedDataParallel

import pglife
from pglife._core import blame, parting
from pglife._core.survey import survey
from pglife._diagnostics.rank_snapshot import Detail
from pglife._protect.lingering import Lingering
from pglife._timing import timing
from tests.support import leaks, training
from tests.support.jobs import Job, by_hand, free_port, stranger
from tests.support.launchers import srun
from tests.support.training import total


def protected(program, protect=pglife.protect):
    """After the last exit handler it skips taking torch apart, which costs more than most tests."""

    def run():
        codes = [1]
        weakref.finalize(sys.modules["os"], lambda: posix._exit(codes[-1]))
        protect()
        try:
            result = program()
        except SystemExit as exiting:
            codes.append(exiting.code)
            raise
        codes.append(0)
        return result

    return run


def start(jobs, program, size=2, **variables):
    return jobs.start(protected(program), size, tidy=False, **variables)


def ends_well(jobs, program, size=2, **variables):
    job = start(jobs, program, size, **variables)
    results, lines = job.results, job.output.splitlines()
    assert [each for each in lines if "global rank changed" not in each] == []  # as in plain torch
    return results


def await_file(name):
    leaks.until(Path(name).exists, name)


def rank():
    return int(os.environ["RANK"])


def rounds(init=lambda: init_process_group("gloo"), count=4):
    kept, results = [], []
    for seed in range(count):
        training.dawdle()
        init()
        kept.append(DistributedDataParallel(training.model(seed)))
        results.append(training.train(kept[-1], dist.get_rank(), dist.get_world_size(), seed))
        training.dawdle()
        destroy_process_group()
    training.assert_close(results, [training.alone(seed) for seed in range(count)])
    return len(kept)


def tcp_store():
    return dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), 2, rank() == 0)


WAYS = {
    "env": dict,
    "tcp": lambda: {"init_method": f"tcp://localhost:{os.environ['MASTER_PORT']}"},
    "file": lambda: {"init_method": f"file://{os.getcwd()}/a file"},
    "store": lambda: {"store": tcp_store()},
    "prefix": lambda: {"store": dist.PrefixStore("mine", tcp_store())},
    "filestore": lambda: {"store": dist.FileStore("store", 2)},
}


@pytest.mark.parametrize("way", WAYS)
def test_init_and_destroy_again_and_again_with_the_wrappers_kept(jobs, way):
    def program():
        given = WAYS[way]()

        def init():
            init_process_group("gloo", rank=rank(), world_size=2, **given)
            names.append(pglife.current().name)

        names = []
        rounds(init, 3)
        return names

    assert ends_well(jobs, program) == [["world", "world 2", "world 3"]] * 2


@pytest.mark.parametrize("moves", [False, True], ids=["same port", "another port"])
def test_a_later_init_has_other_ranks_and_another_size(jobs, moves):
    ports = [free_port() for _ in range(4)]

    def program():
        kept, sums = [], []
        for index, ranks in enumerate([[0, 1], [0, 1, 2], [2, 1], [1, 0, 2]]):
            if rank() in ranks:
                url = f"tcp://127.0.0.1:{ports[index * moves]}"
                init_process_group("gloo", url, rank=ranks.index(rank()), world_size=len(ranks))
                kept.append(DistributedDataParallel(training.model()))
                sums.append(total(rank()))
                training.dawdle()
                destroy_process_group()
        return sums

    assert ends_well(jobs, program, 3) == [[1, 3, 3], [1, 3, 3, 3], [3, 3, 3]]


def test_torchs_own_errors_stay(jobs):
    def program():
        with pytest.raises((AssertionError, ValueError)):
            destroy_process_group()
        with pytest.raises(TypeError, match="init_process_group.. got an unexpected keyword"):
            init_process_group(bakend="gloo")
        with pytest.raises(TypeError, match="timedelta"):
            init_process_group("gloo", timeout=5)
        with pytest.raises(ValueError, match="port number missing"):
            init_process_group("gloo", "tcp://127.0.0.1")
        init_process_group("gloo")
        with pytest.raises(ValueError, match="initialize the default process group twice"):
            init_process_group("gloo")
        return total()

    assert ends_well(jobs, program) == [2, 2]


def test_groups_are_as_torch_makes_them(jobs):
    def program():
        hook, variables = sys.exit, dict(os.environ)
        init_process_group(timeout=timedelta(seconds=77))
        made = dist.group.WORLD, dist.new_group()
        timeouts = [g._get_backend(torch.device("cpu")).options._timeout.seconds for g in made]
        store = dist.distributed_c10d._get_default_store()
        store.set(f"from {rank()}", "hello")
        assert store.get(f"from {1 - rank()}") == b"hello"
        net = DistributedDataParallel(training.model())
        assert (dict(os.environ), sys.exit.__name__) == (variables, hook.__name__)
        destroy_process_group()
        weights = training.train(net, rank(), 2)  # gloo's groups outlive their destroy
        return [each.group_name for each in made], timeouts, weights

    for names, timeouts, weights in ends_well(jobs, program):
        assert (names, timeouts) == (["0", "1"], [77, 1800])
        training.assert_close(weights, training.alone())


def test_the_variables_fill_in_what_the_call_leaves_out(jobs):
    def program():
        init_process_group()
        backend = dist.group.WORLD._get_backend(torch.device("cpu"))
        return dist.get_backend(), backend.options._timeout.seconds

    variables = {"PGLIFE_TIMEOUT": "2m", "PGLIFE_BACKEND": "gloo", "PGLIFE_TRACE": "trace.json"}
    assert ends_well(jobs, program, **variables) == [("gloo", 120)] * 2
    assert (jobs.folder / "trace.json").read_text().count('"name": "world"') == 2


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("how", ["destroy", "return", "sys.exit", "os._exit"])
def test_a_rank_leaves_while_the_others_go_on(jobs, first, how):
    others = [each for each in range(3) if each != first]

    def program():
        init_process_group("gloo")
        pair = dist.new_group(others)
        if rank() == first:
            if how == "destroy":
                destroy_process_group()
            if first == 0:  # it stays for the store's sake
                atexit.register(Path("gone").touch)
            if how == "os._exit":
                for each in others:  # as in plain torch, they connect through rank 0's store
                    await_file(f"paired{each}")
                Path("gone").touch()
            return {"sys.exit": sys.exit, "os._exit": os._exit}.get(how, int)(0)
        Path(f"paired{rank()}").touch()
        await_file("gone")
        if first or how != "os._exit":  # a new group needs the store
            pair = dist.new_group(others, use_local_synchronization=True)
        assert [total(group=pair) for _ in range(200)] == [2] * 200
        destroy_process_group()

    job = start(jobs, program, 3)
    if first or how == "os._exit":
        assert job[first].wait() == 0
        (jobs.folder / "gone").touch()
    assert (job.wait(), job.output) == ([0, 0, 0], "")


@pytest.mark.parametrize("waits", ["for work", "in a collective"])
def test_rank_0_does_not_wait_for_its_own_daemons(jobs, waits):
    def worker():
        init_process_group("gloo", rank=1)
        total()
        time.sleep(200) if waits == "for work" else total()

    def program():
        torch.multiprocessing.get_context("fork").Process(target=worker, daemon=True).start()
        init_process_group("gloo")
        return total()

    driver = jobs.rank(protected(program), by_hand(0, 2, free_port()), tidy=False)
    assert (driver.result, "pglife" in driver.output) == (2, False)


def test_a_save_in_flight_at_the_destroy_is_finished(jobs):
    def program():
        import torch.distributed.checkpoint as dcp

        init_process_group("gloo")
        if rank() == 0:  # so the call must not wait for the others
            await_file("begun")
        saving = dcp.async_save({"weights": torch.ones(3)}, checkpoint_id="saved")
        Path("begun").touch()
        destroy_process_group()
        return saving.done() and Path("saved/.metadata").exists()

    assert start(jobs, program).results[0]


def test_a_caught_exception_or_timeout_fails_nothing(jobs):
    def program():
        for trial in range(2):
            try:
                init_process_group("gloo", timeout=timedelta(seconds=60))
                slow = dist.new_group(timeout=timedelta(seconds=5))
                if trial == 0:
                    raise KeyError("a bad trial")
                if rank() == 0:
                    with pytest.raises(RuntimeError, match="imed out"):
                        dist.irecv(torch.ones(1), 1, slow).wait(timedelta(milliseconds=50))
                return total()
            except KeyError:
                pass
            finally:
                destroy_process_group()

    assert ends_well(jobs, program) == [2, 2]


def test_nothing_is_left_once_all_have_destroyed(jobs):
    def program():
        before = leaks.census()
        for _ in range(3):
            init_process_group("gloo")
            total()
            destroy_process_group()
        kinds = ("threads", "sockets")
        leaks.until(lambda: all(leaks.census()[k] <= before[k] for k in kinds), leaks.census)
        return True

    assert ends_well(jobs, program) == [True, True]


@pytest.mark.whole_exit
def test_a_script_that_never_destroys_exits_in_silence(jobs):
    def program():
        pglife.protect()
        init_process_group("gloo")
        globals()["kept"] = net = DistributedDataParallel(training.model())
        return training.train(net, rank(), 2)

    job = jobs.start(program, tidy=False)
    training.assert_close(job.results, [training.alone()] * 2)
    assert job.output == ""


@pytest.mark.whole_exit
def test_the_scripts_exit_handlers_still_have_their_group(jobs):
    def program():
        atexit.register(note_total, "early")
        pglife.protect()
        weakref.finalize(atexit, note_total, "finaliser")
        atexit.register(note_total, "late")
        init_process_group("gloo")

    def note_total(name):
        Path(f"sum {name} {rank()}").write_text(str(total()))

    job = jobs.start(program, tidy=False)
    assert (job.wait(), job.output) == ([0, 0], "")
    assert [path.read_text() for path in jobs.folder.glob("sum *")] == ["2.0"] * 6


def test_a_thread_of_a_multiprocessing_child_still_has_its_group(jobs):
    def save():
        threading.main_thread().join()
        Path(f"sum {dist.get_rank()}").write_text(str(total()))

    def worker(index):
        init_process_group("gloo", rank=index)
        threading.Thread(target=save).start()

    def program():
        torch.multiprocessing.start_processes(worker, nprocs=2, start_method="fork")

    parent = jobs.rank(protected(program), by_hand(0, 2, free_port()), tidy=False)
    assert (parent.wait(), parent.output) == (0, "")
    assert [path.read_text() for path in jobs.folder.glob("sum *")] == ["2.0"] * 2


def test_a_script_may_count_on_a_side_groups_timeout(jobs):
    def program():
        init_process_group("gloo")
        dist.barrier()
        probe = dist.new_group(timeout=timedelta(seconds=3))
        if rank() == 0:
            with pytest.raises(RuntimeError, match="imed out"):
                dist.barrier(probe)
        return total()

    assert ends_well(jobs, program) == [2, 2]


def test_loader_workers_and_a_fork_with_its_own_group_are_left_alone(jobs):
    def child():
        assert pglife_threads() == []
        destroy_process_group()
        init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        assert total() == 1

    def pglife_threads(_=None):
        return [each.name for each in leaks.census()["threads"] if "pglife" in each.name]

    def program():
        init_process_group("gloo")
        loader = torch.utils.data.DataLoader(
            [0], num_workers=1, collate_fn=pglife_threads, multiprocessing_context="fork"
        )
        found, kept = list(loader), dist.group.WORLD
        (helper := torch.multiprocessing.get_context("fork").Process(target=child)).start()
        helper.join(60)
        return found, helper.exitcode, total(group=kept)

    assert ends_well(jobs, program) == [([[]], 0, 2)] * 2


@pytest.mark.parametrize("first", [True, False], ids=["store first", "init first"])
def test_the_script_shares_the_port_as_rpc_does(jobs, first):
    def program():
        def store():
            return next(dist.rendezvous("env://"))[0]

        own = store() if first else None
        init_process_group("gloo")
        (own := own or store()).add("count", 1)
        dist.barrier()
        count = own.add("count", 0)
        dist.barrier()
        return count

    assert ends_well(jobs, program) == [2, 2]


def test_a_job_on_loopback_listens_there_only(jobs):
    def program():
        init_process_group("gloo")
        tables = "".join(Path(f"/proc/net/{name}").read_text() for name in ("tcp", "tcp6"))
        rows = map(str.split, tables.splitlines())
        return {r[1][:-5] for r in rows if r[3] == "0A" and f"socket:[{r[9]}]" in leaks.sockets()}

    assert ends_well(jobs, program) == [{"0100007F"}] * 2


@pytest.mark.parametrize("own_init", [False, True])
def test_a_script_that_uses_pglife_behaves_as_before(jobs, own_init):
    def program():
        if own_init:
            init_process_group("gloo")
            net = DistributedDataParallel(training.model())
        with pglife.world(timeout=50):
            results = training.two_stages()
            with pytest.raises((KeyError, pglife.PeerFailedError)), pglife.stage("fails") as s:
                {0: 0}[s.rank]
        if own_init:
            training.assert_close(training.train(net, rank(), 2), training.alone())
            assert total(group=dist.new_group()) == 2
            destroy_process_group()
        assert rounds(count=1) == 1
        return results

    training.check_two_stages(ends_well(jobs, program), 2)


def test_lockstep_works_in_a_protected_world(jobs):
    def program():
        init_process_group("gloo")
        return [total() for _ in pglife.current().lockstep(range(2 + rank()))]

    assert start(jobs, program).results == [[2, 2]] * 2


def test_two_known_jobs_on_one_port_both_run(jobs):
    port = free_port()

    def program():
        init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank(), world_size=2)
        Path(f"met{(step := os.environ['SLURM_STEP_ID'])}").touch()
        for name in ("met1", "met2"):
            await_file(name)
        return total(int(step))

    def variables(rank, step):
        return {**srun(rank, 2, step), "RANK": rank}

    run = protected(program)
    both = [Job(jobs.rank(run, variables(r, n), tidy=False) for r in (0, 1)) for n in (1, 2)]
    assert [each.results for each in both] == [[2, 2], [4, 4]]


def test_a_second_unknown_job_on_one_port_is_refused_whole(jobs):
    def program():
        init_process_group("gloo")
        print("met", flush=True)
        await_file("refused")
        return total()

    port, run = free_port(), protected(program)
    first = Job(jobs.rank(run, by_hand(each, 2, port), tidy=False) for each in (0, 1))
    first.await_text("met")
    second = Job(jobs.rank(run, by_hand(each, 2, port), tidy=False) for each in (0, 1))
    assert (second.wait(), second.output.count("is claimed twice")) == ([1, 1], 2)
    (jobs.folder / "refused").touch()
    assert first.results == [2, 2]


def test_a_strangers_port_gives_torchs_error(jobs):
    def program():
        with pytest.raises(dist.DistNetworkError, match="address already in use"):
            init_process_group("gloo")
        return True

    with stranger(port := free_port(), b"HTTP/1.1 400\r\n"):
        assert jobs.rank(protected(program), by_hand(0, 2, port), tidy=False).result


def test_the_loss_of_the_users_store_fails_nothing(jobs):
    def host():
        store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False)
        store.wait(["met0", "met1"])

    def program():
        store = dist.TCPStore("127.0.0.1", port)
        init_process_group("gloo", store=store, rank=rank(), world_size=2)
        store.set(f"met{rank()}", "")
        await_file("gone")
        sums = {total() for _ in range(300)}
        destroy_process_group()
        return sums

    port = free_port()
    server, job = jobs.rank(host, tidy=False), start(jobs, program)
    assert server.wait() == 0
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", port))
    (jobs.folder / "gone").touch()
    assert job.results == [{2}, {2}]


# Mistakes


def report_of(job):
    """The one that the job has printed."""
    assert job.output.count("=== pglife ===") == 1, job.output
    return job.output.partition("=== pglife ===")[2].partition("\n")[2].partition("\n=====")[0]


def train(steps, raises=False, slow_step=None):
    net = DistributedDataParallel(training.model())
    for step in range(steps):
        if step == slow_step:
            await_file("gone")
        net(torch.ones(4)).sum().backward()
    if raises:
        raise KeyError("bad batch")


def ending(how, body):
    """A script's ways to end after its ``body``."""

    def program():
        init_process_group("gloo")
        if how == "bare":
            return body()
        try:
            body()
        except Exception:
            if how == "exits":
                sys.exit(3)
            if how == "logs":
                return destroy_process_group()
            if how != "catches":
                raise
        finally:
            if how == "syncs":
                dist.barrier()
            if how not in ("exits", "logs"):
                destroy_process_group()

    return program


@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize("how", ["bare", "destroys", "syncs", "logs", "exits"])
def test_one_rank_raises(jobs, how, culprit):
    def body():
        train(2, raises=True) if rank() == culprit else train(5)

    job = start(jobs, ending(how, body), 3)
    assert job.wait() == [{"logs": 0, "exits": 3}.get(how, 1)] * 3, job.output
    report = report_of(job)
    assert report.startswith(f"pglife.PeerFailedError: stage 'world' failed: rank {culprit} (")
    assert "raised KeyError: 'bad batch'" in report
    assert job.output.count("Traceback") == 1, job.output
    assert job.output.count('raise KeyError("bad batch")') == 1, job.output


@pytest.mark.parametrize("early", [0, 1])
@pytest.mark.parametrize("how", ["bare", "destroys", "catches"])
def test_a_rank_runs_out_of_batches_and_leaves(jobs, how, early, monkeypatch):
    if how == "catches":  # pglife never sees this script's error, so the proof has to come first.
        monkeypatch.setattr(timing, "proof_of_leaving", 8)
    job = start(jobs, ending(how, lambda: train(2 if rank() == early else 5)), 3)
    assert job.wait() == [int(each != early and how != "catches") for each in range(3)], job.output
    report = report_of(job)
    assert report.startswith("pglife.DeadlockError: stage 'world' cannot finish: ranks wait for a")
    assert all(each in report for each in (f"rank {early} ", ".backward()", "model.join()")), report
    assert "Traceback" not in job.output


@pytest.mark.parametrize("how", ["bare", "destroys"])
def test_the_advice_is_the_same_if_the_step_outlasts_the_rank_that_left(jobs, how):
    job = start(jobs, ending(how, lambda: train(2 if rank() == 1 else 5, slow_step=2)))
    assert job[1].wait() == 0
    (jobs.folder / "gone").touch()
    assert job[0].wait() == 1
    report = report_of(job)
    assert all(each in report for each in ("Rank 1 left the loop first", "model.join()")), report


@pytest.mark.parametrize("how", ["bare", "destroys"])
def test_torchs_error_is_shown_if_nothing_explains_it(jobs, how):
    def program():
        blame._desertion = lambda *_: None  # as when the rank's own snapshot comes too late
        ending(how, lambda: train(2 if rank() == 1 else 5, slow_step=2))()

    job = start(jobs, program)
    assert job[1].wait() == 0
    (jobs.folder / "gone").touch()
    assert job[0].wait() == 1
    traceback, _, message = job.output.rpartition("RuntimeError: ")
    assert (".backward()" in traceback, "by peer" in message) == (True, True), job.output


def test_the_report_is_printed_once_if_the_store_goes_as_the_error_ends_the_rank(jobs):
    def program():
        def slowly(*arguments, may_announce=parting.may_announce):
            is_chosen = may_announce(*arguments)
            Path("chosen").touch()
            await_file("gone")
            return is_chosen

        def await_choice(*arguments, await_others=Lingering._await_others):
            have_left = await_others(*arguments)
            if have_left:
                await_file("chosen")
            return have_left

        parting.may_announce = slowly
        Lingering._await_others = await_choice
        ending("destroys", lambda: train(2 if rank() == 0 else 5))()

    job = start(jobs, program)
    assert job[0].wait() == 0
    (jobs.folder / "gone").touch()
    assert (job[1].wait(), "Rank 0 left the loop first" in report_of(job)) == (1, True)


@pytest.mark.parametrize("call", ["all_reduce", "backward", "recv"])
def test_a_call_for_a_rank_whose_process_has_ended(jobs, call):
    def program():
        init_process_group("gloo")
        net = DistributedDataParallel(training.model())
        if rank() == 0:
            await_file("gone")
            if call == "backward":
                net(torch.ones(4)).sum().backward()
            total() if call == "all_reduce" else dist.recv(torch.ones(1), 1)

    job = start(jobs, program)
    assert job[1].wait() == 0
    (jobs.folder / "gone").touch()
    assert job[0].wait() == 1
    assert "Rank 1 left without making that call" in report_of(job)


@pytest.mark.parametrize("how", ["destroys", "exits"])
def test_a_wait_that_no_proof_sees_ends_as_in_plain_torch(jobs, how):
    def program():
        init_process_group("gloo")
        if rank() == 1:
            dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
        elif how == "destroys":
            destroy_process_group()
            await_file("ended")

    job = start(jobs, program)
    assert job[1].wait(25) == 1
    (jobs.folder / "ended").touch()
    assert (job[0].wait(), "Rank 0 left without" in report_of(job)) == (0, True)


def test_a_later_world_is_judged_by_its_own_collectives(jobs):
    def program():
        init_process_group("gloo")
        assert [total() for _ in range(9)] == [2] * 9
        destroy_process_group()
        init_process_group("gloo")
        for _ in range(1 + rank()):
            total()
        destroy_process_group()
        await_file("never") if rank() else await_file("reported")

    job = start(jobs, program)
    assert job[1].wait() == 1
    (jobs.folder / "reported").touch()
    assert job[0].wait() == 0
    assert "stage 'world 2' cannot finish: ranks wait for a rank that has left" in report_of(job)


def test_a_rank_that_makes_no_new_group_is_named(jobs):
    def program():
        init_process_group("gloo")
        dist.new_group() if rank() else dist.barrier()

    job = start(jobs, program)
    assert job.wait() == [1, 1]
    assert all(each in report_of(job) for each in ("DeadlockError", "rank 1  new_group"))


@pytest.mark.parametrize("dead", [0, 2])
def test_a_killed_rank_is_named_and_a_busy_one_still_saves(jobs, dead):
    def program():
        init_process_group("gloo")
        total()
        if rank() == dead:
            await_file("busy")
            os.kill(os.getpid(), signal.SIGKILL)
        if rank() == 1:
            Path("busy").touch()
            leaks.until(lambda: training.runtime_here().job.failure, "the failure")
            destroy_process_group()
            Path("saved").touch()
        else:
            total()

    job = start(jobs, program, 3)
    assert sorted(job.wait()) == [-signal.SIGKILL, 0, 1]
    assert f"pglife.PeerLostError: stage 'world' lost rank {dead}" in report_of(job)
    assert (jobs.folder / "saved").exists()


@pytest.mark.parametrize("how", ["bare", "destroys"])
def test_a_timeout_says_where_the_late_rank_is(jobs, how):
    def body():
        if rank() == 1:
            leaks.until(lambda: training.runtime_here().job.failure, "the failure")
        total()

    job = start(jobs, ending(how, body), PGLIFE_TIMEOUT=5, PGLIFE_RENDEZVOUS_TIMEOUT=60)
    assert job.wait() == [1, 1]
    assert all(each in report_of(job) for each in ("StageTimeoutError", "Rank 1 did not get there"))


def test_a_script_can_catch_a_failure_and_init_again(jobs):
    def program():
        init_process_group("gloo")
        with pytest.raises(pglife.DeadlockError):
            total() if rank() else dist.barrier()
        destroy_process_group()
        return rounds(count=1)

    job = start(jobs, program)
    assert job.results == [1, 1]
    assert "different collectives" in report_of(job)


def test_ctrl_c_ends_a_hang_that_cannot_be_proven(jobs):
    def program():
        init_process_group("gloo")
        print("hanging", flush=True)
        dist.irecv(torch.ones(1), 1 - rank()).wait(timedelta(hours=1))

    job = start(jobs, program)
    job.await_text("hanging")
    for each in job:
        each.signal(signal.SIGINT)
    assert all(job.wait(20))
    assert "KeyboardInterrupt" in job.output


def test_a_script_that_catches_ctrl_c_saves_with_collectives(jobs):
    def program():
        init_process_group("gloo")
        try:
            if rank() == 0:  # which is slow, so that rank 1 gets the signal in its collective
                leaks.until(lambda: "all_reduce" in status_of_rank_1(), "rank 1 to wait")
                os.kill(training.runtime_here().job.members[1].pid, signal.SIGINT)
                time.sleep(1)
                total()
                raise KeyboardInterrupt
            total()
        except KeyboardInterrupt:
            return total()

    def status_of_rank_1():
        job = training.runtime_here().job
        return str(survey(job.store, time, job.key, [1], Detail.PLACE, 1))

    assert ends_well(jobs, program) == [2, 2]


def test_status_shows_a_protected_job(jobs):
    def program():
        init_process_group("gloo")
        port = os.environ["MASTER_PORT"]
        with open("gate") as gate:  # ranks that polled could be seen on different lines
            print(port, "is up", flush=True) or fcntl.flock(gate, fcntl.LOCK_SH)

    with open(jobs.folder / "gate", "w") as gate:
        fcntl.flock(gate, fcntl.LOCK_EX)
        job = start(jobs, program)
        job.await_text("is up")
        address = f"127.0.0.1:{job[0].output.split()[0]}"
        output = jobs.output_of([sys.executable, "-m", "pglife", "status", address])
    assert ("ranks 0-1" in output, "world" in output, job.wait()) == (True, True, [0, 0]), output
