"""Records in a bucket of a real S3 server, moto's, through s3fs."""

import contextlib
import io
import json
import os
import signal

import pytest
import torch

import pglife
from pglife import ResumeError
from pglife._cli.main import main
from tests.multiproc.resume.test_storage import GONE_ON, stop_and_go_on, train, wait_for_the_save
from tests.support import leaks, oracle, s3
from tests.support.jobs import ROOT, script
from tests.support.manual import snippets
from tests.support.runs import SPIES, anew
from tests.support.training import caught

pytestmark = [pytest.mark.extended, pytest.mark.xdist_group("s3")]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    oracle.needs("moto")
    oracle.needs("s3fs")
    with s3.server(tmp_path_factory.mktemp("s3")) as found:
        yield found


@pytest.fixture
def bucket(server, jobs):
    jobs.variables.update(server.variables)
    return server.new_bucket()


def command(*words):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(words) == 0
    return output.getvalue()


def test_stages_loops_maps_and_commands_despite_transient_errors(jobs, server, bucket):
    url = f"s3://{bucket}/runs/[7]"
    faults = [
        r"PUT .*__1_0",
        r"PUT .*metadata",
        r"PUT .*record.json",
        r"GET .*__0_0",
        r"DELETE .*progress",
    ]
    server.fault(bucket, "fail").write_text("\n".join(faults))

    def program():
        found = stop_and_go_on(url)
        for _ in range(2):
            ran = []
            with anew(folder=url):

                def double(item, ran=ran):
                    ran.append(item)
                    return torch.full([2**18], 2 * item)

                items = pglife.map(double, [1, 2], resume=True, ignore=SPIES)
        assert (found, [each.unique().item() for each in items], ran) == (GONE_ON, [2, 4], [])
        if os.environ["RANK"] == "0":
            rows = json.loads(command("status", url, "--json"))["records"]
            assert [(each["state"], each["problem"]) for each in rows] == [("finished", None)] * 3
            command("records", "drop", url, "train", "--yes")

    job = jobs.start(program, tidy=False)
    assert job.wait(250) == [0, 0], job.output  # moto takes its time over hundreds of requests.
    assert not server.fault(bucket, "fail").read_text()
    assert not [each for each in server.keys(bucket) if "train-" in each or "claim-" in each]
    assert not list(jobs.folder.glob("s3*"))


def test_kills_during_saves(jobs, server, bucket):
    url = f"s3://{bucket}/run"
    # Each job is killed with one request of a save in flight: a share, the manifest, a deletion.
    for request in (
        r"PUT .*progress-2.*__1_0",
        r"PUT .*progress-3.*json",
        r"DELETE .*progress-2.*json",
    ):
        server.fault(bucket, "hold").write_text(request)
        job = jobs.start(lambda: train(url, wait_for_the_save, save_every=1e-6), tidy=False)
        leaks.until(server.fault(bucket, "held").exists, lambda job=job: job.output, 90)
        for each in job:
            each.signal(signal.SIGKILL)
        job.wait()
        for kind in "hold", "held":
            server.fault(bucket, kind).unlink()
    # A large share is uploaded in parts, which a kill leaves behind. The user's own must stay.
    (home,) = {each.split("/")[1] for each in server.keys(bucket) if "train-" in each}
    others = [f"run/{home}/files/model.pt", "run/progress-9-0123abcd/data"]
    for key in f"run/{home}/progress-9-0123abcd/__0_0.distcp", *others:
        server.begin_upload(bucket, key)
    assert jobs.run(lambda: train(url), tidy=False) == [(10, [3, 4])] * 2
    assert sorted(server.uploads(bucket)) == sorted(others)
    records = {each.split("/")[2] for each in server.keys(bucket) if "train-" in each}
    assert sorted(each[:-9] for each in records) == ["finished", "progress-4"]


def test_a_missing_bucket_is_not_made_and_credentials_are_refused_unseen(jobs, bucket):
    def program():
        urls = f"s3://{bucket}-typo/run", f"s3://key:hunter2@{bucket}/run", "s3://"
        return [caught(train, each) for each in urls]

    missing, secret, empty = jobs.run(program, 1, tidy=False)[0]
    assert type(missing) is ResumeError
    assert "bucket does not exist" in str(missing)
    assert "does not take from a URL" in str(secret)
    assert "hunter2" not in str(secret)
    assert "names no bucket" in str(empty)


def test_the_manuals_recipe(jobs, server, bucket):
    (recipe,) = [each for each in snippets(ROOT / "docs/storage.md") if "s3://" in each]
    path = jobs.folder / "train.py"
    path.write_text(recipe.replace("my-bucket", bucket))

    def program():
        script(path)()
        return list(pglife.load(f"s3://{bucket}/runs/7", "train")["result"])

    assert jobs.run(program, 1, tidy=False) == [["weight", "bias"]]
