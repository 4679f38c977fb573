"""The examples and the manual's snippets of the first release still run, unchanged."""

import subprocess
import sys

import pytest

from tests.support.jobs import ROOT, script
from tests.support.manual import snippets

RELEASE = "7fa6d02"
PAGES = (
    "README.md",
    *(
        f"docs/{name}.md"
        for name in (
            "failures",
            "inspecting",
            "launching",
            "migrating",
            "quickstart",
            "stages",
            "testing",
        )
    ),
)


def released(jobs, name):
    data = subprocess.check_output(["git", "show", f"{RELEASE}:{name}"], cwd=ROOT, timeout=60)
    (path := jobs.folder / name.rpartition("/")[2]).write_bytes(data)
    return path


@pytest.mark.parametrize("name", PAGES)
def test_the_snippets_of_a_page(jobs, name):
    found = [each for each in snippets(released(jobs, name)) if "# Hangs" not in each]
    assert found
    (path := jobs.folder / "test_page.py").write_text("\n".join(found))
    if name == "docs/testing.md":
        assert "3 passed" in jobs.output_of([sys.executable, "-m", "pytest"], seconds=200)
    elif name == "docs/launching.md":
        assert jobs.output_of([sys.executable, path]) == ""
    else:
        assert jobs.run(script(path), tidy=False, GLOO_SOCKET_IFNAME="lo") == [None, None]


@pytest.mark.parametrize(("name", "says"), [("distil", "held-out accuracy 9"), ("trials", "loss")])
def test_an_example(jobs, name, says):
    job = jobs.start(script(released(jobs, f"examples/{name}.py")), tidy=False)
    assert job.results == [None, None] and says in job.output
