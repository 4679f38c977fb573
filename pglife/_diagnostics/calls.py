"""Describes what each rank gave to an operation, and finds how the ranks differ in that."""

import enum
import math
from collections.abc import Collection, Iterable, Sequence

import attrs

# These can finish on one rank before every rank has started them, and may still be moving data.
ROOTED = ("broadcast", "gather", "scatter", "reduce")
_MOST_TENSORS = 4

Tensors = tuple[tuple[str, tuple[int, ...] | None], ...]


class Term(enum.Enum):
    """Something that ranks must agree on in a collective.

    Its value completes the sentence "ranks gave one collective different ...".
    """

    OP = "operations"
    ROOT = "roots"
    DTYPE = "dtypes"
    SIZE = "sizes"
    SHAPE = "shapes"
    REDUCTION = "reduce ops"


def _as_tensors(values: Iterable[tuple[object, Sequence[int] | None]]) -> Tensors:
    return tuple(
        (str(dtype).removeprefix("torch."), None if shape is None else tuple(map(int, shape)))
        for dtype, shape in values
    )


@attrs.frozen(kw_only=True)
class Call:
    """An operation as one rank launched it. What is not known is empty."""

    owner: str = ""  # the key of its group's backend
    number: int = 0
    ranks: str = ""  # packed job ranks: the group's, or the peer of a send or receive
    op: str
    root: int | None = None  # a job rank
    given_root: int | None = None  # the root as the default group of that time counts, for display
    tensors: Tensors = attrs.field(default=(), converter=_as_tensors)
    reduction: str = ""
    tag: int = 0
    is_pending: bool = False
    thread: str = ""  # the launching thread's name, unless that opened the stage
    place: str = ""
    source: str = ""

    @property
    def is_p2p(self) -> bool:
        return self.op in ("send", "recv")

    @property
    def size(self) -> int:
        """This counts the values of its tensors, as far as their shapes are known."""
        return sum(math.prod(shape) for _, shape in self.tensors if shape is not None)

    @property
    def shapes(self) -> str:
        """These are its tensors as a report shows them, such as ``float32[4, 8]``."""
        shown = [f"{dtype}{'' if shape is None else list(shape)}" for dtype, shape in self.tensors]
        if len(shown) > _MOST_TENSORS:
            shown[_MOST_TENSORS:] = [f"... {self.size} values in all"]
        return ", ".join(shown)

    def value(self, term: Term) -> object:
        """Return the call's value of this term, or None if it is unknown or may rightly differ."""
        shapes = [shape for _, shape in self.tensors if shape is not None]
        values = {
            Term.OP: self.op.removesuffix("_coalesced"),
            Term.ROOT: self.root,
            Term.DTYPE: frozenset(dtype for dtype, _ in self.tensors) or None,
            Term.SIZE: self.size if shapes else None,
            Term.SHAPE: tuple(shapes) or None,
            Term.REDUCTION: self.reduction or None,
        }
        return values[term]

    def describe(self) -> str:
        """Return the call as a report shows it, such as ``all_reduce(float32[4], op=SUM)``."""
        shown = [self.shapes] if self.tensors else []
        if self.is_p2p and self.ranks.isdecimal():
            shown.append(f"{'to' if self.op == 'send' else 'from'} rank {self.ranks}")
        if self.root is not None:
            argument = "src" if self.op in ("broadcast", "scatter") else "dst"
            shown.append(f"{argument}={self.given_root}")
        if self.reduction:
            shown.append(f"op={self.reduction}")
        return f"{self.value(Term.OP)}({', '.join(shown)})"


def difference(calls: Collection[Call], terms: Iterable[Term] = Term) -> Term | None:
    """Return the first of the ``terms`` that two of the calls are known to differ in."""
    for term in terms:
        known_values = {each.value(term) for each in calls} - {None}
        if len(known_values) > 1:
            return term
    return None
