"""What ``pglife records`` leaves in a record for the next run, beside the mark of an accept.

That is which calls may continue accepted work, and that a run was rolled back to the record.
"""

import json
from collections.abc import Mapping

import attrs

from pglife._resume.inputs import kinds
from pglife._resume.inputs.kinds import Inputs
from pglife._resume.records import Key
from pglife._storage.location import Location
from pglife._text import to_json

_AUDIENCE = "accepted-for.json"
_ROLLED_BACK = "rolled-back-"  # The member's number follows.
ARGUMENT = "the argument "  # This prefix marks the trait for a whole argument.

Traits = dict[str, str]  # a digest of each thing that may tell the calls of a sweep apart


def traits_of(key: Key, inputs: Inputs) -> Traits:
    """Return the traits of a call, given its first member's inputs."""
    found = {ARGUMENT + name: digest for name, digest in key.arguments.items()}
    for name, each in inputs.items():
        is_plain = each.kind in (kinds.VALUE, kinds.SEED, kinds.ENVIRONMENT)
        if is_plain and not (each.at_loop or each.is_state):
            found[name] = each.digest
    return found


@attrs.frozen
class Audience:
    """The calls that may continue an accepted record, so that none takes another's in a sweep."""

    required: Traits = attrs.field(factory=dict)  # A call must have all of these.
    excluded: list[Traits] = attrs.field(factory=list)  # These are the traits of other records.

    def includes(self, traits: Traits) -> bool:
        def has_all(wanted: Mapping[str, str]) -> bool:
            return all(traits.get(name) == digest for name, digest in wanted.items())

        return has_all(self.required) and not any(map(has_all, self.excluded))


def set_audience(path: Location, audience: Audience) -> None:
    """Note who may continue this record. That must come before the mark of the accept."""
    (path / _AUDIENCE).remove()
    (path / _AUDIENCE).write(to_json(audience))
    path.sync()


def is_meant_for(path: Location, traits: Traits) -> bool:
    """Return whether a call with these traits may continue this accepted record."""
    try:
        return Audience(**json.loads((path / _AUDIENCE).read())).includes(traits)
    except FileNotFoundError:
        return True
    except (ValueError, TypeError):
        return False


def mark_rolled_back(path: Location, size: int) -> None:
    """Tell each member that what was appended to its files after this record has to go."""
    for member in range(size):
        (path / f"{_ROLLED_BACK}{member}").touch()
    path.sync()


def is_rolled_back(path: Location, member: int) -> bool:
    return f"{_ROLLED_BACK}{member}" in path.names()


def clear_rolled_back(path: Location, member: int) -> None:
    (path / f"{_ROLLED_BACK}{member}").remove()
