"""What pglife adds to each collective. It takes turns with plain torch in the same processes.

The rows for NCCL need two GPUs, or ``python -m tests.emulator python benchmarks/hot_path.py``.
They give the CPU time of the threads that launch, which is the same whatever the device does.
"""

import contextlib
import functools
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from measuring import compare, heading, run_ranks, sized  # isort: skip

import torch
import torch.distributed as dist
from cost import Turns, live_store, thread_seconds
from torch import nn
from torch.distributed.fsdp import fully_shard

import pglife

Measure = Callable[[], float]
Hook = Callable[[Any], object]


@contextlib.contextmanager
def plain_group(backend: str, store: dist.Store) -> Iterator[None]:
    hook = sys.excepthook
    dist.init_process_group(backend, store=store, rank=int(os.environ["RANK"]), world_size=2)
    yield
    dist.barrier()
    dist.destroy_process_group()
    sys.excepthook = hook


def take_turns(backend: str, measure: Measure, count: int) -> Turns:
    """Measure in a plain group and in a stage by turns, and let each be the first by turns."""
    store = live_store()
    turns: Turns = {"plain": [], "stage": []}
    if backend == "nccl":
        os.environ["LOCAL_RANK"] = os.environ["RANK"]
        torch.cuda.set_device(int(os.environ["RANK"]))

    def without(turn: int) -> None:
        with plain_group(backend, dist.PrefixStore(str(turn), store)):
            turns["plain"].append(measure())

    def inside(turn: int) -> None:
        with pglife.world(backend=backend), pglife.stage("train"):
            turns["stage"].append(measure())

    for turn in range(count):
        for each in (without, inside)[:: -1 if turn % 2 else 1]:
            each(turn)
    pglife.world(backend="gloo")(dist.barrier)()  # Rank 0 holds the plain store until then.
    return turns


def all_reduce_on_gloo(clock: Callable[[], float]) -> float:
    value = torch.zeros(1)
    seconds = []
    for _ in range(sized(20)):
        began = clock()
        for _ in range(20):
            dist.all_reduce(value)
        seconds.append((clock() - began) / 20)
    return statistics.median(seconds)


def all_reduce_on_nccl(is_async: bool) -> float:
    value = torch.zeros(1, device="cuda")
    seconds = []
    for _ in range(sized(20)):
        began = time.thread_time()
        for _ in range(100):
            work = dist.all_reduce(value, async_op=is_async)
            if work is not None:
                work.wait()
        seconds.append((time.thread_time() - began) / 100)
        torch.cuda.synchronize()
    return statistics.median(seconds)


def under_hooks(measure: Measure, before: Hook, after: Hook) -> tuple[float, float]:
    """Measure in plain torch with these hooks, and then without."""
    group: Any = dist.group.WORLD
    group.register_pre_hook(0, before)
    group.register_post_hook(0, after)
    hooked = measure()
    group.unregister_pre_hook(0)
    group.unregister_post_hook(0)
    return hooked, measure()


def least_that_hooks_cost(backend: str, measure: Measure) -> dict[str, list[tuple[float, float]]]:
    """Time hooks that do nothing, and hooks that only read what any proof needs."""
    if backend == "nccl":
        torch.cuda.set_device(int(os.environ["RANK"]))
    hooks: dict[str, tuple[Hook, Hook]] = {
        "do nothing": (lambda _: None, lambda _: None),
        "only read the name, the shape and the Work": (
            lambda args: (args.name.value, args.input_tensors[0].shape),
            lambda args: args.work and (backend == "gloo" or args.work.get_future_result()),
        ),
    }
    with plain_group(backend, live_store()):
        return {
            name: [under_hooks(measure, *pair) for _ in range(sized(20))]
            for name, pair in hooks.items()
        }


def report_hooks(backend: str, measure: Measure) -> None:
    if hasattr(dist.ProcessGroup, "register_pre_hook"):
        found = run_ranks(functools.partial(least_that_hooks_cost, backend, measure), 2)[0]
        for name, pairs in found.items():
            compare(f"Without pglife on {backend}, hooks that {name}", *zip(*pairs, strict=True))


def launching_seconds() -> float:
    """Return the CPU time so far of this thread and of autograd's."""
    backward = (spent for name, spent in thread_seconds().values() if "autograd" in name)
    return time.thread_time() + sum(backward)


def fsdp2_step() -> float:
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(sized(100)))).cuda()
    for layer in model:
        fully_shard(layer)
    fully_shard(model)
    batch = torch.ones(4, 16, device="cuda")
    seconds = []
    for _ in range(sized(6)):
        began = launching_seconds()
        model(batch).sum().backward()
        torch.cuda.synchronize()
        seconds.append(launching_seconds() - began)
    return statistics.median(seconds[1:])


def report(work: str, backend: str, measure: Measure, count: int) -> None:
    turns = run_ranks(functools.partial(take_turns, backend, measure, count), 2)[0]
    compare(work, turns["stage"], turns["plain"])


def main() -> None:
    heading("Work", "pglife", "Plain torch", "Ratio (quartiles)")
    for name, clock in {"wall": time.perf_counter, "CPU": time.process_time}.items():
        measure = functools.partial(all_reduce_on_gloo, clock)
        report(f"An all-reduce of one number on gloo, {name} time", "gloo", measure, sized(20))
    report_hooks("gloo", functools.partial(all_reduce_on_gloo, time.process_time))
    if run_ranks(torch.cuda.device_count, 1)[0] < 2:
        print("The rows for NCCL are left out, since there are not two GPUs.")
        return
    for work, is_async in {"on NCCL": False, "with `async_op`, and its wait": True}.items():
        measure = functools.partial(all_reduce_on_nccl, is_async)
        report(f"An all-reduce {work}", "nccl", measure, sized(10))
    report_hooks("nccl", functools.partial(all_reduce_on_nccl, False))
    report("An FSDP2 step of 100 small layers", "nccl", fsdp2_step, sized(6))


if __name__ == "__main__":
    main()
