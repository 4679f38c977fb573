"""A process that has imported torch, and forks a rank or a Python command on request.

A rank leaves through the interpreter's own exit, so its hooks and exit code are those of a script.
Taking torch's modules apart then costs more than most tests do, so a rank that has shown that it
has left nothing behind skips that last step.

With `--share`, it forks a zygote for each of pytest's workers, so that they share its imports.
"""

import atexit
import gc

if __name__ == "__main__":
    # Exit handlers run newest first, so this one comes before any import that may add another.
    last_exit_handlers = []
    atexit.register(lambda: [handler() for handler in last_exit_handlers])
    gc.disable()  # Imports make little garbage, and collections would take a fifth of their time.

import argparse
import contextlib
import faulthandler
import functools
import importlib.metadata
import json
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import weakref
from pathlib import Path

import torch

import pglife
from pglife._os.processes import die_with_parent
from pglife._pytest.forks import flush_files
from tests.support import leaks, spares, timings
from tests.support.site import quick_exit


def share(path, owner):
    """Listen in the background until the path or its owner has gone. Returns in each new zygote."""
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen()
        listener.settimeout(0.2)
        if os.fork():
            os._exit(0)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the zygotes.
        while os.path.exists(path) and leaks.is_alive(owner):
            with contextlib.suppress(TimeoutError), listener.accept()[0] as worker:
                if not os.fork():
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    _, streams, *_ = socket.recv_fds(worker, 1, 3)
                    for target, stream in enumerate(streams):
                        os.dup2(stream, target)
                        os.close(stream)
                    print(os.getpid(), flush=True)
                    return
    os._exit(0)


def serve():
    """Returns in each forked rank, with its order."""
    for line in sys.stdin:
        order = json.loads(line)
        if "poll" in order:
            pid, status = os.waitpid(order["poll"], os.WNOHANG)
            reply = os.waitstatus_to_exitcode(status) if pid else None
        elif not (reply := spares.fork()):
            return order
        print(json.dumps(reply), flush=True)
    os._exit(0)


def run(order):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    if "spare" in order:
        run_as_a_spare(order["spare"])
        return
    if not order["command"]:
        die_with_parent()
    if order["quick exit"]:
        exit_quickly()
    timings.assign(order["timings"])
    output = os.open(order["output"], os.O_WRONLY | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    faulthandler.enable()
    os.environ.update(order["environment"])
    os.chdir(order["folder"])
    if order["namespace"]:
        importlib.import_module("tests.support.hosts").enter(order["namespace"])
    if order["command"]:
        os.setsid()
    command = spares.stand_by(order["spares"]) or order["command"]
    # After a fork torch replaces its thread pool at first use, which autograd's threads race to do.
    torch.set_num_threads(1)
    if command:
        spares.run(command)
        return
    program = pickle.loads(Path(order["program"]).read_bytes())
    before = leaks.census()
    result = program()
    if order["tidy"]:
        pglife.shutdown()
        leaks.require_none(before)
    Path(order["result"]).write_bytes(pickle.dumps(result))
    if order["tidy"]:
        last_exit_handlers.clear()
        atexit._run_exitfuncs()
        os._exit(0)


def run_without_teardown(order):
    """Unless the program raises an error, end the process once its exit handlers have run."""

    def leave(code):
        flush_files()
        os._exit(code)

    try:
        run(order)
        last_exit_handlers[:] = [functools.partial(leave, 0)]
    except SystemExit as request:
        if isinstance(request.code, int):
            last_exit_handlers[:] = [functools.partial(leave, request.code)]
        raise


def run_as_a_spare(address):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as channel:
        channel.connect(address)
        command = spares.become(channel)
    exit_quickly()
    sys.stdin = open(os.devnull)  # noqa: SIM115
    torch.set_num_threads(1)
    spares.run(command)


def exit_quickly():
    quick_exit.skip_static_destructors()
    last_exit_handlers.append(quick_exit.keep_libraries)


def list_backends_once():
    """The newest torch reads every installed package's metadata to look up a backend by name."""
    group = "torch.distributed.backends"
    list_all = importlib.metadata.entry_points
    backends = list_all(group=group)
    importlib.metadata.entry_points = lambda **given: (
        backends if given == {"group": group} else list_all(**given)
    )


def keep_operators_at_exit():
    """Each rank would otherwise unregister the operators that torch's imports have defined."""
    for finalizer in list(weakref.finalize._registry):
        finalizer.atexit = False


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("modules", nargs="*", help="those that are installed are imported too")
    parser.add_argument("--share", nargs=2, metavar=("SOCKET", "PID"))
    options = parser.parse_args()
    sys.modules["triton"] = None  # which would report at exit that the frozen objects have leaked
    for name in ("_dynamo", "utils.flop_counter", "utils.serialization"):
        importlib.import_module(f"torch.{name}")
    for name in ("nn.functional", "checkpoint", "fsdp", "optim"):
        importlib.import_module(f"torch.distributed.{name}")
    for name in ("cloudpickle", "pytest"):
        importlib.import_module(name)
    # Dynamo's exit handler imports tabulate, if that is installed. The import evaluates a string,
    # at which Python 3.12 forgets an unhandled Ctrl-C, and exits with 1 instead of by SIGINT.
    for name in ("tabulate", *options.modules):
        with contextlib.suppress(ModuleNotFoundError):
            importlib.import_module(name)
    for name in pglife.__all__:
        getattr(pglife, name)
    # Some releases ask here whether there is a GPU. Asking CUDA would leave it dead in each rank.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    torch._dynamo.reset()  # which imports more, in each rank's first stage
    del os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"]
    torch.set_num_threads(1)
    # From Python 3.14 a fork server starts a loader's workers, and each would import these anew.
    if sys.version_info >= (3, 14):
        multiprocessing.set_forkserver_preload(["torch", "pytest", *options.modules])
    list_backends_once()
    keep_operators_at_exit()
    gc.freeze()
    # A rank unfreezes to look for tensors after a failure. These objects hold none, and each of its
    # later collections would walk through them.
    gc.whole_unfreeze, gc.unfreeze = gc.unfreeze, lambda: None
    gc.enable()
    if options.share:
        del sys.argv[1:]
        share(*options.share)
    order = serve()
    (run if order.get("teardown", True) else run_without_teardown)(order)
