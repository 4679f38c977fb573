"""Whatever a parser of pglife's is given, it gives a value or a clear error, and at once."""

import contextlib
import io
import json

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pglife import ResumeError
from pglife._core import ops
from pglife._core.ports import StoreLost
from pglife._diagnostics import folds
from pglife._diagnostics.calls import Call
from pglife._diagnostics.failure import Failure
from pglife._diagnostics.pace import Pace
from pglife._diagnostics.rank_snapshot import Head, Need, OpenStage, Snapshot
from pglife._rendezvous import links, nodelist
from pglife._rendezvous.hosts import Hosts
from pglife._rendezvous.roster import Invitation, Member
from pglife._rendezvous.values import parse_duration
from pglife._resume import records
from pglife._storage.local import LocalLocation
from pglife._store import wire
from pglife._text import pack_ranks, to_json, unpack_ranks

JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(max_size=5),
    lambda each: (
        st.lists(each, max_size=3) | st.dictionaries(st.text(max_size=3), each, max_size=3)
    ),
    max_leaves=5,
)
MEMBER = Member(rank=0, host="a", machine="a", pid=1, ticket="t")
FAILURE = Failure(kind="lost", stage="a", ranks=[0, 1, 2, 7], report="gone", reporter=3)
SNAPSHOT = Snapshot(
    rank=3,
    stages=(OpenStage(key="k", name="a", age=2.5),),
    needs=(Need(owner="g", counter="c", number=1, ranks="0-3"),),
    calls=(Call(op="broadcast", tensors=[("float32", [2])]),),
    pace=Pace(space="k", seconds=1, waited=0.5, steps=3),
    handling=FAILURE,
    still=1.5,
)
MESSAGES = {
    "a stage's verdict": (Failure.decode, FAILURE.encode()),
    "a rank's answer": (Head.decode, SNAPSHOT.encode()[0]),
    "the answers of a page": (
        folds.decode,
        folds.encode(dict.fromkeys([3, 4], Head.decode(SNAPSHOT.encode()[0])), int),
    ),
    "a rank's snapshot": (Snapshot.decode, SNAPSHOT.encode()[1]),
    "a rank's claim": (Member.decode, to_json(MEMBER)),
    "an invitation|another version": (
        Invitation.decode,
        to_json(Invitation(key="k", size=2, job=None, family=None, leader=MEMBER)),
    ),
}


@st.composite
def spoilt(draw, data):
    """Cut short, with bytes replaced, or with one field taken out or of another kind."""
    at, fields = draw(st.integers(0, len(data) - 1)), json.loads(data)
    name = draw(st.sampled_from(sorted(fields)))
    return draw(
        st.sampled_from(
            [
                data[:at],
                data[:at] + draw(st.binary(min_size=1, max_size=3)) + data[at + 1 :],
                to_json({**fields, name: draw(JSON)}),
                to_json({n: each for n, each in fields.items() if n != name}),
                to_json(draw(JSON)),
                b"[" * 10**5,
            ]
        )
    )


@pytest.mark.parametrize("what", MESSAGES)
@given(st.data())
def test_control_messages(what, data):
    decode, whole = MESSAGES[what]
    try:
        found = decode(data.draw(spoilt(whole)))
    except ValueError as error:
        assert any(each in str(error) for each in what.split("|")) and len(str(error)) < 500
    else:
        assert type(found) is type(decode(whole))


def test_control_messages_come_back_as_they_were_sent():
    head, body = SNAPSHOT.encode()
    assert Head.decode(head).on(Snapshot.decode(body), 3) == SNAPSHOT
    assert attrs.evolve(SNAPSHOT, rank=4, still=2.0).encode()[1] == body
    assert Failure.decode(FAILURE.encode()) == FAILURE


@given(st.binary(max_size=20) | JSON.map(to_json) | st.just(b"[" * 10**5))
def test_a_strangers_bytes_are_no_message_on_a_link(line):
    assert links.parse("job", b'["job", 1, "up", "a b"]') == ((1, "up"), "a b")
    with pytest.raises(ValueError):
        links.parse("job", line)


REQUESTS = [ops.peek("k"), ops.add("k"), ops.claim("k", b"v"), ops.delete("k"), ops.ping()]


@given(st.sampled_from(REQUESTS), st.binary(max_size=30) | st.just(b"\2" + bytes(7) + b"ab"))
def test_replies_of_the_store(request, reply):
    stream = io.BytesIO(reply)

    def read(size):
        assert 0 <= size <= 2**32, "it would wait for what cannot come"
        if len(data := stream.read(size)) < size:
            raise StoreLost("it closed the connection")
        return data

    with contextlib.suppress(StoreLost):
        found = wire.encode(request).reply(read)
        assert isinstance(found, int) or (found or b"") in reply


KEY = records.Key(stage=["a"], version=None, is_call=True, arguments={}, position=[], history="")
RECORD = records.Record(key=KEY, state="finished", token="t", size=2, notes={})


@given(spoilt(RECORD.encode()))
def test_records(tmp_path, data):
    (tmp_path / records.RECORD_FILE).write_bytes(data)
    try:
        assert records.read(LocalLocation(str(tmp_path))) == RECORD
    except ResumeError as error:
        assert error.path == str(tmp_path)


@given(st.text("ab01[],- \n", max_size=12))
def test_node_lists(text):
    try:
        first = nodelist.first_host(text)
    except ValueError as error:
        assert str(error) == "is not a SLURM node list"
    else:
        assert first and set(first) <= set("ab01-") and nodelist.is_one_host(text) in (True, False)


@pytest.mark.timeout(60)
@pytest.mark.parametrize("parse", [nodelist.first_host, parse_duration, unpack_ranks])
@pytest.mark.parametrize("unit", ["1", "n[1", "[1,", "1.", "1h "])
def test_a_megabyte_of_nonsense_is_refused_and_takes_no_age(parse, unit):
    with pytest.raises(ValueError):
        parse(unit * (2**20 // len(unit)) + "?")


RUNS = st.tuples(st.integers(500, 1000), st.integers(1, 20), st.integers(-9, 9).filter(bool))


@given(st.lists(RUNS, max_size=4))
def test_ranks_at_a_stride_take_few_characters(runs):
    ranks = [first + n * step for first, count, step in runs for n in range(count)]
    assert unpack_ranks(pack_ranks(ranks)) == ranks
    assert pack_ranks(range(3, 100_000, 8)) == "3-99995/8"


@given(st.lists(st.sampled_from("abcd"), min_size=1, max_size=20))
def test_hosts(labels):
    hosts = Hosts(json.loads(to_json(Hosts.of(labels)))["runs"])
    assert list(hosts) == [list(dict.fromkeys(labels)).index(each) for each in labels]
    for rank, label in enumerate(labels):
        assert hosts.beside(rank) == [other for other, each in enumerate(labels) if each == label]
    assert len(Hosts.of(rank // 8 for rank in range(800)).runs) == 1
    assert len(Hosts.of(rank % 100 for rank in range(800)).runs) == 8
