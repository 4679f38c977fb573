"""What happens in one run. Each schedule prints as a seed, from which ``parse`` makes it again."""

import random

SIGNALS = "ctrl-c", "handler-raises", "handler-exits"
FAULTS = "kill", "freeze", *SIGNALS
KINDS = "raise", "lose-store", *FAULTS


def faults_at(scheduler, size, is_users):
    own = [("raise", scheduler.current.process.rank)] * is_users
    return [*own, ("lose-store", 0), *((kind, rank) for kind in FAULTS for rank in range(size))]


class Listed:
    """The default order, but for a few pre-emptions and a fault, each at its step."""

    def __init__(self, switches=(), fault=None, size=None, *, branches=False):
        """After its last pre-emption it notes other ``branches``, and with ``size`` the faults."""
        self.switches, self._fault, self._size = dict(switches), fault, size
        self._branches = branches
        self._last = max(self.switches, default=0)
        self.other_switches, self.other_faults = [], []
        self.has_launcher = bool(fault) and fault[1] == "lose-store"

    def __str__(self):
        switches = (f"{step}:{index}" for step, index in self.switches.items())
        return (
            ",".join([*switches, *([":".join(map(str, self._fault))] if self._fault else [])])
            or "-"
        )

    def fault(self, scheduler, is_users):
        if self._size and scheduler.steps > self._last:
            found = faults_at(scheduler, self._size, is_users)
            self.other_faults += [(scheduler.steps, *each) for each in found]
        return self._fault and self._fault[0] == scheduler.steps and self._fault[1:]

    def preempts(self, scheduler):
        if self._branches and scheduler.steps > self._last:
            others = sum(task is not scheduler.current for task in scheduler.runnable())
            self.other_switches += [(scheduler.steps, index) for index in range(others)]
        return scheduler.steps in self.switches

    def choose(self, scheduler, tasks, is_preempted):
        return tasks[self.switches.get(scheduler.steps, 0) % len(tasks) if is_preempted else 0]


class Seeded:
    """Any number of pre-emptions, and a fault in most runs."""

    def __init__(self, seed, size):
        self._seed, self._size, self._random = seed, size, random.Random(seed)
        self._rate = self._random.choice([0.02, 0.1, 0.5])
        self._at = self._random.randrange(1, self._random.choice([20, 50, 100]) * size)
        self.has_launcher = self._random.random() < 0.5

    def __str__(self):
        return f"s{self._seed}"

    def fault(self, scheduler, is_users):
        if scheduler.steps != self._at:
            return None
        found = faults_at(scheduler, self._size, is_users)
        return self._random.choice([e for e in found if self.has_launcher or e[0] != "lose-store"])

    def preempts(self, scheduler):
        return self._random.random() < self._rate

    def choose(self, scheduler, tasks, is_preempted):
        return self._random.choice(tasks)


def parse(text, size):
    if text.startswith("s"):
        return Seeded(int(text[1:]), size)
    items = [item.split(":") for item in text.split(",") if item != "-"]
    faults = ((int(each[0]), each[1], int(each[2])) for each in items if len(each) == 3)
    return Listed([map(int, each) for each in items if len(each) == 2], next(faults, None))
