"""`pglife status FOLDER`, and the commands that delete records."""

import io
import json
import os
import re
import runpy
import shlex
import shutil
import signal
import sys

import pytest

import pglife
from pglife._cli.main import main
from tests.support import leaks
from tests.support.jobs import NO_GPUS, ROOT, Jobs, script
from tests.support.manual import snippets
from tests.support.oracle import Oracle
from tests.support.runs import records_in

pytestmark = pytest.mark.xdist_group("records")

SWEEP = """
    SCALE = %d

    @pglife.stage("train", resume="run")
    def train(rate, api_key="hunter2"):
        stage, total = pglife.current(), 0
        for step in stage.lockstep(range(4), keep=True, save_every=1e-6, keep_last=3):
            stage._scope.record_store.await_record()
            total += SCALE * rate + random.Random(step).random()
            with open(f"log{rate}-{SCALE}.csv", "a") as log:
                print(step, file=log)
            work()
        return total, open(f"log{rate}-{SCALE}.csv").read()

    RESULT = [train(rate) for rate in %s]
    RESULT = pglife.stage("report", resume="run")(lambda found: found)(RESULT)
"""
BOTH = SWEEP % (1, [1, 2])


@pytest.fixture(scope="module")
def swept(zygote, tmp_path_factory):
    """Return a project in which a sweep has finished, and the result of that."""
    with Jobs(zygote, tmp_path_factory.mktemp("swept")) as jobs:
        jobs.has_quick_exits = True
        jobs.variables.update(NO_GPUS)
        oracle = Oracle(jobs)
        return oracle.folder, oracle.run(BOTH).results


@pytest.fixture
def run(swept, oracle):
    """Copy that project to the oracle's folder, and return the path of its records."""
    shutil.copytree(swept[0], oracle.folder, dirs_exist_ok=True)
    return str(oracle.folder / "run")


def tree(folder):
    return sorted((path, sorted(files)) for path, _, files in os.walk(folder))


def calls(run):
    return [(each["stage"][-1], each["arguments"].get("rate")) for each in records_in(run)]


def test_status_tells_the_calls_of_a_stage_apart(oracle, run, capsys):
    oracle.run(SWEEP % (3, [2]), stop_after=1)
    assert main(["status", run]) == 0
    shown = capsys.readouterr().out
    lines = [line.split(maxsplit=1)[1] for line in shown.splitlines() if line[2:7] == "train"]
    assert [(line[:8], line[line.index("rate=") :]) for line in lines] == [
        ("finished", "rate=1, SCALE=1"),
        ("finished", "rate=2, SCALE=1"),
        ("at step ", "rate=2, SCALE=3"),
    ]
    assert main(["status", "--json", f"file://{run}"]) == 0
    data = capsys.readouterr().out
    assert "hunter2" not in shown + data
    first = json.loads(data)["records"][0]
    of_0_2_3 = {"stage", "state", "step", "ranks", "seconds", "bytes", "path", "problem"}
    assert of_0_2_3 <= first.keys()
    assert (first["arguments"], first["differs"]) == ({"rate": "1"}, {"rate": "1", "SCALE": "1"})
    assert [each["step"] for each in first["earlier"]] == [[4], [4], [3]]


def test_drop_lists_and_asks(oracle, run, capsys, monkeypatch):
    oracle.run(SWEEP % (1, [3]), stop_after=2)
    command = ["records", "drop", run, "train"]
    before = tree(run)
    monkeypatch.setattr("sys.stdin", io.StringIO(""))
    assert main(command) == 1
    listed = capsys.readouterr().out
    assert "at step 2" in listed
    assert "rate=3" in listed
    assert "The 2 that had finished will stay" in listed
    assert tree(run) == before
    monkeypatch.setattr("sys.stdin", io.StringIO(" Y\n"))
    assert main(command) == 0
    assert calls(run) == [("train", "1"), ("train", "2"), ("report", None)]
    monkeypatch.setenv("PGLIFE_FOLDER", run)
    assert main(["records", "drop", "train", "--yes"]) == 0
    assert calls(run) == [("report", None)]
    assert not list(oracle.folder.glob("run/train*"))


def test_drop_takes_one_call_or_one_record(run, capsys):
    first, second, _ = records_in(run)
    drop = ["records", "drop", run, "train", "--yes", "--record"]
    assert main([*drop, first["name"].partition("/")[0]]) == 0
    assert "Deleted 4 records." in capsys.readouterr().out
    assert main([*drop, second["earlier"][1]["path"]]) == 0
    left, _ = records_in(run)
    assert (left["name"], [each["step"] for each in left["earlier"]]) == (
        second["name"],
        [[4], [3]],
    )


@pytest.mark.parametrize(("index", "work"), [(0, 0), (2, 1)], ids=["loop ended", "step 3"])
def test_a_rollback_repeats_only_the_later_steps(oracle, swept, run, capsys, index, work):
    kept = records_in(run)[0]["earlier"][index]
    assert main(["records", "drop", run, "train", "--after", kept["name"], "--yes"]) == 0
    assert f"Deleted {index + 1} record" in capsys.readouterr().out
    assert kept["path"] in [each["path"] for each in records_in(run)]
    found = oracle.run(BOTH)
    assert (found.results, found.work) == (swept[1], work), found


def test_after_a_rollback_other_inputs_need_an_accept(oracle, run):
    kept = records_in(run)[0]["earlier"][2]["name"]
    assert main(["records", "drop", run, "train", "--after", kept, "--yes"]) == 0
    source = SWEEP.replace("log{rate}-{SCALE}", "log{rate}-1") % (11, [1])
    assert "SCALE was 1, and is now 11" in oracle.run(source).error
    assert main(["records", "accept", run, "train"]) == 0
    ((total, log),) = oracle.run(source).results[0]
    assert (int(total), log.split()) == (16, list("0123"))  # Only the last step has the new scale.
    assert (oracle.folder / "log1-1.csv.unsaved").read_text() == "3\n"


def test_no_rollback_gives_up_good_records_for_a_damaged_one(run, capsys):
    kept = records_in(run)[0]["earlier"][2]
    with open(f"{kept['path']}/__0_0.distcp", "r+b") as file:
        file.write(b"broken")
    before = tree(run)
    assert main(["records", "drop", run, "train", "--after", kept["name"], "--yes"]) == 1
    assert "is damaged" in capsys.readouterr().err
    assert tree(run) == before


def test_prune_leaves_what_the_newest_job_has_used(oracle, run, capsys, monkeypatch):
    oracle.run(SWEEP % (1, [2]))
    before = tree(run)
    monkeypatch.setattr("sys.stdin", io.StringIO("n\n"))
    assert main(["records", "prune", run]) == 1
    listed = capsys.readouterr().out
    assert ("rate=1" in listed, "rate=2" in listed, tree(run)) == (True, False, before)
    assert main(["records", "prune", run, "--yes"]) == 0
    assert calls(run) == [("train", "2"), ("report", None)]
    assert len(records_in(run)[0]["earlier"]) == 3
    assert main(["records", "prune", run]) == 0
    assert "nothing to prune" in capsys.readouterr().out


@pytest.mark.extended
def test_prune_spares_the_stages_inside_a_skipped_one_and_the_items_of_a_map(oracle, capsys):
    source = """
        inner = pglife.stage("inner", resume="run")(lambda: work())
        pglife.stage("outer", resume="run")(lambda: inner())()
        RESULT = pglife.map(lambda item: work(), %s, name="item", resume="run")
    """
    for items in [1, 2, 3, 4], [4, 2, 1]:
        oracle.run(source % items, 2)
    assert main(["records", "prune", run := str(oracle.folder / "run"), "--yes"]) == 0
    assert "/finished  item=3\n" in capsys.readouterr().out
    assert sorted(name for name, _ in calls(run)) == ["inner", "item", "item", "item", "outer"]


SHORT_SWEEP = """
import sys, pglife
def main(then=bool):
    pglife.stage("train", resume="run")(lambda rate: 1)(3)
    then()
"""
# Each ending has its exit code, and whether the script has run to its end.
ENDINGS = {
    "main()\nraise KeyError": (1, False),
    "main(pglife.shutdown)\nraise KeyError": (1, False),
    "main()\ntry: pglife.stage('a')(lambda: 1 / 0)()\nexcept Exception: sys.exit(1)": (1, False),
    "sys.exit(main(sys.exit))": (0, False),
    "with pglife.world():\n    main()\nif main: raise SystemExit(3)\nmain()": (3, False),
    "for rate in 1, 2:\n    main()\n    if rate: raise SystemExit": (0, False),
    "main()": (0, True),
    "sys.exit(main())": (0, True),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_prune_spares_the_calls_that_a_job_may_not_have_reached(jobs, oracle, run, ending, capsys):
    code, has_ended = ENDINGS[ending]
    (oracle.folder / "short.py").write_text(SHORT_SWEEP + ending)
    assert jobs.command([sys.executable, "short.py"], cwd=oracle.folder, spares=0).wait() == code
    assert main(["records", "prune", run, "--yes"]) == 0
    spared = [] if has_ended else [("train", "1"), ("train", "2")]
    assert sorted(calls(run)) == [("report", None), *spared, ("train", "3")]
    assert ("has not called ['report'], whose records stay" in capsys.readouterr().out) == has_ended


def test_no_command_changes_the_folder_of_a_live_job_and_prune_distrusts_a_killed_one(
    jobs, run, capsys, monkeypatch
):
    def holder():
        pglife.stage("first", resume=run)(lambda: 1)()
        print("holding", flush=True)
        leaks.until(bool, "its death")

    monkeypatch.setattr("pglife._timing.timing.folder_release", 0.01)
    (job,) = jobs.start(holder, 1)
    try:
        job.await_text("holding")
        before = tree(run)
        for words in ["prune", run, "-y"], ["drop", run, "train", "-y"], ["accept", run, "train"]:
            assert main(["records", *words]) == 1
            assert f"pid {job.pid}" in capsys.readouterr().err
        assert tree(run) == before
        assert pglife.load(run, "first")["result"] == 1
    finally:
        job.signal(signal.SIGKILL)
        job.wait()
    assert main(["records", "prune", run, "--yes"]) == 1
    assert "as happens when a rank is killed" in capsys.readouterr().err
    assert len(calls(run)) == 4


@pytest.mark.parametrize(
    ("words", "error"),
    [
        ("drop RUN trian", "has no record of a stage 'trian'. Its stages are ['report', 'train']"),
        ("drop RUN", "a stage is missing"),
        ("drop train", "a folder is missing before 'train'. Set PGLIFE_FOLDER"),
        ("drop RUN/none train", "is no folder"),
        ("drop RUN train --record finished", "'finished' fits more than one record. Give one of"),
        ("drop RUN train --record report", "'report' is no record of that stage"),
        ("drop RUN train --record=", "'' is no record of that stage"),
        ("drop RUN report --after finished", "is the newest record of its call. `keep_last`"),
        ("prune RUN/..", "has no records"),
    ],
)
def test_a_mistake_is_named_and_deletes_nothing(swept, capsys, words, error):
    before = tree(swept[0])
    given = [each.replace("RUN", str(swept[0] / "run")) for each in words.split()]
    assert main(["records", *given, "--yes"]) == 1
    assert error in capsys.readouterr().err
    assert tree(swept[0]) == before


def test_accept_of_an_earlier_record_says_to_roll_back(run, capsys):
    name = records_in(run)[0]["earlier"][2]["name"]
    assert main(["records", "accept", run, "train", "--record", name]) == 1
    assert f"pglife records drop {run} train --after {name}" in capsys.readouterr().err


@pytest.mark.parametrize("number", [1, 2])
def test_the_records_of_earlier_releases_are_dropped_but_not_pruned(tmp_path, capsys, number):
    run = str(shutil.copytree(ROOT / f"tests/stored/records-{number}", tmp_path / "run"))
    assert main(["records", "prune", run, "--yes"]) == 1
    assert "no job has noted which records" in capsys.readouterr().err
    assert main(["records", "drop", run, "second", "--yes"]) == 0
    assert calls(run) == [("first", None)]


@pytest.mark.extended
def test_the_recipes_of_the_manual(jobs, capsys, monkeypatch):
    page = ROOT / "docs/records.md"
    training, *loading = snippets(page)
    # The script ends within a second, so it has to save sooner than a real one.
    often = training.replace("save_every=600, keep_last=3", "save_every=1e-6, keep_last=99")
    (jobs.folder / "train.py").write_text(often)
    monkeypatch.chdir(jobs.folder)
    epochs, losses = [], []
    for line in re.findall(r"^\$ (.*)", "".join(snippets(page, "console")), re.MULTILINE):
        program, *words = shlex.split(line)
        if program == "pglife":
            monkeypatch.setattr("sys.stdin", io.StringIO("y\n"))
            assert main(words) == 0, (line, capsys.readouterr())
            continue
        job = jobs.start(script(*words), 1, tidy=False)
        assert job.results == [None]
        epochs.append("".join(re.findall(r"^epoch (\d)", job.output, re.MULTILINE)))
        losses.append(re.findall(r"^loss (.*)", job.output, re.MULTILINE)[0])
    # These are the first run, another rate, a forced run, a rollback, more epochs, and a skip.
    step = re.findall(r"The next run goes on at step (\d)", capsys.readouterr().out)
    repeated = "012"[int(step[0]) :] if step else ""
    assert epochs == ["012", "012", "012", repeated, "34", ""]
    assert losses[0] == losses[2] == losses[3] != losses[4] == losses[5]
    assert [each["arguments"] for each in records_in("runs/7")] == [{"epochs": "5", "lr": "0.1"}]
    (jobs.folder / "load.py").write_text("\n".join(loading))
    found = runpy.run_path("load.py")
    assert found["optimizer"].state[found["model"].weight]["step"] == 5 * 4
    assert found["model"].weight.equal(found["record"]["result"]["weight"])
    assert found["model"].weight.equal(found["exported"].weight)
