"""Folders as people write them, and what every kind of `Location` does alike."""

import os
import pickle
import sys
from pathlib import Path

import pytest

from pglife import UsageError
from pglife._storage.local import LocalLocation
from pglife._storage.parsing import location_of
from pglife._text import secrets_in, without_credentials

SECRET = "wJalrXUtnFEMI/K7MDENG"


@pytest.mark.parametrize(
    ("given", "text"),
    [
        ("s3:/bucket/run", "a URL that has been treated as a path"),
        (Path("s3://bucket/run"), "begins with s3://"),
        (Path("gs://bucket/run").absolute(), "begins with gs://"),
        (Path(f"s3://key:{SECRET}@bucket/run"), "treated as a path"),
        ("$SCRATCH/run", "holds $SCRATCH, which only a shell expands"),
        ("/scratch/${USER}/run", "holds ${USER}"),
        ("memory://$BUCKET/run", "holds $BUCKET"),
        ("gs://bucket/run", "not installed. Run: pip install gcsfs"),
        ("AZ://bucket/run", "pip install adlfs"),
        (f"s4://key:{SECRET}@bucket", "Protocol not known: s4"),
        (f"memory://key:{SECRET}@bucket/run", "does not take from a URL"),
        (" ", "is no path of a folder"),
        (7, "is no path of a folder"),
    ],
)
def test_what_is_no_folder_is_refused(given, text, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    for name in "gcsfs", "adlfs":
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(UsageError) as raised:
        location_of(given, "resume")
    assert text in str(raised.value)
    assert not any(part in str(raised.value) for part in SECRET.split("/"))
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("given", ["/a/b", " /a/b/\n", "file:///a/b", Path("/a/b"), b"/a/b"])
def test_ways_to_write_a_path(given):
    assert location_of(given, "resume") == LocalLocation("/a/b")


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        (f"sftp://me:{SECRET}@host:22/run", "sftp://***@host:22/run"),
        ("https://token123@host/run", "https://***@host/run"),
        ("az://box/run?sig=abc123&sv=1", "az://box/run?***"),
        ("simplecache::ftp://me:p@ss@host/run", "simplecache::ftp://***@host/run"),
        ("abfs://box@account.dfs.core.windows.net/run", None),
        ("s3://bucket/run@7", None),
        ("runs/me@host?lr=1", None),
    ],
)
def test_credentials_are_hidden(url, shown):
    assert without_credentials(url) == (shown or url)
    assert bool(secrets_in(url)) == bool(shown)


@pytest.mark.parametrize("kind", ["local", "memory"])
@pytest.mark.parametrize("name", ["run", "a [b]* é"])
def test_each_kind_of_storage_acts_alike(kind, name, tmp_path):
    base = str(tmp_path) if kind == "local" else f"memory://{tmp_path.name}"
    folder = pickle.loads(pickle.dumps(location_of(f"{base}/{name}/", "resume")))
    beside = location_of(f"{base}/a b é", "resume")
    beside.make()
    (beside / "mine").touch()
    file = folder / "inner" / "file"
    assert (str(file), file.name, file.parent.parent) == (
        f"{base}/{name}/inner/file",
        "file",
        folder,
    )
    assert (folder.is_folder(), folder.names(), list(folder.walk())) == (False, [], [])
    with pytest.raises(FileNotFoundError):
        file.read()
    file.parent.make()
    file.write(b"abc")
    (folder / "empty").touch()
    assert sorted(folder.names()) == ["empty", "inner"]
    assert sorted(folder.walk()) == ["empty", "inner/file"]
    assert (file.read(), file.size(), file.names()) == (b"abc", 3, [])
    for _ in range(2):
        (folder / "empty").remove()
        folder.remove_tree()
    assert (list(folder.walk()), beside.names()) == ([], ["mine"])
