"""Diagnosis and report, on a model of ranks that run collectives on several groups."""

import attrs
from hypothesis import given
from hypothesis import strategies as st

from pglife._diagnostics import report
from pglife._diagnostics.culprits import odd_ones
from pglife._diagnostics.diagnosis import Deadlock, diagnose
from pglife._diagnostics.rank_snapshot import COLLECTIVE, Activity, Need, OpenStage, Snapshot
from pglife._diagnostics.rows import whereabouts
from pglife._text import name_ranks, one_line, pack_ranks, printable, unpack_ranks

STAGE = OpenStage(key="k", name="train")
SIZE = 4
GROUPS = [(0, 1, 2, 3), (0, 1), (1, 2), (2, 3), (0, 3)]
CALLS = st.lists(
    st.tuples(st.sampled_from(GROUPS), st.sampled_from(["all_reduce", "barrier"])),
    min_size=1,
    max_size=8,
)


class Model:
    """Each rank alternates between its own code (even steps) and a collective (odd steps)."""

    def __init__(self, programs):
        self.programs, self.steps = programs, [0] * len(programs)

    def launched(self, rank, group):
        return [op for g, op in self.programs[rank][: (self.steps[rank] + 1) // 2] if g == group]

    def advance(self, rank):
        index, inside = divmod(self.steps[rank], 2)
        if index == len(self.programs[rank]):
            return
        group, op = self.programs[rank][index]
        at = len(self.launched(rank, group)) - 1
        if not inside or all(self.launched(peer, group)[at : at + 1] == [op] for peer in group):
            self.steps[rank] += 1

    def snapshot(self, rank):
        index, inside = divmod(self.steps[rank], 2)
        progress = {str(g): {COLLECTIVE: len(self.launched(rank, g))} for g in GROUPS if rank in g}
        found = Snapshot(rank=rank, stages=(STAGE,), mark=str(self.steps[rank]), progress=progress)
        if not inside:
            return found
        group, op = self.programs[rank][index]
        number = progress[str(group)][COLLECTIVE]
        need = Need(
            owner=str(group), counter=COLLECTIVE, number=number, ranks=pack_ranks(group), op=op
        )
        return attrs.evolve(found, blocked=True, doing=op, needs=(need,), pending=(need,))

    def survey(self, draw):
        """The ranks answer in any order, and run on between the answers."""
        answers = {}
        for rank in draw(st.permutations(range(SIZE))):
            for runner in draw(st.lists(st.integers(0, SIZE - 1), max_size=4)):
                self.advance(runner)
            answers[rank] = self.snapshot(rank)
        return answers


def programs_of(calls):
    return [[call for call in calls if rank in call[0]] for rank in range(SIZE)]


@given(CALLS, st.data())
def test_a_correct_run_never_proves_a_deadlock(calls, data):
    model = Model(programs_of(calls))
    before = model.survey(data.draw)
    for _ in range(4):
        after = model.survey(data.draw)
        assert diagnose(before, after) is None
        before = after


@given(CALLS, st.integers(0, SIZE - 1), st.data())
def test_a_proof_is_found_exactly_when_ranks_are_stuck(calls, odd, data):
    programs = programs_of([*calls, (GROUPS[0], "all_gather")])
    programs[odd][:-1] = data.draw(st.permutations(programs[odd][:-1]))
    model = Model(programs)
    for step in range(SIZE * 20 * SIZE):
        model.advance(step % SIZE)
    stuck = {rank for rank in range(SIZE) if model.steps[rank] % 2}
    proof = diagnose(model.survey(data.draw), model.survey(data.draw))
    assert bool(proof) == bool(stuck)
    assert not proof or set(proof.ranks) <= stuck


def crossed():
    first, second = (GROUPS[0], "barrier"), (GROUPS[1], "barrier")
    model = Model([[first, second], [second, first], [first], [first]])
    for rank in range(SIZE):
        model.advance(rank)
    return {rank: model.snapshot(rank) for rank in range(SIZE)}


def test_a_cycle_needs_every_link_to_be_seen_blocked_and_alone():
    snapshots = crossed()
    assert diagnose(snapshots, snapshots).ranks == (0, 1)
    for change in (
        {"alone": False},
        {"blocked": False},
        {"mark": "moved"},
        {"inferred": True, "is_idle": False},
    ):
        assert diagnose(snapshots, {**snapshots, 1: attrs.evolve(snapshots[1], **change)}) is None
    assert diagnose(snapshots, {rank: snapshots[rank] for rank in (0, 2, 3)}) is None


@given(st.integers(1, 1024), st.text(max_size=20))
def test_a_report_for_1024_ranks_fits_on_one_screen_and_is_text(places, source):
    snapshots = {
        r: Snapshot(rank=r, place=f"a.py:{r % places}", source=source) for r in range(1024)
    }
    lines = report.timeout(source, "late", range(1024), snapshots, reporter=0).report.split("\n")
    assert len(lines) <= 14
    assert all(printable(line) == line for line in lines)


def test_ranks_in_one_place_fold_and_the_odd_one_comes_first():
    snapshots = {
        rank: Snapshot(rank=rank, activity=Activity.WAITING, doing="all_reduce", place="a.py:1")
        for rank in range(64)
    }
    snapshots[7] = Snapshot(rank=7, activity=Activity.BARRIER, doing="barrier", place="a.py:9")
    assert whereabouts(range(64), snapshots).split("\n") == [
        "  rank 7           barrier     a.py:9",
        "  ranks 0-6, 8-63  all_reduce  a.py:1",
    ]


@given(st.lists(st.integers(0, 40), unique=True))
def test_packed_ranks_keep_their_order(ranks):
    assert unpack_ranks(pack_ranks(ranks)) == ranks


def test_long_lists_and_control_characters():
    assert name_ranks(range(0, 100, 2)).endswith("14, ... (50 in all)")
    assert one_line("a\n\x1b\x85é") == "a\\n\\x1b\\x85é"


def test_ranks_in_one_call_are_one_side_whatever_its_text():
    def at(rank, activity, op, doing):
        return Snapshot(
            rank=rank, activity=activity, op=op, doing=doing, place=f"train.py:{len(op)}"
        )

    ranks = [
        at(0, Activity.P2P, "send", "send to rank 1"),
        at(1, Activity.P2P, "send", "send to rank 2"),
        at(2, Activity.WAITING, "all_reduce", "all_reduce"),
    ]
    proof = Deadlock(OpenStage(key="world", name="world"), (0, 1, 2))
    assert odd_ones(proof, dict(enumerate(ranks))) == [2]


def test_a_rank_that_finishes_too_late_for_the_proof_is_blamed_too():
    need = Need(owner="group", counter=COLLECTIVE, number=1, ranks=pack_ranks(range(6)))
    activities = [Activity.WAITING] * 3 + [Activity.FINISHED] * 2 + [Activity.RUNNING]
    snapshots = {
        rank: Snapshot(
            rank=rank,
            stages=(STAGE,),
            activity=activity,
            needs=(need,) if rank < 3 else (),
            progress={"group": {COLLECTIVE: int(rank < 3)}},
        )
        for rank, activity in enumerate(activities)
    }
    assert odd_ones(Deadlock(STAGE, (0, 1, 2, 3)), snapshots) == [3, 4]
