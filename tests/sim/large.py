"""The real meeting, protocol and watcher at thousands of ranks, with what they send counted.

Unlike the rest of the simulator it follows one schedule, in which no step looks at every rank. The
store serves one request at a time, ranks take no time to compute, and there are no groups.
"""

import collections
import contextlib
import heapq
import itertools
import math
import types
from unittest import mock

import attrs
from greenlet import greenlet

from pglife._core import keys, life, ops
from pglife._core.job import Job
from pglife._core.loop import Loop
from pglife._core.scope import Plan
from pglife._diagnostics.calls import Call
from pglife._diagnostics.rank_snapshot import COLLECTIVE, Activity, Need, OpenStage, Snapshot
from pglife._errors import StageError
from pglife._monitor import watcher
from pglife._monitor.console import Console
from pglife._rendezvous import follower, leader, rendezvous, summaries
from pglife._rendezvous.placement import Placement
from pglife._rendezvous.roster import LocalFacts
from pglife._store import wire
from pglife._store.client import slack_for
from pglife._text import pack_ranks
from pglife._timing import timing
from tests.sim.store import Server

GPUS = 8  # and so ranks, on each host
HOP = 1e-4  # seconds on the network
TIMEOUT = 1800.0


class Clock:
    """Runs each task until it waits."""

    def __init__(self):
        self.now, self._hub = 0.0, greenlet.getcurrent()
        self._due, self._numbers = [], itertools.count()

    process_time = thread_time = float

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.wait([], seconds)

    def spawn(self, task):
        heapq.heappush(self._due, (self.now, next(self._numbers), [greenlet(task, self._hub)]))

    def wait(self, waiters, seconds, *more):
        """Until one of these lists is rung."""
        ticket = [greenlet.getcurrent()]
        for each in more:  # which are one rank's, and are seldom rung
            each[:] = [*filter(None, each), ticket]
        waiters.append(ticket)
        if seconds < math.inf:
            heapq.heappush(self._due, (self.now + max(seconds, 1e-9), next(self._numbers), ticket))
        self._hub.switch()

    def ring(self, waiters, after=0.0):
        for ticket in filter(None, waiters):
            heapq.heappush(self._due, (self.now + after, next(self._numbers), ticket))
        waiters.clear()

    def run(self, is_over):
        limit = self.now + 2 * TIMEOUT
        while not is_over():
            moment, _, ticket = heapq.heappop(self._due)
            assert moment < limit, "a wait without a bound"
            if ticket:
                self.now = max(self.now, moment)
                ticket.pop().switch()


@attrs.define
class Traffic:
    """Of one rank."""

    requests: int = 0
    size: int = 0  # bytes, both ways
    messages: int = 0  # over links


@attrs.frozen
class Cost:
    seconds: float
    ranks: list  # each one's traffic
    largest: int  # the bytes of a value

    def mean(self, name):
        return sum(getattr(each, name) for each in self.ranks) / len(self.ranks)

    def most(self, name):
        return max(getattr(each, name) for each in self.ranks)


class Rank:
    """Its store, links, threads and groups, as the core takes them, and its watcher's sampler."""

    is_spoilt, slack = False, 0.0
    reusable_key = fault = mark = await_background = tear_down = drain = is_coalescing = lambda _: (
        None
    )
    await_queued = lambda _: None  # noqa: E731
    shortage = remedy_for = lambda *_: ""
    set_up = close = abort = tidy = lambda *_, **__: None
    await_abort = lambda *_: True  # noqa: E731
    unsettled = lambda *_: []  # noqa: E731
    stalls = types.SimpleNamespace(look=lambda *_: False)
    traffic = types.SimpleNamespace(launches={})

    def __init__(self, cluster, rank):
        self.cluster, self.clock, self.rank = cluster, cluster.clock, rank
        self.sent, self.blocked_in = Traffic(), None
        self._woken, self._mail, self._latest = [], [], {}

    def call(self, *requests, within=math.inf):
        cluster, clock = self.cluster, self.clock
        ended = cluster.serve(len(requests))
        replies = cluster.server.run(requests)
        self.sent.requests += len(requests)
        for op, reply in zip(requests, replies, strict=True):
            self.sent.size += (
                len(wire.encode(op).data) + 8 + len(reply if type(reply) is bytes else "")
            )
            for key in op.arguments[0] if op.name == "put_all" else op.arguments[:1]:
                if (value := cluster.server.data.get(key)) is not None:
                    cluster.largest = max(cluster.largest, len(value))
                    clock.ring(cluster.waiters.pop(key, []), ended - clock.now)
        assert ended - clock.now < within + self.slack, "the store would seem to be frozen"
        clock.sleep(ended - clock.now)
        return replies

    def ask(self, op, within=math.inf):
        return self.call(op, within=within)[0]

    def route(self):
        return "10.0.0.2", "10.0.0.1"

    def watch(self, key, stop=bool):
        self.cluster.serve(1)
        self.sent.requests += 1
        self.sent.size += len(wire.wait(key).data) + 1
        return Watch(self, key, lambda: key in self.cluster.server.data, stop)

    def watch_for_ring(self, key, stop):
        puts = self.cluster.server.puts
        watch = attrs.evolve(self.watch(key, stop), has_come=lambda: puts[key] > seen)
        seen = puts[key]
        self.call(ops.delete(key), ops.ping())
        return watch

    def await_any(self, watches, within):
        deadline, waiters = self.clock.now + within, self.cluster.waiters
        while not any(w.has_come() or w.stop() for w in watches) and self.clock.now < deadline:
            *own, last = (waiters[each.key] for each in watches)
            self.clock.wait(last, deadline - self.clock.now, self._woken, *own)

    def wait(self, key, within, stop=bool, patience=1.0):
        if self.watch(key, stop).arrived(within):
            return self.ask(ops.peek(key), patience) or b""
        return None

    def wake(self):
        self.clock.ring(self._woken)

    def send(self, rank, topic, message, stop):
        self.sent.messages += 1
        other = self.cluster.ranks[rank]
        other._latest[self.rank, topic] = message
        self.clock.ring(other._mail, HOP)

    @property
    def links(self):
        return types.SimpleNamespace(
            send=self.send,
            latest=lambda *key: self._latest.get(key, ""),
            wait=lambda within: self.clock.wait(self._mail, within),
            wake=lambda: self.clock.ring(self._mail),
        )

    def current(self):
        return id(greenlet.getcurrent())

    def event(self):
        return Event(self.clock)

    def lock(self):
        return contextlib.nullcontext()

    def undisturbed(self, call):
        return call()

    def glance(self):
        is_blocked = bool(self.blocked_in)
        wait = types.SimpleNamespace(
            is_blocked=is_blocked, began=self.began if is_blocked else None
        )
        scopes = self.job.scopes
        return types.SimpleNamespace(mark=self.blocked_in, scopes=scopes, thread=0, wait=wait)

    def snapshot(self, detail, answers, still):
        scopes, op = self.job.scopes, self.blocked_in or ""
        group, ranks = f"{scopes[-1].key}/0/1/cuda", pack_ranks(range(self.job.size))
        need = Need(owner=group, counter=COLLECTIVE, number=16, ranks=ranks, op=op)
        call = Call(owner=group, number=16, ranks=ranks, op=op, is_pending=True)
        waiting = {
            "activity": Activity.WAITING,
            "blocked": True,
            "needs": (need,),
            "pending": (need,),
        }
        return Snapshot(
            rank=self.rank,
            answers=answers,
            detail=detail,
            stages=tuple(OpenStage(key=s.key, name=s.plan.name, age=still) for s in scopes),
            doing=op,
            place=f"train.py:{len(op)}",
            still=still,
            mark=f"{op}{self.rank}",
            progress={group: {COLLECTIVE: 16}},
            **({**waiting, "calls": (call,)} if op else {}),
        )

    def meet(self):
        size = len(self.cluster.ranks)
        place = Placement(source="torchrun", rank=self.rank, size=size, local_rank=self.rank % GPUS)
        place = attrs.evolve(place, host="10.0.0.1", port=29500, server="launcher")
        host = f"node{self.rank // GPUS:05}"
        gpus = LocalFacts(gpus=[f"GPU-{host}-{index:026}" for index in range(GPUS)])
        role = follower.Follower if self.rank else leader.Leader
        meeting = role(place, None, TIMEOUT, TIMEOUT, gpus)
        meeting.me = attrs.evolve(meeting.me, host=host, machine=host)
        self.clock.sleep(0.01 * bool(self.rank))
        self.cluster.knocking, self.slack = self, slack_for(size)
        _, _, invitation = meeting._get_invitation(contextlib.ExitStack())
        self.job = Job(
            key=invitation.key,
            rank=self.rank,
            members=meeting.meet_in(self, invitation),
            grace=30,
            store=self,
            links=self.links,
            clock=self.clock,
            threads=self,
            symptom_of=lambda error: None,
        )
        life.enter(self.job, self._scope(keys.world(invitation.key), "world", TIMEOUT))
        watcher.Watcher(self.job, self, self, None, lambda report: None, Console(self.job, ""))
        while self.clock.now < self.cluster.free_at + 3 * HOP:  # the watchers' first look counts
            self.clock.sleep(self.cluster.free_at + 4 * HOP - self.clock.now)

    def _scope(self, key, name, timeout):
        ranks = range(self.job.size)
        plan = Plan(key=key, name=name, request=name, ranks=ranks, members=ranks, timeout=timeout)
        return life.new_scope(self.job, plan, self)

    def stage(self, body=lambda rank: None, timeout=TIMEOUT):
        """Gives what it has raised."""
        life.enter(self.job, scope := self._scope(self.job.scopes[0].next_key(), "train", timeout))
        try:
            try:
                body(self)
            except (StageError, OSError) as error:
                life.leave(self.job, scope, error)
                raise
            life.leave(self.job, scope, None)
        except (StageError, OSError) as error:
            return type(error), getattr(error, "ranks", None), len(str(error).splitlines())
        return None

    def block(self, op):
        self.blocked_in, self.began = op, self.clock.now
        self.job.scopes[-1].failed.wait(TIMEOUT)
        self.blocked_in = None
        self.job.check()


@attrs.frozen
class Watch(contextlib.AbstractContextManager):
    store: Rank
    key: str
    has_come: object
    stop: object
    close = __exit__ = lambda *_: None

    def arrived(self, within):
        self.store.await_any([self], within)
        return self.has_come()


class Event:
    def __init__(self, clock):
        self._clock, self._waiters, self._is_set = clock, [], False

    def set(self):
        self._is_set = True
        self._clock.ring(self._waiters)

    def is_set(self):
        return self._is_set

    def wait(self, timeout):
        if not self._is_set:
            self._clock.wait(self._waiters, timeout)
        return self._is_set


class Cluster(contextlib.ExitStack):
    """Each of its public methods runs one thing on every rank, and gives the ``Cost``."""

    def __init__(self, size, seconds_a_request):
        super().__init__()
        self.clock, self.server, self._service = Clock(), Server(), seconds_a_request
        self.waiters, self.free_at, self.largest = collections.defaultdict(list), 0.0, 0
        self.ranks = [Rank(self, rank) for rank in range(size)]

        def thread(name, task, **_):
            return self.clock.spawn(task)

        for owner, name, value in [
            *(
                (each, "time", self.clock)
                for each in (rendezvous, leader, follower, summaries, watcher)
            ),
            (rendezvous.clients, "client", lambda address: self.knocking),
            (rendezvous.network, "resolve", lambda host, within: [host]),
            (rendezvous.network, "machine_id", str),
            (watcher, "Thread", thread),
            # A tick sends nothing, and takes real time.
            (timing, "watcher_tick", max(0.2, size / 4000)),
        ]:
            self.enter_context(mock.patch.object(owner, name, value))

    def serve(self, count):
        """Gives the time at which the replies arrive."""
        self.free_at = max(self.free_at, self.clock.now + HOP) + count * self._service
        return self.free_at + HOP

    def _on_all(self, task):
        began, self.largest, self.results = self.clock.now, 0, {}
        for each in self.ranks:
            each.sent = Traffic()
            self.clock.spawn(lambda each=each: self.results.update({each.rank: task(each)}))
        self.clock.run(lambda: len(self.results) == len(self.ranks))
        return Cost(self.clock.now - began, [each.sent for each in self.ranks], self.largest)

    def meeting(self):
        return self._on_all(Rank.meet)

    def stage(self):
        return self._on_all(Rank.stage)

    def step(self):
        """One of a loop that has begun."""

        def advance(rank):
            scope = rank.job.scopes[0]
            return (scope.loops[0] if scope.loops else Loop(rank.job, scope)).advance()

        self._on_all(advance)
        cost = self._on_all(advance)
        for each in self.ranks:
            each.job.scopes[0].loops.clear()
        return cost

    def failure(self):
        """A stage in which the last rank raises, while the others wait for it."""

        def body(rank):
            if rank is self.ranks[-1]:
                raise OSError
            rank.block("all_reduce")

        return self._on_all(lambda rank: rank.stage(body))

    def deadlock(self):
        """A stage in which the last rank makes another call than the others."""

        def body(rank):
            rank.block("barrier" if rank is self.ranks[-1] else "all_reduce")

        return self._on_all(lambda rank: rank.stage(body))

    def timeout(self):
        """A stage at whose exit the others wait a minute for the last rank."""

        def body(rank):
            if rank is self.ranks[-1]:
                rank.job.scopes[-1].failed.wait(TIMEOUT)

        return self._on_all(lambda rank: rank.stage(body, 60))
