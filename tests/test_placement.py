"""From variables, as launchers set them and as people type them, to a place in the job."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pglife import UsageError
from pglife._protect import init_placement as plain
from pglife._rendezvous import nodelist, pals
from pglife._rendezvous.locating import place
from pglife._rendezvous.placement import Ancestry
from pglife._rendezvous.values import Variables, parse_address, parse_duration
from pglife._torch.backends import checked_backend
from tests.support import launchers

BY_HAND = {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "node1", "MASTER_PORT": "1234"}
SRUN = {
    "SLURM_JOB_ID": "42",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "4",
    "SLURM_LOCALID": "1",
    "SLURM_NTASKS": "64",
    "SLURM_STEP_NUM_TASKS": "5",
    "SLURM_STEP_NODELIST": "n[3,1]",
    "SLURM_STEP_TASKS_PER_NODE": "3,2",
    "SLURM_JOB_NODELIST": "n[0-9]",
}
OMPI = {f"OMPI_COMM_WORLD_{n}": v for n, v in {"RANK": "2", "SIZE": "3", "LOCAL_RANK": "0"}.items()}
HYDRA = {"PMI_RANK": "2", "PMI_SIZE": "3", "MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "1"}
URI = {"OMPI_MCA_orte_hnp_uri": "12.0;tcp://127.0.0.1,10.0.0.5:4567"}
FLUX = {name: str(value) for name, value in launchers.flux(1, 4).items()}
PALS = {name: str(value) for name, value in launchers.pals(1, 2).items()}
ONE = {"RANK": "0", "WORLD_SIZE": "1"}
ONE_TASK = {**SRUN, "SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1"}
MPIRUN_OF_ONE = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "1"}
TORCHRUN = {"TORCHELASTIC_RUN_ID": "none"}
NODE1 = {"MASTER_ADDR": "node1"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, ("a single process", 0, 1, "127.0.0.1")),
        ({"MASTER_ADDR": "node1", "MASTER_PORT": "1"}, ("a single process", 0, 1, "127.0.0.1")),
        (BY_HAND, ("env://", 1, 2, "node1")),
        ({**SRUN, **BY_HAND, "TORCHELASTIC_RUN_ID": "none"}, ("torchrun", 1, 2, "node1")),
        (SRUN, ("srun", 4, 5, "n3")),
        ({**SRUN, "PMI_RANK": "4", "PMI_SIZE": "5", "PMIX_RANK": "4"}, ("srun", 4, 5, "n3")),
        ({**SRUN, "MASTER_ADDR": "ib3", "WORLD_SIZE": "5"}, ("srun", 4, 5, "ib3")),
        ({**SRUN, "RANK": "4", "WORLD_SIZE": "5"}, ("env://", 4, 5, "n3")),
        ({**SRUN, "SLURM_STEP_ID": "4294967290"}, ("a single process", 0, 1, "127.0.0.1")),
        ({**SRUN, **OMPI}, ("Open MPI", 2, 3, "n0")),
        ({**OMPI, **URI}, ("Open MPI", 2, 3, "10.0.0.5")),
        ({**SRUN, **HYDRA}, ("MPICH", 2, 3, "n0")),
        ({**BY_HAND, "MASTER_ADDR": "[::1]"}, ("env://", 1, 2, "::1")),
        (FLUX, ("Flux", 1, 4, "127.0.0.1")),
        ({**SRUN, **FLUX, "FLUX_JOB_NNODES": "2", **NODE1}, ("Flux", 1, 4, "node1")),
        ({"FLUX_URI": "local:///run/flux"}, ("a single process", 0, 1, "127.0.0.1")),
        ({**PALS, "WORLD_SIZE": "2"}, ("Cray PALS", 1, 2, "127.0.0.1")),
        ({**PALS, "PMI_RANK": "1", "PMI_SIZE": "8", **NODE1}, ("Cray PALS", 1, 8, "node1")),
        ({**ONE_TASK, **PALS, "WORLD_SIZE": "2"}, ("Cray PALS", 1, 2, "127.0.0.1")),
        # Flux and srun set PALS's variables too, for Cray's MPI.
        ({**FLUX, "PALS_RANKID": "1"}, ("Flux", 1, 4, "127.0.0.1")),
        ({**SRUN, "PALS_RANKID": "4", "PMI_RANK": "4", "PMI_SIZE": "5"}, ("srun", 4, 5, "n3")),
        ({**FLUX, **OMPI, **URI}, ("Open MPI", 2, 3, "10.0.0.5")),
        ({**SRUN, **MPIRUN_OF_ONE, "PMIX_RANK": "0"}, ("Open MPI", 0, 1, "127.0.0.1")),
        ({**ONE_TASK, **ONE, "PMIX_RANK": "0"}, ("env://", 0, 1, "127.0.0.1")),
        ({**SRUN, **ONE, "SLURM_PTY_PORT": "1"}, ("env://", 0, 1, "127.0.0.1")),
        ({"PMI_RANK": "0", "PMI_SIZE": "1"}, ("a single process", 0, 1, "127.0.0.1")),
    ],
)
def test_the_first_source_wins(variables, expected):
    found = place(variables, Ancestry())
    assert (found.source, found.rank, found.size, found.host) == expected


@pytest.mark.parametrize("outer", [SRUN, OMPI, HYDRA, FLUX, PALS, {"PMIX_RANK": "3"}])
def test_a_deliberate_job_works_inside_any_launcher(outer):
    assert place({**outer, **ONE, **TORCHRUN}, Ancestry()).size == 1
    assert place({**outer, **BY_HAND, **TORCHRUN}, Ancestry()).size == 2
    assert place({**outer, **BY_HAND}, Ancestry()).size == 2
    assert place({**outer, **ONE}, Ancestry(spawn_index=1), rank=0, world_size=1).size == 1
    protected = plain.place(outer, Ancestry(spawn_index=1), 0, 1, is_agents=False)
    assert (protected.size, protected.warning) == (1, None)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({**OMPI, **ONE}, "RANK='0', WORLD_SIZE='1' say rank 0 of 1, but Open MPI .*_SIZE='3'"),
        ({**ONE_TASK, **HYDRA, **ONE}, "but MPICH made this process rank 2 of 3"),
        ({**SRUN, **ONE}, "but srun .*SLURM_STEP_NUM_TASKS='5'"),
        ({**FLUX, **ONE}, "but Flux .*FLUX_JOB_SIZE='4'"),
        ({**PALS, **ONE}, "but Cray PALS made this process rank 1 of at least 2"),
        ({**FLUX, **MPIRUN_OF_ONE}, "OMPI_COMM_WORLD_SIZE='1' say rank 0 of 1, but Flux"),
        ({"PMI_RANK": "0", "PMI_SIZE": "2"}, "does not know .*PMI_RANK='0', PMI_SIZE='2'"),
        ({"JSM_NAMESPACE_RANK": "0", "JSM_NAMESPACE_SIZE": "6"}, "JSM_NAMESPACE_SIZE='6'"),
        ({**ONE_TASK, "PMIX_RANK": "1"}, "SLURM_STEP_NUM_TASKS='1' say .*PMIX_RANK='1'"),
    ],
)
def test_one_of_several_processes_never_runs_alone(variables, message):
    with pytest.raises(UsageError, match=message + ".*world\\(rank=0, world_size=1\\)"):
        place(variables, Ancestry())


def test_the_first_rank_of_a_launcher_that_gives_no_size_runs_alone_only_if_told_to():
    with pytest.raises(UsageError, match="PMIX_RANK='0' and no size.*Set RANK, WORLD_SIZE"):
        place({"PMIX_RANK": "0"}, Ancestry())
    assert place({"PMIX_RANK": "0", **ONE}, Ancestry()).size == 1
    assert place({"PMIX_RANK": "0"}, Ancestry(), rank=0, world_size=1).size == 1


@pytest.mark.parametrize(("variables", "index"), [({}, 0), ({}, 1), (ONE_TASK, 0), (ONE, 1)])
def test_a_worker_of_mp_spawn_needs_a_rank_of_its_own(variables, index):
    with pytest.raises(UsageError, match=f"worker {index} of mp.spawn has no rank.*pglife.spawn"):
        place(variables, Ancestry(spawn_index=index))


def test_the_only_worker_of_mp_spawn_may_set_its_own_variables():
    assert place(ONE, Ancestry(spawn_index=0)).size == 1


def test_pals_file_gives_the_size_and_the_address():
    data = launchers.apinfo(["x1", "x2", "x3"], 2)
    found = place(PALS, Ancestry(pals_application=pals.parse(data)))
    assert (found.size, found.local_rank, found.host, found.one_host) == (6, 1, "x1", False)
    assert not any(pals.parse(data[:length]) for length in range(len(data)))


def test_a_local_rank_of_minus_one_is_none():
    found = place(
        {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "a", "LOCAL_RANK": " -1"}, Ancestry()
    )
    assert (found.rank, found.local_rank) == (1, None)


def test_a_world_has_a_limit():
    with pytest.raises(UsageError, match="2,000,000 ranks .* above the limit of 1,048,576"):
        place({"RANK": "1", "WORLD_SIZE": "2000000", "MASTER_ADDR": "a"}, Ancestry())


def test_arguments_beat_variables():
    found = place(BY_HAND, Ancestry(), rank=3, world_size=4, init_method="tcp://[::1]:99")
    assert (found.rank, found.size, found.host, found.port) == (3, 4, "::1", 99)


def test_each_slurm_step_has_its_own_port_and_identity():
    first, peer = (place({**SRUN, "SLURM_PROCID": rank}, Ancestry()) for rank in "04")
    second = place({**SRUN, "SLURM_STEP_ID": "1"}, Ancestry())
    assert (first.port, first.job) == (peer.port, peer.job)
    assert first.port != second.port
    assert first.job != second.job
    assert peer.local_rank == 1


@pytest.mark.parametrize("form", [" {} ", '"{}"', "'{}'", "{}\r", '" {}"\r\n', "\ufeff{}"])
def test_values_as_people_type_them(form):
    typed = {name: form.format(value) for name, value in BY_HAND.items()}
    assert place(typed, Ancestry()) == place(BY_HAND, Ancestry())


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({**BY_HAND, "RANK": "2"}, "rank 2 is out of range for a world of 2 .*RANK='2'"),
        ({**BY_HAND, "RANK": "one"}, "RANK='one' is not a whole number"),
        ({**BY_HAND, "RANK": "-1"}, "RANK='-1' is not a whole number"),
        ({**BY_HAND, "MASTER_PORT": "70000"}, "MASTER_PORT='70000' .* 1 to 65535"),
        ({**BY_HAND, "MASTER_ADDR": "node1:99"}, "MASTER_ADDR='node1:99' names another port"),
        ({**BY_HAND, "MASTER_ADDR": "n1 n2"}, "MASTER_ADDR='n1 n2' is not one host"),
        ({**BY_HAND, "MASTER_ADDR": ""}, "MASTER_ADDR is not set"),
        ({"RANK": "1"}, "RANK='1' is set, but WORLD_SIZE is not"),
        ({**SRUN, "WORLD_SIZE": "8"}, "WORLD_SIZE='8' contradicts srun, which started 5"),
        ({**OMPI, "WORLD_SIZE": "8"}, "contradicts mpirun"),
        ({**FLUX, "WORLD_SIZE": "8"}, "contradicts Flux"),
        ({**FLUX, "FLUX_JOB_NNODES": "2"}, "MASTER_ADDR is not set, and Flux"),
        (PALS, "PALS_RANKID='1'.*Set WORLD_SIZE"),
        ({**PALS, "WORLD_SIZE": "1"}, "WORLD_SIZE='1' is too small, since Cray PALS"),
        ({**BY_HAND, "MASTER_ADDR": "fe80::1"}, "link-local.*fe80::1%eth0"),
        ({**SRUN, "SLURM_STEP_NODELIST": "n[1-"}, "SLURM_STEP_NODELIST='n\\[1-' is not"),
    ],
)
def test_bad_variables_are_named(variables, message):
    with pytest.raises(UsageError, match=message):
        place(variables, Ancestry())


@pytest.mark.parametrize("url", ["node:1", "tcp://node", "file://relative", "http://a:1", 5])
def test_bad_init_methods(url):
    with pytest.raises(UsageError, match="init_method=.*Use 'env://'"):
        place({}, Ancestry(), rank=0, world_size=2, init_method=url)


def test_backends_in_any_case():
    assert [checked_backend(each) for each in ("Gloo", " CPU: gloo")] == ["gloo", "cpu:gloo"]


@pytest.mark.parametrize(
    ("text", "address"),
    [("n1:80", ("n1", 80)), ("::1", ("::1", None)), ("tcp://[::1]:80/", ("::1", 80))],
)
def test_addresses(text, address):
    assert parse_address(text) == address


@pytest.mark.parametrize(
    ("nodes", "first"),
    [
        ("rack[1-2]-n[01-04]", "rack1-n01"),
        ("n[1-2]-ib,m[3-4]", "n1-ib"),
        ("login,n[3,1]", "login"),
        ("n[3,1]", "n3"),
        ("a[1-1000]b[1-1000]c[001-999999999]", "a1b1c001"),
    ],
)
def test_the_first_host_of_a_node_list(nodes, first):
    assert nodelist.first_host(nodes) == first


RANGES = st.lists(
    st.tuples(st.integers(0, 12), st.integers(0, 2), st.integers(1, 3)), min_size=1, max_size=2
)
PATTERNS = st.lists(
    st.tuples(st.sampled_from(["n", "rack-", "a.b"]), st.none() | RANGES), min_size=1, max_size=3
)


@given(st.lists(PATTERNS, min_size=1, max_size=3))
def test_node_lists_agree_with_their_expansion(patterns):
    def written(ranges):
        runs = (f"{low:0{w}}" + f"-{low + more:0{w}}" * bool(more) for low, more, w in ranges)
        return f"[{','.join(runs)}]"

    def expanded(word, ranges):
        numbers = [f"{low + i:0{w}}" for low, more, w in ranges or () for i in range(more + 1)]
        return [word + number for number in numbers or [""]]

    text = ",".join("".join(w + (written(r) if r else "") for w, r in each) for each in patterns)
    products = (itertools.product(*itertools.starmap(expanded, each)) for each in patterns)
    hosts = ["".join(parts) for product in products for parts in product]
    assert (nodelist.first_host(text), nodelist.is_one_host(text)) == (hosts[0], len(hosts) == 1)


@given(st.integers(0, 99), st.integers(0, 59), st.integers(1, 59))
def test_every_spelling_of_a_duration_agrees(hours, minutes, seconds):
    total = 3600 * hours + 60 * minutes + seconds
    spellings = (
        f"{total}",
        f"{total}S",
        f"{hours}:{minutes:02}:{seconds:02}",
        f"{hours}h {minutes}m{seconds} sec",
    )
    assert {parse_duration(each) for each in spellings} == {total}


@given(st.text("0123456789:.-+ esmhdnaif\u0663", max_size=8))
def test_any_text_is_a_positive_duration_or_a_named_error(text):
    try:
        seconds = Variables({"T": text}).duration("T")
    except UsageError as error:
        assert str(error).startswith(f"T={text!r} ")
    else:
        assert 0 < seconds < float("inf") if text.strip() else seconds is None


@pytest.mark.parametrize("text", ["1:30", "0", "-5", "nan", "inf", "10 parsecs", "1,5"])
def test_ambiguous_and_impossible_durations(text):
    with pytest.raises(UsageError, match="90s, 10m or 1:30:00"):
        Variables({"PGLIFE_TIMEOUT": text}).duration("PGLIFE_TIMEOUT")
