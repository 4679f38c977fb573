"""``map`` against an ideal queue, and ``transfer`` and ``share`` against a raw broadcast."""

import functools
import heapq
import random
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from measuring import compare, heading, row, run_ranks, show, sized, timed  # isort: skip

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.fsdp import fully_shard

import pglife
from pglife._core import ops
from pglife._world.process import process

MB = 10**6
Turns = dict[str, list[float]]


def memory(field: str = "VmRSS") -> float:
    (found,) = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(found) * 1024 / MB


def peak(function: Callable[[], object]) -> float:
    """The most megabytes that the call adds."""
    Path("/proc/self/clear_refs").write_text("5")
    before = memory()
    function()
    return memory("VmHWM") - before


def together(function: Callable[[], object], group: dist.ProcessGroup) -> float:
    """From when all ranks are ready until all have finished."""
    dist.barrier(group)
    return timed(lambda: (function(), dist.barrier(group)))


def uneven(each: int) -> tuple[float, float]:
    """Items that sleep for 20 ms to 1 s. The ideal queue hands them out in order, at no cost."""
    draws = random.Random(0)
    lengths = [min(1, 0.02 + draws.expovariate(10)) for _ in range(sized(200, 4))]
    with pglife.world() as root:
        teams = [0.0] * (root.size // each)
        for length in lengths:
            heapq.heapreplace(teams, teams[0] + length)
        pglife.map(abs, range(4), ranks_each=each)
        run = functools.partial(pglife.map, time.sleep, lengths, ranks_each=each)
        return together(run, root.group), max(teams)


def many(each: int) -> tuple[float, float, int]:
    """Seconds for each item, and the megabytes and keys that the last nine tenths add."""
    count, seen = sized(5000, 20), []

    def work(item: int) -> None:
        if item in (count // 10, count - 1):
            assert process.runtime
            seen.append((memory(), process.runtime.job.store.ask(ops.count_keys())))

    with pglife.world():
        seconds = timed(lambda: pglife.map(work, range(count), ranks_each=each))
    return seconds / count, seen[1][0] - seen[0][0], seen[1][1] - seen[0][1]


def transfers(learners: int) -> Turns:
    turns: Turns = {"transfer": [], "raw": [], "by hand": []}
    with pglife.world() as root:
        parts = {"learner": range(learners), "actor": range(learners, root.size)}
        with pglife.split("rl", parts) as stage:
            layer = functools.partial(nn.TransformerEncoderLayer, 1024, 8, 4096)
            model = nn.Sequential(*(layer() for _ in range(sized(5, 1))))
            flat = torch.ones(sum(each.numel() for each in model.parameters()))
            if stage.part == "learner" and learners > 1:
                fully_shard(model)

            def by_hand() -> None:
                state = [None]
                if stage.part == "learner":
                    options = StateDictOptions(full_state_dict=True, cpu_offload=True)
                    state = [get_model_state_dict(model, options=options)]
                dist.broadcast_object_list(state, group=root.group, group_src=0)
                if stage.part == "actor":
                    model.load_state_dict(state[0])

            ways = {
                "transfer": functools.partial(stage.transfer, model, source="learner"),
                "raw": functools.partial(dist.broadcast, flat, group=root.group, group_src=0),
            }
            extra = max(peak(ways["transfer"]) for _ in range(2))
            for _ in range(sized(15, 1)):
                for name, way in ways.items():
                    turns[name].append(together(way, root.group))
            turns["by hand"] = [together(by_hand, root.group) for _ in range(sized(3, 1))]
    return {**turns, "extra": [extra], "size": [flat.nbytes / MB]}


def shares(megabytes: int) -> Turns:
    turns: Turns = {"share": [], "raw": []}
    with pglife.world() as root:
        value = torch.ones(megabytes * MB // 4 * (root.rank == 0))
        share = pglife.stage("share", ranks=[0], share=True)(lambda: value)

        def raw() -> torch.Tensor:
            dist.broadcast(
                found := value if root.rank == 0 else torch.empty(megabytes * MB // 4), 0
            )
            return found

        extra = peak(share)
        for _ in range(sized(9, 1)):
            for name, way in (("share", share), ("raw", raw)):
                turns[name].append(together(way, root.group))
    return {**turns, "extra": [extra]}


def main() -> None:
    heading("Work", "pglife", "Baseline", "Ratio (quartiles)")
    for each in (1, 2):
        ours, ideal = run_ranks(functools.partial(uneven, each), 4)[0]
        compare(f"200 uneven items, 4 ranks in teams of {each}", [ours], [ideal])
        seconds, grown, keys = run_ranks(functools.partial(many, each), each)[0]
        row(f"An empty item on a team of {each}", show(seconds), "", "")
        row("From item 500 to 5,000", f"{grown:+.1f} MB, {keys:+d} keys", "", "")
    for learners, actors in ((1, 1), (2, 2))[-sized(2, 1) :]:
        found = run_ranks(functools.partial(transfers, learners), learners + actors)
        turns, kind = found[0], "FSDP2 on 2 ranks to 2 plain" if learners > 1 else "1 rank to 1"
        work = f"`transfer` of {turns['size'][0]:.0f} MB, {kind}"
        compare(work, turns["transfer"], turns["raw"])
        by_hand = [statistics.median(turns["by hand"])] * len(turns["transfer"])
        compare("The same, against a full state dict", turns["transfer"], by_hand)
        extra = max(each["extra"][0] for each in found.values())
        row("Its extra memory", f"{extra:.1f} MB", "", "")
    for megabytes in (50, 150, 500)[: sized(3, 1)]:
        found = run_ranks(functools.partial(shares, megabytes), 2)
        compare(f"`share=True` of {megabytes} MB", found[0]["share"], found[0]["raw"])
    extra = max(each["extra"][0] for each in found.values())
    row(
        "Its extra memory",
        f"{extra:.0f} MB",
        f"{megabytes} MB",
        f"{extra / megabytes:.3g}x",
    )


if __name__ == "__main__":
    main()
