"""Seconds from a fault until the last rank has its error: median and worst of 20 jobs."""

import contextlib
import ctypes
import functools
import logging
import os
import signal
import statistics
import subprocess
import time
from collections.abc import Callable
from typing import Any

from measuring import FORK, heading, row, run_ranks, show, sized  # isort: skip

import torch
import torch.distributed as dist

import pglife

JOBS, STALL = sized(7, 1), sized(60, 1)
SETTLED = 0.05  # by when the other ranks are blocked
moment = FORK.Value("d", lock=False)


def strike(action: Callable[[], object] = lambda: None, after: float = SETTLED) -> None:
    time.sleep(after)
    moment.value = time.monotonic()
    action()


def fail() -> None:
    raise OSError


def backward(net: Any) -> None:
    net(torch.ones(4)).sum().backward()


def collective(net: Any) -> None:
    dist.all_reduce(torch.ones(1))


def kill() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def dawdle() -> None:
    """Be late for a limit of one second, which the fault is the end of."""
    moment.value = time.monotonic() + 1
    for _ in range(3000):
        time.sleep(0.01)
        pglife.current().check()


def enter(name: str) -> None:
    with pglife.stage(name):
        pass


Scenario = tuple[Callable[[], object], Callable[[Any], object], type[BaseException]]
raises = functools.partial(strike, fail)

# What the last rank does, what the others do, and the cause that all must report.
SCENARIOS: dict[str, Scenario] = {
    "Raise; others in backward": (raises, backward, OSError),
    "Raise; others in a collective": (raises, collective, OSError),
    "Raise; others in `recv`": (
        raises,
        lambda _: dist.recv(torch.ones(1), dist.get_world_size() - 1),
        OSError,
    ),
    "Raise; others at the exit": (raises, lambda _: None, OSError),
    "Different collectives": (lambda: strike(dist.barrier), backward, pglife.DeadlockError),
    "A rank has left": (strike, collective, pglife.DeadlockError),
    "Different stages": (
        lambda: strike(lambda: enter("b")),
        lambda _: enter("a"),
        pglife.StageMismatchError,
    ),
    "SIGKILL": (lambda: strike(kill), collective, pglife.PeerLostError),
    "SIGKILL of the store's host": (lambda: strike(kill), collective, pglife.PeerLostError),
    "`timeout`, lateness": (dawdle, collective, pglife.StageTimeoutError),
    "`deadline`, lateness": (dawdle, collective, pglife.StageTimeoutError),
}


def failing_rank(name: str) -> float:
    culprit_does, others_do, cause = SCENARIOS[name]
    limits: dict[str, Any] = {each: 1 for each in ("timeout", "deadline") if each in name}
    try:
        with pglife.stage("train", **limits) as stage:
            net = stage.ddp(torch.nn.Linear(4, 4))
            culprit = 0 if "host" in name else stage.size - 1
            culprit_does() if stage.rank == culprit else others_do(net)
    except Exception as error:
        return time.monotonic() - moment.value if pglife.caused_by(error, cause) else float("inf")
    return float("inf")


def retrying_rank() -> float:
    @pglife.stage("train", retries=1)
    def train() -> float:
        stage = pglife.current()
        if stage.attempt == 1:
            raises() if stage.rank == 0 else collective(None)
        return time.monotonic() - moment.value

    return train()


def interrupted_rank() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt, pglife.StageError), pglife.world() as root:
        pids = [0] * root.size
        dist.all_gather_object(pids, os.getpid())
        if root.rank == 0:
            strike(lambda: [os.kill(pid, signal.SIGINT) for pid in reversed(pids)])
            time.sleep(30)
        collective(None)


def interrupt(size: int) -> float:
    run_ranks(interrupted_rank, size)
    return time.monotonic() - moment.value


def slow_rank() -> bool:
    with pglife.stage("train") as stage:
        if stage.rank == 1:
            ctypes.PyDLL(None).sleep(STALL)
        elif stage.rank == 0:
            subprocess.run(
                ["sh", "-c", f"kill -STOP $PPID; sleep {STALL}; kill -CONT $PPID"], check=True
            )
        collective(None)
    return True


def main() -> None:
    logging.disable()
    heading("Fault", "2 ranks: median, worst", "4 ranks: median, worst")

    def measure(name: str, job: Callable[[int], float]) -> None:
        samples = ([job(size) for _ in range(JOBS)] for size in (2, 4))
        row(name, *(f"{show(statistics.median(s))}, {show(max(s))}" for s in samples))

    def slowest(rank: Callable[[], float], size: int) -> float:
        return max(run_ranks(rank, size).values())

    for name in SCENARIOS:
        measure(name, functools.partial(slowest, functools.partial(failing_rank, name)))
    measure("Ctrl-C, until no process is left", interrupt)
    measure("A retry's next attempt", functools.partial(slowest, retrying_rank))
    outcome = "no error" if len(run_ranks(slow_rank, 4)) == 4 else "FAILED"
    row(f"For {STALL} s, rank 0 stopped and rank 1 holding the GIL", "", outcome)


if __name__ == "__main__":
    main()
