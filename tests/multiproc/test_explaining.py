"""Each way in which a report gets its evidence, once with real processes.

`tests/test_advice.py` has the rules and their wording.
"""

import ctypes
import datetime
import json
import os
import re
import resource
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import pglife
from pglife._diagnostics import report
from tests.support import leaks, mistakes
from tests.support.jobs import Job, by_hand, free_port
from tests.support.training import caught


def output_of(jobs, mistake, codes=(1, 1), **variables):
    job = jobs.start(lambda: mistakes.run(mistake), tidy=False, **variables)
    assert job.wait() == list(codes), job.output
    return job.output


def test_an_expert_is_named_although_gloo_has_aborted_the_rank_that_knew(jobs):
    output = output_of(jobs, mistakes.idle_expert, (1, -signal.SIGABRT))
    assert "experts.1.weight, experts.1.bias got no gradient on rank 1" in output, output
    assert "reduce_scatter(" in output or "all_reduce(" in output, output


def test_an_expert_that_is_sharded_alone_is_named(jobs):
    output = output_of(jobs, mistakes.idle_expert_sharded_alone)
    assert "experts.1 ran on other ranks in a step, but not on rank 1" in output, output


def test_a_send_that_aborts_its_receiver_is_shown(jobs):
    output = output_of(jobs, mistakes.longer_send, (1, -signal.SIGABRT))
    assert "send(float32[5], to rank 1)" in output, output


@pytest.mark.parametrize("mistake", [mistakes.early_destroy, mistakes.early_destroy_in_a_stage])
def test_the_line_that_destroyed_a_missing_group_is_named(jobs, mistake):
    output = output_of(jobs, mistake)
    assert re.search(r"pglife: The default group was destroyed at mistakes.py:\d+", output), output


def test_a_reentrant_checkpoint_is_not_told_to_find_unused_parameters(jobs):
    output = output_of(jobs, mistakes.reentrant_checkpoint)
    assert "Checkpoint with use_reentrant=False, or wrap without" in output, output


def test_a_lone_evaluation_is_known_by_its_branch(jobs):
    output = output_of(jobs, mistakes.lone_evaluation_without_eval, (1, 0))
    assert "Rank 0 called a DDP model alone" in output, output


def test_the_line_that_leaks_groups_is_named(jobs):
    def leak():
        with pglife.stage("train"):
            limit = len(os.listdir("/dev/fd")) + 150
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
            return str(caught(lambda: [dist.new_group() for _ in range(200)]))

    for text in jobs.run(leak):
        assert re.search(r"descriptors.* \d+ groups that were made at \S+:\d+", text), text


LIBRARY = """
def fit(dist):
    for step in range(3 - dist.get_rank()):
        average(dist)
    finish(dist)

def average(dist):
    dist.all_gather_object([0, 0], 0)

def finish(dist):
    dist.barrier()
"""


def test_a_report_looks_inside_a_library(jobs):
    path = jobs.folder / "site-packages/fitting.py"
    path.parent.mkdir()
    path.write_text(LIBRARY)

    def program():
        library = {}
        exec(compile(LIBRARY, str(path), "exec"), library)
        return str(caught(pglife.stage("train")(lambda: library["fit"](dist))))

    text = re.sub(" +", " ", jobs.run(program)[0])
    assert re.search(r"rank 0 .*\(in fitting: average\)\n rank 1 .*\(in fitting: finish\)", text)
    assert "differ here:\n rank 0 fitting: fit fitting.py:4 average(dist)\n rank 1 " in text
    assert "Rank 1 left the loop in fitting first." in text


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return {}["label"]


def test_an_error_in_a_loaders_worker_has_its_line_in_the_headline(jobs):
    def program():
        return list(torch.utils.data.DataLoader(Rows(), num_workers=dist.get_rank()))

    def on_rank_1():
        program() if dist.get_rank() else dist.barrier()

    assert re.search(
        r"raised KeyError: 'label' \(in DataLoader worker process 0, at test_explaining.py:\d+  "
        r'return \{\}\["label"\]\)\n',
        output_of(jobs, on_rank_1),
    )


def test_a_protected_rank_that_has_timed_out_is_not_torchruns_root_cause(jobs):
    def program():
        pglife.protect()
        dist.init_process_group("gloo")
        dist.barrier()
        group = dist.new_group(timeout=datetime.timedelta(seconds=3))
        if dist.get_rank() == 0:
            leaks.until(pglife.current().check, "the failure")
        dist.all_reduce(torch.ones(1), group=group)

    files = [jobs.folder / str(rank) / "error.json" for rank in range(2)]
    port = free_port()
    job = Job()
    for rank, path in enumerate(files):
        path.parent.mkdir()
        variables = {**by_hand(rank, 2, port), "LOCAL_RANK": rank, "TORCHELASTIC_ERROR_FILE": path}
        job.append(jobs.rank(program, variables, tidy=False))
    assert job.wait() == [1, 1], job.output
    late, waiter = (json.loads(path.read_text())["message"] for path in files)
    assert int(late["extraInfo"]["timestamp"]) < int(waiter["extraInfo"]["timestamp"])
    assert all("StageTimeoutError" in each["message"] for each in (late, waiter))


def sigterm_to_the_process():
    os.kill(os.getpid(), signal.SIGTERM)


def sigterm_to_a_native_thread():
    """The kernel may give a process's signal to any thread, such as one of gloo's."""
    libc, thread = ctypes.CDLL(None), ctypes.c_void_p()
    assert libc.pthread_create(ctypes.byref(thread), None, libc.sleep, 60) == 0
    signal.pthread_kill(thread.value, signal.SIGTERM)


@pytest.mark.parametrize("send", [sigterm_to_the_process, sigterm_to_a_native_thread])
@pytest.mark.parametrize("is_protected", [False, True])
def test_a_loss_is_reported_although_the_launcher_ends_the_survivor_first(jobs, is_protected, send):
    def body():
        lost = report.lost

        def after_sigterm(*arguments, **options):
            send()
            return lost(*arguments, **options)

        report.lost = after_sigterm
        if dist.get_rank() == 0:
            Path("ready").touch()
            time.sleep(80)
        leaks.until(Path("ready").exists, "rank 0")
        os.kill(os.getpid(), signal.SIGKILL)

    program = body if is_protected else lambda stage: body()
    output = output_of(jobs, program, (-signal.SIGTERM, -signal.SIGKILL))
    assert output.count("PeerLostError: stage") == 1, output


def init(is_protected):
    if is_protected:
        pglife.protect()
    dist.init_process_group("gloo")


def test_pglife_run_is_not_advised_for_a_rank_that_is_only_late(jobs):
    variables = {**by_hand(0, 2, free_port()), "PGLIFE_RENDEZVOUS_TIMEOUT": 0.5}
    alone = jobs.rank(lambda: init(True), variables, tidy=False)
    assert alone.wait() == 1
    assert ("did not come" in alone.output, "`pglife run`" in alone.output) == (True, False)


def test_pglife_run_is_advised_if_a_rank_is_seen_to_lack_it(jobs):
    def start(plain):
        program = lambda: init(int(os.environ["RANK"]) != plain)  # noqa: E731
        return jobs.start(program, tidy=False, PGLIFE_RENDEZVOUS_TIMEOUT=60)

    both = [start(plain) for plain in range(2)]
    for plain, job in enumerate(both):
        job[1 - plain].await_text("Every rank must be under `pglife run`")
        for each in job:
            each.signal(signal.SIGKILL)
        assert all(job.wait())
