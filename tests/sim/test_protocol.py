"""The protocol keeps its promises, which `cluster.py` lists, under over 10,000 schedules."""

import re

import pytest

from tests.sim import schedules, search
from tests.sim.cluster import Cluster
from tests.sim.scenarios import SCENARIOS

SEEDS = {2: 280, 3: 20, 5: 3}


@pytest.mark.extended
@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("name", SCENARIOS)
def test_every_schedule_with_one_preemption(name, size):
    number, violation = search.count(search.preempted, name, size, 1)
    assert not violation, violation
    assert number > 10 * size


@pytest.mark.extended
@pytest.mark.parametrize("name", SCENARIOS)
def test_seeded_schedules_with_faults(name):
    for size, seeds in SEEDS.items():
        number, violation = search.count(search.seeded, name, size, range(seeds))
        assert number == seeds, violation


@pytest.mark.extended
@pytest.mark.parametrize("name", SCENARIOS)
def test_deep_trees_and_several_pages(name):
    number, violation = search.count(search.seeded_in_pages, name, 3, range(40))
    assert number == 40, violation


@pytest.mark.parametrize("seed", ["transfers/4/s162359", "aborted/4/s290953"])
def test_the_last_rank_of_a_page_is_not_taken_for_the_last_of_all(seed):
    name, size, number = seed.split("/")
    assert search.count(search.seeded_in_pages, name, int(size), [int(number[1:])]) == (1, "")


def test_every_fault_at_every_step_of_a_stage():
    with search.quickly():
        ran = " ".join(map(str, search.faulted("stage", 2, 0)))
    assert set(re.findall(r":([a-z-]+):", ran)) == set(schedules.KINDS)


@pytest.mark.parametrize(
    "seed",
    [
        "ctrl_c_between_stages/2/s52108",
        "ctrl_c_between_stages/3/s33119",
        "lockstep/2/s304389",
        "outer_group/3/s31010",
        "resume/2/s167159",
        "world/4/s697582",
    ],
)
def test_a_rare_schedule(seed):
    name, size, text = seed.split("/")
    assert search.count(search.seeded, name, int(size), [int(text[1:])]) == (1, "")


@pytest.mark.parametrize("text", ["-", "s5", "s6", "7:1,30:0", "9:0,40:freeze:1"])
def test_a_seed_replays_its_schedule(text):
    def history():
        cluster = Cluster(SCENARIOS["retry"], 3, schedule := schedules.parse(text, 3))
        cluster.run()
        scheduler, errors = cluster.scheduler, list(map(type, cluster.surfaced))
        return str(schedule), scheduler.steps, scheduler.now, cluster.fault, errors

    assert history() == history()
    assert history()[0] == text
