"""What ``strict`` costs a healthy job, beside torch's own checks. The two take turns."""

import contextlib
import statistics
from collections.abc import Iterator

from measuring import compare, heading, run_ranks, sized, timed  # isort: skip

import torch
import torch.distributed as dist
from cost import Turns, init, live_store, ten_millisecond_model

import pglife

WAYS = "strict", "detail"


@contextlib.contextmanager
def group(way: str, store: dist.Store, turn: int) -> Iterator[None]:
    if way == "strict":
        with pglife.world(strict=True), pglife.stage("train"):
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


def measure(model: torch.nn.Module, batch: torch.Tensor) -> tuple[float, float]:
    """Time a step that also reduces its loss for the log, and that reduction alone.

    The gradients are reduced by hand, since under DETAIL torch's DDP crashes on gloo.
    """

    def step() -> None:
        (loss := model(batch).sum()).backward()
        for each in [loss.detach(), *(p.grad for p in model.parameters())]:
            dist.all_reduce(each)
        model.zero_grad()

    value = torch.ones(1)
    steps = [timed(step) for _ in range(10)][2:]
    calls = [timed(lambda: dist.all_reduce(value)) for _ in range(40)]
    return statistics.median(steps), statistics.median(calls)


def take_turns() -> Turns:
    store = live_store()
    turns: Turns = {f"{way} {work}": [] for way in WAYS for work in ("step", "call")}
    with group("plain", store, -1):
        model, batch = ten_millisecond_model()
    for turn in range(sized(30)):
        for way in WAYS[:: -1 if turn % 2 else 1]:
            with group(way, store, turn):
                step, call = measure(model, batch)
            turns[f"{way} step"].append(step)
            turns[f"{way} call"].append(call)
    pglife.world()(dist.barrier)()  # rank 0 holds the plain store until all have finished with it
    return turns


def main() -> None:
    heading("Work", "pglife", "Baseline", "Ratio (quartiles)")
    turns = run_ranks(take_turns, 2)[0]
    compare("A step with `strict`, against DETAIL", turns["strict step"], turns["detail step"])
    compare("The same for that all-reduce", turns["strict call"], turns["detail call"])


if __name__ == "__main__":
    main()
