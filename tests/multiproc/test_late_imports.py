"""A library that a stage on a subset is the first to import follows that stage all the same."""

import os
import sys

import pytest

import pglife
from tests.multiproc.test_libraries import require

pytestmark = pytest.mark.extended


def test_the_first_member_has_the_first_ranks_roles_in_nested_stages(jobs):
    require("accelerate")
    require("lightning")

    def roles():
        from accelerate import PartialState
        from lightning.fabric.plugins.environments import TorchElasticEnvironment

        return PartialState(cpu=True).is_local_main_process, TorchElasticEnvironment().local_rank()

    def program():
        os.environ["LOCAL_RANK"] = os.environ["RANK"]
        assert not {"accelerate", "lightning"} & sys.modules.keys()
        inner = pglife.stage("inner")(roles)
        found = pglife.stage("outer", ranks=[1])(lambda: [inner(), roles()])()
        return found and [*found, roles()[1]]

    assert jobs.run(program, tidy=False) == [None, [(True, 0), (True, 0), 1]]
