"""A job's events and reports on disk, from real processes that fail, crash and are killed."""

import ctypes
import errno
import faulthandler
import json
import logging
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import pglife
from pglife._cli.main import main
from pglife._history import events, job_folder
from pglife._history import jobs as history
from pglife._os import memory_kills
from pglife._storage.parsing import location_of
from tests.support import leaks, timings
from tests.support.accelerators import NCCL, on
from tests.support.jobs import ROOT, torchrun
from tests.support.manual import snippets
from tests.support.runs import ask_to_stop
from tests.support.training import caught, total

PATIENT = {"history_peers": 20}  # A busy machine may keep a rank from adding its stack in time.


def past(jobs, name="run"):
    return history.all_in(location_of(jobs.folder / name, "folder"))


def events_of(job):
    return [json.loads(each) for each in Path(job.path, "events.jsonl").read_text().splitlines()]


def test_a_job_leaves_its_events_and_tells_the_handlers(jobs):
    def program():
        heard = []
        handler = logging.Handler()
        handler.emit = lambda record: heard.append(record.event["event"])
        logging.getLogger("pglife.events").addHandler(handler)
        sys.argv = ["/somewhere/train.py", "--token=hunter2"]
        with pglife.world():
            with pglife.stage("données", ranks=[1]):
                pass
            pglife.map(abs, range(3))
            with pglife.stage("train", resume="run") as stage:
                for _ in stage.lockstep(range(2), keep=True):
                    pass
        return heard

    heard = jobs.run(program, SECRET="hunter2")
    (job,) = past(jobs)
    assert (job.state, job.restart, job.script, job.size) == ("finished", "no", "train.py", 2)
    # Each rank brings its earlier events along as the job takes the folder.
    found = sorted(events_of(job), key=lambda each: each["time"])
    assert [(e["event"], e.get("stage")) for e in found if e["rank"] == 0] == [
        ("start", None),
        *((kind, name) for name in ("données", "abs") for kind in ("stage_start", "stage_end")),
        *((kind, "train") for kind in ("stage_start", "save", "stage_end")),
        ("end", None),
    ]
    assert sorted(heard[0] + heard[1]) == sorted(each["event"] for each in found)
    assert abs(events.seconds_of(found[0]["time"]) - time.time()) < 300
    assert "hunter2" not in Path(job.path, "events.jsonl").read_text()
    assert not (job_folder.private() / job_folder.JOBS / job.name).names()


def test_the_files_do_not_grow_with_the_steps(jobs):
    def program():
        events.MOST_OF_A_KIND = 5

        def fail():
            with pglife.stage("fails"):
                raise ValueError

        with pglife.world(folder="run"):
            for _ in range(30):
                caught(fail)

    jobs.run(program, 1)
    (job,) = past(jobs)
    assert len(events_of(job)) == 2 + 3 * 5
    assert len(list(Path(job.path).glob("failure-*"))) == 20
    latest = json.loads(Path(job.path, "latest.json").read_text())["events"]
    assert [each["count"] for each in latest] == [30] * 3


def deadlock():
    timings.assign(PATIENT)
    with pglife.stage("train") as stage:
        for step in stage.lockstep(range(5)):
            if (step, stage.rank) == (3, 2):
                stage.barrier()
            total()


def check_deadlock(jobs, job, backend):
    assert job.wait() == [1, 1, 1], job.output
    (found,) = past(jobs)
    report = found.report
    assert (found.state, found.failures, found.restart) == ("failed", 1, "unknown")
    assert (report.error, report.ranks, report.step) == ("DeadlockError", [2], [3])
    assert report.hosts == [os.uname().nodename]
    assert report.versions["torch"] == torch.__version__
    assert [each["ranks"] for each in report.stacks] == ["2", "0-1"]
    assert "stage.barrier()" in report.stacks[0]["stack"]
    assert "total()" in report.stacks[1]["stack"]
    (path,) = re.findall(r"this failed at [\d :-]+ UTC. The report is in (\S+)", job.output)
    assert report.cause in Path(path).read_text()
    dumps = sorted(Path(path).parent.glob(f"recorder-{backend}*/*"))
    assert [each.name for each in dumps] == ["rank_0", "rank_1", "rank_2"]
    dump = pickle.loads(dumps[0].read_bytes())
    last = dump["entries"][-1]
    assert dump["pg_config"][last["process_group"][0]]["ranks"] == "[0, 1, 2]"
    assert last["profiling_name"].endswith("all_reduce")


def test_a_failure_leaves_one_report_with_stacks_and_dumps(jobs, capsys):
    check_deadlock(jobs, jobs.start(deadlock, 3, tidy=False, PGLIFE_FOLDER="run"), "gloo")
    assert main(["status", str(jobs.folder / "run")]) == 0
    text = capsys.readouterr().out
    assert re.search(r"1 job\n.* UTC  failed .* 3 ranks .* stage 'train' cannot finish", text)
    assert "Can a restart help: unknown" in text


@on(NCCL)
def test_a_failure_on_gpus_leaves_its_report(accelerator):
    job = accelerator.start(deadlock, 3, tidy=False, PGLIFE_FOLDER="run")
    check_deadlock(accelerator.jobs, job, "nccl")


def test_the_same_failure_at_the_same_step_ends_the_requeueing(jobs):
    def program():
        with pglife.stage("train", resume="run", ignore="failing") as stage:
            for step in stage.lockstep(range(9), keep=True, save_every=1e-6):
                stage._scope.record_store.await_record()
                time.sleep(0.05)
                assert step != failing

    (script,) = [each for each in snippets(ROOT / "docs/resuming.md", "sh") if "#SBATCH" in each]
    # The job has run already, so the script only has to decide.
    script = script.replace("runs/7", "run").replace("$(date -u +%FT%T)", "$BEGAN")
    stand_ins = "srun() { return 1; }; scontrol() { echo $1; }\n"
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    def decision(began):
        command = ["bash", "-c", stand_ins + script]
        process = jobs.command(command, PATH=path, BEGAN=began)
        assert process.wait() == 1
        return process.output.strip()

    decisions = []
    for failing in 2, 4, 4:
        assert jobs.start(program, 1, tidy=False).wait() == [1]
        decisions.append(decision("2000"))
        if failing == 2:  # A script that fails before pglife has begun leaves no job.
            assert decision("3000") == ""
    assert decisions == ["requeue", "requeue", ""]
    assert [each.report.step for each in past(jobs)] == [[2], [4], [4]]
    assert all(0.05 <= each.seconds_lost < 60 for each in past(jobs))


def test_a_stop_and_a_job_that_vanishes(jobs):
    def stops():
        with pglife.stage("train", resume="run") as stage:
            for _ in stage.lockstep(range(10**6), keep=True):
                ask_to_stop()

    def lingers():
        with pglife.world(folder="run"):
            leaks.until(Path("never").exists, "the kill")

    assert jobs.start(stops, 1, tidy=False).wait() == [143]
    (rank,) = jobs.start(lingers, 1, tidy=False)
    leaks.until(lambda: len(past(jobs)) == 2, "its start")
    assert [each.state for each in past(jobs)] == ["stopped", "running"]
    rank.signal(signal.SIGKILL)
    rank.wait()
    stopped, vanished = past(jobs)
    assert (stopped.restart, stopped.note) == ("yes", "SIGTERM has asked the job to stop")
    assert (vanished.state, vanished.restart) == ("vanished", "yes")


def own_file():
    name = pglife.current()._runtime.session.invitation.name
    return Path(
        (job_folder.private() / job_folder.JOBS / name).path, f"rank-{dist.get_rank()}.last"
    )


def crash():
    ctypes.string_at(0)


def crash_once_seen():
    leaks.until(lambda: b"leaks.py" in own_file().read_bytes(), "the note of this line")
    crash()


@pytest.mark.parametrize("victim", [0, 1])
def test_a_crash_is_reported_with_its_line_also_if_the_store_goes(jobs, victim):
    def program():
        faulthandler.disable()
        with pglife.stage("train") as stage:
            assert not faulthandler.is_enabled()
            stage.barrier()
            if stage.rank == victim:
                crash()
            total()

    for restart in ["unknown", "no"][: 1 + victim]:
        job = jobs.start(program, 3, tidy=False, PGLIFE_FOLDER="run")
        assert job.wait()[victim] == -signal.SIGSEGV
        assert re.search(r"It crashed \(Segmentation fault\) at \S+  ctypes.string_at", job.output)
        found = past(jobs)[-1]
        assert (found.state, found.restart, found.report.ranks) == ("failed", restart, [victim])
        assert len(list(Path(found.path).glob("failure-*"))) == 1


@pytest.mark.parametrize("when", ["before", "inside"])
def test_the_scripts_own_faulthandler_stays_its_own(jobs, when):
    def program():
        faulthandler.disable()
        file = open(f"own{os.environ['RANK']}", "w")  # noqa: SIM115
        if when == "before":
            faulthandler.enable(file)
        with pglife.world():
            if not faulthandler.is_enabled():
                faulthandler.enable(file)
        assert faulthandler.is_enabled()
        with pglife.stage("train") as stage:
            total() if stage.rank == 0 else crash_once_seen()

    job = jobs.start(program, tidy=False)
    assert job.wait() == [1, -signal.SIGSEGV]
    assert "string_at" in (jobs.folder / "own1").read_text()
    assert re.search(r"It was last seen at \w+.py:\d+", job.output)


def test_a_world_leaves_the_handlers_of_crashes_as_it_found_them(jobs):
    def program():
        faulthandler.disable()
        with pglife.world():
            pass
        assert not faulthandler.is_enabled()
        with pglife.world():
            signal.signal(signal.SIGBUS, lambda *_: print("mine"))  # as a JVM would, in C
        signal.raise_signal(signal.SIGBUS)

    job = jobs.start(program, 1, tidy=False)
    assert (job.wait(), job.output) == ([0], "mine")


@pytest.mark.parametrize("count", [3, 4])
def test_a_kill_is_looked_up_in_the_cgroup(jobs, count):
    def program():
        memory_kills.own_counter = lambda: os.path.abspath("memory.events")
        with pglife.stage("train") as stage:
            stage.barrier()
            if stage.rank:
                Path("memory.events").write_text(f"oom 9\noom_kill {count}\n")
                os.kill(os.getpid(), signal.SIGKILL)
            total()

    (jobs.folder / "memory.events").write_text("oom 0\noom_kill 3\n")
    job = jobs.start(program, tidy=False)
    assert job[0].wait() == 1  # The victim is not reaped before this, so its signal can be read.
    job.wait()
    assert f"Its cgroup has counted {'an' if count == 4 else 'no'} out-of-memory" in job.output


def test_two_ranks_die_and_the_one_that_would_report_is_among_them(jobs):
    def program():
        with pglife.world(folder="run"), pglife.stage("train") as stage:
            print("ready", flush=True)
            leaks.until(stage.check, "the kills")

    job = jobs.start(program, 3, tidy=False)
    job.await_text("ready")
    leaks.until(lambda: past(jobs), "the start")
    job[1].signal(signal.SIGSTOP)
    job[0].signal(signal.SIGKILL)
    job[2].wait()
    job[1].signal(signal.SIGKILL)
    job.wait()
    (found,) = past(jobs)
    assert (found.state, found.report.ranks) == ("failed", [0])


UNEDITED = """
import os, signal, sys, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
try:
    dist.barrier()
    if sys.argv[1] == "launcher":
        if dist.get_rank() == 0:
            os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(60)
    assert dist.get_rank() == 0, "a typo"
    dist.all_reduce(torch.ones(1))
finally:
    dist.destroy_process_group()
"""


@pytest.mark.extended
@pytest.mark.parametrize(("fault", "ranks"), [("raise", [1]), ("launcher", [])])
def test_an_unedited_script_under_torchrun(jobs, fault, ranks):
    (jobs.folder / "train.py").write_text(UNEDITED)
    run = sys.executable, "-m", "pglife", "run", "--folder", "run"
    process = jobs.command([*run, *torchrun(2, "train.py", fault)], cold=True)
    assert process.wait() != 0
    leaks.until(lambda: [e for e in past(jobs) if e.state == "failed"], lambda: process.output)
    (found,) = past(jobs)
    assert (found.report.ranks, found.failures) == (ranks, 1)
    if fault == "raise":
        assert f"The report is in {found.report_path}/report.txt" in process.output
    else:
        leaks.until(lambda: process.output.count("its launcher has died") == 2, "the ranks' ends")


@pytest.mark.parametrize("disk", ["full", "hanging"])
def test_a_bad_disk_changes_nothing(jobs, disk):
    def trouble(event, arguments):
        if event in ("open", "os.mkdir", "os.listdir") and "/run" in str(arguments[0])[len(home) :]:
            if disk == "full":
                raise OSError(errno.ENOSPC, "No space left on device")
            threading.Event().wait(200)

    def program():
        timings.assign({"history_task": 0.01 if disk == "hanging" else 30})
        sys.addaudithook(trouble)
        with pglife.world(folder="run"), pglife.stage("train") as stage:
            assert stage.rank == 0, "a typo"
            total()

    home = str(jobs.folder)
    job = jobs.start(program, tidy=False)
    assert job.wait() == [1, 1]
    assert "PeerFailedError: stage 'train' failed: rank 1" in job[0].output
    if disk == "full":
        assert "cannot be written: No space left on device" in job[0].output
        (path,) = re.findall(r"The report is in (/tmp/pglife-\S+)", job.output)
        assert "a typo" in Path(path).read_text()


def test_a_history_on_storage_that_cannot_append(jobs):
    def program():
        error = caught(pglife.world(folder="memory://run")(pglife.stage("a")(lambda: 1 / 0)))
        (job,) = history.all_in(location_of("memory://run", "folder"))
        return type(error), job.state, job.report.error, len(job.report.stacks)

    assert jobs.run(program, 1) == [(ZeroDivisionError, "failed", "ZeroDivisionError", 1)]


@pytest.mark.parametrize("is_emptied", [False, True])
def test_a_folder_that_the_script_deletes_stays_deleted(jobs, is_emptied):
    def program():
        with pglife.world(folder="run" if is_emptied else None):
            with pglife.stage("a", resume="run"):
                pglife.current()._runtime.history.flush()
            pglife.current()._runtime.history.flush()
            shutil.rmtree("run")
            if is_emptied:
                os.mkdir("run")

    job = jobs.start(program, 1)
    assert (job.results, job.output) == ([None], "")
    if is_emptied:
        assert [each.state for each in past(jobs)] == ["finished"]
    else:
        assert not (jobs.folder / "run").exists()


def test_the_history_costs_no_record(jobs):
    def program():
        @pglife.stage("list", resume="records")
        def count(data="data"):
            print("ran")
            return os.path.isdir(data)

        with pglife.world(folder="data"):
            count()

    (jobs.folder / "data").mkdir()
    (jobs.folder / "data/rows.csv").touch()
    started = []
    for _ in range(2):
        started.append(jobs.start(program, 1))
        assert started[-1].results == [None]
    assert [each.output == "ran" for each in started] == [True, False]


@pytest.mark.parametrize(
    "words", [["--folder"], ["--folder", "python", "x.py"], ["--folder=s3:/bucket", "true"]]
)
def test_run_refuses_what_is_no_folder(words, capsys):
    assert main(["run", *words]) == 2
    assert "pglife: --folder=" in capsys.readouterr().err


def test_run_names_the_folder_for_wherever_the_command_goes(tmp_path):
    command = [sys.executable, "-m", "pglife", "run", "--folder=a b", "--", "printenv"]
    found = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert f"PGLIFE_FOLDER={tmp_path}/a b\n" in found.stdout


def test_a_job_that_is_ended_while_it_is_stuck_leaves_where(jobs):
    def program():
        with pglife.world(folder="run", warn_after=0.3), pglife.stage("train") as stage:
            total() if stage.rank == 0 else time.sleep(200)

    job = jobs.start(program, tidy=False)
    leaks.until(lambda: past(jobs) and "stall" in str(events_of(past(jobs)[0])), "the warning")
    warner = next(e["rank"] for e in events_of(past(jobs)[0]) if e["event"] == "stall")
    job[1 - warner].signal(signal.SIGSTOP)  # Otherwise it would report the loss of the other.
    job[warner].signal(signal.SIGTERM)
    assert job[warner].wait() == -signal.SIGTERM
    job[1 - warner].signal(signal.SIGKILL)
    job.wait()
    (found,) = past(jobs)
    assert found.state == "stopped"
    assert "got SIGTERM while it was stuck" in found.note


def test_an_error_that_a_script_turns_into_an_exit_code_is_reported(jobs):
    def program():
        pglife.protect()
        dist.init_process_group("gloo")
        try:
            assert dist.get_rank() == 1, "a typo"
            leaks.until(Path("gone").exists, "the end of rank 0")  # No proof can see this wait.
        except AssertionError:
            exit_with(3)

    job = jobs.start(program, tidy=False, PGLIFE_FOLDER="run")
    assert job[0].wait() == 3
    (jobs.folder / "gone").touch()
    assert job[1].wait() == 0
    assert job.output.count("=== pglife ===") == 1
    (found,) = past(jobs)
    assert (found.state, found.report.error, found.report.ranks) == (
        "failed",
        "AssertionError",
        [0],
    )


@pytest.mark.parametrize("is_protected", [False, True])
def test_an_exception_after_the_last_world_fails_the_job(jobs, is_protected):
    def program():
        if is_protected:
            pglife.protect()
            dist.init_process_group("gloo")
            dist.destroy_process_group()
        else:
            pglife.world()(total)()
        open("missing/model.pt", "w").close()

    assert jobs.start(program, 1, tidy=False, PGLIFE_FOLDER="run").wait() == [1]
    (found,) = past(jobs)
    assert (found.state, found.report.error) == ("failed", "FileNotFoundError")
    assert "in program" in found.report.stacks[0]["stack"]


def test_the_stored_report_is_the_printed_one_when_a_rank_has_left(jobs):
    def program():
        pglife.protect()
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.BatchNorm1d(1)).eval()
        if dist.get_rank() == 0:
            model(torch.ones(2, 1))
        dist.destroy_process_group()

    job = jobs.start(program, tidy=False, PGLIFE_FOLDER="run")
    assert job.wait() == [1, 0]
    (found,) = past(jobs)
    assert found.state == "failed"
    assert found.report.text in job.output


def exit_with(code):
    sys.exit(code)
