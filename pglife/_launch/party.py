"""What every rank does to meet: tries, with backoff, until there is a roster."""

import abc
import contextlib
import json
import logging
import os
import socket
import time
from collections.abc import Sequence
from typing import Any, NoReturn

import attrs
import tenacity

from pglife._errors import RendezvousError
from pglife._launch import boards, network, roster
from pglife._launch.placement import Placement, is_loopback
from pglife._launch.roster import DOOR, Door, Member, to_json
from pglife._store import choice, wire
from pglife._store.client import Store
from pglife._store.connection import Address, StoreLost, show_address
from pglife._store.server import Server, listen
from pglife._text import duration, name_ranks, one_line, printable

logger = logging.getLogger("pglife")

_ANSWER = 2.0  # seconds that one try gives the other end
_LINGER = 1.5  # seconds that rank 0 keeps a failed meeting's store up, for the others to read why


@attrs.frozen
class Session:
    """A job that has met. ``resources`` closes its sockets, the store's server last."""

    placement: Placement
    store: Store
    server: Server | None
    listener: socket.socket
    door: Door
    members: tuple[Member, ...]
    resources: contextlib.ExitStack

    def keys(self) -> list[str]:
        door = self.door
        return [DOOR, door.result, door.readers, *map(door.slot, range(door.size))]

    def abandon(self, deadline: float) -> None:
        """Close it unused. A rank that found the store gone would wait for a new meeting."""
        with self.resources, contextlib.suppress(StoreLost):
            if self.placement.rank == 0:
                await_readers(self.store, self.door, self.door.size, deadline)


class NotYet(Exception):
    """Something that may heal by itself, with the ranks that it keeps away."""

    def __init__(self, problem: str, ranks: Sequence[int] = (0,)) -> None:
        super().__init__(problem)
        self.ranks = ranks


class Party(abc.ABC):
    """One rank's side of one meeting."""

    def __init__(
        self,
        placement: Placement,
        board: boards.Board | None,
        timeout: float,
        deadline: float,
        holding: roster.Holding,
    ) -> None:
        self.placement, self.board = placement, board
        self.timeout, self.deadline = timeout, deadline
        self.began = time.monotonic()
        self.next_log = min(10.0, timeout / 2)
        self.me = Member(
            rank=placement.rank,
            host=socket.gethostname(),
            machine=network.machine_id(),
            pid=os.getpid(),
            ticket=os.urandom(8).hex(),
            node=placement.node,
            local_rank=placement.local_rank,
            is_narrow=placement.one_host,
            **attrs.asdict(holding),
        )
        self.where = (
            show_address((placement.host, placement.port))
            if placement.host and placement.port
            else one_line(placement.file or "a port of rank 0's choice")
        )

    @abc.abstractmethod
    def _reach_door(self, resources: contextlib.ExitStack) -> tuple[Server | None, Store, Door]:
        """Raises ``NotYet`` to be tried again, once ``resources`` has been closed."""

    @abc.abstractmethod
    def _join(self, store: Store, door: Door) -> dict[str, Any]:
        """The meeting's result: the roster, or an error."""

    def run(self) -> Session:
        backoff = tenacity.wait_exponential(multiplier=0.002, max=0.25)
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(NotYet),
            stop=lambda _: time.monotonic() >= self.deadline,
            wait=backoff + tenacity.wait_random(0, 0.002),
            reraise=True,
        )
        with contextlib.ExitStack() as cleanup:
            listener = cleanup.enter_context(listen(self._bound_host(), 0))
            self.me = attrs.evolve(self.me, lifeline=listener.getsockname()[1])
            try:
                session = retrying(self._try, listener)
            except NotYet as problem:
                report = self._late(str(problem))
                raise RendezvousError(report, address=self.where, ranks=problem.ranks) from None
            session.resources.push(cleanup.pop_all())
            return session

    def _try(self, listener: socket.socket) -> Session:
        with contextlib.ExitStack() as resources:
            try:
                server, store, door = self._reach_door(resources)
                result = self._join(store, door)
                self._conclude(store, door, result)
            except (NotYet, StoreLost) as error:
                lost = NotYet(f"the store of rank 0 stopped working: {error}")
                problem = error if isinstance(error, NotYet) else lost
                self._log(str(problem))
                raise problem from None
            members = roster.members_of(result)
            return Session(
                self.placement, store, server, listener, door, members, resources.pop_all()
            )

    def _conclude(self, store: Store, door: Door, result: dict[str, Any]) -> None:
        if not result:
            raise NotYet("rank 0 has not opened a new meeting")
        with contextlib.suppress(StoreLost):
            self._ask(store, wire.add(door.readers))
        if "members" in result:
            return
        if self.me.rank == 0:
            # After a conflict, more ranks of the clashing host are likely on their way.
            came = door.size + 1 if result["conflict"] else door.size - len(result["ranks"])
            with contextlib.suppress(StoreLost):
                await_readers(store, door, came, time.monotonic() + _LINGER)
        raise RendezvousError(printable(result["error"]), address=self.where, ranks=result["ranks"])

    def _conflict(self, store: Store, door: Door, problem: str, spoil: bool = True) -> NoReturn:
        """Raise, and fail the meeting too if it is still open. A running job is left alone."""
        report = f"the ranks cannot meet at {self.where}: {problem}."
        error = {"error": report, "ranks": [self.me.rank], "conflict": True}
        spoilt = spoil and self._decide(store, door, error) == error
        # A launcher's store keeps the doors of dead attempts; only a live one finds a reader.
        if self.placement.server != "pglife" and not (spoilt and store.wait(door.readers, 1)):
            raise NotYet(problem, [self.me.rank])
        raise RendezvousError(report, address=self.where, ranks=[self.me.rank])

    def _claimed_twice(self, holder: Member) -> str:
        return (
            f"rank {holder.rank} is claimed twice, on {holder} and on {self.me}. Give each process "
            "a rank of its own or, if these are two jobs, each its own MASTER_PORT or PGLIFE_JOB_ID"
        )

    def _refuse(self, problem: str, ranks: Sequence[int]) -> NoReturn:
        report = f"the ranks cannot meet at {self.where}: {problem}. Choose another MASTER_PORT."
        raise RendezvousError(report, address=self.where, ranks=ranks)

    def _is_other_job(self, door: Door) -> bool:
        if door.job != self.placement.job:
            return True
        family = self.placement.family
        if self.me.rank == 0 and door.keeper.machine == self.me.machine:
            return family != door.family
        local = door.keeper.machine == self.me.machine
        return local and family is not None and family not in (door.family, door.keeper.pid)

    def _give_up(self, store: Store, door: Door, missing: list[int]) -> dict[str, Any]:
        report = self._late(
            f"{name_ranks(missing)} of {door.size} did not come. Check that every rank was "
            "started, and with this address and size"
        )
        return self._decide(store, door, {"error": report, "ranks": missing, "conflict": False})

    def _decide(self, store: Store, door: Door, result: dict[str, Any]) -> dict[str, Any]:
        return dict(json.loads(self._ask(store, wire.claim(door.result, to_json(result)))))

    def _missing(self, store: Store, door: Door, came: dict[int, Member]) -> list[int]:
        """Adds new arrivals to ``came``, and returns the rest."""
        ranks = [rank for rank in range(door.size) if rank not in came]
        slots = store.call(*(wire.peek(door.slot(rank)) for rank in ranks), within=self._patience())
        came.update((r, Member(**json.loads(s))) for r, s in zip(ranks, slots, strict=True) if s)
        return [rank for rank in ranks if rank not in came]

    def _knock(
        self, address: Address, resources: contextlib.ExitStack, within: float = _ANSWER
    ) -> tuple[Store, Door | None]:
        host, port = address
        problem = f"the name {one_line(host)} does not resolve"
        for numeric in network.resolve(host, max(0.2, self.deadline - time.monotonic())):
            store = resources.enter_context(contextlib.closing(choice.client((numeric, port))))
            try:
                data = store.ask(wire.peek(DOOR), min(within, self._patience()))
                return store, Door.decode(data) if data else None
            except (StoreLost, ValueError) as error:
                problem = f"no store answers there ({error})"
        keeper = "rank 0" if self.placement.server != "launcher" else "the launcher of rank 0"
        raise NotYet(f"{problem}. Check that {keeper} was started, and at this address")

    def _advertised(self) -> list[Address]:
        host, port = self.placement.host, self.placement.port
        return [(host, port)] if host and port else []

    def _bound_host(self) -> str:
        host = self.placement.host or ""
        literal = is_loopback(host) and host.lower() != "localhost"
        return "" if not self.placement.one_host else host if literal else "127.0.0.1"

    def _seen_by(self, store: Store) -> Member:
        address, store_address = store.route()
        reached = self._bound_host() or address
        return attrs.evolve(self.me, address=reached, store_address=store_address)

    def _ask(self, store: Store, request: wire.Request) -> Any:
        return store.ask(request, self._patience())

    def _patience(self) -> float:
        return max(0.25, min(_ANSWER, self.deadline - time.monotonic()))

    def _late(self, problem: str) -> str:
        return f"the ranks did not meet at {self.where} within {duration(self.timeout)}: {problem}."

    def _log(self, problem: str) -> None:
        waited = time.monotonic() - self.began
        if waited >= self.next_log:
            self.next_log = waited + min(2 * self.next_log, 60)
            message = "pglife: rank %d has waited %s at %s: %s."
            logger.warning(message, self.me.rank, duration(waited), self.where, problem)


def await_readers(store: Store, door: Door, count: int, deadline: float) -> None:
    while store.ask(wire.add(door.readers, 0), _ANSWER) < count and time.monotonic() < deadline:
        time.sleep(0.005)
