"""Values larger than one store value, in chunks. ``within`` bounds each call."""

from pglife._core import keys, ops
from pglife._core.ports import Store

_CHUNK = ops.MAX_VALUE // 2


def keys_of(key: str, size: int) -> list[str]:
    return [key, *(keys.chunk(key, index) for index in range(-(-size // _CHUNK)))]


def write(store: Store, key: str, data: memoryview, within: float) -> None:
    for index, start in enumerate(range(0, len(data), _CHUNK)):
        chunk = bytes(data[start : start + _CHUNK])
        store.call(ops.put(keys.chunk(key, index), chunk), within=within)
    store.call(ops.put(key, b"%d" % len(data)), within=within)


def read(store: Store, key: str, within: float) -> bytes:
    def value(name: str) -> bytes:
        return bytes(store.call(ops.peek(name), within=within)[0] or b"")

    return b"".join(map(value, keys_of(key, int(value(key) or 0))[1:]))
