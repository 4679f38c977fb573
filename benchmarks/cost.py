"""What pglife costs beside plain torch. The two take turns in the same processes."""

import contextlib
import itertools
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from measuring import compare, free_port, heading, row, run_ranks, sized, timed  # isort: skip

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import pglife
from pglife._os import threads

Turns = dict[str, list[float]]


def live_store() -> dist.Store:
    port, rank = int(os.environ["MASTER_PORT"]), int(os.environ["RANK"])
    os.environ["MASTER_PORT"] = str(20000 + port % 9000)  # for pglife
    return dist.TCPStore("127.0.0.1", port, is_master=rank == 0, wait_for_workers=False)


def init(store: dist.Store, prefix: str) -> None:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group(
        "gloo", store=dist.PrefixStore(prefix, store), rank=rank, world_size=size
    )


def empty_stages() -> Turns:
    store, hook = live_store(), sys.excepthook
    turns: Turns = {
        "plain": [],
        "latency": [],
        "throughput": [],
        "reuse": [],
        "between": [],
        "init": [],
    }

    def by_hand(prefix: str) -> None:
        init(store, prefix)
        dist.barrier()
        dist.destroy_process_group()
        sys.excepthook = hook

    def init_alone(prefix: str) -> float:
        by_hand(f"{prefix} before")  # which brings the ranks together
        seconds = timed(lambda: init(store, prefix))
        dist.barrier()
        dist.destroy_process_group()
        return seconds

    def stage(reuse: bool = False) -> None:
        with pglife.stage("empty", reuse=reuse):
            pass

    def rested() -> float:
        time.sleep(0.05)  # the last group has been freed
        dist.barrier()
        return timed(stage)

    def mean(measure: Callable[[], float], count: int) -> float:
        return statistics.mean(measure() for _ in range(sized(count)))

    def median(measure: Callable[[], float], count: int) -> float:
        return statistics.median(measure() for _ in range(sized(count)))

    prefixes = map(str, itertools.count())
    for _ in range(sized(4)):
        by_hand(next(prefixes))
        turns["init"].append(median(lambda: init_alone(next(prefixes)), 9))
        turns["plain"].append(mean(lambda: timed(lambda: by_hand(next(prefixes))), 30))
        with pglife.world():
            turns["latency"].append(median(rested, 15))
            turns["throughput"].append(mean(lambda: timed(stage), 200))
            stage(reuse=True)
            turns["reuse"].append(mean(lambda: timed(lambda: stage(True)), 200))
            turns["between"].append(mean(lambda: stage() or timed(lambda: stage(True)), 50))
    by_hand("last")
    return turns


def ten_millisecond_model() -> tuple[nn.Module, torch.Tensor]:
    """The batch is sized on rank 0, so that forward and backward take about 10 ms."""
    model, rows = nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))), [256]
    for _ in range(3):
        batch = torch.ones(rows[0], 256)
        seconds = min(timed(lambda: model(batch).sum().backward()) for _ in range(5))  # noqa: B023
        rows = [round(rows[0] * 0.01 / seconds)]
        dist.broadcast_object_list(rows)
    return model, torch.ones(rows[0], 256)


def steps() -> Turns:
    """Many short turns, each giving its median step, since a shared machine's speed drifts."""
    store = live_store()
    turns: Turns = {"plain": [], "stage": [], "join": [], "lockstep": []}
    init(store, "sizing")
    model, batch = ten_millisecond_model()
    dist.destroy_process_group()

    def measure(
        name: str, net: DistributedDataParallel, batches: Iterable[int] = range(12)
    ) -> None:
        moments = []
        for _ in batches:
            net(batch).sum().backward()
            moments.append(time.perf_counter())
        turns[name].append(statistics.median(b - a for a, b in itertools.pairwise(moments[1:])))

    def without(turn: int) -> None:
        init(store, str(turn))
        measure("plain", net := DistributedDataParallel(model))
        with net.join():
            measure("join", net)
        del net
        dist.barrier()
        dist.destroy_process_group()

    def inside(turn: int) -> None:
        with pglife.world(), pglife.stage("train") as stage:
            measure("stage", net := DistributedDataParallel(model))
            measure("lockstep", net, stage.lockstep(range(12)))

    for turn in range(sized(50)):
        for each in (without, inside)[:: 1 if turn % 2 else -1]:
            each(turn)
    pglife.world()(dist.barrier)()  # rank 0 holds the plain store until all have finished with it
    return turns


def thread_seconds() -> dict[int, tuple[str, float]]:
    """The name and the CPU time of each thread, by the kernel's id."""
    found = {}
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # The thread has ended.
            nanoseconds = int((task / "schedstat").read_text().split()[0])
            found[int(task.name)] = (task / "comm").read_text(), nanoseconds / 1e9
    return found


def watching_share() -> float:
    """The time that pglife's threads take while DDP trains, as a part of the whole."""
    with pglife.stage("train"):
        model, batch = ten_millisecond_model()
        net = DistributedDataParallel(model)
        ours = [each.native_id or 0 for each in threads.running().values()]
        before = thread_seconds()
        seconds = sum(timed(lambda: net(batch).sum().backward()) for _ in range(sized(1000)))
        after = thread_seconds()
    return sum(after[each][1] - before[each][1] for each in ours if each in after) / seconds


def lockstep_alone() -> float:
    with pglife.world() as root:
        count = sized(5000, 50)
        return timed(lambda: list(root.lockstep(range(count)))) / count


RESTARTED = """
import os, sys, time, torch, torch.distributed as dist
attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
store, rank, size = next(dist.rendezvous("env://"))
dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=size)
net = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
net(torch.ones(4)).sum().backward()
if rank == 1:
    print(time.monotonic(), flush=True)
    if attempt == "0":
        raise OSError
net(torch.ones(4)).sum().backward()
os._exit(0)
"""


def restart_by_torchrun() -> float:
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "job.py")).write_text(RESTARTED)
        command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        command += ["--max-restarts=1", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        run = subprocess.run([*command, script], capture_output=True, text=True, timeout=200)
    fault, next_step = map(float, run.stdout.split())
    return next_step - fault


def restart_by_retry() -> float:
    moments = []
    logging.disable()

    @pglife.stage("train", retries=1)
    def train() -> None:
        stage = pglife.current()
        net = stage.ddp(nn.Linear(4, 4))
        net(torch.ones(4)).sum().backward()
        moments.append(time.monotonic())
        if stage.rank == 1 and stage.attempt == 1:
            raise OSError
        net(torch.ones(4)).sum().backward()

    train()
    return moments[-1] - moments[0]


def idle_shares() -> list[float]:
    """Of one core: a plain rank, a rank in a stage, and in that rank all but gloo's threads."""

    def idle() -> list[float]:
        def seconds() -> list[float]:
            threads = thread_seconds().values()
            ours = (spent for name, spent in threads if "gloo" not in name)
            return [sum(spent for _, spent in threads), sum(ours)]

        time.sleep(1)
        before = seconds()
        time.sleep(span := sized(10, 1))
        return [(after - then) / span for then, after in zip(before, seconds(), strict=True)]

    init(store := live_store(), "idle")
    plain, _ = idle()
    dist.barrier()
    dist.destroy_process_group()
    with pglife.stage("idle") as stage:
        del store
        shares = idle()
        stage.barrier()
    return [plain, *shares]


def growth() -> float:
    megabytes, last = [], sized(5000, 50)
    for number in range(1, last + 1):
        with pglife.stage("many") as stage:
            stage.ddp(nn.Linear(4, 4))(torch.ones(4)).sum().backward()
        if number in (last // 10, last):
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            megabytes.append(pages * os.sysconf("SC_PAGE_SIZE") / 1e6)
    return megabytes[1] - megabytes[0]


def main() -> None:
    heading("Work", "pglife", "Baseline", "Ratio (quartiles)")
    for size in (2, 4):
        turns = run_ranks(empty_stages, size)[0]
        compare(f"One empty stage, {size} ranks", turns["latency"], turns["plain"])
        compare(f"200 back to back, each, {size} ranks", turns["throughput"], turns["plain"])
        compare(f"torch's init alone, {size} ranks", turns["init"], turns["plain"])
        compare(f"With `reuse=True`, {size} ranks", turns["reuse"], turns["plain"])
        compare(f"The same after a plain one, {size} ranks", turns["between"], turns["plain"])
    turns = run_ranks(steps, 2)[0]
    compare("A DDP step in a stage", turns["stage"], turns["plain"])
    share = max(run_ranks(watching_share, 2).values())
    row("pglife's threads during such steps, of one core", f"{share:.2%}", "", "")
    compare("A `lockstep` step, against `join()`", turns["lockstep"], turns["join"])
    row("`lockstep` alone, each step", f"{run_ranks(lockstep_alone, 2)[0] * 1e3:.2f} ms", "", "")
    pairs = [(run_ranks(restart_by_retry, 2)[1], restart_by_torchrun()) for _ in range(sized(3, 1))]
    ours, theirs = zip(*pairs, strict=True)
    compare("From a fault to the next step", ours, theirs)
    plain, whole, own = map(max, zip(*run_ranks(idle_shares, 2).values(), strict=True))
    row("An idle rank, of one core", f"{whole:.2%}", f"{plain:.2%}", "")
    row("The same without gloo's threads", f"{own:.2%}", "", "")
    grown = max(run_ranks(growth, 2).values())
    row("Memory from stage 500 to 5,000", f"{grown:+.1f} MB", "", "")


if __name__ == "__main__":
    main()
