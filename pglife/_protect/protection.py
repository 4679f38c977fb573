"""Opens a world for each ``init_process_group`` of a protected script, until its destroy or exit.

``pglife.protect`` diverts torch's init and destroy to ``protection``, the one instance here.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from pglife._os import handlers
from pglife._os.signals import in_forked_child
from pglife._protect import init_meeting
from pglife._protect.protected_setup import Exit
from pglife._protect.protected_world import ProtectedWorld
from pglife._protect.script_exits import ScriptExits
from pglife._store.server import Server
from pglife._torch import creation, registry
from pglife._torch.loaders import workers
from pglife._torch.patching import handling
from pglife._world.process import process

Call = Callable[..., None]


class Protection:
    """The protected worlds of this process. Only the thread that calls torch writes this."""

    def __init__(self) -> None:
        self._worlds: list[ProtectedWorld] = []  # those that linger, and last any open one
        # These host the store of a default group that pglife's own API has adopted.
        self._servers: list[Server] = []
        # A forked child holds these for ever, since to free a group joins threads that it lacks.
        self._inherited: list[object] = []
        self.exits = ScriptExits(lambda: self._worlds)
        in_forked_child(self._after_fork)

    def init(self, launched: dict[str, str], original: Call, given: dict[str, Any]) -> None:
        """Answer ``init_process_group``, whose arguments are ``given``.

        ``launched`` is the environment before the script could change MASTER_PORT.
        """
        world = self.exits.open
        if world and not creation.has_default():  # The script has aborted its group.
            world.part(Exit(destroy=world.setup.destroy_all))
        self._worlds = [each for each in self._worlds if not each.free()]
        is_taken = process.runtime or creation.has_default()
        may_protect = not (is_taken or self.exits.has_exited or workers.is_in_one())
        is_protected = may_protect and self._open(launched, given)
        if not is_protected:
            original(**given)

    @handling.following()
    @handlers.deferring
    def _open(self, launched: dict[str, str], given: dict[str, Any]) -> bool:
        """Open a protected world, or return False if the call has to be left to torch."""
        world = init_meeting.prepare(given, launched, process.worlds)
        if world is None:
            return False
        self._worlds.append(world)
        self.exits.watch()
        process.protect(world, self._hand_over)
        world.open()
        if server := world.session.server:
            # As in torch, the server runs for as long as the script holds the default store.
            store = registry.prefixed_default_store()
            weakref.finalize(store, server.share().close).atexit = False
        return True

    def destroy(self, original: Call, given: dict[str, Any]) -> None:
        """Answer ``destroy_process_group``. A destroy of the default group leaves the world."""
        world = self.exits.open
        group = given.get("group")
        is_default = group is None or group is dist.group.WORLD
        if world and creation.has_default():
            world.groups.destroys.note(is_default=is_default)
        if not is_default:
            original(**given)
        elif world and creation.has_default():
            world.part(world.exit_from(sys.exc_info()[1], functools.partial(original, **given)))
        else:
            original(**given)
            self._servers.clear()

    def _hand_over(self) -> None:
        """End the protected world, as the script now uses pglife itself, which adopts the group."""
        if world := self.exits.open:
            if world.session.server:
                self._servers.append(world.session.server.share())
            world.part(Exit())

    def _after_fork(self) -> None:
        """Let go of the parent's worlds. This runs in a forked child."""
        held: list[ProtectedWorld | Server] = [*self._worlds, *self._servers]
        for each in held:
            each.disown()
        self._inherited += held
        self._worlds = []
        self._servers = []
        self.exits.has_exited = False


protection = Protection()
