import torch.multiprocessing as mp

import pglife


def worker(index):
    with pglife.stage("train"):
        print("trained alone")


if __name__ == "__main__":
    mp.start_processes(worker, nprocs=3, start_method="fork")
