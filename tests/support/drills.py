"""Runs `pglife drill` on a command whose processes are forks, and so need not import torch."""

import json
import sys

from tests.support.jobs import PROGRAMS

SCRIPT = PROGRAMS / "drilled.py"
EXIT_CODES = {"agree": 0, "differ": 1, "unknown": 2}
# A fork has missed the start of the interpreter, at which Python imports this module.
_START = "import sys; sys.modules.pop('sitecustomize', None); import sitecustomize\n"


def code(text, *arguments):
    """A command that runs this code in a fork."""
    return [sys.executable, "-c", _START + text, *arguments]


def training(*arguments):
    """A command that runs `programs/drilled.py` in a fork."""
    return code(f"import runpy; runpy.run_path({str(SCRIPT)!r}, run_name='__main__')", *arguments)


def launcher(*words, ranks):
    """A command that runs `python WORDS...` in a fork, whose Python children are forks too."""
    run = f"spares.run(spares.stand_by({ranks}) or [sys.executable, *sys.argv[1:]])"
    return code(f"from tests.support import spares; {run}", *words)


def start(jobs, *words, **variables):
    (jobs.folder / "tmp").mkdir(exist_ok=True)
    variables = {"TMPDIR": jobs.folder / "tmp", "GLOO_SOCKET_IFNAME": "lo", **variables}
    # The zygote has already chosen its temporary folder.
    drill = "import runpy, tempfile; tempfile.tempdir = None; runpy.run_module('pglife')"
    return jobs.command([sys.executable, "-c", drill, "drill", *words], **variables)


def leftovers(jobs):
    return list((jobs.folder / "tmp").glob("pglife-drill-*"))


def drill(jobs, *words, seconds=200, **variables):
    """Return the JSON report, with all the output as "output"."""
    process = start(jobs, "--json", *words, **variables)
    process.wait(seconds)
    last = process.output.splitlines()[-1]
    assert last.startswith("{"), process.output
    report = json.loads(last)
    assert process.code == EXIT_CODES[report["outcome"]], process.output
    assert not leftovers(jobs)
    return {**report, "output": process.output}


def fields(report, *names):
    print(report["output"])  # pytest shows it if the test fails.
    return tuple(report[name] for name in names)


def agreement(report):
    return fields(report, "outcome", "resumed_at", "repeated")


def difference(report):
    return fields(report, "outcome", "step", "parameter", "also_differed")


def reason(report):
    return fields(report, "outcome", "reason")
