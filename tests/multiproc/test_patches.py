"""What pglife replaces in a process is what its table and the manual say, and no more."""

import ast
import functools
import inspect
import os
import re
import sys
import types

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.nn.parallel import DistributedDataParallel

import pglife
from pglife._torch import names
from pglife._torch.following.ledger import family
from pglife._torch.patching.installing import Patches
from pglife._torch.patching.table import LAUNCHES, TABLE, When
from tests.support import training
from tests.support.jobs import ROOT

PAGE = (ROOT / "docs/reference/patches.md").read_text()
SOURCES = sorted((ROOT / "pglife").rglob("*.py"))


def shown(target):
    """The manual gives a class's own name, and a function with the last part of its module."""
    module, _, path = target.partition(":")
    return f"`{path}`" if "." in path else f"`{module.rpartition('.')[2]}.{path}`"


def rows():
    return [f"| {', '.join(map(shown, p.targets))} | {p.when.value} | {p.why} |" for p in TABLE]


def test_the_manual_has_the_table():
    section = PAGE.partition("## Replaced names")[2].partition("\n## ")[0]
    assert [line for line in section.splitlines() if line.startswith("| `")] == rows()


def test_the_manual_has_every_thread_and_every_file_that_calls_c():
    starts = re.compile(
        r'\b(?:\w*Thread|ThreadCall|Worker|in_background|on_a_thread|threads.start)[(,] ?"([\w-]+)"'
    )
    threads = {name for path in SOURCES for name in starts.findall(path.read_text())}
    in_c = [p for p in SOURCES if re.search(r"^import ctypes", p.read_text(), re.MULTILINE)]
    files = {str(path.relative_to(ROOT / "pglife")) for path in in_c}
    assert len(threads) > 10
    assert [name for name in sorted(threads | files) if f"`{name}`" not in PAGE] == []


def test_only_the_patching_package_sets_attributes_by_name():
    def sets_some(path):
        calls = (node for node in ast.walk(ast.parse(path.read_text())) if type(node) is ast.Call)
        setters = (each for each in calls if ast.unparse(each.func) in ("setattr", "delattr"))
        return any(ast.unparse(each.args[0]) not in ("self", "EndedGroup") for each in setters)

    # Resuming loads the user's own objects in place.
    setting = {
        path.parent.name for path in SOURCES if "_resume" not in path.parts and sets_some(path)
    }
    # A callback for Lightning changes the one trainer that it is given to, during its fit.
    assert setting == {"patching", "integrations"}


def _code_of(function):
    """Return its code, or that of a diverted function under its decorators."""
    bare = getattr(inspect.unwrap(function), "__code__", None)
    return bare if bare and bare.co_name == "_entry" else function.__code__


def callables():
    """Map each function of every module that is not pglife's, and of its classes, to its code."""
    found = {}
    for name, module in list(sys.modules.items()):
        if type(module) is not types.ModuleType or name.startswith(("pglife", "tests", "__m")):
            continue
        classes = [each for each in vars(module).values() if issubclass(type(each), type)]
        for owner in (module, *classes):
            for key, value in vars(owner).items():
                if type(value) is types.FunctionType:
                    found[id(owner), key] = _code_of(value)
    return found


def patched(codes):
    """Return the attributes whose function runs pglife's code, with the key of each."""
    folder = os.path.dirname(pglife.__file__)
    return {key for key, code in codes.items() if code.co_filename.startswith(folder)}


def keys_of(target):
    module, _, path = target.partition(":")
    if target == LAUNCHES:
        return {(id(dist.ProcessGroup), name) for name in filter(family, vars(dist.ProcessGroup))}
    *outer, name = path.split(".")
    owner = names.find(f"{module}:{outer[0]}") if outer else sys.modules[module]
    return {(id(owner), name)}


def names_outside(moments):
    """Return the patched names that the table does not give for these moments."""
    allowed = set().union(*(keys_of(t) for p in TABLE if p.when in moments for t in p.targets))
    codes = callables()
    found = patched(codes)
    assert len(found & allowed) > 10
    # A diverted function shows under each name by which it was imported.
    diverted = {name for key, name in found if codes[key, name].co_name == "_entry"}
    return {name for _, name in found - allowed} - (diverted & {name for _, name in allowed})


@pytest.mark.parametrize("is_protected", [False, True])
def test_each_patch_is_installed_when_the_table_says(jobs, is_protected):
    def use_features():
        moments = {When.WORLD, When.CHECKPOINTS, When.WORKERS}  # Here checkpoints are imported.
        moments |= {When.FSDP}
        moments |= {When.PROTECT, When.PROTECTED_INIT} if is_protected else {When.STAGES}
        moments |= set() if training.RELEASE >= (2, 14) else {When.UNHOOKED}
        assert names_outside(moments) == set()
        wrapper = DistributedDataParallel(training.model())
        assert names_outside(moments) == {"__del__"}
        dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
        sampler = torch.utils.data.DistributedSampler(range(2))
        list(torch.utils.data.DataLoader(range(2), sampler=sampler))
        dcp.async_save(wrapper.state_dict(), checkpoint_id="saved").result()
        moments |= {When.WRAPPER, When.FUTURE}
        assert names_outside(moments) == (set() if is_protected else {"__iter__"})
        assert names_outside(moments | {When.SAMPLER, When.LOADER}) == set()

    def program():
        if is_protected:
            pglife.protect()
            dist.init_process_group("gloo")
            use_features()
            dist.destroy_process_group()
        else:
            pglife.stage(use_features)()
            pglife.shutdown()
        return {name for _, name in patched(callables())}

    (left,) = jobs.run(program, 1, tidy=False)
    lasting = {"init_process_group", "destroy_process_group", "excepthook", "exit", "_exit"}
    assert left == ({*lasting, "execv", "execve"} if is_protected else set())


def test_every_target_in_torch_exists():
    if training.RELEASE < names.NEWEST:
        pytest.skip("older releases lack some")
    targets = {t for p in TABLE for t in p.targets if t.startswith("torch") and t != LAUNCHES}
    assert [each.rpartition(".")[2] for each in names.missing(targets)] == ["__del__"]


class Owner:
    def wait(self):
        return ["own"]


def patch(label):
    patches = Patches()
    patches.wrap("torch:Future.wait", lambda wait, owner: [label, *wait(owner)], on=Owner)
    return patches


def test_a_removal_leaves_a_later_patch_of_someone_elses(monkeypatch):
    own = Owner.wait
    ours = patch("ours")
    under = Owner.wait
    monkeypatch.setattr(
        Owner, "wait", functools.wraps(under)(lambda self: ["theirs", *under(self)])
    )
    ours.remove()
    assert Owner().wait() == ["theirs", "own"]
    monkeypatch.undo()
    assert Owner().wait() == ["own"]
    patch("again").remove()
    assert Owner.wait is own


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_two_patches_of_one_name_go_in_either_order(order):
    own = Owner.wait
    both = [patch(0), patch(1)]
    both[order[0]].remove()
    assert Owner().wait() == [order[1], "own"]
    both[order[1]].remove()
    assert Owner.wait is own


def test_what_the_table_lacks_cannot_be_patched():
    with pytest.raises(LookupError, match="os:getpid is not in"):
        Patches().wrap("os:getpid", print)
