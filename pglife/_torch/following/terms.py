"""What an operation was given, as far as its ranks must agree on it. No tensor is kept."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from pglife._diagnostics.calls import ROOTED

_RECORDED = ("all_reduce", "all_gather", "broadcast", "reduce")  # whose inputs are alike
_DTYPES = {
    "Half": "float16",
    "Float": "float32",
    "Double": "float64",
    "Byte": "uint8",
    "Char": "int8",
    "Short": "int16",
    "Int": "int32",
    "Long": "int64",
}


class Terms(NamedTuple):
    tensors: Sequence[tuple[object, Sequence[int] | None]] = ()  # no shape where it may differ
    root: int | None = None  # a rank of the group
    reduction: Any = None  # torch's ReduceOp, or options that hold one
    tag: int = 0

    @property
    def reduce_op(self) -> str:
        found = getattr(self.reduction, "reduceOp", self.reduction)
        return str(getattr(getattr(found, "op", found), "name", ""))


def _of(op: str, inputs: Sequence[Any], outputs: Sequence[Any], is_even: bool) -> list[Any]:
    if op == "all_to_all" and not is_even:
        return [(each.dtype, None) for each in inputs[:1]]
    own, whole = (outputs, inputs) if "scatter" in op else (inputs, outputs)
    if op in ("all_gather", "reduce_scatter") and len({each.shape for each in whole}) > 1:
        own = whole  # its parts are uneven, and every rank lists them all
    return [(each.dtype, each.shape) for each in own]


def of_hook(op: str, args: Any) -> Terms:
    """A hook is told of no reduce op, tag or split."""
    if op in ("send", "recv", "barrier"):
        return Terms()
    outputs = args.output_tensors if "_" in op or op == "scatter" else ()
    root = args.root if op in ROOTED else None
    return Terms(_of(op, args.input_tensors, outputs, False), root)


def of_call(op: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Terms:
    """For a method of ``ProcessGroup``. Each takes its outputs, if any, before its inputs."""
    if op in ("send", "recv"):
        tag = kwargs.get("tag", args[-1] if args[1:] else 0)
        return Terms(tag=tag if isinstance(tag, int) else 0)
    lists: list[Sequence[Any]] = []
    for value in args:
        if not isinstance(value, (torch.Tensor, list)):
            break
        found = value if isinstance(value, list) else [value]
        lists.append(found[0] if found and isinstance(found[0], list) else found)
    rest = [*args[len(lists) :], *kwargs.values()]
    root = getattr(rest[0], "rootRank", rest[0]) if rest and op in ROOTED else None
    tensors = []
    if lists and not any(isinstance(each, (torch.Tensor, list)) for each in kwargs.values()):
        is_even = len(lists) == 4 and not any(lists[2:])  # all_to_all_single with no splits
        try:
            tensors = _of(op, lists[:2][-1], lists[0], is_even)
        except (AttributeError, RuntimeError):
            return Terms()  # torch has the better error for such arguments
    reduction = rest[-1] if rest and "reduce" in op else None
    return Terms(tensors, root if isinstance(root, int) else None, reduction)


def of_entry(op: str, entry: Mapping[str, Any]) -> Terms:
    """From the flight recorder."""
    if op not in _RECORDED:
        return Terms()
    dtypes = (_DTYPES.get(each, each.lower()) for each in entry.get("input_dtypes", ()))
    return Terms(list(zip(dtypes, entry.get("input_sizes", ()), strict=False)))
