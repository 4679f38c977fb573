"""What rank 0 and the other ranks share in a meeting: they try until there is a result."""

import abc
import contextlib
import json
import logging
import os
import random
import socket
import time
from collections.abc import Sequence
from typing import Any, NoReturn

import attrs
import tenacity

from pglife._core import keys, ops, pages
from pglife._core.ports import StoreLost
from pglife._errors import RendezvousError
from pglife._os import handlers
from pglife._rendezvous import network, postings, roster
from pglife._rendezvous.addresses import is_loopback
from pglife._rendezvous.directory import Directory, Summary
from pglife._rendezvous.links import Links
from pglife._rendezvous.placement import Placement
from pglife._rendezvous.roster import Invitation, Member
from pglife._store import clients
from pglife._store.client import Store, slack_for
from pglife._store.connection import Address, show_address
from pglife._store.server import Server, listen
from pglife._text import (
    duration,
    name_ranks,
    one_line,
    pack_ranks,
    printable,
    to_json,
    unpack_ranks,
)
from pglife._timing import timing

logger = logging.getLogger("pglife")
_TIMED_OUT = "the ranks did not meet"


@attrs.frozen
class Session:
    """A job that has met. ``resources`` closes its sockets, the store's server last."""

    placement: Placement
    store: Store
    server: Server | None
    listener: socket.socket
    invitation: Invitation
    members: Directory
    links: Links
    resources: contextlib.ExitStack

    def keys(self) -> list[str]:
        """Return the store keys that the meeting has written."""
        invitation = self.invitation
        return [
            self.placement.rendezvous_key,
            invitation.result,
            invitation.readers,
            keys.arrivals(invitation.key),
            keys.all_came(invitation.key),
            *(keys.summary(invitation.key, page.start) for page in pages.of(invitation.size)),
            *map(invitation.slot, range(invitation.size)),
        ]

    def abandon(self, deadline: float) -> None:
        """Close the session unused. Rank 0 first waits for the others to read the result.

        A rank that found the store gone would wait for a new meeting.
        """
        with self.resources, contextlib.suppress(StoreLost):
            if self.placement.rank == 0:
                await_readers(self.store, self.invitation, self.invitation.size, deadline)


class NotYet(Exception):
    """A problem that may heal by itself, with the ranks that it keeps away."""

    def __init__(self, problem: str, ranks: Sequence[int] = (0,)) -> None:
        super().__init__(problem)
        self.ranks = ranks


class Rendezvous(abc.ABC):
    """One rank's side of one meeting."""

    def __init__(
        self,
        placement: Placement,
        posting: postings.Posting | None,
        timeout: float,
        deadline: float,
        local_facts: roster.LocalFacts,
    ) -> None:
        self.placement = placement
        self.posting = posting
        self.timeout = timeout
        self.deadline = deadline
        self.began = time.monotonic()
        self.slack = slack_for(placement.size)
        self.has_met_plain_torch = False  # True if a process without pglife is at the address
        self.next_log = min(10.0, timeout / 2)  # seconds after `began`
        self.me = Member(
            rank=placement.rank,
            host=socket.gethostname(),
            machine=network.machine_id(),
            pid=os.getpid(),
            ticket=os.urandom(8).hex(),
            node=placement.node,
            local_rank=placement.local_rank,
            is_narrow=placement.one_host,
            may_narrow=placement.may_narrow,
            **attrs.asdict(local_facts),
        )
        self.where = (
            show_address((placement.host, placement.port))
            if placement.host and placement.port
            else one_line(placement.file or "a port of rank 0's choice")
        )

    @abc.abstractmethod
    def _get_invitation(
        self, resources: contextlib.ExitStack
    ) -> tuple[Server | None, Store, Invitation]:
        """Return the server if this rank runs it, a client of the store, and the invitation.

        Raise ``NotYet`` to be tried again, once ``resources`` has been closed.
        """

    @abc.abstractmethod
    def _join(self, store: Store, invitation: Invitation) -> dict[str, Any]:
        """Take part in the meeting, and return its result: a summary of the ranks, or an error."""

    def run(self) -> Session:
        """Try to meet, with backoff, until the deadline."""
        backoff = tenacity.wait_exponential(multiplier=0.002, max=timing.longest_meeting_retry)
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(NotYet),
            stop=lambda _: time.monotonic() >= self.deadline,
            # tenacity's own jitter would move the random state that the user has seeded.
            wait=lambda state: backoff(state) + random.SystemRandom().uniform(0, 0.002),
            reraise=True,
        )
        with contextlib.ExitStack() as cleanup:
            listeners = [cleanup.enter_context(listen(self._bound_host(), 0)) for _ in range(2)]
            lifeline, links = (each.getsockname()[1] for each in listeners)
            self.me = attrs.evolve(self.me, lifeline=lifeline, links=links)
            try:
                session = retrying(self._try, *listeners)
            except NotYet as problem:
                report = self._timeout_report(str(problem))
                raise RendezvousError(report, address=self.where, ranks=problem.ranks) from None
            session.resources.push(cleanup.pop_all())
            return session

    def _try(self, listener: socket.socket, for_links: socket.socket) -> Session:
        """Make one attempt, and close all that it has opened if it fails."""
        handlers.checkpoint()
        with contextlib.ExitStack() as resources:
            try:
                server, store, invitation = self._get_invitation(resources)
                members = self.meet_in(store, invitation)
            # Neither error is stored, since that would make a cycle with the user's frames.
            except NotYet as error:
                self._log(str(error))
                raise
            except StoreLost as error:
                problem = f"the store of rank 0 stopped working: {error}"
                self._log(problem)
                raise NotYet(problem) from None
            links = Links(invitation.key, self.me.rank, members, for_links)
            resources.callback(links.close)
            store.slack = self.slack
            held = resources.pop_all()
            return Session(
                self.placement, store, server, listener, invitation, members, links, held
            )

    def meet_in(self, store: Store, invitation: Invitation) -> Directory:
        """Join the invitation's meeting, and return its members or raise its error."""
        result = self._join(store, invitation)
        if not result:
            raise NotYet("rank 0 has not opened a new meeting")
        members = None
        if "summary" in result:
            summary = Summary(**result["summary"])
            within = timing.meeting_answer + self.slack
            members = Directory(summary, store, invitation.key, self.me.rank, within)
        with contextlib.suppress(StoreLost):
            self._ask(store, ops.add(invitation.readers))
        if members is not None:
            return members
        ranks = unpack_ranks(result["ranks"])
        if self.me.rank == 0:
            # After a conflict, more ranks of the clashing host are likely on their way.
            came = invitation.size + 1 if result["conflict"] else invitation.size - len(ranks)
            with contextlib.suppress(StoreLost):
                await_readers(store, invitation, came, time.monotonic() + timing.failed_meeting)
        raise RendezvousError(printable(result["error"]), address=self.where, ranks=ranks)

    def _conflict(
        self, store: Store, invitation: Invitation, problem: str, spoil: bool = True
    ) -> NoReturn:
        """Raise, and fail the meeting too if it is still open. A running job is left alone."""
        report = f"the ranks cannot meet at {self.where}: {problem}."
        error = {"error": report, "ranks": str(self.me.rank), "conflict": True}
        spoilt = spoil and self._decide(store, invitation, error) == error
        # A launcher's store keeps the invitations of dead attempts. Only a live one is read.
        if self.placement.server != "pglife" and not (spoilt and store.wait(invitation.readers, 1)):
            raise NotYet(problem, [self.me.rank])
        raise RendezvousError(report, address=self.where, ranks=[self.me.rank])

    def _claimed_twice(self, holder: Member) -> str:
        return (
            f"rank {holder.rank} is claimed twice, on {holder} and on {self.me}. Give each process "
            "a rank of its own or, if these are two jobs, each its own MASTER_PORT or PGLIFE_JOB_ID"
            + self._doubt()
        )

    def _doubt(self) -> str:
        """Return a sentence on variables that contradict this rank's numbers, if any do."""
        doubt = self.placement.doubt
        return f". On {self.me}, {doubt}. Unset any that were inherited" if doubt else ""

    def _refuse(self, problem: str, ranks: Sequence[int]) -> NoReturn:
        """Raise because another job has the port."""
        report = f"the ranks cannot meet at {self.where}: {problem}. Choose another MASTER_PORT."
        raise RendezvousError(report, address=self.where, ranks=ranks)

    def _is_ending(self, store: Store, invitation: Invitation) -> bool:
        """Return whether the invitation is that of a protected world which some rank has left."""
        return (
            invitation.shares_its_address
            and self._ask(store, ops.peek(invitation.leavers)) is not None
        )

    def _is_other_job(self, invitation: Invitation) -> bool:
        """Return whether the invitation has another job's id, or another parent's rank 0."""
        if invitation.job != self.placement.job:
            return True
        family = self.placement.family
        if self.me.rank == 0 and invitation.leader.machine == self.me.machine:
            return family != invitation.family
        local = invitation.leader.machine == self.me.machine
        return (
            local
            and family is not None
            and family not in (invitation.family, invitation.leader.pid)
        )

    def _give_up(self, store: Store, invitation: Invitation, missing: list[int]) -> dict[str, Any]:
        """Fail the meeting for these missing ranks, and return the result that stands."""
        report = self._timeout_report(
            f"{name_ranks(missing)} of {invitation.size} did not come. Check that every rank was "
            "started, and with this address and size"
        )
        return self._decide(
            store, invitation, {"error": report, "ranks": pack_ranks(missing), "conflict": False}
        )

    def _decide(
        self, store: Store, invitation: Invitation, result: dict[str, Any]
    ) -> dict[str, Any]:
        """Write the meeting's result unless it has one, and return the result that stands."""
        waking = [ops.put(keys.all_came(invitation.key), b"1")] if pages.of(invitation.size) else []
        claim = ops.claim(invitation.result, to_json(result))
        return dict(json.loads(store.call(claim, *waking, within=self._patience())[0]))

    def _missing(self, store: Store, invitation: Invitation, came: dict[int, Member]) -> list[int]:
        """Add new arrivals to ``came``, and return the ranks that are still missing."""
        ranks = [rank for rank in range(invitation.size) if rank not in came]
        slots = store.call(
            *(ops.peek(invitation.slot(rank)) for rank in ranks), within=self._patience()
        )
        came.update((r, Member.decode(s)) for r, s in zip(ranks, slots, strict=True) if s)
        return [rank for rank in ranks if rank not in came]

    def _connect(
        self, address: Address, resources: contextlib.ExitStack, within: float
    ) -> tuple[Store, Invitation | None]:
        """Return a client of the store at an address, and the invitation if it holds one.

        Raise ``NotYet`` if no store answers there.
        """
        host, port = address
        problem = f"the name {one_line(host)} does not resolve"
        for numeric in network.resolve(host, max(0.2, self.deadline - time.monotonic())):
            store = resources.enter_context(contextlib.closing(clients.client((numeric, port))))
            try:
                data = store.ask(
                    ops.peek(self.placement.rendezvous_key),
                    min(within + self.slack, self._patience()),
                )
            except StoreLost as error:
                problem = f"no store answers there ({error})"
                continue
            try:
                return store, Invitation.decode(data) if data else None
            except ValueError as error:
                problem = f"no store answers there ({error})"
        leader = "rank 0" if self.placement.server != "launcher" else "the launcher of rank 0"
        raise NotYet(f"{problem}. Check that {leader} was started, and at this address")

    def _advertised(self) -> list[Address]:
        """Return the address that the placement names, if it is complete."""
        host = self.placement.host
        port = self.placement.port
        return [(host, port)] if host and port else []

    def _bound_host(self) -> str:
        """Return the address on which this rank listens, which is '' for every interface."""
        if not self.placement.one_host:
            return ""
        host = self.placement.host or ""
        is_numeric_loopback = is_loopback(host) and host.lower() != "localhost"
        return host if is_numeric_loopback else "127.0.0.1"

    def _seen_by(self, store: Store) -> Member:
        """Return this member with the addresses of its connection to the store."""
        address, store_address = store.route()
        if is_loopback(store_address) and "%" in (host := self.placement.host or ""):
            # Rank 0 reaches its own store over loopback, but its peers through this interface.
            store_address = host
        reached = self._bound_host() or address
        return attrs.evolve(self.me, address=reached, store_address=store_address)

    def _ask(self, store: Store, request: ops.Op) -> Any:
        return store.ask(request, self._patience())

    def _patience(self) -> float:
        """Return the seconds that one call of the store may take."""
        return max(0.25, min(timing.meeting_answer, self.deadline - time.monotonic())) + self.slack

    def _timeout_report(self, problem: str) -> str:
        within = duration(self.timeout)
        hint = "" if self.me.worlds else self._hint()
        return f"{_TIMED_OUT} at {self.where} within {within}: {problem}{self._doubt()}.{hint}"

    def _log(self, problem: str) -> None:
        """Log what this rank is waiting for, at growing intervals."""
        waited = time.monotonic() - self.began
        if waited >= self.next_log:
            self.next_log = waited + min(2 * self.next_log, 60)
            message = "pglife: rank %d has waited %s at %s: %s."
            message += self._hint()
            logger.warning(message, self.me.rank, duration(waited), self.where, problem)

    def _hint(self) -> str:
        """Return a sentence on why ranks are missing, if anything shows why."""
        placement = self.placement
        if self.me.worlds:
            return placement.policy.hint_at_later_meeting
        # Each host has a command of its own, and torchrun's store does not show who has come.
        is_per_host = placement.server == "launcher" and placement.several_hosts
        if self.has_met_plain_torch or is_per_host:
            return placement.policy.hint_for_plain_ranks
        return placement.no_launcher


def has_timed_out(error: RendezvousError) -> bool:
    """Return whether some rank never came. Otherwise those that came were in conflict."""
    return str(error).startswith(_TIMED_OUT)


def await_readers(store: Store, invitation: Invitation, count: int, deadline: float) -> None:
    """Wait until so many ranks have read the meeting's result, or until the deadline."""
    readers = ops.add(invitation.readers, 0)
    while store.ask(readers, timing.meeting_answer) < count and time.monotonic() < deadline:
        time.sleep(0.005)
