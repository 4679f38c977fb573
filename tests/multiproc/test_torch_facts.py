"""What pglife assumes about torch, pinned on plain torch. A failure here explains others."""

import importlib
import itertools
import sys
import threading
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from pglife._store import clients
from pglife._torch import caches, frames, names, registry, trials, wrappers
from pglife._torch.adapters.gloo import close_pairs
from pglife._torch.following import hooks, indirect, recorder
from pglife._torch.following.lanes import FollowedGroup, followed
from pglife._torch.following.traffic import Traffic
from tests.support import leaks, training
from tests.support.training import RELEASE, caught, total


@pytest.fixture
def plain(jobs):
    def run(body):
        def program():
            recorder.start_recorder()
            dist.init_process_group("gloo", timeout=timedelta(seconds=200))
            result = body(dist.group.WORLD, dist.get_rank())
            dist.destroy_process_group()
            return result

        return jobs.run(program, tidy=False, GLOO_SOCKET_IFNAME="lo")

    return run


def test_no_name_is_missing():
    assert names.missing([*names.ESSENTIAL, *itertools.chain(*names.NEEDS.values())]) == []
    assert (
        names.missing([recorder.DUMP, f"{names.NATIVE}:ProcessGroupGloo._Options._devices"]) == []
    )


def test_the_calls_that_are_wrapped_exist():
    since = {
        (2, 8): [
            f"{names.NATIVE}:{path}"
            for path in (
                *(f"ProcessGroup.{n}" for n in ("_start_coalescing", "_end_coalescing", "abort")),
                *("ProcessGroup.shutdown", "Work.wait", "_ProcessGroupWrapper.wrapped_pg"),
                *("Backend._get_sequence_number_for_group", "Work.get_future_result"),
            )
        ],
        (2, 13): [
            *(f"{names.NATIVE}:{path}" for path in ("ProcessGroup.split_group", "Backend.shrink")),
            f"{names.C10D}:_destroy_all_other_groups",
        ],
        (2, 14): [f"{names.NATIVE}:ProcessGroup.register_{n}_hook" for n in ("pre", "post")],
        (2, 16): [f"{names.C10D}:_maybe_attach_flight_recorder(global_ranks=)"],
    }
    assert names.missing(n for first in since if first <= RELEASE for n in since[first]) == []


def test_the_tables_that_are_found():
    registry.find_tables()
    known = {name.rpartition(".")[2] for name in names.ESSENTIAL if "_world." in name}
    later = {"pg_coalesce_state", "pg_flight_recorder_hooks", "comms"}
    assert known - {"group_count", "default_pg"} == set(registry.TABLES) - later


def test_the_trials_pass_on_a_release_that_the_tests_know(jobs):
    def program():
        return trials.try_gloo("lo"), clients.try_own_client(), names.lost

    assert jobs.rank(program).result == (hooks.has_hooks(), True, {})


def test_the_names_that_are_needed_only_with_a_library():
    importlib.import_module("torch.distributed.tensor")
    assert caches.dtensor_clearers()
    assert callable(importlib.import_module("torch._dynamo").reset)


def test_a_receive_that_times_out_ends_a_blocked_collective(plain):
    def body(group, rank):
        total()
        if rank == 1:
            leaks.until(Path("done").exists, "rank 0")
            return None
        work = dist.all_reduce(torch.ones(1), async_op=True)
        aborter = threading.Thread(target=close_pairs, args=(names.backend_of(group, "cpu"),))
        aborter.start()
        error = caught(work.wait)
        aborter.join()
        Path("done").touch()
        return frames.is_transport_error(error)

    assert plain(body) == [True, None]


def test_the_recorder_numbers_collectives_alike_on_every_rank(plain):
    def body(group, rank):
        total()
        (dist.send if rank else dist.recv)(torch.ones(1), 1 - rank)
        dist.barrier()
        (lane,) = FollowedGroup(group, "gloo", [0, 1], "key", timeout=1).lanes.values()
        assert lane.timeout == 200
        backlog = lane.backlog(recorder.Reading())
        return backlog.count, backlog.last.op

    first, second = plain(body)
    assert first == second
    assert first[1] == "barrier"
    assert first[0] >= 2


def test_a_wrapper_reaches_its_group_only_through_what_is_released(plain):
    def body(group, rank):
        net = torch.nn.parallel.DistributedDataParallel(training.model())
        held = {name for name, value in vars(net).items() if "c10d" in type(value).__module__}
        state = {"_comm_hooks", "_forward_pre_hooks", "parameters_to_ignore"}
        return held <= set(wrappers._RELEASED) and state <= set(vars(net))

    assert plain(body) == [True, True]


@pytest.mark.pglife(world_size=2)
def test_gloos_sequence_counts_each_transfer_once(pglife_stage):
    (lane,) = followed[id(pglife_stage.group)].lanes.values()
    before = lane.sequence()
    (dist.recv if pglife_stage.rank else dist.send)(torch.ones(1), 1 - pglife_stage.rank)
    assert (lane.sequence() - before, lane.adapter.sequence_counts_p2p) == (1, True)


def test_a_functional_collective_can_be_given_a_kernel():
    op = torch.ops._c10d_functional.wait_tensor.default
    assert not names.missing(indirect.KERNELS)
    assert not op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU)
    undo = indirect.follow_functional(traffic := Traffic(lambda: None, lambda lane: None, 1))
    try:
        assert (op(torch.ones(1)).item(), len(traffic.communicators)) == (1, 1)
    finally:
        undo()
    assert not op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CPU)


def test_dynamo_lists_the_code_that_it_has_traced(jobs):
    def program():
        found = [caches._has_traced()]
        torch.compile(lambda value: value + 1, backend="eager")(torch.ones(1))
        found.append(caches._has_traced())
        torch._dynamo.reset()
        return [*found, caches._has_traced()]

    assert jobs.run(program, 1, tidy=False) == [[False, True, False]]


def test_a_worlds_exit_does_not_import_inductor(jobs):
    code = """if True:
        import sys, torch._dynamo, pglife
        before = set(sys.modules)
        with pglife.world():
            pass
        print([name for name in set(sys.modules) - before if "_inductor" in name])
    """
    assert jobs.output_of([sys.executable, "-c", code], cold=True).endswith("[]")
