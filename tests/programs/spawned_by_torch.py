import runpy

import torch.multiprocessing

import pglife


def worker(rank):
    with pglife.world(rank=rank, world_size=2):
        runpy.run_module("tests.support.two_stages", run_name="__main__")


if __name__ == "__main__":
    torch.multiprocessing.spawn(worker, nprocs=2)
