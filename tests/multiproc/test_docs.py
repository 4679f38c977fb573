"""Every Python snippet of the manual runs, and so do the examples."""

import contextlib
import importlib.util
import re
import signal
import sys

import pytest

import pglife
from tests.support.jobs import ROOT, script
from tests.support.manual import PAGES, snippets

ELSEWHERE = "# ray", "# submitit"  # in tests/slow
# `test_trainers.py` runs the recipes for trainers, in ranks that have imported their libraries.
# `resume/test_records.py` runs those for records, with the commands between them.
RUN_ELSEWHERE = "docs/trainers.md", "docs/records.md"
HANGS = sorted((ROOT / "examples/hangs").glob("*.py"))


def name_of(page):
    return str(page.relative_to(ROOT))


def snippets_to_run(page):
    found = [] if name_of(page) in RUN_ELSEWHERE else snippets(page)
    # `test_s3.py` runs the one for S3.
    return [each for each in found if not each.startswith(ELSEWHERE) and "s3://" not in each]


@pytest.mark.parametrize("page", [*filter(snippets_to_run, PAGES)], ids=name_of)
@pytest.mark.extended
def test_the_snippets_of_a_page_run_as_one_script(jobs, page):
    path = jobs.folder / "test_page.py"
    path.write_text("\n".join(snippets_to_run(page)))
    if "import optuna" in path.read_text() and not importlib.util.find_spec("optuna"):
        pytest.skip("needs the `libraries` extra")
    if name_of(page) == "docs/testing.md":
        assert "3 passed" in jobs.output_of([sys.executable, "-m", "pytest"], seconds=200)
    elif name_of(page) == "docs/launching.md":
        assert jobs.output_of([sys.executable, path]) == ""
    else:
        assert jobs.run(script(path), tidy=False, GLOO_SOCKET_IFNAME="lo") == [None, None]


def test_the_readmes_plain_script_does_not_finish(jobs):
    path = ROOT / re.search(r"examples/hangs/\S+", PAGES[0].read_text())[0]

    def program():
        import torch.distributed as dist

        # The same script, with a timeout that a test can wait for.
        dist.distributed_c10d.default_pg_timeout = dist.distributed_c10d.timedelta(seconds=2)
        script(path)()

    job = jobs.start(program, tidy=False, GLOO_SOCKET_IFNAME="lo")
    assert all(job.wait())
    assert "Timed out waiting" in job.output


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=name_of)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists()
        with contextlib.suppress(UnicodeDecodeError):
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [
                "",
                *(re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings),
            ]


@pytest.mark.parametrize("path", HANGS, ids=lambda path: path.stem)
def test_the_manual_shows_the_real_report_of_each_mistake(jobs, path):
    def general(text):
        return re.sub(r"number \d+|\(\S+, pid \d+\)", "", text)

    job = jobs.start(lambda: pglife.protect() or script(path)(), 3, tidy=False)
    if path.stem == "second_init":
        assert (job.wait(), job.output.count("trained")) == ([0, 0, 0], 3)
        return
    assert job.wait() == [1, 1, 1]
    (report,) = re.findall(r"=== pglife =+\n(.*?)\n=====", job.output, re.DOTALL)
    first, *_, last = report.splitlines()
    shown = (
        [last] if path.stem == "unused_parameters" else [first, *re.findall(r"  ranks? .*", report)]
    )
    manual = general((ROOT / "docs/failures.md").read_text())
    assert [each for each in [*shown, last] if general(each) not in manual] == []


@pytest.mark.extended
@pytest.mark.libraries
@pytest.mark.parametrize("size", [1, 2])
def test_distil(jobs, size):
    milestones = [f"{name}: epoch {n}/" for name in ("teacher", "student") for n in (10, 20, 30)]
    program = script(ROOT / "examples/distil.py", *["run"] * (size == 1))
    if size == 1:  # with a folder, and Ctrl-C in the second stage
        (first,) = jobs.start(program, 1, tidy=False).follow(milestones[:4])
        first.signal(signal.SIGINT)
        assert first.wait() == 130, first.output
        milestones = ["'teacher' is skipped", "'student' goes on from step", milestones[-1]]
    job = jobs.start(program, size, tidy=False).follow(milestones)
    assert job.results == [None] * size
    accuracies = re.findall(r"(teacher|student): held-out accuracy ([\d.]+)%", job.output)
    assert [(name, float(each) >= 95) for name, each in accuracies] == [
        ("teacher", True),
        ("student", True),
    ]


@pytest.mark.extended
def test_trials(jobs):
    job = jobs.start(script(ROOT / "examples/trials.py"), 4)
    assert job.results == [None] * 4
    serial, paired = job.output.removeprefix("one trial at a time").split("\ntwo trials at a time")
    assert re.findall(r"rate (\S+) +diverged", serial) == ["30", "300"]
    assert serial == paired


@pytest.mark.extended
@pytest.mark.libraries
def test_cross_validation_is_interrupted_and_goes_on_with_other_teams(jobs):
    program = script(ROOT / "examples/cross_validate.py", "run")
    first = jobs.start(program, 2, tidy=False)
    first[0].await_text("fold[")
    first[1].signal(signal.SIGTERM)
    assert first.wait() == [143, 143], first.output
    second = jobs.start(program, 1, tidy=False)
    assert second.results == [None]
    before, after = (re.findall(r"^fold\[(\d)\]", each.output, re.M) for each in (first, second))
    assert before and after and sorted(before + after) == list("01234")
    assert float(re.findall(r"over 5 folds: ([\d.]+)%", second.output)[0]) > 95


@pytest.mark.extended
def test_the_actors_and_a_sharded_learner_learn(jobs):
    job = jobs.start(script(ROOT / "examples/actor_learner.py"), 4)
    assert job.results == [None] * 4
    before, after = map(int, re.findall(r"(\d+) steps at first, and then (\d+)", job.output)[0])
    assert before < 30 and after > 70
