"""What `resume` costs on two ranks, with a model of 100 MB. It takes turns with each baseline."""

import functools
import itertools
import logging
import os
import shutil
import signal
import statistics
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from measuring import compare, heading, row, run_ranks, show, sized, timed  # isort: skip

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils.data import DataLoader

import pglife

STEP = 0.01  # seconds


def large_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(1000, 1000) for _ in range(sized(25))))


def blocked(folder: Path) -> tuple[list[float], list[float]]:
    """The seconds between two steps with a periodic save, and with a bare `async_save`."""
    model, ours, bare = large_model(), [], []
    for turn in range(sized(21) + 1):
        with pglife.stage("train", resume=folder / str(turn)) as stage:
            side = dist.new_group(backend="gloo")
            options = {"checkpoint_id": folder / str(turn) / "bare", "process_group": side}
            next(steps := iter(stage.lockstep(range(2))))
            began = time.perf_counter()
            future = dcp.async_save(model.state_dict(), **options)
            next(steps)
            bare.append(time.perf_counter() - began)
            future.result()
            list(steps)
            next(steps := iter(stage.lockstep(range(2), keep={"model": model}, save_every=1e-6)))
            ours.append(timed(steps.__next__))
            list(steps)
        if stage.rank == 0:
            shutil.rmtree(folder / str(turn))
    return ours[1:], bare[1:]


def between_steps(folder: Path, items: Iterable[int]) -> tuple[list[float], list[float]]:
    """The median step of an empty loop, with `keep` and without."""
    model, turns = nn.Linear(4, 4), ([], [])
    for turn in range(sized(30)):
        with pglife.stage(f"turn {turn}", resume=folder) as stage:
            for keep in [None, {"model": model}][:: 1 if turn % 2 else -1]:
                moments = [time.perf_counter() for _ in stage.lockstep(items, keep=keep)]
                gaps = (b - a for a, b in itertools.pairwise(moments))
                turns[keep is None].append(statistics.median(gaps))
                time.sleep(0.1)  # the loop's last record is being written
    return turns


def stop(folder: Path) -> tuple[float, float]:
    """When the signal was sent, and how long a plain save takes."""
    model, sent = large_model(), 0.0
    try:
        with pglife.stage("train", resume=folder) as stage:
            save = timed(lambda: dcp.save(model.state_dict(), checkpoint_id=folder / "bare"))
            for step in stage.lockstep(range(100), keep={"model": model}):
                if (step, stage.rank) == (5, 1):
                    sent = time.monotonic()
                    os.kill(os.getpid(), signal.SIGTERM)
                time.sleep(STEP)
    except pglife.Stopped:
        pass
    return sent, save


def skip(folder: Path) -> tuple[float, float]:
    """The seconds for the stage, and for `dcp.load` of a checkpoint of its result."""
    with pglife.world() as world:
        state = large_model().state_dict()
        if not (folder / "bare").exists():
            world.barrier()
            dcp.save(state, checkpoint_id=folder / "bare")

        def load() -> None:
            empty = {name: torch.empty_like(each) for name, each in state.items()}
            dcp.load(empty, checkpoint_id=folder / "bare")

        load()
        bare = timed(load)
        return timed(pglife.stage("train", resume=folder)(lambda: state)), bare


def main() -> None:
    logging.disable()
    heading("Work", "pglife", "Baseline", "Ratio (quartiles)", "Target")
    with tempfile.TemporaryDirectory() as home:
        folder = Path(home)
        compare("Blocked by a periodic save", *run_ranks(lambda: blocked(folder), 2)[0], "1.1x")
        for name, items in {"range": range(200), "loader": DataLoader(range(200), None)}.items():
            kept, plain = run_ranks(functools.partial(between_steps, folder / name, items), 2)[0]
            added = statistics.median(a - b for a, b in zip(kept, plain, strict=True))
            cells = show(added), show(STEP), f"{added / STEP:.2%}", "1%"
            row(f"What `keep` adds to a step over a {name}", *cells)
        ours, allowed = [], []
        for turn in range(sized(5, 1)):
            sent, save = run_ranks(lambda turn=turn: stop(folder / f"stop{turn}"), 2)[1]
            ours.append(time.monotonic() - sent)
            allowed.append(STEP + save + 1)
        compare("From a signal to the last exit", ours, allowed, "1x")
        _, *turns = (run_ranks(lambda: skip(folder / "skip"), 2)[0] for _ in range(sized(8)))
        compare("Skipping a stage", *zip(*turns, strict=True), "1.2x")


if __name__ == "__main__":
    main()
