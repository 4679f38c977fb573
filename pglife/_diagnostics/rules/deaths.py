"""The rules for a process that gloo has aborted, because it was sent more than its tensor holds."""

from collections.abc import Sequence

from pglife._diagnostics.calls import Call
from pglife._diagnostics.rules import calls, libraries
from pglife._diagnostics.rules.evidence import Death

FOR_PIPELINE = (
    "A pipeline stage keeps the shapes of its first batch. Pad every batch to those, or build new "
    "stages for another shape."
)


def two_threads(case: Death) -> str:
    """Two threads of a survivor have just launched collectives on one group."""
    return calls.for_two_threads(case.others.values())


def lone_logged_key(case: Death) -> str:
    """A rank has logged a key that another has not, although that one has run the same hook."""
    return libraries.for_logged_keys(case.clues)


def unused_parameters(case: Death) -> str:
    """In the same backward of one FSDP2 module, ranks had gradients for different parameters."""
    return libraries.for_unused_parameters(case.clues, dead=case.rank)


def longer_send(case: Death) -> str:
    """A survivor's last send to the dead rank was larger than its earlier ones."""
    for rank, each in sorted(case.others.items()):
        sends = [call for call in each.clues.recent if call.ranks == str(case.rank)]
        change = changed_shape(sends)
        if change and change[1].size > change[0].size:
            remedy = "The receiver's tensor must have the same shape as the sender's."
            return (
                f"Rank {rank} sent it {change[1].shapes}, after {change[0].shapes} before. "
                f"{FOR_PIPELINE if each.clues.in_pipeline else remedy}"
            )
    return ""


def changed_shape(calls: Sequence[Call]) -> tuple[Call, Call] | None:
    """Return an earlier send and the last, if they differ only in the lengths of their tensors."""

    def kind(call: Call) -> object:
        return call.ranks, call.tag, [(dtype, len(shape or ())) for dtype, shape in call.tensors]

    # Pickled objects travel as bytes, and their receiver is told each length first.
    sends = [c for c in calls if c.op == "send" and not c.shapes.startswith("uint8")]
    for earlier in reversed(sends):
        if kind(earlier) == kind(sends[-1]) and earlier.tensors != sends[-1].tensors:
            return earlier, sends[-1]
    return None


def in_general(case: Death) -> str:
    """Return what is true of any such abort, for when no rule knows its cause."""
    said = "To find the call, compare the sizes on each rank."
    posted = (call for each in case.others.values() for call in (*each.calls, *each.clues.recent))
    if any(call.is_p2p for call in posted):
        return said  # Strict mode compares no sends.
    return f"{said} PGLIFE_STRICT=1 does that before each call."
