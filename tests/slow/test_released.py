"""The examples and the manual's snippets of earlier releases still run, unchanged."""

import re
import subprocess
import sys

import pytest

import pglife
from tests.support import workloads
from tests.support.jobs import ROOT, script
from tests.support.manual import snippets

COMMITS = {"0.1.1": "7fa6d02", "0.2.3": "0237bec"}
FIRST_PAGES = "failures", "inspecting", "launching", "migrating", "quickstart", "stages", "testing"
LATER_PAGES = "resuming", "teams"
NOT_ALONE = "# Hangs", "# ray", "# submitit"  # These snippets hang on purpose, or need an engine.


def released(jobs, release, name):
    command = ["git", "show", f"{COMMITS[release]}:{name}"]
    path = jobs.folder / name.rpartition("/")[2]
    path.write_bytes(subprocess.check_output(command, cwd=ROOT, timeout=60))
    return path


@pytest.mark.parametrize(
    ("release", "name"),
    [
        *((release, "README.md") for release in COMMITS),
        *((release, f"docs/{page}.md") for release in COMMITS for page in FIRST_PAGES),
        *(("0.2.3", f"docs/{page}.md") for page in LATER_PAGES),
    ],
)
def test_the_snippets_of_a_page(jobs, release, name):
    every = snippets(released(jobs, release, name))
    found = [each for each in every if not any(mark in each for mark in NOT_ALONE)]
    assert found
    (path := jobs.folder / "test_page.py").write_text("\n".join(found))
    if "import optuna" in path.read_text():
        pytest.importorskip("optuna")
    if name == "docs/testing.md":
        assert "3 passed" in jobs.output_of([sys.executable, "-m", "pytest"], seconds=200)
    elif name == "docs/launching.md":
        assert jobs.output_of([sys.executable, path]) == ""
    else:
        assert jobs.run(script(path), tidy=False, GLOO_SOCKET_IFNAME="lo") == [None, None]


@pytest.mark.parametrize(
    ("release", "command", "size", "says"),
    [
        ("0.1.1", "distil.py", 2, "held-out accuracy 9"),
        ("0.1.1", "trials.py", 2, "loss"),
        ("0.2.3", "distil.py run", 2, "held-out accuracy 9"),
        ("0.2.3", "trials.py", 4, "two trials at a time"),
        ("0.2.3", "cross_validate.py run", 2, "over 5 folds: 9"),
        ("0.2.3", "actor_learner.py", 4, "steps at first, and then"),
    ],
)
def test_an_example(jobs, release, command, size, says):
    name, *arguments = command.split()
    path = released(jobs, release, f"examples/{name}")
    job = jobs.start(script(path, *arguments), size, tidy=False)
    assert job.results == [None] * size
    assert says in job.output


def test_the_example_that_fine_tunes(jobs):
    pytest.importorskip("transformers")
    path = released(jobs, "0.2.3", "examples/finetune.py")

    def program():
        pglife.stage("build", ranks=[0])(workloads.save_tiny_model)()
        script(path, "--model=tiny")()

    job = jobs.start(program, tidy=False)
    assert job.wait(200) == [0, 0], job.output


@pytest.mark.parametrize(
    "name",
    [
        "lone_validation",
        "one_rank_raises",
        "rank_zero_collective",
        "uneven_batches",
        "unused_parameters",
    ],
)
def test_an_example_of_a_mistake_gets_one_report(jobs, name):
    path = released(jobs, "0.2.3", f"examples/hangs/{name}.py")
    job = jobs.start(lambda: pglife.protect() or script(path)(), 3, tidy=False)
    assert job.wait() == [1, 1, 1]
    assert len(re.findall(r"=== pglife =+\n", job.output)) == 1
