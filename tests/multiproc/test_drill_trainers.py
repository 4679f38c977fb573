"""`pglife drill` on the trainers of Hugging Face and Lightning, each on two ranks."""

import pytest

from tests.multiproc.test_trainers import installed  # noqa: F401 (a fixture)
from tests.support.drills import agreement, difference, drill, training

pytestmark = [
    pytest.mark.extended,
    pytest.mark.libraries,
    pytest.mark.no_teardown,
    pytest.mark.xdist_group("trainers"),
]


def test_hugging_face(jobs):
    """It has eight steps, and saves after every second."""
    command = training("--ranks=2", "--job=hugging_face")
    assert agreement(drill(jobs, *command)) == ("agree", 5, 1)
    report = drill(jobs, *command, "--omit", "position")
    assert difference(report)[:3] == ("differ", 5, "net.0.weight")


def test_lightning(jobs):
    """It has three epochs of three steps. With `StopTogether` it saves at a stop."""
    command = training("--ranks=2", "--job=lightning")
    assert agreement(drill(jobs, "--fault=term", "--at=5", *command)) == ("agree", 6, 0)
    report = drill(jobs, *command, "--omit", "random state")
    assert difference(report) == ("differ", 4, "net.0.weight", ["random state"])
