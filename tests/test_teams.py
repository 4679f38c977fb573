"""The pure parts of ``map``, ``transfer`` and ``share``."""

import collections
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from pglife._diagnostics.tally import Tally
from pglife._teams import buckets
from pglife._teams.layout import teams_of
from pglife._torch import parcels


@given(st.lists(st.sampled_from("abc"), max_size=24), st.integers(1, 4))
def test_teams_stay_within_a_host_where_they_can(hosts, size):
    hosts = hosts[: len(hosts) // size * size]
    teams = teams_of(hosts, size)
    assert sorted(itertools.chain(*teams)) == list(range(len(hosts)))
    assert {len(team) for team in teams} <= {size}
    local = [team for team in teams if len({hosts[rank] for rank in team}) == 1]
    assert len(local) == sum(count // size for count in collections.Counter(hosts).values())


@given(st.lists(st.lists(st.integers(1, 6), max_size=3), max_size=5), st.integers(8, 300))
def test_buckets_hold_each_element_once_and_keep_their_limit(shapes, limit):
    pieces = [
        buckets.Piece((str(n),), "float64", 8, ((0,) * len(shape), tuple(shape)))
        for n, shape in enumerate(shapes)
    ]
    seen = [torch.zeros(shape) for shape in shapes]
    for bucket in buckets.fill(buckets.once_each({0: pieces, 1: pieces}), limit):
        end = 0
        for offset, piece in bucket.pieces:
            assert end <= offset and offset % 8 == 0
            end, number = offset + piece.size, int(piece.names[0])
            seen[number][buckets.within(pieces[number].box, piece.box)] += 1
        assert (bucket.source, bucket.size) == (0, end) and end <= limit
    assert all((each == 1).all() for each in seen)


@pytest.mark.parametrize("size", [3, 100_000])
def test_a_parcel_keeps_what_torch_save_keeps(size):
    base, frozen = torch.arange(float(size)), np.arange(size)
    frozen.flags.writeable = False
    value = {
        "base": base,
        "view": base[1:],
        "parameter": torch.nn.Parameter(base.bfloat16()),
        "eight bits": torch.ones(size).to(torch.float8_e4m3fn),
        "sparse": base.to_sparse(),
        "empty": torch.ones(0, 2),
        "arrays": [np.asfortranarray(np.ones((size, 2))), frozen],
    }
    parcel = parcels.pack(value)
    assert len(parcel.pickled) < 3000 + frozen.nbytes
    found = parcels.unpack(parcel.copy())
    assert torch.equal(found.pop("eight bits").float(), value.pop("eight bits").float())
    assert np.array_equal(found["arrays"].pop(), value["arrays"].pop())
    torch.testing.assert_close(found, value, rtol=0, atol=0)
    assert type(found["parameter"]) is torch.nn.Parameter
    found["base"].zero_()
    found["arrays"][0].fill(0)
    assert not found["view"].any() and base.any() and value["arrays"][0].all()
    assert len(found["base"].resize_(2 * size)) == 2 * size


def test_the_time_left_does_not_count_what_was_skipped():
    tally = Tally.of(100, [b"9", b"70", b"1", b"80"])
    assert tally.text(60) == (
        "79 of 100 done (70 in an earlier run), 1 failed, 0 running, about 2 min left"
    )
    assert Tally.of(5, [None, b"2", None, b"9"]).seconds_left(60) is None
