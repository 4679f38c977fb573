"""Makes every process group of an open world, whoever asks torch for it."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from pglife._control import steps
from pglife._control.failure import Failure
from pglife._control.job import BRIEFLY, Job, Scope
from pglife._launch import network, roster
from pglife._store import wire
from pglife._store.adapter import GroupStore, native_client
from pglife._store.connection import StoreLost
from pglife._text import duration
from pglife._torch import backends
from pglife._torch.creation import Order
from pglife._torch.groups import Tracked

_CONNECTING = 10.0  # seconds that an abort waits for peers which are still connecting
_NO_HOPE = 0.5  # seconds to wait for a connecting peer after a rank is lost or interrupted


class Factory:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._address = roster.public_address(job.members[job.rank], job.members)
        self._interface = network.gloo_interface(self._address)
        self._native: dist.Store | None = None
        self._noticed: tuple[str, float] = "", 0.0

    def store_for(self, scope: Scope, backend: str) -> dist.Store:
        prefix = f"{scope.space}/torch/"
        if backends.only_gloo(backend):
            call = functools.partial(self._job.call, within=max(scope.timeout, BRIEFLY))
            return GroupStore(call, prefix, self._await_key, scope.timeout, scope.litter)
        self._native = self._native or native_client(self._job.store.address)
        return dist.PrefixStore(prefix, self._native)

    def make(self, order: Order, scope: Scope, numbering: Sequence[int], *, gated: bool) -> Any:
        """Make the group for ``scope``. ``gated``: its ranks have just met, so all will connect."""
        timeout = order.inherit_timeout(scope.timeout)
        ranks = [numbering[rank] for rank in order.ranks] or numbering
        number = None
        if not order.is_numbered:
            order.rename(f"{_unique(scope)}-{order.name}-{scope.count(order.name)}")
        elif not gated:
            number = scope.count("new_group")
        if not order.is_member:
            return order.pass_on()
        if not gated and len(ranks) > 1 and backends.only_gloo(order.backend):
            steps.gate(self._job, scope, order.name, ranks, number, timeout)
        store = self.store_for(scope, order.backend)
        interface = None if os.environ.get("GLOO_SOCKET_IFNAME") else self._interface
        key = f"{scope.space}/{order.name}"
        try:
            made = order.build(store, interface, self._give_up)
        finally:
            if len(ranks) > 1:
                scope.litter.add(f"{key}/connected")
                self._job.call(wire.add(f"{key}/connected"), within=max(timeout, BRIEFLY))
        if made[0] != dist.GroupMember.NON_GROUP_MEMBER:
            group = Tracked(made[0], order.backend, ranks, key)
            if len(ranks) > 1:
                group.before_abort = functools.partial(self._await_connected, key, len(ranks))
            group.keep = store
            scope.groups.add(group)
        return made

    def close(self) -> None:
        self._native = None

    def _await_connected(self, key: str, size: int) -> None:
        """A rank whose connection is closed while it connects leaves its other peers waiting."""
        job, deadline = self._job, time.monotonic() + min(_CONNECTING, self._job.grace / 2)
        with contextlib.suppress(StoreLost):
            while int(job.store.ask(wire.peek(f"{key}/connected"), _NO_HOPE) or 0) < size:
                if time.monotonic() > deadline or (job.failure and _is_hopeless(job.failure)):
                    return
                time.sleep(0.002)

    def _give_up(self) -> None:
        """Ranks that have agreed to connect finish, even after a failure, unless one cannot."""
        job = self._job
        if failure := job.failure:
            if self._noticed[0] != failure.token:
                self._noticed = failure.token, time.monotonic()
            patience = _NO_HOPE if _is_hopeless(failure) else job.grace
            if time.monotonic() - self._noticed[1] > patience:
                job.fail(job.scopes[0], failure)  # a group may yet appear in torch's tables
                job.check()

    def _await_key(self, key: str, seconds: float) -> bytes:
        job, deadline = self._job, time.monotonic() + seconds
        connecting = threading.current_thread().name == "pglife-connect"
        with job.reaching_store(), job.store.watch(key) as watch:
            while not watch.arrived(0.05):
                (self._give_up if connecting else job.check)()
                if time.monotonic() > deadline:
                    raise dist.DistStoreError(f"timed out after {duration(seconds)} on key {key}")
            return bytes(job.store.ask(wire.peek(key)) or b"")


def _is_hopeless(failure: Failure) -> bool:
    return failure.kind == "lost" or failure.is_a(KeyboardInterrupt)


def _unique(scope: Scope) -> str:
    return scope.space.removeprefix("pglife/").replace("/", "-")
