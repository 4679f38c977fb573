"""Which client this process uses: pglife's own, unless the server has stopped understanding it."""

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
    return _kind(address)


@functools.cache
def try_own_client() -> bool:
    """Put every kind of request to a server of this torch. Returns whether all went right."""
    global _kind
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(contextlib.closing(Server("127.0.0.1", 0)))
        try:
            works = _speaks(stack.enter_context(contextlib.closing(Store(server.address))))
        except StoreLost:
            works = False
    _kind = Store if works else TorchStore
    return works


def _speaks(store: Store) -> bool:
    requests = (
        *(ops.put("a", b"x"), ops.append("a", b"y"), ops.put_all(["b", "c"], b"z")),
        *(ops.peek("a"), ops.peek("c"), ops.peek("d"), ops.add("n", 2), ops.delete("b")),
        *(ops.claim("a", b"late"), ops.swap("a", b"xy", b"new"), ops.count_keys()),
    )
    expected = [None, None, None, b"xy", b"z", None, 2, 1, b"xy", b"new", 3]
    if store.call(*requests, within=timing.store_trial) != expected:
        return False
    if store.wait("d", 0.01) is not None:  # which is cancelled
        return False
    with store.watch("d") as watch:
        early = watch.arrived(0.01)
        store.call(ops.peek("d"), within=timing.store_trial)
        early = early or watch.arrived(0.01)
        store.call(ops.claim("d", b"1"), within=timing.store_trial)
        return not early and watch.arrived(timing.store_trial)
