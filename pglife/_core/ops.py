"""Requests to the store, as values.

``_store`` turns them into bytes, and the simulator runs them.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from pglife._core.keys import rings

MAX_VALUE = 8 * 2**20  # The server drops a connection that sends more bytes in one value.


class Op(NamedTuple):
    """One request, which the function of the same name makes."""

    name: str
    arguments: tuple[Any, ...] = ()


def put(key: str, value: bytes) -> Op:
    return Op("put", (key, value))


def put_all(keys: Iterable[str], value: bytes) -> Op:
    return Op("put_all", (list(keys), value))


def append(key: str, value: bytes) -> Op:
    return Op("append", (key, value))


def add(key: str, amount: int = 1) -> Op:
    """Add to a count. The reply is the sum."""
    return Op("add", (key, amount))


def swap(key: str, expected: bytes, desired: bytes) -> Op:
    """Write ``desired`` if the key holds ``expected``. The reply is what it holds afterwards."""
    return Op("swap", (key, expected, desired))


def claim(key: str, value: bytes) -> Op:
    """Write the value unless the key has one. The reply is the value of the first writer."""
    return swap(key, b"", value)


def peek(key: str) -> Op:
    """Read a key without blocking or waking anybody.

    The reply is None if it is missing or empty.
    """
    return Op("peek", (key,))


def delete(key: str) -> Op:
    return Op("delete", (key,))


def ring(key: str) -> list[Op]:
    """End every ``watch_for_ring`` on the key. The count is for a client that can only poll."""
    return [add(rings(key)), put(key, b"1")]


def count_keys() -> Op:
    return Op("count_keys")


def ping() -> Op:
    return Op("ping")
