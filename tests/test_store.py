"""Our client, and the fallback to torch's, against both servers, which pins the wire protocol."""

import contextlib
import threading

import pytest
import torch.distributed as dist

from pglife._core import ops
from pglife._core.ports import StoreLost, StoreSilent
from pglife._store.client import Store
from pglife._store.connection import NotAStore
from pglife._store.fallback import TorchStore
from pglife._store.server import Server, listen
from tests.support.jobs import free_port, stranger


@pytest.fixture(params=["libuv", "classic"])
def theirs(request):
    with listen("127.0.0.1", 0) as sock:
        port, descriptor = sock.getsockname()[1], sock.detach()
    options = {"master_listen_fd": descriptor, "use_libuv": request.param == "libuv"}
    held = [dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, **options)]
    yield held
    held.clear()


@pytest.fixture(params=[Store, TorchStore])
def kind(request):
    return request.param


@pytest.fixture
def store(theirs, kind):
    with contextlib.closing(kind(("127.0.0.1", theirs[0].port))) as store:
        yield store


def test_both_clients_see_the_same_keys(store, theirs):
    theirs[0].set("theirs", "1")
    store.call(ops.put("a", b"x"), ops.append("a", b"y"), ops.put_all(["b", "é"], b"z"))
    assert [theirs[0].get(key) for key in ("a", "b", "é")] == [b"xy", b"z", b"z"]
    assert store.call(ops.peek("theirs"), ops.peek("none"), ops.add("n", 5)) == [b"1", None, 5]
    assert store.call(ops.delete("a"), ops.delete("a"), ops.count_keys()) == [1, 0, 4]


def test_the_first_writer_wins(store):
    assert store.call(ops.claim("k", b"1"), ops.claim("k", b"2")) == [b"1", b"1"]
    assert store.ask(ops.swap("k", b"1", b"3")) == b"3"


@pytest.mark.parametrize("write", [ops.put, ops.claim, ops.append])
def test_a_write_ends_a_wait_and_a_peek_does_not(store, write):
    with store.watch("k") as watch:
        assert not watch.arrived(0.02)
        assert store.ask(ops.peek("k")) is None
        assert not watch.arrived(0.02)
        store.call(write("k", b"1"))
        assert watch.arrived(30)


def test_a_ring_ends_each_earlier_watch_and_no_later_one(store):
    with store.watch_for_ring("k", bool) as first, store.watch("own") as own:
        store.await_any([own, first], 0.02)
        assert not first.arrived(0)
        store.call(*ops.ring("k"))
        with store.watch_for_ring("k", bool) as second:  # which deletes the key
            store.await_any([own, first], 200)
            assert first.arrived(30) and not second.arrived(0.02) and not own.arrived(0)
            store.call(*ops.ring("k"))
            assert second.arrived(30)
    assert store.call(ops.put("k", b"1"), ops.peek("k")) == [None, b"1"]


def test_a_watch_ends_with_its_store(store):
    with store.watch("k") as watch:
        assert not watch.arrived(0)
        store.close()
        with pytest.raises(StoreLost):
            watch.arrived(30)


def test_a_wait_can_be_stopped_and_leaves_its_connection_usable(store):
    stop = threading.Event()
    timer = threading.Timer(0.05, lambda: (stop.set(), store.wake()))
    timer.start()
    assert store.wait("k", 200, stop.is_set) is None
    timer.join()
    assert store.call(ops.put("k", b"1"), ops.peek("k")) == [None, b"1"]


def test_a_write_to_a_dead_server_fails_at_once(kind):
    server = Server("127.0.0.1", 0)
    with contextlib.closing(kind(server.address)) as store:
        store.call(ops.put("k", b"1"))
        server.close()
        with pytest.raises(StoreLost):
            store.call(ops.put("k", b"2"), within=30)


@pytest.mark.parametrize(("reply", "error"), [(b"", StoreSilent), (b"220 mail", NotAStore)])
def test_other_listeners(reply, error):
    port = free_port()
    store = Store(("127.0.0.1", port))
    with stranger(port, reply), pytest.raises(error):
        store.call(ops.ping(), within=30 if reply else 0.1)
