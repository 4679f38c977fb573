"""Imports the checkpoint package only once a stage is open."""

import sys
import time

import torch

import pglife

finders = list(sys.meta_path)
with pglife.stage("train"):
    assert "torch.distributed.checkpoint" not in sys.modules
    from torch.distributed.checkpoint import FileSystemWriter, async_save

    class Slow(FileSystemWriter):
        def write_data(self, *args):
            time.sleep(0.3)
            return super().write_data(*args)

    future = async_save({"a": torch.ones(1)}, storage_writer=Slow("a"))
assert future.done()
pglife.shutdown()
assert not [
    each for each in sys.meta_path if "pglife" in type(each).__module__ and each not in finders
]
print("done")
