"""pglife beside torchft, which carries on without a lost rank where pglife stops the job.

torchft listens on every interface. It is told to use loopback for its connections.
"""

import contextlib
import itertools
import logging
import os
import signal
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

from measuring import FORK, compare, heading, row, run_ranks, show, sized  # isort: skip

os.environ["RUST_LOG"] = "error"

import torch
import torch.distributed as dist
import torchft
from cost import init, live_store, ten_millisecond_model
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchft.coordination import LighthouseServer

import pglife

moment = FORK.Value("d", lock=False)


@contextlib.contextmanager
def replica(store: dist.Store, model: nn.Module) -> Iterator[tuple[Any, Any, Any]]:
    """Each rank is one replica group. Gives its manager, its model and its optimizer."""
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if rank == 0:
        lighthouse = LighthouseServer("127.0.0.1:0", min_replicas=size)
        store.set("lighthouse", lighthouse.address().rpartition(":")[2])
    own = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = torchft.Manager(
        torchft.ProcessGroupGloo(),
        model.load_state_dict,
        model.state_dict,
        min_replica_size=1,
        rank=0,
        world_size=1,
        store_addr="127.0.0.1",
        store_port=own.port,
        lighthouse_addr=f"http://127.0.0.1:{store.get('lighthouse').decode()}",
        replica_id=f"replica{rank}",
        hostname="127.0.0.1",
        init_sync=False,
    )
    optimizer = torchft.Optimizer(manager, torch.optim.SGD(model.parameters(), lr=0))
    try:
        yield manager, torchft.DistributedDataParallel(manager, model), optimizer
    finally:
        manager.shutdown(wait=False)


def step(net: Any, optimizer: Any, batch: torch.Tensor) -> float:
    optimizer.zero_grad()
    net(batch).sum().backward()
    optimizer.step()
    return time.perf_counter()


def steps() -> dict[str, list[float]]:
    turns: dict[str, list[float]] = {"plain": [], "pglife": [], "torchft": []}
    init(store := live_store(), "sizing")
    model, batch = ten_millisecond_model()
    dist.destroy_process_group()
    other = nn.Sequential(*(nn.Linear(256, 256) for _ in model.children()))

    def measure(name: str, net: Any, optimizer: Any, batches: Any = range(12)) -> None:
        moments = [step(net, optimizer, batch) for _ in batches]
        turns[name].append(statistics.median(b - a for a, b in itertools.pairwise(moments[1:])))

    with replica(store, other) as (_, tolerant, its_optimizer):
        sgd = torch.optim.SGD(model.parameters(), lr=0)
        for turn in range(sized(20)):
            measure("torchft", tolerant, its_optimizer)
            init(store, str(turn))
            measure("plain", DistributedDataParallel(model), sgd)
            dist.barrier()
            dist.destroy_process_group()
            with pglife.world(), pglife.stage("train") as stage:
                measure("pglife", stage.ddp(model), sgd, stage.lockstep(range(12)))
    return turns


def die() -> None:
    time.sleep(0.05)  # by when the others wait in their all-reduce
    moment.value = time.monotonic()
    os.kill(os.getpid(), signal.SIGKILL)


def is_last() -> bool:
    return int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1


def loss_in_pglife() -> float | None:
    with contextlib.suppress(pglife.PeerLostError), pglife.stage("train"):
        for number in range(4):
            die() if number == 3 and is_last() else dist.all_reduce(torch.ones(4))
        return None
    return time.monotonic() - moment.value


def loss_in_torchft() -> float | None:
    """Through its manager, since the hook of its DDP raises at a failed all-reduce."""
    with replica(store := live_store(), nn.Linear(4, 4)) as (manager, _, _):
        for number in range(4):
            manager.start_quorum()
            manager.wait_quorum()
            die() if number == 3 and is_last() else manager.allreduce(torch.ones(4)).wait()
            if not manager.should_commit():
                return time.monotonic() - moment.value if number == 3 else None
        del store
        return None


def slowest(job: Callable[[], float | None], size: int) -> float:
    found = list(run_ranks(job, size).values())
    assert len(found) == size - 1 and None not in found, "a rank did not notice the loss"
    return float(max(found))


def main() -> None:
    logging.disable()
    heading("Work", "Time", "Baseline", "Ratio (quartiles)")
    turns = run_ranks(steps, 2)[0]
    for name in ("pglife", "torchft"):
        compare(f"A step under {name}, against plain DDP", turns[name], turns["plain"])
    for size in (2, 4)[: sized(2, 1)]:
        for name, job in (("pglife", loss_in_pglife), ("torchft", loss_in_torchft)):
            seconds = [slowest(job, size) for _ in range(sized(7, 1))]
            times = f"{show(statistics.median(seconds))}, at worst {show(max(seconds))}"
            row(f"From a kill until all know, {name}, {size} ranks", times, "", "")


if __name__ == "__main__":
    main()
