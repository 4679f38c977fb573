"""`pglife drill` on real processes. The script has 12 steps, and saves after every third.

So the default fault comes at step 8, and a right restart goes on with step 7.
"""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from pglife._timing import timing
from tests.support import drills, leaks
from tests.support.drills import SCRIPT, agreement, code, difference, drill, reason, training
from tests.support.jobs import ROOT, torchrun
from tests.support.manual import snippets

pytestmark = pytest.mark.no_teardown

FIRST = "body.0.weight"
PGLIFE = [sys.executable, "-m", "pglife"]
ONE_WEIGHT = """
import os, sys, time, torch
weight = torch.nn.Parameter(torch.ones(()))
optimizer = torch.optim.SGD([weight], lr=0.1)
def train(steps):
    for _ in range(steps):
        weight.grad = weight.detach().cos()
        optimizer.step()
mark = os.path.join(os.environ["PGLIFE_FOLDER"], "begun")
is_restart = os.path.exists(mark)
open(mark, "w").close()
"""


def test_a_right_script_passes(jobs):
    report = drill(jobs, *training("--folder", "{folder}", "--extras"))
    output = report.pop("output")
    assert report == {
        "format": 1,
        "outcome": "agree",
        "reason": None,
        "message": "The runs end alike. The restart went on with step 7, and repeated 2 steps.",
        "resumed_at": 7,
        "repeated": 2,
        "step": None,
        "rank": None,
        "parameter": None,
        "also_differed": [],
        "steps": 12,
        "fault": {"kind": "kill", "rank": 0, "at": 8},
    }
    assert [line for line in output.splitlines() if line.startswith("pglife: run")] == [
        "pglife: run 1: untouched",
        "pglife: run 2: with SIGKILL for rank 0 at step 8",
        "pglife: run 3: the restart, in the same folder",
    ]


@pytest.mark.parametrize(
    ("omission", "step", "causes", "words"),
    [
        ("scheduler", 8, ["learning rate"], "(0.09000000000000001 in place of 0.0478"),
        ("optimizer state", 7, ["optimizer state"], "there: the optimizer state."),
        ("random state", 7, ["random state"], "the random state (torch)."),
        ("Python's random state", 7, ["random state"], "the random state (Python)."),
        ("weights", 7, ["weights"], "the weights before the step."),
        ("sampler's epoch", 7, [], "points at the data order"),
        ("position", 7, [], "points at the data order"),
        ("one step", 7, [], "took 1 step more than were left"),
    ],
)
def test_each_usual_omission_is_found(jobs, omission, step, causes, words):
    report = drill(jobs, *training("--omit", omission))
    assert difference(report) == ("differ", step, FIRST, causes)
    assert words in report["message"]


@pytest.mark.parametrize(
    ("omission", "name"),
    [
        ("buffers", "NormedNet.body.1.running_mean"),
        ("average", "NormedNet.head.bias"),
        ("scaler", "the gradient scaler"),
    ],
)
def test_an_omission_that_leaves_the_trained_weights_alone_is_found(jobs, omission, name):
    report = drill(jobs, *training("--extras", "--omit", omission))
    assert difference(report) == ("differ", 7, name, [])
    assert report["reason"] == "untrained_state"


def test_the_verdict_is_plain_text_without_json(jobs):
    process = drills.start(jobs, "--at=11", "--", *training("--omit", "optimizer state"))
    assert process.wait() == 1
    assert process.output.splitlines()[-2:] == [
        f"The runs differ at step 10 on rank 0, first in {FIRST}.",
        "What else differed there: the optimizer state.",
    ]


@pytest.mark.extended
def test_two_optimizers_whose_scaler_skips_steps(jobs):
    # The script's sixth step ends with the rank's step 11, and its seventh overflows.
    assert agreement(drill(jobs, *training("--overflow"))) == ("agree", 13, 2)
    report = drill(jobs, *training("--overflow", "--omit", "optimizer state"))
    assert difference(report) == ("differ", 14, "head.weight", ["optimizer state"])
    report = drill(jobs, *training("--overflow", "--omit", "scaler"))
    assert report["outcome"] == "differ"
    assert "gradient scaler" in report["also_differed"]


@pytest.mark.extended
def test_ddp_on_three_ranks_rounds_alike_after_a_restart(jobs):
    assert agreement(drill(jobs, *training("--ranks=3", "--wrap=ddp"))) == ("agree", 7, 2)


@pytest.mark.extended
def test_ddp_whose_ranks_all_load_the_random_state_of_the_first(jobs):
    command = training("--ranks=2", "--wrap=ddp", "--omit", "own random state")
    report = drill(jobs, "--rank=1", *command)
    assert difference(report) == ("differ", 7, FIRST, ["random state"])
    assert "the random state (torch, Python) on rank 1." in report["message"]


@pytest.mark.extended
def test_the_guides_example_under_torchrun(jobs):
    page = ROOT / "docs/drill.md"
    (example,) = snippets(page)
    mended = example.replace('("model", "optimizer")', "parts")
    command = drills.launcher(*torchrun(2, "train.py")[1:], ranks=2)
    for text, shown in zip([example, mended], snippets(page, "text"), strict=True):
        (jobs.folder / "train.py").write_text(text)
        process = drills.start(jobs, *command, "--out", "{folder}")
        assert process.wait() == (text == example), process.output
        lines = [each for each in process.output.splitlines() if "steps so far" not in each]
        assert "\n".join(lines).endswith(shown.strip())


@pytest.mark.extended
def test_fsdp2(jobs):
    command = training("--ranks=2", "--wrap=fsdp")
    assert agreement(drill(jobs, *command)) == ("agree", 7, 2)
    report = drill(jobs, *command, "--omit", "optimizer state")
    assert difference(report) == ("differ", 7, FIRST, ["optimizer state"])


@pytest.mark.extended
def test_stages_that_pglife_resumes(jobs):
    command = training("--ranks=2", "--job=stages")
    assert agreement(drill(jobs, "--fault=term", "--at=10", *command)) == ("agree", 11, 0)
    # The second stage's records are written in the background, so the kill may come before any is
    # whole. The first stage is skipped in any case.
    report = drill(jobs, "--at=11", *command)
    if reason(report) == ("unknown", "from_step_0"):
        assert "anew from step 7" in report["message"]
    else:
        outcome, resumed_at, repeated = agreement(report)
        assert (outcome, resumed_at > 7, repeated) == ("agree", True, 12 - resumed_at)


@pytest.mark.extended
def test_a_spawned_rank_that_never_steps_is_not_missed(jobs):
    options = "--ranks=2", "--start=spawn", "--job=actor"
    report = drill(jobs, *drills.launcher(SCRIPT, *options, ranks=2))
    assert agreement(report) == ("agree", 7, 2)
    assert report["fault"]["rank"] == 1


@pytest.mark.extended
def test_a_launcher_that_restarts_the_job_is_not_run_again(jobs):
    report = drill(jobs, *training("--ranks=2", "--wrap=ddp", "--restarts=1"))
    assert agreement(report) == ("agree", 7, 2)
    assert "run 3" not in report["output"]


def test_a_script_that_saves_at_sigterm_repeats_nothing(jobs):
    report = drill(jobs, "--fault=term", *training("--ranks=2", "--wrap=ddp", "--on-term=save"))
    assert agreement(report) == ("agree", 9, 0)
    assert report["fault"] == {"kind": "term", "rank": None, "at": 8}


@pytest.mark.extended
def test_a_job_that_hangs_after_the_fault_is_ended_and_restarted(jobs, monkeypatch):
    monkeypatch.setattr(timing, "drill_grace", 0.2)
    report = drill(jobs, "--fault=term", *training("--on-term=hang"))
    assert agreement(report) == ("agree", 7, 2)
    assert "ending the job, which still runs" in report["output"]


def test_a_restart_that_fails_shows_its_error(jobs):
    report = drill(jobs, *training("--omit", "intact file"))
    assert reason(report) == ("differ", "restart_failed")
    assert "EOFError: the checkpoint is cut short" in report["output"]
    assert "os.replace" in report["message"]


# The first model takes six steps, and saves after every third. The second never saves.
TWO_MODELS = """
start = 0
if os.path.exists(mark + ".pt"):
    start, weight.data = torch.load(mark + ".pt")
for step in range(start + 1, 7):
    train(1)
    if step % 3 == 0:
        torch.save((step, weight.data), mark + ".pt")
if sys.argv[1] == "new weights":
    weight = torch.nn.Parameter(torch.zeros(()))
optimizer = torch.optim.SGD([weight], lr=0.1)
train(6)
"""


def test_a_second_model_without_checkpoints_does_not_pass(jobs):
    command = code(ONE_WEIGHT + TWO_MODELS, "new weights")
    report = drill(jobs, *command)
    assert reason(report) == ("unknown", "from_step_0")
    assert "began the interrupted optimizer anew from step 7" in report["message"]
    assert report["message"].endswith("steps 1 to 6. To try its checkpoints, drill with --at 4.")
    report = drill(jobs, "--at=4", *command)
    assert agreement(report) == ("agree", 4, 1)
    assert report["message"].endswith("steps 7 to 12. To try its checkpoints, drill with --at 10.")


@pytest.mark.parametrize("saves", ["step % 3 == 0", "step == 3"])
def test_trained_weights_in_a_new_optimizer_without_checkpoints_do_not_pass(jobs, saves):
    """It makes no difference whether the first optimizer is skipped, or resumed halfway."""
    script = ONE_WEIGHT + TWO_MODELS.replace("step % 3 == 0", saves)
    report = drill(jobs, *code(script, "same weights"))
    assert reason(report) == ("unknown", "from_step_0")
    assert "anew from step 7. So no checkpoint of its progress was tried" in report["message"]


def test_a_repeated_epoch_is_named_though_the_schedule_ends_at_a_rate_of_0(jobs):
    repeating = """
epoch = rates_used = 0
if is_restart:
    epoch, weight.data = torch.load(mark + ".pt")  # It should go on with the next epoch.
    rates_used = epoch + 1
for epoch, rate in zip(range(epoch, 3), [0.3, 0.2, 0.1, 0.0][rates_used:]):
    optimizer.param_groups[0]["lr"] = rate
    for _ in range(2):
        weight.grad = weight.detach().cos() + epoch
        optimizer.step()
    torch.save((epoch, weight.data), mark + ".pt")
"""
    report = drill(jobs, *code(ONE_WEIGHT + repeating))
    assert reason(report) == ("differ", "weights")
    assert "took 2 steps more than were left" in report["message"]
    assert "data order" not in report["message"]


def test_a_restart_that_takes_no_step_differs(jobs):
    report = drill(jobs, *code(ONE_WEIGHT + "train(0 if is_restart else 6)"))
    assert reason(report) == ("differ", "ended_early")
    assert report["step"] == 5


def test_a_restart_that_runs_past_the_end_differs(jobs):
    resuming = """
if is_restart:
    weight.data = torch.load(mark + ".pt")
else:
    train(3)
    torch.save(weight.data, mark + ".pt")
train(6 if is_restart else 3)
"""
    report = drill(jobs, *code(ONE_WEIGHT + resuming))
    assert reason(report) == ("differ", "extra_steps")
    assert "went on for 3 steps after step 6" in report["message"]


@pytest.mark.extended
def test_a_restart_that_hangs_is_ended(jobs, monkeypatch):
    monkeypatch.setattr(timing, "drill_silence", 3.0)
    monkeypatch.setattr(timing, "drill_progress", 1.0)
    report = drill(jobs, *code(ONE_WEIGHT + "time.sleep(600) if is_restart else train(6)"))
    assert reason(report) == ("unknown", "restart_hung")
    assert "steps so far: 0 (a whole run has 6)" in report["output"]


# Only the first run finds no file here. Its later steps differ from those of any other.
DRIFTING = """
is_first = not os.path.exists("ran")
open("ran", "w").close()
train(5)
optimizer.param_groups[0]["lr"] = 0.2 if is_first else 0.3
train(1)
"""
UNSTEADY_BUFFER = """
module = torch.nn.Module()
module.register_buffer("clock", torch.zeros((), dtype=torch.float64))
if is_restart:
    weight.data = torch.load(mark + ".pt")
for step in range(3 * is_restart, 6):
    module.clock.fill_(time.time())
    train(1)
    if step == 2:
        torch.save(weight.data, mark + ".pt")
"""
CANNOT_TELL = {
    "unsteady buffer": ("not_repeatable", code(ONE_WEIGHT + UNSTEADY_BUFFER)),
    "unseeded": ("not_repeatable", training("--omit", "seed")),
    "differing late": ("not_repeatable", code(ONE_WEIGHT + DRIFTING)),
    "no optimizer": ("no_steps", ["true"]),
    "no change": ("no_steps", code(ONE_WEIGHT + "optimizer.step()")),
    "failing": ("command_failed", ["false", "--at=3"]),
    "late step": ("never_fired", ["--at=13", *training()]),
    "no such rank": ("never_fired", ["--rank=1", *training()]),
    "no loading": ("from_step_0", training("--omit", "loading")),
    "before a save": ("from_step_0", ["--at=2", *training()]),
    "own folder": ("state_elsewhere", training("--folder", ".")),
    "ignoring": ("not_interrupted", ["--fault=term", *training("--on-term=ignore")]),
}
ADVICE = {
    "no optimizer": "the last checkpoint of an earlier run",
    "failing": "the command was given --at. The drill's own options go before it.",
    "no loading": "The drill's folder held 'rank0.pt'.",
    "before a save": "The drill's folder was still empty.",
}


@pytest.mark.parametrize("case", CANNOT_TELL)
def test_it_says_when_it_cannot_tell(jobs, case):
    expected, words = CANNOT_TELL[case]
    report = drill(jobs, *words)
    assert reason(report) == ("unknown", expected)
    assert ADVICE.get(case, "cannot tell") in report["output"]


def test_a_rank_that_it_cannot_see_is_named(jobs):
    """Rank 1 runs outside the drill, as it would on another host."""
    join = "import torch.distributed as dist\n"
    join += "dist.init_process_group('gloo', {!r}, rank={}, world_size=2)\n"
    store = (jobs.folder / "store").as_uri()
    end = "dist.barrier(); dist.destroy_process_group()"
    outside = [sys.executable, "-c", join.format(store, 1) + end]
    other = jobs.command(outside, spares=0, GLOO_SOCKET_IFNAME="lo")
    report = drill(jobs, *code(join.format(store, 0) + ONE_WEIGHT + "train(3)\n" + end), RANK=0)
    assert reason(report) == ("unknown", "unseen_ranks")
    assert "nothing of rank 1 of 2" in report["message"]
    assert other.wait() == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_drill_leaves_no_process_or_folder(jobs, number):
    # One child has lost its parent and its session, and one ignores SIGTERM and has no variables.
    shell = """
        (setsid sleep 600 & echo $! >> pids)
        trap '' TERM; env -i sleep 600 & echo $! $$ >> pids
        touch "$PGLIFE_FOLDER/checkpoint" ready; wait
    """
    process = drills.start(jobs, "bash", "-c", shell, spares=0)
    leaks.until((jobs.folder / "ready").exists, "the command to start")
    process.signal(number)
    assert process.wait() == 128 + number, process.output
    pids = (jobs.folder / "pids").read_text().split()
    assert [leaks.is_alive(pid) for pid in pids] == [False] * 3
    assert not drills.leftovers(jobs)


def test_a_drill_that_is_killed_leaves_no_process_or_folder(jobs):
    shell = "setsid sleep 600 & echo $! $$ > pids; touch ready; wait"
    process = drills.start(jobs, "bash", "-c", shell, spares=0)
    leaks.until((jobs.folder / "ready").exists, "the command to start")
    os.killpg(process.pid, signal.SIGKILL)
    assert process.wait() == -signal.SIGKILL
    leaks.until(lambda: not drills.leftovers(jobs), "the folder to be deleted")
    pids = (jobs.folder / "pids").read_text().split()
    assert [leaks.is_alive(pid) for pid in pids] == [False] * 2


def test_the_users_folders_and_processes_are_left_alone(jobs):
    """The job links to the folder that `PGLIFE_FOLDER` has named, and leaves a process behind."""
    own = jobs.folder / "tmp/own"
    own.mkdir(parents=True)
    (own / "data").write_text("precious")
    bystander = jobs.command(["sleep", "600"])
    script = f"""
import subprocess
print(subprocess.Popen(["sleep", "600"]).pid, file=open("pids", "a"), flush=True)
if is_restart:
    weight.data = torch.load(mark + ".pt")
else:
    assert os.listdir(os.environ["PGLIFE_FOLDER"]) == ["begun"]
    os.symlink({str(own)!r}, mark + ".link")
    train(3)
    torch.save(weight.data, mark + ".pt")
train(3)
"""
    report = drill(jobs, *code(ONE_WEIGHT + script), PGLIFE_FOLDER=own)
    assert agreement(report) == ("agree", 4, 1)
    assert {each.name: each.read_text() for each in own.iterdir()} == {"data": "precious"}
    pids = (jobs.folder / "pids").read_text().split()
    assert [leaks.is_alive(pid) for pid in pids] == [False] * 3
    assert not bystander.ended()
    bystander.signal(signal.SIGKILL)
    bystander.wait()


def pglife(*words, **options):
    return subprocess.run([*PGLIFE, *words], capture_output=True, text=True, timeout=60, **options)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "pglife drill: error: drill needs a command"),
        (["--at=0", "true"], "'0' is no whole number from 1 up"),
        (["--rank=-1", "true"], "'-1' is no whole number from 0 up"),
        (["--fault=stop", "true"], "invalid choice: 'stop'"),
        (["--ranks=2", "true"], "pglife drill: error: unrecognized arguments: --ranks=2"),
        (["A=1", "true"], "Put variables before `pglife drill`"),
    ],
)
def test_bad_arguments_are_refused(words, message):
    result = pglife("drill", *words, cwd=ROOT)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr


def test_the_cause_of_a_crash_is_shown_before_its_long_stacks():
    result = pglife("drill", "sh", "-c", "echo the cause; seq 150; exit 1", cwd=ROOT)
    assert "last output:\nthe cause\n1\n" in result.stderr


def test_the_command_keeps_its_own_options_and_stdout_has_only_the_json(tmp_path):
    echo = ["sh", "-c", 'echo "$@"; test "$5" = "--out=$PGLIFE_FOLDER" && exit 7', "sh"]
    words = ["--json", "--", "--at", "-h", "--out={folder}"]
    result = pglife("drill", "--json", *echo, *words, cwd=ROOT)
    assert "exited with code 7" in json.loads(result.stdout)["message"]
    assert "\n--json -- --at -h --out=/" in result.stderr


@pytest.mark.extended
def test_new_interpreters_under_pglife_run_and_torchrun_with_the_users_sitecustomize(jobs):
    """torchrun restarts the rank by itself."""
    shutil.copytree(ROOT / "tests/support/site", jobs.folder / "site")
    own = (ROOT / "tests/support/site/sitecustomize.py").read_text()
    (jobs.folder / "site/sitecustomize.py").write_text(f"{own}\nsys.is_customised = True\n")
    (jobs.folder / "train.py").write_text(
        "import sys, torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "import pglife\n"
        "assert sys.is_customised and pglife.current().size == 1\n"
        f"sys.path.append({str(SCRIPT.parent)!r})\n"
        "import drilled\n"
        "drilled.train(drilled.parse(), 0, 1)\n"
    )
    command = torchrun(1, "--max-restarts=1", "train.py", "--wrap=ddp")
    search_path = os.pathsep.join([str(ROOT), str(jobs.folder / "site")])
    report = drill(jobs, *PGLIFE, "run", *command, spares=0, PYTHONPATH=search_path, seconds=280)
    assert agreement(report) == ("agree", 7, 2)
    assert "the launcher has restarted the job by itself" in report["output"]
