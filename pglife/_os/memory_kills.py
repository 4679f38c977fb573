"""The count of the processes that the kernel has killed in a cgroup for lack of memory."""

import contextlib
import re
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")


def own_counter() -> str:
    """Return the file that has the count for this process's cgroup, or "" if there is none.

    A container may see only the last part of its cgroup's path, so the folders above count too.
    """
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            # Version 1 has a tree for each controller, and version 2 has one for all.
            tree = _CGROUPS / controllers
            name = "memory.oom_control" if controllers else "memory.events"
            own = Path(path.lstrip("/"))
            for folder in own, *own.parents:
                if count_in(str(tree / folder / name)) is not None:
                    return str(tree / folder / name)
    return ""


def count_in(counter: str) -> int | None:
    """Return the count in this file, or None if it has none or is gone."""
    try:
        found = re.search(r"^oom_kill (\d+)$", Path(counter).read_text(), re.MULTILINE)
    except OSError:
        return None
    return int(found[1]) if found else None
