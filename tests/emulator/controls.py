"""What a rank on the emulator can ask it, and the faults that it can switch on for itself."""

import ctypes

_MAX_DEVICES = 16


def _call(name, *arguments, returns=None):
    function = getattr(ctypes.CDLL(None), f"emulator_{name}")
    function.restype = returns
    return function(*arguments)


def is_loaded():
    """Return whether this process runs on the emulator. The other functions need that."""
    return hasattr(ctypes.CDLL(None), "emulator_communicators")


def is_initialised():
    """Return whether the driver is initialised, after which a forked child cannot use CUDA."""
    return _call("is_initialised", returns=ctypes.c_bool)


def install_kernels():
    """Do now, without initialising the driver, what the first use of CUDA would otherwise do."""
    _call("install_kernels")


def communicators():
    """Return how many communicators this process has made and not yet freed."""
    return _call("communicators", returns=ctypes.c_int)


def events():
    """Return how many CUDA events this process has made and not yet destroyed."""
    return _call("events", returns=ctypes.c_int)


def contexts():
    """Return the indices of the devices on which this process has a context."""
    devices = range(_MAX_DEVICES)
    return [each for each in devices if _call("has_context", each, returns=ctypes.c_bool)]


def aborts():
    """Return how many calls of ncclCommAbort have begun in this process."""
    return _call("aborts", returns=ctypes.c_int)


def poison():
    """Make every later CUDA call fail, as a device-side assert does."""
    _call("poison")


def make_aborts_hang(hang=True):
    """Make each abort or revoke hang before it releases a kernel, until called with False."""
    _call("make_aborts_hang", hang)


def make_connecting_hang(hang=True):
    """Make new communicators and first calls hang, until this is called with False.

    No abort ends such a hang.
    """
    _call("make_connecting_hang", hang)


def make_aborts_wait_for_each_other(count):
    """Make the next ``count`` aborts release nothing until all of them have begun."""
    _call("make_aborts_wait_for_each_other", count)


def make_abort_fail():
    """Make the first abort of the newest communicator return an error, and release nothing."""
    _call("make_abort_fail")


def synchronize_holding_the_gil():
    """Wait for the current device as some of torch's calls do, without releasing the GIL."""
    ctypes.PyDLL(None).cudaDeviceSynchronize()
