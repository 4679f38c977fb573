"""Telling random initial weights from trained ones, since two initialisations are the same start.

A parameter is *surely* initial if one of torch's layers has drawn it and nothing has written to it
since. It is *likely* initial if it is noise among biases and norms that no optimizer has touched.
"""

import enum
import hashlib
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from pglife._torch import tensors

_READ = 2**16  # This many elements of each parameter are looked at.
_FEWEST = 32  # A smaller parameter says little of its spread.
_SIGNS = 48  # The signs of this many elements tell one draw from every other.
_SIGMAS = 6  # A statistic may be this many standard errors from what is expected.
_AFFINE = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


class Grade(enum.Enum):
    """How certain it is that a parameter is initial."""

    SURE = enum.auto()
    LIKELY = enum.auto()


class _Statistics:
    """The statistics of one parameter, and what they suggest.

    ``is_constant`` means that its values look chosen, ``is_noise`` that they look drawn around
    zero, and ``is_default`` that they look as torch's own layer would draw them.
    """

    def __init__(self, tensor: torch.Tensor, layer: nn.Module | None) -> None:
        self.tensor = tensor
        self.layer = layer
        values = tensors.local(tensor).reshape(-1)[:_READ].cpu().float()
        low, high = map(float, values.aminmax())
        self.count = len(values)
        self.signs = (values[:_SIGNS] > 0).tolist(), (values[-_SIGNS:] > 0).tolist()
        self.spread = float(values.square().mean().sqrt())
        self.writes = tensors.version(tensor)
        is_typed = torch.equal(values[:64], values[:64].double().round(decimals=3).float())
        self.is_constant = is_typed or (low == high and self.count > 1)
        self.is_noise = (
            not (self.is_constant or tensors.is_loaded(tensor))
            and tensor.grad is None
            and abs(float(values.mean())) < _SIGMAS * self.spread / math.sqrt(self.count)
        )
        self.bound = _default_bound(layer)
        # The bound may have been rounded to a narrower type, with the values.
        slack = 1 + torch.finfo(tensor.dtype).eps
        self.is_default = self.is_noise and max(-low, high) <= self.bound * slack
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            self.is_default = self.is_noise and _is_near(math.log(self.spread), 0, self.count)
            if layer.padding_idx is not None:  # The layer itself has then zeroed one row.
                self.writes -= 1


def _default_bound(layer: Any) -> float:
    """Return the bound of the uniform distribution that the layer draws from, or 0 if unknown."""
    if isinstance(layer, nn.RNNBase | nn.RNNCellBase):
        return 1 / math.sqrt(layer.hidden_size)
    weight = (
        dict(layer.named_parameters(recurse=False)).get("weight") if layer is not None else None
    )
    if isinstance(layer, _AFFINE) and weight is not None:
        return 1 / math.sqrt(max(1, math.prod(weight.shape[1:])))
    return 0.0


def _is_near(first: float, second: float, count: int) -> bool:
    """Return whether two logarithms of a spread may come from one distribution."""
    return abs(first - second) <= _SIGMAS / math.sqrt(count)


def grades(value: nn.Module | torch.Tensor) -> tuple[dict[int, Grade], list[float]]:
    """Return the grade of each initial parameter by its id, and their spread.

    The spread is the mean logarithm of their root mean squares, and the number of elements read.
    Two digests of their signs follow, which are the same for the same draw, even if it was scaled.
    Then comes a place for ``with_initialisers``, and those first two numbers for each parameter.
    """
    pairs: Iterable[tuple[torch.Tensor, nn.Module | None]]
    if isinstance(value, nn.Module):
        pairs = ((each, layer) for layer in value.modules() for each in layer.parameters(False))
    else:
        pairs = [(value, None)]
    by_id = {id(each): _Statistics(each, layer) for each, layer in pairs if _can_be_read(each)}
    vectors = [each for each in by_id.values() if each.tensor.dim() <= 1]
    is_untrained = all(map(_is_untrained, vectors))
    has_constants = any(each.is_constant for each in vectors)

    found: dict[int, Grade] = {}
    for key, stats in by_id.items():
        bias = by_id.get(id(getattr(stats.layer, "bias", None)))
        is_custom = stats.writes <= 1 and not (stats.bound or isinstance(stats.layer, nn.Embedding))
        if stats.is_default and stats.writes <= 1:
            found[key] = Grade.SURE if stats.writes else Grade.LIKELY  # A deep copy has no writes.
        elif stats.is_noise and (
            (bias and bias.is_constant) or (is_untrained and (has_constants or is_custom))
        ):
            found[key] = Grade.LIKELY
    large = [by_id[key] for key in found if by_id[key].count >= _FEWEST]
    count = sum(each.count for each in large)
    mean = sum(each.count * math.log(each.spread) for each in large) / max(1, count)
    own = [number for e in large for number in (round(math.log(e.spread), 4), e.count)]
    return found, [mean, count, *_digests_of_signs([by_id[key] for key in found]), 0, *own]


def with_initialisers(spread: list[float], initialisers: list[str]) -> list[float]:
    """Return the spread with a digest of the calls by which the user's code draws weights."""
    found = int(hashlib.sha256(ascii(initialisers).encode()).hexdigest()[:12], 16)
    return [*spread[:4], found, *spread[5:]]


def _digests_of_signs(drawn: list[_Statistics]) -> list[float]:
    """Return a digest of the first signs of each parameter, and one of later signs.

    Both are 0 for so few elements that two draws could have the same.
    """
    ends = [[sign for each in drawn for sign in each.signs[end]] for end in (0, 1)]
    # An initialisation of its own may have only positive values.
    if min(ends[0].count(True), ends[0].count(False)) < _SIGNS // 2:
        return [0, 0]
    return [int(hashlib.sha256(bytes(each)).hexdigest()[:12], 16) for each in ends]


def _is_untrained(vector: _Statistics) -> bool:
    """Return whether a bias or a norm's weight looks as if no optimizer has touched it."""
    is_drawn = vector.is_default if vector.bound else vector.is_noise
    return vector.is_constant or (is_drawn and vector.writes <= 1)


def _can_be_read(tensor: torch.Tensor) -> bool:
    is_float = tensor.dtype in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    return is_float and bool(tensors.address(tensor)) and tensors.local(tensor).numel() > 0


def is_same_spread(first: list[float], second: list[float]) -> bool:
    """Return whether two spreads of unequal weights may be two draws of one initialisation.

    If they have the same signs, they are one draw that something has changed.
    """
    if any(then == now != 0 for then, now in zip(first[2:4], second[2:4], strict=False)):
        return False
    # A record of an earlier release ends before the initialisers.
    if any(then != now for then, now in zip(first[4:5], second[4:5], strict=False)):
        return False
    each_parameter = zip(first[5::2], second[5::2], map(int, first[6::2]), strict=False)
    if not all(_is_near(*each) for each in each_parameter):
        return False
    return not first[1] or _is_near(first[0], second[0], int(first[1]))
