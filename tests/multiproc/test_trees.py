"""Random trees of scopes. Hypothesis is seeded, so every rank draws the same ones."""

import os
import sys

import torch.distributed as dist
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

import pglife
from pglife._torch.names import c10d
from pglife._torch.registry import TABLES
from tests.support.training import total

KINDS = st.sampled_from(["stage", "reuse", "subset", "split", "group"])


@st.composite
def trees(draw, size, depth=3):
    kind, order = draw(KINDS), draw(st.permutations(range(size)))
    cut = draw(st.integers(1, size))
    parts = [order[:cut], order[cut:]] if kind == "split" and cut < size else [order[:cut]]
    if kind in ("stage", "reuse"):
        parts = [list(range(size))]
    sizes = [size] if kind == "group" else map(len, parts)
    inside = [draw(st.lists(trees(n, depth - 1), max_size=2)) if depth else [] for n in sizes]
    return kind, parts, inside


def state():
    tables = {name: getattr(c10d._world, name).copy() for name in TABLES}
    tables["tags_to_pg"] = {
        tag: list(groups) for tag, groups in tables["tags_to_pg"].items() if groups
    }
    return tables, dist.group.WORLD, dict(os.environ), sys.excepthook


def run(tree, ranks, me):
    """``ranks`` are the enclosing stage's job ranks, worked out without pglife."""
    kind, parts, inside = tree
    before = state()
    lists = [[ranks[index] for index in part] for part in parts]
    mine = next((index for index, each in enumerate(lists) if me in each), None)
    if kind == "group":
        with pglife.group(parts[0]) as side:
            if mine is not None:
                assert total(2**me, side) == sum(2**rank for rank in lists[0])
            for child in inside[0]:
                run(child, ranks, me)
    else:
        if kind == "split":
            block = pglife.split("split", {str(index): part for index, part in enumerate(parts)})
        else:
            block = pglife.stage(kind, ranks=parts[0], reuse=kind == "reuse")
        with block as s:
            assert s.member == (mine is not None)
            if s.member:
                assert (dist.get_rank(), list(s.ranks)) == (lists[mine].index(me), lists[mine])
                for child in inside[mine]:
                    run(child, lists[mine], me)
                assert total(2**me) == sum(2**rank for rank in lists[mine])
    assert state() == before


def test_every_rank_gets_the_right_numbers_and_its_state_back(jobs):
    def program():
        ran = []

        @settings(
            derandomize=True,
            database=None,
            deadline=None,
            suppress_health_check=list(HealthCheck),
            max_examples=40,
            phases=[Phase.generate],
        )
        @given(trees(4))
        def check(tree):
            run(tree, range(4), pglife.current().rank)
            ran.append(tree)
            print(f"did {len(ran)}.")

        with pglife.stage("trees"):
            check()
        return ran

    first, *others = jobs.start(program, 4).follow(f"did {n}." for n in (10, 20, 30)).results
    assert (len(first), others) == (40, [first] * 3)
