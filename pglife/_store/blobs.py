"""Values larger than one store value, in chunks."""

from pglife._store import wire
from pglife._store.client import Store

_CHUNK = wire.MAX_VALUE // 2


def write(store: Store, key: str, data: memoryview) -> list[str]:
    """Store ``data`` under ``key``; returns the keys that it took."""
    keys: list[str] = []
    for start in range(0, len(data), _CHUNK):
        keys.append(f"{key}/{len(keys)}")
        store.call(wire.put(keys[-1], bytes(data[start : start + _CHUNK])))
    store.call(wire.put(key, b"%d" % len(keys)))
    return [key, *keys]


def read(store: Store, key: str) -> tuple[bytes, list[str]]:
    """The data under ``key``, and the keys that it takes."""
    keys = [f"{key}/{index}" for index in range(int(store.ask(wire.peek(key))))]
    return b"".join(store.ask(wire.peek(chunk)) for chunk in keys), [key, *keys]
