"""The rules for mistakes that only a library's own state shows: trainers, Lightning and FSDP2."""

import collections
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence

from pglife._diagnostics.clues import Clues, LoggedKey, Shard
from pglife._diagnostics.rank_snapshot import Activity, Snapshot
from pglife._diagnostics.rules.evidence import Stuck, listed, subject
from pglife._text import name_ranks, one_line, shown, unpack_ranks

_MOST_COMPARED = 16


def lone_stop(case: Stuck) -> str:
    """A trainer's flag to stop is set on some ranks, while the others go on with its loop."""
    trainers = [(each, each.clues.trainer) for each in case.ranks if each.clues.trainer]
    stopping = [each for each, trainer in trainers if trainer.is_stopping]
    # A rank that is held up in the user's own callback may have yet to set the flag.
    going_on = [
        each
        for each, trainer in trainers
        if not trainer.is_stopping and (each.is_training or each.inside)
    ]
    if not (stopping and going_on):
        return ""
    return (
        f"{subject(stopping)} left the trainer's loop early: `{one_line(trainers[0][1].stop_flag)}`"
        f" is set there, and not on {name_ranks(each.rank for each in going_on)}. All ranks must "
        "agree on a stop, so all_reduce the condition with ReduceOp.MAX before you set it."
    )


def lone_logged_key(case: Stuck) -> str:
    """A rank has logged a key that another has not, although that one has run the same hook."""
    return for_logged_keys(case.clues)


def for_logged_keys(clues: Mapping[int, Clues]) -> str:
    """Return the remedy for a key that only some ranks log with ``sync_dist``, or ""."""
    loggers: dict[tuple[str, str], dict[int, LoggedKey]] = collections.defaultdict(dict)
    in_hook: dict[str, set[int]] = collections.defaultdict(set)
    for rank, each in sorted(clues.items()):
        for key in each.logged:
            loggers[key.hook, key.name][rank] = key
            in_hook[key.hook].add(rank)
    for (hook, name), keys in loggers.items():
        if in_hook[hook] - keys.keys():
            key = keys[min(keys)]
            return (
                f"Only {name_ranks(keys)} logged {shown(name)} with sync_dist=True, at "
                f"{one_line(key.place)}  {one_line(key.source)}. That is a collective, so every "
                "rank must log the same keys, in the same order."
            )
    return ""


def unused_parameters(case: Stuck) -> str:
    """In the same backward of one FSDP2 module, ranks had gradients for different parameters."""
    return for_unused_parameters(case.clues)


def for_unused_parameters(clues: Mapping[int, Clues], dead: int | None = None) -> str:
    """Return the remedy for FSDP2 parameters that only some ranks used, or "".

    The rank ``dead`` has told only of changes, so its last holds for every later backward.
    """
    for shards in _shared_modules(clues):
        for reduction in sorted({each.since for s in shards.values() for each in s.changes}):
            unused = {
                rank: names
                for rank, shard in shards.items()
                if rank == dead or shard.reductions >= reduction
                if (names := shard.unused_in(reduction)) is not None
            }
            if len(set(unused.values())) > 1:
                can_reduce = any(each.can_reduce_unused for each in clues.values())
                return _name_unused(unused, can_reduce)
    return ""


def _shared_modules(clues: Mapping[int, Clues]) -> Iterator[dict[int, Shard]]:
    """Yield each module that has left parameters out somewhere, as each of its ranks has it."""
    alike: dict[tuple[str, int], dict[int, Shard]] = collections.defaultdict(dict)
    for rank, each in clues.items():
        for shard in each.shards:
            alike[shard.name, shard.twin][rank] = shard
    for shards in alike.values():
        for peers in sorted({each.peers for each in shards.values() if len(each.changes) > 1}):
            yield {rank: shard for rank, shard in shards.items() if rank in _unpacked(peers)}


@functools.lru_cache(64)
def _unpacked(peers: str) -> frozenset[int]:
    return frozenset(unpack_ranks(peers))


def _name_unused(unused: Mapping[int, Sequence[str]], can_reduce: bool) -> str:
    """Name what the rank that left out the most has left out, and others have not."""
    everywhere = set.intersection(*map(set, unused.values()))
    most = max(unused.values(), key=len)
    names = [name for name in most if name not in everywhere]
    ranks = name_ranks(rank for rank in unused if unused[rank] == most)
    remedy = "Use each on every rank, if only by adding zero times its sum to the loss."
    if can_reduce:
        remedy = "Call `model.set_reduce_scatter_unused_params(True)`."
    return (
        f"{listed(names)} got no gradient on {ranks}, but did on other ranks. FSDP2 reduces only "
        f"the gradients that a rank has, so the ranks' tensors differ. {remedy}"
    )


def unused_modules(case: Stuck) -> str:
    """One rank has run an FSDP2 module in a step, and a peer has gone past it without."""
    # Ranks in the same place share one object for their clues, so a large job has few to compare.
    alike: dict[int, list[Snapshot]] = collections.defaultdict(list)
    for each in case.ranks:
        alike[id(each.clues)].append(each)
    sides = sorted(alike.values(), key=len)
    sides[_MOST_COMPARED:-1] = []
    for side, other in itertools.permutations(sides, 2):
        rank = side[0]
        clues = other[0].clues
        if names := _skipped_in_forward(rank, clues) or _reduced_less(rank, clues):
            return (
                f"{listed(names)} ran on other ranks in a step, but not on "
                f"{name_ranks(each.rank for each in side)}. A module that FSDP2 shards by itself "
                "gathers its weights from all. Run it on every rank, on a dummy input if need be, "
                "and add zero times that to the loss."
            )
    return ""


def _skipped_in_forward(rank: Snapshot, other: Clues) -> list[str]:
    """Compare two ranks that both wait inside FSDP2, as they do on the host."""
    own = {each.name for each in rank.clues.forwards}
    theirs = [each.name for each in other.forwards if rank.rank in _unpacked(each.peers)]
    if own.isdisjoint(theirs):
        return []  # They may be in different models.
    if rank.activity is not Activity.BACKWARD:  # It may yet come to those after its latest.
        while theirs and (theirs[-1] not in own or not theirs[-1]):
            theirs.pop()
    return [name for name in theirs if name and name not in own]


def _reduced_less(rank: Snapshot, other: Clues) -> list[str]:
    """Compare two ranks that have queued their steps, as on a device, up to those of both."""
    own = {each.name: each.reductions for each in rank.clues.shards}
    theirs = {e.name: e.reductions for e in other.shards if rank.rank in _unpacked(e.peers)}
    if rank.clues.forwards or "" not in own or "" not in theirs:
        return []
    steps = own[""]  # The root's gradients are the last that a backward reduces.
    ahead = max(0, max(theirs.values()) - steps)
    return [name for name, count in theirs.items() if own.get(name, 0) < min(steps, count - ahead)]
