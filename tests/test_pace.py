"""Who is called slow, on samples drawn from known shares of waiting."""

import random

from hypothesis import given
from hypothesis import strategies as st

from pglife._diagnostics.pace import Pace, find_slow


def sampled(shares, steps, draws):
    waits = (sum(draws.random() < share for _ in range(steps)) for share in shares)
    return {
        rank: Pace(space="s", seconds=steps, waited=waited, steps=steps, lines={"a.py:1": 1})
        for rank, waited in enumerate(waits)
    }


def test_chance_seldom_makes_one_of_equal_ranks_slow():
    draws, named = random.Random(0), 0
    for _ in range(3000):
        size, steps = draws.choice([2, 3, 8]), draws.choice([10, 30, 100])
        paces = sampled([draws.random()] * size, steps, draws)
        named += bool(find_slow(paces, dict.fromkeys(paces, "host")))
    assert named <= 3


@given(st.integers(2, 16), st.floats(0, 0.6), st.data())
def test_only_a_cost_of_over_a_fifth_is_named(size, common, data):
    slow, hosts = data.draw(st.integers(0, size - 1)), dict.fromkeys(range(size), "host")
    for cost, expected in ((0.1, None), (0.35, (slow,))):
        shares = [common + cost * (rank != slow) for rank in range(size)]
        found = find_slow(sampled(shares, 1000, random.Random(size)), hosts)
        assert (found and found.ranks) == expected


def test_several_ranks_are_named_only_as_one_host_among_others():
    paces = sampled([0.9, 0.9, 0, 0], 100, random.Random(0))
    assert find_slow(paces, dict(enumerate("aabb"))).ranks == (2, 3)
    assert find_slow(paces, dict(enumerate("aaaa"))) is None
    assert find_slow(paces, dict(enumerate("abab"))) is None


def test_the_line_is_the_one_that_sets_it_apart():
    def pace(waited, **lines):
        return Pace(space="s", seconds=100, waited=waited, steps=500, lines=lines)

    paces = {0: pace(40, model=60), 1: pace(0, model=60, loader=40)}
    assert find_slow(paces, dict.fromkeys(paces, "host")).line == "loader"
