"""``pglife status``, ``pglife doctor`` and the timeline, against real jobs."""

import contextlib
import json
import os
import pty
import re
import resource
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import pglife
from pglife._cli.main import main
from pglife._rendezvous import job_notes, local
from tests.support import leaks
from tests.support.hosts import in_another_pid_namespace, require_namespaces
from tests.support.jobs import by_hand, free_port, stranger, torchrun
from tests.support.training import caught, total

NAME = 'say "hi"\x1b[2J\n'


def waiting():
    """Rank 1 dawdles in its own code, and the others wait for it in a collective."""
    with pglife.stage("outer"), pglife.stage(NAME) as s:
        total()
        print("inside")
        if s.rank == 1:
            leaks.until(Path("go").exists, "the test")
        return total()


@pytest.fixture
def running(jobs):
    started = []

    def start(program=waiting, size=3):
        port = free_port()
        started.append(jobs.start(program, size, MASTER_PORT=port))
        started[-1].await_text("inside")
        return started[-1], f"127.0.0.1:{port}"

    yield start
    (jobs.folder / "go").touch()
    for job in started:
        for each in job:
            each.signal(signal.SIGCONT)
        assert job.results == [len(job)] * len(job)
        assert set(job.output.split()) == {"inside"}


@pytest.fixture
def status(capsys):
    def status(*arguments, shows=""):
        def ask():
            assert main(["status", *arguments]) == 0
            return text if shows in (text := capsys.readouterr().out) else None

        return leaks.until(ask, shows)

    return status


def test_a_waiting_job_shows_the_odd_rank_first(running, status):
    job, address = running()
    text = status(address, "--stacks", shows="ranks 0, 2")
    title, *stages, odd, rest = text.partition("\n\n")[0].split("\n")
    assert title == f"job at {address}, 3 ranks"
    names = [line.partition(", attempt 1, open for ")[0] for line in stages]
    assert names == ["  stage 'world'", "    stage 'outer'", f"      stage {NAME!r}"]
    assert re.search(rf"rank 1 .* pid {job[1].pid} +running, after all_reduce #1 .* leaks.py:", odd)
    assert re.search(r"ranks 0, 2 .* all_reduce .* s +training.py:\d+ +dist.all_reduce", rest)
    assert "in until" in text
    assert "\x1b" not in text


def test_a_healthy_job_as_json(running, status):
    def busy():
        with pglife.stage(NAME):
            print("inside")
            while not total(Path("go").exists()):
                pass
            return total()

    job, address = running(busy, 2)
    for _ in range(3):
        (found,) = json.loads(status(address, "--json"))["jobs"]
    assert (found["state"], found["size"]) == ("running", 2)
    assert [each["pid"] for each in found["ranks"]] == [each.pid for each in job]
    assert all(each["stages"][-1]["name"] == NAME for each in found["ranks"] if each["answered"])
    assert any(each["answered"] for each in found["ranks"])


def stop(process):
    process.signal(signal.SIGSTOP)
    leaks.until(lambda: ") T " in Path(f"/proc/{process.pid}/stat").read_text(), "the stop")


def test_a_stopped_rank_is_busy_with_what_was_last_known(running, status):
    job, address = running()
    status(address, shows="ranks 0, 2")
    stop(job[2])
    assert re.search(r"rank 2 .* busy; last seen in all_reduce +training.py", status(address))


def test_a_frozen_store_still_gets_an_answer(running, status):
    job, address = running()
    stop(job[0])
    for text in (status(address), status()):
        assert "its store does not answer" in text
        assert f"pid {job[0].pid}," in text


def test_two_jobs_are_found_with_no_argument_and_without_torch(running, jobs):
    addresses = {running(size=2)[1] for _ in range(2)}
    output = jobs.output_of(
        [sys.executable, "-X", "importtime", "-m", "pglife", "status", "--json"]
    )
    assert not re.search(r"\| +torch$", output, re.MULTILINE)
    (line,) = [line for line in output.splitlines() if line.startswith("{")]
    assert addresses <= {job["address"] for job in json.loads(line)["jobs"]}


def test_watch_refreshes_until_the_job_ends(running, jobs):
    _, address = running()
    watcher = jobs.command([sys.executable, "-m", "pglife", "status", address, "--watch"])
    leaks.until(lambda: watcher.output.count("job at") > 1, "a second report")
    (jobs.folder / "go").touch()
    assert watcher.wait() == 0
    assert "\x1b" not in watcher.output


def test_colour_on_a_terminal(running):
    _, address = running()
    reader, writer = pty.openpty()
    with open(reader, "rb", buffering=0) as screen, open(writer, "wb") as terminal:
        command = [sys.executable, "-m", "pglife", "status", address]
        subprocess.run(command, stdout=terminal, env={"TERM": "xterm"}, timeout=60, check=True)
        assert screen.read(4) == b"\x1b[1m"


def test_records_are_private_and_those_of_dead_jobs_are_cleared(jobs):
    job = jobs.start(waiting)
    job.await_text("inside")
    (record,) = [each for each in job_notes.running() if each.pid == job[0].pid]
    path = local.private_directory() / f"job-{record.world.rpartition('/')[2]}.json"
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path, path.parent)] == [0o600, 0o700]
    for each in job:
        each.signal(signal.SIGKILL)
    job.wait()
    assert record not in list(job_notes.running())
    assert not path.exists()


def test_a_reader_in_another_pid_namespace_keeps_a_live_jobs_note(jobs):
    require_namespaces()

    def program():
        # This job and its reader get a folder of their own, and so see no other job's note.
        local.private_directory = Path.cwd
        with pglife.world():
            (note,) = Path.cwd().glob("job-*.json")
            return in_another_pid_namespace(lambda: len(list(job_notes.running()))), note.exists()

    assert jobs.rank(program).result == (1, True)


def test_a_job_that_is_still_meeting(jobs, status):
    port = free_port()
    first = jobs.rank(pglife.stage("a")(total), by_hand(0, 2, port))
    leaks.until(lambda: main(["status", f"127.0.0.1:{port}"]) == 0, "rank 0")
    assert "meeting: waits for rank 1" in status(f"127.0.0.1:{port}")
    assert jobs.rank(pglife.stage("a")(total), by_hand(1, 2, port)).result == first.result == 2


@pytest.mark.parametrize(
    ("address", "reply", "text"),
    [
        (None, None, "no job of yours is running"),
        ("127.0.0.1", None, "has no port"),
        ("a b:1", None, "is not one host name"),
        ("127.0.0.1:{}", None, "Connection refused"),
        ("127.0.0.1:{}", b"SSH-2.0\r\n", "not a torch store"),
        ("127.0.0.1:{}", b"", "nothing answers as a store"),
    ],
)
def test_no_job_is_one_line_and_a_failure(capsys, monkeypatch, tmp_path, address, reply, text):
    monkeypatch.setattr(local, "private_directory", lambda: tmp_path)
    port = free_port()
    with contextlib.nullcontext() if reply is None else stranger(port, reply):
        assert main(["status", *([address.format(port)] if address else [])]) == 1
    out, err = capsys.readouterr()
    assert (out, err.count("\n")) == ("", 1)
    assert text in err


@pytest.mark.parametrize(("flag", "text"), [("--help", "doctor"), ("--version", "pglife 0.")])
def test_the_installed_command(jobs, flag, text):
    assert text in jobs.output_of([Path(sys.executable).with_name("pglife"), flag])


def test_doctor_under_torchrun(jobs):
    output = jobs.output_of(torchrun(2, "-m", "pglife", "doctor"))
    assert output.count("launcher: torchrun, from WORLD_SIZE='2' RANK='0'") == 1
    assert re.search(rf"ranks 0-1 .* lo +{re.escape(torch.__version__)} +0\.", output)
    assert re.search(r"time to meet: .*\nall-reduce: [\d.]+ ms .* \d+ MB/s", output)
    assert output.endswith("A job would run.")


def test_doctor_flags_what_differs_or_is_stale(jobs):
    def program():
        if os.environ["RANK"] == "1":
            torch.__version__ = "2.99"
            resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        return main(["doctor", "--json"])

    job = jobs.start(program, PGLIFE_TIMOUT=5)
    assert job.results == [0, 0]
    warning, printed = job.output.splitlines()
    assert warning.endswith("Did you mean PGLIFE_TIMEOUT?")
    report = json.loads(printed)
    assert report["would_run"]
    assert report["all_reduce_seconds"] > 0
    expected = "2.99 on rank 1", "limit is 256 on rank 1", "PGLIFE_TIMOUT='5'"
    for flag, text in zip(report["flags"], expected, strict=True):
        assert text in flag["problem"]
        assert flag["remedy"]


@pytest.mark.parametrize(
    ("variables", "text"),
    [
        ({"WORLD_SIZE": 2}, "nothing gives this process a rank"),
        ({"GLOO_SOCKET_IFNAME": "none0"}, "interface does not exist on rank 0"),
        (by_hand(0, 2, free_port()), "rank 1 of 2 did not come"),
    ],
    ids=["variables", "interface", "missing"],
)
def test_doctor_says_when_a_job_would_not_run(jobs, variables, text):
    process = jobs.rank(lambda: main(["doctor", "--timeout", "3s"]), variables)
    assert process.result == 1
    assert text in process.output
    assert process.output.endswith("A job would not run.")


def traced_job():
    with pglife.stage(NAME) as s:
        time.sleep(0.2 * s.rank)

    @pglife.stage("flaky", retries=1)
    def flaky():
        if pglife.current().rank == 1:
            raise OSError("disk\x1b")

    flaky()


def test_a_failed_job_leaves_one_valid_trace(jobs):
    job = jobs.start(traced_job, tidy=False, PGLIFE_TRACE="trace.json")
    assert job.wait() == [1, 1]
    events = json.loads((jobs.folder / "trace.json").read_text())["traceEvents"]
    rows = {each["tid"]: each["args"]["name"] for each in events if each["name"] == "thread_name"}
    assert sorted(rows.values()) == ["rank 0", "rank 1"]
    assert all(each["name"].isprintable() for each in events)
    for row, name in rows.items():
        spans = [each for each in events if each["ph"] == "X" and each["tid"] == row]
        stages = [
            (e["name"], e["args"]["attempt"], e["args"]["failed"]) for e in spans if e["args"]
        ]
        first = 'say "hi"\\x1b[2J\\n', 1, False
        assert stages == [first, ("flaky", 1, True), ("flaky", 2, True), ("world", 1, True)]
        assert name != "rank 0" or any(each["name"] == "wait: finished" for each in spans)
        # A viewer needs the spans of one row to nest.
        times = [(each["ts"], each["ts"] + each["dur"]) for each in spans]
        assert not [(a, b) for a in times for b in times if a[0] < b[0] < a[1] < b[1]]
        marks = [each for each in events if each["ph"] == "i" and each["tid"] == row]
        assert "raised OSError: disk\\x1b" in marks[0]["args"]["cause"]


def test_a_trace_never_overwrites_another_file(jobs):
    (jobs.folder / "notes.txt").write_text("mine")
    error = jobs.rank(lambda: caught(traced_job), {"PGLIFE_TRACE": "notes.txt"}).result
    assert "PGLIFE_TRACE='notes.txt' already holds something" in str(error)
    assert (jobs.folder / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(("value", "files"), [("0", []), (" Off\r", []), ("1", ["trace.json"])])
def test_the_trace_is_switched_off_and_on(jobs, value, files):
    def program():
        before = set(os.listdir())
        pglife.stage("a")(lambda: None)()
        pglife.shutdown()
        return sorted(set(os.listdir()) - before)

    assert jobs.rank(program, {"PGLIFE_TRACE": value}).result == files


@pytest.mark.parametrize("is_protected", [False, True])
def test_a_misspelt_variable_gets_one_warning(jobs, is_protected):
    def program():
        for _ in range(2):
            if is_protected:
                pglife.protect()
                dist.init_process_group("gloo")
                dist.destroy_process_group()
            else:
                with pglife.world():
                    pass

    job = jobs.start(program, tidy=False, PGLIFE_TIMOUT="5m", PGLIFE_FOLDER="run")
    assert job.results == [None, None]
    assert job.output.count("pglife has no such variable") == 1
    assert "PGLIFE_TIMOUT is set" in job.output
    assert "Did you mean PGLIFE_TIMEOUT?" in job.output
