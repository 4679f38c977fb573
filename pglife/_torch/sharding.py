"""Follows which parameters and modules FSDP2 uses in each step, to explain a mismatch.

FSDP2 reduces only the gradients that a rank has. If ranks differ in those, gloo ends the process
of the one with fewer before it can be asked, and a GPU's queue sticks several steps later. So the
names have to be noted as the gradients are reduced.
"""

import collections
import contextlib
import sys
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pglife._diagnostics.clues import Forward, Shard, Unused
from pglife._os import stacks
from pglife._text import pack_ranks
from pglife._torch.following.lanes import followed as followed_groups
from pglife._torch.patching.installing import Patches, once_imported
from pglife._torch.patching.table import FSDP, FSDP_GROUPS

_MOST_CHANGES = 4
_MOST_MODULES = 1000


class _Followed:
    """One of FSDP2's groups of parameters, which it reduces in one collective."""

    def __init__(self, group: Any, peers: str, twin: int) -> None:
        self.group = weakref.ref(group)
        self.name: str = group._module_fqn or ""
        self.peers = peers
        # A device may still be working for a module that the host has freed, so these decide
        # for how long it counts.
        self._process_groups = [weakref.ref(each) for each in _process_groups(group)]
        self.twin = twin
        self.reductions = 0
        self.usual_count = -1  # how many gradients it has while none is missing
        self.changes: tuple[Unused, ...] = (Unused(1, ()),)

    @property
    def is_current(self) -> bool:
        """Return whether the module's process groups have yet to end."""
        return any(getattr(each(), "group", None) is not None for each in self._process_groups)


class Sharding:
    """What FSDP2 has reduced on this rank. Only the thread that runs the backward writes this.

    ``changed`` is called before a reduction on the host that leaves out other parameters than the
    module's last one did.
    """

    def __init__(self, changed: Callable[[], None]) -> None:
        self._changed = changed
        self._by_parameter: weakref.WeakKeyDictionary[Any, _Followed] = weakref.WeakKeyDictionary()
        self._followed: list[_Followed] = []
        self._names: collections.Counter[tuple[str, str]] = collections.Counter()

    def follow(self, patches: Patches) -> None:
        """Patch FSDP2 once the job has imported it."""

        def patch() -> None:
            patches.wrap(f"{FSDP_GROUPS}:foreach_reduce", self._reduce)

        patches.at_removal(once_imported(FSDP, patch))

    def _reduce(self, reduce: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Stand in for ``foreach_reduce``, whose first argument is the parameters to reduce."""
        if not torch.compiler.is_compiling():
            # If this torch keeps its parameters in another way, reports will name none.
            with contextlib.suppress(AttributeError, LookupError, TypeError):
                self._note(args[0])
        return reduce(*args, **kwargs)

    def _note(self, parameters: Sequence[Any]) -> None:
        followed = self._by_parameter.get(parameters[0]) or self._add()
        followed.reductions += 1
        if len(parameters) == followed.usual_count:
            return
        group: Any = followed.group()
        trained = [each for each in group.fsdp_params if each.sharded_param.requires_grad]
        reduced = set(parameters)
        unused = tuple(str(each._param_fqn) for each in trained if each not in reduced)
        followed.usual_count = -1 if unused else len(parameters)
        if unused != followed.changes[-1].names:
            change = Unused(followed.reductions, unused)
            followed.changes = (*followed.changes, change)[-_MOST_CHANGES:]
            if group.device.type == "cpu":
                self._changed()

    def _add(self) -> _Followed:
        """Begin to follow the group whose ``post_backward`` this thread is in."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
        callers = [frame for frame in frames if frame.f_code.co_name == "post_backward"]
        group = callers[0].f_locals["self"]
        peers = _peers(group)
        identity = group._module_fqn or "", peers
        followed = _Followed(group, peers, twin=self._names[identity])
        self._names[identity] += 1
        self._by_parameter.update(dict.fromkeys(group.fsdp_params, followed))
        current = [each for each in self._followed if each.is_current]
        self._followed = [*current, followed][-_MOST_MODULES:]
        return followed

    def shards(self) -> tuple[Shard, ...]:
        """Describe the modules of open stages that have been reduced. Any thread may ask."""
        return tuple(
            Shard(each.name, each.peers, each.twin, each.reductions, each.changes)
            for each in self._followed
            if each.is_current
        )


def _process_groups(group: Any) -> tuple[Any, ...]:
    """Return the followed groups over which a module is sharded or replicated."""
    mesh = getattr(group, "mesh_info", None)
    found = (getattr(mesh, f"{kind}_process_group", None) for kind in ("shard", "replicate"))
    return tuple(filter(None, (followed_groups.get(id(each)) for each in found)))


def _peers(group: Any) -> str:
    """Return the ranks that must run a module together. A pipeline's other stages need not."""
    return pack_ranks(sorted({rank for each in _process_groups(group) for rank in each.ranks}))


def forwards(thread: int, stack: stacks.Stack) -> tuple[Forward, ...]:
    """Return the modules whose forward has run in this step, if the thread is inside FSDP2."""
    path = getattr(sys.modules.get(FSDP_GROUPS), "__file__", None)
    methods = (code for code, _ in stack if code.co_filename == path and "self" in code.co_varnames)
    code = next(methods, None)
    group = code and stacks.receiver(thread, code)
    order = getattr(getattr(group, "comm_ctx", None), "post_forward_order", None)
    if order is None:
        return ()
    peers: dict[tuple[Any, ...], str] = {}  # Most modules share their groups.
    found = []
    for each in dict.fromkeys([*order[-_MOST_MODULES:], group]):
        groups = _process_groups(each)
        peers[groups] = peers.get(groups) or _peers(each)
        found.append(Forward(getattr(each, "_module_fqn", None) or "", peers[groups]))
    return tuple(found)


def can_reduce_unused() -> bool:
    """Return whether this torch can be told to reduce zeros for a parameter that got nothing."""
    module = getattr(sys.modules.get(FSDP), "FSDPModule", None)
    return hasattr(module, "set_reduce_scatter_unused_params")
