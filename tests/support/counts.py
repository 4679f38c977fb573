"""What must not grow with the number of stages."""

import torch.distributed as dist

from pglife._core import ops
from pglife._world.process import process
from tests.support import leaks


def settled_counts():
    dist.barrier()
    counts = *leaks.resources(), process.runtime.job.store.ask(ops.count_keys())
    dist.barrier()
    return counts


def keys_before_each(run):
    """Those in the store of the script's own group, before each of three runs."""
    dist.init_process_group("gloo")
    store, counts = dist.distributed_c10d._get_default_store(), []
    for _ in range(3):
        dist.barrier()
        counts.append(store.num_keys())
        dist.barrier()
        run()
    dist.barrier()
    return counts


def assert_flat(early, late):
    """A rank's pool of store connections, and the keys of a probe, vary by a few."""
    assert all(after <= before + 8 for before, after in zip(early, late, strict=True)), (
        early,
        late,
    )
