"""The control protocol's cost for each rank does not grow with the job."""

import contextlib

from simulation import Simulation


def test_requests_for_each_rank_stay_constant_and_keys_are_deleted():
    requests = []
    for size in (8, 64):
        with contextlib.closing(Simulation(size)) as simulation:
            simulation.stages(1)
            keys = simulation.keys()
            requests.append(simulation.stages(3)[1])
            assert simulation.keys() == keys < 10
            assert simulation.spread() > 0
    assert requests[1] <= requests[0] * 1.1
