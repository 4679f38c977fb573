"""A finished stage is skipped by a later run, and never with a stale or untrained result."""

import ctypes
import json
import os
import resource
import shutil
import signal
import sys
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import pglife
from pglife import ResumeError
from pglife._cli.main import main
from pglife._timing import timing
from tests.support import leaks, pipeline
from tests.support.jobs import ROOT
from tests.support.runs import SPIES, anew, ask_to_stop, records_in, stopped
from tests.support.training import caught


def fit(module):
    model = pglife.current().ddp(module)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(torch.randn(4, 6) + dist.get_rank()).sum().backward()
    optimizer.step()
    return model


def weights(module):
    return pipeline.whole(module.state_dict())


def test_a_skip_gives_the_result_the_arguments_and_the_random_state(jobs):
    def program():
        @pglife.stage("train", resume="run", ignore=SPIES)
        def train(models, *, extra):
            print("ran")
            made = fit(pipeline.network())
            return fit(models["a"]), made, dist.get_rank(), fit(extra) and None

        torch.seed()
        given, extra = pipeline.network(), pipeline.network()
        wrapper, made, rank, _ = train({"a": given}, extra=extra)
        assert wrapper.module is given
        draws = torch.rand(()).item(), pipeline.random.random(), pipeline.np.random.rand()
        return weights(given), weights(extra), weights(made), rank, draws

    first = jobs.start(program)
    assert [each[3] for each in first.results] == [0, 1]
    second = jobs.start(program)
    assert second.results == first.results
    assert "ran" in first.output
    (line,) = second.output.splitlines()
    assert line.startswith("pglife: stage 'train' is skipped, because it finished")


MODEL = None


def through_a_global():
    global MODEL
    MODEL = pipeline.network()
    return lambda: fit(MODEL), lambda: MODEL


def into_a_global():
    def train():
        global MODEL
        MODEL = fit(pipeline.network())

    return train, lambda: MODEL.module


def through_a_closure():
    model = pipeline.network()
    return lambda: fit(model), lambda: model


def by_hand():
    model = pipeline.network()
    return lambda: model[0].weight.data.add_(1) is None, lambda: model


def through_an_attribute():
    owner = types.SimpleNamespace(model=pipeline.network())
    return types.MethodType(lambda self: fit(self.model) and None, owner), lambda: owner.model


@pytest.mark.parametrize(
    "make", [through_a_global, into_a_global, through_a_closure, by_hand, through_an_attribute]
)
def test_a_skip_trains_what_outlives_the_stage(jobs, make):
    def run():
        torch.manual_seed(0)
        function, model = make()
        with anew():
            pglife.stage("train", resume="run", ignore=SPIES)(function)()
        return weights(model())

    job = jobs.start(lambda: run() == run())
    assert job.results == [True, True]
    assert job.output.count("is skipped") == 1


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (lambda model, rows: model.double() and 1, "reshaped or cast '0.weight'"),
        (lambda model, rows: dist.get_rank() and (lambda: 1), "its result cannot be pickled"),
        (lambda model, rows: pipeline.fully_shard(nn.Linear(2, 2)).state_dict(), "a DTensor"),
    ],
)
def test_what_a_record_cannot_bring_back_costs_only_the_skip(jobs, body, text):
    def program():
        pglife.stage("a", resume="run", ignore=SPIES)(body)(pipeline.network(), torch.zeros(2))

    job = jobs.start(program, tidy="DTensor" not in text)  # torch's caches keep a mesh
    assert job.results == [None, None]
    assert job.output.count("cannot be skipped by a later run") == 1
    assert text in job.output
    assert records_in(jobs.folder / "run") == []


def test_a_global_model_that_is_only_read_does_not_prevent_the_skip(jobs):
    def run():
        torch.manual_seed(0)
        teacher, ran = nn.Linear(2, 1), []

        @pglife.stage("student", resume="run", ignore=SPIES)
        def student():
            ran.append(teacher(torch.ones(2)).sum().backward())

        with anew():
            student()
        return len(ran)

    assert jobs.run(lambda: (run(), run())) == [(1, 0)] * 2


def test_a_skip_brings_back_what_its_loop_kept(jobs):
    def run():
        state, ran = {"sum": 0}, []

        @pglife.stage("a", resume="run", ignore=SPIES)
        def first():
            for item in pglife.current().lockstep(range(4), keep={"state": state}):
                state["sum"] += item
            ran.append("a")

        with anew():
            first()
            pglife.stage("b", resume="run", ignore=SPIES)(lambda: ran.append("b"))()
        return state["sum"], ran

    assert jobs.run(lambda: (run(), run())) == [((6, ["a", "b"]), (6, []))] * 2


def calls(*rows):
    """Runs a stage for each name, argument and version. Gives the results and those that ran."""
    ran = []

    def body(value):
        ran.append(len(later))
        return os.urandom(4)

    results = later = []
    with anew():
        for name, value, version in rows:
            stage = pglife.stage(
                name, resume="run", ignore=SPIES, version=version, ranks=[0], share=True
            )
            results.append(stage(body)(value))
    return results, ran


def test_keys(jobs):
    def program():
        same = [("a", 1, None)] * 3
        first, second = calls(*same), calls(*same, same[0])
        assert len(set(first[0])) == 3
        assert second[0][:3] == first[0]
        changed = calls(same[0], ("a", 2, None), same[0])
        versioned = calls(("a", 1, {"data": "v2"}), *same[1:])
        assert calls(*same)[0] == first[0]
        return first[1], second[1], changed[1], versioned[1]

    job = jobs.start(program)
    assert job.results == [([0, 1, 2], [3], [1], [0]), ([], [], [], [])]
    for reason in ("another value of 'value'", "another version"):
        assert f"is for {reason}." in job.output


def test_all_after_a_deleted_record_runs_again(jobs):
    def program():
        rows = [(name, 0, None) for name in "abc"]
        calls(*rows)
        shutil.rmtree(next(Path("run").glob("b-*")))
        return calls(*rows)[1]

    assert jobs.run(program, 1) == [[1, 2]]


def test_a_stage_that_ran_again_in_another_part_counts_for_all(jobs):
    def run(version):
        ran = []
        with anew():
            with pglife.split("parts", {"a": [0], "b": [1]}) as s:
                own = version if s.part == "b" else 1
                pglife.stage("inner", resume="run", ignore=SPIES, version=own)(
                    lambda: ran.append("inner") or own
                )()
            pglife.stage("after", resume="run", ignore=SPIES)(lambda: ran.append("after"))()
        return ran

    both = ["inner", "after"]
    assert jobs.run(lambda: [run(1), run(1), run(2)]) == [[both, [], ["after"]], [both, [], both]]


def test_another_number_of_ranks_counts_unless_the_result_is_shared(jobs):
    def program():
        @pglife.stage("model", resume="run", share=True)
        def model():
            return fit(pipeline.network())

        own = pglife.stage("own", resume="run")(dist.get_world_size)
        return weights(model()), own()

    (first, _), _ = jobs.run(program)
    job = jobs.start(program, 3)
    assert job.results == [(first, 3)] * 3
    assert "stage 'own' runs again, because it had 2 ranks, and now has 3" in job.output


def test_a_block_never_takes_a_functions_record(jobs):
    def program():
        with anew():
            pglife.stage("a", resume="run", ignore=SPIES)(lambda: 1)()
        with anew(), pglife.stage("a", resume="run", ignore=SPIES) as s:
            return s.group is dist.group.WORLD

    assert jobs.run(program, 1) == [True]


@pytest.mark.parametrize("way", ["caught", "exit"])
def test_a_body_that_was_cut_short_has_not_finished(jobs, way):
    def program():
        @pglife.stage("train", resume="run", ignore=SPIES)
        def train():
            if way == "exit":
                return dist.get_rank() or sys.exit(0)
            ask_to_stop()
            return stopped(lambda: list(pglife.current().lockstep(range(3)))).code

        train()

    assert jobs.start(program, tidy=False).wait() == [0, 0]
    assert records_in(jobs.folder / "run") == []


def test_any_name_and_any_way_to_write_the_path(jobs):
    def program():
        ran, home = [], Path(os.environ["HOME"])
        for path in ("deep/run", Path("deep/../deep/run/"), "~/deep/run", f" {home}/deep/run\n"):
            with anew():
                for name in ("../../a", "", ".", "é\0\n/" * 200, "\udc80", "CON", "con"):
                    pglife.stage(name, resume=path, ignore=SPIES)(lambda: ran.append(1))()
        return len(ran)

    assert jobs.run(program, 1, HOME=jobs.folder) == [7]
    assert len(records_in(jobs.folder / "deep/run")) == 7
    assert [each.name for each in (jobs.folder / "deep").iterdir()] == ["run"]


def refused(folder="run", **options):
    """The error that a stage gives on this rank, before its body runs."""

    def run():
        with anew():
            pglife.stage("a", resume=folder, version=1, **options)(lambda: os._exit(9))()

    error = caught(run)
    assert type(error) is ResumeError, error
    assert pglife.caused_by(error, ResumeError)
    return error


def finish(folder="run", size=1000):
    with anew():
        return len(pglife.stage("a", resume=folder, version=1)(lambda: torch.rand(size))())


@pytest.mark.parametrize("rank", ["0", "1"])
def test_a_folder_that_is_read_only_on_one_rank(jobs, rank):
    def program():
        libc = ctypes.CDLL(None)
        os.makedirs("run", exist_ok=True)
        if libc.unshare(0x20000) or libc.mount(None, b"/", None, 0x44000, None):
            return None
        if os.environ["RANK"] == rank:
            libc.mount(b"run", b"run", None, 0x1000, None)
            libc.mount(None, b"run", None, 0x1021, None)
        return refused(ranks=[0, 1])

    for error in jobs.run(program, 3):
        if error is None:
            pytest.skip("cannot mount")
        assert "Read-only file system. Give `resume` a folder that every" in str(error)
        assert error.path == str(jobs.folder / "run")


def test_a_folder_that_one_rank_cannot_see_or_that_is_a_file(jobs, monkeypatch):
    (jobs.folder / "file").write_text("mine")
    monkeypatch.setattr(timing, "folder_visibility", 0.2)
    for unseen, file in jobs.run(lambda: (refused(f"run{os.environ['RANK']}"), refused("file"))):
        assert "rank 1 (" in str(unseen)
        assert "cannot see the stage's folder" in str(unseen)
        assert file.path == str(jobs.folder / "file")
    assert (jobs.folder / "file").read_text() == "mine"
    assert not (jobs.folder / "run1").exists()


def test_a_full_disk_fails_the_stage_and_loses_nothing(jobs):
    def run(grows):
        state, ran = {}, []
        with anew(), pglife.stage("train", resume="run", ignore=SPIES) as s:
            for item in s.lockstep(range(9), keep={"state": state}, save_every=1e-6):
                s._scope.record_store.await_record()
                ran.append(item)
                state["rows"] = torch.rand(10**6 if grows and item >= 2 and s.rank else 1)
        return ran

    def program():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, resource.RLIM_INFINITY))
        error = caught(lambda: run(True))
        return error, run(False)

    for error, ran in jobs.run(program):
        assert type(error) is ResumeError
        assert "File too large. Make room there" in str(error)
        assert Path(error.path).parent == jobs.folder / "run"
        assert ran == list(range(2, 9))


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def later(path):
    path.write_text(json.dumps({**json.loads(path.read_text()), "format": 4}))


DAMAGE = [
    ("__1_0.distcp", flip, "'__1_0.distcp' has been altered"),
    ("__0_0.distcp", lambda path: os.truncate(path, 10), "has 10 bytes and not"),
    (".metadata", Path.unlink, "'.metadata' is missing"),
    ("record.json", flip, "record.json cannot be read"),
    ("record.json", lambda path: os.truncate(path, 0), "record.json cannot be read"),
    ("record.json", Path.unlink, "record.json cannot be read"),
    ("record.json", later, "has format 4, from a later pglife"),
]


def test_a_damaged_record_is_never_used_or_deleted(jobs):
    jobs.run(finish)
    for number, (name, damage, _) in enumerate(DAMAGE):
        copy = shutil.copytree(jobs.folder / "run", jobs.folder / f"run{number}")
        damage(next(copy.glob(f"*/finished-*/{name}")))
    before = sorted(jobs.folder.glob("run*/a-*/*/*"))
    for errors in jobs.run(lambda: [refused(f"run{number}") for number in range(len(DAMAGE))]):
        for error, (_, _, text) in zip(errors, DAMAGE, strict=True):
            assert text in str(error)
            assert Path(error.path).name.startswith("finished-")
            assert repr(error.path) in str(error)
    assert sorted(jobs.folder.glob("run*/a-*/*/*")) == before != []


def test_a_live_job_holds_its_folder_and_a_killed_one_does_not(jobs, monkeypatch):
    def holder():
        pglife.stage("first", resume="run", ignore=SPIES)(lambda: 1)()
        if not os.fork():  # a worker, which outlives it
            leaks.until(Path("done").exists, "the test's end")
            os._exit(0)
        shutil.copytree("run", "backup")  # This would drop a POSIX lock.
        print("holding", flush=True)
        leaks.until(bool, "its death")

    (first,) = jobs.start(holder, 1)
    try:
        first.await_text("holding")
        monkeypatch.setattr(timing, "folder_release", 0.1)
        for error in jobs.run(refused):
            assert "another job is using" in str(error)
            assert f"pid {first.pid}" in str(error)
        assert main(["records", "drop", str(jobs.folder / "run"), "first", "--yes"]) == 1
        assert len(records_in(jobs.folder / "run")) == 1
        first.signal(signal.SIGKILL)
        first.wait()
        assert jobs.run(finish) == [1000, 1000]
    finally:
        (jobs.folder / "done").touch()


def test_status_of_a_folder(jobs, capsys):
    def program():
        pglife.stage("first\x1b", resume="run", ignore=SPIES)(lambda: 1)()
        with pglife.stage("second", resume="run", ignore=SPIES) as s:
            for epoch in s.lockstep(range(3), keep={"model": nn.Linear(500, 500)}):
                for batch in s.lockstep(range(5)):
                    if (epoch, batch) == (1, 2):
                        ask_to_stop()

    assert jobs.start(program, 1, tidy=False).wait() == [143]
    assert main(["status", folder := str(jobs.folder / "run")]) == 0
    of_records = capsys.readouterr().out.partition("\n\n1 job\n")[0]
    title, first, second = (" ".join(line.split()) for line in of_records.splitlines())
    assert title == f"{folder}: 2 records"
    assert first.startswith("first\\x1b finished 1 rank")
    assert second.startswith("second at step 1, inner step 3 1 rank")
    assert " s ago 1.1 MB second-" in second
    os.truncate(next(jobs.folder.glob("run/first*/*/.metadata")), 1)
    assert main(["status", "--json", folder]) == 0
    first, second = json.loads(capsys.readouterr().out)["records"]
    assert "is damaged" in first["problem"]
    assert (second["stage"], second["step"], second["problem"]) == (["second"], [1, 3], None)
    assert main(["status", f"{folder}/nothing"]) == 1
    assert "is no folder" in capsys.readouterr().err


@pytest.mark.parametrize("number", [1, 2, 3])
def test_records_of_each_format_still_open(jobs, number):
    shutil.copytree(ROOT / f"tests/stored/records-{number}", jobs.folder / "run")

    def program():
        from tests.stored import write_records

        return write_records.run("run", ran := [], number=number), ran

    for steps in [(1, 1), (1, 2)], []:
        assert jobs.run(program) == [
            (([[3.0, 3.0]], [[7.0]], {"rank": rank}, [0, 1, 2, 3, 4, 5], 6.0), steps)
            for rank in range(2)
        ]


def test_records_need_no_numpy(jobs):
    def program():
        torch.Tensor.numpy = None
        del sys.modules["numpy.random"]
        return finish(), finish()

    assert jobs.run(program) == [(1000, 1000)] * 2
