import atexit
import os
import time

import torch.distributed as dist

import pglife

atexit.register(time.sleep, int(os.environ["RANK"]))  # the culprit is slow to exit
with pglife.stage("train") as s:
    if s.rank == 1:
        raise ValueError("bad batch")
    dist.barrier()
