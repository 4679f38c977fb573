"""`pglife.load` and `pglife records export` give ordinary state dicts, in one process."""

import copy
import os
import pickle
import shutil

import fsspec
import pytest
import torch
import torch.distributed as dist
from torch import nn

import pglife
from pglife._cli.main import main
from tests.support.jobs import NO_GPUS, ROOT, Jobs
from tests.support.oracle import Oracle, plain

pytestmark = pytest.mark.xdist_group("loading")

# Five rows do not divide among two ranks, and one row leaves the second rank's shard empty.
TRAINING = """
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.optim import ZeroRedundancyOptimizer
    from torch.distributed.tensor import DTensor

    class Net(nn.Sequential):
        def __init__(self):
            layers = nn.Embedding(5, 3), nn.BatchNorm1d(3), nn.Linear(3, 5), nn.Linear(5, 1)
            super().__init__(*layers)
            self[2].weight = self[0].weight
            self[2].bias.requires_grad_(False)

    @dataclasses.dataclass
    class Score:
        loss: float

    def whole(value):
        if isinstance(value, dict):
            return {key: whole(each) for key, each in value.items()}
        return value.full_tensor() if isinstance(value, DTensor) else copy.deepcopy(value)

    def train(way, net=None):
        stage, net = pglife.current(), net or Net()
        if way == "wrapped":
            net[3] = checkpoint_wrapper(net[3])
        model = fully_shard(net) if way == "fsdp" else stage.ddp(net)
        if way == "wrapped":
            model = torch.compile(model, backend="eager")
        if way == "zero":
            optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1)
        else:
            optimizer = torch.optim.Adam(model.parameters(), 0.1)
        best, losses = None, []
        for step in stage.lockstep(range(2), keep=True):
            optimizer.zero_grad()
            with torch.compiler.set_stance("force_eager"):
                (loss := model(torch.arange(4) + stage.rank).square().mean()).backward()
            optimizer.step()
            losses.append(loss.item())
            best = Score(min(losses))
        if way == "zero":
            optimizer.consolidate_state_dict()
        expected = {"model": whole(net.state_dict()), "losses": losses, "best": vars(best)}
        if stage.rank == 0 or way != "zero":
            expected["optimizer"] = whole(optimizer.state_dict())
        return oracle.plain(expected), (model, optimizer) if way == "ddp" else None

    RESULT = {}
    for way in "ddp", "fsdp", "zero", "wrapped":
        RESULT[way] = pglife.stage(way, resume="run")(train)(way)[0]
    @pglife.stage("probe", resume="run")
    def probe(frozen):
        head = pglife.current().ddp(nn.Linear(1, 1, dtype=torch.bfloat16))
        for step in pglife.current().lockstep(range(1), keep={"head": head}):
            pass
        return nn.Sequential(frozen, head)

    @pglife.stage("parts", resume="run")
    def parts():
        head = nn.Linear(1, 1)
        history, stats = [0.5], {"best": 9, "sizes": [1, torch.ones(1)], "head": head}
        options = argparse.Namespace(step=0, rate=0.1)
        private, large = {"step": 0, "api_key": "hunter2"}, [torch.zeros(2**19)]
        for step in pglife.current().lockstep(range(2), keep={"head": head}):
            history.append(step)
            large.append(step)
            stats["best"] = private["step"] = options.step = step

    parts()
    torch.manual_seed(0)  # A model that no later run could make again would be saved.
    probe(nn.Linear(1, 1))
    RESULT["given"] = pglife.stage("given", resume="run")(train)("ddp", Net())[0]
"""


def network():
    """Return the script's model, whose class cannot be imported here."""
    net = nn.Sequential(nn.Embedding(5, 3), nn.BatchNorm1d(3), nn.Linear(3, 5), nn.Linear(5, 1))
    net[2].weight = net[0].weight
    return net


@pytest.fixture(scope="module")
def trained(zygote, tmp_path_factory):
    """Return the folder of a job with two ranks, and what its first rank had in each stage."""
    with Jobs(zygote, tmp_path_factory.mktemp("trained")) as jobs:
        jobs.has_quick_exits = True
        jobs.variables.update(NO_GPUS)
        oracle = Oracle(jobs)
        found = oracle.run(TRAINING, 2)
        assert not found.error, found.error
        return oracle.folder / "run", found.results[0]


@pytest.mark.parametrize("way", ["ddp", "fsdp", "zero", "wrapped", "given"])
def test_a_plain_model_and_optimizer_accept_what_was_kept(trained, way):
    run, expected = trained
    record = pglife.load(run, way)
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    model.load_state_dict(record["model"])
    optimizer.load_state_dict(record["optimizer"])
    assert plain(model) == expected[way]["model"]
    assert plain(optimizer.state_dict()["state"]) == expected[way]["optimizer"]["state"]
    assert optimizer.param_groups[0]["lr"] == 0.1
    assert {(type(e), e.device.type) for e in record["model"].values()} == {(torch.Tensor, "cpu")}
    assert [record[f"{name}@0"] for name in ("losses", "best")] == [
        expected[way][name] for name in ("losses", "best")
    ]
    assert not dist.is_initialized()


@pytest.mark.parametrize("way", ["ddp", "given"])
def test_a_model_and_an_optimizer_in_the_result_come_as_state_dicts(trained, way):
    run, expected = trained
    facts, (weights, optimizer) = pglife.load(run, way)["result@0"]
    assert facts == expected[way]
    assert plain([weights, optimizer]) == [expected[way]["model"], expected[way]["optimizer"]]
    assert not network().load_state_dict(weights).missing_keys


def test_a_record_is_a_mapping_that_names_what_it_has(trained):
    run, _ = trained
    record = pglife.load(f"file://{run}", "ddp", record="progress-1")
    assert "result" not in record
    assert {"model", "optimizer", "losses@1"} <= record.keys()
    with pytest.raises(KeyError, match=r"progress-1 has no 'modle'. It has .*'model'"):
        record["modle"]
    for copied in copy.deepcopy(record), pickle.loads(pickle.dumps(record)):
        assert plain(copied) == plain(dict(record))


@pytest.mark.parametrize("way", ["ddp", "fsdp"])
def test_only_what_is_asked_for_is_read_and_damage_is_never_returned(trained, tmp_path, way):
    run = shutil.copytree(trained[0], tmp_path / "run")
    (path,) = run.glob(f"{way}-*/progress-*")
    places = pickle.loads((path / ".metadata").read_bytes()).storage_data
    moment = pglife.load(run, way)["optimizer"]["state"][0]["exp_avg"][0].numpy().tobytes()
    for name in {each.relative_path for each in places.values()}:
        (path / name).write_bytes((path / name).read_bytes().replace(moment, bytes(len(moment))))
    record = pglife.load(run, way)
    assert plain(record["model"]) == trained[1][way]["model"]
    with pytest.raises(pglife.ResumeError, match=r"is damaged: .* has been altered"):
        record["optimizer"]


def test_a_record_stays_readable_while_a_job_replaces_it(trained, tmp_path):
    run = shutil.copytree(trained[0], tmp_path / "run")
    record = pglife.load(run, "fsdp")
    shutil.rmtree(run)
    assert plain(record["model"]) == trained[1]["fsdp"]["model"]


@pytest.mark.parametrize("number", [1, 2, 3])
def test_records_of_each_format_load(number):
    run = ROOT / f"tests/stored/records-{number}"
    before = sorted(run.rglob("*"))
    first, second = pglife.load(run, "first"), pglife.load(run, "second")
    assert first["given@0"]["weight"].tolist() == [[3, 3]]
    assert (first["result@0"][0]["weight"].tolist(), first["result@0"][1]) == ([[7]], {"rank": 0})
    model = nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters())
    model.load_state_dict(second["a@0"])
    optimizer.load_state_dict(second["b"])
    assert (second["log"], optimizer.state[model.weight]["step"]) == ([0, 1, 2, 3], 4)
    assert sorted(run.rglob("*")) == before


@pytest.mark.parametrize(
    ("stage", "record", "error"),
    [
        ("dpp", None, r"has no record of a stage 'dpp'. Its stages are \['ddp'"),
        (print, None, "is no name. Give the stage's"),
        ("ddp", 1, "record=1 is no name of a record"),
        ("ddp", "progress-7", r"'progress-7' is no record of that stage. Give one of ddp-\w+/fin"),
    ],
)
def test_a_mistake_is_named(trained, stage, record, error):
    with pytest.raises(pglife.UsageError, match=error):
        pglife.load(trained[0], stage, record=record)


def test_export_writes_a_file_for_a_plain_torch_load(trained, tmp_path, capsys):
    run, expected = trained
    file = tmp_path / "new/weights.pt"
    export = ["records", "export", str(run), "fsdp", "--output", str(file)]
    assert main([*export[:4], "model", *export[4:]]) == 0
    assert "Wrote model of fsdp-" in capsys.readouterr().out
    weights = torch.load(file, weights_only=True)
    assert not network().load_state_dict(weights).missing_keys
    assert plain(weights) == expected["fsdp"]["model"]
    assert main(export) == 1
    assert "exists. Give --output another name, or add --force." in capsys.readouterr().err
    assert main([*export[:4], "modle", *export[4:], "--force"]) == 1
    assert "has no 'modle'" in capsys.readouterr().err
    assert plain(torch.load(file)) == expected["fsdp"]["model"]
    assert main([*export, "--force"]) == 0
    assert {"model", "optimizer", "result@0"} <= torch.load(file, weights_only=True).keys()
    assert os.listdir(file.parent) == [file.name]


def test_a_value_that_needs_an_object_of_the_run_is_named_and_never_given_in_part(
    trained, tmp_path, capsys
):
    with pytest.raises(pglife.ResumeError, match="it refers to frozen, which the record does not"):
        pglife.load(trained[0], "probe")["result"]
    assert main(["records", "export", str(trained[0]), "probe", "-o", f"{tmp_path}/a.pt"]) == 0
    assert "It lacks ['result']" in capsys.readouterr().out
    assert torch.load(tmp_path / "a.pt")["head"]["weight"].dtype == torch.bfloat16


def test_a_container_comes_whole_or_its_parts_have_names_of_their_own(trained):
    record = pglife.load(trained[0], "parts")
    assert (record["history"], record["options"]) == ([0.5, 0, 1], {"step": 1, "rate": 0.1})
    assert plain(record["stats@1"]) == {
        "best": 1,
        "sizes": [1, [1]],
        "head": plain(record["head@1"]),
    }
    assert (record["private['step']"], record["large[1:]"]) == (1, [0, 1])
    for name in "private", "large":
        with pytest.raises(KeyError, match=f"only those parts of .*{name}.* that the stage has"):
            record[name]
    files = [each for each in trained[0].glob("parts-*/**/*") if each.is_file()]
    assert not any(b"hunter2" in each.read_bytes() for each in files)


def test_export_names_a_place_that_it_cannot_write_to(trained, tmp_path, capsys):
    (tmp_path / "file").touch()
    for output, error in (tmp_path, "is a folder"), (tmp_path / "file/a.pt", "Give --output"):
        assert main(["records", "export", str(trained[0]), "ddp", "-o", str(output)]) == 1
        assert error in capsys.readouterr().err


def test_export_to_a_url(trained):
    assert (
        main(["records", "export", str(trained[0]), "ddp", "model", "-o", "memory://a/b.pt"]) == 0
    )
    with fsspec.open("memory://a/b.pt") as file:
        assert plain(torch.load(file)) == trained[1]["ddp"]["model"]
    fsspec.filesystem("memory").rm("/a", recursive=True)
