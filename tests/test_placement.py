"""From variables, as launchers set them and as people type them, to a place in the job."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pglife import UsageError
from pglife._rendezvous import nodelist
from pglife._rendezvous.placement import Process, place
from pglife._rendezvous.values import Variables, parse_address, parse_duration
from pglife._torch.backends import checked_backend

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
    ],
)
def test_the_first_source_wins(variables, expected):
    found = place(variables, Process())
    assert (found.source, found.rank, found.size, found.host) == expected


def test_a_local_rank_of_minus_one_is_none():
    found = place(
        {"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": "a", "LOCAL_RANK": " -1"}, Process()
    )
    assert (found.rank, found.local_rank) == (1, None)


def test_a_world_has_a_limit():
    with pytest.raises(UsageError, match="2,000,000 ranks .* above the limit of 1,048,576"):
        place({"RANK": "1", "WORLD_SIZE": "2000000", "MASTER_ADDR": "a"}, Process())


def test_arguments_beat_variables():
    found = place(BY_HAND, Process(), rank=3, world_size=4, init_method="tcp://[::1]:99")
    assert (found.rank, found.size, found.host, found.port) == (3, 4, "::1", 99)


def test_each_slurm_step_has_its_own_port_and_identity():
    first, peer = (place({**SRUN, "SLURM_PROCID": rank}, Process()) for rank in "04")
    second = place({**SRUN, "SLURM_STEP_ID": "1"}, Process())
    assert (first.port, first.job) == (peer.port, peer.job)
    assert first.port != second.port
    assert first.job != second.job
    assert peer.local_rank == 1


@pytest.mark.parametrize("form", [" {} ", '"{}"', "'{}'", "{}\r", '" {}"\r\n', "\ufeff{}"])
def test_values_as_people_type_them(form):
    typed = {name: form.format(value) for name, value in BY_HAND.items()}
    assert place(typed, Process()) == place(BY_HAND, Process())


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
        ({**SRUN, "SLURM_STEP_NODELIST": "n[1-"}, "SLURM_STEP_NODELIST='n\\[1-' is not"),
    ],
)
def test_bad_variables_are_named(variables, message):
    with pytest.raises(UsageError, match=message):
        place(variables, Process())


@pytest.mark.parametrize("url", ["node:1", "tcp://node", "file://relative", "http://a:1", 5])
def test_bad_init_methods(url):
    with pytest.raises(UsageError, match="init_method=.*Use 'env://'"):
        place({}, Process(), rank=0, world_size=2, init_method=url)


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
