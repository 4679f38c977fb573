"""A script whose first import of torch is pglife's."""

from pglife import current, stage

# isort: split
import torch.distributed as dist

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
print(current().name, stage("a")(dist.get_world_size)())
