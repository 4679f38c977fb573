"""Tries out a torch that the tests have not seen, on two gloo ranks in one process."""

import concurrent.futures
import contextlib
import functools
import time
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from pglife._os.environment import environment
from pglife._timing import timing
from pglife._torch import names
from pglife._torch.adapters.gloo import Gloo, close_pairs
from pglife._torch.following import hooks, recorder
from pglife._torch.following.ledger import Ledger, family
from pglife._torch.names import Feature

_NAME = "pglife-trial"


def try_gloo(loopback: str | None) -> bool:
    """Note the features that do not work as pglife expects, and return whether the hooks do."""
    recorder.start_recorder()
    try:
        with environment(Gloo("gloo", None).environment(loopback)):
            group, backends = _connect()
    except Exception:
        # Nothing was tried, so the names are all there is to go by.
        return hooks.has_hooks()
    hooks_work = hooks.has_hooks()
    seen: list[Any] = []
    try:
        if hooks_work:
            group.register_pre_hook(0, lambda args: seen.append(_facts(args)))
            group.register_post_hook(0, lambda args: seen.append(args.work))
        work = group.broadcast([torch.ones(1, device="cpu")])
        hooks_work = seen == [("broadcast", True, 0, 1, 0), work]
    except Exception:
        hooks_work = False
        work = backends[0].broadcast([torch.ones(1, device="cpu")])
    # The other rank never takes part, so this is blocked until it is aborted.
    blocked = backends[0].allreduce([torch.ones(1, device="cpu")])
    if not (hooks_work or _is_recorded(backends[0])):
        names.lost.setdefault(Feature.PROOFS, "records collectives in another way")
    with contextlib.suppress(Exception):
        close_pairs(backends[0])
    deadline = time.monotonic() + timing.backend_trial / 2
    while not blocked.is_completed() and time.monotonic() < deadline:
        time.sleep(0.002)
    if not blocked.is_completed():
        names.lost.setdefault(Feature.ABORT, "keeps gloo's connections after a receive times out")
    for each in (work, blocked):
        with contextlib.suppress(RuntimeError):
            each.wait()
    seen.clear()
    return hooks_work


def _connect() -> tuple[Any, list[Any]]:
    """Return a group for rank 0, and the connected backends of both ranks."""
    store = dist.HashStore()
    timeout = timedelta(seconds=timing.backend_trial)
    make = functools.partial(dist.ProcessGroupGloo, store, size=2, timeout=timeout)
    with concurrent.futures.ThreadPoolExecutor(2, "pglife-trial") as pool:
        backends: list[Any] = list(pool.map(make, range(2)))
    backends[0].options.group_name = _NAME
    group: Any = dist.ProcessGroup(store, 0, 2)
    group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backends[0])
    group._set_group_name(_NAME)
    return group, backends


def _facts(args: Any) -> tuple[object, ...]:
    """Return what pglife reads from the argument of a pre-hook."""
    sizes = len(args.input_tensors), len(args.output_tensors)
    return family(args.name.name), args.async_op, args.root, *sizes


def _is_recorded(backend: Any) -> bool:
    """Return whether the flight recorder, if it is on, can be read."""
    ledger = Ledger("", _NAME, [0, 1], 0, queued=False)
    adapter = Gloo("gloo", None)
    try:
        adapter.backlog(backend, ledger, recorder.Reading())
    except Exception:
        return False
    return True
