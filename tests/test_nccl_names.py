"""Every name and signature of NCCL that pglife uses, against a CUDA build. It needs no GPU."""

import ctypes
import inspect
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from pglife._torch import backends, names
from pglife._torch.adapters import nccl
from pglife._torch.following import graphs, recorder
from pglife._torch.names import c10d, native
from tests.support.jobs import ROOT
from tests.support.training import RELEASE

pytestmark = pytest.mark.skipif(not dist.is_nccl_available(), reason="torch was built without NCCL")

CLASSES = [
    getattr(native, name)
    for name in ("ProcessGroupNCCL", "ProcessGroupNCCL2", "ProcessGroupNCCLLazy")
    if hasattr(native, name)
]


def test_each_name_has_the_adapter_of_its_class():
    expected = {"nccl": nccl.OldNccl if RELEASE < (2, 15) else nccl.Nccl2}
    if RELEASE >= (2, 14):
        expected |= {"nccl2": nccl.Nccl2, "nccl-lazy": nccl.Nccl2}
    assert {name: type(backends.accelerator_of(name)) for name in expected} == expected
    assert all(dist.is_backend_available(name) for name in expected)
    is_new = native.ProcessGroupNCCL is getattr(native, "ProcessGroupNCCL2", None)
    assert is_new == (expected["nccl"] is nccl.Nccl2)


@pytest.mark.skipif(RELEASE != (2, 14), reason="only this release has both")
def test_a_variable_can_choose_nccl2():
    code = "from pglife._torch.backends import *; print(type(accelerator_of('nccl')).__name__)"
    environment = {**os.environ, "TORCH_DIST_USE_NCCL2": "1"}
    run = subprocess.run(
        [sys.executable, "-c", code], env=environment, cwd=ROOT, capture_output=True, timeout=100
    )
    assert run.stdout == b"Nccl2\n"


@pytest.mark.parametrize("kind", CLASSES, ids=lambda kind: kind.__name__)
def test_what_is_asked_of_a_backend(kind):
    for method in ("abort", "shutdown", "get_error", "name", "_get_sequence_number_for_group"):
        assert f"{method}(self: " in getattr(kind, method).__doc__
        assert "," not in getattr(kind, method).__doc__.partition(")")[0]
    assert "tensors" in kind.allreduce.__doc__
    assert isinstance(inspect.getattr_static(kind, "options"), property)
    assert {"SUCCESS", "TIMEOUT"} <= set(native.ErrorType.__members__)


def test_the_options():
    options = dist.ProcessGroupNCCL.Options()
    assert options._timeout == nccl.DEFAULT_TIMEOUT
    assert options.global_ranks_in_group == dist.distributed_c10d.BarrierOptions().device_ids == []
    assert c10d._get_default_timeout("nccl") is nccl.DEFAULT_TIMEOUT
    assert backends.default_timeout("nccl") == 600


def test_torch_reads_each_variable_that_is_set_for_it():
    adapter = backends.accelerator_of("nccl")
    variables = adapter.environment(None)
    assert (variables["TORCH_NCCL_ASYNC_ERROR_HANDLING"], names.lost) == ("0", {})
    home = Path(torch.__file__).parent
    headers = (home / "include/torch/csrc/distributed/c10d").rglob("*.hpp")
    text = "".join(path.read_text() for path in headers)
    assert [name for name in variables if f'"{name}"' not in text] == []
    assert "NoHandling = 0" in text


def test_the_recorder_can_be_dumped():
    adapter = backends.accelerator_of("nccl")
    recorder.start_recorder()
    assert pickle.loads(adapter.dump("nccl2", True)).get("entries", []) == []


def test_graphs_and_captures():
    assert torch.cuda.CUDAGraph in graphs.graph_classes("cuda")
    assert "capture_end" in vars(torch.cuda.CUDAGraph)
    assert callable(torch.cuda.is_current_stream_capturing)
    assert hasattr(torch._C._CudaDeviceProperties, "uuid")


@pytest.mark.skipif(RELEASE < (2, 16), reason="NCCL2 takes its device in another way")
def test_nccl2_connects_on_the_device_that_the_group_is_bound_to():
    options, group = native._DistributedBackendOptions(), dist.ProcessGroup(dist.HashStore(), 0, 1)
    options.process_group, group.bound_device_id = group, torch.device("cuda", 6)
    assert c10d._nccl2_device(options) == torch.device("cuda", 6)


def test_the_c_functions_that_are_called_without_torch():
    adapter = backends.accelerator_of("nccl")
    calls = adapter.native_synchronize(torch.device("cuda", 3))
    assert [(each.__name__, *rest) for each, *rest in calls] == [
        ("cudaSetDevice", 3),
        ("cudaDeviceSynchronize",),
    ]
    assert ctypes.c_int.in_dll(ctypes.CDLL(torch._C.__file__), nccl.LOG_LEVEL).value in range(4)
    assert int(native.WorkResult.SUCCESS) == 0


@pytest.mark.skipif(RELEASE < (2, 15), reason="NCCL2 is not yet the default")
def test_nccl2_can_be_revoked():
    assert nccl._c_function("ncclCommRevoke") is not None
    assert isinstance(inspect.getattr_static(native.ProcessGroupNCCL2, "comm_ptr"), property)


def test_the_handle_of_the_current_stream_has_a_name():
    assert callable(names.find(nccl.RAW_STREAM))
