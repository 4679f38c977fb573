"""Under torchrun, plain torch waits at this port for a store that nobody hosts."""

import os
import sys

import torch.distributed as dist

import pglife

pglife.protect()
os.environ["MASTER_PORT"] = sys.argv[1]
dist.init_process_group("gloo")
if dist.get_rank() == 1:
    raise KeyError("bad batch")
dist.barrier()
