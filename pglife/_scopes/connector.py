"""Connects a new group in a way that a failure can end, though the backend's own wait cannot."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.distributed as dist

from pglife._control.failure import Failure
from pglife._control.job import BRIEFLY, Job, Scope, Waiting
from pglife._control.meeting import expire, waiting
from pglife._launch import network, roster
from pglife._store import wire
from pglife._store.adapter import GroupStore, native_client
from pglife._store.connection import StoreLost
from pglife._text import duration
from pglife._torch.adapters.base import Adapter
from pglife._torch.alarm import Alarm
from pglife._torch.environment import environment
from pglife._torch.threads import on_a_thread

_CONNECTING = 10.0  # seconds that an abort waits for peers which are still connecting
_NO_HOPE = 0.5  # seconds to wait for a connecting peer after a rank is lost or interrupted


class Connector:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._address = roster.public_address(job.members[job.rank], job.members)
        self._interface = network.gloo_interface(self._address)
        self._native: dict[float, dist.Store] = {}  # by timeout
        self._noticed: tuple[str, float] = "", 0.0

    def store_for(self, scope: Scope, adapters: Collection[Adapter], timeout: float) -> dist.Store:
        prefix = f"{scope.space}/torch/"
        if all(each.takes_any_store for each in adapters):
            call = functools.partial(self._job.call, within=max(scope.timeout, BRIEFLY))
            return GroupStore(call, prefix, self._await_key, scope.timeout, scope.litter)
        # Its timeout is what ends NCCL's wait for a rank that never comes to connect.
        if timeout not in self._native:
            self._native = dict(list(self._native.items())[-3:])
            self._native[timeout] = native_client(self._job.store.address, timeout)
        return dist.PrefixStore(prefix, self._native[timeout])

    def variables(self, adapters: Collection[Adapter]) -> contextlib.AbstractContextManager[None]:
        interface = None if os.environ.get("GLOO_SOCKET_IFNAME") else self._interface
        return environment({n: v for a in adapters for n, v in a.environment(interface).items()})

    def connect(
        self,
        make: Callable[[], Any],
        scope: Scope,
        key: str,
        size: int,
        adapter: Adapter | None,
        device: torch.device | None,
        timeout: float,
    ) -> Any:
        """Run ``make``, in which ``size`` ranks that have just met wait for each other.

        ``adapter`` is that of the accelerator, if there is one.
        """
        job = self._job

        def bound() -> Any:
            if adapter and device:
                adapter.bind(device)
            return make()

        with contextlib.ExitStack() as stack:
            if size > 1:
                scope.litter.add(f"{key}/connected")
                count = wire.add(f"{key}/connected")
                stack.callback(job.call, count, within=max(timeout, BRIEFLY))
            deadline = float("inf")  # gloo's own timeout holds
            if adapter:
                deadline, limit = time.monotonic() + timeout, timeout + job.grace + 2 * BRIEFLY
                reason = (
                    f"pglife: rank {job.rank} is ended, because connecting its {adapter.title} "
                    f"group has not returned after {duration(limit)}."
                )
                stack.enter_context(Alarm(limit, reason))
                stack.enter_context(waiting(job, Waiting(doing="connecting")))
            elif size == 1:
                return make()
            return on_a_thread("connect", bound, lambda: self._give_up(deadline, timeout))

    def await_connected(self, key: str, size: int) -> None:
        """A rank whose connection is closed while it connects leaves its other peers waiting."""
        job, deadline = self._job, time.monotonic() + min(_CONNECTING, self._job.grace / 2)
        with contextlib.suppress(StoreLost):
            while int(job.store.ask(wire.peek(f"{key}/connected"), _NO_HOPE) or 0) < size:
                if time.monotonic() > deadline or (job.failure and _is_hopeless(job.failure)):
                    return
                time.sleep(0.002)

    def close(self) -> None:
        self._native = {}

    def _give_up(self, deadline: float = float("inf"), timeout: float = 0) -> None:
        """Ranks that have agreed to connect finish, even after a failure, unless one cannot."""
        job = self._job
        is_late = time.monotonic() > deadline
        if is_late and not job.failure:
            expire(job, job.scopes[-1], f"rank {job.rank} did not connect in {duration(timeout)}")
        if failure := job.failure:
            if self._noticed[0] != failure.token:
                self._noticed = failure.token, time.monotonic()
            patience = _NO_HOPE if _is_hopeless(failure) else job.grace
            if is_late or time.monotonic() - self._noticed[1] > patience:
                job.fail(job.scopes[0], failure)  # a group may yet appear in torch's tables
                job.check()

    def _await_key(self, key: str, seconds: float) -> bytes:
        job, deadline = self._job, time.monotonic() + seconds
        connecting = threading.current_thread().name == "pglife-connect"
        with job.reaching_store(), job.store.watch(key) as watch:
            while not watch.arrived(0.05):
                self._give_up() if connecting else job.check()
                if time.monotonic() > deadline:
                    raise dist.DistStoreError(f"timed out after {duration(seconds)} on key {key}")
            return bytes(job.store.ask(wire.peek(key)) or b"")


def _is_hopeless(failure: Failure) -> bool:
    return failure.kind == "lost" or failure.is_a(KeyboardInterrupt)
