"""Reading the stacks of pooled ranks that hang. faulthandler dumps them, and needs no GIL."""

import collections
import re
import time
import traceback
from collections.abc import Mapping
from pathlib import Path

from pglife._diagnostics import places
from pglife._text import name_ranks, printable

_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_PATIENCE = 2.0  # seconds for the ranks to write their dumps


def collect(paths: Mapping[int, Path]) -> dict[int, str]:
    """Return each rank's dump, once the files have stopped growing."""
    deadline = time.monotonic() + _PATIENCE
    dumps = dict.fromkeys(paths, "")
    while time.monotonic() < deadline:
        time.sleep(0.05)
        before = dumps
        dumps = {rank: path.read_text() if path.exists() else "" for rank, path in paths.items()}
        if dumps == before and all(dumps.values()):
            break
    return dumps


def describe(dumps: Mapping[int, str]) -> str:
    """Return the stack of each rank's main thread. Ranks with the same stack share one."""
    alike = collections.defaultdict(list)
    for rank, dump in dumps.items():
        alike[_main_thread(dump)].append(rank)
    return printable("\n".join(f"{name_ranks(ranks)}:\n{text}" for text, ranks in alike.items()))


def _main_thread(dump: str) -> str:
    """Return the main thread's frames from the test inwards, with their source lines."""
    last_thread = dump.strip().rpartition("\n\n")[2]  # The main thread is the last in a dump.
    found = _FRAME.findall(last_thread)
    frames = [
        traceback.FrameSummary(path.encode().decode("unicode_escape"), int(line), name)
        for path, line, name in reversed(found)
        if not (places.is_test_runner(path) or path.startswith((places.PGLIFE, "<string>")))
    ]
    if not frames:
        return "  waits for the others\n" if found else "  no answer: it is stopped\n"
    return "".join(traceback.format_list(frames))
