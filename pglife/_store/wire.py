"""The requests of torch's TCPStore, as bytes.

The server is torch's, but the client is ours. torch's client ignores its timeout when the server
is frozen or is no store, cannot be woken, defers Ctrl-C, and aborts the process if a thread is
inside it at exit. Each request here is pinned against the real server by a test.
"""

import os
import struct
from collections.abc import Callable
from operator import methodcaller
from typing import Any, NamedTuple

from pglife._core.ops import Op
from pglife._core.ports import StoreLost

Reader = Callable[[int], bytes]

# A cancellation is always answered, after KEY_ARRIVED if that was already on its way.
CANCEL_WAIT = bytes([12])
KEY_ARRIVED = b"\0"
WAIT_CANCELLED = b"\1"

# These are the values of torch's `QueryType`, with which each request begins.
_VALIDATE = 0
_SET = 1
_COMPARE_SET = 2
_GET = 3
_ADD = 4
_WAIT = 6
_COUNT = 7
_DELETE = 8
_APPEND = 9
_MULTI_SET = 11
_PING = 13

_SIZE = struct.Struct("=Q")
_LONGEST = 2**32  # bytes, which only appends could reach
_MAGIC = 0x3C85F7CE
_ABSENT = b"\0pglife: no such key\0"


class Command(NamedTuple):
    """One encoded request, with the way to read its reply."""

    data: bytes
    through: Callable[[Any], Any]  # the same request, made through torch's client
    reply: Callable[[Reader], Any] | None = None  # the reader of the answer, if there is one
    classic: Callable[[], bytes] | None = None  # the data for the server of USE_LIBUV=0


def _sized(data: bytes) -> bytes:
    return _SIZE.pack(len(data)) + data


def _key(key: str) -> bytes:
    data = key.encode()
    return _SIZE.pack(len(data) + 1) + b"/" + data


def _number(read: Reader) -> int:
    return int(struct.unpack("=q", read(8))[0])


def _value(read: Reader) -> bytes:
    if not 0 <= (size := _number(read)) <= _LONGEST:
        raise StoreLost(f"it announced a value of {size:,} bytes, and so is no torch store")
    return read(size)


def greeting(nonce: bytes) -> bytes:
    """Return the first bytes on a connection. A store answers with the four bytes of ``nonce``."""
    return struct.pack("=BIB4s", _VALIDATE, _MAGIC, _PING, nonce)


def is_classic() -> Command:
    """Ask whether the server is the classic one, which ``USE_LIBUV=0`` selects.

    Only the libuv server ends a wait at a ``compare_set`` that finds no key and sets none.
    """
    key = f"pglife/{os.urandom(8).hex()}"

    def reply(read: Reader) -> bool:
        woken = read(1) == KEY_ARRIVED
        echo_size = _SIZE.size + len(_ABSENT)
        # If the wait has not ended, that byte was already the first of the echo.
        read(echo_size if woken else echo_size - 1)
        return not woken

    return Command(wait(key).data + _compare_set(key, _ABSENT, b""), lambda _: False, reply)


def ping() -> Command:
    return Command(bytes([_PING]) + b"ping", count_keys().through, lambda read: read(4))


def put(key: str, value: bytes) -> Command:
    return Command(bytes([_SET]) + _key(key) + _sized(value), methodcaller("set", key, value))


def put_all(listed: list[str], value: bytes) -> Command:
    pairs = b"".join(_key(key) + _sized(value) for key in listed)
    through = methodcaller("multi_set", listed, [value] * len(listed))
    return Command(struct.pack("=BQ", _MULTI_SET, len(listed)) + pairs, through)


def append(key: str, value: bytes) -> Command:
    return Command(bytes([_APPEND]) + _key(key) + _sized(value), methodcaller("append", key, value))


def add(key: str, amount: int) -> Command:
    data = bytes([_ADD]) + _key(key) + struct.pack("=q", amount)
    return Command(data, methodcaller("add", key, amount), _number)


def _compare_set(key: str, expected: bytes, desired: bytes) -> bytes:
    return bytes([_COMPARE_SET]) + _key(key) + _sized(expected) + _sized(desired)


def swap(key: str, expected: bytes, desired: bytes) -> Command:
    """Set the key if it has the expected value. The reply is its value afterwards."""
    data = _compare_set(key, expected, desired)
    through = methodcaller("compare_set", key, expected, desired)
    # The classic server wakes nobody at a compare_set, but does at an append.
    return Command(data, through, _value, lambda: data + append(key, b"").data)


def peek(key: str) -> Command:
    """Read a key without waiting. The reply is None if it is missing or empty."""

    def reply(read: Reader) -> bytes | None:
        return _present(_value(read))

    def through(client: Any) -> bytes | None:
        return _present(client.compare_set(key, _ABSENT, b""))

    # The classic server drops a client that gets a missing key, but echoes what it expected.
    return Command(
        bytes([_GET]) + _key(key), through, reply, lambda: _compare_set(key, _ABSENT, b"")
    )


def _present(value: bytes) -> bytes | None:
    return None if value in (b"", _ABSENT) else value


def delete(key: str) -> Command:
    return Command(bytes([_DELETE]) + _key(key), methodcaller("delete_key", key), _number)


def count_keys() -> Command:
    return Command(bytes([_COUNT]), methodcaller("num_keys"), _number)


def wait(key: str) -> Command:
    """Wait for a key.

    The server sends ``KEY_ARRIVED`` once it exists. torch's client only looks.
    """
    return Command(struct.pack("=BQ", _WAIT, 1) + _key(key), methodcaller("check", [key]))


def wait_now(key: str) -> Command:
    """Send a ``wait`` and a ping. The reply says whether the key arrived before the ping's echo."""

    def reply(read: Reader) -> bool:
        has_arrived = read(1) == KEY_ARRIVED
        read(4 if has_arrived else 3)  # This is the rest of the echo.
        return has_arrived

    return Command(wait(key).data + ping().data, wait(key).through, reply)


_ENCODERS: dict[str, Callable[..., Command]] = {
    each.__name__: each
    for each in (put, put_all, append, add, swap, peek, delete, count_keys, ping)
}


def encode(op: Op) -> Command:
    """Return the command for one of the core's operations."""
    return _ENCODERS[op.name](*op.arguments)
