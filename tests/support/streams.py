"""A data set that divides itself among the ranks, in a module that a worker can import."""

import os

import torch
import torch.distributed as dist


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, *, by_variables):
        self.by_variables = by_variables

    def __iter__(self):
        if self.by_variables:
            rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        else:
            rank, size = dist.get_rank(), dist.get_world_size()
        return ((item, os.getpid()) for item in range(rank, 6, size))
