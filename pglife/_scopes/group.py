"""``pglife.group``."""

import torch.distributed as dist

from pglife._scopes import options
from pglife._scopes.block import Block
from pglife._scopes.kinds import GroupFrame
from pglife._scopes.options import Duration, Ranks, Request


class GroupBlock(Block[GroupFrame]):
    def __enter__(self) -> dist.ProcessGroup:
        return self._enter().group  # type: ignore[no-any-return]


def group(
    ranks: Ranks | None = None, *, backend: str | None = None, timeout: Duration | None = None
) -> GroupBlock:
    """A plain sub process group for the length of a ``with`` block: a side channel.

    Every member of the stage enters, with the same arguments, and gets what ``dist.new_group``
    gives. The group does not become the default. It inherits the stage's timeout, and the exit
    waits for every member before it destroys the group.
    """
    request = Request(
        kind="group",
        ranks=None if ranks is None else tuple(sorted(options.rank_list(ranks, "ranks"))),
        backend=options.optional_backend(backend),
        timeout=options.optional_seconds(timeout, "timeout"),
    )
    return GroupBlock(request, GroupFrame)
