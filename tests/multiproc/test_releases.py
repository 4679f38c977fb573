"""A torch that the tests have not seen, and the parts of today's that differ between releases."""

import logging
import os
import sys
import time

import pytest
import torch
import torch.distributed as dist

import pglife
from pglife._store import wire
from pglife._torch import registry
from pglife._torch.adapters import gloo
from pglife._torch.following import hooks
from pglife._torch.names import c10d, native
from tests.support import leaks, training
from tests.support.accelerators import in_stage, outcome
from tests.support.jobs import PROGRAMS
from tests.support.training import RELEASE, caught, check_two_stages, total, two_stages

WARNING = "differs from what pglife knows"


def from_the_future():
    torch.__version__ = type(torch.__version__)("2.99.0")


def rank_0_raises(s, group=None):
    total(group=group)
    if s.rank == 0:
        time.sleep(0.2)
        raise ValueError
    total(group=group)


def a_whole_job():
    result = two_stages()
    assert pglife.caused_by(outcome(in_stage(rank_0_raises, timeout=5)), ValueError)
    with pglife.stage("subset", ranks=[1]) as s, pglife.group():
        assert not s.member or total(group=dist.new_group()) == 1
    return result


def test_a_newer_release_that_has_changed_nothing_is_silent(jobs):
    job = jobs.start(lambda: from_the_future() or a_whole_job())
    check_two_stages(job.results, 2)
    assert job.output == ""


def rename_an_argument():
    helper = c10d._new_process_group_helper
    c10d._new_process_group_helper = lambda *args, **kwargs: helper(*args, **kwargs)


def change_the_wire():
    wire._MAGIC += 1


def change_the_recorder():
    native._dump_fr_trace = lambda *_, **__: b"no pickle"
    hooks.has_hooks = lambda: False


def drop_the_recorder():
    del native._dump_fr_trace
    hooks.has_hooks = lambda: False


def keep_gloos_connections():
    sys.modules["pglife._torch.trials"].close_pairs = lambda backend: None
    gloo.Gloo.abort = lambda *_: None


CHANGES = {
    "name the parameters": lambda: delattr(native.Reducer, "_check_reducer_finalized"),
    "torch's profiler": lambda: delattr(torch.autograd, "_profiler_enabled"),
    "refuse training through": lambda: delattr(torch._C, "_will_engine_execute_node"),
    "check new groups": rename_an_argument,
    "a store that is frozen": change_the_wire,
    "records collectives in another way": change_the_recorder,
    "_dump_fr_trace, so pglife cannot prove": drop_the_recorder,
    "end a gloo collective": keep_gloos_connections,
}


@pytest.mark.parametrize("loss", CHANGES)
def test_a_change_costs_one_feature_and_one_warning(jobs, loss):
    def program():
        from_the_future()
        CHANGES[loss]()
        a_whole_job()
        pglife.shutdown()
        return two_stages()

    job = jobs.start(program, tidy=False, GLOO_SOCKET_IFNAME="lo")
    check_two_stages(job.results, 2)
    (warning,) = [line for line in job.output.splitlines() if WARNING in line]
    assert "torch 2.99.0" in warning
    assert loss in warning
    assert warning.count("pglife cannot") == 1


def test_dtensors_names_are_checked_before_the_user_imports_it(jobs):
    output = jobs.output_of([sys.executable, PROGRAMS / "dtensor_changes.py"], cold=True)
    assert "lacks torch.distributed.tensor.debug._clear" in output.partition("opened")[0]
    assert "DTensor must not be used in stages of different ranks" in output


def test_a_torch_on_which_no_stage_can_work_is_refused_at_the_start(jobs):
    def program():
        del c10d._update_default_pg
        return caught(pglife.stage("a").__enter__), dist.is_initialized()

    error, initialised = jobs.rank(program).result
    assert isinstance(error, pglife.UsageError)
    assert "distributed_c10d._update_default_pg" in str(error)
    assert not initialised


def test_a_table_that_a_later_release_adds_holds_no_group_of_an_ended_stage(jobs):
    def program():
        table, register = {}, c10d._register_process_group
        type(c10d._world).pg_novelties = property(lambda _: table)
        c10d._register_process_group = lambda name, group: (
            table.update({group: name}),
            register(name, group),
        )
        with pglife.world() as root:
            for _ in range(2):
                with pglife.stage("a", reuse=True) as s:
                    assert set(table) == {s.group}
                    dist.new_group()
                assert set(table) == {root.group}
        return table

    assert jobs.run(program) == [{}, {}]


@pytest.mark.skipif(RELEASE < (2, 16), reason="torch's store has no TLS")
def test_a_store_with_tls(jobs):
    job = jobs.start(a_whole_job, tidy=False, TORCH_TCPSTORE_TLS_PSK=os.urandom(32).hex())
    check_two_stages(job.results, 2)
    assert job.output.count(WARNING) == 1


def test_a_gloo_job_asks_nothing_of_cuda_or_nccl(jobs):
    def refuse(*_):
        raise AssertionError("CUDA was initialised")

    def program():
        torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 2
        torch.cuda._lazy_init = torch.cuda.get_device_properties = refuse
        for name in dir(native):
            if "nccl" in name.lower():
                delattr(native, name)
        with pglife.stage("a", ranks=[1, 0]) as s, pglife.group():
            return s.device.type, total()

    job = jobs.start(program, PGLIFE_BACKEND="gloo")
    assert (job.results, job.output) == ([("cpu", 2)] * 2, "")


@pytest.mark.skipif(not hooks.has_hooks(), reason="torch has no hooks")
def test_where_there_are_hooks_no_launch_is_patched_and_no_recorder_is_needed(jobs):
    def body(s):
        net = s.ddp(training.model())
        dist.barrier() if s.rank == 0 else net(torch.ones(1, 4)).sum().backward()

    def program():
        before = vars(dist.ProcessGroup)["allreduce"]
        error = outcome(in_stage(body))
        return vars(dist.ProcessGroup)["allreduce"] is before, type(error)

    assert jobs.run(program, TORCH_FR_BUFFER_SIZE=0) == [(True, pglife.DeadlockError)] * 2


def test_an_adopted_groups_deadlock_is_proven(jobs):
    def program():
        dist.init_process_group("gloo")
        total()
        return type(caught(pglife.world()(lambda: dist.barrier() if dist.get_rank() else total())))

    variables = {"GLOO_SOCKET_IFNAME": "lo", "TORCH_FR_BUFFER_SIZE": 100}
    assert jobs.run(program, tidy=False, **variables) == [pglife.DeadlockError] * 2


def test_torchs_debug_mode(jobs):
    def program():
        dist.set_debug_level_from_env()
        logging.disable()
        errors = [outcome(in_stage(body)) for body in (rank_0_raises, lambda s: s.rank or total())]
        return errors, in_stage(lambda s: total())()  # DDP on gloo crashes plain torch here

    for (raised, left), later in jobs.run(program, tidy=False, TORCH_DISTRIBUTED_DEBUG="DETAIL"):
        assert later == 2
        assert pglife.caused_by(raised, ValueError)
        assert (type(left), left.ranks) == (pglife.DeadlockError, (1,))


@pytest.mark.skipif(RELEASE < (2, 16), reason="torch splits only an accelerator's groups")
def test_a_split_gloo_group_belongs_to_its_stage(jobs):
    def body(s):
        group = dist.split_group(split_ranks=[[0, 1], [2]])
        assert group._get_backend(s.device).options._timeout.seconds == 77
        if s.rank < 2:
            rank_0_raises(s, group)

    def program():
        counts = []
        for _ in range(6):
            assert pglife.caused_by(outcome(in_stage(body, timeout=77)), ValueError)
            counts.append(leaks.resources()[0])
        return counts[-1] - counts[0], len(registry.registered_groups())

    assert jobs.run(program, 3) == [(0, 1)] * 3


def test_a_registered_backend_that_is_a_python_group(jobs):
    def program():
        class Lonely(dist.ProcessGroup):
            def __init__(self, store, rank, size, timeout):
                super().__init__(rank, size)

            def _set_group_name(self, name):
                self.named = name

            def _set_group_desc(self, text):
                pass

            def abort(self):
                print("aborted")

            group_name = property(lambda self: self.named)

        dist.Backend.register_backend("lonely", Lonely, devices=["cpu"])
        with pglife.stage("a", backend="lonely") as s:
            found = type(s.group).__name__, s.device.type
        assert type(outcome(in_stage(lambda s: 1 / 0, backend="lonely"))) is ZeroDivisionError
        return found

    process = jobs.rank(program, tidy=False)
    assert (process.result, process.output.count("aborted")) == (("Lonely", "cpu"), 1)
