"""The run's folder, and `Stage.folder`: no run goes on from the files of other inputs."""

import os
import shutil
import signal
from pathlib import Path
from types import SimpleNamespace

import fsspec
import pytest

import pglife
from pglife._cli.main import main
from tests.support.runs import SPIES, anew, records_in
from tests.support.training import caught

# This stands for a trainer, which has a loop and checkpoints of its own.
TRAINER = """
    RATE = %s

    def fit(stage):
        file = pathlib.Path(stage.folder, f"checkpoint{stage.rank}.pt")
        split = torch.rand(1).item()
        data = float(open("da" + "ta".lower()).read())
        step, total, first = torch.load(file) if file.exists() else (0, 0, split)
        for step in stage.lockstep(range(step, 6)):
            total += RATE * data * (step + 1)
            torch.save((step + 1, total, first), file)
            work()
        return total, first == split
"""
CALL = """
    RESULT = pglife.stage("train", resume="run")(lambda: fit(pglife.current()))()
"""
BLOCK = """
    with pglife.stage("train", resume="run") as stage:
        RESULT = fit(stage)
"""
DATA = {"data": "1"}
forms = pytest.mark.parametrize("form", [CALL, BLOCK], ids=["call", "block"])


def killed(oracle, source, **options):
    with pytest.raises(AssertionError, match="exit codes"):
        oracle.run(source, by=signal.SIGKILL, **options)


@forms
def test_a_later_run_goes_on_with_the_files_and_other_inputs_get_their_own(oracle, form):
    assert oracle.run(TRAINER % 1 + form, 2, files=DATA, stop_after=2).error == "Stopped"
    for rate, work in (1, 4), (2, 6), (1, 0):
        found = oracle.run(TRAINER % rate + form, 2, files=DATA)
        assert not found.error, found.error
        assert (found.results, found.work) == ([[21 * rate, True]] * 2, work), found


@pytest.mark.parametrize(
    ("rate", "data", "reason"),
    [(2, "1", "RATE was 1, and is now 2"), (1, "2", "'data' has changed")],
)
def test_unfinished_files_are_never_mixed_in_silence(oracle, rate, data, reason):
    killed(oracle, TRAINER % 1 + CALL, files=DATA, stop_after=2)
    source = TRAINER % rate + CALL
    error = oracle.run(source, files={"data": data}).error
    assert "has left files in its `stage.folder`" in error
    assert reason in error
    command = [str(oracle.folder / "run"), "train"]
    if rate == 2:
        assert main(["records", "accept", *command]) == 0
        assert oracle.run(source, files=DATA, stop_after=1).error == "Stopped"
        expected = 3 + 2 * 18, 3
    else:
        assert main(["records", "drop", *command, "--yes"]) == 0
        expected = 42, 6
    found = oracle.run(source, files={"data": data})
    assert (found.results, found.work) == ([[expected[0], True]], expected[1]), found
    # The first inputs get neither of those folders.
    assert oracle.run(TRAINER % 1 + CALL, files=DATA).results == [[21, True]]


# Only the first member asks for the folder, and it saves what both have computed.
FIRST_SAVES = """
    import torch.distributed as dist

    @pglife.stage("train", resume="run")
    def train(scale):
        stage = pglife.current()
        drawn = torch.rand(1).item()
        data = float(open("DATA".lower() + str(stage.rank)).read())
        file = None if stage.rank else pathlib.Path(%s, "checkpoint.pt")
        state = [torch.load(file) if file and file.exists() else (0, 0, set())]
        dist.broadcast_object_list(state)
        first, total, draws = state[0]
        for step in stage.lockstep(range(first, 4)):
            dist.all_gather_object(parts := [None, None], (scale * data, drawn))
            total, draws = total + parts[1][0], draws | {parts[1][1]}
            if file:
                torch.save((step + 1, total, draws), file)
                pathlib.Path("total.json").write_text(str(total))
            work()
        return total, len(draws)

    RESULT = train(%d if dist.get_rank() else 1)
"""
EACH = {"data0": "1", "data1": "1"}


def test_a_member_that_never_asks_for_the_folder_is_compared_too(oracle):
    source = FIRST_SAVES % ("stage.folder", 1)
    killed(oracle, source, size=2, files=EACH, stop_after=2)
    error = oracle.run(FIRST_SAVES % ("stage.folder", 2), 2, files=EACH).error
    assert "on rank 1, scale was 1, and is now 2" in error
    error = oracle.run(source, 2, files={**EACH, "data1": "2"}).error
    assert "on rank 1, the file 'data1' has changed" in error
    # The second member only names total.json, so it cannot tell that this is an output.
    assert oracle.run(source, 2, files=EACH, stop_after=1).error == "Stopped"
    found = oracle.run(source, 2, files=EACH)
    assert (found.results, found.work) == ([[4, 1]] * 2, 1), found


def test_so_is_one_whose_code_does_not_show_that_another_asks(oracle):
    unseen = "getattr(stage, 'folder')"
    assert oracle.run(FIRST_SAVES % (unseen, 1), 2, files=EACH, stop_after=2).error == "Stopped"
    assert "on rank 1, scale was 1" in oracle.run(FIRST_SAVES % (unseen, 2), 2, files=EACH).error
    for each in oracle.folder.glob("run/*/started/inputs-1-*"):  # A kill leaves no time for it.
        each.unlink()
    error = oracle.run(FIRST_SAVES % (unseen, 1), 2, files=EACH).error
    assert "on rank 1, its inputs are not known" in error


def test_a_folder_that_is_still_empty_holds_no_run_up(oracle):
    source = """
        RATE = %s
        with pglife.stage("train", resume="run") as stage:
            os.makedirs(stage.folder + "/logs", exist_ok=True)
            work()
            RESULT = RATE
    """
    killed(oracle, source % 1, stop_after=1)
    assert oracle.run(source % 2).results == [2]


LOOP = """
    with pglife.stage("train", resume="run") as stage:
        out, total = pathlib.Path(stage.folder), 0
        for step in stage.lockstep(range(4), keep=True):
            total += %s
            (out / f"{total}.txt").write_text("")
            work()
        RESULT = %s, sorted(os.listdir(out))
"""


def test_a_loop_keeps_its_folder_unless_the_loop_has_changed(oracle):
    oracle.run(LOOP % (1, "total"), stop_after=2)
    for step, after, work in (1, "total", 2), (1, "-total", 0), (2, "total", 4), (1, "total", 0):
        found, expected = oracle.compare(LOOP % (step, after))
        assert (found.results, found.work) == (expected.results, work), found


def test_a_later_stage_notices_new_files_at_the_same_path(oracle):
    source = """
        @pglife.stage("train", resume="run", ignore="VALUE")
        def train():
            path = pglife.current().folder + "/model.txt"
            pathlib.Path(path).write_text(VALUE)
            return path

        VALUE = "%s"
        RESULT = pglife.stage("read", resume="run")(lambda path: open(path).read())(train())
    """
    oracle.run(source % "old")
    assert main(["records", "drop", str(oracle.folder / "run"), "train", "--yes"]) == 0
    assert oracle.run(source % "new").results == ["new"]


def test_each_call_and_item_has_one_folder_on_all_ranks_and_in_all_attempts(jobs):
    def program():
        ran = []

        @pglife.stage("train", resume=True, retries=1, ignore=SPIES)
        def train(rate):
            stage = pglife.current()
            ran.append(stage.folder)
            Path(stage.folder, f"file{stage.rank}").touch()
            stage.barrier()
            assert stage.attempt == 2

        with anew(folder="runs/7") as root:
            os.chdir(os.getcwd() + "/..")
            train(1)
            train(2)
            items = pglife.map(lambda _: pglife.current().folder, "ab", resume=True)
            with pglife.stage("part", ranks=[0], resume=True) as part, pglife.stage("in") as inner:
                error = caught(lambda: inner.folder)
            return ran, items, part.folder, root.folder, str(error)

    first, second = jobs.run(program)
    assert first == second
    ran, items, part, root, error = first
    assert (ran[0], ran[2]) == (ran[1], ran[3])
    assert len({*ran, *items, part}) == 5
    assert root == str(jobs.folder / "runs/7")
    assert all(type(each) is str and each.startswith(root) for each in (*ran, *items, part))
    assert "stage 'in' has no `folder`" in error


def test_the_runs_folder_is_chosen_after_the_decorators(jobs):
    def program():
        train = pglife.stage("train", resume=True)(lambda: 1)
        error = caught(train)
        os.environ["PGLIFE_FOLDER"] = " variable "
        train()
        with pglife.world(folder="argument"):
            train()
        train()
        del os.environ["PGLIFE_FOLDER"]
        return error

    (error,) = jobs.run(program, 1)
    assert type(error) is pglife.UsageError
    assert "pglife.world(folder='runs/7') around it, or set PGLIFE_FOLDER" in str(error)
    assert [len(records_in(jobs.folder / each)) for each in ("variable", "argument")] == [2, 1]


def test_a_url_never_becomes_a_local_folder(jobs):
    def program():
        with pglife.stage("train", resume="memory://bucket/run") as stage:
            return caught(os.makedirs, stage.folder)

    (error,) = jobs.run(program, 1)
    assert "some code has taken it for a local path" in str(error)
    assert not list(jobs.folder.glob("memory*"))


PATHS = """
    @pglife.stage("train", resume="%s")
    def train(epochs):
        stage = pglife.current()
        out, weight = stage.folder, torch.zeros(1)
        for epoch in stage.lockstep(range(epochs), keep=True):
            weight += 1
            if epoch == 0:
                torch.save(weight, f"{out}/first.pt")
            with open(f"{out}/metrics.csv", "a") as file:
                file.write(str(epoch))
            work()
        torch.save(weight, f"{out}/last.pt")
        return out

    @pglife.stage("evaluate", resume="%s")
    def evaluate(out):
        work()
        weights = [torch.load(f"{out}/{name}.pt").item() for name in ("first", "last")]
        return *weights, open(f"{out}/metrics.csv").read()

    out = train(%d)
    RESULT = os.path.relpath(out).partition("/")[0], *evaluate(out)
"""


def test_the_files_go_with_a_folder_that_is_copied_or_moved(oracle):
    def run(folder, **options):
        found = oracle.run(PATHS % (folder, folder, 3), **options)
        return found.error or (found.results, found.work)

    assert run("run", stop_after=1) == "Stopped"
    shutil.copytree(oracle.folder / "run", oracle.folder / "copy")
    assert run("copy") == ([["copy", 1, 3, "012"]], 3)
    assert [each.read_text() for each in oracle.folder.glob("run/*/files/*.csv")] == ["0"]
    shutil.rmtree(oracle.folder / "run")
    (oracle.folder / "copy").rename(oracle.folder / "moved")
    assert run("moved") == ([["moved", 1, 3, "012"]], 0)
    assert pglife.load(oracle.folder / "moved", "train")["result"].startswith(
        str(oracle.folder / "moved")
    )


def test_each_kind_of_value_leads_to_a_copy_between_urls_and_paths(jobs):
    def program():
        store = fsspec.filesystem("memory")

        def train():
            stage = pglife.current()
            best = None
            for step in stage.lockstep(range(2), keep=True):
                best = best or (f"{stage.folder}/step{step}.pt", 0.5)
            return best, SimpleNamespace(paths={best[0]: [stage.folder]}), "memory://a/other"

        def run(folder):
            with anew():
                found = pglife.stage("train", resume=folder)(train)()
            assert pglife.load(folder, "train")["result"] == found
            return repr(found)

        first = run("memory://a/run")
        store.copy("/a/run", "/b/copy", recursive=True)
        store.get("/a/run", "here", recursive=True)
        shutil.copytree("here", "there")
        (finished,) = Path("there").glob("train-*/finished-*")
        shutil.rmtree(finished)  # That run takes `best` from the record of the loop.
        for copy in "memory://b/copy", os.path.abspath("here"), os.path.abspath("there"):
            assert run(copy) == first.replace("memory://a/run", copy)
        store.put("there", "/c/up", recursive=True)
        shutil.copytree("there", "moved")
        for copy in "memory://c/up", os.path.abspath("moved"):
            assert run(copy) == first.replace("memory://a/run", copy)

    job = jobs.start(program, 1, tidy=False)
    assert job.results == [None]
    assert job.output.count("is skipped") == 4


def test_a_longer_training_leaves_the_files_of_the_shorter_one(oracle):
    def run(epochs):
        found = oracle.run(PATHS % ("run", "run", epochs))
        return found.error or (found.results, found.work)

    run(2)
    assert main(["records", "accept", str(oracle.folder / "run"), "train"]) == 0
    assert run(4) == ([["run", 1, 4, "0123"]], 3)
    assert run(2) == ([["run", 1, 2, "01"]], 0)
    run(4)
    assert main(["records", "prune", str(oracle.folder / "run"), "--yes"]) == 0
    assert len(list(oracle.folder.glob("run/*/files"))) == 1
    assert run(4) == ([["run", 1, 4, "0123"]], 0)


SWEEP = """
    def trial(rate):
        stage = pglife.current()
        torch.manual_seed(0)
        file = pathlib.Path(stage.folder, "step")
        for step in stage.lockstep(range(int(file.read_text()) if file.exists() else 0, 3)):
            file.write_text(str(step + 1))
            work()
        return rate * torch.rand(1).item()

    RESULT = [pglife.stage("trial", resume=folder)(trial)(rate) for folder, rate in %s][-1]
"""


@pytest.mark.parametrize("first", [("run", 2), ("other", 1)])
def test_a_trial_that_seeds_itself_goes_on_wherever_it_stands_in_a_sweep(oracle, first):
    assert oracle.run(SWEEP % [("run", 1)], stop_after=2).error == "Stopped"
    found = oracle.run(SWEEP % [first, ("run", 1)])
    assert (found.error, found.work) == (oracle.run(SWEEP % [("run", 1)]).error, 3 + 1), found
    assert oracle.run(SWEEP % [("run", 1), first]).work == 0
