"""The rank table of a group whose stage numbers its ranks differently from the open one.

No global rank can be right for every caller, so looking one up raises. A few of torch's functions
read the table although the user named no global rank, and they get the true answer. torch passes
them nothing that others do not get, so they are known by their code objects.
"""

import inspect
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch.distributed as dist

from pglife._diagnostics import places
from pglife._errors import UsageError
from pglife._torch import frames
from pglife._torch.names import c10d


def _codes(*functions: Any) -> set[object]:
    return {inspect.unwrap(each).__code__ for each in functions if each}


_OWN_RANK = _codes(dist.get_rank)
_SENDER = _codes(dist.recv, dist.recv_object_list)
_PROFILE = _codes(
    getattr(c10d, "_get_pg_config", None),
    getattr(getattr(type(getattr(c10d, "_world", None)), "pg_config_info", None), "fget", None),
)


class ForeignRanks(dict[int, int]):
    """An entry of torch's ``pg_group_ranks`` for a group of an outer stage.

    ``outer`` and ``inner`` are the job ranks of the outer stage and of the open one.
    """

    def __init__(
        self, group: Any, table: dict[int, int], outer: Sequence[int], inner: Sequence[int]
    ) -> None:
        self._rank = int(group.rank())
        self._inner = inner
        self._job_ranks: list[int] = (
            table._job_ranks if isinstance(table, ForeignRanks) else [outer[rank] for rank in table]
        )

    def __contains__(self, rank: object) -> bool:
        if not _is_read_by(_OWN_RANK):
            _refuse()
        return True

    def __getitem__(self, rank: int) -> int:
        return self._rank

    def __len__(self) -> int:
        return len(self._job_ranks)

    def __iter__(self) -> Iterator[int]:
        _refuse()

    def keys(self) -> Any:
        if not _is_read_by(_PROFILE):
            _refuse()
        return list(self._job_ranks)

    def items(self) -> Any:
        if not _is_read_by(_SENDER):
            _refuse()
        # A receive returns its sender: by its rank here, or as -1 if it is not in this stage.
        here = {job_rank: rank for rank, job_rank in enumerate(self._inner)}
        return [(here.get(job_rank, -1), index) for index, job_rank in enumerate(self._job_ranks)]


def _is_read_by(codes: set[object]) -> bool:
    """Return whether one of these functions reads the table, directly or through one helper.

    This counts frames, so only a method of ``ForeignRanks`` may call it.
    """
    return sys._getframe(2).f_code in codes or sys._getframe(3).f_code in codes


def _refuse() -> NoReturn:
    if call := frames.hiding_call(reversed([code for code, _ in places.outwards()])):
        raise UsageError(
            f"{call}() was called on an object of an outer stage, which has other ranks or numbers "
            "them differently. Every rank of that stage must call it, so call it there, and pass "
            "the result in."
        )
    raise UsageError(
        "this group belongs to an outer stage that numbers its ranks differently, so a global "
        "rank is ambiguous here. Name its ranks with group_src= or group_dst=, and use "
        "group.rank() and group.size()."
    )
