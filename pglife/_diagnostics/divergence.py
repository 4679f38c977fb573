"""Finds the first frame at which the ranks' stacks differ, where their own lines do not show it."""

from collections.abc import Iterable, Mapping, Sequence

from pglife._diagnostics.clues import Frame
from pglife._diagnostics.rank_snapshot import Snapshots
from pglife._diagnostics.rows import as_table, fold_rows
from pglife._text import one_line


def first_difference(ranks: Iterable[int], snapshots: Snapshots) -> list[str]:
    """Return the lines of a report that show it, or none if the table of ranks says enough.

    It does, unless a rank is inside a library or all ranks are at one line.
    """
    stacks = {r: snapshots[r].frames for r in ranks if r in snapshots and snapshots[r].frames}
    own_lines = {snapshots[rank].place for rank in stacks}
    if len(own_lines) > 1 and not any(snapshots[rank].inside for rank in stacks):
        return []
    for level in zip(*_aligned(stacks), strict=False):
        if len({frame.place for frame in level}) == 1:
            continue
        frames = dict(zip(stacks, level, strict=True))
        if all(frame.place == snapshots[rank].place for rank, frame in frames.items()):
            return []
        rows = {
            rank: (one_line(frame.function), one_line(frame.place), one_line(frame.source))
            for rank, frame in frames.items()
        }
        return ["Their stacks first differ here:", as_table(fold_rows(rows))]
    return []


def _aligned(stacks: Mapping[int, Sequence[Frame]]) -> list[Sequence[Frame]]:
    """Return each stack from the outermost function that all have.

    A stack may lack its outer frames, and a launcher may add some to one rank's.
    """
    functions = [[frame.function for frame in stack] for stack in stacks.values()]
    for function in next(iter(functions), ()):
        if all(function in each for each in functions):
            pairs = zip(stacks.values(), functions, strict=True)
            return [stack[names.index(function) :] for stack, names in pairs]
    return []
