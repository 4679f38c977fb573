"""The groups of one stage: what is pending on each, and how they end."""

import collections
import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import attrs
import torch
import torch.distributed as dist

from pglife._text import pack_ranks
from pglife._torch import backends
from pglife._torch.threads import in_background

_UNUSED_TAG = 0x7FFF_FF00  # a tag picks its context by remainder, and there is one for each device


@attrs.frozen
class Transfer:
    """A send or receive that Python has posted and not yet waited for."""

    op: str
    peer: int | None  # a rank of the group, or None for any sender
    posted: float


class Tracked:
    """A process group and its traffic. Holding this keeps the group alive."""

    def __init__(self, group: Any, backend: str, ranks: Sequence[int], key: str) -> None:
        self.group, self.key = group, key
        self.name: str = group.group_name
        self.rank: int = group.rank()
        self.ranks = tuple(ranks)  # job ranks
        self.packed_ranks = pack_ranks(ranks)
        self.gloo = backends.only_gloo(backend)
        self.nccl = "nccl" in backends.resolved(backend)
        self.broken = False
        self.collectives: dict[Any, None] = {}  # by their Work, oldest first
        self.transfers: weakref.WeakKeyDictionary[Any, Transfer] = weakref.WeakKeyDictionary()
        self.posted: collections.Counter[str] = collections.Counter()
        self.completed: collections.Counter[str] = collections.Counter()
        self.keep: object = None  # whatever must live as long as the group, such as its store
        self.before_abort: Callable[[], None] = lambda: None
        tracked[id(group)] = self

    def operations(self) -> int:
        """A count that moves with every operation, those that C++ launches too."""
        return int(self.group._get_sequence_number_for_group()) if self.gloo or self.nccl else 0

    def unfinished(self) -> list[Any]:
        return [work for work in list(self.collectives) if not work.is_completed()]

    def posted_since(self, moment: float) -> bool:
        transfers = (self.transfers.get(ref()) for ref in self.transfers.keyrefs() if ref())
        return any(transfer and transfer.posted >= moment for transfer in transfers)


tracked: weakref.WeakValueDictionary[int, Tracked] = weakref.WeakValueDictionary()


class Groups:
    """The user's thread adds and releases; any thread may abort."""

    def __init__(self) -> None:
        self.all: list[Tracked] = []
        self._aborter: threading.Thread | None = None
        self._lock = threading.RLock()

    def add(self, group: Tracked) -> None:
        with self._lock:
            self.all = [*self.all, group]

    def take(self, chosen: Callable[[Tracked], bool] = lambda each: True) -> list[Tracked]:
        with self._lock:
            taken = [each for each in self.all if chosen(each)]
            self.all = [each for each in self.all if each not in taken]
        return taken

    def abort(self) -> None:
        """End every blocked operation. Returns at once, since NCCL's abort can hang."""
        with self._lock:
            if self._aborter is None and self.all:
                for each in self.all:
                    each.broken = True
                # The thread holds the groups themselves, which may be taken and freed meanwhile.
                groups = [(each, each.group) for each in reversed(self.all)]
                self._aborter = in_background("abort", _abort, groups)

    def await_abort(self, seconds: float) -> bool:
        if self._aborter is not None:
            self._aborter.join(seconds)
        return self._aborter is None or not self._aborter.is_alive()

    def settled(self, since: float, within: float) -> bool:
        """Whether the groups are whole and idle, given ``within`` seconds to finish their work."""
        deadline = time.monotonic() + within
        while any(each.unfinished() for each in self.all):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.005)
        return not any(each.broken or each.posted_since(since) for each in self.all)


def _abort(groups: list[tuple[Tracked, Any]]) -> None:
    if nccl := [group for each, group in groups if each.nccl]:
        # One NCCL group call, or each abort can wait for the kernels of the next.
        with contextlib.suppress(RuntimeError):
            backend = nccl[0]._get_backend(torch.device("cuda"))
            backend._group_start()
            try:
                for group in nccl:
                    group.abort()
            finally:
                backend._group_end()
    for each, group in groups:
        each.before_abort()
        _close_gloo_pairs(group)


def _close_gloo_pairs(group: Any) -> None:
    """gloo ignores ``abort()``, but a receive that times out makes it close every connection."""
    try:
        backend = group._get_backend(torch.device("cpu"))
    except RuntimeError:
        return
    backend = getattr(backend, "wrapped_pg", backend)  # under TORCH_DISTRIBUTED_DEBUG=DETAIL
    if not isinstance(backend, dist.ProcessGroupGloo):
        return
    gloo: Any = backend
    buffer = torch.empty(1, device="cpu")
    for tag in range(_UNUSED_TAG, _UNUSED_TAG + len(gloo.options._devices)):
        for peer in range(group.size()):
            if peer != group.rank():
                with contextlib.suppress(RuntimeError):
                    gloo.recv([buffer], peer, tag).wait(timedelta(milliseconds=1))
