"""The variables that put a process, and all that it starts, on the emulator."""

import os

from tests.emulator import build

GPUS = 4

# Where NCCL's behaviour is a guess or depends on the hardware. nccl/settings.h explains each, and
# has these values as its defaults.
USUAL_WAY = {
    "EMULATOR_ABORT_ENDS_CONNECTING": 1,
    "EMULATOR_ABORT_SPREADS": 0,
    "EMULATOR_ABORT_WAITS": 0,
    "EMULATOR_DESTROY_WAITS": 1,
    "EMULATOR_FREE_SYNCS": 1,
    "EMULATOR_PEER_LOSS_IS_ERROR": 0,
    "EMULATOR_SEVERAL_ALGORITHMS": 0,
}
OTHER_WAY = {name: 1 - value for name, value in USUAL_WAY.items()}
WAYS = {"usual": USUAL_WAY, "other": OTHER_WAY}


def chosen_way():
    """Return the way that EMULATOR_WAY names, which holds for whatever names none itself."""
    way = os.environ.get("EMULATOR_WAY", "usual")
    if way not in WAYS:
        raise ValueError(f"EMULATOR_WAY is {way!r}, and must be 'usual' or 'other'")
    return way


def guesses(way):
    """Return the variables of that way. One that is already set keeps its value."""
    return {name: os.environ.get(name, str(value)) for name, value in WAYS[way].items()}


def loader_variables():
    """Return what must be set before a process starts."""
    folder = build.built()
    first = {"LD_PRELOAD": folder / build.LIBRARY, "LD_LIBRARY_PATH": folder}
    return {
        name: ":".join(filter(None, [str(path), os.environ.get(name)]))
        for name, path in first.items()
    }


def file_variables(folder):
    """Return the variables that keep a job's shared memory, complaints and dumps in the folder."""
    return {
        "EMULATOR_FOLDER": str(folder),
        "EMULATOR_COMPLAINTS": str(folder / "complaints"),
        "TORCH_FR_DUMP_TEMP_FILE": str(folder / "trace_"),
    }


def take_complaints(folder):
    """Return the complaints of the job that used the folder, and forget them."""
    path = folder / "complaints"
    if not path.exists():
        return []
    taken = path.rename(folder / "complaints-taken")
    return taken.read_text(errors="replace").splitlines()
