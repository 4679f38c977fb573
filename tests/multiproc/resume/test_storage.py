"""Records on storage that lacks what a local disk has: renames, shared locks and fresh lookups."""

import contextlib
import ctypes
import errno
import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import pglife
from pglife import ResumeError
from pglife._os.processes import die_with_parent
from pglife._resume.disk import claims
from tests.support import leaks, timings
from tests.support.runs import SPIES, anew, ask_to_stop, records_in, stopped
from tests.support.training import caught


def train(folder, after=lambda step: None, **options):
    """Return the sum of five steps, and those of them that this run has done."""
    ran = []

    @pglife.stage("train", resume=folder, ignore=[SPIES, "options"])
    def body():
        total = torch.zeros(1)
        for step in pglife.current().lockstep(range(5), keep=True, **options):
            total += step
            ran.append(step)
            after(step)
        return total.item()

    with anew():
        return body(), ran


def stop_and_go_on(folder):
    stopped(lambda: train(folder, lambda step: step == 1 and ask_to_stop()))
    return train(folder), train(folder)


GONE_ON = (10, [2, 3, 4]), (10, [])


@contextlib.contextmanager
def mounted(*options):
    """Mount `server` on `mount` for this process alone, as one host's client would."""
    for name in "server", "mount":
        os.makedirs(name, exist_ok=True)
    libc = ctypes.CDLL(None)
    if libc.unshare(0x20000) or libc.mount(None, b"/", None, 0x44000, None):
        yield False
        return
    command = ["bindfs", "-f", "--no-allow-other", *options, "server", "mount"]
    with subprocess.Popen(command, preexec_fn=die_with_parent) as client:
        try:
            leaks.until(lambda: os.path.ismount("mount") or client.poll() is not None, "the mount")
            yield os.path.ismount("mount")
        finally:
            libc.umount2(b"mount", 2)
            client.kill()


def on_mounts(jobs, program, *options):
    def rank():
        with mounted(*options) as is_mounted:
            return [program()] if is_mounted else None

    found = jobs.run(rank) if shutil.which("bindfs") else [None]
    if None in found:
        pytest.skip("needs bindfs, and the right to mount")
    return [each[0] for each in found]


def test_hosts_that_remember_a_missing_folder_and_cannot_rename(jobs):
    def program():
        assert not os.path.exists("mount/new/run")
        with anew() as root:
            root.barrier()
        return stop_and_go_on("mount/new/run")

    assert on_mounts(jobs, program, "-o", "negative_timeout=600", "--rename-deny") == [GONE_ON] * 2


def test_what_a_save_needs_is_tried_at_the_entry(jobs):
    def program():
        return caught(train, "mount/run", lambda step: os._exit(9))

    for error in on_mounts(jobs, program, "--delete-deny"):
        assert type(error) is ResumeError
        assert "Operation not permitted" in str(error)


def test_storage_that_cannot_overwrite_or_append(jobs):
    """mountpoint-s3 is such a mount. An audit hook refuses what it would."""

    def refuse(event, arguments):
        path, *rest = arguments or [None]
        if "/run/" not in str(path):
            return
        is_rewrite = event == "open" and rest[1] & os.O_ACCMODE and not rest[1] & os.O_EXCL
        if event in ("os.rename", "os.link") or (is_rewrite and os.path.exists(path)):
            raise PermissionError(errno.EPERM, "Operation not permitted")

    def program():
        timings.assign({"claim_beat": 0.01})
        sys.addaudithook(refuse)
        found = stop_and_go_on("run")
        with anew(), pglife.stage("last", resume="run", version=1):
            beats = set()

            def has_beaten():
                with contextlib.suppress(FileNotFoundError):
                    beats.update(each.read_bytes() for each in Path("run").glob(".*/*.beat"))
                return len(beats) > 3

            leaks.until(has_beaten, "the beats")
        return found

    assert jobs.run(program, 1) == [GONE_ON]


def test_a_timeline_needs_no_locks(jobs):
    def no_locks(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def program():
        fcntl.lockf = no_locks
        with pglife.stage("a"):
            pass

    jobs.run(program, PGLIFE_TRACE="trace.json")
    events = json.loads((jobs.folder / "trace.json").read_text())["traceEvents"]
    assert sorted(each["tid"] for each in events if each["name"] == "a") == [2, 3]


def on_another_host(jobs, program, **seconds):
    """Start a job of one rank, whose process no other job can ask the kernel about."""

    def rank():
        claims._system = lambda: f"host{os.getpid()}"
        timings.assign({"claim_beat": 0.05, "folder_release": 0.1, **seconds})
        return program()

    return jobs.start(rank, 1)[0]


def wait_for_the_save(step):
    """With this in each step, a loop that saves as often as it can saves after every step."""
    pglife.current()._scope.record_store.await_record()


def pause(step):
    wait_for_the_save(step)
    if step == 2:
        print("paused", flush=True)
        leaks.until(Path("go").exists, "the test")


def test_a_job_on_another_host_keeps_its_folder_while_it_lives(jobs):
    first = on_another_host(jobs, lambda: train("run", pause, save_every=1e-6))
    first.await_text("paused")
    error = on_another_host(jobs, lambda: caught(train, "run")).result
    assert "another job is using" in str(error)
    assert f"pid {first.pid}" in str(error)
    first.signal(signal.SIGKILL)
    first.wait()
    assert on_another_host(jobs, lambda: train("run"), claim_silence=0.3).result == GONE_ON[0]
    assert not list(jobs.folder.glob("run/.pglife/claim-*"))


def test_a_job_that_was_taken_for_dead_leaves_the_records_alone(jobs):
    def second_job():
        def wait(step):
            if step == 3:
                print("paused", flush=True)
                leaks.until(Path("go on").exists, "the test")

        return train("run", wait, save_every=1e-6)

    first = on_another_host(jobs, lambda: caught(lambda: train("run", pause, save_every=1e-6)))
    first.await_text("paused")
    first.signal(signal.SIGSTOP)
    second = on_another_host(jobs, second_job, claim_silence=0.3)
    try:
        second.await_text("paused")
    finally:
        (jobs.folder / "go").touch()
        first.signal(signal.SIGCONT)
    assert "another job is using" in str(first.result)
    (jobs.folder / "go on").touch()
    assert second.result == GONE_ON[0]
    assert [each["problem"] for each in records_in(jobs.folder / "run")] == [None]


def test_of_jobs_that_start_at_once_one_gets_the_folder(jobs):
    def program():
        def wait(step):
            Path(f"running{os.getpid()}").touch()
            leaks.until(lambda: len(list(Path().glob("r*ing*"))) == 3, "the other jobs")

        Path(f"ready{os.getpid()}").touch()
        leaks.until(lambda: len(list(Path().glob("ready*"))) == 3, "the other jobs")
        try:
            return train("run", wait)[0]
        except ResumeError:
            Path(f"resigning{os.getpid()}").touch()
            return 0

    started = [on_another_host(jobs, program, folder_release=2) for _ in range(3)]
    assert sorted(each.result for each in started) in ([0, 0, 10], [0, 0, 0])


@pytest.mark.parametrize("length", [None, 0, 100])
def test_a_record_counts_only_once_its_manifest_is_whole(jobs, length):
    def program():
        stopped(
            lambda: train(
                "run", lambda step: step == 1 and ask_to_stop(), save_every=1e-6, keep_last=2
            )
        )
        (draft,) = Path("run").glob("*/progress-2-*")
        (draft / "whole").unlink()
        if length is None:
            (draft / "record.json").unlink()
        else:
            os.truncate(draft / "record.json", length)
        return train("run"), draft.exists()

    assert jobs.run(program, 1) == [((10, [1, 2, 3, 4]), False)]
