"""Importing this makes "toy" the process's accelerator, for good, and registers `anymodel`.

That backend stands for those that only pglife's generic adapter serves. NCCL itself runs on
tests/emulator.

As `torch.toy`, this is also the device's module. TOY_VISIBLE lists the devices that it shows.
"""

import importlib
import os
import sys
import types

import torch
import torch.distributed as dist

from tests.model.build import built

sys.path.append(str(built()))
native = importlib.import_module("toy_native")
_initialised = False


def _visible():
    return os.environ.get("TOY_VISIBLE", "0,1,2,3,4,5,6,7").split(",")


def _lazy_init():
    global _initialised
    _initialised = True


def is_initialized():
    return _initialised or native.is_touched()


def is_available():
    return True


def device_count():
    return len(_visible())


def get_device_properties(index):
    _lazy_init()
    return types.SimpleNamespace(uuid=f"toy-{_visible()[index]}")


def _is_in_bad_fork():
    return False


_seeds = {}


def manual_seed_all(seed):
    """The device has no generator, and only remembers its state."""
    _seeds.update(dict.fromkeys(range(device_count()), seed % 256))


def get_rng_state(device):
    return torch.tensor([_seeds.get(device.index, 0)], dtype=torch.uint8)


def set_rng_state(state, device):
    _seeds[device.index] = int(state)


def get_amp_supported_dtype():
    return [torch.float16]


current_device = torch.accelerator.current_device_index
is_current_stream_capturing = native.is_capturing


class ToyGraph:
    def capture_begin(self):
        self._captured = native.Captured()
        native.set_capturing(True)

    def capture_end(self):
        assert not native.set_capturing(False), "the device was queried during the capture"


torch.utils.rename_privateuse1_backend("toy")
torch._register_device_module("toy", sys.modules[__name__])
if torch.__version__ < "2.9":  # which has no autograd fallback for a device that is added
    _library = torch.library.Library("_", "IMPL")
    _library.fallback(torch.library.fallthrough_kernel, "AutogradPrivateUse1")


def _create(options, _):
    return native.Model(options.store, options.group_rank, options.group_size, options.timeout)


dist.Backend.register_backend("anymodel", _create, extended_api=True, devices=["toy"])
dist.Backend.default_device_backend_map["toy"] = "anymodel"
