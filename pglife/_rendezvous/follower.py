"""The other ranks' side of a meeting: each finds the invitation and claims its slot."""

import contextlib
import json
import time
from typing import Any

from pglife._core import keys, ops, pages
from pglife._rendezvous import postings, summaries
from pglife._rendezvous.rendezvous import NotYet, Rendezvous
from pglife._rendezvous.roster import Invitation, Member
from pglife._store.client import Store
from pglife._text import to_json
from pglife._timing import timing


class Follower(Rendezvous):
    """The side of the meeting that every rank but rank 0 takes."""

    def _get_invitation(self, resources: contextlib.ExitStack) -> tuple[None, Store, Invitation]:
        """Try each address that rank 0 may have, until one has this job's invitation."""
        posted = postings.posted_addresses(self.posting) if self.posting else []
        problem = "rank 0 has not come"
        self.has_met_plain_torch = False
        for address in [*posted, *self._advertised()]:
            try:
                store, invitation = self._connect(address, resources, timing.meeting_answer)
            except NotYet as error:
                problem = str(error)
                continue
            if invitation is None:
                problem = "a store answers there, but rank 0 has not come to it"
                # A rank 0 with pglife would have put its invitation there as it opened the store.
                self.has_met_plain_torch = self.placement.server == "pglife"
            elif self._is_ending(store, invitation):
                problem = "rank 0 has not opened the next world"
            elif not self._is_other_job(invitation):
                return None, store, invitation
            elif self.posting or self.placement.server != "pglife":
                problem = f"rank 0 has not come, and another job ({invitation.leader}) is there"
            else:
                self._refuse(f"another job ({invitation.leader}) holds that port", [self.me.rank])
            store.close()
        raise NotYet(problem)

    def _join(self, store: Store, invitation: Invitation) -> dict[str, Any]:
        """Claim this rank's slot, summarise a page if this rank leads one, and await the result."""
        me = self._seen_by(store)
        slot = invitation.slot(me.rank)
        decided, held = store.call(
            ops.peek(invitation.result), ops.peek(slot), within=self._patience()
        )
        if invitation.size != self.placement.size:
            problem = (
                f"rank {me.rank} ({me}) has world size {self.placement.size}, but rank 0 "
                f"({invitation.leader}) has {invitation.size}. Give every rank the same WORLD_SIZE"
            )
            # This rank may belong to a later, larger init at the same address.
            if self.placement.policy.shares_its_address:
                raise NotYet(problem, [me.rank])
            self._conflict(store, invitation, problem)
        if not decided:
            arrival = ops.claim(slot, to_json(me)), ops.add(keys.arrivals(invitation.key))
            held, _ = store.call(*arrival, within=self._patience())
        holder = Member.decode(held) if held else None
        # A rank of the same job may take the number of one that has yet to destroy its group.
        is_next = decided and self.placement.policy.shares_its_address and self.placement.job
        if holder and (holder.is_same_process(me) or is_next) and holder.ticket != me.ticket:
            raise NotYet("rank 0 has not opened the next world")
        if holder and holder.ticket != me.ticket:
            self._conflict(store, invitation, self._claimed_twice(holder))
        if holder is None:
            result = json.loads(decided)
            if result.get("conflict") and self.placement.server == "pglife":
                return dict(result)
            raise NotYet("rank 0 has not opened a new meeting")
        if not (page := pages.led_by(me.rank, invitation.size)):
            return self._await_result(store, invitation, invitation.result)
        if result := self._await_result(store, invitation, keys.all_came(invitation.key)):
            return result
        with summaries.offered(store, invitation, page, self._patience()):
            return self._await_result(store, invitation, invitation.result)

    def _await_result(self, store: Store, invitation: Invitation, key: str) -> dict[str, Any]:
        """Wait for ``key``, and return the meeting's result, which is empty if it has none yet.

        At the deadline, this fails the meeting and names the ranks that are missing.
        """
        deadline = self.deadline
        may_linger = bool(pages.of(invitation.size))
        with store.watch(key) as watch:
            while not watch.arrived(min(0.1 + self.slack, deadline - time.monotonic())):
                if self._ask(store, ops.peek(self.placement.rendezvous_key)) != to_json(invitation):
                    raise NotYet("rank 0 has not opened a new meeting")
                if time.monotonic() >= deadline and may_linger:
                    # If all have come, rank 0 may be waiting for a page, or doing that page's work.
                    came = self._ask(store, ops.add(keys.arrivals(invitation.key), 0))
                    if came >= invitation.size - 1:
                        deadline += 3 * (timing.meeting_answer + self.slack)
                    may_linger = False
                if time.monotonic() >= deadline:
                    # The first to give up reads the slots, and any other only if that one does not.
                    is_first = self._ask(store, ops.add(keys.counter(invitation.key))) == 1
                    if is_first or not watch.arrived(self._patience()):
                        missing = self._missing(store, invitation, {}) or [0]
                        return self._give_up(store, invitation, missing)
        return dict(json.loads(self._ask(store, ops.peek(invitation.result)) or b"{}"))
