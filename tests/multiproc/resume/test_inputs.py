"""A change between two runs is noticed if it can change the result, and is free if it cannot."""

import pytest

from tests.multiproc.resume.changes import FREE, NOTICED, Change
from tests.support.oracle import needs

BOTH = """
{setup}
@pglife.stage("call", resume="run")
def call():
    work()
    return {value}

def main():
    seen = []
    with pglife.stage("block", resume="run2") as stage:
        for step in stage.lockstep(range(3), keep=True):
            seen.append({value})
            work()
    return seen

RESULT = [call(), main()]
"""


def stop_then_change(oracle, change):
    """One stage has finished and one is in its loop. Returns the runs after the change."""
    first, second = (
        (each, BOTH.format(setup=each.setup, value=each.value)) for each in map(change.at, (0, 1))
    )
    stopped = oracle.run(first[1], files=first[0].files, stop_after=3, **first[0].variables)
    assert (stopped.error, stopped.work) == ("Stopped", 3), stopped
    return oracle.compare(second[1], files=second[0].files, **second[0].variables)


@pytest.mark.parametrize("change", NOTICED.values(), ids=NOTICED)
def test_a_change_that_must_be_noticed(oracle, change):
    source = BOTH.replace("RESULT = [call(), main()]", "print('gave', call())\nRESULT = main()")
    runs = []
    for side, stop_after in (change.at(0), 3), (change.at(1), None):
        text = source.format(setup=side.setup, value=side.value)
        runs.append(oracle.run(text, files=side.files, stop_after=stop_after, **side.variables))
    stopped, found = runs
    assert stopped.error == "Stopped", stopped
    before, after = (each.output.partition("gave ")[2].splitlines()[0] for each in runs)
    assert (found.work, after != before) == (1, True)
    assert "stage 'call' runs again, because" in found.output
    assert change.told in found.output
    assert found.error.startswith("ResumeError: stage 'block' was stopped at step 2")
    assert change.told in found.error
    assert f"pglife records accept {oracle.folder}/run2 block" in found.error


@pytest.mark.parametrize("change", FREE.values(), ids=FREE)
def test_a_change_that_must_cost_no_record(oracle, change):
    found, expected = stop_then_change(oracle, change)
    assert (found.results, found.work) == (expected.results, 1), found


LIBRARIES = {
    "OmegaConf": (
        "from omegaconf import OmegaConf\n"
        "cfg = OmegaConf.create({'a': %s, 'lr': '${a}', 'unset': '???', 'name': %s})",
        "cfg.lr",
    ),
    "ml_collections": (
        "import ml_collections\ncfg = ml_collections.ConfigDict({'lr': %s, 'name': %s})",
        "cfg.lr",
    ),
    "pandas": (
        "import pandas\nframe = pandas.DataFrame({'a': [%s], 'b': ['x']}); %s",
        "int(frame.a.sum())",
    ),
    "datasets": (
        "import datasets\ndata = datasets.Dataset.from_dict({'a': [%s]}); %s",
        "data[0]['a']",
    ),
}


@pytest.mark.extended
@pytest.mark.parametrize(
    ("package", "row"),
    [*zip(["omegaconf", "ml_collections", "pandas", "datasets"], LIBRARIES.values(), strict=True)],
    ids=LIBRARIES,
)
def test_the_objects_of_other_libraries(oracle, package, row):
    needs(package)
    setup, value = row
    source = BOTH.replace("[call(), main()]", "call()")
    runs = [
        oracle.run(source.format(setup=setup % each, value=value))
        for each in ((1, 1), (1, 2), (2, 2))
    ]
    assert [(each.results, each.work) for each in runs] == [([1], 1), ([1], 0), ([2], 1)]


OF_A_LIBRARY = [pytest.mark.extended, pytest.mark.libraries]
RESULTS = {
    "a trained model and its optimizer": """
    def make():
        model = pglife.current().ddp(nn.LSTM(2, 2))
        optimizer = torch.optim.Adam(model.parameters())
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        (loss := model(torch.ones(1, 2))[0].sum()).backward()
        optimizer.step()
        return model, optimizer, schedule, loss
    """,
    "data": """
    def make():
        rows = TensorDataset(torch.rand(4, 2).T, torch.arange(2))
        parts = torch.utils.data.random_split(rows, [1, 1])
        words = {f"w{n}": n for n in range(2000)}
        return DataLoader(parts[0], shuffle=True), np.ones((3, 2)).T, words, {*"abc"}, range(2)
    """,
    "transformers": """
    import transformers
    def make():
        config = transformers.GPT2Config(vocab_size=9, n_embd=4, n_layer=1, n_head=1)
        model = transformers.GPT2LMHeadModel(config)
        model(words := torch.tensor([[1, 2]]), labels=words).loss.backward()
        return model
    """,
    "sklearn": """
    import sklearn.ensemble
    def make():
        return sklearn.ensemble.RandomForestClassifier(2).fit([[0], [1]], [0, 1])
    """,
    "pandas": """
    import pandas
    def make():
        return pandas.DataFrame({"a": [1, 2], "b": ["x", "y"]}).set_index("b")
    """,
    "torchmetrics": """
    import torchmetrics
    def make():
        (metric := torchmetrics.MeanMetric())(1.0)
        return metric
    """,
}


@pytest.mark.parametrize(
    "name", [pytest.param(e, marks=OF_A_LIBRARY * (n > 1)) for n, e in enumerate(RESULTS)]
)
def test_a_result_from_a_record_is_the_same_input_as_the_one_that_was_made(oracle, name):
    if "import " in RESULTS[name]:
        needs(name)
    source = """
    made = pglife.stage("first", resume="run")(make)()
    RESULT = pglife.stage("second", resume="run")(lambda: work() or made is None)()
    """
    first, second = (oracle.run(RESULTS[name] + source) for _ in range(2))
    assert (first.work, second.work) == (1, 0), second.output


def test_going_back_finds_the_earlier_record(oracle):
    source = BOTH.format(setup="N = %d", value="N")
    assert [oracle.run(source % each).work for each in (1, 2, 1, 2)] == [4, 4, 0, 0]


def test_code_after_the_loop_is_free_and_sees_its_variables(oracle):
    source = """
    with pglife.stage("train", resume="run") as stage:
        rows = None
        for step in stage.lockstep(range(3), keep=True):
            loss, rows = 10 - step, torch.ones(100) * step
            work()
        RESULT = %s
    """
    oracle.run(source % 0)
    found, expected = oracle.compare(source % "[loss, step, abs(-1)]")
    assert (found.results, found.work) == (expected.results, 0)
    found, expected = oracle.compare(source % "rows[0]")
    assert (found.results, found.work) == (expected.results, 3)
    assert "its code now reads rows, which was not kept" in found.output


def test_with_a_version_the_user_answers_for_the_code(oracle):
    source = """
    RATE = %d
    @pglife.stage("call", resume="run", version=%d)
    def call():
        work()
        return RATE %s
    RESULT = call()
    """
    rows = (1, 1, ""), (1, 1, "+ len(os.sep)"), (2, 1, ""), (1, 2, "")
    assert [oracle.run(source % each).work for each in rows] == [1, 0, 1, 1]


def test_what_cannot_be_read_is_never_unchanged_unless_it_is_ignored(oracle):
    source = """
    import sqlite3
    database, args = sqlite3.connect(":memory:"), argparse.Namespace(name=os.urandom(4).hex())
    @pglife.stage("call", resume="run", ignore=%r)
    def call(options):
        work()
        return database.execute("select 1").fetchone()[0] + len(vars(options))
    RESULT = call(argparse.Namespace(lr=1, name=%s))
    """
    oracle.run(source % ((), 0))
    again = oracle.run(source % ((), 0))
    assert again.work == 1
    assert "database holds an object of the class sqlite3.Connection" in again.output
    assert oracle.run(source % (["database", "options.name"], "args.name")).work == 0


PREPARING = """
import subprocess, sys
@pglife.stage("call", resume="run", ignore=%r)
def call():
    work()
    total = int(subprocess.check_output([sys.executable, "-S", "prepare.py"]))
    for step in pglife.current().lockstep(range(3), keep=True):
        total += step + %s
        work()
    return total
RESULT = call()
"""
PREPARE = {
    "prepare.py": "import sizes\nprint(sizes.N + int(open('a').read() + open(chr(98)).read()))",
    "sizes.py": "N = 1",
    "a": "1",
    "b": "1",
    "score.sh": "cat $(echo c | tr c d)",
    "d": "1",
}


def test_a_stage_that_ran_a_script_is_not_skipped_unless_the_user_answers_for_it(oracle):
    oracle.run(PREPARING % ((), 0), files=PREPARE)
    found, expected = oracle.compare(PREPARING % ((), 0), files={**PREPARE, "b": "2"})
    assert found.results == expected.results == [16]
    assert "it ran 'prepare.py', and pglife cannot see" in found.output
    source = PREPARING % ("prepare.py", 0)
    assert oracle.run(source).work == 0
    assert oracle.run(source, files={"sizes.py": "N = 20"}).results == [35]


def test_a_loop_goes_on_after_a_script_but_not_from_steps_that_read_its_output(oracle):
    source = PREPARING % ((), "subprocess.run(['sh', 'score.sh'], capture_output=True).returncode")
    oracle.run(source, files=PREPARE, stop_after=2)
    assert "'a' has changed" in oracle.run(source, files={"a": "2"}).error
    found = oracle.run(source, files={"a": "1"})
    assert (found.results, found.work) == ([15], 3)
    source = (PREPARING % ((), "int(os.popen('sh score.sh').read())")).replace('"run"', '"other"')
    oracle.run(source, stop_after=2)
    assert "it ran 'score.sh'" in oracle.run(source, files={"d": "2"}).error
    source = source.replace('"other"', '"ended"')
    assert [oracle.run(source, files={"d": each}).results for each in "12"] == [[18], [21]]


def test_an_earlier_stage_can_be_ignored(oracle):
    source = """
    pglife.stage("baseline", resume="run")(lambda: %d)()
    RESULT = pglife.stage("train", resume="run", ignore="baseline")(lambda: work())()
    """
    assert [oracle.run(source % each).work for each in (1, 2)] == [1, 0]


def test_no_secret_reaches_a_record_or_the_log(oracle):
    change = Change(
        "HF_TOKEN, URL = '«hush1|hush2»', 'db://me:«hush1|hush2»@host'\nCOPY = os.environ['A']",
        "len(HF_TOKEN + URL + COPY + os.environ['A'])",
        variables={"A": "«hush3|hush4»"},
    )
    found, _ = stop_then_change(oracle, change)
    assert "HF_TOKEN has changed" in found.output + found.error or "COPY has" in found.error
    manifests = [each.read_text() for each in oracle.folder.glob("run*/*/*/*.json")]
    assert len(manifests) >= 3
    assert "hush" not in "".join([found.output, found.error, *manifests])


def test_every_members_arguments_count(oracle):
    source = """
    @pglife.stage("sum", resume="run")
    def total(shard):
        torch.distributed.all_reduce(value := shard.sum())
        return value
    RESULT = total(torch.ones(3) * (%d if pglife.current().rank else 1))
    """
    oracle.run(source % 1, 2)
    found = oracle.run(source % 2, 2)
    assert found.results == [9, 9]
    assert "because on rank 1, shard has changed" in found.output


def test_an_experiment_that_is_put_first_takes_no_others_record(oracle):
    source = """
    RESULT = []
    for name in %r:
        RESULT.append(pglife.map(lambda fold: name, [0], resume="run"))
        with pglife.stage("block", resume="run") as stage:
            seen = []
            for _ in stage.lockstep(range(1), keep=True):
                seen.append(name)
                work()
        RESULT.append(seen)
    """
    oracle.run(source % "ab")
    found, expected = oracle.compare(source % "cab")
    assert (found.results, found.work) == (expected.results, 1), found.output
