"""Every way to wait for the last rank. Each is given the stage on all ranks, and gives the call."""

import tempfile

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import tqdm
from torch import nn

WAITS = {}


def one(count=1):
    return torch.ones(count)


def each(s):
    return [one() for _ in range(s.size)]


def last(s):
    return s.size - 1


def future():
    return dist.all_reduce(one(), async_op=True).get_future()


def from_last(s, send, recv):
    return [send(peer) for peer in range(last(s))] if s.rank == last(s) else recv(last(s))


def batch(s):
    def ops(call, peers):
        posted = [dist.P2POp(call, one(), peer) for peer in peers]
        return [work.wait() for work in dist.batch_isend_irecv(posted)]

    return ops(dist.isend, range(last(s))) if s.rank == last(s) else ops(dist.irecv, [last(s)])


CALLS = {
    "all_reduce": lambda s: dist.all_reduce(one()),
    "all_gather": lambda s: dist.all_gather(each(s), one()),
    "all_gather_into_tensor": lambda s: dist.all_gather_into_tensor(one(s.size), one()),
    "all_gather_object": lambda s: dist.all_gather_object(each(s), s.rank),
    "all_to_all_single": lambda s: dist.all_to_all_single(one(s.size), one(s.size)),
    "reduce_scatter": lambda s: dist.reduce_scatter(one(), each(s)),
    "reduce_scatter_tensor": lambda s: dist.reduce_scatter_tensor(one(), one(s.size)),
    "broadcast": lambda s: dist.broadcast(one(), last(s)),
    "broadcast_object_list": lambda s: dist.broadcast_object_list([1], last(s)),
    "reduce": lambda s: dist.reduce(one(), last(s)),
    "gather": lambda s: dist.gather(one(), each(s) if s.rank == last(s) else None, last(s)),
    "gather_object": lambda s: dist.gather_object(1, None if s.rank else each(s), 0),
    "scatter": lambda s: dist.scatter(one(), each(s) if s.rank == last(s) else None, last(s)),
    "scatter_object_list": lambda s: dist.scatter_object_list([0], each(s), last(s)),
    "barrier": lambda s: dist.barrier(),
    "monitored_barrier": lambda s: dist.monitored_barrier(),
    "recv": lambda s: from_last(s, lambda r: dist.send(one(), r), lambda r: dist.recv(one(), r)),
    "send": lambda s: from_last(s, lambda r: dist.recv(one(), r), lambda r: dist.send(one(), r)),
    "batch_isend_irecv": batch,
    "Work.wait": lambda s: dist.all_reduce(one(), async_op=True).wait(),
    "future": lambda s: future().wait(),
    "future.then": lambda s: future().then(lambda done: done.value()).wait(),
    "wait_all": lambda s: torch.futures.wait_all([future(), future()]),
    "functional": lambda s: functional.all_reduce(one(), "sum", s.group).sum().item(),
    "functional gather": lambda s: functional.all_gather_tensor(one(), 0, s.group).wait(),
    "any": lambda s: s.any(False),
}
for name, call in CALLS.items():
    WAITS[name] = lambda s, call=call: lambda: call(s)


def wait(prepare):
    WAITS[prepare.__name__] = prepare


def mesh(s):
    return dist.init_device_mesh("cpu", (s.size,))


def sharded(s):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(nn.Linear(4, 2 * s.size), mesh=mesh(s))


@wait
def backward(s):
    net = s.ddp(nn.Linear(4, 1))
    return lambda: net(one(4)).sum().backward()


@wait
def full_tensor(s):
    return sharded(s).weight.full_tensor


@wait
def dtensor_operator(s):
    from torch.distributed.tensor import DTensor, Partial

    partial = DTensor.from_local(one(), mesh(s), [Partial()])
    return lambda: partial.exp().to_local().item()


@wait
def fsdp_forward(s):
    net = sharded(s)
    return lambda: net(torch.ones(1, 4))


@wait
def fsdp_backward(s):
    return sharded(s)(torch.ones(1, 4)).sum().backward


def zero(s):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    parameters = [nn.Parameter(one()) for _ in range(s.size)]
    return ZeroRedundancyOptimizer(parameters, torch.optim.SGD, lr=0.1)


@wait
def zero_step(s):
    return zero(s).step


@wait
def zero_consolidation(s):
    return zero(s).consolidate_state_dict


@wait
def compiled(s):
    from torch._inductor import config

    config.compile_threads = 1  # or torch 2.8 starts a pool of processes
    tqdm.tqdm.monitor_interval = 0  # or the compiler's progress bar leaves a thread
    step = torch.compile(
        lambda x: functional.all_reduce(x, "sum", dist.group.WORLD) + 1,
        backend="aot_eager",
        fullgraph=True,
    )
    torch._dynamo.reset()
    step(one())
    return lambda: step(one())


@wait
def pipeline(s):
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    part = PipelineStage(nn.Linear(4, 4), s.rank, s.size, torch.device("cpu"))
    schedule = ScheduleGPipe(part, s.size, loss_fn=nn.functional.mse_loss)
    data = torch.ones(s.size, 4)

    def step():
        schedule.step(*[data] * (s.rank == 0), target=data if s.rank == last(s) else None)

    step()
    return step


@wait
def checkpoint(s):
    import torch.distributed.checkpoint as dcp

    state, folder = sharded(s).state_dict(), [tempfile.TemporaryDirectory()]
    dist.broadcast_object_list(path := [folder[0].name])

    def save():
        dcp.save(state, checkpoint_id=path[0])
        return dist.barrier(), folder

    return save


@wait
def full_state_dict(s):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    net = sharded(s)
    return lambda: get_model_state_dict(net, options=StateDictOptions(full_state_dict=True))
