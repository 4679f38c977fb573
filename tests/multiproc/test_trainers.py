"""A trainer with `StopTogether` that is stopped or killed ends as one that never was.

The oracle is the same trainer without the callback. Most tests run several jobs' worth of training
in one pair of ranks, each in a world of its own, since a new rank costs more than a training.
"""

import functools
import importlib
import multiprocessing
import os
import pickle
import runpy
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook

import pglife
from tests.multiproc.test_libraries import require
from tests.support import leaks, runs, training
from tests.support.jobs import ROOT
from tests.support.manual import snippets
from tests.support.oracle import as_a_librarys

pytestmark = [
    pytest.mark.extended,
    pytest.mark.libraries,
    pytest.mark.no_teardown,
    pytest.mark.xdist_group("trainers"),
]
USR1, TERM = 128 + signal.SIGUSR1, 128 + signal.SIGTERM
BEST = {
    "load_best_model_at_end": True,
    "metric_for_best_model": "loss",
    "save_total_limit": 1,
    "learning_rate": 1.0,
    "lr_scheduler_type": "constant",
}


@pytest.fixture(autouse=True)
def installed():
    require("transformers")
    require("lightning")


def support():
    return importlib.import_module("tests.support.trainers")


def stop_and_resume(library, name, events, **options):
    """Stop a training at each event in turn. Return the step from which each later job goes on."""
    trainers = support()
    train = getattr(trainers, library)
    expected, _ = trainers.job(train, f"{name}-plain", is_plain=True, **options)
    firsts = []

    def spy_for(event):
        steps = []
        firsts.append(steps)
        send = trainers.signal_at(*event)

        def spy(*now):
            if now[0] == "step" and not steps:
                steps.append(now[1])
            send(*now)

        return spy

    for event in events:
        assert trainers.job(train, name, spy_for(event), **options) == USR1, (name, event)
    state, _ = trainers.job(train, name, spy_for(["never"]), **options)
    assert state == expected, name
    return [steps[0] if steps else None for steps in firsts[1:]]


def steps(*numbers):
    return [("step", number) for number in numbers]


def test_hugging_face_goes_on_exactly_from_each_kind_of_step(jobs):
    def program():
        run = functools.partial(stop_and_resume, "hugging_face")
        each_second = {"eval_strategy": "steps", "eval_steps": 2}
        assert run("usual", [("before",), *steps(1, 3, 5)]) == [1, 2, 4, 6]
        assert run("model", steps(2), save_only_model=True) == [3]
        by_epoch = {"eval_strategy": "epoch", "save_strategy": "epoch", **BEST}
        assert run("epochs", [*steps(2, 3), ("evaluation", 6)], **by_epoch) == [3, 4, 8]
        # Step 2 is evaluated and not saved, so a checkpoint of it would compete for the best.
        by_steps = {"save_strategy": "steps", "save_steps": 4, **each_second, **BEST}
        assert run("steps", steps(2, 4), **by_steps) == [4, 5]
        assert run("best", steps(4), save_strategy="best", **each_second, **BEST) == [6]
        # Step 3 is due to be saved before its epoch is evaluated.
        mixed = {"eval_strategy": "epoch", "save_strategy": "steps", "save_steps": 3}
        assert run("mixed", steps(3), restore_callback_states_from_checkpoint=True, **mixed) == [4]

    jobs.run(program)


def test_lightning_goes_on_exactly_from_each_kind_of_step(jobs):
    def program():
        import pytorch_lightning

        trainers = support()
        run = functools.partial(stop_and_resume, "with_lightning")
        events = [("before",), *steps(1, 2), ("evaluation", 3), *steps(5)]
        assert run("usual", events) == [1, 2, 3, 4, 6]
        assert run("steps", steps(3, 4), max_steps=8, max_epochs=None) == [4, 5]
        assert run("often", [("evaluation", 2)], val_check_interval=2, pl=pytorch_lightning) == [3]
        with_workers = functools.partial(trainers.shuffled, num_workers=1)
        assert run("workers", steps(1, 4), loader=with_workers, max_epochs=2) == [2, 5]
        assert run("stateful", steps(4), loader=trainers.stateful) == [5]
        stream = functools.partial(torch.utils.data.DataLoader, trainers.Stream(), trainers.BATCH)
        assert run("stream", steps(1, 5), loader=stream) == [2, 6]
        saves = {"save_last": True, "save_on_exception": True}
        assert run("exception", steps(4), saves=saves) == [5]

    job = jobs.start(program, tidy=False)
    assert job.results == [None, None]
    assert "not resumable" not in job.output


def test_hugging_face_goes_on_exactly_with_data_and_callbacks_that_have_a_state(jobs):
    def program():
        from transformers import EarlyStoppingCallback

        trainers = support()
        run = functools.partial(stop_and_resume, "hugging_face")
        noisy = {"data": trainers.noisy}
        assert run("noisy", steps(1, 5), **noisy) == [2, 6]
        workers = {"dataloader_num_workers": 1, "max_steps": 6, **noisy}
        assert run("workers", steps(2), **workers) == [3]
        assert not multiprocessing.active_children()
        lasting = {"dataloader_persistent_workers": True, "eval_strategy": "epoch", **workers}
        assert run("lasting", steps(3, 4), **lasting) == [4, 5]
        assert run("stream", steps(3, 5), data=trainers.Drawing) == [4, 6]
        patient = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
        patient["others"] = lambda: [EarlyStoppingCallback(3, early_stopping_threshold=100.0)]
        patient |= {"save_strategy": "steps", "save_steps": 1}
        assert run("patient", steps(2), **patient) == [3]
        # This is a job that was killed after its early stop.
        again, _ = trainers.job(trainers.hugging_face, "patient", **patient)
        assert again == trainers.job(trainers.hugging_face, "p", is_plain=True, **patient)[0]

    jobs.run(program, tidy=False)


def test_lightning_goes_on_exactly_with_data_and_hooks_that_have_a_state(jobs):
    def program():
        trainers = support()
        run = functools.partial(stop_and_resume, "with_lightning")

        def own():
            generator = torch.Generator().manual_seed(0)
            return trainers.shuffled(generator=generator, num_workers=1, persistent_workers=True)

        def stream():
            return torch.utils.data.DataLoader(trainers.Drawing(10), trainers.BATCH)

        assert run("own", steps(3, 4), loader=own) == [4, 5]
        assert run("stream", steps(1, 5), loader=stream) == [2, 6]
        assert run("ahead", steps(1, 4), loader=trainers.Resumable) == [2, 5]
        hooks = {"mixin": trainers.Hooks, "strategy": "ddp_find_unused_parameters_true"}
        assert run("hooks", steps(2, 4, 7), **hooks) == [3, 5, 8]
        assert run("manual", steps(2, 3), mixin=trainers.Manual, accumulate_grad_batches=1) == [
            3,
            4,
        ]
        for mixin in trainers.Counted, trainers.SkippingByItself:
            assert run(mixin.__name__, steps(1), mixin=mixin, loader=lambda: None, max_epochs=1)
        reloading = {"mixin": trainers.Reloading, "reload_dataloaders_every_n_epochs": 2}
        assert run("reloading", steps(4), loader=lambda: None, **reloading) == [5]

    jobs.run(program, tidy=False)


def test_a_trainer_goes_on_with_what_it_had_changed_in_the_users_own_objects(jobs):
    def program():
        trainers = support()
        own = {
            "data": trainers.Curriculum,
            "others": lambda: [
                trainers.AveragingInHuggingFace(),
                trainers.Lazy(),
                trainers.SharingInHuggingFace(),
            ],
        }
        assert stop_and_resume("hugging_face", "hf", steps(3, 5), **own) == [4, 6]
        assert stop_and_resume("with_closures", "closures", steps(3, 5)) == [4, 6]
        # This is a job that was killed after its last checkpoint.
        run = functools.partial(trainers.job, trainers.hugging_face, "over", max_steps=2, **own)
        assert run(save_strategy="steps")[0] == run()[0]
        own = {
            "loader": lambda: torch.utils.data.DataLoader(trainers.Curriculum(), trainers.BATCH),
            "others": lambda: [trainers.AveragingInLightning(), trainers.SharingInLightning()],
            "mixin": trainers.Gathering,
        }
        assert stop_and_resume("with_lightning", "pl", steps(1, 3), **own) == [2, 4]
        own["loader"] = lambda: torch.utils.data.DataLoader(trainers.Skipping(), trainers.BATCH)
        assert stop_and_resume("with_lightning", "stream", steps(2), max_epochs=1, **own) == [3]
        run = functools.partial(trainers.job, trainers.with_lightning, mixin=trainers.Iterating)
        assert run("iterator", trainers.signal_at("step", 2)) == USR1
        with pytest.raises(pglife.ResumeError, match=r"Module\.factors is an iterator"):
            run("iterator")

    jobs.run(program, tidy=False)
    saved = [*jobs.folder.glob("hf/*/pglife_*"), *jobs.folder.glob("pl/*.ckpt")]
    assert 0 < max(each.stat().st_size for each in saved) < 2**20  # The cache is not there.


def test_after_a_kill_a_trainer_does_what_was_to_follow_its_last_checkpoint(jobs):
    class Killed(Exception):
        """This ends a job without a save, as a kill does."""

    def after_kill(train, name, step, **options):
        trainers = support()

        def spy(*event):
            if event == ("step", step):
                raise Killed

        expected, _ = trainers.job(train, f"{name}-plain", is_plain=True, **options)
        with pytest.raises((Killed, pglife.StageError)):
            trainers.job(train, name, spy, **options)
        state, taken = trainers.job(train, name, **options)
        assert state == expected, name
        return taken[0]

    def program():
        from lightning.pytorch.callbacks import EarlyStopping

        trainers = support()
        run = functools.partial(after_kill, trainers.with_lightning)
        assert run("epoch", 7, saves={"save_last": True}) == 7
        assert run("batch", 7, saves={"save_last": True, "every_n_train_steps": 3}) == 7
        assert run("validation", 6, saves={"save_last": True}, val_check_interval=2) == 6
        # This is a job that was killed after its early stop.
        patient = {"saves": {"save_last": True}, "others": lambda: [EarlyStopping("score", 0, 1)]}
        first, _ = trainers.job(trainers.with_lightning, "patient", **patient)
        assert trainers.job(trainers.with_lightning, "patient", **patient) == (first, [])
        run = functools.partial(after_kill, trainers.hugging_face)
        saves = {"save_strategy": "steps", "save_steps": 3}
        assert run("evaluated", 5, eval_strategy="epoch", **saves) == 4
        with pytest.raises(pglife.ResumeError, match="holds no state of the optimizer"):
            run("model", 5, save_only_model=True, **saves)

    jobs.run(program, tidy=False)


@pytest.mark.parametrize("library", ["hugging_face", "with_lightning"])
def test_a_trainer_that_its_own_time_limit_has_ended_goes_on_exactly(jobs, library):
    def program():
        trainers = support()
        train = getattr(trainers, library)
        options = {} if library == "hugging_face" else {"saves": {"save_last": True}}
        expected, _ = trainers.job(train, "plain", is_plain=True, **options)
        found = [trainers.job_with_a_time_limit(train, step) for step in (4, 100, 100)]
        assert [state == expected for state, _ in found] == [False, True, True]
        return [steps[0] for _, steps in found]

    # The last run is skipped, and so gives the second one's steps.
    assert jobs.run(program, tidy=False) == [[1, 5, 5]] * 2


@pytest.mark.parametrize("library", ["hugging_face", "with_lightning"])
def test_a_trainer_that_has_ended_early_is_finished_unless_its_time_was_up(jobs, library):
    def program():
        trainers = support()
        train = getattr(trainers, library)
        return [trainers.job_that_converges_in_time(train, e) for e in (3600, 3600, 0, 0)]

    assert jobs.run(program, tidy=False) == [[True, False, True, True]] * 2


def test_a_signal_in_the_last_step_lets_the_trainer_finish_and_saves_its_work(jobs):
    def program():
        trainers = support()
        for train, last in ((trainers.hugging_face, 8), (trainers.with_lightning, 9)):
            folder = train.__name__
            expected, _ = trainers.job(train, f"{folder}-plain", is_plain=True)
            with runs.anew():
                stage = pglife.stage("train", stop_on="SIGUSR1")
                state, _ = stage(train)(folder, trainers.signal_at("step", last))
                assert runs.stopped(pglife.stage("next")(lambda: None)).code == USR1
            again, taken = trainers.job(train, folder)
            assert state == again == expected
            assert last not in taken

    jobs.run(program)


def test_a_trainer_that_ends_early_by_itself_is_not_made_to_go_on(jobs):
    def program():
        trainers = support()
        send = trainers.signal_at("step", 2)
        for train in (trainers.hugging_face, trainers.with_lightning):
            _, taken = trainers.job(train, train.__name__, send, ends_at=2)
            assert taken == [1, 2]

    jobs.run(program)


def test_sigterm_waits_for_a_step_that_outlasts_grace(jobs):
    def program():
        trainers = support()
        send = trainers.signal_at("step", 2, number=signal.SIGTERM)

        def spy(*event):
            send(*event)
            if event == ("step", 2):
                time.sleep(1.5)

        for train in (trainers.hugging_face, trainers.with_lightning):
            with pytest.raises(pglife.Stopped) as caught, runs.anew(grace=1):
                pglife.stage("train", stop_on="SIGTERM")(train)("run", spy)
            assert caught.value.code == TERM

    jobs.run(program)
    assert sorted(os.listdir(jobs.folder / "run")) == ["checkpoint-2", "last-stopped.ckpt"]


def die_in(path):
    """Leave the first half of the file, as a kill while it is written does."""
    os.truncate(path, os.path.getsize(path) // 2)
    os.kill(os.getpid(), signal.SIGKILL)


def test_hugging_face_never_resumes_from_half_a_checkpoint(jobs):
    # Each folder has the file in which a rank dies, and the trainer's `save_total_limit`.
    cases = {"a": ("optimizer.pt", 1), "b": ("rng_state_1.pth", 1)}

    def train(folder):
        saves = {"save_strategy": "steps", "save_steps": 2, "save_total_limit": cases[folder][1]}
        return support().job(support().hugging_face, folder, **saves)

    def killed(folder):
        file, _ = cases[folder]
        save = torch.save

        def save_and_die(value, path, *args, **kwargs):
            save(value, path, *args, **kwargs)
            if str(path) == f"{folder}/checkpoint-4/{file}":
                if dist.get_rank():
                    first = Path(folder, "checkpoint-4/rng_state_0.pth")
                    leaks.until(first.exists, "the first rank's save", 60)
                    time.sleep(0.3)  # Left alone, that rank would now delete the checkpoint before.
                die_in(path)

        torch.save = save_and_die
        train(folder)

    def resumed():
        expected, _ = support().job(support().hugging_face, "plain", is_plain=True)
        return [(state == expected, taken[0]) for state, taken in map(train, cases)]

    for folder in cases:
        assert -signal.SIGKILL in jobs.start(functools.partial(killed, folder), tidy=False).wait()
    job = jobs.start(resumed)
    assert job.results == [[(True, 3), (True, 3)]] * 2
    assert job.output.count("half written") == 2
    assert not list(jobs.folder.glob("*/unfinished-*"))


def test_lightning_keeps_its_checkpoint_through_a_kill_during_the_next(jobs):
    options = {"saves": {"save_last": True, "save_top_k": 1}}

    def killed():
        move = shutil.move
        moves = []

        def copy_and_die(source, target):
            """Lightning moves each file out of the temporary folder, which can be a copy."""
            move(source, target)
            if os.path.dirname(source) == tempfile.gettempdir():
                moves.append(target)
                if len(moves) == 4:  # Each epoch writes its own file, and then last.ckpt.
                    die_in(target)

        shutil.move = copy_and_die
        support().job(support().with_lightning, "run", **options)

    def resumed():
        trainers = support()
        state, taken = trainers.job(trainers.with_lightning, "run", **options)
        expected, _ = trainers.job(trainers.with_lightning, "plain", is_plain=True, **options)
        return state == expected, taken[0]

    assert -signal.SIGKILL in jobs.start(killed, tidy=False).wait()
    assert jobs.run(resumed) == [(True, 4)] * 2
    assert not list(jobs.folder.glob("run/.unfinished-*"))


@pytest.mark.parametrize("recipe", [0, 1], ids=["hugging_face", "lightning"])
def test_the_manuals_recipe_is_stopped_and_killed_and_then_skipped(jobs, recipe):
    source = snippets(ROOT / "docs/trainers.md")[recipe]
    scripts = {"slow": jobs.folder / "slow.py", "fast": jobs.folder / "fast.py"}
    scripts["slow"].write_text(source)
    scripts["fast"].write_text(source.replace("1e-3", "1e-2"))

    def run(name, number=None, at=None):
        """Return the weights and the count of steps. Rank 1 gets the signal at that step."""
        taken = []

        def count(*_):
            taken.append(None)
            if len(taken) == at and dist.get_rank() == 1:
                os.kill(os.getpid(), number)

        with register_optimizer_step_post_hook(as_a_librarys(count)), runs.anew():
            model = runpy.run_path(str(scripts[name]), run_name="__main__")["model"]
        return training.weights(model), len(taken)

    def finish():
        found = [run("slow"), run("fast")]
        os.makedirs("empty", exist_ok=True)
        os.chdir("empty")
        return found, run("slow")[0], run("fast")[0]

    stopped = jobs.start(lambda: run("slow", signal.SIGTERM, at=3), tidy=False)
    assert stopped.wait() == [TERM, TERM], stopped.output
    killed = jobs.start(lambda: run("slow", signal.SIGKILL, at=2), tidy=False)
    assert killed.wait() == [1, -signal.SIGKILL], killed.output
    (found, slow, fast), _ = jobs.run(finish, tidy=False)
    assert found == [(slow, 2), (fast, 6)]
    assert jobs.run(lambda: run("slow"), tidy=False) == [(slow, 0)] * 2


def test_lightning_still_requeues_its_slurm_job_once_it_has_saved(jobs):
    scontrol = jobs.folder / "bin/scontrol"
    scontrol.parent.mkdir()
    scontrol.write_text('#!/bin/sh\necho "$@" run/last-* >> requests\n')
    scontrol.chmod(0o755)

    def train(folder, spy):
        from lightning.pytorch.plugins.environments import SLURMEnvironment

        rank = os.environ["RANK"]
        os.environ.update(SLURM_JOB_ID="7", SLURM_PROCID=rank, SLURM_LOCALID=rank)
        os.environ.update(SLURM_NODEID="0", SLURM_NTASKS="2", SLURM_NTASKS_PER_NODE="2")
        os.environ["PATH"] = str(scontrol.parent)
        support().with_lightning(folder, spy, plugins=[SLURMEnvironment()])

    def program():
        return support().job(train, "run", support().signal_at("step", 2))

    assert jobs.run(program, tidy=False) == [USR1, USR1]
    assert (jobs.folder / "requests").read_text() == "requeue 7 run/last-stopped.ckpt\n"


def test_misuse_is_an_error_that_says_what_to_do(jobs):
    def program():
        trainers = support()
        hugging_face, with_lightning = trainers.hugging_face, trainers.with_lightning

        def refusal(train, folder="run", **options):
            with pytest.raises(pglife.UsageError) as caught:
                train(folder, **options)
            return str(caught.value)

        with pglife.world(), pglife.stage("train"):
            assert "output_dir is a URL (s3://...)" in refusal(hugging_face, "s3://bucket/run")
            assert "Leave that option out" in refusal(hugging_face, enable_jit_checkpoint=True)
            alone = {"strategy": "auto", "devices": 1}
            assert "a trainer of 1 ranks, but stage 'train' has 2" in refusal(
                with_lightning, **alone
            )
        with pytest.raises(pglife.UsageError, match="outside a stage"):
            trainers.for_lightning.StopTogether().setup(trainers.lightning.Trainer(), None, "fit")
        pickle.dumps(
            [trainers.for_lightning.StopTogether(), trainers.for_transformers.StopTogether()]
        )

    jobs.run(program)


def test_a_missing_library_is_named(jobs):
    def program():
        messages = []
        sys.modules.update(dict.fromkeys(["transformers", "lightning", "pytorch_lightning"]))
        for name in ("transformers", "lightning"):
            del sys.modules[f"pglife.integrations.{name}"]
            with pytest.raises(ModuleNotFoundError) as caught:
                importlib.import_module(f"pglife.integrations.{name}")
            messages.append(f"pip install {name}" in str(caught.value))
        return messages

    assert jobs.rank(program, tidy=False).result == [True, True]
