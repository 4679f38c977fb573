"""Decides which GPUs a rank takes. This module does no I/O."""

import collections
from collections.abc import Sequence

from pglife._errors import UsageError
from pglife._rendezvous.roster import Member
from pglife._text import name_ranks, one_line


def choose_devices(local_rank: int, visible: int, per_rank: int) -> tuple[int, ...]:
    """Return the rank's indices among the ``visible`` GPUs.

    A rank that sees exactly its share was given that share by its launcher.
    """
    first = 0 if visible == per_rank else local_rank * per_rank
    if first + per_rank > visible:
        raise UsageError(
            f"local rank {local_rank} with devices_per_rank={per_rank} needs "
            f"{first + per_rank} GPUs, but sees {visible}. Start fewer ranks on this host, lower "
            "devices_per_rank, widen CUDA_VISIBLE_DEVICES, or use backend='gloo' on the CPU."
        )
    return tuple(range(first, first + per_rank))


def chosen_apart(members: Sequence[Member]) -> bool:
    """Return whether each member is on a GPU of its own.

    If not, the script never called ``set_device``.
    """
    used = {each.gpus[each.device] for each in members if each.device is not None}
    return len(used) == len(members)


def require_own_gpus(members: Sequence[Member], per_rank: int, *, may_share: bool = False) -> None:
    """Raise the same error on every rank if these members cannot have their GPUs."""
    users = collections.defaultdict(list)
    for member in members:
        try:
            indices = choose_devices(member.local_rank or 0, len(member.gpus), per_rank)
        except UsageError as error:
            raise UsageError(f"rank {member.rank} on {one_line(member.host)}: {error}") from None
        for index in indices:
            users[member.gpus[index]].append(member)
    for gpu, sharing in users.items():
        if len(sharing) > 1 and not may_share:
            raise UsageError(
                f"{name_ranks(member.rank for member in sharing)} would share GPU "
                f"{one_line(gpu)} on {one_line(sharing[0].host)}, which NCCL refuses. Start one "
                "rank for each GPU, give each its own CUDA_VISIBLE_DEVICES, or use backend='gloo'."
            )
