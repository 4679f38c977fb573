"""Reading histories, and the rules for whether a restart can help."""

import json
import os
import shutil

import pytest

from pglife import UsageError
from pglife._cli.main import main
from pglife._diagnostics import report
from pglife._diagnostics.failure import CRASHED, OUT_OF_MEMORY, raised
from pglife._history import job_folder, jobs, reports
from pglife._history.last_words import LastWords, OwnLastWords
from pglife._history.reports import Position
from pglife._os import memory_kills
from pglife._storage.local import LocalLocation
from tests.support.jobs import ROOT

LOST = report.lost("train", [1], "rank 1", "it has ended", 0)
KEPT = Position(step=[7], is_kept=True, operations=9)
UNKEPT = Position(operations=9)


def of(error):
    return raised(error, "train", 1, "host")


def report_of(failure, position, earlier=None):
    options = {"time": "", "hosts": [], "versions": {}}
    return reports.of_failure(failure, position=position, earlier=earlier, **options)


@pytest.mark.parametrize(
    ("failure", "position", "first", "again"),
    [
        (of(UsageError("x")), KEPT, "no", "no"),
        (report.left("train", 1, "host", "", [0, 1]), KEPT, "no", "no"),
        (of(NameError("x")), UNKEPT, "unknown", "no"),
        (of(MemoryError()), KEPT, "unknown", "no"),
        (of(MemoryError()), UNKEPT, "unknown", "unknown"),
        (of(MemoryError()), Position(), "unknown", "no"),
        (LOST, KEPT, "yes", "yes"),
        (LOST.with_evidence(f"{CRASHED} at a.py:3"), UNKEPT, "unknown", "no"),
        (LOST.with_evidence(OUT_OF_MEMORY), KEPT, "yes", "no"),
        (LOST.with_evidence(OUT_OF_MEMORY), UNKEPT, "yes", "yes"),
    ],
)
def test_whether_a_restart_can_help(failure, position, first, again):
    earlier = report_of(failure, position)
    assert (earlier.restart, report_of(failure, position, earlier).restart) == (first, again)
    assert report_of(failure, Position(step=[8], is_kept=True), earlier).restart == first


def test_a_report_has_no_credentials_and_no_control_characters():
    found = report_of(of(OSError("sftp://me:hunter2@host/x \x1b[2J \udcff")), KEPT)
    assert b"hunter2" not in found.encode()
    assert "\x1b" not in found.as_text()


def test_a_crash_on_a_thread_of_a_library_gives_the_main_threads_line():
    dump = (
        "Fatal Python error: Aborted\n\n"
        'Thread 0x2 (most recent call first):\n  File "/a/other.py", line 1 in wait\n\n'
        'Thread 0x1 (most recent call first):\n  File "/a/train.py", line 9 in <module>\n\n'
        "Extension modules: numpy (total: 1)\n"
    )
    words = LastWords(rank=0, pid=1, started="", memory_counter="", memory_kills=None, dump=dump)
    assert "while its main thread was at train.py:9" in words.evidence(6)


def test_this_hosts_count_of_kills_is_found():
    if not (counter := memory_kills.own_counter()):
        pytest.skip("this process is in no cgroup that counts them")
    assert memory_kills.count_in(counter) >= 0


def test_the_private_folder_keeps_the_newest_jobs_and_the_live_ones(tmp_path):
    folder = LocalLocation(str(tmp_path))
    paths = [folder / job_folder.JOBS / f"20270101T0000{n:02}Z-ab" for n in range(55)]
    for each in paths:
        each.make()
    live = OwnLastWords(paths[1], 0)
    jobs.prune_private(folder)
    live.close()
    assert job_folder.jobs_in(folder) == [paths[1], *paths[5:]]


def test_a_stored_history_is_read_also_if_a_kill_has_cut_it_short(tmp_path, capsys):
    shutil.copytree(ROOT / "tests/stored/history-1", tmp_path, dirs_exist_ok=True)
    for file in tmp_path.glob("*/*/events.jsonl"):
        with file.open("a") as stream:
            stream.write('{"time": "20')
    assert main(["status", str(tmp_path), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)
    states = [(each["state"], each["restart"]) for each in found["jobs"]]
    assert states == [("failed", "yes"), ("failed", "unknown"), ("stopped", "yes")]
    assert found["hosts_at_fault"] == {}  # An exception of the script's is no host's fault.
    assert found["seconds_lost"] > 0
    crashed = min(tmp_path.glob("*/*"))
    shutil.copytree(crashed, crashed.with_name(crashed.name + "0"))
    assert main(["status", os.fspath(tmp_path)]) == 0
    text = capsys.readouterr().out
    assert "Host node1 has been at fault in 2 jobs." in text
    assert "raised ZeroDivisionError" in text.partition("The last failure, at ")[2]
