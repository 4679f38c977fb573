"""The rules for a rank's own exception, where torch's message does not name the cause."""

import re
from collections.abc import Mapping

from pglife._diagnostics.rules import deaths
from pglife._diagnostics.rules.evidence import Raised, Replica, listed
from pglife._text import one_line

_MARKED_TWICE = "Expected to mark a variable ready only once"
_NO_DEFAULT = "Default process group has not been initialized"
_UNKNOWN_GROUP = re.compile(
    "Invalid process group specified|is not registered, please create group"
    "|is not initialized in the world group map|Could not resolve the process group"
)
_EXHAUSTED = re.compile(
    "Too many open files|Resource temporarily unavailable|can't start new thread"
)
_SHAPES = re.compile(r"shape|size", re.IGNORECASE)
_MANY_GROUPS = 16  # Several meshes together make fewer than this at one line.


def marked_twice(case: Raised) -> str:
    """DDP says that a parameter's gradient came twice, inside a reentrant checkpoint."""
    if _MARKED_TWICE not in case.message or not case.in_reentrant_checkpoint:
        return ""
    name = "a parameter"
    found = re.search(r"Parameter at index (\d+)(?: with name (\S+))?", case.message)
    if found and found[2]:
        name = one_line(found[2])
    elif found and len(case.replicas) == 1 and int(found[1]) < len(case.replicas[0].names):
        name = one_line(case.replicas[0].names[int(found[1])])
    remedy = "Checkpoint with use_reentrant=False"
    if any(each.finds_unused for each in case.replicas):
        remedy += ", or wrap without find_unused_parameters"
    return (
        f"DDP counted the gradient of {name} twice, because a reentrant checkpoint runs a "
        f"backward of its own. {remedy}."
    )


def no_gradient(case: Raised) -> str:
    """A backward has ended, and has not reached every parameter of a DDP model.

    An error inside a backward leaves parameters out too, so it is no evidence.
    """
    if case.in_backward:
        return ""
    return next(filter(None, map(for_unreduced, case.replicas)), "")


def for_unreduced(replica: Replica) -> str:
    """Return the remedy for a model whose last backward left parameters out, or ""."""
    if not replica.unreduced:
        return ""
    remedy = "Use them in the loss, freeze them, or wrap with find_unused_parameters=True."
    if replica.finds_unused:
        remedy = "Use every output of the forward in the loss, or detach those that are not for it."
    return (
        "These parameters got no gradient, so DDP could not average the rest: "
        f"{listed(replica.unreduced)}. {remedy}"
    )


def destroyed_group(case: Raised) -> str:
    """torch misses a group, and the user's code has destroyed one."""
    is_unknown = _UNKNOWN_GROUP.search(case.message)
    if case.destroyed_default and (is_unknown or _NO_DEFAULT in case.message):
        return (
            f"The default group was destroyed at {one_line(case.destroyed_default, 400)}. Move "
            "that line after the last call that needs a group."
        )
    if case.destroyed_other and is_unknown:
        line = one_line(case.destroyed_other, 400)
        return f"A group was last destroyed at {line}, and cannot be used after that."
    return ""


def leaked_groups(case: Raised) -> str:
    """The process is out of descriptors or threads, and one line has made many live groups."""
    return for_leak(case.live_groups) if _EXHAUSTED.search(case.message) else ""


def for_leak(live_groups: Mapping[str, int]) -> str:
    """Return the remedy for a line that has made many groups which are still alive, or ""."""
    line = max(live_groups, key=live_groups.__getitem__, default="")
    if not line or live_groups[line] < _MANY_GROUPS:
        return ""
    return (
        f"{live_groups[line]} groups that were made at {one_line(line, 400)} were never destroyed, "
        "and each holds sockets and threads. Make the group once, or end each with "
        "destroy_process_group(group)."
    )


def another_length(case: Raised) -> str:
    """A pipeline's step complains of a shape, and this rank's sends have changed theirs."""
    if not (case.in_pipeline and _SHAPES.search(case.message)):
        return ""
    change = deaths.changed_shape(case.sends)
    if change is None:
        return ""
    return (
        f"This rank sent {change[1].shapes}, after {change[0].shapes} before. {deaths.FOR_PIPELINE}"
    )
