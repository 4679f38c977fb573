"""``pglife.spawn``. The leak check shows that it leaves no process behind."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch.distributed as dist

import pglife
from tests.support import leaks
from tests.support.jobs import PROGRAMS
from tests.support.training import caught, check_two_stages, total, two_stages


def test_results_come_by_rank():
    results = pglife.spawn(lambda base: (base + dist.get_rank(), two_stages()), 2, args=(10,))
    assert [number for number, _ in results] == [10, 11]
    check_two_stages([result for _, result in results], 2)


def fail(how):
    with pglife.stage("train") as s:
        if s.rank == 1:
            if how == "raise":
                raise KeyError("bad batch")
            os.kill(os.getpid(), signal.SIGKILL)
        total()


def test_the_root_cause_is_raised(jobs):
    def program():
        with pytest.raises(KeyError, match="bad batch") as raised:
            pglife.spawn(fail, 2, args=("raise",))
        return raised.value.__cause__

    cause = jobs.rank(program, spares=2).result
    assert cause.ranks == (1,)
    assert 'raise KeyError("bad batch")' in str(cause)


def test_a_killed_rank_is_named_with_its_signal(jobs):
    error = jobs.rank(
        lambda: caught(lambda: pglife.spawn(fail, 2, args=("kill",))), spares=2
    ).result
    assert type(error) is pglife.PeerLostError
    assert re.search("stage 'train' lost rank 1 .* SIGKILL", str(error))


def start_helpers():
    child = subprocess.Popen(["sleep", "200"], start_new_session=True)
    orphan = subprocess.check_output(["sh", "-c", "sleep 200 > /dev/null & echo $!"], text=True)
    Path("draft").write_text(f"{os.getpid()} {child.pid} {orphan}")
    os.replace("draft", "pids")
    time.sleep(200)


def test_what_the_ranks_have_started_ends_if_the_parent_is_killed(jobs):
    parent = jobs.rank(lambda: pglife.spawn(start_helpers, 1), spares=1)
    leaks.until((jobs.folder / "pids").exists, "the helpers to start")
    pids = (jobs.folder / "pids").read_text().split()
    assert [leaks.is_alive(pid) for pid in pids] == [True] * 3
    started = leaks.children(parent.pid)
    parent.signal(signal.SIGKILL)
    assert parent.wait() == -signal.SIGKILL
    leaks.until(lambda: not any(map(leaks.is_alive, [*pids, *started])), "all of them to end")


def test_the_deadline_ends_ranks_in_their_own_code():
    with pytest.raises(pglife.StageTimeoutError, match="deadline of 1 s for pglife.spawn"):
        pglife.spawn(time.sleep, 2, args=(100,), deadline=1)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((total, 0), {}, "nprocs=0"),
        ((5, 2), {}, "runs a function"),
        ((total, 2), {"args": "ab"}, "args='ab' is not a tuple"),
        ((total, 2), {"args": (threading.Lock(),)}, "cannot pickle"),
    ],
)
def test_bad_input(arguments, options, message):
    with pytest.raises(pglife.UsageError, match=message):
        pglife.spawn(*arguments, **options)


def test_a_script_with_no_main_guard_is_told(jobs):
    process = jobs.command([sys.executable, PROGRAMS / "no_main_guard.py"])
    assert process.wait() == 1
    assert 'if __name__ == "__main__"' in process.output


@pytest.mark.extended
def test_twice_from_a_notebook(jobs):
    pytest.importorskip("ipykernel")
    output = jobs.output_of(
        [sys.executable, PROGRAMS / "twice_in_a_notebook.py"], seconds=200, HOME=jobs.folder
    )
    assert "first [1, 4]" in output
    assert "second [2, 7]" in output
