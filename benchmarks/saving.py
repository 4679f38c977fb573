"""The time of a whole save on two ranks, beside `dcp.save` to the same disk or bucket.

The bucket is on moto's S3 server, on loopback, if moto and s3fs are installed.
"""

import functools
import importlib.util
import logging
import os
import sys
import tempfile
import time
import warnings
from pathlib import Path

from measuring import compare, heading, run_ranks, sized, timed  # isort: skip

import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import pglife

sys.path.append(str(Path(__file__).parents[1]))

from tests.support import s3


def saves(folder: str) -> tuple[list[float], list[float]]:
    """The seconds from the end of a step to its whole record, and for `dcp.save` of its model."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(2000, 2000) for _ in range(sized(12, 1))))
    ours, bare = [], []
    began = 0.0
    with pglife.stage("train", resume=f"{folder}/run", ignore="ours, bare, began") as stage:
        for _ in stage.lockstep(range(sized(9) + 2), keep={"model": model}, save_every=1e-6):
            stage._scope.record_store.await_record()
            ours.append(time.perf_counter() - began)
            for each in model.parameters():
                each.data += 1
            stage.barrier()
            save = functools.partial(dcp.save, model.state_dict(), checkpoint_id=f"{folder}/bare")
            bare.append(timed(save))
            stage.barrier()
            began = time.perf_counter()
    # No save comes before the first step, and a check of what can be kept follows it.
    return ours[2:], bare[2:]


def main() -> None:
    logging.disable()
    warnings.simplefilter("ignore")  # `dcp.save` warns that it overwrites, and cannot sync S3.
    heading("A save of 190 MB to", "pglife", "`dcp.save`", "Ratio (quartiles)")
    with tempfile.TemporaryDirectory() as home:
        compare("A local disk", *run_ranks(lambda: saves(home), 2)[0])
        if all(map(importlib.util.find_spec, ["moto", "s3fs"])):
            with s3.server(Path(home)) as server:
                os.environ.update(server.variables)
                url = f"s3://{server.new_bucket()}"
                compare("S3", *run_ranks(lambda: saves(url), 2)[0])


if __name__ == "__main__":
    main()
