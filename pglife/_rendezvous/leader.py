"""Rank 0's side of a meeting: it writes the invitation, and then the roster."""

import contextlib
import errno
import json
import os
import time
from typing import Any

import attrs

from pglife._core import keys, ops, pages
from pglife._core.ports import StoreLost
from pglife._errors import RendezvousError
from pglife._rendezvous import network, postings, summaries
from pglife._rendezvous.addresses import agreed_port
from pglife._rendezvous.directory import Summary
from pglife._rendezvous.rendezvous import NotYet, Rendezvous, Session
from pglife._rendezvous.roster import Invitation, Member, name_of_job
from pglife._store import clients
from pglife._store.client import Store
from pglife._store.connection import Address
from pglife._store.server import Server, listen
from pglife._text import name_ranks, to_json
from pglife._timing import timing


class PortTaken(Exception):
    """Another program holds the port. A protected script gets torch's own error for this."""


class _LoopbackMayNotDo(Exception):
    """Ranks are missing, and they may be on other hosts, dialling this one by its name."""


class Leader(Rendezvous):
    """The side of the meeting that rank 0 takes. It runs the store, unless another party does."""

    _last_ending = 0.0  # when a world that is ending was last seen to hold the port
    _keys_at_first = 0  # how many keys this rank's own store had before the invitation

    def run(self) -> Session:
        """Listen on loopback first, and on every interface only if that may be too little.

        ``MASTER_ADDR=localhost`` usually means a job on one host, but it is also a right way for
        rank 0 alone to name its own. Ranks that had come find the store gone, and come again.
        """
        with contextlib.suppress(_LoopbackMayNotDo):
            return super().run()
        self.placement = attrs.evolve(self.placement, is_one_host_a_guess=False)
        port = self.placement.port or agreed_port(self.placement.job)
        # If another program holds the port, no other host could come.
        with contextlib.suppress(OSError):
            listen("", port).close()
            self.placement = attrs.evolve(self.placement, one_host=False, port=port)
            self.me = attrs.evolve(self.me, is_narrow=False)
        return super().run()

    def _should_listen_everywhere(self) -> bool:
        """Return whether to stop guessing that the job is on one host, as ranks are missing."""
        placement = self.placement
        now = time.monotonic()
        if not placement.is_one_host_a_guess or placement.server != "pglife":
            return False
        # Just before the deadline, the ranks that have come could not come again in time.
        return self.began + timing.loopback_only < now < self.deadline - timing.meeting_answer

    def _get_invitation(
        self, resources: contextlib.ExitStack
    ) -> tuple[Server | None, Store, Invitation]:
        """Start or reach the store, and put a new invitation in it."""
        placement = self.placement
        server = None
        if placement.server == "pglife":
            server = self._serve()
            resources.callback(server.close)
            store = resources.enter_context(contextlib.closing(clients.client(server.address)))
            self._keys_at_first = self._ask(store, ops.count_keys())
        else:
            store, _ = self._connect(self._advertised()[0], resources, timing.meeting_answer)
        invitation = Invitation(
            key=keys.job(os.urandom(6).hex()),
            size=placement.size,
            job=placement.job,
            family=placement.family,
            leader=self._seen_by(store),
            name=name_of_job(os.getpid()),
            shares_its_address=placement.policy.shares_its_address,
        )
        slot = ops.put(invitation.slot(0), to_json(invitation.leader))
        store.call(
            slot, ops.put(placement.rendezvous_key, to_json(invitation)), within=self._patience()
        )
        if server and self.posting:
            resources.callback(postings.post_address(self.posting, server.address, invitation.key))
        return server, store, invitation

    def _serve(self) -> Server:
        """Start the store's server. If its port is taken, find out by whom, and act on that."""
        host = self._bound_host()
        port = self.placement.port
        # To read a store may be to wait for the key, which only this rank would write.
        is_readable = not isinstance(self.posting, postings.StorePosting)
        if self.posting and is_readable and (posted := postings.posted_address(self.posting)):
            self._refuse_twin(posted)
        try:
            return Server(host, port or 0, is_shared=self.placement.policy.shares_its_address)
        except OSError as error:
            if error.errno != errno.EADDRINUSE or not port:
                report = f"rank 0 cannot listen at {self.where}: {error.strerror}."
                remedy = "Choose another MASTER_ADDR or MASTER_PORT."
                raise RendezvousError(f"{report} {remedy}", address=self.where, ranks=[0]) from None
        other = self._refuse_twin((host or "127.0.0.1", port))
        if self.placement.policy.shares_its_address:
            server = Server.of_script(port, self.placement.may_narrow)
            if server:
                return server
        if self.posting or self.placement.size == 1:
            return Server(host, 0)
        if other:
            self._refuse(f"another job ({other.leader}) holds that port", [0])
        waited = time.monotonic() - max(self.began, self._last_ending)
        if self.placement.policy.shares_its_address and waited > timing.port_release:
            raise PortTaken(f"another program holds port {port}. Choose another MASTER_PORT.")
        raise NotYet(
            f"rank 0 cannot listen there, because another program holds port {port}. Choose "
            "another MASTER_PORT, or set PGLIFE_JOB_ID so that a job on one host finds a free one"
        )

    def _refuse_twin(self, address: Address) -> Invitation | None:
        """Raise if a rank 0 that cannot be told from this one is at ``address``.

        If another job is there, return its invitation.
        """
        with contextlib.ExitStack() as resources, contextlib.suppress(NotYet, StoreLost):
            store, invitation = self._connect(address, resources, within=0.5)
            if invitation and self._is_ending(store, invitation):
                self._last_ending = time.monotonic()
            elif invitation and not self._is_mine(invitation):
                if self._is_other_job(invitation) or self.placement.size == 1:
                    return invitation
                # On one host this is a second job, and the first must not be disturbed.
                spoil = invitation.leader.machine != self.me.machine
                self._conflict(
                    store, invitation, self._claimed_twice(invitation.leader), spoil=spoil
                )
        return None

    def _is_mine(self, invitation: Invitation) -> bool:
        """Return whether this rank wrote it. A protected script's server can outlive a meeting."""
        if self.placement.policy.shares_its_address:
            return invitation.leader.is_same_process(self.me)
        return invitation.leader.ticket == self.me.ticket

    def _join(self, store: Store, invitation: Invitation) -> dict[str, Any]:
        """Poll until every rank has come or the time is up, and then write the result."""
        came = {0: invitation.leader}
        pause = 0.001
        next_probe = time.monotonic() + 0.1
        page = pages.led_by(0, invitation.size)
        last_absent = -1
        while True:
            peeks = ops.peek(keys.arrivals(invitation.key)), ops.peek(invitation.result)
            arrivals, decided = store.call(*peeks, within=self._patience())
            if decided:
                return dict(json.loads(decided))
            # The slots are read only once they may all be there, or to say which are not.
            is_late = time.monotonic() >= self.deadline
            is_log_due = is_late or time.monotonic() - self.began >= self.next_log
            absent = invitation.size - 1 - int(arrivals or 0)
            if page and absent <= 0 and not is_late:
                if result := self._by_pages(store, invitation, page):
                    return result
                page = None
            if page and is_log_due and not is_late and absent != last_absent:
                # Ranks are still arriving, so the log counts the missing ones and names none.
                last_absent = absent
                self._log(f"{absent:,} of {invitation.size:,} ranks did not come yet")
            elif is_log_due or absent <= 0:
                if is_log_due:
                    self._look_for_plain_ranks(store, invitation, came)
                if not (missing := self._missing(store, invitation, came)):
                    members = [came[rank] for rank in range(invitation.size)]
                    summary = Summary.of(members, invitation)
                    return self._decide(store, invitation, {"summary": summary})
                if is_late:
                    return self._give_up(store, invitation, missing)
                self._log(f"{name_ranks(missing)} did not come yet")
            if self._should_listen_everywhere():
                raise _LoopbackMayNotDo
            if not self.placement.one_host and time.monotonic() > next_probe:
                self._look_for_twin()
                next_probe = time.monotonic() + timing.rival_search_gap
            pause = min(pause * 1.5, timing.poll)
            time.sleep(pause)

    def _look_for_plain_ranks(
        self, store: Store, invitation: Invitation, came: dict[int, Member]
    ) -> None:
        """Note whether this rank's own store has keys that no rank with pglife has written."""
        if self.placement.server == "pglife" and self.placement.policy.hint_for_plain_ranks:
            added = self._ask(store, ops.count_keys()) - self._keys_at_first
            self._missing(store, invitation, came)
            # The meeting has the invitation, the slots and, once any rank has come, their count.
            self.has_met_plain_torch = added > 1 + len(came) + (len(came) > 1)

    def _by_pages(self, store: Store, invitation: Invitation, page: range) -> dict[str, Any] | None:
        """Decide the meeting from the summaries of its pages, or return None if one is missing."""
        self._ask(store, ops.put(keys.all_came(invitation.key), b"1"))
        with summaries.offered(store, invitation, page, self._patience()):
            summary = summaries.gather(store, invitation, self._patience())
            return self._decide(store, invitation, {"summary": summary}) if summary else None

    def _look_for_twin(self) -> None:
        """Raise if another rank 0 is at the job's address.

        A second host that claims rank 0 serves a store that nobody dials, so it has to look.
        """
        host = self.placement.host
        port = self.placement.port
        if host and port and self.placement.server == "pglife":
            for address in network.resolve(host, min(0.5, self._patience()))[:1]:
                if not network.is_local(address):
                    self._refuse_twin((address, port))
