"""What `resume` costs on two ranks, with a model of 100 MB. It takes turns with each baseline."""

import contextlib
import functools
import hashlib
import itertools
import logging
import os
import shutil
import signal
import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

from measuring import compare, heading, row, run_ranks, show, sized, timed  # isort: skip

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pglife
from pglife._resume.history import History
from pglife._world.process import process

STEP = 0.01  # seconds


def large_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(1000, 1000) for _ in range(sized(25))))


def blocked(folder: Path) -> tuple[list[float], list[float]]:
    """The seconds between two steps with a periodic save, and with a bare `async_save`."""
    model, ours, bare = large_model(), [], []
    for turn in range(sized(21) + 1):
        with pglife.stage("train", resume=folder / str(turn), ignore="ours, began") as stage:
            side = dist.new_group(backend="gloo")
            options = {"checkpoint_id": folder / str(turn) / "bare", "process_group": side}
            next(steps := iter(stage.lockstep(range(2))))
            began = time.perf_counter()
            future = dcp.async_save(model.state_dict(), **options)
            next(steps)
            bare.append(time.perf_counter() - began)
            future.result()
            list(steps)
            for step in stage.lockstep(range(3), keep={"model": model}, save_every=1e-6):
                if step == 2:  # The first step is followed by a check of what can be kept.
                    ours.append(time.perf_counter() - began)
                stage._scope.record_store.await_record()
                model[0].bias.data += 1
                stage.barrier()
                began = time.perf_counter()
        if stage.rank == 0:
            shutil.rmtree(folder / str(turn))
    return ours[1:], bare[1:]


def between_steps(folder: Path, items: Iterable[int]) -> tuple[list[float], list[float]]:
    """The median step of an empty loop, with `keep` and without."""
    model, turns = nn.Linear(4, 4), ([], [])
    for turn in range(sized(30)):
        with pglife.stage(f"turn {turn}", resume=folder) as stage:
            for keep in [None, {"model": model}][:: 1 if turn % 2 else -1]:
                moments = []
                for _ in stage.lockstep(items, keep=keep):
                    moments.append(time.perf_counter())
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
        train = pglife.stage("train", resume=folder)(lambda: large_model().state_dict())
        return timed(train), bare


def checking(folder: Path) -> tuple[list[float], list[float]]:
    """The seconds for a skip that only checks its inputs, and for one pass of the hash."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(2000, 2000) for _ in range(sized(63, 1))))
    data = TensorDataset(torch.rand(sized(10**6), 32), torch.arange(sized(10**6)))

    def one_pass() -> None:
        for each in *model.parameters(), *data.tensors:
            hashlib.sha256(each.detach().numpy()).digest()

    @pglife.stage("evaluate", resume=folder)
    def evaluate(model: nn.Module, data: TensorDataset) -> int:
        return len(model) + len(data)

    ours, bare = [], []
    for _ in range(sized(8)):
        with new_run():
            ours.append(timed(lambda: evaluate(model, data)))
        bare.append(timed(one_pass))
    return ours[1:], bare[1:]


@contextlib.contextmanager
def new_run() -> Iterator[None]:
    process.history = History()
    with pglife.world():
        yield


def many_files(folder: Path) -> tuple[list[float], list[float]]:
    """The seconds for a skip of a stage that names a large folder, and for a listing of that."""
    for number in range(sized(1000, 2)):
        (inner := folder / "images" / str(number)).mkdir(parents=True)
        for name in range(1000):
            os.mknod(inner / str(name))
    call = pglife.stage("index", resume=folder / "run")(lambda images: images.is_dir())
    ours, bare = [], []
    for _ in range(sized(4)):
        with new_run():
            ours.append(timed(lambda: call(folder / "images")))
        bare.append(timed(lambda: list(os.walk(folder / "images"))))
    return ours[1:], bare[1:]


def items_beside(folder: Path) -> tuple[list[float], list[float]]:
    """The seconds for an item that shares much data with the others, and for one that has none."""
    count = sized(200, 5)

    def each_item(name: str, rows: list[object], table: torch.Tensor) -> float:
        moments = []

        def work(number: int) -> int:
            moments.append(time.perf_counter())
            return number + len(rows) + len(table)

        pglife.map(work, range(count), resume=folder / name, ignore="moments")
        return statistics.median(b - a for a, b in itertools.pairwise(moments))

    alone = [each_item(f"alone {turn}", [], torch.ones(1)) for turn in range(sized(5))]
    rows = [{"text": str(each), "ids": [each, 1]} for each in range(sized(200_000))]
    table = torch.rand(sized(25 * 10**6))
    return [each_item(f"beside {turn}", rows, table) for turn in range(sized(5))], alone


def far_step(folder: Path) -> tuple[list[float], list[float]]:
    """The seconds until a resumed loop's first step, and for its sampler to come so far."""
    far, ours = sized(10**6), []
    loader = DataLoader(range(2 * far), shuffle=True)
    for turn in range(sized(4)):
        with (
            contextlib.suppress(pglife.Stopped),
            new_run(),
            pglife.stage("train", resume=folder, ignore="turn, ours, began") as stage,
        ):
            began = time.perf_counter()
            for _ in stage.lockstep(loader, keep=True):
                ours.append(time.perf_counter() - began)
                if not turn:  # To take a million steps would only cost time.
                    stage._scope.record_store.keeper._outer.index = far
                os.kill(os.getpid(), signal.SIGTERM)
    indices = functools.partial(itertools.islice, loader.batch_sampler, far, None)
    return ours[1:], [timed(lambda: next(indices())) for _ in ours[1:]]


def main() -> None:
    logging.disable()
    heading("Work", "pglife", "Baseline", "Ratio (quartiles)")
    with tempfile.TemporaryDirectory() as home:
        folder = Path(home)
        compare("Blocked by a periodic save", *run_ranks(lambda: blocked(folder), 2)[0])
        for name, items in {"range": range(200), "loader": DataLoader(range(200), None)}.items():
            kept, plain = run_ranks(functools.partial(between_steps, folder / name, items), 2)[0]
            added = statistics.median(a - b for a, b in zip(kept, plain, strict=True))
            cells = show(added), show(STEP), f"{added / STEP:.2%}"
            row(f"What `keep` adds to a step over a {name}", *cells)
        ours, allowed = [], []
        for turn in range(sized(5, 1)):
            sent, save = run_ranks(lambda turn=turn: stop(folder / f"stop{turn}"), 2)[1]
            ours.append(time.monotonic() - sent)
            allowed.append(STEP + save + 1)
        compare("From a signal to the last exit", ours, allowed)
        _, *turns = (run_ranks(lambda: skip(folder / "skip"), 2)[0] for _ in range(sized(8)))
        compare("Skipping a stage", *zip(*turns, strict=True))
        for title, measure in (
            ("Checking a 1 GB model and a million rows", checking),
            ("Checking a folder of a million files", many_files),
            ("A map's item that shares 200,000 rows and 100 MB", items_beside),
            ("Going on at step 1,000,000 of a loader", far_step),
        ):
            found = run_ranks(functools.partial(measure, folder / measure.__name__), 1)[0]
            compare(title, *found)


if __name__ == "__main__":
    main()
