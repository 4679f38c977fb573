"""The real control protocol against a real TCPStore, with a thread for each rank and no groups.

Each rank has its watcher, which carries failures, but does not look for deadlock: with all ranks
in one process, each look would walk the stacks of every other rank. For the same reason waits do
not wake up to look around: thousands of threads that did would only fight for the one GIL.
"""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from pglife._core import life, ops
from pglife._core.job import Job
from pglife._core.scope import Plan, Scope
from pglife._diagnostics import failure
from pglife._errors import StageError
from pglife._monitor import watcher
from pglife._monitor.launcher import Launcher
from pglife._monitor.sampler import Sampler
from pglife._runtime.owned import OwnedGroups
from pglife._runtime.system import RealThreads
from pglife._store.client import Store
from pglife._store.connection import Connection
from pglife._store.server import Server
from pglife._torch.traffic import Traffic

PATIENCE = 120.0


class Listener(watcher.Watcher):
    def _look(self) -> None:
        pass


class NoGroups(OwnedGroups):
    def set_up(self, scope: Scope, /, *, reuse: bool) -> None:
        pass

    def release_wrappers(self) -> None:
        pass


class Simulation:
    def __init__(self, size: int) -> None:
        self.size, self._server = size, Server("127.0.0.1", 0)
        self._patches = contextlib.ExitStack()
        self._patches.enter_context(mock.patch.object(watcher, "_TICK", PATIENCE))
        self._patches.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(1)
        self.ranks, self.jobs, self._watchers = tuple(range(size)), [], []
        for rank in self.ranks:
            store = Store(self._server.address)
            store.call(ops.ping())
            job = Job(
                key="pglife/simulated",
                rank=rank,
                members=self.ranks,
                grace=PATIENCE,
                store=store,
                clock=time,
                threads=RealThreads(),
                symptom_of=lambda error: None,
            )
            self.jobs.append(job)
            job.push(self._scope(job, f"{job.key}/world"))
            sampler = Sampler(job, Traffic(job.check, PATIENCE), str)
            self._watchers.append(Listener(job, store, sampler, Launcher(job, "")))

    def close(self) -> None:
        for each in self._watchers:
            each.stop()
        self._patches.close()
        for job in self.jobs:
            job.store.close()
        self._server.close()

    def _scope(self, job: Job, key: str) -> Scope:
        ranks = {"ranks": self.ranks, "members": self.ranks}
        plan = Plan(key=key, name="stage", request="stage('stage')", timeout=PATIENCE, **ranks)
        return life.new_scope(job, plan, NoGroups(job, ()))

    def _on_every_rank(self, task: Callable[[Job], None]) -> None:
        threads = [threading.Thread(target=task, args=(job,)) for job in self.jobs]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(10 * PATIENCE)

    @contextlib.contextmanager
    def _stage(self, job: Job) -> Iterator[Scope]:
        life.enter(job, scope := self._scope(job, job.scopes[0].next_key()))
        yield scope
        with contextlib.suppress(StageError):
            life.leave(job, scope, None)

    def stages(self, count: int) -> tuple[float, float]:
        """Seconds for each stage, and store requests for each rank and stage."""
        requests, send = [], Connection.send

        def counted(connection: Connection, *batch: Any, **options: Any) -> None:
            requests.append(len(batch))
            send(connection, *batch, **options)

        def run(job: Job) -> None:
            for _ in range(count):
                with self._stage(job):
                    pass

        with mock.patch.object(Connection, "send", counted):
            began = time.monotonic()
            self._on_every_rank(run)
        return (time.monotonic() - began) / count, sum(requests) / count / self.size

    def spread(self) -> float:
        """Seconds from one rank's failure until the last rank knows."""
        inside, counted = threading.Barrier(self.size), threading.Barrier(self.size)
        moments: list[float] = []

        def run(job: Job) -> None:
            with self._stage(job) as scope:
                inside.wait(PATIENCE)
                if job.rank == 0:
                    time.sleep(self.size / 1000)  # by when the other threads have left the barrier
                    moments.append(time.monotonic())
                    job.fail(scope, failure.raised(OSError(), scope.plan.name, 0, "h"))
                if scope.failed.wait(PATIENCE):
                    moments.append(time.monotonic())
                counted.wait(PATIENCE)

        self._on_every_rank(run)
        assert len(moments) == self.size + 1, "a rank never learnt of the failure"
        return max(moments) - moments[0]

    def keys(self) -> int:
        return int(self.jobs[0].store.ask(ops.count_keys()))
