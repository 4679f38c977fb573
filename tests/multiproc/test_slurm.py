"""Jobs under a real SLURM, whose two nodes share this host. One cluster runs them all."""

import json
import signal
import sys

import pytest

from tests.support.jobs import NO_GPUS, PROGRAMS, Jobs
from tests.support.launchers import beside_slurm

pytestmark = [pytest.mark.extended, pytest.mark.xdist_group("slurm")]


@pytest.fixture(scope="module")
def folder(zygote, tmp_path_factory):
    with Jobs(zygote, tmp_path_factory.mktemp("slurm")) as jobs:
        jobs.variables.update(NO_GPUS)
        jobs.has_quick_exits = True
        print(jobs.output_of([*beside_slurm(), sys.executable, PROGRAMS / "slurm_jobs.py"], 280))
    return jobs.folder


def notes(folder, name, *facts):
    found = map(json.loads, (folder / f"{name}.jsonl").read_text().splitlines())
    return sorted([each[fact] for fact in facts] for each in found if facts[0] in each)


def test_uneven_tasks_on_nodes(folder):
    places = [[0, 4, "a", 0], [1, 4, "a", 1], [2, 4, "a", 2], [3, 4, "b", 0]]
    assert notes(folder, "uneven", "rank", "total", "node", "local") == places


def test_a_killed_task_is_named_by_the_others(folder):
    assert notes(folder, "uneven", "lost") == [[[1]]] * 3


def test_sbatch_without_srun_is_one_process_and_a_warning(folder):
    assert notes(folder, "alone", "rank", "total") == [[0, 1]]
    output = (folder / "alone.out").read_text()
    assert "SLURM allocated 2 tasks" in output and "srun python" in output


@pytest.mark.parametrize("kind", ["step", "array"])
def test_two_at_once_on_the_same_nodes(folder, kind):
    for number in "01":
        assert notes(folder, kind + number, "rank", "total", "node") == [[0, 2, "a"], [1, 2, "b"]]


def test_scancel_stops_every_task_after_one_step_with_a_record(folder):
    first, second = notes(folder, "cancelled", "stopped", "step")
    assert first == second and first[0] == signal.SIGTERM
    (record,) = (folder / "run-cancelled").glob("b-*/progress-*/record.json")
    assert json.loads(record.read_text())["record"]["step"] == [first[1] + 1]
