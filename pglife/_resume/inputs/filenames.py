"""The rules for which files cannot be the user's data. Every other file counts, wherever it is."""

import os
import re
import sys
import types
from pathlib import Path

from pglife._diagnostics import places
from pglife._resume.reach.ownership import package_of

_OF_THE_SYSTEM = re.compile(
    r"^/(proc|sys|dev(?!/shm/))/|^/dev/shm/(torch_|psm_|sem\.|nccl-)|^/(var/)?run/secrets/"
    r"|^/etc/(passwd|group|hosts|hostname|resolv\.conf|localtime|timezone|os-release|ssl|pki)(/|$)"
    r"|^/usr/(include|share/(zoneinfo|fonts|locale|ca-certificates)|local/cuda[^/]*)(/|$)"
)
_OF_A_LIBRARY = re.compile(
    r"/((site|dist)-packages|__pycache__|torchinductor_[^/]*|torchelastic_[^/]*|pymp-[^/]*"
    r"|torch_extensions|\.(git|hydra|triton|nv|netrc|aws|azure|ssh|kube|docker|ipython)"
    r"|\.cache/(huggingface|torch/(hub|kernels)))(/|$)|\.(pyc?|so)$"
)
_LIBRARIES = tuple(f"{each}/" for each in (Path(os.__file__).parent, Path(__file__).parents[2]))
# Libraries have their own settings and caches in these places, but users have data there too.
_SHARED_WITH_LIBRARIES = re.compile(r"^/(etc|usr|run|var/(run|lib))/|/\.[^/]")

_LOGGERS = "logging", "loguru"
# These libraries open settings and caches for purposes of their own.
_HOUSEKEEPERS = (
    *("wandb", "mlflow", "comet_ml", "neptune", "clearml", "aim", "tensorboard", "sentry_sdk"),
    *("matplotlib.font_manager", "triton", "numba"),
    *("botocore", "google.auth", "urllib3", "psutil", "distro"),
    *("platform", "mimetypes", "zoneinfo", "gettext", "netrc", "ctypes", "importlib"),
)
_COMPILES = re.compile(r"inductor|dynamo|cpp_extension")  # These are parts of torch.

_OF_A_RECORD = r"\w*-[0-9a-f]{32}|\.pglife|pglife-jobs|lock|owner"
_OF_A_TRACKER = r".*tfevents.*|wandb|mlruns|lightning_logs"
_OF_A_TOOL = (
    r"\.(git|hydra|cache|venv|ipynb_checkpoints|DS_Store|\w+_cache|nfs\w+|_.*|.*\.sw[a-p])"
    r"|\..*\.pglife-\w+|.*\.(lock|wandb|unsaved)|__pycache__|.*\.pyc?"
)
_LOG = r".*\.log(\.\d+)?|(.*[._-])?logs?\.txt"
_PRINTED = r".*\.(out|err)(\.\d+)?"  # A launcher or a shell writes what a job prints to these.
_BOOKKEEPING = rf"{_OF_A_RECORD}|{_OF_A_TRACKER}|{_OF_A_TOOL}"
_IS_BOOKKEEPING = re.compile(_BOOKKEEPING, re.DOTALL)
_IS_STOP_FILE = re.compile(
    r"(\.|.*\.(?=stop$)|please[_-]?)?(stop|halt|abort|kill|terminate|exit|quit|preempt(ed)?)"
    r"([_-]?(train|training|now|job|run|file|flag|signal))?(\.(txt|flag|now|signal))?",
    re.IGNORECASE,
)
_IS_LOG = re.compile(_LOG, re.DOTALL)
_IS_UNLISTED = re.compile(rf"{_BOOKKEEPING}|{_LOG}|{_PRINTED}", re.DOTALL)
_IN_RECORD_OR_TRACKER = re.compile(
    # A record's folder `files` is the stage's own, which `Stage.folder` names.
    r"/(\w*-[0-9a-f]{32}(?!/files(/|$))|\.pglife|pglife-jobs|wandb|mlruns|lightning_logs)/"
)


def is_bookkeeping(path: str) -> bool:
    """Return whether the file belongs to a record, a tracker or a tool, or is source code."""
    name = os.path.basename(path)
    return bool(_IS_BOOKKEEPING.fullmatch(name) or _IN_RECORD_OR_TRACKER.search(path))


def is_stop_file(path: str) -> bool:
    """Return whether the file is named like one by which people ask a job to stop.

    A folder may be a class of a data set, and ``stop.txt`` a list of words.
    """
    name = os.path.basename(path)
    return bool(_IS_STOP_FILE.fullmatch(name)) and name != "stop.txt" and not os.path.isdir(path)


def is_log(path: str) -> bool:
    return bool(_IS_LOG.fullmatch(os.path.basename(path)))


def is_unlisted(name: str) -> bool:
    """Return whether a file of this name counts only if opened, and not as part of a folder."""
    return bool(_IS_UNLISTED.fullmatch(name))


def is_installed(path: str) -> bool:
    """Return whether the absolute path belongs to the system, to Python or to a library."""
    is_systems = _OF_THE_SYSTEM.search(path) or _OF_A_LIBRARY.search(path)
    return bool(is_systems) or path.startswith(_LIBRARIES)


def is_for_a_library(path: str, *, is_written: bool) -> bool:
    """Return whether the running code is a library that opens this file for itself."""
    is_shared = bool(_SHARED_WITH_LIBRARIES.search(path.removeprefix(os.getcwd())))
    frame: types.FrameType | None = sys._getframe(1) if is_shared or is_written else None
    while frame and not places.is_own(frame.f_code.co_filename):
        module = f"{frame.f_globals.get('__name__')}."
        if is_written and package_of(module) in _LOGGERS:
            return True
        if is_shared and package_of(module) == "torch" and _COMPILES.search(module):
            return True
        if is_shared and any(module.startswith(f"{each}.") for each in _HOUSEKEEPERS):
            return True
        frame = frame.f_back
    return False
