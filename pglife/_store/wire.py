"""The requests of torch's TCPStore, as bytes.

The server is torch's, but the client is ours. torch's client ignores its timeout when the server
is frozen or is no store, cannot be woken, defers Ctrl-C, and aborts the process if a thread is
inside it at exit. Each request here is pinned against the real server by a test.
"""

import struct
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

Reader = Callable[[int], bytes]

MAX_VALUE = 8 * 2**20  # the server drops a connection that sends more

_VALIDATE, _SET, _COMPARE_SET, _ADD, _WAIT, _COUNT, _DELETE, _APPEND = 0, 1, 2, 4, 6, 7, 8, 9
_MULTI_SET, _PING = 11, 13
_MAGIC = 0x3C85F7CE
_ABSENT = b"\0pglife: no such key\0"


class Request(NamedTuple):
    data: bytes
    reply: Callable[[Reader], Any] | None = None  # reads the answer, if there is one


def _sized(data: bytes) -> bytes:
    return struct.pack("=Q", len(data)) + data


def _key(key: str) -> bytes:
    return _sized(b"/" + key.encode())


def _number(read: Reader) -> int:
    return int(struct.unpack("=q", read(8))[0])


def _value(read: Reader) -> bytes:
    return read(_number(read))


def greeting(nonce: bytes) -> bytes:
    """The first bytes on a connection. A store answers with the four bytes of ``nonce``."""
    return struct.pack("=BIB4s", _VALIDATE, _MAGIC, _PING, nonce)


def ping() -> Request:
    return Request(bytes([_PING]) + b"ping", lambda read: read(4))


def put(key: str, value: bytes) -> Request:
    return Request(bytes([_SET]) + _key(key) + _sized(value))


def put_all(keys: Iterable[str], value: bytes) -> Request:
    pairs = [_key(key) + _sized(value) for key in keys]
    return Request(struct.pack("=BQ", _MULTI_SET, len(pairs)) + b"".join(pairs))


def append(key: str, value: bytes) -> Request:
    return Request(bytes([_APPEND]) + _key(key) + _sized(value))


def add(key: str, amount: int = 1) -> Request:
    return Request(bytes([_ADD]) + _key(key) + struct.pack("=q", amount), _number)


def swap(key: str, expected: bytes, desired: bytes) -> Request:
    """``compare_set``: gives the value that the key holds afterwards."""
    return Request(bytes([_COMPARE_SET]) + _key(key) + _sized(expected) + _sized(desired), _value)


def claim(key: str, value: bytes) -> Request:
    """The first writer wins; gives the winner's value."""
    return swap(key, b"", value)


def peek(key: str) -> Request:
    """Gives the value or None, and never blocks.

    ``compare_set`` on a missing key creates nothing and echoes what was expected.
    """
    data = swap(key, _ABSENT, b"").data
    return Request(data, lambda read: None if (value := _value(read)) == _ABSENT else value)


def delete(key: str) -> Request:
    return Request(bytes([_DELETE]) + _key(key), _number)


def count_keys() -> Request:
    return Request(bytes([_COUNT]), _number)


def wait(key: str) -> Request:
    """Answered with one byte once the key exists."""
    return Request(struct.pack("=BQ", _WAIT, 1) + _key(key))
