"""For the soak: healthy programs that look like deadlocks, and mistakes by a stage's last rank."""

import contextlib
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist

from tests.support.waits import last, one

PROBED = 0.9  # seconds in which a real deadlock would be proven


def bounded_wait(s):
    if s.rank == 0:
        work = dist.all_reduce(one(), async_op=True)
        with contextlib.suppress(RuntimeError):
            work.wait(timedelta(seconds=PROBED))
    s.barrier()
    work.wait() if s.rank == 0 else dist.all_reduce(one())


def daemon_ends_a_cycle(s):
    def later():
        time.sleep(PROBED)
        dist.send(one(), 1)

    if s.rank == 0:
        (thread := threading.Thread(target=later, daemon=True)).start()
        dist.recv(one(), 1)
        thread.join(60)
    elif s.rank == 1:
        dist.recv(one(), 0)
        dist.send(one(), 0)


def outstanding_future(s):
    early = s.rank == 0 and dist.all_reduce(one(), async_op=True).get_future()
    time.sleep(PROBED * bool(early))
    s.barrier()
    early.wait() if early else dist.all_reduce(one())


def tags_out_of_order(s):
    if s.rank == 0:
        works = [dist.irecv(one(), 1, tag=tag) for tag in (1, 2)]
        assert all(work.wait() for work in works)
    elif s.rank == 1:
        dist.send(one(), 0, tag=2)
        time.sleep(PROBED)
        dist.send(one(), 0, tag=1)


def root(s):
    dist.broadcast(one(), last(s) * (s.rank == last(s)))


def tag(s):
    if s.rank == 0:
        dist.recv(one(), last(s), tag=1)
    elif s.rank == last(s):
        dist.send(one(), 0, tag=2)


def chain(s):
    if s.rank != last(s):
        dist.recv(one(), s.rank + 1)


def skipped_backward(s):
    net = s.ddp(torch.nn.Linear(1, 1))
    for step in s.lockstep(range(4)):
        loss = net(one())
        if (step, s.rank) != (2, last(s)):
            loss.backward()


HEALTHY = {
    each.__name__: each
    for each in (bounded_wait, daemon_ends_a_cycle, outstanding_future, tags_out_of_order)
}
MISTAKES = {each.__name__: each for each in (root, tag, chain, skipped_backward)}
