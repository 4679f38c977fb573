"""What a rank sends does not grow with the job, and neither does any value in the store."""

from pglife import DeadlockError, PeerFailedError, StageTimeoutError
from pglife._core import pages
from pglife._diagnostics.rank_snapshot import Snapshot
from tests.sim.large import Cluster

WORK = "meeting", "stage", "step", "failure", "deadlock", "timeout"
RAISED = {"failure": PeerFailedError, "deadlock": DeadlockError, "timeout": StageTimeoutError}


def costs(size, decoded):
    found = {}
    with Cluster(size, 2.5e-5) as cluster:
        for name in WORK:
            decoded.clear()
            found[name] = getattr(cluster, name)()
            if name in RAISED:
                (others,) = {cluster.results[rank] for rank in range(size - 1)}
                assert others[:2] == (RAISED[name], (size - 1,)) and others[2] < 20
            assert len(decoded) < 10
        cluster.stage()
        keys = len(cluster.server.data)
        cluster.stage()
        assert len(cluster.server.data) == keys < 4 * size + 40  # its slot, its answer, and so on
    return found


def test_eight_times_the_ranks_cost_each_no_more(monkeypatch):
    decoded, decode = [], Snapshot.decode
    monkeypatch.setattr(Snapshot, "decode", lambda data: decoded.append(data) or decode(data))
    monkeypatch.setattr(pages, "RANKS", 16)
    small, large = costs(32, decoded), costs(256, decoded)
    for name in WORK:
        for measure in ("requests", "size"):
            assert large[name].mean(measure) <= 1.2 * small[name].mean(measure), (name, measure)
        # The busiest rank pays a few requests for each page, and none for each rank.
        assert large[name].most("requests") - small[name].most("requests") <= (16 - 2) * 13, name
        assert large[name].largest <= 1.1 * small[name].largest, name
    assert large["step"].most("requests") == 0 < large["step"].most("messages") <= 9
