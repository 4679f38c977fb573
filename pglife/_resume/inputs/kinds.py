"""An input as a record notes it, its kinds, and the names that ``ignore`` leaves out.

The kinds and the fields of ``Input`` are stored in records. This module imports no torch.
"""

import re
from collections.abc import Collection, Iterable
from typing import Any

import attrs

# These are the kinds of inputs.
VALUE = "value"  # an argument, a global or an outer variable, or a field of one
CODE = "code"  # a function or a module of the user's
WEIGHTS = "weights"  # a model's parameters and buffers, or a trainable tensor
SHARD = "shard"  # weights of which each rank has a part
ENVIRONMENT = "environment"  # a variable of the environment
SEED = "seed"  # torch's seed, its default dtype, its precision, or autocast
RANDOM = "random"  # the state of a default generator that the stage draws from
GIVEN = "given"  # what an earlier stage gave
READ = "read"  # a file that was read, named or tested for
LISTED = "listed"  # the names in a folder, or the matches of a glob
WRITTEN = "written"  # a file that was written
APPENDED = "appended"  # a file that was appended to
STAMP = "stamp"  # a string that holds the time of its run, such as an output folder
STATE = "state"  # an object whose state the record holds
REFUSAL = "refusal"  # a reason why the record is not enough to go on from
PROGRAM = "program"  # a program of the user's that the stage has started, whose inputs are unseen
DROPPED = "dropped"  # a variable that was not saved, because nothing read it again
CALL = "call"  # the call that has written or accepted the record, whatever its key
PACKAGE = "package"  # an installed package that counts by its content
VERSION = "version"  # an installed package whose version is only noted
PACKAGES = PACKAGE, VERSION
FILES = READ, LISTED, WRITTEN, APPENDED

UNREADABLE = "unreadable"  # the digest of a value that could not be read
# This is the digest of a value that equals one of the launcher's. If the code computes with the
# value, a digest of that follows.
LAUNCHERS = "the launcher's"
CACHED = ".<cached>"  # a part of the path of each result that an `lru_cache` holds


@attrs.frozen
class Input:
    """One thing on which a stage's result may depend.

    ``loose`` and ``spread`` describe weights. The stored format has an input for a file use the
    same two fields for other things, which code reads as ``method`` and ``bounds``.
    """

    kind: str
    digest: str = ""
    shown: str = ""  # the value if it is short and no secret, or a file's path
    loose: str = ""  # a digest that leaves out the values of random initial weights
    spread: list[float] = attrs.field(factory=list)  # how widely those weights are spread
    is_state: bool = False  # whether the stage has changed it
    at_loop: bool = False  # whether the stage's own code made it, before its loop

    @classmethod
    def of_file(
        cls, kind: str, digest: str, path: str, method: str = "", bounds: Iterable[float] = ()
    ) -> "Input":
        """Return the input for a file that a later run must read in a special way."""
        return cls(kind, digest, path, loose=method, spread=list(bounds))

    @property
    def method(self) -> str:
        """Return how a later run reads the file again. ``files.py`` lists the values."""
        return self.loose

    @property
    def bounds(self) -> list[float]:
        """Return the limits of what was read.

        For an appended file, they are the first and the last offset. For a group of files, there is
        at most one: the time from which a file is an output.
        """
        return self.spread

    def with_bounds(self, bounds: list[float]) -> "Input":
        return attrs.evolve(self, spread=bounds)

    def as_data(self) -> dict[str, Any]:
        """Return the fields that a record stores, which are those that are not empty."""
        return {name: each for name, each in attrs.asdict(self).items() if each}


Inputs = dict[str, Input]  # Each input is under the name that a message gives it.


def _dotted(path: str) -> str:
    """Spell ``cfg['a'][0]`` as ``cfg.a.0``, without the number that tells equal names apart."""
    plain = re.sub(r"""\[\s*['"]?(.*?)['"]?\s*\]""", r".\1", path.strip())
    return re.sub(r"#\d+", "", plain).removeprefix("keep.")


class Ignored:
    """The names in a stage's ``ignore``, and the flags that its ``keep`` loop leaves out."""

    def __init__(self, names: tuple[str, ...], flags: Collection[str] = ()) -> None:
        """A flag is a variable's name, or that of any object's attribute or item after a dot."""
        self._given = names
        self._flags = flags
        self._names = [f".{_dotted(each)}." for each in names]

    def __bool__(self) -> bool:
        return bool(self._names or self._flags)

    def with_flags(self, flags: Collection[str]) -> "Ignored":
        return Ignored(self._given, flags)

    def covers(self, path: str) -> bool:
        """Return whether the value at this path is ignored, or lies inside one that is.

        ``args.name`` also covers ``self.args.name``, but ``name`` covers only that variable.
        """
        if not self:
            return False
        dotted = _dotted(path)
        if "".join(dotted.rpartition(".")[1:]) in self._flags:
            return True
        whole = f".{dotted}."
        return any(whole.startswith(e) or (e.count(".") > 2 and e in whole) for e in self._names)
