"""Train a teacher, distil it into a student, and evaluate both on one rank.

python examples/distil.py
torchrun --nproc-per-node=2 examples/distil.py runs/distil

Given a folder, it can be interrupted, and goes on from there when it is started again.
"""

import argparse
from collections.abc import Callable

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import pglife

EPOCHS = 30
BATCH = 64  # over all ranks
TEMPERATURE = 2.0

Loss = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]


def load() -> tuple[TensorDataset, TensorDataset]:
    pixels, labels = load_digits(return_X_y=True)
    parts = train_test_split(pixels / 16, labels, test_size=0.2, random_state=0, stratify=labels)
    train_x, test_x, train_y, test_y = map(torch.tensor, parts)
    return TensorDataset(train_x.float(), train_y), TensorDataset(test_x.float(), test_y)


def network(width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(64, width), nn.ReLU(), nn.Linear(width, 10))


def fit(module: nn.Module, data: TensorDataset, loss_of: Loss, keep: bool) -> nn.Module:
    stage = pglife.current()
    model = stage.ddp(module)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    sampler: DistributedSampler[int] = DistributedSampler(data)
    loader = DataLoader(data, max(1, BATCH // stage.size), sampler=sampler)
    for epoch in stage.lockstep(range(1, EPOCHS + 1), keep=keep):
        sampler.set_epoch(epoch)
        for batch in (batches := stage.lockstep(loader)):
            pixels, labels = (each.to(stage.device) for each in batch)
            optimizer.zero_grad()
            loss = loss_of(model(pixels), pixels, labels)
            loss.backward()
            optimizer.step()
            if stage.rank == 0 and epoch % 10 == 0 and batches.index == len(batches) - 1:
                print(f"{stage.name}: epoch {epoch}/{EPOCHS}, loss {loss.item():.4f}", flush=True)
    return model


@pglife.stage("evaluate", ranks=[0], share=True)
def evaluate(models: dict[str, nn.Module], data: TensorDataset) -> dict[str, float]:
    pixels, labels = (each.to(pglife.current().device) for each in data.tensors)
    with torch.no_grad():
        hits = {name: model(pixels).argmax(1) == labels for name, model in models.items()}
    return {name: each.float().mean().item() for name, each in hits.items()}


def main(folder: str | None) -> None:
    signals = ["SIGINT", "SIGTERM", "SIGUSR1"] if folder else None
    torch.manual_seed(0)
    train, test = load()

    @pglife.stage("teacher", resume=folder, stop_on=signals)
    def teach(data: TensorDataset) -> nn.Module:
        return fit(
            network(256), data, lambda logits, _, y: F.cross_entropy(logits, y), bool(folder)
        )

    model_a = teach(train)

    def imitation(logits: torch.Tensor, pixels: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
        with torch.no_grad():  # the teacher's old wrapper still works, frozen
            targets = F.softmax(model_a(pixels) / TEMPERATURE, dim=1)
        return F.cross_entropy(logits / TEMPERATURE, targets)

    with pglife.stage("student", resume=folder):
        model_b = fit(network(32), train, imitation, bool(folder))

    accuracies = evaluate({"teacher": model_a, "student": model_b}, test)
    root = pglife.current()
    if root.rank == root.size - 1:  # every rank has the result
        for name, accuracy in accuracies.items():
            print(f"{name}: held-out accuracy {accuracy:.1%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Distil a model of handwritten digits.")
    parser.add_argument("folder", nargs="?", help="where to keep the run's records")
    main(parser.parse_args().folder)
