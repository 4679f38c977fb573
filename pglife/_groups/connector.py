"""Gives a backend what it needs to connect: a store, variables, a thread and a time limit."""

import contextlib
import functools
import os
from collections.abc import Callable, Collection
from typing import Any

import torch
import torch.distributed as dist

from pglife._core import connecting, keys
from pglife._core.connecting import Connecting
from pglife._core.job import BRIEFLY, Job
from pglife._core.scope import Scope
from pglife._os.alarm import Alarm
from pglife._os.environment import environment
from pglife._os.threads import DedicatedThread
from pglife._rendezvous import network
from pglife._rendezvous.directory import directory_of
from pglife._store.adapter import GroupStore, native_client
from pglife._store.connection import Address
from pglife._text import duration
from pglife._torch.adapters.base import Adapter


class Connector:
    """The factory uses one of these to connect all the groups of a world."""

    def __init__(self, job: Job, store: Address) -> None:
        self._job = job
        self._store = store
        address = directory_of(job).public_address
        self._interface = network.gloo_interface(address)
        self._native: dict[float, dist.Store] = {}  # torch's own store clients, by timeout
        self._warming = DedicatedThread("warm-up")

    def store_for(
        self, scope: Scope, space: str, adapters: Collection[Adapter], timeout: float
    ) -> dist.Store:
        """Return a store for a new group, with keys under the prefix ``space``.

        It is pglife's own, whose waits a failure ends, unless a backend needs torch's client.
        """
        job = self._job
        plan = scope.plan
        prefix = keys.for_torch(space)
        if all(each.takes_any_store for each in adapters):
            call = functools.partial(job.call, within=max(plan.timeout, BRIEFLY))
            await_key = functools.partial(connecting.await_key, job)
            return GroupStore(call, prefix, await_key, plan.timeout, scope.written_keys)
        # The client's timeout is what ends NCCL's wait for a rank that never comes to connect.
        if timeout not in self._native:
            self._native = dict(list(self._native.items())[-3:])  # Drop all but the newest three.
            self._native[timeout] = native_client(self._store, timeout)
        return dist.PrefixStore(prefix, self._native[timeout])

    def variables(self, adapters: Collection[Adapter]) -> contextlib.AbstractContextManager[None]:
        """Return a context that sets the environment variables which these backends read."""
        interface = None if os.environ.get("GLOO_SOCKET_IFNAME") else self._interface
        variables: dict[str, str] = {}
        for adapter in adapters:
            variables.update(adapter.environment(interface))
        return environment(variables)

    def connect_device(
        self,
        ranks: Connecting[Any],
        make: Callable[[], Any],
        adapter: Adapter,
        device: torch.device,
        timeout: float,
    ) -> Any:
        """Run ``make`` on the connecting thread, with ``device`` as that thread's device.

        The process is ended if this has not returned well after ``timeout``.
        """
        job = self._job
        limit = timeout + self._job.grace + 2 * BRIEFLY

        def make_on_device() -> Any:
            adapter.bind(device)
            return make()

        reason = (
            f"pglife: rank {job.rank} is ended, because connecting its {adapter.title} "
            f"group has not returned after {duration(limit)}."
        )
        with Alarm(limit, reason):
            return ranks.run(make_on_device, timeout)

    def warm_up(self, adapter: Adapter, backend: Any, device: torch.device) -> None:
        """Run a group's first collective. The thread that connects the group calls this.

        The collective runs on one lasting worker, because the old NCCL backend holds CUDA events
        for each thread, and never frees those of a thread that has ended.
        """

        def run() -> None:
            adapter.bind(device)
            adapter.connect(backend, device)

        self._warming.call(run)

    def close(self) -> None:
        self._warming.close()
        self._native = {}
