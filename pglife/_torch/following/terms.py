"""Reads an operation's terms: what it was given, as far as its ranks must agree on that.

They come from a hook, from the arguments of a Python call, or from the flight recorder. No tensor
is held.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch

from pglife._diagnostics.calls import ROOTED

_RECORDED = ("all_reduce", "all_gather", "broadcast", "reduce")  # Their inputs must be alike.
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


@attrs.define(weakref_slot=False)
class Terms:
    """The arguments of one operation, without its data.

    Nothing changes them. The class is not frozen only because that would slow each launch.
    """

    # The dtype and shape of each tensor. The shape is None where it may rightly differ.
    tensors: Sequence[tuple[object, Sequence[int] | None]] = ()
    root: int | None = None  # a rank of the group
    reduction: Any = None  # torch's ReduceOp, or options that hold one
    tag: int = 0

    @property
    def reduce_op(self) -> str:
        """Return the name of the reduce op, such as ``SUM``, or "" if there is none."""
        found = getattr(self.reduction, "reduceOp", self.reduction)
        return str(getattr(getattr(found, "op", found), "name", ""))


NO_TERMS = Terms()


def _compared_tensors(
    op: str, inputs: Sequence[Any], outputs: Sequence[Any], is_even: bool
) -> list[Any]:
    """Return the dtypes and shapes that every rank must give alike."""
    if op == "all_to_all" and not is_even:
        return [(each.dtype, None) for each in inputs[:1]]
    own, whole = (outputs, inputs) if "scatter" in op else (inputs, outputs)
    has_parts = len(whole) > 1 and op in ("all_gather", "reduce_scatter")
    if has_parts and len({each.shape for each in whole}) > 1:
        own = whole  # Its parts are uneven, and every rank lists them all.
    return [(each.dtype, each.shape) for each in own]


def of_hook(op: str, args: Any) -> Terms:
    """Return the terms that a hook is told of. Those lack the reduce op, the tag and splits."""
    if op == "all_reduce" and len(inputs := args.input_tensors) == 1:  # the most common call
        return Terms(((inputs[0].dtype, inputs[0].shape),))
    if op in ("send", "recv", "barrier"):
        return NO_TERMS
    outputs = args.output_tensors if "_" in op or op == "scatter" else ()
    root = args.root if op in ROOTED else None
    return Terms(_compared_tensors(op, args.input_tensors, outputs, False), root)


def of_call(op: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Terms:
    """Return the terms of a call of a ``ProcessGroup`` method.

    Each such method takes its outputs, if any, before its inputs.
    """
    if op == "all_reduce" and _is_one_tensor_and_options(args):  # the most common call
        ((tensor,), options) = args
        return Terms(((tensor.dtype, tensor.shape),), None, options)
    if op in ("send", "recv"):
        tag = kwargs.get("tag", args[-1] if len(args) > 1 else 0)
        try:
            moved = [(each.dtype, each.shape) for each in args[0]]
        except (AttributeError, IndexError, RuntimeError, TypeError):
            moved = []  # torch has the better error for such arguments.
        return Terms(moved, tag=tag if isinstance(tag, int) else 0)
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
        inputs = lists[1] if len(lists) > 1 else lists[0]
        try:
            tensors = _compared_tensors(op, inputs, lists[0], is_even)
        except (AttributeError, RuntimeError):
            return NO_TERMS  # torch has the better error for such arguments.
    reduction = rest[-1] if rest and "reduce" in op else None
    return Terms(tensors, root if isinstance(root, int) else None, reduction)


def _is_one_tensor_and_options(args: Sequence[Any]) -> bool:
    if len(args) != 2 or type(args[0]) is not list or len(args[0]) != 1:
        return False
    return type(args[0][0]) is torch.Tensor and not args[0][0].is_nested


def of_entry(op: str, entry: Mapping[str, Any]) -> Terms:
    """Return the terms in an entry of the flight recorder."""
    if op not in _RECORDED:
        return NO_TERMS
    dtypes = (_DTYPES.get(each, each.lower()) for each in entry.get("input_dtypes", ()))
    return Terms(list(zip(dtypes, entry.get("input_sizes", ()), strict=False)))
