"""A user's code, which is only type-checked. mypy fails on an ignore that is not needed."""

import signal
from concurrent.futures import Future
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from typing_extensions import assert_type

import pglife


def blocks(loader: list[torch.Tensor]) -> None:
    with pglife.world(timeout=timedelta(minutes=5), grace=10, warn_after=5, strict=True) as world:
        assert_type(world, pglife.Stage)
    with pglife.stage("train", ranks=range(2), deadline=60) as stage:
        assert_type(stage.ddp(torch.nn.Linear(1, 1), static_graph=True), DistributedDataParallel)
        for batch in stage.lockstep(loader):
            assert_type(batch, torch.Tensor)
        stage.barrier("saved", timeout=1.5)
        assert_type(stage.any(batch.isnan()), bool)
    with pglife.split("rl", {"actor": [0], "learner": (1, 2)}) as stage:
        assert_type(stage.part, str | None)
        assert_type(stage.parts["actor"], tuple[int, ...])
        dist.barrier(stage.parent.group)
        stage.parent.group.size()
        stage.parent.gruop  # type: ignore[union-attr]  # noqa: B018
        stage.transfer(torch.nn.Linear(1, 1), source="learner", to=["actor"])
        stage.transfer({"weight": torch.ones(1)}, source="learner")
        assert_type(stage.ranks, tuple[int, ...])
    with pglife.group([0, 1]) as group:
        assert_type(group, dist.ProcessGroup)
    assert_type(pglife.current().device, torch.device)


@pglife.stage
def bare(epochs: int) -> float:
    return epochs / 2


@pglife.stage("all", retries=2, retry_on=(OSError, MemoryError))
def on_all(epochs: int, *, name: str) -> str:
    return name * epochs


@pglife.stage("some", ranks=[0])
def on_some() -> float:
    return 0.5


@pglife.stage("shared", ranks=[0], share=True)
def shared() -> float:
    return 0.5


@pglife.world(backend="gloo")
def main(seed: int) -> int:
    return seed


@pglife.split("parts", {"a": [0], "b": [1]}, share=True)
def of_parts() -> float:
    return 0.5


def results() -> None:
    assert_type(of_parts(), dict[str, float])
    assert_type(pglife.map(bare, range(3), ranks_each=2), list[float])
    assert_type(pglife.map(bare, [1], return_exceptions=True), list[float | pglife.StageError])
    pglife.map(bare, (each for each in [1]))  # type: ignore[call-overload]
    assert_type(bare(1), float)
    assert_type(on_all(1, name="a"), str)
    assert_type(on_some(), float | None)
    assert_type(shared(), float)
    assert_type(pglife.spawn(main, 2, args=(1,)), list[int])


def errors(error: pglife.PeerFailedError) -> None:
    assert_type(pglife.caused_by(error, OSError, MemoryError), bool)
    assert_type((error.stage, error.ranks, error.traceback), tuple[str, tuple[int, ...], str])


def loading(model: torch.nn.Module) -> None:
    record = pglife.load(Path("runs"), "train", record="progress-4")
    assert_type(list(record), list[str])
    model.load_state_dict(record["model"])
    pglife.load("runs", "train", "progress-4")  # type: ignore[call-arg]


def mistakes() -> None:
    on_all("one", name="a")  # type: ignore[arg-type]
    main()  # type: ignore[call-arg]
    pglife.stage("a", timeout=[10])  # type: ignore[call-overload]
    pglife.stage("a", [0])  # type: ignore[call-overload]
    pglife.stage("a", timout=1)  # type: ignore[call-overload]
    pglife.split("a", {"b": [0]}, retries=1)  # type: ignore[call-overload]
    pglife.map(bare, [1], retries="2")  # type: ignore[call-overload]
    pglife.world(retries=1)  # type: ignore[call-arg]


@pglife.stage("resumed", resume=Path("runs"), version=2, stop_on=[signal.SIGTERM, "USR1"])
def resumed(future: Future[int]) -> None:
    stage = pglife.current()
    assert_type(stage.wait_for(future), Future[int])
    loop = stage.lockstep(["a"], keep={"log": []}, save_every=60)
    assert_type((loop.index, next(loop)), tuple[int, str])
