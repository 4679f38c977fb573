"""``pglife.group``: a sub process group that lasts for one ``with`` block."""

import torch.distributed as dist

from pglife._api.block import Block
from pglife._groups.side_group import plan_group, side_group_of
from pglife._options import validation
from pglife._options.options import Request
from pglife._options.validation import Duration, Ranks


class GroupBlock(Block):
    """The context manager that ``pglife.group`` returns."""

    def __enter__(self) -> dist.ProcessGroup:
        return self._enter(lambda _, scope: side_group_of(scope))  # type: ignore[no-any-return]


def group(
    ranks: Ranks | None = None, *, backend: str | None = None, timeout: Duration | None = None
) -> GroupBlock:
    """Return a plain sub process group, as a side channel for the length of a ``with`` block.

    Every member of the stage enters, with the same arguments, and gets what ``dist.new_group``
    gives. The group does not become the default. It inherits the stage's timeout, and the exit
    waits for every member before it destroys the group.
    """
    listed = None if ranks is None else sorted(validation.rank_list(ranks, "ranks"))
    request = Request.of("group", ranks=listed, backend=backend, timeout=timeout)
    return GroupBlock(request, plan_group)
