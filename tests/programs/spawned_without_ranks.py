import torch.multiprocessing as mp

import pglife


def worker(index):
    with pglife.stage("train") as stage:
        assert stage.size == 1


if __name__ == "__main__":
    mp.start_processes(worker, nprocs=3, start_method="fork")
