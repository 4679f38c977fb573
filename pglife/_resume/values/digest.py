"""Digests of any value, for inputs. They are the same in every process, whatever its hash seed."""

import contextlib
import hashlib
import io
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from pglife._resume.reach.flow import flow_of
from pglife._resume.reach.ownership import Ownership
from pglife._resume.values import anatomy, stamps, tools
from pglife._resume.values.anatomy import ATOMS, Form, Parts
from pglife._resume.values.contents import Contents

_CHUNK = 5000  # This many entries of a long container are pickled at a time.
_SAMPLED = 64


def hashed(*parts: object) -> str:
    """Return a digest of plain data, by its printed form."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def digest_of_atom(value: object) -> str:
    """Return a text that stands for a number or a string, without the time of this run."""
    if stamps.is_clock_reading(value):
        return "a time"
    if type(value) is str:
        if tools.is_tool(value):
            return "a tool"
        value = stamps.without_stamps(value)
    if type(value) is int:
        return hex(value)  # Python refuses to write a very long one in decimal.
    return hashlib.sha256(value).hexdigest() if type(value) is bytes else ascii(value)


class Digester:
    """Digests values together with all that they hold.

    With ``only_marks``, its digests only show a change within this process, and cost less.
    ``on_code`` is told of the user's own functions and classes, whose names it does not follow.
    """

    def __init__(
        self,
        ownership: Ownership,
        contents: Contents,
        *,
        only_marks: bool = False,
        on_code: Callable[[Any], object] = id,
    ) -> None:
        self._ownership = ownership
        self._contents = contents
        self._only_marks = only_marks
        self._on_code = on_code
        self._seen: dict[int, tuple[str, object]] = {}

    def digest(self, value: Any) -> str:
        """Return the value's digest, or raise if it cannot be read."""
        if type(value) in ATOMS or stamps.is_clock_reading(value):
            return digest_of_atom(value)
        if id(value) not in self._seen:
            self._seen[id(value)] = "itself", value
            self._seen[id(value)] = self._digest(value), value
        return self._seen[id(value)][0]

    def _digest(self, value: Any) -> str:
        parts = anatomy.parts_of(value, self._ownership)
        is_class = issubclass(type(value), type)
        if parts.form is Form.FUNCTION or (is_class and parts.form is Form.ATTRIBUTES):
            self._on_code(value)
        if is_class:
            return anatomy.name_of(value)
        children = [(suffix, self.digest(each)) for suffix, each in parts.children]
        if parts.form is Form.MODULE:
            own = *value.parameters(recurse=False), *value.buffers(recurse=False)
            children += [("", self.digest(each)) for each in own]
        return combined(parts, self.content(value, parts), children)

    def content(self, value: Any, parts: Parts) -> object:
        """Return what the value holds beside its head and its children."""
        read = self._contents.mark if self._only_marks else self._contents.digest
        if parts.form is Form.TENSOR:
            return read(value)
        if parts.form is Form.FUNCTION:
            return flow_of(value.__code__).digest(flow_of(value.__code__).whole)
        if parts.form is Form.BULK:
            return self._in_bulk(value)
        if parts.form is not Form.ARRAY:
            return None
        if value.dtype.hasobject:
            return value.shape, self._in_bulk(value)
        if parts.path and not self._only_marks:  # Its file stands for it.
            return str(value.dtype), value.shape, value.strides, self._contents.mark(value)
        return str(value.dtype), value.shape, read(value)

    def _in_bulk(self, value: Any) -> str:
        """Return a digest of a long container, or of an array of objects."""

        def whole() -> str:
            return self._of_rows(_rows_of(value))

        if not self._contents.only_samples:
            return self._contents.once(value, whole)
        sample = hashed(len(value), self._of_rows(sample_of(value)))
        return sample if self._only_marks else self._contents.remembered(value, sample, whole)

    def _of_rows(self, rows: Iterable[object]) -> str:
        found = hashlib.sha256()
        rest = iter(rows)
        while chunk := list(itertools.islice(rest, _CHUNK)):
            seen = dict(self._seen)
            found.update(self._pickled(chunk))
            self._seen = seen  # It would otherwise grow with the rows.
        return found.hexdigest()[:32]

    def _pickled(self, rows: list[object]) -> bytes:
        """Return the pickle of these rows if that is stable, and otherwise their digests."""
        # The pickler raises ValueError for a cycle.
        with contextlib.suppress(_HasSets, ValueError):
            buffer = io.BytesIO()
            _DigestPickler(buffer, self.digest).dump(rows)
            return buffer.getvalue()
        return ascii(list(map(self.digest, rows))).encode()


def combined(parts: Parts, content: object, children: list[tuple[str, str]]) -> str:
    """Return a value's digest, from its parts, its content and the digests of its children."""
    if parts.form is Form.TOOL:
        return "a tool"
    if parts.form is Form.CONSTANT and parts.path:  # A path counts as its text does.
        return digest_of_atom(parts.path)
    if [suffix for suffix, _ in children] == [""]:  # A wrapper counts as what it wraps.
        return children[0][1]
    unordered = sorted(each for each in children if each[0] == "{}")
    ordered = [each for each in children if each[0] != "{}"]
    return hashed(parts.head, digest_of_atom(parts.path), content, ordered, unordered)


def _rows_of(value: Any) -> Iterator[Any]:
    kind = type(value)
    if anatomy.is_array(value):
        return iter(value.flat)  # type: ignore[no-any-return]
    if issubclass(kind, dict):
        return iter(anatomy.entries_of(value).items() if kind is not dict else value.items())
    if issubclass(kind, set | frozenset):
        return iter(sorted(value, key=ascii))
    base: Any = next(each for each in anatomy.CONTAINERS if issubclass(kind, each))
    return base.__iter__(value)  # type: ignore[no-any-return]


def sample_of(value: Any) -> list[Any]:
    """Return a few rows of a long container, in a time that does not grow with it."""
    if type(value) in (list, tuple):
        return [*value[:: len(value) // _SAMPLED + 1], *value[-1:]]
    is_set = issubclass(type(value), set | frozenset)
    return list(itertools.islice(value if is_set else _rows_of(value), _SAMPLED))


class _HasSets(Exception):
    """The rows hold a set, whose order in a pickle would depend on the hash seed."""


class _DigestPickler(pickle.Pickler):
    """A pickler that writes plain data at the speed of C, and a digest for any other object."""

    def __init__(self, file: io.BytesIO, digest: Callable[[object], str]) -> None:
        super().__init__(file, 3)  # Later protocols write a set without asking.
        self._digest = digest
        self.fast = True  # Equal values are then written alike, whether or not they are one object.

    def reducer_override(self, value: Any) -> Any:
        if value is set or value is frozenset:
            raise _HasSets
        return NotImplemented if value is str else (str, (self._digest(value),))


def is_trainable(value: object) -> bool:
    """Return whether the value is a parameter, or another leaf that requires a gradient."""
    if not issubclass(type(value), torch.Tensor):
        return False
    tensor: Any = value
    return isinstance(tensor, torch.nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)
