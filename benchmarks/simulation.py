"""The real control protocol against a real TCPStore, with a thread for each rank and no groups.

Each rank has its watcher, which carries failures, but does not look for deadlock: with all ranks
in one process, each look would walk the stacks of every other rank. For the same reason waits do
not wake up to look around: thousands of threads that did would only fight for the one GIL.
"""

import contextlib
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from pglife._control import failure, meeting, verdict, watcher
from pglife._control.job import Job, Scope
from pglife._control.observer import Observer
from pglife._errors import StageError
from pglife._launch.party import Session
from pglife._launch.placement import Placement
from pglife._launch.roster import Door, Member
from pglife._store import wire
from pglife._store.client import Store
from pglife._store.connection import Connection
from pglife._store.server import Server
from pglife._torch.traffic import Traffic

PATIENCE = 120.0


class Listener(watcher.Watcher):
    def _look(self) -> None:
        pass


class Simulation:
    def __init__(self, size: int) -> None:
        self.size, self._server = size, Server("127.0.0.1", 0)
        self._unused, self._patches = socket.socket(), contextlib.ExitStack()
        for module in (meeting, watcher):
            self._patches.enter_context(mock.patch.object(module, "_TICK", PATIENCE))
        self._patches.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(1)
        members = tuple(
            Member(rank=r, host="h", machine="m", pid=r, ticket="") for r in range(size)
        )
        door = Door(key="pglife/simulated", size=size, job=None, family=None, keeper=members[0])
        self.ranks, self.jobs, self._watchers = tuple(range(size)), [], []
        for rank in self.ranks:
            placement, store = (
                Placement(source="", rank=rank, size=size),
                Store(self._server.address),
            )
            store.call(wire.ping())
            session = Session(
                placement, store, None, self._unused, door, members, contextlib.ExitStack()
            )
            self.jobs.append(job := Job(session, PATIENCE))
            job.push(self._scope(f"{door.key}/world"))
            self._watchers.append(Listener(job, Observer(job, Traffic(job.check, PATIENCE))))

    def close(self) -> None:
        for each in self._watchers:
            each.stop()
        self._patches.close()
        for job in self.jobs:
            job.store.close()
        self._server.close()
        self._unused.close()

    def _scope(self, key: str) -> Scope:
        return Scope(key=key, name="stage", ranks=self.ranks, members=self.ranks, timeout=PATIENCE)

    def _on_every_rank(self, task: Callable[[Job], None]) -> None:
        threads = [threading.Thread(target=task, args=(job,)) for job in self.jobs]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(10 * PATIENCE)

    @contextlib.contextmanager
    def _stage(self, job: Job) -> Iterator[Scope]:
        root = job.scopes[0]
        job.push(scope := self._scope(verdict.next_key(root)))
        try:
            verdict.enter(job, root, scope, "stage('stage')")
            yield scope
            verdict.vote(job, scope)
        except StageError:
            verdict.acknowledge(job, scope, retry=False, within=PATIENCE)
        verdict.leave(job, root, scope, settled=True, shared=[])

    def stages(self, count: int) -> tuple[float, float]:
        """Seconds for each stage, and store requests for each rank and stage."""
        requests, send = [], Connection.send

        def counted(connection: Connection, *batch: wire.Request, **options: Any) -> None:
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
                    job.fail(scope, failure.raised(OSError(), scope.name, 0, "h"))
                if scope.failed.wait(PATIENCE):
                    moments.append(time.monotonic())
                counted.wait(PATIENCE)
                job.check()

        self._on_every_rank(run)
        assert len(moments) == self.size + 1, "a rank never learnt of the failure"
        return max(moments) - moments[0]

    def keys(self) -> int:
        return int(self.jobs[0].store.ask(wire.count_keys()))
