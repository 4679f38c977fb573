"""The numbers, containers and arrays that a persistent worker has changed in its data set.

They are found by comparing the worker's copy with its rank's. All are saved, unless the worker has
also made what no record can hold, such as an open file or a large cache. The other changes may then
only describe that, like a flag ``is_open``, and so are made anew with it. Counts, orders and
iterators never do: the first two are saved all the same, and the last refuses a resume.
"""

import contextlib
import dis
import io
import pickle
import re
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch

from pglife._os.class_cache import per_class
from pglife._resume.reach import assignments
from pglife._resume.reach.assignments import OPERATION, Expression
from pglife._resume.reach.ownership import Ownership, package_of
from pglife._resume.values import anatomy, digest, holders
from pglife._resume.values.anatomy import ATOMS, Form
from pglife._resume.values.contents import SMALL, Contents

LARGEST = 2**24  # A record holds up to this many bytes of each worker's changes.

_DEEPEST = 4  # Data is looked at down to this many containers.
_DESCRIPTOR = re.compile(r"(^|_)(fds?|fh|fileno|handles?|descriptors?|ptr|pid)(_|$)")

Objects = Iterable[tuple[str, Any, Form]]  # what a data set consists of, by path
Key = tuple[str, str]  # the path of an object, and the name of its attribute


class Changes(NamedTuple):
    """What a worker has changed. A record holds both fields."""

    pickled: bytes  # the new values by their keys
    problem: str  # why they are not enough to go on from, if so


def marks_of(objects: Objects) -> dict[Key, str]:
    """Return a mark of each attribute, by which a worker tells whether it has changed that."""
    return {key: _mark_of(value) for key, _, value in _attributes_in(objects)}


def changes_in(objects: Objects, marks: dict[Key, str], *, is_whole: bool) -> Changes:
    """In a worker, return how its objects differ from those with these ``marks``.

    ``is_whole`` says that the objects are all that the data set consists of.
    """
    changed: dict[Key, Any] = {}
    lasting: dict[Key, Any] = {}  # the counts and the orders
    problem = ""
    for key, owner, value in _attributes_in(objects):
        habits = habits_of(type(owner))
        name = key[1]
        may_be_unseen = name in habits.filled and _is_large(value)
        if marks.get(key) == _mark_of(value) and not may_be_unseen:
            continue
        if _is_iterator(value) and name in habits.advanced:
            problem = f"its workers had moved the iterator {'.'.join(key)} on. Use a count"
        if _is_data(value) and not _DESCRIPTOR.search(name) and not habits.sets_globals:
            changed[key] = value
        else:
            is_whole = False
        is_count = name in habits.counted and type(value) in (int, float) and key in marks
        if is_count or (name in habits.shuffled and _is_data(value)):
            lasting[key] = value
    if is_whole and (pickled := _pickled(changed)):
        return Changes(pickled, problem)
    # A count that equals the size of a cache may be what says that the cache is full.
    caches = (each for key, each in changed.items() if key not in lasting and _is_large(each))
    sizes = list(map(len, caches))
    lasting = {k: e for k, e in lasting.items() if not (type(e) is int and e in sizes)}
    if pickled := _pickled(lasting):
        return Changes(pickled, problem)
    largest = ".".join(max(lasting, key=lambda key: _is_large(lasting[key])))
    return Changes(b"", f"its workers had changed {largest} in place. Shuffle a copy of it")


def restore(objects: Objects, pickled: bytes) -> None:
    """In a worker, put the changes back. A container stays the same object."""
    owners = {path: each for path, each, _ in objects}
    for (path, name), saved in pickle.loads(pickled).items():
        if path not in owners:
            continue
        present = anatomy.attributes_of(owners[path]).get(name)
        if type(present) is type(saved) and type(saved) in (dict, list, set):
            holders.Bulk(present).restore({"kind": holders.Bulk.kind, "state": saved})
        else:
            object.__setattr__(owners[path], name, saved)


def _attributes_in(objects: Objects) -> Iterator[tuple[Key, Any, Any]]:
    """Yield the key, the owner and the value of each attribute, but for random generators."""
    for path, owner, form in objects:
        if form is Form.ATTRIBUTES and not issubclass(type(owner), types.ModuleType):
            for name, value in anatomy.attributes_of(owner).items():
                if not holders.is_generator(value):
                    yield (path, name), owner, value


def _mark_of(value: object) -> str:
    """Return a mark of data or of an iterator. Other objects have attributes of their own."""
    with contextlib.suppress(Exception):  # What cannot be read is known by its class.
        if _is_data(value) or _is_iterator(value) or _is_large(value):
            contents = Contents(only_samples=True)
            return digest.hashed(
                digest.Digester(Ownership(""), contents, only_marks=True).digest(value)
            )
    is_container = type(value) in anatomy.CONTAINERS
    return f"{type(value).__name__} {len(value) if is_container else ''}"  # type: ignore[arg-type]


def _is_iterator(value: object) -> bool:
    return hasattr(type(value), "__next__")


def _is_large(value: Any) -> bool:
    """Return whether the value is a container that is only sampled, or is not looked into."""
    if anatomy.is_array(value) or type(value) is torch.Tensor:
        return bool(value.nbytes > SMALL)
    return issubclass(type(value), anatomy.CONTAINERS) and len(value) > 100


def _is_data(value: Any, depth: int = _DEEPEST) -> bool:
    """Return whether the value is a number, a text, an array, or a container that has only such."""
    kind = type(value)
    if kind is torch.Tensor:
        return not value.is_shared()  # A copy would no longer be shared.
    if anatomy.is_array(value):
        return kind.__name__ == "ndarray" and (value.base is None or anatomy.is_array(value.base))
    if issubclass(kind, anatomy.CONTAINERS):
        return depth > 0 and all(_is_data(each, depth - 1) for each in digest.sample_of(value))
    return kind in ATOMS or (package_of(kind.__module__) == "numpy" and hasattr(kind, "item"))


class _TooLarge(Exception):
    """The pickle would take more than ``LARGEST`` bytes."""


class _Buffer(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > LARGEST:
            raise _TooLarge
        return super().write(data)


def _pickled(values: dict[Key, Any]) -> bytes:
    """Return the pickle of the values, or nothing if they have none or it is too large."""
    with contextlib.suppress(Exception):
        if all(getattr(each, "nbytes", 0) <= LARGEST for each in values.values()):
            buffer = _Buffer()
            pickle.dump(values, buffer)
            return buffer.getvalue()
    return b""


class Habits(NamedTuple):
    """What the methods of a class do to their attributes, by the attributes' names."""

    counted: set[object]  # A new value is computed from the old one.
    shuffled: set[object]
    filled: set[object]  # Elements are assigned to.
    advanced: set[object]  # It is given to `next`.
    sets_globals: bool


@per_class
def habits_of(kind: type) -> Habits:
    members = (each for base in kind.__mro__ for each in vars(base).values())
    codes = [each.__code__ for each in members if type(each) is types.FunctionType]
    found = Habits(set(), set(), set(), set(), any(map(_sets_globals, codes)))
    for code in (each for each in codes if each.co_name != "__init__"):
        for _, target, value in assignments.effects_in(code):
            if target is None and len(value.operands) > 1:
                function, argument = value.operands[:2]
                if function.last_name == "shuffle":
                    found.shuffled.add(argument.last_name)
                elif function.last_name == "next":
                    found.advanced.add(argument.last_name)
            elif target and target.parts and target.parts[-1].is_item:
                found.filled.add(target.parts[0].key)
            elif target and target.parts and _is_computed_from(value, target):
                found.counted.add(target.last_name)
    return found


def _sets_globals(code: types.CodeType) -> bool:
    return any(each.opname == "STORE_GLOBAL" for each in dis.get_instructions(code))


def _is_computed_from(value: Expression, target: Expression) -> bool:
    operands = value.operands if value.kind == OPERATION else ()
    return any(each == target or _is_computed_from(each, target) for each in operands)
