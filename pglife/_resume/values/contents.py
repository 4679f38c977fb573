"""Hashing the bytes of tensors and arrays: digests for later runs, and cheaper marks for this."""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import torch

from pglife._torch import tensors

T = TypeVar("T")

SMALL = 2**20  # Up to this many bytes, the mark is the digest.
_CHUNK = 2**24


class Contents:
    """A cache of the digests of large values, which last as long as their marks stay the same.

    The items of a map share one that only samples, so that an item's cost does not grow with the
    data that all of them read. It stops sampling if their code may write to a few elements.
    """

    def __init__(self, *, only_samples: bool = False) -> None:
        self.only_samples = only_samples
        self._is_shared = only_samples
        self.initial: set[str] = set()  # the digests of random initial weights
        self._known: dict[object, tuple[Any, object]] = {}
        self._earlier: dict[object, tuple[Any, object]] = {}
        self._marks: dict[int, tuple[str, object]] | None = None

    @contextlib.contextmanager
    def unchanging(self) -> Iterator[None]:
        """Return a context in which no value changes, so that each is marked only once."""
        self._marks = {}
        try:
            yield
        finally:
            self._marks = None

    def stop_sampling(self) -> None:
        """Mark whole values from now on."""
        self.only_samples = False
        if self._marks:
            self._marks.clear()

    def forget_unused(self) -> None:
        """Forget what has not been asked for since the last such call."""
        self._earlier, self._known = self._known, {}

    def once(self, value: object, mark: Callable[[], str]) -> str:
        """Return ``mark()``, computed only once for this value inside ``unchanging``."""
        if self._marks is None:
            return mark()
        if id(value) not in self._marks:
            self._marks[id(value)] = mark(), value
        return self._marks[id(value)][0]

    def remembered(self, value: object, mark: str, digest: Callable[[], T]) -> T:
        """Return ``digest()``, computed only once for as long as the value has this mark."""
        key = id(value), mark
        if key not in self._known:
            # A sample does not prove that a value with this id is the same, so the value is held.
            held = value if self.only_samples else None
            self._known[key] = self._earlier.get(key) or (digest(), held)
        return cast(T, self._known[key][0])

    def graded(self, value: object, digests: list[str], grade: Callable[[Any], T]) -> T:
        """Return what ``grade`` says of a model whose tensors have these digests."""
        if not self._is_shared:
            return grade(value)
        return self.remembered(value, " ".join(digests), lambda: grade(value))

    def code_in(self, value: object, found: list[Any]) -> list[Any]:
        """Return the user's functions and classes in a long container, of which ``found`` were met.

        A digest that comes from the cache meets none, so those from the first time are remembered.
        """
        return self.remembered(value, "code", lambda: found) if self.only_samples else found

    def mark(self, value: Any) -> str:
        """Return a cheap digest of a tensor or array, which only shows a change in this process."""
        return self.once(value, lambda: self._mark(value))

    def _mark(self, value: Any) -> str:
        if _size_of(value) <= SMALL:
            return _digest(value)
        if isinstance(value, torch.Tensor):
            sums = "" if self.only_samples else tensors.checksum(value)
            return f"{tensors.version(value)} {tensors.sample(value)} {sums}"
        if self.only_samples or getattr(value, "filename", None):
            return _digest(value.flat[:: value.size // 1024 | 1])
        return _checksum(value)

    def digest(self, value: Any) -> str:
        """Return a digest of all the content. For an array, this covers only its bytes."""
        mark = self.mark(value)
        if _size_of(value) <= SMALL:
            return mark
        return self.remembered(value, mark, lambda: _digest(value))


def _size_of(value: Any) -> int:
    if isinstance(value, torch.Tensor):
        return tensors.local(value).nbytes if tensors.address(value) else 0
    return int(value.nbytes)


def _digest(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return _digest_of_tensor(value)
    found = hashlib.sha256()
    for chunk in _chunks(value):
        found.update(chunk)
    return found.hexdigest()


def _digest_of_tensor(tensor: torch.Tensor) -> str:
    if torch.nn.parameter.is_lazy(tensor):
        return "lazy"
    if tensors.address(tensor):
        return tensors.digest(tensors.local(tensor))
    return " ".join([str(tensor.dtype), *map(_digest_of_tensor, tensors.pieces_of(tensor))])


def _chunks(array: Any) -> Iterator[Any]:
    """Yield an array's bytes in pieces, since it may be mapped from a file larger than memory."""
    rows = array.reshape(-1) if array.flags.c_contiguous else array.flat
    step = max(1, _CHUNK // max(1, array.itemsize))
    for start in range(0, array.size if array.itemsize else 0, step):
        yield rows[start : start + step].__array__().view("u1")


def _checksum(array: Any) -> str:
    """Return a digest of sums by rows and by columns, which shows an exchange of elements too."""
    found = hashlib.sha256()
    for chunk in _chunks(array):
        whole = len(chunk) // 4096 * 4096
        table = chunk[:whole].view("u8").reshape(-1, 512)
        for part in table.sum(0), table.sum(1), chunk[whole:]:
            found.update(part)
    return found.hexdigest()
