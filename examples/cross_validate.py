"""Cross-validate a classifier of handwritten digits, with a team of ranks for each fold.

torchrun --nproc-per-node=4 examples/cross_validate.py --ranks-each=2 runs/folds

Given a folder, it can be interrupted. Started again, with any number of teams, it skips the folds
that had finished, and after a SIGTERM the others go on from their step.
"""

import argparse
import functools
import statistics

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import StratifiedKFold
from torch import nn

import pglife

FOLDS, EPOCHS, BATCH = 5, 10, 64


def fit(
    fold: tuple[list[int], list[int]], pixels: torch.Tensor, labels: torch.Tensor, keeps: bool
) -> float:
    stage = pglife.current()
    train, test = (torch.tensor(rows) for rows in fold)
    pixels, labels = pixels.to(stage.device), labels.to(stage.device)
    model = stage.ddp(nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    keep = {"model": model, "optimizer": optimizer} if keeps else None
    for epoch in stage.lockstep(range(EPOCHS), keep=keep):
        order = torch.randperm(len(train), generator=torch.Generator().manual_seed(epoch))
        mine = train[order][stage.rank :: stage.size]
        for rows in stage.lockstep(mine.tensor_split(len(train) // BATCH)):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(pixels[rows]), labels[rows]).backward()
            optimizer.step()
    with torch.no_grad():
        accuracy = (model.module(pixels[test]).argmax(1) == labels[test]).float().mean().item()
    if stage.rank == 0:
        print(f"{stage.name}: {accuracy:.2%} on job ranks {list(stage.ranks)}", flush=True)
    return accuracy


def main(folder: str | None, ranks_each: int) -> None:
    torch.manual_seed(0)
    pixels, labels = load_digits(return_X_y=True)
    splits = StratifiedKFold(FOLDS, shuffle=True, random_state=0).split(pixels, labels)
    folds = [(train.tolist(), test.tolist()) for train, test in splits]
    data = {"pixels": torch.tensor(pixels / 16).float(), "labels": torch.tensor(labels)}
    fit_fold = functools.partial(fit, **data, keeps=bool(folder))

    accuracies = pglife.map(fit_fold, folds, ranks_each=ranks_each, name="fold", resume=folder)

    if pglife.current().rank == 0:
        mean, spread = statistics.mean(accuracies), statistics.stdev(accuracies)
        print(f"accuracy over {FOLDS} folds: {mean:.2%}, with a deviation of {spread:.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", help="where to keep the run's records")
    parser.add_argument("--ranks-each", type=int, default=1, help="the size of a team")
    main(**vars(parser.parse_args()))
