"""The wrappers that pglife holds in torch while a world is open, and nothing longer.

torch has no hook for a wait, for the making or the end of a group, or for a DDP wrapper's life,
and before 2.14 none for a launch. So these calls are wrapped; each still runs torch's own code.
"""

import functools
import inspect
import threading
from collections.abc import Callable, Collection, Sequence
from datetime import timedelta
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel

from pglife._torch import names, registry
from pglife._torch.aborts import garbage, saving
from pglife._torch.adapters.base import EVERYONE
from pglife._torch.checkpoints import saves
from pglife._torch.compiler import untraced
from pglife._torch.following import indirect, terms
from pglife._torch.following.hooks import hook
from pglife._torch.following.lanes import FollowedGroup, Lane, followed
from pglife._torch.following.ledger import Operation, family
from pglife._torch.following.replays import Replays
from pglife._torch.following.traffic import Traffic
from pglife._torch.loaders import workers
from pglife._torch.loaders.samplers import Samplers, SamplerStage
from pglife._torch.names import Feature
from pglife._torch.patching.installing import Patches, once_imported
from pglife._torch.patching.table import C10D, DATA, DCP, DDP, DIST, LAUNCHES, NATIVE

_GROUP = f"{DIST}:ProcessGroup"
_START = "multiprocessing.process:BaseProcess.start"
_NO_TIME = timedelta(0)
_PEERS = {"send": "dstRank", "recv": "srcRank"}

Call = Callable[..., Any]

_signature = functools.lru_cache(4)(inspect.signature)


class Creator(Protocol):
    """The object that is told of each step by which torch makes a group."""

    def name(self, name: str, /) -> str:
        """Return the name to use for a group that torch would give this name."""

    def create(self, build: Call, arguments: dict[str, Any], /) -> Any:
        """Make a group in place of ``build``, which is torch's ``_new_process_group_helper``."""

    def derive(
        self, parent: Lane, ranks: list[int], among: Sequence[int], make: Call, options: Any, /
    ) -> Any:
        """Make a group of ``ranks`` from its parent, by a split or a shrink that ``among`` call."""

    def helper_made(self, helper: Any, /) -> None:
        """Note the helper group of a wrapper that ``TORCH_DISTRIBUTED_DEBUG=DETAIL`` has made."""

    def job_ranks(self, ranks: list[int], /) -> list[int]:
        """Return the job ranks of these ranks of the stage."""

    def registered(self, group: Any, name: str, /) -> None:
        """Note that torch has registered a group under its name."""


class WorldPatches:
    """The installed wrappers of one world.

    ``wrapped`` is told of each DDP wrapper and its module, and ``dropped`` of each that is freed.
    Without ``in_stages``, torch is only followed, and does nothing that it would not do alone.
    ``shutting_down(group, shutdown)`` decides when a group's own ``shutdown`` runs.
    """

    def __init__(
        self,
        traffic: Traffic,
        creator: Creator,
        *,
        hooks: bool,
        in_stages: bool,
        wrapped: Callable[[DistributedDataParallel, Any], None],
        dropped: Callable[[DistributedDataParallel], None],
        shutting_down: Callable[[Any, Callable[[], None]], None],
    ) -> None:
        self._traffic = traffic
        self._creator = creator
        self._hooks = hooks
        self._in_stages = in_stages
        patches = Patches(untraced)
        self._patches = patches
        self._replays = Replays(traffic, patches)
        self._device_types: set[str] = set()
        self._follows_every_launch = False
        patches.wrap(f"{DIST}:Work.wait", traffic.wait)
        patches.wrap(f"{_GROUP}.send", self._launch, "send")
        patches.wrap(f"{_GROUP}.recv", self._launch, "recv")
        patches.wrap(f"{_GROUP}.recv_anysource", self._launch, "recv_anysource")
        patches.wrap(f"{_GROUP}._start_coalescing", self._start_batch)
        patches.wrap(f"{_GROUP}._end_coalescing", self._end_batch)
        patches.wrap(f"{_GROUP}.monitored_barrier", self._monitored_barrier)
        patches.wrap(f"{_GROUP}.abort", _note_abort)
        patches.wrap(
            f"{_GROUP}.shutdown",
            lambda shutdown, group: shutting_down(group, functools.partial(shutdown, group)),
        )
        indirect.Futures(traffic, patches)
        patches.at_removal(indirect.follow_functional(traffic))
        self._follow_creation()
        self._follow_wrappers(wrapped, dropped)

    def remove(self) -> None:
        self._patches.remove()

    def divert_init_and_destroy(self, init: Call, destroy: Call) -> None:
        """Send the calls of ``init_process_group`` and ``destroy_process_group`` to handlers."""
        self._patches.divert(f"{C10D}:init_process_group", init)
        self._patches.divert(f"{C10D}:destroy_process_group", destroy)

    def follow_samplers(self, here: Callable[[], SamplerStage]) -> Samplers:
        """Check each ``DistributedSampler`` against the open stage, which ``here`` gives."""
        return Samplers(self._patches, here)

    def follow_saves_and_loaders(
        self, owner: Callable[[], saves.SavingStage], survived: Callable[[], Collection[int]]
    ) -> None:
        """Patch checkpoints and loaders once the job first uses them.

        ``owner`` gives the open stage, and ``survived`` the signals that workers survive.
        """
        patches = self._patches

        def follow_workers() -> None:
            patches.wrap(_START, workers.start, survived)
            if self._in_stages:
                patches.wrap(_START, workers.start_in_stage)

        def follow_saves() -> None:
            saves.follow(patches, owner, in_stages=self._in_stages)
            follow_workers()

        def begin_pass(begin: Call, iterator: Any, loader: Any) -> None:
            follow_workers()
            self._follow_loaders(type(loader))
            begin(iterator, loader)

        patches.at_removal(once_imported(DCP, follow_saves))
        patches.wrap(f"{DATA}.dataloader:_BaseDataLoaderIter.__init__", begin_pass)
        if workers.may_have_persistent_ones():
            self._follow_loaders(torch.utils.data.DataLoader)

    def _follow_loaders(self, kind: type) -> None:
        """Patch ``__iter__`` in a loader's class and its bases. torchdata's has its own."""
        for each in kind.__mro__:
            if self._in_stages and issubclass(each, torch.utils.data.DataLoader):
                self._patches.wrap(f"{DATA}:DataLoader.__iter__", workers.iterate, on=each)

    def follow(self, group: FollowedGroup) -> None:
        """Add the hooks and patches that this group needs."""
        if self._hooks and not group.is_adopted:
            hook(group, self._traffic)
        else:
            self.follow_launches()
        for device_type, lane in group.lanes.items():
            if lane.queued and device_type not in self._device_types:
                self._device_types.add(device_type)
                self._patches.wrap(f"{_GROUP}.barrier", _on_own_device)
                self._replays.follow(device_type)
                save = functools.partial(saving.save_when_ready, device_type, garbage.require_sound)
                self._patches.divert("torch.serialization:save", save)

    def follow_launches(self) -> None:
        """Wrap every method that launches a collective, for groups that have no hooks."""
        if not self._follows_every_launch:
            self._follows_every_launch = True
            for name in filter(family, list(vars(dist.ProcessGroup))):
                self._patches.wrap(LAUNCHES, self._launch, name, name=name)

    # Launches

    def _launch(self, name: str, launch: Call, group: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Run one method of a group, and tell the traffic of its operation.

        If the group has hooks, they do that, and only the call's arguments are noted here.
        """
        if (each := followed.get(id(group))) is None:
            self._traffic.check(None)
            return launch(group, *args, **kwargs)
        op = family(name)
        given = terms.of_call(op, args, kwargs)
        if each.is_hooked:
            thread = threading.get_ident()
            self._traffic.given[thread] = given
            try:
                return launch(group, *args, **kwargs)
            finally:
                self._traffic.given.pop(thread, None)
        values = (*args, *kwargs.values()) if kwargs else args
        peer = None
        if name in _PEERS:
            peer = args[1] if args[1:] else kwargs.get(_PEERS[name])
        lane = each.only_lane or each.lane_for(functools.partial(_device_in, values))
        operation = Operation(lane, op, peer, given, threading.get_ident())
        # This matters only on a device, where a call without it makes the stream wait.
        is_async = getattr(values[-1], "asyncOp", True) if values and lane.queued else True
        if values:
            operation.has_own_timeout = _sets_a_timeout(values[-1])
        self._traffic.before(lane, operation, is_async, _device_in, values)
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
        """Send each step by which torch makes a group to the creator."""
        creator = self._creator

        def helper(build: Call, /, *args: Any, **kwargs: Any) -> Any:
            arguments = _signature(build).bind(*args, **kwargs).arguments
            return creator.create(build, dict(arguments))

        def register(original: Call, name: str, group: Any) -> None:
            original(name, group)
            creator.registered(group, name)

        def debug_wrapper(init: Call, wrapper: Any, *args: Any, **kwargs: Any) -> None:
            init(wrapper, *args, **kwargs)
            creator.helper_made((*args, *kwargs.values())[-1])

        def attach(original: Call, group: Any, config: Any, ranks: list[int]) -> Any:
            # torch warns when a process's rank changes, and names its dump by that rank.
            return original(group, config, ranks and creator.job_ranks(ranks))

        def spare_outer_groups(destroy: Call, /, *args: Any, **kwargs: Any) -> Any:
            with registry.without_outer_groups():
                return destroy(*args, **kwargs)

        wrap = self._patches.wrap
        if names.has(Feature.CREATION):
            wrap(f"{C10D}:_new_process_group_helper", helper)
        wrap(f"{C10D}:_process_group_name", lambda name, *a, **k: creator.name(name(*a, **k)))
        wrap(f"{C10D}:_register_process_group", register)
        wrap(f"{NATIVE}:_ProcessGroupWrapper.__init__", debug_wrapper)
        wrap(f"{_GROUP}.split_group", self._split)
        wrap(f"{NATIVE}:Backend.shrink", self._shrink)
        if self._in_stages:
            wrap(f"{C10D}:_destroy_all_other_groups", spare_outer_groups)
            if names.find(f"{C10D}:_maybe_attach_flight_recorder(global_ranks=)"):
                wrap(f"{C10D}:_maybe_attach_flight_recorder", attach)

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
        remaining = [rank for rank in range(len(lane.ranks)) if rank not in ranks_to_exclude]
        return self._creator.derive(lane, remaining, remaining, make, kw)

    # DDP

    def _follow_wrappers(self, wrapped: Call, dropped: Call) -> None:
        """Call ``wrapped`` for each new or copied DDP wrapper, and ``dropped`` as it is freed."""

        def note(wrapper: Any, module: object) -> None:
            if not hasattr(DistributedDataParallel, "__del__"):
                self._patches.add(f"{DDP}.__del__", lambda _, ddp: dropped(ddp))
            wrapped(wrapper, module)

        def setstate(original: Call, ddp: Any, state: object) -> None:
            note(ddp, None)
            original(ddp, state)

        def registered(parent: object, name: str, child: object) -> None:
            if name == "module" and isinstance(parent, DistributedDataParallel):
                note(parent, child)

        self._patches.wrap(f"{DDP}.__setstate__", setstate)
        self._patches.at_removal(register_module_module_registration_hook(registered).remove)


def _note_abort(abort: Call, group: Any) -> None:
    """Run the user's abort of a group, and note that its errors are then no failure."""
    each = followed.get(id(group))
    lanes = [lane for lane in each.lanes.values() if lane.queued] if each else []
    if any(lane.is_broken and lane.is_ending for lane in lanes):
        return  # pglife aborts it, once that can release no garbage unseen.
    for lane in lanes:
        lane.claim_end()
        lane.is_over = True
    abort(group)


def _on_own_device(barrier: Call, group: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a barrier on the rank's device, which a group's first operation would only guess."""
    each = followed.get(id(group))
    given = (*args, *kwargs.values())
    if each and given and getattr(given[0], "device_ids", None) == []:
        fresh = (lane for lane in each.lanes.values() if EVERYONE not in lane.connections)
        given[0].device_ids = [lane.device.index for lane in fresh if lane.device]
    return barrier(group, *args, **kwargs)


def _sets_a_timeout(last_argument: object) -> bool:
    """Return whether a call's last argument is a timeout, or options that hold one."""
    timeout = getattr(last_argument, "timeout", last_argument)  # Options hold -1 ms for none.
    return isinstance(timeout, timedelta) and timeout > _NO_TIME


def _device_in(values: Any) -> torch.device | None:
    """Return the device of the first tensor among a call's arguments, if there is one."""
    for value in values:
        found = _device_in(value) if isinstance(value, list) else getattr(value, "device", None)
        if found is not None:
            return found
    return None
