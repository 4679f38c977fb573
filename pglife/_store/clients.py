"""Chooses this process's client: pglife's own, unless the server does not understand it."""

import contextlib
import functools

from pglife._core import ops
from pglife._core.ports import StoreLost
from pglife._store.client import Store
from pglife._store.connection import Address
from pglife._store.fallback import TorchStore
from pglife._store.server import Server
from pglife._timing import timing

_kind: type[Store] = Store


def client(address: Address) -> Store:
    """Return a client of the chosen kind. It connects at its first use."""
    return _kind(address)


@functools.cache
def try_own_client() -> bool:
    """Try pglife's client on a server of this torch, and return whether it works.

    If it does not, ``client`` gives torch's own from then on.
    """
    global _kind
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(contextlib.closing(Server("127.0.0.1", 0)))
        try:
            works = _is_understood(stack.enter_context(contextlib.closing(Store(server.address))))
        except StoreLost:
            works = False
    _kind = Store if works else TorchStore
    return works


def _is_understood(store: Store) -> bool:
    """Make every kind of request to an empty store, and return whether each reply was right."""
    trials = [
        (ops.put("a", b"x"), None),
        (ops.append("a", b"y"), None),
        (ops.put_all(["b", "c"], b"z"), None),
        (ops.peek("a"), b"xy"),
        (ops.peek("c"), b"z"),
        (ops.peek("d"), None),
        (ops.add("n", 2), 2),
        (ops.delete("b"), 1),
        (ops.claim("a", b"late"), b"xy"),
        (ops.swap("a", b"xy", b"new"), b"new"),
        (ops.count_keys(), 3),
    ]
    requests = [request for request, _ in trials]
    expected = [reply for _, reply in trials]
    if store.call(*requests, within=timing.store_trial) != expected:
        return False
    if store.wait("d", 0.01) is not None:  # This wait times out, and is cancelled.
        return False
    with store.watch("d") as watch:
        early = watch.arrived(0.01)
        store.call(ops.peek("d"), within=timing.store_trial)
        early = early or watch.arrived(0.01)
        store.call(ops.claim("d", b"1"), within=timing.store_trial)
        return not early and watch.arrived(timing.store_trial)
