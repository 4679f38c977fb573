"""What diagnosis costs a healthy job: always, and with ``strict``. The ways take turns."""

import contextlib
import statistics
from collections.abc import Iterator

from measuring import compare, heading, row, run_ranks, sized, timed  # isort: skip

import torch
import torch.distributed as dist
from cost import Turns, init, live_store, ten_millisecond_model, watching_share
from torch.nn.parallel import DistributedDataParallel

import pglife

WAYS = "plain", "stage", "strict", "detail"


@contextlib.contextmanager
def group(way: str, store: dist.Store, turn: int) -> Iterator[None]:
    if way in ("stage", "strict"):
        with pglife.world(strict=way == "strict"), pglife.stage("train"):
            yield
        return
    dist.set_debug_level(dist.DebugLevel.DETAIL if way == "detail" else dist.DebugLevel.OFF)
    init(store, f"{way} {turn}")
    dist.set_debug_level(dist.DebugLevel.OFF)  # the group keeps its checks
    kept = dist.group.WORLD  # a wrapper that frees its own group can deadlock
    yield
    dist.barrier()
    dist.destroy_process_group()
    del kept


def measure(model: torch.nn.Module, batch: torch.Tensor, way: str) -> tuple[float, float]:
    """A step that also reduces its loss for the log, and that reduction alone."""

    def step() -> None:
        (loss := net(batch).sum()).backward()
        for each in [loss.detach(), *(p.grad for p in model.parameters() if by_hand)]:
            dist.all_reduce(each)
        model.zero_grad()

    by_hand = way in ("strict", "detail")  # under DETAIL, torch's DDP crashes on gloo
    net, value = model if by_hand else DistributedDataParallel(model), torch.ones(1)
    steps = [timed(step) for _ in range(10)][2:]
    calls = [timed(lambda: dist.all_reduce(value)) for _ in range(40)]
    return statistics.median(steps), statistics.median(calls)


def take_turns() -> Turns:
    store = live_store()
    turns: Turns = {f"{way} {work}": [] for way in WAYS for work in ("step", "call")}
    with group("plain", store, -1):
        model, batch = ten_millisecond_model()
    for turn in range(sized(100)):
        for way in WAYS[turn % 4 :] + WAYS[: turn % 4]:
            with group(way, store, turn):
                step, call = measure(model, batch, way)
            turns[f"{way} step"].append(step)
            turns[f"{way} call"].append(call)
    pglife.world()(dist.barrier)()  # rank 0 holds the plain store until all have finished with it
    return turns


def main() -> None:
    heading("Work", "pglife", "Baseline", "Ratio (quartiles)", "Target")
    turns = run_ranks(take_turns, 2)[0]
    compare("A step, against plain torch", turns["stage step"], turns["plain step"], "1.01x")
    compare("An all-reduce of one number", turns["stage call"], turns["plain call"], "")
    share = max(run_ranks(watching_share, 2).values())
    row("pglife's threads during steps, of one core", f"{share:.2%}", "", "", "1%")
    compare(
        "A step with `strict`, against DETAIL", turns["strict step"], turns["detail step"], "1x"
    )
    compare("The same for that all-reduce", turns["strict call"], turns["detail call"], "1x")


if __name__ == "__main__":
    main()
