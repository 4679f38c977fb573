"""What a backend needs in order to connect: a store, variables, a thread and a last resort."""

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
    def __init__(self, job: Job, store: Address) -> None:
        self._job, self._store = job, store
        address = directory_of(job).public_address
        self._interface = network.gloo_interface(address)
        self._native: dict[float, dist.Store] = {}  # by timeout
        self._warming = DedicatedThread("warm-up")

    def store_for(
        self, scope: Scope, space: str, adapters: Collection[Adapter], timeout: float
    ) -> dist.Store:
        job, plan, prefix = self._job, scope.plan, keys.for_torch(space)
        if all(each.takes_any_store for each in adapters):
            call = functools.partial(job.call, within=max(plan.timeout, BRIEFLY))
            await_key = functools.partial(connecting.await_key, job)
            return GroupStore(call, prefix, await_key, plan.timeout, scope.garbage)
        # Its timeout is what ends NCCL's wait for a rank that never comes to connect.
        if timeout not in self._native:
            self._native = dict(list(self._native.items())[-3:])
            self._native[timeout] = native_client(self._store, timeout)
        return dist.PrefixStore(prefix, self._native[timeout])

    def variables(self, adapters: Collection[Adapter]) -> contextlib.AbstractContextManager[None]:
        interface = None if os.environ.get("GLOO_SOCKET_IFNAME") else self._interface
        return environment({n: v for a in adapters for n, v in a.environment(interface).items()})

    def connect_device(
        self,
        ranks: Connecting[Any],
        make: Callable[[], Any],
        adapter: Adapter,
        device: torch.device,
        timeout: float,
    ) -> Any:
        job, limit = self._job, timeout + self._job.grace + 2 * BRIEFLY

        def bound() -> Any:
            adapter.bind(device)
            return make()

        reason = (
            f"pglife: rank {job.rank} is ended, because connecting its {adapter.title} "
            f"group has not returned after {duration(limit)}."
        )
        with Alarm(limit, reason):
            return ranks.run(bound, timeout)

    def warm_up(self, adapter: Adapter, backend: Any, device: torch.device) -> None:
        """Run a group's first collective. On the thread that connects it.

        The old NCCL keeps CUDA events for each thread, and never frees those of one that has ended.
        """

        def run() -> None:
            adapter.bind(device)
            adapter.connect(backend, device)

        self._warming.call(run)

    def close(self) -> None:
        self._warming.close()
        self._native = {}
