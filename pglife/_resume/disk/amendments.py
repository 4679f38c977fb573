"""What is added to a record after its commit: the mark of an accept, and a member's newer inputs.

An amendment is the file ``inputs-R-N.json``, in which R is the member and N counts up. The last one
that is whole counts, so a kill while it is written leaves the one before it in force.
"""

import contextlib
import json
import re

from pglife._resume.inputs.kinds import Input, Inputs
from pglife._resume.records import Record
from pglife._storage.location import Location
from pglife._text import to_json

_ACCEPTED = "accepted"
_AMENDMENT = re.compile(r"inputs-(\d+)(?:-(\d+))?\.json")


def _names_of(path: Location, member: int) -> list[tuple[int, str]]:
    """Return the number and the name of each of a member's amendments, the newest first."""
    found = filter(None, map(_AMENDMENT.fullmatch, path.names()))
    return sorted(((int(e[2] or 0), e[0]) for e in found if int(e[1]) == member), reverse=True)


def _amended(path: Location, member: int) -> Inputs | None:
    for _, name in _names_of(path, member):
        with contextlib.suppress(FileNotFoundError, ValueError, TypeError, AttributeError):
            found = json.loads((path / name).read())
            return {name: Input(**noted) for name, noted in found.items()}
    return None


def inputs_of(path: Location, record: Record, member: int) -> Inputs:
    """Return a member's inputs: the amended ones if there are any, or else the record's own."""
    found = _amended(path, member)
    return record.inputs_of(member) if found is None else found


def has_amended(path: Location, member: int) -> bool:
    return _amended(path, member) is not None


def amend(path: Location, member: int, inputs: Inputs) -> None:
    """Store inputs beside a record, which from now on replace those of this member."""
    earlier = _names_of(path, member)
    number = earlier[0][0] + 1 if earlier else 1
    data = to_json({name: each.as_data() for name, each in inputs.items()})
    (path / f"inputs-{member}-{number}.json").write(data)
    path.sync()
    for _, name in earlier:
        (path / name).remove()


def accept(path: Location) -> None:
    """Let the next run use this record, whatever has changed.

    Each member of that run then amends the record with its own inputs.
    """
    (path / _ACCEPTED).touch()
    for name in filter(_AMENDMENT.fullmatch, path.names()):
        (path / name).remove()


def is_accepted(path: Location) -> bool:
    return _ACCEPTED in path.names()


def withdraw_accept(path: Location) -> None:
    (path / _ACCEPTED).remove()
