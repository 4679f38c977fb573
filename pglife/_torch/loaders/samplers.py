"""Refuses a ``DistributedSampler`` that took its numbers from another stage's default group.

torch reads the rank and the size once, as the sampler is built. In a stage of other ranks it would
then yield only a part of the data, or the same part on two ranks.
"""

import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.utils.data import DistributedSampler

from pglife._errors import UsageError
from pglife._text import shown
from pglife._torch.patching.installing import Patches
from pglife._torch.patching.table import DATA


class SamplerStage(NamedTuple):
    """The stage in which a sampler is built or used."""

    name: str
    ranks: Sequence[int]  # the members' job ranks


# A sampler's origin is the stage whose default group gave it its rank and size. It is None if the
# user gave both. The sampler holds it in this attribute, so that copies and pickles have it too. It
# is a plain tuple there, which loads without pglife.
ORIGIN = "_pglife_origin"

_built_kinds = weakref.WeakSet[type]()  # A later world checks the samplers of these classes too.


class Samplers:
    """The patches that note where a sampler is built, and check it where it is iterated."""

    def __init__(self, patches: Patches, here: Callable[[], SamplerStage]) -> None:
        self._patches = patches
        self._here = here
        self._adopted: tuple[SamplerStage, int] | None = None
        patches.wrap(f"{DATA}:DistributedSampler.__init__", self._build)
        for kind in list(_built_kinds):
            self._follow(kind)

    def note_adopted(self, world: SamplerStage, rank: int) -> None:
        """Note that the user's group was open before the world, so samplers may come from it."""
        self._adopted = world, rank
        self._follow(DistributedSampler)

    def _follow(self, kind: type) -> None:
        """Patch ``__iter__`` in a sampler's class, and in each base that has its own."""
        for each in kind.__mro__:
            if issubclass(each, DistributedSampler):
                self._patches.wrap(f"{DATA}:DistributedSampler.__iter__", self._iterate, on=each)

    def _build(
        self, build: Callable[..., None], sampler: Any, /, *args: Any, **kwargs: Any
    ) -> None:
        build(sampler, *args, **kwargs)
        given = inspect.signature(build).bind(sampler, *args, **kwargs).arguments
        is_explicit = given.get("num_replicas") is not None and given.get("rank") is not None
        vars(sampler)[ORIGIN] = None if is_explicit else tuple(self._here())
        _built_kinds.add(type(sampler))
        self._follow(type(sampler))

    def _iterate(self, iterate: Callable[[Any], Any], sampler: Any) -> Any:
        origin = self._origin_of(sampler)
        if origin is not None and dist.is_initialized():
            _require_fit(sampler, origin, self._here())
        return iterate(sampler)

    def _origin_of(self, sampler: Any) -> SamplerStage | None:
        """Return the stage that gave the sampler its numbers, or None if none is known to have."""
        if ORIGIN in vars(sampler):
            origin = vars(sampler)[ORIGIN]
            return None if origin is None else SamplerStage(*origin)
        if self._adopted is None:
            return None
        world, rank = self._adopted
        return world if _numbers_of(sampler) == (rank, len(world.ranks)) else None


def _numbers_of(sampler: Any) -> tuple[object, object]:
    return getattr(sampler, "rank", None), getattr(sampler, "num_replicas", None)


def _require_fit(sampler: Any, origin: SamplerStage, here: SamplerStage) -> None:
    """Raise if the sampler's numbers would not share the data out among this stage's ranks."""
    rank, size = _numbers_of(sampler)
    # The same members in another order still take one part each.
    if set(origin.ranks) == set(here.ranks):
        return
    if (rank, size) != (dist.get_rank(), dist.get_world_size()):
        raise UsageError(
            f"this {type(sampler).__name__} was built in stage {shown(origin.name)}, as rank "
            f"{rank} of {size}. In stage {shown(here.name)} this is rank {dist.get_rank()} of "
            f"{dist.get_world_size()}, so the ranks would not share out the data. Build the "
            "sampler and its loader in the stage that uses them. If these numbers are meant, give "
            "them as num_replicas= and rank= to a sampler that is built after pglife.world() opens."
        )
