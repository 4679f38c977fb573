"""What is worked out a page at a time is what one rank would have made of every rank's own key."""

import contextlib

import attrs
from hypothesis import given
from hypothesis import strategies as st

from pglife._core import pages
from pglife._diagnostics import folds
from pglife._diagnostics.pace import Pace, find_slow
from pglife._diagnostics.rank_snapshot import Detail, Head, Snapshot
from pglife._rendezvous import summaries
from pglife._rendezvous.directory import Summary
from pglife._rendezvous.roster import Invitation, Member
from pglife._text import to_json
from tests.sim import search
from tests.sim.store import Server


def head(rank, **fields):
    return Head.decode(Snapshot(rank=rank, answers=(1,) * len(Detail), **fields).encode()[0])


def folded(heads, page, host_of):
    found = {}
    for start in range(0, len(heads), page):
        some = {rank: each for rank, each in heads.items() if start <= rank < start + page}
        found |= folds.decode(folds.encode(some, host_of))
    return found


@given(st.lists(st.sampled_from([0, 1, 2, 30, 31, 32, 60, 61, 99]), min_size=2, max_size=24))
def test_the_same_ranks_are_slow(waits):
    paces = [Pace(space="s", seconds=1000, waited=10 * each, steps=1000) for each in waits]
    heads = {rank: head(rank, pace=pace) for rank, pace in enumerate(paces)}
    for on_a_host, page in [(1, 4), (2, 4), (3, 4), (4, 8), (24, 4)]:
        hosts = {rank: str(rank // on_a_host) for rank in heads}
        found = {rank: each.pace for rank, each in folded(heads, page, hosts.get).items()}
        assert find_slow(found, hosts) == find_slow(dict(enumerate(paces)), hosts)


@given(st.lists(st.tuples(st.sampled_from("ab"), st.sampled_from("12"), st.booleans()), min_size=1))
def test_no_rank_is_folded_with_one_that_a_proof_would_tell_apart(ranks):
    heads = {
        rank: head(rank, place=place, mark=mark, is_idle=is_idle)
        for rank, (place, mark, is_idle) in enumerate(ranks)
    }
    assert folded(heads, 8, int) == heads


def test_a_page_of_ranks_in_one_place_takes_no_more_than_one():
    one, many = ({r: head(r, still=1 + r % 2) for r in range(n)} for n in (1, pages.RANKS))
    assert len(folds.encode(many, int)) < len(folds.encode(one, int)) + 10


class Store(Server):
    def call(self, *requests, within):
        return self.run(requests)

    def wait(self, key, within, patience):
        return self.data.get(key)


def by_pages(members):
    """Gives the pages' summary, if they can make one, and that of all the members at once."""
    invitation = Invitation(key="job", size=len(members), job=None, family=None, leader=members[0])
    store = Store()
    store.data.update({invitation.slot(each.rank): to_json(each) for each in members})
    with search.paged(), contextlib.ExitStack() as offers:
        for page in pages.of(len(members)):
            offers.enter_context(summaries.offered(store, invitation, page, 1))
        found = summaries.gather(store, invitation, 1)
    assert not [key for key in store.data if "hardware" in key]
    return found, Summary.of(members, invitation)


def on(machines):
    return [
        Member(rank=rank, host=name, machine=name, pid=1, ticket="", gpus=[name + n for n in "012"])
        for rank, name in enumerate(machines)
    ]


@given(st.text("abcd", min_size=3, max_size=12), st.data())
def test_the_summary_is_the_same_or_is_left_to_rank_0(machines, data):
    members = on(machines)
    for name, values in {
        "gpus": [("a0",), ("own",)],
        "device": [0],
        "node": ["other"],
        "worlds": [3],
        "local_rank": [0],
        "is_narrow": [True],
        "may_narrow": [False],
    }.items():
        for rank in data.draw(st.sets(st.integers(0, len(members) - 1), max_size=2)):
            members[rank] = attrs.evolve(
                members[rank], **{name: data.draw(st.sampled_from(values))}
            )
    found, whole = by_pages(members)
    assert found in (None, whole)


@given(st.lists(st.integers(1, 5), min_size=1, max_size=6).filter(lambda each: sum(each) > 2))
def test_hosts_that_follow_each_other_are_never_left_to_rank_0(counts):
    found, whole = by_pages(
        on([f"host{n}" for n, count in enumerate(counts) for _ in range(count)])
    )
    assert found == whole
