"""Rank 0's side of a meeting: it opens the door and writes the roster."""

import contextlib
import errno
import json
import os
import time
from typing import Any

from pglife._errors import RendezvousError
from pglife._launch import boards, network, roster
from pglife._launch.party import NotYet, Party
from pglife._launch.roster import DOOR, Door, to_json
from pglife._store import choice, wire
from pglife._store.client import Store
from pglife._store.connection import Address, StoreLost
from pglife._store.server import Server
from pglife._text import name_ranks


class Keeper(Party):
    def _reach_door(self, resources: contextlib.ExitStack) -> tuple[Server | None, Store, Door]:
        placement, server = self.placement, None
        if placement.server == "pglife":
            server = self._serve()
            resources.callback(server.close)
            store = resources.enter_context(contextlib.closing(choice.client(server.address)))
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
        raise NotYet(
            f"rank 0 cannot listen there, because another program holds port {port}. Choose "
            "another MASTER_PORT, or set PGLIFE_JOB_ID so that a job on one host finds a free one"
        )

    def _refuse_twin(self, address: Address) -> Door | None:
        """Raise if a rank 0 that cannot be told from this one is at ``address``."""
        with contextlib.ExitStack() as resources, contextlib.suppress(NotYet, StoreLost):
            store, door = self._knock(address, resources, within=0.5)
            if door and door.keeper.ticket != self.me.ticket:
                if self._is_other_job(door):
                    return door
                # On one host this is a second job, and the first must not be disturbed.
                spoil = door.keeper.machine != self.me.machine
                self._conflict(store, door, self._claimed_twice(door.keeper), spoil=spoil)
        return None

    def _join(self, store: Store, door: Door) -> dict[str, Any]:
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
