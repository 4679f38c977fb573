"""What ``pglife run`` costs a script. The two ways take turns."""

import contextlib
import functools
import itertools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

from measuring import compare, heading, row, run_ranks, show, sized, timed  # isort: skip

import torch
import torch.distributed as dist
from cost import Turns, ten_millisecond_model
from torch.nn.parallel import DistributedDataParallel

import pglife
from pglife._torch.patching.diversion import undiverted


@contextlib.contextmanager
def group(way: str, number: int, turns: Turns) -> Iterator[None]:
    """Each on a port of its own, at which plain torch cannot read old addresses."""
    url = f"tcp://127.0.0.1:{10000 + (int(os.environ['MASTER_PORT']) + number) % 9000}"
    rank = int(os.environ["RANK"])
    with undiverted() if way == "plain" else contextlib.nullcontext():
        time.sleep(0.02 + 0.02 * rank)  # plain torch would sleep for long if it found no store yet
        init = functools.partial(dist.init_process_group, "gloo", url, rank=rank, world_size=2)
        turns[f"{way} init"].append(timed(init))
        kept = dist.group.WORLD if number % 4 < 2 else None  # as a live DDP wrapper keeps it
        yield
        dist.barrier()
        turns[f"{way} {'kept' if kept else 'destroy'}"].append(timed(dist.destroy_process_group))
        del kept


def median_step(net: torch.nn.Module, batch: torch.Tensor) -> float:
    return statistics.median([timed(lambda: net(batch).sum().backward()) for _ in range(12)][2:])


def take_turns() -> Turns:
    pglife.protect()
    names = ("init", "destroy", "kept", "step", "call")
    turns: Turns = {f"{way} {name}": [] for way in ("plain", "ours") for name in names}
    with group("plain", 0, {name: [] for name in turns}):
        model, batch = ten_millisecond_model()
    value = torch.ones(1)
    for turn, way in itertools.product(range(sized(40)), (0, 1)):
        name = ("plain", "ours")[(turn + way) % 2]
        with group(name, 2 + 2 * turn + way, turns):
            turns[f"{name} step"].append(median_step(DistributedDataParallel(model), batch))
            calls = [timed(lambda: dist.all_reduce(value)) for _ in range(50)]
            turns[f"{name} call"].append(statistics.median(calls))
    return turns


def starts(code: str, count: int) -> tuple[list[float], list[float]]:
    """The command's own time: ``pglife run`` has replaced itself before it begins."""
    ask = [sys.executable, "-m", "pglife", "run", "printenv", "PYTHONPATH"]
    path = subprocess.run(ask, capture_output=True, text=True, check=True).stdout.strip()

    def start(**variables: str) -> Callable[[], object]:
        command, env = [sys.executable, "-c", code], {**os.environ, **variables}
        return lambda: subprocess.run(command, env=env, check=True)

    pairs = [(timed(start(PYTHONPATH=path)), timed(start())) for _ in range(count)]
    return [each[0] for each in pairs], [each[1] for each in pairs]


def added_to_an_import() -> float:
    """Return the time of what ``pglife run`` does after ``import torch``, whose own time varies."""
    code = (
        "import os, time, torch; began = time.perf_counter(); import pglife; pglife.protect(); "
        "print(time.perf_counter() - began, flush=True); os._exit(0)"
    )
    return float(subprocess.check_output([sys.executable, "-c", code]))


def more(work: str, ours: list[float], theirs: list[float]) -> None:
    extra = statistics.median(a - b for a, b in zip(ours, theirs, strict=True))
    medians = (show(statistics.median(each)) for each in (ours, theirs))
    row(work, *medians, f"{extra * 1e3:+.3g} ms")


def main() -> None:
    heading("Work", "Protected", "Plain", "Ratio (quartiles), or more")
    found = run_ranks(take_turns, 2)
    turns = found[1]  # It comes last to each init, and so waits for nobody.
    compare("A DDP step", turns["ours step"], turns["plain step"])
    more("An all-reduce of one number", turns["ours call"], turns["plain call"])
    more("An init", turns["ours init"], turns["plain init"])
    more("The first init", turns["ours init"][:1], turns["plain init"][:1])
    for rank, each in sorted(found.items()):
        more(f"A destroy on rank {rank}", each["ours destroy"], each["plain destroy"])
        more("The same while the script holds the group", each["ours kept"], each["plain kept"])
    more("A process that never imports torch", *starts("pass", sized(50)))
    added = statistics.median(added_to_an_import() for _ in range(sized(7, 1)))
    row("`import torch`", "", "", f"{added * 1e3:+.3g} ms")
    runs = [
        [timed(functools.partial(subprocess.run, [*prefix, "true"])) for _ in range(sized(20))]
        for prefix in ([sys.executable, "-m", "pglife", "run"], [])
    ]
    more("`pglife run` itself", runs[0], runs[1])


if __name__ == "__main__":
    main()
