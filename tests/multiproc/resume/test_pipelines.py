"""Seeded pipelines, built from the tables' parts, that are stopped and edited at random."""

import os
import random
import re
import signal
import sys
import textwrap

import pytest

from pglife._cli.main import main
from tests.multiproc.resume.changes import FREE, NOTICED, Change
from tests.multiproc.resume.test_loops import LOOPS
from tests.support.jobs import ROOT
from tests.support.oracle import needs

# These rows share names or seeds with others, or need a stage of their own before them.
ALONE = (
    "seed",
    "draw",
    "earlier stage",
    "file",
    "folder",
    "module",
    "class",
    "a method",
    "global",
    "dtype",
    "command",
    "uptime",
)
PARTS = [
    change
    for name, change in [*NOTICED.items(), *FREE.items()]
    if not any(word in name for word in ALONE) and not (change.variables or change.files)
]


def stage_of(number, change, chance):
    """Each stage is a function of its own, whose result depends on the one before."""
    apart = (
        re.sub(r"(?<!\.)\b(model|rows|loader|data|log|table)\b(?!')", r"own_\1", e)
        for e in (change.setup, change.value)
    )
    change = Change(*apart)
    setup, body, outcome = chance.choice(
        [e for name, e in LOOPS.items() if not re.search("global|checkpoint|files", name)]
    )
    loop = f"for epoch in stage.lockstep(range(4), keep=True):\n{textwrap.indent(body, '    ')}"
    inside = f"{setup}\ngiven = [earlier]\n{loop}\n    given.append({change.value})\n"
    inside = textwrap.indent(f"{inside}found = [{outcome}, given]", "    ")
    if chance.random() < 0.5:
        head = f"with pglife.stage('s{number}', resume='run') as stage:"
        text = f"{head}\n{inside}\nreturn oracle.plain(found)"
    else:
        head = (
            f"@pglife.stage('s{number}', resume='run')\ndef call():\n    stage = pglife.current()"
        )
        text = f"{head}\n{inside}\n    return oracle.plain(found)\nreturn call()"
    return (
        f"def part{number}(earlier):\n{textwrap.indent(f'{change.setup}{chr(10)}{text}', '    ')}\n"
    )


def pipeline(seed, sides):
    chance = random.Random(seed)
    changes = chance.sample(PARTS, len(sides))
    stages = [stage_of(n, each.at(sides[n]), chance) for n, each in enumerate(changes)]
    seeds = "torch.manual_seed(0); random.seed(0); np.random.seed(0)\nRESULT = None\n"
    return "".join([*stages, seeds, *(f"RESULT = part{n}(RESULT)\n" for n in range(len(sides)))])


@pytest.mark.parametrize("seed", range(int(os.environ.get("PIPELINES", 6))))
def test_a_run_gives_what_an_empty_folder_gives_or_says_why(oracle, seed):
    chance, sides = random.Random(seed), [0, 0]
    first = oracle.run(pipeline(seed, sides), stop_after=chance.randint(1, 14))
    assert first.error in ("", "Stopped"), first
    sides[chance.randrange(2)] = 1
    found, expected = oracle.compare(pipeline(seed, sides))
    if found.error:
        *_, folder, stage = found.error.split()
        assert "pglife records drop" in found.error, found
        assert main(["records", "drop", folder, stage, "--yes"]) == 0
        found = oracle.run(pipeline(seed, sides))
    assert found.results == expected.results, found
    again = oracle.run(pipeline(seed, sides))
    assert (again.results, again.work) == (expected.results, 0), again


@pytest.mark.extended
@pytest.mark.skipif(sys.version_info >= (3, 14), reason="Hydra 1.3 cannot parse arguments there")
def test_a_script_with_hydra_and_tensorboard_survives_two_preemptions(jobs):
    needs("hydra")
    needs("tensorboard")

    def run(folder, stop_at=None):
        """Return the last line, and the exit code."""
        script = ROOT / "tests/programs/hydra_training.py"
        name = "+run_name=" + str(stop_at)
        process = jobs.command([sys.executable, script, f"+folder={folder}", name], PAUSE=stop_at)
        if stop_at:
            process.await_text("paused")
            process.signal(signal.SIGTERM)
        return process.wait(), process.output

    assert [run("run", each)[0] for each in (7, 14)] == [143, 143]
    (code, found), (_, expected) = run("run"), run("empty")
    assert code == 0, found
    assert "goes on from step 3, inner step 2" in found
    assert (
        found.partition("result ")[2].split()[:3]
        == expected.partition("result ")[2].split()[:3]
        != []
    )
