"""The hooks that pglife holds in torch while a world is open, and nothing longer.

torch offers no way to learn that a thread is waiting, that a send or receive is outstanding, or
that a group is about to be made. So these calls are wrapped; each still runs torch's own code.
"""

import contextlib
import functools
import inspect
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from pglife._torch.groups import Tracked, Transfer, tracked
from pglife._torch.names import c10d
from pglife._torch.threads import on_a_thread

_COLLECTIVES = (
    "all",
    "_allgather",
    "barrier",
    "broadcast",
    "gather",
    "reduce",
    "_reduce",
    "scatter",
)
_TRANSFERS = {"send": "dstRank", "recv": "srcRank", "recv_anysource": ""}


class Wait(NamedTuple):
    """One call of ``Work.wait``."""

    began: float
    group: Tracked | None
    transfer: Transfer | None


class Patches:
    """Installs the hooks.

    ``check`` raises if the stage has failed. ``create(build, arguments)`` makes a group, with
    torch's own function and its arguments by name. ``wrapped`` is told of each DDP wrapper,
    ``dropped`` of each that is being freed, and ``destroying`` of each group before its shutdown.
    """

    def __init__(
        self,
        *,
        check: Callable[[], None],
        create: Callable[[Callable[..., Any], dict[str, Any]], Any],
        wrapped: Callable[[DistributedDataParallel], None],
        dropped: Callable[[DistributedDataParallel], None],
        destroying: Callable[[dist.ProcessGroup], None],
    ) -> None:
        self.waits: dict[int, Wait] = {}  # by thread
        self.communicators: set[int] = set()  # threads that have launched or awaited work
        self._check = check
        self._undo = contextlib.ExitStack()
        for name in vars(dist.ProcessGroup).copy():
            if name in _TRANSFERS:
                self._wrap(dist.ProcessGroup, name, functools.partial(self._transfer, name))
            elif name.startswith(_COLLECTIVES):
                self._wrap(dist.ProcessGroup, name, self._collective)
        self._wrap(dist.Work, "wait", self._wait)

        signature = inspect.signature(c10d._new_process_group_helper)

        def helper(build: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            return create(build, dict(signature.bind(*args, **kwargs).arguments))

        def shutdown(original: Callable[..., None], group: dist.ProcessGroup) -> None:
            destroying(group)
            original(group)

        def setstate(original: Callable[..., None], ddp: Any, state: object) -> None:
            wrapped(ddp)
            original(ddp, state)

        def registered(parent: object, name: str, child: object) -> None:
            if name == "module" and isinstance(parent, DistributedDataParallel):
                wrapped(parent)

        self._wrap(c10d, "_new_process_group_helper", helper)
        self._wrap(dist.ProcessGroup, "shutdown", shutdown)
        self._wrap(DistributedDataParallel, "__setstate__", setstate)
        wrapper_class: Any = DistributedDataParallel
        if not hasattr(wrapper_class, "__del__"):
            wrapper_class.__del__ = lambda ddp: dropped(ddp)
            self._undo.callback(delattr, wrapper_class, "__del__")
        self._undo.callback(register_module_module_registration_hook(registered).remove)

    def remove(self) -> None:
        self._undo.close()

    def _wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        raw, original = vars(owner)[name], getattr(owner, name)

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(original, *args, **kwargs)

        setattr(owner, name, wrapper)
        self._undo.callback(setattr, owner, name, raw)

    def _collective(self, launch: Callable[..., Any], group: Any, /, *args: Any, **kw: Any) -> Any:
        self._check()
        self.communicators.add(threading.get_ident())
        work = launch(group, *args, **kw)
        each = tracked.get(id(group))
        # NCCL's work is drained through the device, and may not be queried during graph capture.
        if each is not None and each.gloo and work is not None:
            pending = each.collectives
            with contextlib.suppress(RuntimeError):  # another thread changed the dict
                while pending and (oldest := next(iter(pending), work)).is_completed():
                    pending.pop(oldest, None)
            pending[work] = None
        return work

    def _transfer(
        self, op: str, launch: Callable[..., Any], group: Any, /, *args: Any, **kw: Any
    ) -> Any:
        self._check()
        self.communicators.add(threading.get_ident())
        each = tracked.get(id(group))
        if each is None or not each.gloo:
            return launch(group, *args, **kw)
        peer = None if op == "recv_anysource" else args[1] if args[1:] else kw.get(_TRANSFERS[op])
        transfer = Transfer("send" if op == "send" else "recv", peer, time.monotonic())
        each.posted[f"{transfer.op} {peer}"] += 1
        work = launch(group, *args, **kw)
        each.transfers[work] = transfer
        return work

    def _wait(self, wait: Callable[..., Any], work: Any, /, *args: Any, **kw: Any) -> Any:
        thread = threading.get_ident()
        self.communicators.add(thread)
        each, transfer = _owner(work)
        self.waits[thread] = Wait(time.monotonic(), each, transfer)
        try:
            if transfer and transfer.peer is None:
                # It is on no connection, so closing them all does not end it.
                result = on_a_thread("recv", lambda: wait(work, *args, **kw), self._check)
            else:
                result = wait(work, *args, **kw)
        except RuntimeError:
            # Only a collective survives a wait that timed out; any other error closes the group.
            if each is not None and (transfer or work.is_completed()):
                each.broken = True
            raise
        finally:
            self.waits.pop(thread, None)
        if each is not None:
            each.collectives.pop(work, None)
            if transfer and each.transfers.pop(work, None):
                each.completed[f"{transfer.op} {transfer.peer}"] += 1
        return result


def _owner(work: Any) -> tuple[Tracked | None, Transfer | None]:
    for ref in reversed(tracked.valuerefs()):
        if each := ref():
            if work in each.collectives:
                return each, None
            if transfer := each.transfers.get(work):
                return each, transfer
    return None, None
