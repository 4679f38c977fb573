"""Rank 2 sleeps, rank 1 waits for it, and rank 0 for rank 1."""

import time

import torch
import torch.distributed as dist

import pglife

with pglife.world(grace=1), pglife.stage("train", timeout=3) as stage:
    time.sleep(60) if stage.rank == 2 else dist.recv(torch.ones(1), stage.rank + 1)
