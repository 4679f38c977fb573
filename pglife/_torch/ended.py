"""Groups after their stage: one that is still held refuses use, and has no thread or socket."""

import collections
import contextlib
import ctypes
import functools
import os
import struct
import sys
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import attrs
import torch
import torch.distributed as dist

from pglife._errors import UsageError
from pglife._text import shown
from pglife._torch import frames
from pglife._torch.following.ledger import family
from pglife._torch.names import native

# torch binds neither of these to Python. One is what it calls before it frees a group, and the
# other is the class's vtable.
RELEASE = "_ZN4c10d12ProcessGroup17release_resourcesEv"
VTABLE = "_ZTVN4c10d12ProcessGroupE"
_POINTER = struct.Struct("P")
_MOST_NAMES = 1000
_OTHER_USES = (
    *("monitored_barrier", "split_group", "get_group_store", "set_timeout"),
    *("get_backend", "_get_backend", "_start_coalescing"),
)


@attrs.frozen
class Origin:
    """The stage and the line of code that made a group."""

    stage: str
    place: str
    ranks: Sequence[int]  # job ranks


@attrs.frozen
class _Facts:
    """The name, rank, size and origin of an ended group, which has no backend left to ask."""

    name: str
    rank: int
    size: int
    origin: Origin
    forget: object  # a weak reference, whose callback removes this entry


# The key is the id of an ended group, whose class can have no attributes that torch's lacks.
_ended: dict[int, _Facts] = {}
# A mesh knows its groups by name, and torch's table of names keeps no group alive.
_stand_ins: collections.OrderedDict[str, Any] = collections.OrderedDict()


class _TypeSpec(ctypes.Structure):
    """This is ``PyType_Spec``, of Python's stable ABI."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("basicsize", ctypes.c_int),
        ("itemsize", ctypes.c_int),
        ("flags", ctypes.c_uint),
        ("slots", ctypes.POINTER(ctypes.c_void_p)),
    )


# A live group can take only a class of its own layout, and a `class` statement would add a header.
_SPEC = _TypeSpec(name=b"pglife.EndedGroup", slots=(ctypes.c_void_p * 2)())
_FROM_SPEC = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.POINTER(_TypeSpec), ctypes.py_object)
EndedGroup: Any = _FROM_SPEC(("PyType_FromSpecWithBases", ctypes.pythonapi))(
    _SPEC, (dist.ProcessGroup,)
)


def _hash(group: object) -> int:
    """Hash an ended group, but raise the real error if one of torch's functions is asking.

    Most of them first look the group up, and would only say that it is unknown.
    """
    return refuse(group) if frames.is_c10d(sys._getframe(1).f_code) else object.__hash__(group)


def _repr(group: object) -> str:
    return f"<ProcessGroup of stage {shown(_ended[id(group)].origin.stage)}, ended>"


def refuse(group: object, /, *args: object, **kwargs: object) -> NoReturn:
    """Raise the error for any use of an ended group."""
    origin = _ended[id(group)].origin
    place = f", at {origin.place}" if origin.place else ""
    raise UsageError(
        f"this process group was made in stage {shown(origin.stage)}"
        f"{place}, and has ended: a group, a DeviceMesh or a "
        "DTensor lasts no longer than its stage. Make it again in this stage, and clear any cache "
        "that holds it. To carry a sharded model over, save it with torch.distributed.checkpoint, "
        "or take its full state dict, before its stage ends; then load that into a new model."
    )


EndedGroup.__hash__ = _hash
EndedGroup.__repr__ = _repr
EndedGroup.group_name = property(lambda group: _ended[id(group)].name)
EndedGroup.rank = lambda group: _ended[id(group)].rank
EndedGroup.size = lambda group: _ended[id(group)].size
for _name in vars(dist.ProcessGroup):
    if family(_name) or _name in _OTHER_USES:
        setattr(EndedGroup, _name, refuse)


def end(group: Any, origin: Origin) -> None:
    """Make the group refuse use. Call it once torch no longer has the group under its name."""
    if type(group) is not dist.ProcessGroup:  # It has ended, or its class is a backend's own.
        return
    name = str(group.group_name)
    rank = group.rank()
    size = group.size()
    stand_in = EndedGroup(rank, size)
    for each in (group, stand_in):
        forget = weakref.ref(each, functools.partial(_ended.pop, id(each)))
        _ended[id(each)] = _Facts(name, rank, size, origin, forget)
    with contextlib.suppress(TypeError):  # A later torch may lay its groups out differently.
        group.__class__ = EndedGroup
    _stand_ins[name] = stand_in
    _register(name)
    if len(_stand_ins) > _MOST_NAMES:
        native._unregister_process_group(_stand_ins.popitem(last=False)[0])


def origin_of(group: object) -> Origin | None:
    """Return where an ended group was made, or None for any other object."""
    return _ended[id(group)].origin if isinstance(group, EndedGroup) else None


def revive(group: Any) -> None:
    """Undo ``end``, for a group that was cached for reuse."""
    if isinstance(group, EndedGroup):
        name = group.group_name
        native._unregister_process_group(name)
        _stand_ins.pop(name, None)
        del _ended[id(group)]
        group.__class__ = dist.ProcessGroup


def register_again() -> None:
    """Register the stand-ins again, since destroying a default group makes torch forget them."""
    for name in _stand_ins:
        _register(name)


def _register(name: str) -> None:
    with contextlib.suppress(RuntimeError):  # The name is taken.
        native._register_process_group(name, _stand_ins[name])


def release_backends(group: object) -> bool:
    """Have an ended group let go of its backends and store, and return whether torch allowed it.

    The caller holds the backends, so that their destructors do not run here.
    """
    if not isinstance(group, EndedGroup):
        return False
    try:
        library = _library()
        # pybind11 keeps the address first. Through the kernel, a wrong one is only an OSError.
        with open("/proc/self/mem", "rb", buffering=0) as memory:
            address = _read(memory.fileno(), id(group) + object.__basicsize__)
            table = _read(memory.fileno(), address) - 2 * _POINTER.size
        if table != ctypes.addressof(ctypes.c_char.in_dll(library, VTABLE)):
            return False
        getattr(library, RELEASE)(ctypes.c_void_p(address))
    except (AttributeError, OSError, OverflowError, ValueError):
        return False
    return True


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(torch._C.__file__)  # Its dependencies are searched too.


def _read(memory: int, address: int) -> int:
    return int(_POINTER.unpack(os.pread(memory, _POINTER.size, address))[0])
