"""What the benchmarks share: forked ranks on loopback, and figures with their spread."""

import multiprocessing
import os
import platform
import socket
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

os.environ.update(RES_OPTIONS="attempts:0", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")

import torch
import torch._dynamo  # or each forked rank would import it for its first DDP

FORK = multiprocessing.get_context("fork")


def sized(full: int, quick: int = 2) -> int:
    """``--quick`` only shows that the benchmarks run. Its figures mean nothing."""
    return quick if "--quick" in sys.argv else full


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return int(sock.getsockname()[1])


def run_ranks(function: Callable[[], Any], size: int, seconds: float = 900) -> dict[int, Any]:
    """Run ``function`` on each rank of a new job. Gives the results of those that return."""
    port, results = free_port(), FORK.SimpleQueue()

    def main(rank: int) -> None:
        place = {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        os.environ.update({name: str(value) for name, value in place.items()})
        results.put((rank, function()))

    sys.stdout.flush()
    ranks = [FORK.Process(target=main, args=(rank,)) for rank in range(size)]
    deadline = time.monotonic() + seconds
    for each in ranks:
        each.start()
    for each in ranks:
        each.join(max(0, deadline - time.monotonic()))
    if late := [each for each in ranks if each.is_alive()]:
        for each in late:
            each.kill()
        raise TimeoutError(f"{len(late)} ranks did not finish in {seconds} s")
    found = {}
    while not results.empty():
        rank, found[rank] = results.get()
    return found


def timed(function: Callable[[], object]) -> float:
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def show(seconds: float) -> str:
    if abs(seconds) >= 0.9995:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if abs(seconds) >= 0.9995e-3 else f"{seconds * 1e6:.3g} us"


def spread(ratios: Sequence[float]) -> str:
    if len(ratios) == 1:
        return f"{ratios[0]:.3g}x"
    low, middle, high = statistics.quantiles(ratios, method="inclusive")
    return f"{middle:.3g}x ({low:.3g}-{high:.3g})"


def compare(work: str, ours: Sequence[float], theirs: Sequence[float]) -> None:
    """One row from paired turns: both medians, then the median ratio with its quartiles."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    times = (show(statistics.median(each)) for each in (ours, theirs))
    row(work, *times, spread(ratios))


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*cells: str) -> None:
    cores = len(os.sched_getaffinity(0))
    print(f"\ntorch {torch.__version__}, Python {platform.python_version()}, {cores} cores\n")
    row(*cells)
    print("|---" * len(cells) + "|")
