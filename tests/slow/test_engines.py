"""Ray Train and submitit replace a lost rank's job, and ``resume`` makes that cheap.

Each runs the manual's snippet, in a network of its own.
"""

import importlib.util
import sys

import pytest

from tests.support.jobs import ROOT
from tests.support.launchers import beside_slurm
from tests.support.manual import snippets

JOB = """
import functools, os
from tests.programs import engine_job
train = functools.partial(engine_job.train, os.getcwd())
"""


def script_with(jobs, engine, *more):
    if not importlib.util.find_spec(engine):
        pytest.skip("needs the `engines` extra")
    page = ROOT / "docs/reference/launching.md"
    (found,) = [each for each in snippets(page) if f"# {engine}" in each]
    (path := jobs.folder / "job.py").write_text("\n".join([JOB, *more, found]))
    return path


def require_one_preparation_and_the_right_weights(folder):
    assert (folder / "died").exists() and len(list(folder.glob("prepared by *"))) == 1
    assert sorted(path.name for path in folder.glob("weight *")) == [
        "weight 0 -3.0",
        "weight 1 -3.0",
    ]


def test_ray_train(jobs):
    start = (
        "import ray; ray.init(num_cpus=3, include_dashboard=False, _node_ip_address='127.0.0.1')"
    )
    script = script_with(jobs, "ray", start)
    variables = {"HOME": jobs.folder, "RAY_USAGE_STATS_ENABLED": 0, "GLOO_SOCKET_IFNAME": "lo"}
    jobs.output_of([*beside_slurm(), sys.executable, script], 280, **variables)
    require_one_preparation_and_the_right_weights(jobs.folder)


def test_submitit(jobs):
    jobs.output_of([*beside_slurm(), sys.executable, script_with(jobs, "submitit")], 120)
    require_one_preparation_and_the_right_weights(jobs.folder)
