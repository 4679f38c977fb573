"""A look at the user's thread from another thread, which takes only microseconds.

Every thread of this package begins its turn with a ``Glance``. One glance says what the thread
waits for. ``Stillness`` compares successive glances, and says for how long it has not moved.
"""

import time
from collections.abc import Sequence

import attrs

from pglife._core.job import Job
from pglife._core.scope import Scope
from pglife._diagnostics import places
from pglife._monitor import waits
from pglife._os import stacks, thread_states
from pglife._timing import timing
from pglife._torch import frames
from pglife._torch.following.indirect import Futures
from pglife._torch.following.lanes import Lane
from pglife._torch.following.open_calls import OpenCall
from pglife._torch.following.traffic import Traffic
from pglife._torch.group_set import groups_of

# A mark changes whenever the thread moves: when it enters or leaves a scope, launches an operation,
# takes a lockstep step, begins or ends a wait, or uses the CPU during an inferred wait.
Mark = tuple[object, ...]


@attrs.frozen
class Glance:
    """One thread, and the scopes that were open, at one instant."""

    scopes: Sequence[Scope]  # outermost first
    thread: int
    stack: places.Stack
    wait: waits.Wait
    mark: Mark

    @property
    def may_await_a_future(self) -> bool:
        """Return whether the thread waits for a future that pglife cannot trace to an operation.

        A callback may yet complete such a future, so the thread does not count as blocked.
        """
        return bool(self.stack) and self.stack[-1][0] == Futures.wait.__code__

    @property
    def lanes(self) -> list[Lane]:
        return [lane for scope in self.scopes for lane in groups_of(scope).lanes]

    @property
    def has_queues(self) -> bool:
        """Return whether the rank has launched an operation on a device, in any open group.

        From then on, a call such as ``.item()`` may block behind a collective.
        """
        return any(lane.queued and (lane.launches or lane.sequence()) for lane in self.lanes)

    @property
    def stage(self) -> Scope | None:
        """Return the innermost scope that is not the block of a ``group``."""
        return next((each for each in reversed(self.scopes) if each.plan.is_stage), None)

    @property
    def is_at_a_sync(self) -> bool:
        """Return whether the thread is in a device sync just now, however short that may be."""
        instruction = stacks.instruction(self.thread)
        return instruction is not None and frames.sync_at(*instruction) is not None


class Stillness:
    """Tracks for how long the user's thread has stood still.

    Each thread that watches has its own, since each asks what has changed since its own last look.
    """

    def __init__(self, now: float) -> None:
        self._mark: Mark | None = None
        self._since = now

    def update(self, glance: Glance, moved_at: float) -> bool:
        """Return whether the thread has moved since the last update, and if so, count anew."""
        if not self.has_moved(glance):
            return False
        self._mark = glance.mark
        self._since = moved_at
        return True

    def has_moved(self, glance: Glance) -> bool:
        """Return whether the thread has moved since the last update, without noting that."""
        return glance.mark != self._mark

    def seconds(self, now: float) -> float:
        """Return for how long the thread has stood still."""
        return now - self._since


def glance_at(job: Job, traffic: Traffic, thread: int | None) -> Glance:
    """Look at this thread, or by default at the one that opened the innermost scope."""
    scopes = job.scopes
    thread = thread or (scopes[-1].thread if scopes else 0)
    stack = stacks.stack(thread)
    call = traffic.waits.get(thread) or _long_launch(traffic, thread)
    waiting = job.waits.get(thread)
    has_left = places.has_left_pglife(stack)  # A signal handler may be running on top of the wait.
    if call and call.caller:
        if stack[-1:] != [call.caller]:
            call = None
    elif has_left:
        call = None
    if has_left:
        waiting = None
    if waiting and waiting.failed_call and not call:
        stack = waiting.failed_call  # The error has unwound the frames that a report needs.
    wait = waits.classify(thread, stack, call, waiting, traffic)
    mark = (
        [(each.key, [group.operations() for group in groups_of(each).all]) for each in scopes],
        [loop.steps for each in scopes for loop in list(each.loops)],
        call.began if call else None,
        waiting.began if waiting else None,
        thread_states.cpu_time(thread) if wait.is_inferred else False,
    )
    return Glance(scopes, thread, stack, wait, mark)


def _long_launch(traffic: Traffic, thread: int) -> OpenCall | None:
    """Return the thread's launch on a device, if it has lasted long enough to count as a wait.

    NCCL may be connecting in it. It may also end by itself, so it is marked as bounded.
    """
    launch = traffic.launches.get(thread)
    if launch and time.monotonic() - launch.began > timing.device_step:
        return OpenCall(
            began=launch.began,
            operation=launch.operation,
            is_launch=True,
            connecting=launch.connecting,
            instruction=launch.instruction,
            is_bounded=True,
        )
    return None
