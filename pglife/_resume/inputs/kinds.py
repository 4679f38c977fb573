"""One input as a record notes it, and the names that ``ignore`` leaves out. Imports no torch."""

import re
from typing import Any

import attrs

VALUE, CODE, WEIGHTS, SHARD = "value", "code", "weights", "shard"
ENVIRONMENT, SEED, RANDOM, GIVEN = "environment", "seed", "random", "given"
READ, LISTED, WRITTEN, APPENDED = "read", "listed", "written", "appended"
STAMP = "stamp"  # This is a text that holds the time of its run, such as an output folder.
STATE = "state"  # This is an object whose state the record holds.
REFUSAL = "refusal"  # This says why the record is not enough to go on from.
DROPPED = "dropped"  # This is a variable that was not saved, because nothing read it again.
CALL = "call"  # This says which call has written or accepted the record, whatever its key.
FILES = READ, LISTED, WRITTEN, APPENDED

UNREADABLE = "unreadable"
LAUNCHERS = "the launcher's"  # This is the digest of a value that equals one of the launcher's.
CACHED = ".<cached>"  # This stands in the path of each result that an `lru_cache` holds.


@attrs.frozen
class Input:
    kind: str
    digest: str = ""
    shown: str = ""  # This is its value if that is short and no secret, or a file's path.
    loose: str = ""  # This digest leaves out the values of random initial weights.
    spread: list[float] = attrs.field(factory=list)  # This is how widely those are spread.
    is_state: bool = False  # Whether the stage has changed it.
    at_loop: bool = False  # Whether the stage's own code made it, before its loop.

    def as_data(self) -> dict[str, Any]:
        return {name: each for name, each in attrs.asdict(self).items() if each}


Inputs = dict[str, Input]  # The keys are what a message calls them.


def _dotted(path: str) -> str:
    """Spell ``cfg['a'][0]`` as ``cfg.a.0``, without the number that tells equal names apart."""
    plain = re.sub(r"""\[\s*['"]?(.*?)['"]?\s*\]""", r".\1", path.strip())
    return re.sub(r"#\d+", "", plain).removeprefix("keep.")


class Ignored:
    def __init__(self, names: tuple[str, ...]) -> None:
        self._names = [f".{_dotted(each)}." for each in names]

    def __bool__(self) -> bool:
        return bool(self._names)

    def covers(self, path: str) -> bool:
        """``args.name`` also covers ``self.args.name``, but ``name`` covers only that variable."""
        if not self._names:
            return False
        whole = f".{_dotted(path)}."
        return any(whole.startswith(e) or (e.count(".") > 2 and e in whole) for e in self._names)
