"""NCCL's own calls, on torch's tensors, from whichever library torch uses: real or emulated.

torch's process groups put locks and watchdogs around these calls, which differ between releases
and would hide what NCCL itself does.
"""

import ctypes
import os
from pathlib import Path

import torch

from tests.support.leaks import until

SUCCESS = 0
INVALID_ARGUMENT = 4
INVALID_USAGE = 5
REMOTE_ERROR = 6
IN_PROGRESS = 7

_FLOAT32 = 7
_SUM = 0


class _UniqueId(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 128)]


def function(name):
    """Return the C function that torch would call, or None. It releases the GIL."""
    for library in (ctypes.CDLL(None), ctypes.CDLL(torch._C.__file__)):
        if hasattr(library, name):
            return getattr(library, name)
    return None


def _address(tensor):
    return ctypes.c_void_p(tensor.data_ptr())


def _layout(tensor):
    assert tensor.dtype == torch.float32
    return ctypes.c_size_t(tensor.numel()), _FLOAT32


class Communicator:
    """One of all the job's ranks. Its methods return NCCL's codes, and work on any thread."""

    def __init__(self):
        self.rank = int(os.environ["RANK"])
        self.size = int(os.environ["WORLD_SIZE"])
        self.device = self.rank % torch.cuda.device_count()
        self.handle = ctypes.c_void_p()
        torch.cuda.set_device(self.device)
        self.stream = torch.cuda.Stream()
        torch.cuda.set_stream(self.stream)

    def _share_id(self):
        path = Path("unique-id")
        if self.rank == 0:
            made = _UniqueId()
            assert function("ncclGetUniqueId")(ctypes.byref(made)) == SUCCESS
            path.with_suffix(".partial").write_bytes(bytes(made))
            path.with_suffix(".partial").rename(path)
        until(path.exists, "rank 0's id", 30)
        return _UniqueId.from_buffer_copy(path.read_bytes())

    def initialise(self):
        torch.cuda.set_device(self.device)
        arguments = ctypes.byref(self.handle), self.size, self._share_id(), self.rank
        return function("ncclCommInitRank")(*arguments)

    def _post(self, name, *arguments):
        torch.cuda.set_device(self.device)
        return function(name)(*arguments, self.handle, ctypes.c_void_p(self.stream.cuda_stream))

    def all_reduce(self, tensor, output=None):
        buffers = _address(tensor), _address(tensor if output is None else output)
        return self._post("ncclAllReduce", *buffers, *_layout(tensor), _SUM)

    def broadcast(self, tensor, root):
        return self._post("ncclBcast", _address(tensor), *_layout(tensor), root)

    def send(self, tensor, peer):
        return self._post("ncclSend", _address(tensor), *_layout(tensor), peer)

    def receive(self, tensor, peer):
        return self._post("ncclRecv", _address(tensor), *_layout(tensor), peer)

    def error(self):
        code = ctypes.c_int()
        assert function("ncclCommGetAsyncError")(self.handle, ctypes.byref(code)) == SUCCESS
        return code.value

    def abort(self):
        return function("ncclCommAbort")(self.handle)

    def revoke(self):
        return function("ncclCommRevoke")(self.handle, 0)

    def destroy(self):
        return function("ncclCommDestroy")(self.handle)
