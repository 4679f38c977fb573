"""The user's thread, seen from another in microseconds."""

import threading
import time
from collections.abc import Sequence

import attrs

from pglife._core.job import Job, Waiting
from pglife._core.scope import Scope
from pglife._diagnostics import places
from pglife._os import stacks, thread_states
from pglife._timing import timing
from pglife._torch import frames
from pglife._torch.checkpoints import saves
from pglife._torch.following.indirect import Futures
from pglife._torch.following.lanes import Lane
from pglife._torch.following.ledger import Operation
from pglife._torch.following.traffic import Traffic, Wait
from pglife._torch.frames import Sync
from pglife._torch.group_set import groups_of
from pglife._torch.loaders import loading


@attrs.frozen
class Glance:
    scopes: Sequence[Scope]
    thread: int
    stack: places.Stack
    wait: Wait | None  # inside Work.wait, or a launch that blocks
    waiting: Waiting | None  # inside pglife
    inferred: bool  # in a part of torch that waits from C++
    mark: tuple[object, ...]
    delegated: Operation | None  # a collective on a thread that this one seems to wait for

    @property
    def in_torch(self) -> bool:
        return self.wait is not None or self.inferred

    @property
    def may_await_a_future(self) -> bool:
        """One that pglife cannot trace to an operation, which a callback may yet complete."""
        return [code for code, _ in self.stack[-1:]] == [Futures.wait.__code__]

    @property
    def is_launching(self) -> bool:
        return self.wait is not None and self.wait.is_launch

    @property
    def lanes(self) -> list[Lane]:
        return [lane for scope in self.scopes for lane in groups_of(scope).lanes]

    @property
    def has_queues(self) -> bool:
        """Whether it has put work on a device, and so may block in any call that reads one."""
        return any(lane.queued and (lane.launches or lane.sequence()) for lane in self.lanes)

    @property
    def stage(self) -> Scope | None:
        """The innermost scope that is not the block of a ``group``."""
        return next((each for each in reversed(self.scopes) if each.plan.is_stage), None)

    @property
    def is_at_a_sync(self) -> bool:
        """At this instant, where ``sync`` asks for one call that has lasted."""
        return bool((at := stacks.instruction(self.thread)) and frames.sync_at(*at))

    def sync(self, seconds: float) -> Sync | None:
        """The wait for a device, if any, that the thread has now been in for this long."""
        if self.waiting and self.waiting.drains:
            return Sync.DEVICE if time.monotonic() - self.waiting.began > seconds else None
        at = stacks.instruction(self.thread)
        is_long = at and stacks.seconds_in_one_call(self.thread) > seconds
        return frames.sync_at(*at) if at and is_long else None


def glance_at(job: Job, traffic: Traffic, thread: int | None) -> Glance:
    scopes = job.scopes
    thread = thread or (scopes[-1].thread if scopes else 0)
    stack = stacks.stack(thread)
    wait = traffic.waits.get(thread) or _long_launch(traffic, thread)
    waiting = job.waits.get(thread)
    has_left = places.has_left_pglife(stack)  # a signal handler is running on top of the wait
    if wait and (stack[-1:] != [wait.caller] if wait.caller else has_left):
        wait = None
    waiting = None if has_left else waiting
    inferred = not (wait or waiting) and any(frames.may_be_waiting(c) for c, _ in stack[-1:])
    mark = (
        [(each.key, [group.operations() for group in groups_of(each).all]) for each in scopes],
        [loop.steps for each in scopes for loop in list(each.loops)],
        wait and wait.began,
        waiting and waiting.began,
        inferred and thread_states.cpu_time(thread),
    )
    delegated = None if wait or waiting else _delegated(stack, traffic)
    return Glance(scopes, thread, stack, wait, None if wait else waiting, inferred, mark, delegated)


def _long_launch(traffic: Traffic, thread: int) -> Wait | None:
    """NCCL may be connecting in it. It may also end by itself, so it is no part of a cycle."""
    launch = traffic.launches.get(thread)
    if launch and time.monotonic() - launch.began > timing.device_step:
        return launch._replace(is_bounded=True)
    return None


def _delegated(stack: places.Stack, traffic: Traffic) -> Operation | None:
    """In a join, a queue or a future. That is a guess, and so no part of a proof."""
    is_blocked = any(code.co_filename == threading.__file__ for code, _ in stack[-1:])
    if not is_blocked or any(loading.is_fetching(code) for code, _ in stack):
        return None
    found = (w.operation for t, w in list(traffic.waits.items()) if t not in saves.savers)
    return next((each for each in found if each and not each.is_p2p), None)
