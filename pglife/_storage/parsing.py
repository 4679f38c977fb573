"""From a folder as a user has written it to its ``Location``, or to an error that says why not."""

import os
import re

from pglife._errors import UsageError
from pglife._storage.local import LocalLocation
from pglife._storage.location import Location
from pglife._storage.remote import RemoteLocation, driver_for
from pglife._text import one_line, secrets_in, shown, without_credentials

_URL = re.compile(r"((?:\w+::)*)([A-Za-z][A-Za-z0-9+]+)://")
# `pathlib` leaves one slash of a URL's two, and may then put the working directory before it.
_MANGLED = re.compile(r"(?:^|::)([A-Za-z][A-Za-z0-9+]+):/|/(s3a?|gc?s|az|abfss?|hdfs|sftp):/")
_VARIABLE = re.compile(r"\$\{?[A-Za-z_]\w*\}?")
_PACKAGES = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs", "az": "adlfs"}


def location_of(value: object, name: str) -> Location:
    """Return the location of a folder that is given as a path or a URL.

    ``name`` is what the user has given it as. A relative path stays relative. Nothing is created.
    """
    if isinstance(value, Location):
        return value
    written = os.fsdecode(value).strip() if isinstance(value, str | bytes | os.PathLike) else ""
    given = f"{name}={shown(without_credentials(written) if secrets_in(written) else value)}"
    if not written or "\0" in written:
        raise UsageError(
            f"{given} is no path of a folder. Give one that every rank has mounted, such as "
            "'runs/7', or a URL, such as 's3://bucket/run'."
        )
    variable = _VARIABLE.search(without_credentials(written))
    if variable and not (variable.start() and os.path.isdir(written)):
        raise UsageError(
            f"{given} holds {variable[0]}, which only a shell expands. Give its value, as "
            "os.path.expandvars does."
        )
    if url := _URL.match(written):
        scheme = url[2].lower()
        if scheme not in ("file", "local") or url[1]:
            return _remote(f"{url[1]}{scheme}://{written[url.end() :]}", scheme, given)
        written = written[url.end() :]
    elif mangled := _MANGLED.search(written):
        scheme = mangled[1] or mangled[2]
        raise UsageError(
            f"{given} is a URL that has been treated as a path, as pathlib.Path does. Give it as "
            f"a string that begins with {scheme}://."
        )
    path = os.path.expanduser(written)
    if path.startswith("~"):
        raise UsageError(f"{given} begins with an unknown user. Give a full path.")
    return LocalLocation(path.rstrip("/") or "/")


def _remote(url: str, scheme: str, given: str) -> Location:
    """Return the location of a URL, once its driver has been loaded."""
    secrets = secrets_in(url)
    try:
        driver = driver_for(url, os.getpid())
    except ImportError as error:
        remedy = f"Run: pip install {_PACKAGES[scheme]}" if scheme in _PACKAGES else f"{error}."
        problem = f"needs fsspec's driver for {scheme}://, which is not installed. {remedy}"
    except Exception as error:
        problem = (
            f"cannot be opened by fsspec: {str(error).rstrip('.')}. Give a path, or a URL such as "
            "'s3://bucket/run'."
        )
    else:
        if any(each in driver.root for each in secrets):
            problem = (
                f"holds credentials, which the driver for {scheme}:// does not take from a URL. "
                "Give them through its environment variables or its configuration file."
            )
        elif driver.is_flat and not driver.root.strip("/"):
            problem = f"names no bucket. Give a URL such as '{scheme}://bucket/run'."
        else:
            return RemoteLocation("/", url)
    for secret in secrets:
        problem = problem.replace(secret, "***")
    raise UsageError(f"{given} {one_line(problem, 600)}")
