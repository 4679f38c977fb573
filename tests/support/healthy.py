"""Small healthy programs of two ranks, from torch's documented behaviour and Python's.

Each must give the same results, output and exit codes with and without protection. A program
returns what it has seen, with exceptions as the names of their classes.
"""

import atexit
import code
import contextlib
import faulthandler
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from datetime import timedelta
from os import _exit
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.support import leaks, training
from tests.support.training import total

PROGRAMS = {}
PROBE = timedelta(seconds=1.5)  # A deadlock would be proven well within this.


def healthy(program):
    PROGRAMS[program.__name__] = program
    return program


def rank():
    return int(os.environ["RANK"])


def port():
    return int(os.environ["MASTER_PORT"])


def init(**options):
    dist.init_process_group("gloo", **options)


def finish(*seen):
    seen = *seen, total()
    dist.destroy_process_group()
    return seen


def raised_by(call):
    try:
        call()
    except RuntimeError as error:
        return type(error).__name__
    return None


def probe(call):
    """Rank 0 makes a call that rank 1 never joins, while rank 1 already waits for it elsewhere."""
    return finish(raised_by(call) if rank() == 0 else None)


# Timeouts


@healthy
def a_timeout_in_a_calls_options():
    init()
    side = dist.new_group()
    options = dist.AllreduceOptions()
    options.timeout = PROBE
    return probe(lambda: side.allreduce([torch.ones(1)], options).wait())


@healthy
def a_timeout_that_is_set_later():
    init()
    side = dist.new_group()
    total()
    side._get_backend(torch.device("cpu"))._set_default_timeout(PROBE)
    return probe(lambda: dist.barrier(side))


@healthy
def a_timeout_of_a_monitored_barrier():
    init()
    side = dist.new_group()
    return probe(lambda: dist.monitored_barrier(side, PROBE))


@healthy
def a_timeout_of_new_group():
    init()
    total()
    return probe(lambda: dist.new_group(timeout=PROBE))


@healthy
def an_init_that_nobody_joins():
    if rank() == 0:
        return raised_by(lambda: init(timeout=timedelta(seconds=1))), dist.is_initialized()
    return None


@healthy
def an_init_that_finds_no_store():
    if rank() == 1:
        return raised_by(lambda: init(timeout=timedelta(seconds=1))), dist.is_initialized()
    return None


# Stores, backends and groups


@healthy
def a_new_store_on_the_same_port_in_each_round():
    def one_round():
        store = dist.TCPStore("127.0.0.1", port(), 2, rank() == 0)
        init(store=store, rank=rank(), world_size=2)
        return finish()

    seen = []
    for number in range(3):
        seen.append(one_round())
        Path(f"round {number} {rank()}").touch()
        leaks.until(Path(f"round {number} 0").exists, "the old store's end")
    return seen


@healthy
def the_port_is_free_after_the_destroy():
    init()
    finish()
    if rank() == 0:
        socket.create_server(("127.0.0.1", port())).close()


class FolderStore(dist.Store):
    """This has only the methods that gloo calls."""

    def _path(self, key):
        return Path(key.encode().hex())

    def set(self, key, value):
        draft = Path(f"draft {rank()}")
        draft.write_bytes(value)
        draft.rename(self._path(key))

    def get(self, key):
        self.wait([key])
        return self._path(key).read_bytes()

    def wait(self, keys, timeout=None):
        leaks.until(lambda: all(self._path(key).exists() for key in keys), keys)


@healthy
def a_store_in_python():
    store = FolderStore()
    init(store=store, rank=rank(), world_size=2)
    return finish()


class InPython(dist.ProcessGroup):
    def getBackendName(self):
        return "InPython"


def new_group_in_python():
    def make(store, rank, size, timeout):
        return InPython(rank, size)

    dist.Backend.register_backend("in_python", make, devices=["cpu"])
    return dist.new_group(backend="in_python")


@healthy
def a_backend_in_python():
    init()
    return finish(new_group_in_python().name())


@healthy
def a_lazy_group_that_is_made_on_first_use():
    os.environ["TORCH_GLOO_LAZY_INIT"] = "1"
    init()
    side = dist.new_group() if rank() == 0 else None
    dist.barrier()
    return finish(total(group=side or dist.new_group()))


@healthy
def groups_objects_and_futures():
    init()
    own, _ = dist.new_subgroups(1)
    gathered = [None, None]
    dist.all_gather_object(gathered, {"rank": rank()})
    future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
    doubled = future.then(lambda done: 2 * done.value()[0]).wait().item()
    received = torch.zeros(1)
    both = [(dist.isend, torch.full([1], 7.0 + rank())), (dist.irecv, received)]
    for work in dist.batch_isend_irecv([dist.P2POp(*each, 1 - rank()) for each in both]):
        work.wait()
    ranks = dist.get_process_group_ranks(own)
    return finish(ranks, gathered, doubled, received.item(), own.group_name)


@healthy
def uneven_batches_under_join():
    init()
    net = DistributedDataParallel(training.model())
    with net.join():
        for _ in range(2 + rank()):
            net(torch.ones(4)).sum().backward()
    return finish([each.grad.sum().item() for each in net.parameters()])


@healthy
def a_server_that_receives_until_its_client_has_left():
    init()
    alone = dist.new_group([0])
    if rank() == 1:
        dist.send(torch.ones(1), 0)
        return dist.destroy_process_group()
    seen = [raised_by(lambda: dist.recv(torch.ones(1), 1)) for _ in range(2)]
    return seen, total(group=alone)


# Python


@healthy
def joining_every_thread():
    init()
    threading.Thread(target=time.sleep, args=(0.1,)).start()
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            thread.join()
    return finish(threading.active_count())


@healthy
def an_exit_handler_that_exits():
    init()
    atexit.register(os._exit, 7)
    return finish()


def work_on_after(hard_exit):
    alone = dist.new_group([0])
    total()
    if rank() == 1:
        Path("pid").write_text(str(os.getpid()))
        hard_exit()
    pid = leaks.until(lambda: Path("pid").exists() and Path("pid").read_text(), "its pid")
    leaks.until(lambda: not leaks.is_alive(pid), "its exit")
    time.sleep(0.3)  # In this time a death would be reported.
    return total(group=alone)


@healthy
def a_hard_exit_while_the_peer_works_on():
    init()
    return work_on_after(lambda: os.execv("/bin/true", ["true"]))


@healthy
def a_hard_exit_that_was_imported_by_name():
    init()
    return work_on_after(lambda: _exit(0))


@healthy
def a_hard_exit_that_was_registered_before_the_init():
    atexit.register(os._exit, 0)
    init()
    return work_on_after(sys.exit)


@healthy
def a_mock_that_ends_before_the_destroy():
    before = vars(dist.Work)["wait"]
    with mock.patch.object(dist.Work, "wait"):
        init()
    return finish(), vars(dist.Work)["wait"] is before


@healthy
def a_mock_that_ends_after_the_destroy():
    init()
    total()  # Otherwise a rank may close its connections while gloo still makes its peer's.
    with mock.patch.object(dist.Work, "wait", "a mock"):
        dist.destroy_process_group()
        seen = dist.Work.wait
    init(store=dist.HashStore(), rank=0, world_size=1)
    return finish(seen)


@healthy
def a_mock_of_exit_around_the_whole_script():
    with mock.patch("sys.exit"):
        init()
        seen = finish()
        sys.exit(0)
        return seen, sys.exit.call_count


@healthy
def a_wakeup_descriptor_that_is_put_back_after_the_destroy():
    init()
    with socket.socket() as own:
        own.setblocking(False)
        saved = signal.set_wakeup_fd(own.fileno())
        seen = finish()
        signal.set_wakeup_fd(saved)
    init(store=dist.HashStore(), rank=0, world_size=1)
    return finish(seen), signal.raise_signal(signal.SIGURG)


@healthy
def handlers_of_signals():
    def handler(number, frame):
        raise TimeoutError(frame.f_code.co_name)

    signal.signal(signal.SIGALRM, handler)
    with open(f"stacks {rank()}", "w+") as stacks:
        # Python reads other threads' stacks without the GIL, and can crash if one is running.
        faulthandler.register(signal.SIGALRM, stacks, all_threads=False, chain=True)
        init()
        seen = [signal.getsignal(signal.SIGALRM) is handler]
        try:
            signal.raise_signal(signal.SIGALRM)
        except TimeoutError as error:
            seen.append(str(error))
        seen += [finish(), signal.signal(signal.SIGALRM, signal.SIG_DFL) is handler]
        return seen, "handlers_of_signals" in Path(stacks.name).read_text()


def ends_a_program(_):
    program = subprocess.Popen(["sleep", "60"])
    program.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        program.wait(20)
    program.kill()
    status = Path("/proc/self/status").read_text().splitlines()
    return program.wait(), [line for line in status if line.startswith(("SigBlk", "SigIgn"))]


@healthy
def a_program_that_a_loaders_worker_ends():
    signal.signal(signal.SIGTERM, lambda *_: None)
    init()
    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    return finish(list(torch.utils.data.DataLoader([0], collate_fn=ends_a_program, **options)))


@healthy
def a_worker_with_a_handler_of_its_own():
    def on_sigterm(*_):
        time.sleep(0.1)
        Path(f"flushed {rank()}").touch()
        os._exit(0)

    def begin(_):
        signal.signal(signal.SIGTERM, on_sigterm)

    signal.signal(signal.SIGTERM, lambda *_: None)
    init()
    options = {"num_workers": 1, "multiprocessing_context": "fork", "worker_init_fn": begin}
    items = iter(torch.utils.data.DataLoader(range(9), **options))
    next(items)
    (worker,) = multiprocessing.active_children()
    worker.terminate()
    worker.join(30)
    return finish(worker.exitcode, Path(f"flushed {rank()}").exists())


@healthy
def an_error_that_is_only_printed_through_the_hook():
    sys.excepthook = lambda *_: print("printed")
    init()
    try:
        int("a plot")
    except ValueError:
        sys.excepthook(*sys.exc_info())
    code.InteractiveConsole().push("typo")
    return finish()


@healthy
def the_default_store_after_the_destroy():
    init()
    store = dist.distributed_c10d._get_default_store()
    seen = finish()
    if rank() == 0:
        time.sleep(0.5)  # In this time the store would close.
    store.set(f"from {rank()}", "here")
    seen += (store.get(f"from {1 - rank()}"),)
    store.wait(["read"]) if rank() == 0 else store.set("read", "")
    return seen


@healthy
def a_caught_exit():
    init()
    try:
        sys.exit(3)
    except SystemExit as exiting:
        return finish(exiting.code)
