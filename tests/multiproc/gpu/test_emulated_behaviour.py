"""Each behaviour that the emulator models, as an experiment that a real GPU confirms or refutes.

No pglife is involved. With one card the two ranks share it as two hosts would, over sockets.
`scripts/test-gpu` prints each test's name with its outcome, so the names are statements, or
questions where the emulator only guesses.
"""

import ctypes
import os
import signal

import pytest
import torch

from tests.emulator import plain_nccl
from tests.emulator.experiments import Call, Lab
from tests.emulator.plain_nccl import (
    IN_PROGRESS,
    INVALID_ARGUMENT,
    INVALID_USAGE,
    REMOTE_ERROR,
    SUCCESS,
)
from tests.support.accelerators import NCCL, both_ways, compute, on

pytestmark = on(NCCL)

can_revoke = pytest.mark.skipif(
    not plain_nccl.function("ncclCommRevoke"), reason="needs NCCL 2.28 or later"
)


@pytest.fixture
def lab(accelerator, record_property):
    return Lab(accelerator, record_property)


def only_joins(rank):
    rank.join()


def only_connects(rank):
    rank.connect()


def comes_late(rank):
    rank.connect()
    rank.hear("come")
    rank.nccl.all_reduce(rank.ones)


# Connecting


def test_making_a_communicator_waits_for_every_rank(lab):
    def first(rank):
        call = Call(rank.nccl.initialise)
        waited = rank.not_yet(call.is_over)
        rank.tell("come")
        return waited, rank.soon(call.is_over), call.result

    def second(rank):
        rank.hear("come")
        rank.join()

    assert lab.observe(first, second)[0] == (True, True, SUCCESS)


def test_two_ranks_of_one_host_cannot_share_a_gpu(lab):
    def each(rank):
        return rank.nccl.initialise()

    assert lab.observe(each, each, CUDA_VISIBLE_DEVICES=0, NCCL_HOSTID="one") == [INVALID_USAGE] * 2


def test_the_first_collective_blocks_the_host_until_the_peer_comes(lab):
    def first(rank):
        rank.join()
        call = Call(rank.nccl.all_reduce, rank.ones)
        waited = rank.not_yet(call.is_over)
        rank.tell("come")
        return waited, rank.soon(call.is_over) and rank.soon(rank.is_idle) and rank.has_the_sum()

    def second(rank):
        rank.join()
        rank.hear("come")
        rank.nccl.all_reduce(rank.ones)

    assert lab.observe(first, second)[0] == (True, True)


def test_without_runtime_connect_the_first_collective_only_enqueues(lab):
    def first(rank):
        rank.join()
        return rank.soon(Call(rank.nccl.all_reduce, rank.ones).is_over)

    assert lab.observe(first, only_joins, NCCL_RUNTIME_CONNECT=0)[0]


def test_the_first_transfer_each_way_blocks_the_host_even_without_runtime_connect(lab):
    def first(rank):
        rank.connect()
        seen = []
        for transfer in (rank.nccl.send, rank.nccl.receive):
            call = Call(transfer, rank.ones, rank.peer)
            seen.append(rank.not_yet(call.is_over))
            rank.tell(transfer.__name__)
            seen.append(rank.soon(call.is_over) and rank.soon(rank.is_idle))
        return seen

    def second(rank):
        rank.connect()
        rank.hear("send")
        rank.nccl.receive(rank.ones, rank.peer)
        rank.hear("receive")
        rank.nccl.send(rank.ones, rank.peer)

    assert lab.observe(first, second, NCCL_RUNTIME_CONNECT=0)[0] == [True] * 4


@both_ways
def test_whether_a_later_collective_connects_again(lab):
    expected = lab.guess("EMULATOR_SEVERAL_ALGORITHMS")

    def first(rank):
        def other_collectives():
            rank.nccl.broadcast(rank.ones, root=0)
            rank.nccl.all_reduce(rank.large)

        rank.connect()
        return not rank.happens(Call(other_collectives).is_over, not expected)

    lab.report(lab.observe(first, only_connects)[0], expected)


QUICK_RETRIES = {"NCCL_SOCKET_RETRY_CNT": 2, "NCCL_SOCKET_RETRY_SLEEP_MSEC": 10}


@pytest.mark.parametrize("end", ["death", "abort"])
def test_connecting_goes_on_after_the_peers_end(lab, end):
    def first(rank):
        rank.join()
        call = Call(rank.nccl.all_reduce, rank.ones)
        waited = rank.not_yet(call.is_over)
        rank.tell("end")
        if end == "death":
            rank.await_peers_death()
        else:
            rank.hear("aborted")
        return waited, rank.not_yet(call.is_over)

    def second(rank):
        rank.join()
        rank.hear("end")
        if end == "death":
            rank.die()
        assert rank.soon(Call(rank.nccl.abort).is_over)
        rank.tell("aborted")

    assert lab.observe(first, second, EMULATOR_ABORT_WAITS=0, **QUICK_RETRIES)[0] == (True, True)


def test_connecting_to_a_peer_that_is_already_dead_fails_after_the_retries(lab):
    def first(rank):
        rank.join()
        rank.tell("die")
        rank.await_peers_death()
        call = Call(rank.nccl.all_reduce, rank.ones)
        return rank.soon(call.is_over), call.result

    def second(rank):
        rank.join()
        rank.hear("die")
        rank.die()

    assert lab.observe(first, second, **QUICK_RETRIES)[0] == (True, REMOTE_ERROR)


@both_ways
@pytest.mark.parametrize("how", ["abort", pytest.param("revoke", marks=can_revoke)])
def test_whether_another_thread_can_end_a_blocking_call_that_connects(lab, how):
    expected = lab.guess("EMULATOR_ABORT_ENDS_CONNECTING")

    def first(rank):
        rank.join()
        call = Call(rank.nccl.all_reduce, rank.ones)
        assert rank.not_yet(call.is_over)
        Call(getattr(rank.nccl, how))
        return rank.happens(call.is_over, expected) and call.result != SUCCESS

    lab.report(lab.observe(first, only_joins)[0], expected)


def test_a_non_blocking_first_call_returns_and_an_abort_ends_it(lab):
    def first(rank):
        rank.join()
        code = rank.nccl.all_reduce(rank.ones)
        waited = rank.not_yet(lambda: rank.nccl.error() != IN_PROGRESS)
        rank.tell("abort")
        return code, waited, rank.soon(Call(rank.nccl.abort).is_over)

    def second(rank):
        rank.join()
        rank.hear("abort")
        rank.nccl.abort()

    assert lab.observe(first, second, NCCL_COMM_BLOCKING=0)[0] == (IN_PROGRESS, True, True)


# Kernels


def test_a_connected_collective_only_enqueues_and_its_stream_waits_for_the_peer(lab):
    def first(rank):
        rank.connect()
        returned = rank.soon(Call(rank.nccl.all_reduce, rank.ones).is_over)
        waited = rank.not_yet(rank.is_idle)
        rank.tell("come")
        return returned, waited, rank.soon(rank.is_idle) and rank.has_the_sum()

    assert lab.observe(first, comes_late)[0] == (True, True, True)


@pytest.mark.parametrize("call", ["send", "broadcast"])
def test_a_small_message_leaves_without_its_receiver(lab, call):
    def post(rank):
        if call == "broadcast":
            rank.nccl.broadcast(rank.ones, root=0)
        elif rank.number == 0:
            rank.nccl.send(rank.ones, rank.peer)
        else:
            rank.nccl.receive(rank.ones, rank.peer)

    def first(rank):
        rank.join()
        post(rank)
        assert rank.soon(rank.is_idle)
        post(rank)
        return rank.soon(rank.is_idle)

    def second(rank):
        rank.join()
        post(rank)

    assert lab.observe(first, second)[0]


def test_whether_collectives_of_different_sizes_hang(lab):
    def each(rank):
        rank.connect()
        rank.nccl.all_reduce(rank.ones[: 1024 if rank.number == 0 else 16])
        return not rank.happens(rank.is_idle, expected=False)

    lab.report(lab.observe(each, each)[0], emulated=True)


def test_an_error_in_a_group_call_drops_the_whole_group(lab):
    def first(rank):
        rank.connect()
        plain_nccl.function("ncclGroupStart")()
        rank.nccl.all_reduce(rank.ones)
        rank.nccl.broadcast(rank.ones, root=7)
        return plain_nccl.function("ncclGroupEnd")(), rank.soon(rank.is_idle)

    assert lab.observe(first, only_connects)[0] == (INVALID_ARGUMENT, True)


@both_ways
def test_whether_a_peers_death_is_an_error_for_a_kernel_that_waits(lab):
    expected = lab.guess("EMULATOR_PEER_LOSS_IS_ERROR")

    def first(rank):
        rank.connect()
        rank.nccl.all_reduce(rank.ones)
        rank.tell("die")
        has_error = rank.happens(lambda: rank.nccl.error() != SUCCESS, expected)
        is_refused = has_error and rank.nccl.all_reduce(rank.ones) != SUCCESS
        return has_error, is_refused, rank.not_yet(rank.is_idle)

    def second(rank):
        rank.connect()
        rank.hear("die")
        rank.die()

    has_error, is_refused, kernel_waits = lab.observe(first, second)[0]
    assert kernel_waits
    assert is_refused == has_error
    lab.report(has_error, expected)


# Aborts and destroys


def aborts_when_told(rank):
    rank.connect()
    rank.hear("abort")
    Call(rank.nccl.abort)


def test_an_abort_releases_the_kernel_and_leaves_a_wrong_value_without_an_error(lab):
    def first(rank):
        rank.connect()
        rank.nccl.all_reduce(rank.ones)
        assert rank.not_yet(rank.is_idle)
        Call(rank.nccl.abort)
        return rank.soon(rank.is_idle) and not rank.has_the_sum()

    assert lab.observe(first, only_connects)[0]


def test_an_abort_waits_for_a_kernel_that_is_queued_behind_other_work(lab):
    def first(rank):
        rank.connect()
        compute(3 * lab.short)
        other_work = rank.nccl.stream.record_event()
        rank.nccl.all_reduce(rank.ones)
        call = Call(rank.nccl.abort)
        rank.tell("abort")
        return rank.soon(call.is_over), other_work.query()

    assert lab.observe(first, aborts_when_told)[0] == (True, True)


def test_a_destroy_waits_for_the_kernels(lab):
    def first(rank):
        rank.connect()
        rank.nccl.all_reduce(rank.ones)
        call = Call(rank.nccl.destroy)
        waited = rank.not_yet(call.is_over)
        rank.tell("come")
        return waited, rank.soon(call.is_over) and rank.has_the_sum()

    def second(rank):
        comes_late(rank)
        rank.nccl.destroy()

    assert lab.observe(first, second, EMULATOR_DESTROY_WAITS=0)[0] == (True, True)


@both_ways
@pytest.mark.parametrize("how", ["abort", "destroy"])
def test_whether_freeing_waits_for_the_hosts_other_ranks(lab, accelerator, how):
    accelerator.need(2)
    expected = lab.guess(f"EMULATOR_{how.upper()}_WAITS")

    def first(rank):
        rank.connect()
        call = Call(getattr(rank.nccl, how))
        waited = not rank.happens(call.is_over, not expected)
        rank.tell("free")
        return waited, rank.soon(call.is_over)

    def second(rank):
        rank.connect()
        rank.hear("free")
        getattr(rank.nccl, how)()

    waited, ended = lab.observe(first, second)[0]
    assert ended
    lab.report(waited, expected)


@both_ways
def test_whether_freeing_waits_for_the_whole_device(lab):
    expected = lab.guess("EMULATOR_FREE_SYNCS")

    def alone(rank):
        rank.connect()
        with torch.cuda.stream(other := torch.cuda.Stream()):
            # A long computation costs nothing if nobody waits for it.
            compute(lab.short if expected else lab.long)
        rank.nccl.abort()
        return other.query()

    lab.report(lab.observe(alone)[0], expected)


@both_ways
def test_whether_an_abort_gives_garbage_to_a_peer_that_has_not_aborted(lab, accelerator):
    accelerator.need(2)
    expected = lab.guess("EMULATOR_ABORT_SPREADS")

    def first(rank):
        rank.connect()
        rank.hear("connected")
        rank.nccl.all_reduce(rank.ones)
        Call(rank.nccl.abort)
        assert rank.soon(rank.is_idle)
        rank.tell("aborted")

    def second(rank):
        rank.connect()
        rank.tell("connected")
        rank.hear("aborted")
        rank.nccl.all_reduce(rank.ones)
        return rank.happens(rank.is_idle, expected) and not rank.has_the_sum()

    lab.report(lab.observe(first, second)[1], expected)


# Graphs


@pytest.mark.parametrize("how", ["abort", "destroy"])
def test_freeing_waits_until_a_graph_that_captured_the_communicator_is_gone(lab, how):
    def each(rank):
        rank.connect()
        graph = rank.capture_all_reduce()
        call = Call(getattr(rank.nccl, how))
        waited = rank.not_yet(call.is_over)
        graph.reset()
        return waited, rank.soon(call.is_over)

    assert lab.observe(each, each) == [(True, True)] * 2


def test_an_abort_that_waits_for_a_graph_releases_its_replays_and_later_ones(lab):
    def first(rank):
        rank.connect()
        graph = rank.capture_all_reduce()
        graph.replay()
        assert rank.not_yet(rank.is_idle)
        call = Call(rank.nccl.abort)
        if not rank.soon(rank.is_idle):
            return "the replay was not released"
        graph.replay()
        if not rank.soon(rank.is_idle):
            return "a later replay hung"
        return "the abort did not wait" if call.is_over() else "as modelled"

    def second(rank):
        rank.connect()
        torch.kept_graph = rank.capture_all_reduce()

    assert lab.observe(first, second)[0] == "as modelled"


@can_revoke
def test_a_revoke_releases_the_kernel_refuses_later_calls_and_waits_for_no_graph(lab):
    def first(rank):
        rank.connect()
        torch.kept_graph = rank.capture_all_reduce()
        rank.nccl.all_reduce(rank.ones)
        call = Call(rank.nccl.revoke)
        released = rank.soon(rank.is_idle)
        rank.tell("abort")
        returned = rank.soon(call.is_over)
        code = rank.nccl.all_reduce(rank.ones)
        return released, returned, code, returned and rank.soon(Call(rank.nccl.abort).is_over)

    assert lab.observe(first, aborts_when_told)[0] == (True, True, INVALID_USAGE, True)


def test_a_collective_of_one_rank_is_a_copy_and_its_graph_holds_no_abort_up(lab):
    def alone(rank):
        rank.join()
        graph = rank.capture_all_reduce()
        ended = rank.soon(Call(rank.nccl.abort).is_over)
        graph.replay()
        return ended, rank.spare.tolist() == rank.ones.tolist()

    assert lab.observe(alone) == [(True, True)]


# CUDA


def test_freeing_device_memory_waits_for_the_device(lab):
    def alone(rank):
        block = torch.empty(1 << 26, device="cuda")
        compute(lab.short)
        del block
        torch.cuda.empty_cache()
        return rank.is_idle()

    assert lab.observe(alone) == [True]


def test_a_full_launch_queue_blocks_the_host(lab):
    def alone(rank):
        compute(lab.long)
        launched = []

        def launch():
            with torch.cuda.stream(rank.nccl.stream):
                for _ in range(20_000):
                    launched.append(rank.spare.add_(0))

        call = Call(launch)
        ran_ahead = rank.soon(lambda: len(launched) >= 200)
        waited = rank.not_yet(call.is_over)
        return ran_ahead, waited and len(launched) < 5000, rank.is_idle()

    assert lab.observe(alone) == [(True, True, False)]


def test_cuda_is_dead_in_a_forked_child(lab):
    def alone(rank):
        synchronize = plain_nccl.function("cudaDeviceSynchronize")
        if not (child := os.fork()):
            signal.alarm(lab.long)
            os._exit(synchronize())
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    initialization_error = 3
    assert lab.observe(alone) == [initialization_error]


def test_another_threads_query_spoils_a_global_capture(lab, accelerator):
    def alone(rank):
        event = rank.nccl.stream.record_event()
        query = plain_nccl.function("cudaEventQuery")
        torch.kept_graph = graph = torch.cuda.CUDAGraph()
        graph.capture_begin()
        rank.spare.add_(0)
        assert rank.soon(Call(query, ctypes.c_void_p(event.cuda_event)).is_over)
        try:
            graph.capture_end()
        except RuntimeError as error:
            return str(error)
        return "nothing was raised"

    assert "previous error during capture" in lab.observe(alone)[0]
    assert all("spoilt a capture" in each for each in accelerator.take_complaints())


def test_a_device_side_assert_fails_every_later_call(lab, accelerator):
    def alone(rank):
        index = torch.tensor([5000], device="cuda")
        compute(2)  # On an idle stream, the emulator would raise at once.
        rank.ones.index_select(0, index)
        synchronize = plain_nccl.function("cudaDeviceSynchronize")
        return synchronize(), synchronize()

    assert_error = 710
    assert lab.observe(alone) == [(assert_error, assert_error)]
    assert all("failed kernel" in each for each in accelerator.take_complaints())
