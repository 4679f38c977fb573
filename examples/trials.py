"""Tune a learning rate: a stage for each trial, some of which fail, then two trials at a time.

torchrun --nproc-per-node=2 examples/trials.py
"""

import torch
import torch.distributed as dist
from torch import nn

import pglife

RATES = [0.001, 30.0, 0.01, 300.0, 0.1, 0.3]


class Diverged(Exception):
    pass


def trial(rate: float) -> float:
    stage = pglife.current()
    torch.manual_seed(0)
    inputs = torch.randn(256, 8).to(stage.device)[stage.rank :: stage.size]
    model = stage.ddp(nn.Linear(8, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    for _ in range(50):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True))
        if stage.rank == 0 and loss > 1e6:  # one rank raises; the others are in backward
            raise Diverged
        loss.backward()
        optimizer.step()
    mean = loss.detach() / stage.size
    dist.all_reduce(mean)
    return mean.item()


def attempt(rate: float) -> float | None:
    try:
        return pglife.stage(f"rate {rate}")(trial)(rate)
    except Exception as error:
        # The culprit has Diverged and its peers PeerFailedError; this is true on all of them.
        if not pglife.caused_by(error, Diverged):
            raise
        return None


def show(title: str, losses: dict[float, float | None]) -> None:
    if pglife.current().rank == 0:
        print(title)
        for rate, loss in sorted(losses.items()):
            print(f"  rate {rate:<6g}", "diverged" if loss is None else f"loss {loss:.4f}")


@pglife.world()
def main() -> None:
    show("one trial at a time", {rate: attempt(rate) for rate in RATES})

    size = pglife.current().size
    if size == 1:
        return
    with pglife.split("pairs", {"even": range(0, size, 2), "odd": range(1, size, 2)}) as half:
        # Each trial has a stage inside the part, so that its failure spares the other part.
        mine = {rate: attempt(rate) for rate in RATES[half.part == "odd" :: 2]}
    everyone: list[dict[float, float | None]] = [{}] * size
    dist.all_gather_object(everyone, mine)
    show("two trials at a time", everyone[0] | everyone[1])


if __name__ == "__main__":
    main()
