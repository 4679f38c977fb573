"""Writes `records-N`, once for each format: run it on two ranks, with a new folder as argument.

The job stops inside its second stage. Use the oldest torch.
"""

import os
import signal
import sys

import torch

import pglife


def run(folder, ran, stop_at=None, number=2):
    # With a version, a record does not depend on the bytecode of one release of Python.
    options = {"ignore": ["ran", "stop_at"], "version": 1 if number > 1 else None}

    @pglife.stage("first", resume=folder, version={"data": [1, "b"]}, ignore="ran")
    def first(given, rate, rows):
        ran.append("first")
        torch.nn.init.constant_(given.weight, 3)
        made = pglife.current().ddp(torch.nn.Linear(1, 1))
        torch.nn.init.constant_(made.module.weight, 7)
        return made, {"rank": pglife.current().rank}

    made, own = first(given := torch.nn.Linear(2, 1), 0.5, torch.arange(3))
    with pglife.stage("second", resume=folder, **options) as stage:
        model, log = torch.nn.Linear(1, 1), []
        optimizer = torch.optim.Adam(model.parameters())
        for epoch in stage.lockstep(range(2), keep={"a": model, "b": optimizer, "log": log}):
            for batch in stage.lockstep(range(3)):
                ran.append((epoch, batch))
                log.append(3 * epoch + batch)
                model(torch.ones(1)).backward()
                optimizer.step()
                if (epoch, batch) == stop_at:
                    os.kill(os.getpid(), signal.SIGTERM)
    steps = optimizer.state[model.weight]["step"].item()
    return given.weight.tolist(), made.module.weight.tolist(), own, log, steps


if __name__ == "__main__":
    run(sys.argv[1], [], (1, 0))
