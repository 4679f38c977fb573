"""Imports point one way, private torch names stay in one place, and the public names are known."""

import ast
import graphlib
import pickle
import re
import subprocess
import sys

import pytest

import pglife
from tests.support.jobs import ROOT

LAYERS = [
    {"__init__", "__main__"},
    {"_pytest", "_cli", "integrations"},
    {"_drill"},
    {"_spawn", "_run"},
    {"_api"},
    {"_protect"},
    *({name} for name in ("_world", "_teams", "_resume", "_groups", "_options", "_history")),
    {"_monitor", "_libraries"},
    *({name} for name in ("_rendezvous", "_torch", "_store", "_core", "_diagnostics")),
    {"_storage"},
    {"_os"},
    {"_errors", "_text", "_timing", "_policy", "_version"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}
SOURCES = sorted((ROOT / "pglife").rglob("*.py"))


def layer_of(path):
    return path.relative_to(ROOT / "pglife").parts[0].removesuffix(".py")


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    edges = {
        (layer_of(path), name.split(".")[1])
        for path in SOURCES
        for name in imports(path)
        if name.startswith("pglife.")
    }
    assert ("_world", "_core") in edges
    assert not [(a, b) for a, b in edges if a != b and LEVEL[a] >= LEVEL[b]]


def test_no_files_import_each_other():
    files = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in SOURCES}
    graph = {
        name: {each if each in files else each.rpartition(".")[0] for each in imports(path)}
        for name, path in files.items()
    }
    order = list(graphlib.TopologicalSorter(graph).static_order())  # which raises at a cycle
    assert order.index("pglife._core.job") < order.index("pglife._core.life")


def test_the_core_has_no_torch_socket_thread_or_clock():
    pure = (path for path in SOURCES if layer_of(path) in ("_core", "_diagnostics"))
    used = {name.split(".")[0] for path in pure for name in imports(path)}
    assert "json" in used
    assert not used & {"torch", "socket", "select", "threading", "time", "signal", "datetime"}


def test_only_the_store_knows_the_wire_format():
    users = {layer_of(path) for path in SOURCES if "pglife._store.wire" in imports(path)}
    assert users == {"_store"}


def test_private_torch_names_stay_in_one_package():
    private = re.compile(r"(?<![\w.])(torch|dist|c10d)(\.\w+)*\.(_[a-zA-Z]|distributed_c10d)")
    users = {
        layer_of(p) for p in SOURCES if private.search("\n".join([p.read_text(), *imports(p)]))
    }
    assert users == {"_torch"}


@pytest.mark.parametrize(
    ("reading", "reader"),
    [(r"gc\.get_(objects|referrers)", "instances.py"), (r"sys\._current_", "stacks.py")],
)
def test_what_other_threads_change_is_read_in_one_place(reading, reader):
    assert [each.name for each in SOURCES if re.search(reading, each.read_text())] == [reader]


def test_only_the_adapters_know_a_backend_by_name():
    def strings(path):
        nodes = ast.walk(ast.parse(path.read_text()))
        return {node.value for node in nodes if isinstance(node, ast.Constant)}

    knowing = {path.parent.name for path in SOURCES if strings(path) & {"nccl", "nccl2", "cuda"}}
    assert knowing == {"adapters"}


def test_only_three_packages_are_needed_at_run_time():
    core = (path for path in SOURCES if layer_of(path) not in ("_pytest", "integrations"))
    needed = {name.split(".")[0] for path in core for name in imports(path)}
    needed.discard("typing_extensions")  # The next test shows that only type checkers import it.
    assert needed - {*sys.stdlib_module_names, "annotationlib"} == {
        "pglife",
        "torch",
        "attrs",
        "tenacity",
        "cloudpickle",
        "fsspec",  # torch requires it, and only a URL imports it.
    }


def test_only_type_checkers_import_typing_extensions():
    for path in SOURCES:
        guarded = re.sub(r"(?m)^if TYPE_CHECKING:\n(    .*\n|\n)+", "", path.read_text())
        assert "typing_extensions" not in guarded, path


def test_importing_pglife_imports_no_torch():
    code = "import sys, pglife; pglife.UsageError; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, timeout=60).returncode == 0


def test_every_public_name_is_listed_and_documented():
    # The subpackage `integrations` is listed once another test has imported it.
    names = [name for name in dir(pglife) if not name.startswith("_") and name != "integrations"]
    assert names == sorted(pglife.__all__)
    reference = (ROOT / "docs/reference/api.md").read_text()
    members = [name for name in dir(pglife.Stage) if not name.startswith("_")]
    assert [name for name in pglife.__all__ + members if f"`{name}" not in reference] == []


@pytest.mark.parametrize(
    "error",
    [
        pglife.RendezvousError("late", address="a:1", ranks=[2]),
        pglife.DeadlockError("stuck", stage="a", ranks=[0, 1]),
        pglife.PeerFailedError("raised", stage="a", ranks=[1], type="OSError", message="disk"),
    ],
    ids=repr,
)
def test_errors_pickle_with_their_facts(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), copy.args, vars(copy)) == (type(error), error.args, vars(error))
    assert isinstance(copy, pglife.PglifeError)
