"""``protect()``: a world for each ``init_process_group``, until its destroy or the exit."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from pglife._os import handlers
from pglife._os.signals import in_forked_child
from pglife._protect import init_meeting
from pglife._protect.exits import Exits
from pglife._protect.protected_world import Exit, ProtectedWorld
from pglife._store.server import Server
from pglife._torch import creation
from pglife._torch.loaders import workers
from pglife._torch.patching import handling
from pglife._world.process import process

Call = Callable[..., None]


class Protection:
    """The process-wide state of that. Only the thread that calls torch writes it."""

    def __init__(self) -> None:
        self._worlds: list[ProtectedWorld] = []  # those that linger, and last any open one
        self._servers: list[Server] = []  # of a default group that pglife's own API has adopted
        self._inherited: list[object] = []  # to free a group joins threads that a fork lacks
        self.exits = Exits(lambda: self._worlds)
        in_forked_child(self._after_fork)

    def init(self, launched: dict[str, str], torchs: Call, given: dict[str, Any]) -> None:
        """``launched`` is the environment before the script could change MASTER_PORT."""
        if (world := self.exits.open) and not creation.has_default():  # it was aborted
            world.part(Exit(destroy=world.groups.destroy_all))
        self._worlds = [each for each in self._worlds if not each.free()]
        is_taken = process.runtime or creation.has_default()
        if is_taken or self.exits.has_exited or workers.is_in_one():
            return torchs(**given)
        if not self._open(launched, given):
            return torchs(**given)
        return None

    @handling.following()
    @handlers.deferring
    def _open(self, launched: dict[str, str], given: dict[str, Any]) -> bool:
        """Return False if the call has to be left to torch."""
        if not (found := init_meeting.prepare(given, launched, process.worlds)):
            return False
        world, trace = found
        self._worlds.append(world)
        self.exits.watch()
        process.protect(world, self._hand_over)
        world.open(adopted=False, trace=trace)
        return True

    def destroy(self, torchs: Call, given: dict[str, Any]) -> None:
        world, group = self.exits.open, given.get("group")
        if group is not None and group is not dist.group.WORLD:
            torchs(**given)
        elif world and creation.has_default():
            world.part(world.exit_from(sys.exc_info()[1], functools.partial(torchs, **given)))
        else:
            torchs(**given)
            self._servers.clear()

    def _hand_over(self) -> None:
        """The script uses pglife itself, which adopts its group as it would without protection."""
        if world := self.exits.open:
            self._servers += [world.session.server.share()] if world.session.server else []
            world.part(Exit())

    def _after_fork(self) -> None:
        held: list[ProtectedWorld | Server] = [*self._worlds, *self._servers]
        for each in held:
            each.disown()
        self._inherited += held
        self._worlds, self._servers, self.exits.has_exited = [], [], False


protection = Protection()
