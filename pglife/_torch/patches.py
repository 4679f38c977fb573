"""The wrappers that pglife holds in torch while a world is open, and nothing longer.

torch has no hook for a wait, for the making or the end of a group, or for a DDP wrapper's life,
and before 2.14 none for a launch. So these calls are wrapped; each still runs torch's own code.
"""

import contextlib
import functools
import inspect
import multiprocessing.process
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from pglife._torch import diversion, graphs, indirect, names, registry, saves, terms, workers
from pglife._torch.aborts import garbage, saving
from pglife._torch.adapters.base import EVERYONE
from pglife._torch.compiler import untraced
from pglife._torch.lanes import FollowedGroup, Lane, followed
from pglife._torch.ledger import family
from pglife._torch.names import Feature, c10d, native
from pglife._torch.replays import Replays
from pglife._torch.traffic import Traffic

_PEERS = {"send": "dstRank", "recv": "srcRank"}

Call = Callable[..., Any]

_signature = functools.lru_cache(4)(inspect.signature)


class Creator(Protocol):
    """Is told of each step by which torch makes a group."""

    def name(self, name: str, /) -> str: ...
    def create(self, build: Call, arguments: dict[str, Any], /) -> Any: ...
    def derive(
        self, parent: Lane, ranks: list[int], among: Sequence[int], make: Call, options: Any, /
    ) -> Any: ...
    def helper_made(self, helper: Any, /) -> None: ...
    def job_ranks(self, ranks: list[int], /) -> list[int]: ...
    def registered(self, group: Any, /) -> None: ...


class Patches:
    """Installs the wrappers.

    ``wrapped`` is told of each DDP wrapper and its module, and ``dropped`` of each that is freed.
    ``shutting_down(group, shutdown)`` decides when a group's own ``shutdown`` runs.
    """

    def __init__(
        self,
        traffic: Traffic,
        creator: Creator,
        *,
        hooks: bool,
        wrapped: Callable[[DistributedDataParallel, Any], None],
        dropped: Callable[[DistributedDataParallel], None],
        shutting_down: Callable[[Any, Callable[[], None]], None],
    ) -> None:
        self._traffic, self._creator, self._hooks = traffic, creator, hooks
        self._undo, self._wrapped = contextlib.ExitStack(), set[tuple[object, str, object]]()
        self._replays = Replays(traffic)
        self._wrap(dist.Work, "wait", traffic.wait)
        self._wrap(dist.ProcessGroup, "_start_coalescing", self._start_batch)
        self._wrap(dist.ProcessGroup, "_end_coalescing", self._end_batch)
        self._wrap(dist.ProcessGroup, "monitored_barrier", self._monitored_barrier)
        self._wrap(dist.ProcessGroup, "abort", _note_abort)
        self._wrap(
            dist.ProcessGroup,
            "shutdown",
            lambda shutdown, group: shutting_down(group, functools.partial(shutdown, group)),
        )
        indirect.Futures(traffic).follow(self._wrap)
        self._undo.callback(indirect.follow_functional(traffic))
        self._follow_creation()
        self._follow_wrappers(wrapped, dropped)

    def remove(self) -> None:
        self._undo.close()

    def protect_saves(
        self, owner: Callable[[], saves.Owner], survived: Callable[[], Collection[int]]
    ) -> None:
        """``owner`` gives the open stage, and ``survived`` the signals that workers survive."""
        self._undo.callback(saves.follow(self._wrap, owner))
        self._wrap(multiprocessing.process.BaseProcess, "start", workers.start, survived)

    def follow_loaders(self) -> None:
        def follow_class(start: Call, iterator: Any, loader: Any) -> None:
            for kind in type(loader).__mro__:
                if issubclass(kind, torch.utils.data.DataLoader):
                    self._wrap(kind, "__iter__", workers.iterate)
            start(iterator, loader)

        self._wrap(torch.utils.data.DataLoader, "__iter__", workers.iterate)
        # A subclass may have its own, as torchdata's does.
        self._wrap(names.find(workers.ITERATOR), "__init__", follow_class)
        self._wrap(multiprocessing.process.BaseProcess, "start", workers.start_in_stage)

    def follow(self, group: FollowedGroup) -> None:
        """Add what this group needs. A hook is told of no tag, so transfers are always wrapped."""
        if self._hooks and not group.is_adopted:
            self._traffic.hook(group)
            self.follow_launches("send", "recv")
        else:
            self.follow_launches()
        for device_type, lane in group.lanes.items():
            if lane.queued:
                self._wrap(dist.ProcessGroup, "barrier", _on_own_device)
                for kind in graphs.graph_classes(device_type):
                    self._wrap(kind, "capture_begin", self._replays.begin_capture)
                    self._wrap(kind, "capture_end", self._replays.end_capture)
                    self._wrap(kind, "replay", self._replays.replay)
                self._wait_before_saves(device_type)

    def _wait_before_saves(self, device_type: str) -> None:
        if (torch.save, device_type, None) not in self._wrapped:
            self._wrapped.add((torch.save, device_type, None))
            handler = functools.partial(saving.save_when_ready, device_type, garbage.require_sound)
            self._undo.callback(diversion.divert(torch.save, handler))

    def follow_launches(self, *only: str) -> None:
        if (None, "launches", only) in self._wrapped:
            return
        self._wrapped.add((None, "launches", only))
        for name in list(vars(dist.ProcessGroup)):
            if (op := family(name)) and (op in only or not only):
                self._wrap(dist.ProcessGroup, name, self._launch, name)

    def _wrap(self, owner: Any, name: str, around: Call, *leading: object) -> None:
        """Once only, and not at all where this torch has no such call."""
        if owner is None or name not in vars(owner) or (owner, name, around) in self._wrapped:
            return
        self._wrapped.add((owner, name, around))
        raw, original = vars(owner)[name], getattr(owner, name)

        @untraced
        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return around(*leading, original, *args, **kwargs)

        setattr(owner, name, wrapper)
        self._undo.callback(setattr, owner, name, raw)

    # Launches

    def _launch(self, name: str, launch: Call, group: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (each := followed.get(id(group))) is None:
            self._traffic.check(None)
            return launch(group, *args, **kwargs)
        op = family(name)
        given = terms.of_call(op, args, kwargs)
        if each.is_hooked:
            self._traffic.given[thread := threading.get_ident()] = given
            try:
                return launch(group, *args, **kwargs)
            finally:
                self._traffic.given.pop(thread, None)
        values, peer = (*args, *kwargs.values()), None
        if name in _PEERS:
            peer = args[1] if args[1:] else kwargs.get(_PEERS[name])
        device = functools.partial(_device_in, values)
        lane, is_async = each.lane_for(device), getattr(values and values[-1], "asyncOp", True)
        operation = self._traffic.before(lane, op, peer, given, is_async, device)
        try:
            work = launch(group, *args, **kwargs)
        except BaseException:
            self._traffic.end_launch(threading.get_ident())
            raise
        self._traffic.after(lane, operation, work, is_async)
        return work

    def _monitored_barrier(self, barrier: Call, group: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(barrier, group, *args, **kwargs)
        if (each := followed.get(id(group))) is None:
            return call()
        lane = each.lane_for(lambda: torch.device("cpu"))
        # Where its caller gives no timeout, torch passes its default one.
        timeout = args[0] if args else kwargs.get("timeout")
        is_bounded = timeout not in (None, dist.constants.default_pg_timeout)
        return self._traffic.monitored_barrier(lane, call, is_bounded)

    def _start_batch(self, start: Call, group: Any, device: torch.device) -> Any:
        if (each := followed.get(id(group))) is None:
            return start(group, device)
        lane = each.lane_for(lambda: device)
        try:
            self._traffic.check(lane)
            self._traffic.await_peers(lane, None)
        except BaseException:
            registry.end_coalescing(group)
            raise
        started = start(group, device)
        lane.batch = []
        return started

    def _end_batch(self, end: Call, group: Any, device: torch.device) -> Any:
        if (each := followed.get(id(group))) is None:
            return end(group, device)
        return self._traffic.end_batch(each.lane_for(lambda: device), lambda: end(group, device))

    # The making of groups

    def _follow_creation(self) -> None:
        creator = self._creator

        def helper(build: Call, /, *args: Any, **kwargs: Any) -> Any:
            arguments = _signature(build).bind(*args, **kwargs).arguments
            return creator.create(build, dict(arguments))

        def register(original: Call, name: str, group: Any) -> None:
            original(name, group)
            creator.registered(group)

        def debug_wrapper(init: Call, wrapper: Any, *args: Any, **kwargs: Any) -> None:
            init(wrapper, *args, **kwargs)
            creator.helper_made((*args, *kwargs.values())[-1])

        def attach(original: Call, group: Any, config: Any, ranks: list[int]) -> Any:
            # torch warns when a process's rank changes, and names its dump by that rank.
            return original(group, config, ranks and creator.job_ranks(ranks))

        def spare_outer_groups(destroy: Call, /, *args: Any, **kwargs: Any) -> Any:
            with registry.without_outer_groups():
                return destroy(*args, **kwargs)

        if names.has(Feature.CREATION):
            self._wrap(c10d, "_new_process_group_helper", helper)
        if names.find(f"{names.C10D}:_maybe_attach_flight_recorder(global_ranks=)"):
            self._wrap(c10d, "_maybe_attach_flight_recorder", attach)
        self._wrap(c10d, "_process_group_name", lambda name, *a, **k: creator.name(name(*a, **k)))
        self._wrap(c10d, "_register_process_group", register)
        self._wrap(c10d, "_destroy_all_other_groups", spare_outer_groups)
        self._wrap(getattr(native, "_ProcessGroupWrapper", None), "__init__", debug_wrapper)
        self._wrap(dist.ProcessGroup, "split_group", self._split)
        self._wrap(native.Backend, "shrink", self._shrink)

    def _split(self, split: Call, group: Any, /, ranks: list[int], *args: Any, **kw: Any) -> Any:
        make = functools.partial(split, group, ranks, *args)
        if (each := followed.get(id(group))) is None:
            return make(**kw)
        lane = max(each.lanes.values(), key=lambda lane: lane.queued)
        options: Any = getattr(lane.backend, "options", None)
        # On torch 2.11, NCCL fills this in only for a process's first group, and would crash.
        if lane.queued and getattr(options, "global_ranks_in_group", None) == []:
            options.global_ranks_in_group = list(range(len(lane.ranks)))
        return self._creator.derive(lane, list(ranks), range(len(lane.ranks)), make, kw)

    def _shrink(
        self, shrink: Call, backend: Any, /, ranks_to_exclude: Any, *args: Any, **kw: Any
    ) -> Any:
        make = functools.partial(shrink, backend, ranks_to_exclude, *args)
        lanes = (lane for each in list(followed.values()) for lane in each.lanes.values())
        inner = getattr(backend, "wrapped_pg", backend)
        if (lane := next((lane for lane in lanes if lane.backend is inner), None)) is None:
            return make(**kw)
        kept = [rank for rank in range(len(lane.ranks)) if rank not in ranks_to_exclude]
        return self._creator.derive(lane, kept, kept, make, kw)

    # DDP

    def _follow_wrappers(self, wrapped: Call, dropped: Call) -> None:
        def setstate(original: Call, ddp: Any, state: object) -> None:
            wrapped(ddp, None)
            original(ddp, state)

        def registered(parent: object, name: str, child: object) -> None:
            if name == "module" and isinstance(parent, DistributedDataParallel):
                wrapped(parent, child)

        self._wrap(DistributedDataParallel, "__setstate__", setstate)
        wrapper_class: Any = DistributedDataParallel
        if not hasattr(wrapper_class, "__del__"):
            wrapper_class.__del__ = lambda ddp: dropped(ddp)
            self._undo.callback(delattr, wrapper_class, "__del__")
        self._undo.callback(register_module_module_registration_hook(registered).remove)


def _note_abort(abort: Call, group: Any) -> None:
    """The errors of a group that its user aborts are no failure."""
    each = followed.get(id(group))
    lanes = [lane for lane in each.lanes.values() if lane.queued] if each else []
    if any(lane.is_broken and lane.is_ending for lane in lanes):
        return  # pglife aborts it, once that can release no garbage unseen
    for lane in lanes:
        lane.claim_end()
        lane.is_over = True
    abort(group)


def _on_own_device(barrier: Call, group: Any, /, *args: Any, **kwargs: Any) -> Any:
    """As a group's first operation, a barrier would guess the device from the rank."""
    each, given = followed.get(id(group)), (*args, *kwargs.values())
    if each and given and getattr(given[0], "device_ids", None) == []:
        fresh = (lane for lane in each.lanes.values() if EVERYONE not in lane.connections)
        given[0].device_ids = [lane.device.index for lane in fresh if lane.device]
    return barrier(group, *args, **kwargs)


def _device_in(values: Any) -> torch.device | None:
    for value in values:
        found = _device_in(value) if isinstance(value, list) else getattr(value, "device", None)
        if found is not None:
            return found
    return None
