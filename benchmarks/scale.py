"""The protocol at up to 16,384 simulated ranks, and what its counts come to at 100,000."""

import contextlib
import sys
import time
from pathlib import Path
from typing import Any

from measuring import heading, row, run_ranks, show, sized  # isort: skip

import torch.distributed as dist

from pglife._core import ops
from pglife._store.client import Store
from pglife._store.server import Server

sys.path.append(str(Path(__file__).parents[1]))

from tests.sim.large import Cluster

PROJECTED = 100_000
WORK = {
    "meeting": "Meeting, with the world's entry",
    "stage": "A stage",
    "step": "A `lockstep` step",
    "failure": "A stage that fails",
    "deadlock": "A stage that deadlocks",
}
CONNECTING = 3  # requests of torch's client: it validates, pings, and adds itself to the workers


def seconds_a_request() -> float:
    """Of the real server's thread, with one request in each round trip."""
    count = sized(50_000, 500)
    with contextlib.closing(Server("127.0.0.1", 0)) as server:
        store = Store(server.address)
        before = time.process_time() - time.thread_time()
        for _ in range(count):
            store.ask(ops.add("count"))
        spent = time.process_time() - time.thread_time() - before
        store.close()
    return spent / count


def torchs_own() -> tuple[int, int]:
    """The requests and bytes of one rank in a real init with gloo."""
    inner, rank, size = next(dist.rendezvous("env://"))
    sizes: list[int] = []

    def counted(name: str) -> Any:
        def method(_: Any, key: Any, *more: Any) -> Any:
            reply = getattr(inner, name)(key, *more)
            values = [each for each in (*more, reply) if isinstance(each, bytes)]
            sizes.extend([len(str(key)) + 17 + sum(map(len, values)), *[0] * (name == "get")])
            return reply  # torch's get is a wait and then a read

        return method

    methods = {name: counted(name) for name in ("set", "get", "wait", "add", "check")}
    store = type("Counted", (dist.Store,), {**methods, "clone": lambda self: self})()
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    dist.barrier()
    return CONNECTING + len(sizes), sum(sizes)


def size_of(number: float) -> str:
    return f"{number / 1e6:.3g} MB" if number >= 999_500 else f"{number / 1e3:.3g} kB"


def main() -> None:
    service, projected = seconds_a_request(), {}
    heading("Work", "Ranks", "Requests, bytes", "The busiest rank", "Largest value", "Time")
    for size in (sized(1024, 32), 16_384)[: sized(2, 1)]:
        with Cluster(size, service) as cluster:
            for name, work in WORK.items():
                cost = getattr(cluster, name)()
                mean = f"{cost.mean('requests'):.1f}, {size_of(cost.mean('size'))}"
                most = f"{cost.most('requests'):,}, {size_of(cost.most('size'))}"
                row(work, f"{size:,}", mean, most, size_of(cost.largest), show(cost.seconds))
                # Counts for each rank are constant, and the store serves one request at a time.
                projected[work] = cost.seconds * (
                    PROJECTED / size if name != "step" else 6 / 5
                )  # levels
    print()
    for work, seconds in projected.items():
        print(f"{work}, at {PROJECTED:,} ranks: {show(seconds)}")
    print(f"\nThe real store's thread takes {service * 1e6:.1f} us for a request.")
    (few, small), (many, large) = (run_ranks(torchs_own, size)[1] for size in (2, 4))
    for size in (16_384, PROJECTED):
        requests, sent = (a + (b - a) * (size - 2) / 2 for a, b in ((few, many), (small, large)))
        counts = f"{requests:,.0f} requests and {size_of(sent)} for each rank"
        print(
            f"torch's init with gloo at {size:,} ranks: {counts}, {show(requests * size * service)}"
        )
        least = (CONNECTING + 2) * size * service
        print(f"With NCCL, which reads one id: {CONNECTING + 2} requests, {show(least)}")


if __name__ == "__main__":
    main()
