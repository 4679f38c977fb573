"""How ranks meet.

Rank 0 opens a door in the store, which names a prefix never used before. Every rank claims its
slot there, and rank 0 writes the roster. A store can outlive a world, so a door may be stale: a
rank trusts only a roster that holds its own ticket, and moves on when the door changes.
"""

import contextlib
import errno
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
from pglife._store import wire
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


def meet(
    placement: Placement,
    timeout: float,
    *,
    gpus: Sequence[str] = (),
    worlds: int = 0,
    board: boards.Board | None = None,
) -> Session:
    """Blocks until every rank has come, for ``timeout`` seconds at most."""
    deadline = time.monotonic() + timeout
    board = board or boards.board_for(placement)
    session = _Meeting(placement, board, timeout, deadline, gpus, worlds).run()
    if placement.one_host or not roster.on_one_host(session.members):
        return session
    # Only now is it known that loopback is enough, so meet again there.
    with session.resources, contextlib.suppress(StoreLost):
        if placement.rank == 0:
            _await_readers(session.store, session.door, placement.size, deadline)
    host = "127.0.0.1" if placement.server == "pglife" else placement.host
    narrow = attrs.evolve(placement, one_host=True, host=host)
    return _Meeting(narrow, board, timeout, max(deadline, time.monotonic() + 1), gpus, worlds).run()


class _NotYet(Exception):
    """Something that may heal by itself, with the ranks that it keeps away."""

    def __init__(self, problem: str, ranks: Sequence[int] = (0,)) -> None:
        super().__init__(problem)
        self.ranks = ranks


class _Meeting:
    def __init__(
        self,
        placement: Placement,
        board: boards.Board | None,
        timeout: float,
        deadline: float,
        gpus: Sequence[str],
        worlds: int,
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
            gpus=gpus,
            worlds=worlds,
        )
        self.where = (
            show_address((placement.host, placement.port))
            if placement.host and placement.port
            else one_line(placement.file or "a port of rank 0's choice")
        )

    def run(self) -> Session:
        backoff = tenacity.wait_exponential(multiplier=0.002, max=0.25)
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_NotYet),
            stop=lambda _: time.monotonic() >= self.deadline,
            wait=backoff + tenacity.wait_random(0, 0.002),
            reraise=True,
        )
        with contextlib.ExitStack() as cleanup:
            listener = cleanup.enter_context(listen(self._bound_host(), 0))
            self.me = attrs.evolve(self.me, lifeline=listener.getsockname()[1])
            try:
                session = retrying(self._try, listener)
            except _NotYet as problem:
                report = self._late(str(problem))
                raise RendezvousError(report, address=self.where, ranks=problem.ranks) from None
            session.resources.push(cleanup.pop_all())
            return session

    def _try(self, listener: socket.socket) -> Session:
        with contextlib.ExitStack() as resources:
            try:
                server = None
                if self.placement.rank == 0:
                    server, store, door = self._open_door(resources)
                    result = self._gather(store, door)
                else:
                    store, door = self._find_door(resources)
                    result = self._register(store, door)
                self._conclude(store, door, result)
            except (_NotYet, StoreLost) as error:
                lost = _NotYet(f"the store of rank 0 stopped working: {error}")
                problem = error if isinstance(error, _NotYet) else lost
                self._log(str(problem))
                raise problem from None
            members = roster.members_of(result)
            return Session(
                self.placement, store, server, listener, door, members, resources.pop_all()
            )

    # Rank 0

    def _open_door(self, resources: contextlib.ExitStack) -> tuple[Server | None, Store, Door]:
        placement, server = self.placement, None
        if placement.server == "pglife":
            server = self._serve()
            resources.callback(server.close)
            store = resources.enter_context(contextlib.closing(Store(server.address)))
            self._ask(store, wire.ping())
        else:
            store, _ = self._knock(self._advertised()[0], resources)
        door = Door(
            key=f"pglife/{os.urandom(6).hex()}",
            size=placement.size,
            job=placement.job,
            family=placement.family,
            keeper=self._seen_by(store),
        )
        slot = wire.put(door.slot(0), to_json(door.keeper))
        store.call(slot, wire.put(DOOR, to_json(door)), within=self._patience())
        if server and self.board:
            boards.post_address(self.board, server.address)
            resources.callback(self.board.clear)
        return server, store, door

    def _serve(self) -> Server:
        host, port = self._bound_host(), self.placement.port
        if self.board and (posted := boards.posted_address(self.board)):
            self._refuse_twin(posted)
        try:
            return Server(host, port or 0)
        except OSError as error:
            if error.errno != errno.EADDRINUSE or not port:
                report = f"rank 0 cannot listen at {self.where}: {error.strerror}."
                remedy = "Choose another MASTER_ADDR or MASTER_PORT."
                raise RendezvousError(f"{report} {remedy}", address=self.where, ranks=[0]) from None
        other = self._refuse_twin((host or "127.0.0.1", port))
        if self.board:
            return Server(host, 0)
        if other:
            self._refuse(f"another job ({other.keeper}) holds that port", [0])
        raise _NotYet(
            f"rank 0 cannot listen there, because another program holds port {port}. Choose "
            "another MASTER_PORT, or set PGLIFE_JOB_ID so that a job on one host finds a free one"
        )

    def _refuse_twin(self, address: Address) -> Door | None:
        """Raise if a rank 0 that cannot be told from this one is at ``address``."""
        with contextlib.ExitStack() as resources, contextlib.suppress(_NotYet, StoreLost):
            store, door = self._knock(address, resources, within=0.5)
            if door and door.keeper.ticket != self.me.ticket:
                if self._is_other_job(door):
                    return door
                # On one host this is a second job, and the first must not be disturbed.
                spoil = door.keeper.machine != self.me.machine
                self._conflict(store, door, self._claimed_twice(door.keeper), spoil=spoil)
        return None

    def _gather(self, store: Store, door: Door) -> dict[str, Any]:
        came, pause, next_probe = {0: door.keeper}, 0.001, time.monotonic() + 0.1
        while True:
            missing = self._missing(store, door, came)
            if not missing:
                members = roster.with_local_ranks([came[rank] for rank in range(door.size)])
                return self._decide(store, door, {"members": members})
            if decided := self._ask(store, wire.peek(door.result)):
                return dict(json.loads(decided))
            if time.monotonic() >= self.deadline:
                return self._give_up(store, door, missing)
            self._log(f"{name_ranks(missing)} did not come yet")
            if not self.placement.one_host and time.monotonic() > next_probe:
                self._look_for_twin()
                next_probe = time.monotonic() + 0.5
            time.sleep(pause := min(pause * 1.5, 0.05))

    def _look_for_twin(self) -> None:
        """A second host that claims rank 0 serves a store that nobody dials."""
        host, port = self.placement.host, self.placement.port
        if host and port and self.placement.server == "pglife":
            for address in network.resolve(host, min(0.5, self._patience()))[:1]:
                if not network.is_local(address):
                    self._refuse_twin((address, port))

    # The other ranks

    def _find_door(self, resources: contextlib.ExitStack) -> tuple[Store, Door]:
        posted = self.board and boards.posted_address(self.board)
        problem = _NotYet("rank 0 has not come")
        for address in [*([posted] if posted else []), *self._advertised()]:
            try:
                store, door = self._knock(address, resources)
            except _NotYet as error:
                problem = error
                continue
            if door is None:
                problem = _NotYet("a store answers there, but rank 0 has not come to it")
            elif not self._is_other_job(door):
                return store, door
            elif self.board or self.placement.server != "pglife":
                problem = _NotYet(f"rank 0 has not come, and another job ({door.keeper}) is there")
            else:
                self._refuse(f"another job ({door.keeper}) holds that port", [self.me.rank])
            store.close()
        raise problem

    def _register(self, store: Store, door: Door) -> dict[str, Any]:
        me = self._seen_by(store)
        slot = door.slot(me.rank)
        decided, held = store.call(wire.peek(door.result), wire.peek(slot), within=self._patience())
        if door.size != self.placement.size:
            problem = (
                f"rank {me.rank} ({me}) has world size {self.placement.size}, but rank 0 "
                f"({door.keeper}) has {door.size}. Give every rank the same WORLD_SIZE"
            )
            self._conflict(store, door, problem)
        if not decided:
            held = self._ask(store, wire.claim(slot, to_json(me)))
        holder = Member(**json.loads(held)) if held else None
        if holder and holder.is_same_process(me) and holder.ticket != me.ticket:
            raise _NotYet("rank 0 has not opened the next world")
        if holder and holder.ticket != me.ticket:
            self._conflict(store, door, self._claimed_twice(holder))
        if holder is None:
            result = json.loads(decided)
            if result.get("conflict") and self.placement.server == "pglife":
                return dict(result)
            raise _NotYet("rank 0 has not opened a new meeting")
        return self._await_roster(store, door)

    def _await_roster(self, store: Store, door: Door) -> dict[str, Any]:
        with store.watch(door.result) as watch:
            while not watch.arrived(0.1):
                if self._ask(store, wire.peek(DOOR)) != to_json(door):
                    raise _NotYet("rank 0 has not opened a new meeting")
                if time.monotonic() >= self.deadline:
                    return self._give_up(store, door, self._missing(store, door, {}) or [0])
        return dict(json.loads(self._ask(store, wire.peek(door.result)) or b"{}"))

    # Every rank

    def _conclude(self, store: Store, door: Door, result: dict[str, Any]) -> None:
        if not result:
            raise _NotYet("rank 0 has not opened a new meeting")
        with contextlib.suppress(StoreLost):
            self._ask(store, wire.add(door.readers))
        if "members" in result:
            return
        if self.me.rank == 0:
            # After a conflict, more ranks of the clashing host are likely on their way.
            came = door.size + 1 if result["conflict"] else door.size - len(result["ranks"])
            with contextlib.suppress(StoreLost):
                _await_readers(store, door, came, time.monotonic() + _LINGER)
        raise RendezvousError(printable(result["error"]), address=self.where, ranks=result["ranks"])

    def _conflict(self, store: Store, door: Door, problem: str, spoil: bool = True) -> NoReturn:
        """Raise, and fail the meeting too if it is still open. A running job is left alone."""
        report = f"the ranks cannot meet at {self.where}: {problem}."
        error = {"error": report, "ranks": [self.me.rank], "conflict": True}
        spoilt = spoil and self._decide(store, door, error) == error
        # A launcher's store keeps the doors of dead attempts; only a live one finds a reader.
        if self.placement.server != "pglife" and not (spoilt and store.wait(door.readers, 1)):
            raise _NotYet(problem, [self.me.rank])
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
            store = resources.enter_context(contextlib.closing(Store((numeric, port))))
            try:
                data = store.ask(wire.peek(DOOR), min(within, self._patience()))
                return store, Door.decode(data) if data else None
            except (StoreLost, ValueError) as error:
                problem = f"no store answers there ({error})"
        keeper = "rank 0" if self.placement.server != "launcher" else "the launcher of rank 0"
        raise _NotYet(f"{problem}. Check that {keeper} was started, and at this address")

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


def _await_readers(store: Store, door: Door, count: int, deadline: float) -> None:
    while store.ask(wire.add(door.readers, 0), _ANSWER) < count and time.monotonic() < deadline:
        time.sleep(0.005)
