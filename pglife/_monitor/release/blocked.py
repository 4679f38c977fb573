"""Finds the user's threads that are blocked on a device, and makes them raise once it is free."""

import _thread
import signal
import threading
import time
from collections.abc import Callable, Collection
from types import CodeType
from typing import NamedTuple

from pglife._os import stacks, threads
from pglife._timing import timing
from pglife._torch import frames
from pglife._torch.aborts.blocking import Blocker, blocker_at, writes_before_it_can_raise
from pglife._torch.aborts.interruption import Interruptions
from pglife._torch.following.traffic import Traffic


class _Position(NamedTuple):
    """The instruction that a thread was seen at, and since when it has been there."""

    instruction: tuple[CodeType, int]
    since: float


class BlockedThreads:
    """Follows where each of the user's threads is, for the length of a release."""

    def __init__(self, traffic: Traffic) -> None:
        self._traffic = traffic
        self.interruptions = Interruptions()
        self._lock = threading.RLock()
        self._positions: dict[int, _Position] = {}
        self._interrupted: dict[int, _Position] = {}
        self._heard: dict[int, float] = {}  # when each signal last came

    def look(self) -> None:
        """Note where each thread is. One that is found there again has stood still."""
        now = time.monotonic()
        own = threads.running().keys()
        with self._lock:
            positions = {}
            for thread in stacks.innermost_codes().keys() - own:
                if (instruction := stacks.instruction(thread)) is None:
                    continue
                before = self._positions.get(thread)
                since = before.since if before and before.instruction == instruction else now
                # Only on the main thread can a loop be told from a call.
                if thread == threading.main_thread().ident:
                    since = max(since, now - stacks.seconds_in_one_call(thread))
                positions[thread] = _Position(instruction, since)
            self._positions = positions

    def in_a_call(self, blocker: Blocker, since: float) -> list[int]:
        """Return the threads that have been in one call of the kind ``blocker`` since ``since``."""
        return [
            thread
            for thread, position in list(self._positions.items())
            if position.since <= since and blocker_at(*position.instruction) is blocker
        ]

    def in_a_backend(self) -> list[int]:
        """Return the threads that are in a launch or a wait of a device's backend."""
        calls = [*self._traffic.launches.items(), *self._traffic.waits.items()]
        return [
            thread
            for thread, call in calls
            if call.operation and call.operation.ledger.queued
            if call.caller is None or stacks.stack(thread)[-1:] == [call.caller]
        ]

    def is_any_in_backward(self) -> bool:
        return any(frames.runs_backward(each.instruction[0]) for each in self._positions.values())

    def is_any_saving(self) -> bool:
        found = map(stacks.stack, list(self._positions))
        return any(frames.is_torch_save(code) for stack in found for code, _ in stack)

    def cannot_raise_in_time(self, thread: int) -> bool:
        """Return whether the thread's statement would write its result before it could raise."""
        position = self._positions.get(thread)
        return position is not None and writes_before_it_can_raise(*position.instruction)

    def interrupt(self, thread: int, kind: type[Exception], make: Callable[[], Exception]) -> None:
        """Have the thread raise what ``make`` returns, as soon as its call returns."""
        position = self._positions.get(thread)
        if position is None or stacks.instruction(thread) != position.instruction:
            return
        signals = self._unhandled_signals(thread)
        if any(signal.getsignal(each) is signal.default_int_handler for each in signals):
            return  # Python raises KeyboardInterrupt there.

        def make_after_handlers() -> Exception:
            self._interrupted.pop(thread, None)
            error = make()
            # Python began the first handler, and this exception took its place at once.
            if signals:
                _thread.interrupt_main(signal.Signals(signals[0]))
            return error

        self._interrupted[thread] = position
        self.interruptions.interrupt(thread, kind, make_after_handlers)

    def spare(self, unsure: Collection[int]) -> None:
        """Withdraw the exception of each of these threads that does not wake with the device.

        Such a thread was not waiting for the device after all.
        """
        deadline = time.monotonic() + timing.quick_shutdown
        while any(map(self._has_not_moved, unsure)) and time.monotonic() < deadline:
            time.sleep(timing.poll)
        for thread in filter(self._has_not_moved, unsure):
            self.interruptions.withdraw(thread)
            self._interrupted.pop(thread, None)

    def await_raising(self, grace: float) -> bool:
        """Wait for the calls of the interrupted threads to return, and return whether they did.

        A backward may take as long as ``grace``.
        """
        began = time.monotonic()
        while stuck := [each for each in list(self._interrupted) if self._has_not_moved(each)]:
            codes = (stacks.instruction(thread) for thread in stuck)
            in_backward = all(each and frames.runs_backward(each[0]) for each in codes)
            patience = grace if in_backward else timing.device_release
            if time.monotonic() > began + patience:
                return False
            time.sleep(timing.poll)
        self._positions = {}
        self._interrupted = {}
        return True

    def _has_not_moved(self, thread: int) -> bool:
        """Return whether the thread is still at the instruction where it was interrupted."""
        position = self._interrupted.get(thread)
        return position is not None and stacks.instruction(thread) == position.instruction

    def spare_backward(self) -> None:
        """Withdraw the exception of each thread that is in a backward.

        That backward is about to raise by itself, and a second exception would land in a handler.
        """
        for thread, position in list(self._interrupted.items()):
            if frames.runs_backward(position.instruction[0]):
                self.interruptions.withdraw(thread)
                self._interrupted.pop(thread, None)

    def hear(self, signals: Collection[int]) -> None:
        """Note when these signals came.

        Python runs the handler of a signal only once the main thread's call has returned.
        """
        main = threading.main_thread().ident
        if signals and main is not None:
            # The first call starts the count, for later looks to read.
            stacks.seconds_in_one_call(main)
            self._heard.update(dict.fromkeys(signals, time.monotonic()))

    def _unhandled_signals(self, thread: int) -> list[int]:
        """Return the signals that came during the thread's call, and await their handler."""
        if thread != threading.main_thread().ident:
            return []
        began = time.monotonic() - stacks.seconds_in_one_call(thread)
        found = [
            number
            for number, came_at in self._heard.items()
            if came_at > began and callable(signal.getsignal(number))
        ]
        if isinstance(stacks.handled_exception(thread), KeyboardInterrupt):
            found = [number for number in found if number != signal.SIGINT]
        return sorted(found)
