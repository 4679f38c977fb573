"""Gathers the evidence for a remedy to an exception that this rank has raised."""

import collections
from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from pglife._diagnostics import places
from pglife._diagnostics.calls import Call
from pglife._diagnostics.failure import chain
from pglife._diagnostics.rules.evidence import Raised
from pglife._torch import frames, registry, wrappers
from pglife._torch.following.lanes import FollowedGroup


@attrs.define
class Destroys:
    """The lines at which the user's code has last destroyed groups."""

    default: str = ""  # This is empty again once there is a new default group.
    other: str = ""

    def note(self, *, is_default: bool) -> None:
        """Note that this thread's line is about to destroy a group."""
        if is_default:
            self.default = places.line_here()
        else:
            self.other = places.line_here()


def evidence_for(
    error: BaseException, ddps: Iterable[Any], groups: Sequence[FollowedGroup], destroys: Destroys
) -> Raised:
    """Describe the exception, and the state of these DDP wrappers and groups."""
    links = list(chain(error))
    stacks = (places.stack_of_traceback(link.__traceback__) for link in links)
    codes = [code for stack in stacks for code, _ in stack]
    return Raised(
        # Only the arguments are read, since the `__str__` of an exception may do anything.
        message="\n".join(arg for link in links for arg in link.args if isinstance(arg, str)),
        in_backward=any(map(frames.runs_backward, codes)),
        in_reentrant_checkpoint=frames.in_reentrant_checkpoint(codes),
        in_pipeline=frames.in_pipeline(codes),
        replicas=[wrappers.replica(each) for each in ddps],
        sends=_sends(groups),
        destroyed_default=destroys.default,
        destroyed_other=destroys.other,
        live_groups=live_groups(groups),
    )


def _sends(groups: Sequence[FollowedGroup]) -> list[Call]:
    return [call for each in groups for lane in each.lanes.values() for call in lane.latest_sends()]


def live_groups(groups: Iterable[FollowedGroup]) -> dict[str, int]:
    """Count the groups that nobody has destroyed, by the line that made them."""
    live = (each for each in groups if each.made_at and registry.is_registered(each.group))
    return collections.Counter(each.made_at for each in live)
