"""Jobs across two hosts."""

import json
import os
import socket
import threading
import time
from pathlib import Path

import pytest
import torch.distributed as dist

import pglife
from pglife._cli.main import main
from pglife._monitor import lifelines
from pglife._timing import timing
from tests.support import leaks
from tests.support.hosts import ADDRESSES, add_name, two_hosts
from tests.support.jobs import Job, by_hand
from tests.support.launchers import apinfo, pals
from tests.support.training import caught, check_two_stages, total, two_stages


@pytest.fixture
def hosts():
    with two_hosts() as hosts:
        yield hosts


@pytest.fixture
def start(hosts, jobs):
    def start(program, ranks=([0, 1], [2, 3]), size=4, tidy=True, **variables):
        return Job(
            jobs.rank(
                program,
                {**by_hand(rank, size, 29500, ADDRESSES[0]), **variables},
                namespace=name,
                tidy=tidy,
            )
            for name, here in zip(hosts.names, ranks, strict=True)
            for rank in here
        )

    return start


def test_two_stages_where_host_names_resolve_to_loopback(start, jobs):
    def program():
        assert socket.gethostbyname(socket.gethostname()) == "127.0.1.1"
        return two_stages()

    check_two_stages(start(program, PGLIFE_TRACE="trace.json").results, 4)
    events = json.loads((jobs.folder / "trace.json").read_text())["traceEvents"]
    assert len({each["tid"] for each in events if each["name"] == "b"}) == 4


@pytest.mark.parametrize("store", ["pglife", "launcher", "adopted"])
def test_the_first_host_may_call_itself_localhost(hosts, jobs, store):
    def program():
        if store == "launcher" and os.environ["RANK"] == "0":
            os.agents = dist.TCPStore("localhost", 29500, is_master=True, wait_for_workers=False)
        if store == "adopted":
            dist.init_process_group("gloo")
        result = two_stages()
        time.sleep(1)  # in which a line to a rank that listens on loopback would be refused
        pglife.shutdown()
        return result

    def variables(rank):
        found = by_hand(rank, 4, 29500, ADDRESSES[0] if rank > 1 else "localhost")
        if store == "adopted":  # which says nothing of hosts
            return {**found, "GLOO_SOCKET_IFNAME": "wire"}
        found |= {"LOCAL_RANK": rank % 2, "LOCAL_WORLD_SIZE": 2, "GROUP_RANK": rank // 2}
        agent = {"TORCHELASTIC_USE_AGENT_STORE": store == "launcher"}
        return {**found, **agent, "TORCHELASTIC_RUN_ID": "none"}

    job = Job(
        jobs.rank(program, variables(rank), namespace=hosts.names[rank // 2], tidy=False)
        for rank in range(4)
    )
    check_two_stages(job.results, 4)


def steps_and_a_sum():
    """Use the store, the direct connections between ranks, and gloo."""
    with pglife.stage("a") as stage:
        assert list(stage.lockstep(range(3))) == [0, 1, 2]
        return total()


@pytest.mark.parametrize("first_host", ["localhost", "link-local", "link-local, by localhost"])
def test_each_host_has_its_own_name_for_rank_0(hosts, jobs, monkeypatch, first_host):
    names = ["localhost", ADDRESSES[0]]
    if "link-local" in first_host:
        names = list(hosts.use_link_local_addresses_only())
    if "localhost" in first_host:
        names[0] = "localhost"

    monkeypatch.setattr(timing, "loopback_only", 0.3)
    job = Job(
        jobs.rank(
            steps_and_a_sum, by_hand(rank, 3, 29500, names[host]), namespace=hosts.names[host]
        )
        for rank, host in enumerate([0, 0, 1])
    )
    assert (job.results, job.output) == ([3] * 3, "")


def test_a_job_on_one_host_returns_to_loopback_after_a_late_rank(hosts, jobs, monkeypatch):
    monkeypatch.setattr(timing, "loopback_only", 0.3)

    def listening():
        tables = "".join(Path(f"/proc/net/{name}").read_text() for name in ("tcp", "tcp6"))
        return {row[1] for row in map(str.split, tables.splitlines()) if row[3] == "0A"}

    def program():
        if os.environ["RANK"] == "2":
            everywhere = f"00000000:{29500:X}"
            leaks.until(lambda: any(a.endswith(everywhere) for a in listening()), "a wide store")
        with pglife.stage("a"):
            return {address.partition(":")[0] for address in listening()}

    job = Job(jobs.rank(program, by_hand(n, 3, 29500), namespace=hosts.names[0]) for n in range(3))
    assert job.results == [{"0100007F"}] * 3


def test_pals_on_two_nodes(hosts, jobs):
    (path := jobs.folder / "apinfo").write_bytes(apinfo(ADDRESSES, 1))
    job = Job(
        jobs.rank(steps_and_a_sum, {**pals(rank, 1), "PALS_APINFO": path}, namespace=name)
        for rank, name in enumerate(hosts.names)
    )
    assert job.results == [2, 2]


def test_srun_with_uneven_tasks_on_two_nodes(hosts, jobs):
    step = {"SLURM_JOB_ID": 7, "SLURM_STEP_ID": 0, "SLURM_STEP_NUM_TASKS": 3}
    step |= {"SLURM_STEP_NODELIST": "10.231.0.[1-2]", "SLURM_STEP_TASKS_PER_NODE": "2,1"}

    def program():
        with pglife.stage("sizes"):
            local = os.environ["LOCAL_RANK"], os.environ["LOCAL_WORLD_SIZE"]
        return local, two_stages()

    job = Job(
        jobs.rank(
            program,
            {**step, "SLURM_PROCID": rank, "SLURM_LOCALID": rank % 2},
            namespace=hosts.names[rank // 2],
        )
        for rank in range(3)
    )
    assert [local for local, _ in job.results] == [("0", "2"), ("1", "2"), ("0", "1")]
    check_two_stages([result for _, result in job.results], 3)


def test_the_masters_name_resolves_only_after_a_while(start):
    def program():
        timer = threading.Timer(1, add_name, ["master", ADDRESSES[0]])
        timer.start()
        result = two_stages()
        timer.join()
        return result

    check_two_stages(start(program, ([0], [1]), 2, MASTER_ADDR="master").results, 2)


def test_two_hosts_that_claim_the_same_ranks(start):
    job = start(lambda: caught(two_stages), ([0, 1], [0, 1]), PGLIFE_RENDEZVOUS_TIMEOUT=60)
    for error in job.results:
        assert type(error) is pglife.RendezvousError
        assert all(text in str(error) for text in ("claimed twice", "host-a", "host-b"))


def train():
    with pglife.stage("train"):
        total()
        print("inside")
        leaks.until(Path("cut").exists, "the cut")
        return total()


def train_with_rank_2_last_to_notice():
    """Keepalive timers are seconds apart, so a rank can see its neighbour exit before the cut."""

    def keep_alive(sock):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT):
            sock.setsockopt(socket.IPPROTO_TCP, option, 2)

    if os.environ["RANK"] != "2":
        lifelines.keep_alive = keep_alive
    return train()


@pytest.mark.parametrize("program", [train, train_with_rank_2_last_to_notice])
def test_a_cut_link_is_a_lost_peer_on_both_sides(start, hosts, jobs, program):
    job = start(lambda: caught(program), tidy=False)
    job.await_text("inside")
    hosts.set_link(up=False)
    (jobs.folder / "cut").touch()
    for rank, error in enumerate(job.results):
        assert type(error) is pglife.PeerLostError
        assert set(error.ranks) <= ({2, 3} if rank < 2 else {0, 1})
        assert ("host-b" if rank < 2 else "host-a") in str(error)


@pytest.mark.real_timings
def test_a_short_cut_is_no_error(start, hosts, jobs):
    job = start(train)
    job.await_text("inside")
    hosts.set_link(up=False)
    (jobs.folder / "cut").touch()
    time.sleep(3)  # the length of the cut
    hosts.set_link(up=True)
    assert job.results == [4] * 4


def test_doctor_flags_a_loopback_interface(start):
    job = start(lambda: main(["doctor"]), ([0], [1]), 2, GLOO_SOCKET_IFNAME="lo")
    assert job.results == [1, 1]
    assert "ranks 0-1 would use a loopback interface" in job.output
    assert start(lambda: main(["doctor"]), ([0], [1]), 2).results == [0, 0]
