"""The other ranks' side of a meeting: each finds the door and claims its slot."""

import contextlib
import json
import time
from typing import Any

from pglife._launch import boards
from pglife._launch.party import NotYet, Party
from pglife._launch.roster import DOOR, Door, Member, to_json
from pglife._store import wire
from pglife._store.client import Store


class Guest(Party):
    def _reach_door(self, resources: contextlib.ExitStack) -> tuple[None, Store, Door]:
        posted = self.board and boards.posted_address(self.board)
        problem = NotYet("rank 0 has not come")
        for address in [*([posted] if posted else []), *self._advertised()]:
            try:
                store, door = self._knock(address, resources)
            except NotYet as error:
                problem = error
                continue
            if door is None:
                problem = NotYet("a store answers there, but rank 0 has not come to it")
            elif not self._is_other_job(door):
                return None, store, door
            elif self.board or self.placement.server != "pglife":
                problem = NotYet(f"rank 0 has not come, and another job ({door.keeper}) is there")
            else:
                self._refuse(f"another job ({door.keeper}) holds that port", [self.me.rank])
            store.close()
        raise problem

    def _join(self, store: Store, door: Door) -> dict[str, Any]:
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
            raise NotYet("rank 0 has not opened the next world")
        if holder and holder.ticket != me.ticket:
            self._conflict(store, door, self._claimed_twice(holder))
        if holder is None:
            result = json.loads(decided)
            if result.get("conflict") and self.placement.server == "pglife":
                return dict(result)
            raise NotYet("rank 0 has not opened a new meeting")
        return self._await_roster(store, door)

    def _await_roster(self, store: Store, door: Door) -> dict[str, Any]:
        with store.watch(door.result) as watch:
            while not watch.arrived(0.1):
                if self._ask(store, wire.peek(DOOR)) != to_json(door):
                    raise NotYet("rank 0 has not opened a new meeting")
                if time.monotonic() >= self.deadline:
                    return self._give_up(store, door, self._missing(store, door, {}) or [0])
        return dict(json.loads(self._ask(store, wire.peek(door.result)) or b"{}"))
