"""Requests to the store, as values. ``_store`` turns them into bytes."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from pglife._core.keys import rings

MAX_VALUE = 8 * 2**20  # the server drops a connection that sends more


class Op(NamedTuple):
    name: str
    arguments: tuple[Any, ...] = ()


def put(key: str, value: bytes) -> Op:
    return Op("put", (key, value))


def put_all(keys: Iterable[str], value: bytes) -> Op:
    return Op("put_all", (list(keys), value))


def append(key: str, value: bytes) -> Op:
    return Op("append", (key, value))


def add(key: str, amount: int = 1) -> Op:
    """Gives the sum."""
    return Op("add", (key, amount))


def swap(key: str, expected: bytes, desired: bytes) -> Op:
    """``compare_set``: gives the value that the key holds afterwards."""
    return Op("swap", (key, expected, desired))


def claim(key: str, value: bytes) -> Op:
    """The first writer wins; gives the winner's value."""
    return swap(key, b"", value)


def peek(key: str) -> Op:
    """Gives the value, or None if it is missing or empty. Never blocks, and wakes nobody."""
    return Op("peek", (key,))


def delete(key: str) -> Op:
    return Op("delete", (key,))


def ring(key: str) -> list[Op]:
    """Ends each ``watch_for_ring``. The count is for a client that can only poll."""
    return [add(rings(key)), put(key, b"1")]


def count_keys() -> Op:
    return Op("count_keys")


def ping() -> Op:
    return Op("ping")
