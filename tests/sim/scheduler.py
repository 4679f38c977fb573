"""Threads as greenlets, in virtual time. A schedule chooses who runs, and what goes wrong."""

import math
import signal

from greenlet import GreenletExit, getcurrent, greenlet

from pglife._errors import mark_with_signal

LONGEST = 2000.0  # virtual seconds, far past every limit in a scenario
MOST_STEPS = 200_000


class Violation(Exception):
    """The protocol has broken a promise."""


class Task:
    def __init__(self, process, name):
        self.process, self.name = process, name
        self.ready, self.deadline = None, math.inf  # while it is blocked
        self.is_interruptible = False
        self.greenlet = None


class Process:
    """What the scheduler needs of a rank."""

    main = signal = None
    is_dead = False
    frozen_until = 0.0


class Scheduler:
    """Time passes only when no task can run. Left alone, a task runs until it blocks."""

    def __init__(self, schedule, inject):
        self.schedule, self._inject = schedule, inject
        self.now, self.steps = 0.0, 0
        self.tasks, self.current = [], None
        self.timers = []  # (when, what)
        self.is_exposed = False  # the schedule has a say
        self.is_over = False
        self._hub = getcurrent()

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.block(bool, seconds)

    def spawn(self, process, name, run):
        def body():
            try:
                run()
            finally:
                self.tasks.remove(task)

        task = Task(process, name)
        task.greenlet = greenlet(body, self._hub)
        self.tasks.append(task)
        return task

    def step(self, *, is_users=False):
        """Where another task may run, a fault may strike, and a signal's handler may raise."""
        if self.is_over:
            raise GreenletExit
        task = self.current
        if self.is_exposed:
            self.steps += 1
            if self.steps > MOST_STEPS:
                self.violate("a loop without end")
            if fault := self.schedule.fault(self, is_users):
                self._inject(*fault)
            if self.schedule.preempts(self) or not self._may_run(task.process):
                self._hub.switch(True)
        self._deliver(task)

    def block(self, ready, seconds=math.inf, *, is_interruptible=True):
        """Wait until ``ready()``, and return it."""
        if self.is_over:
            raise GreenletExit
        task, deadline = self.current, self.now + seconds
        while not (result := ready()) and self.now < deadline:
            task.ready, task.deadline, task.is_interruptible = ready, deadline, is_interruptible
            self._hub.switch()
            if is_interruptible:
                self._deliver(task)
        return result

    def violate(self, text):
        """From a task, whose own handlers must not see it."""
        self._hub.throw(Violation(text))

    def runnable(self):
        now = self.now
        return [
            task
            for task in self.tasks
            if not task.process.is_dead
            and task.process.frozen_until <= now
            and (
                task.ready is None
                or task.deadline <= now
                or task.ready()
                or (task.process.signal and task.is_interruptible and task is task.process.main)
            )
        ]

    def _may_run(self, process):
        return not process.is_dead and process.frozen_until <= self.now

    def _deliver(self, task):
        process = task.process
        if process.signal and task is process.main:
            error, process.signal = process.signal, None
            mark_with_signal(error, signal.SIGUSR1)
            raise error

    def run(self):
        """Until no task is left that will ever run."""
        is_preempted = False
        try:
            while True:
                if not (found := self.runnable()):
                    if not self._advance():
                        return
                    continue
                if is_preempted and len(found) > 1 and self.current in found:
                    found.remove(self.current)
                task = self.current = self.schedule.choose(self, found, is_preempted)
                task.ready = None
                is_preempted = task.greenlet.switch() is True
        finally:
            self.is_over = True
            self.left = [task for task in self.tasks if not task.process.is_dead]
            for task in list(self.tasks):
                self.current = task
                try:
                    task.greenlet.throw()
                except Exception:
                    continue  # it only unwinds

    def _advance(self):
        live = (task for task in self.tasks if not task.process.is_dead)
        moments = [
            max(task.deadline if task.ready else 0, task.process.frozen_until) for task in live
        ]
        soonest = min([*moments, *(when for when, _ in self.timers)], default=math.inf)
        if soonest > LONGEST:
            return False
        self.now = soonest
        for timer in [each for each in self.timers if each[0] <= soonest]:
            self.timers.remove(timer)
            timer[1]()
        return True


class Event:
    def __init__(self, scheduler):
        self._scheduler, self._is_set = scheduler, False

    def set(self):
        self._is_set = True

    def is_set(self):
        return self._is_set

    def wait(self, timeout):
        self._scheduler.step()
        return self._scheduler.block(self.is_set, timeout)


class Lock:
    def __init__(self, scheduler):
        self._scheduler, self._holders = scheduler, []

    def __enter__(self):
        task = self._scheduler.current
        if self._holders and self._holders[0] is not task:
            self._scheduler.block(lambda: not self._holders)
        self._holders.append(task)

    def __exit__(self, *_):
        self._holders.pop()
