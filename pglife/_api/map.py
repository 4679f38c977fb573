"""``pglife.map``: its arguments and its result. ``map_call.py`` runs the items."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeVar, overload

from pglife._api import keywords
from pglife._api.map_call import MapCall
from pglife._diagnostics.failure import Failure
from pglife._errors import StageError
from pglife._options import validation
from pglife._options.options import MapKeywords
from pglife._os import handlers
from pglife._resume import key_digests
from pglife._resume.records import digest_of
from pglife._torch.patching import handling

if TYPE_CHECKING:
    from typing_extensions import Unpack

T = TypeVar("T")
R = TypeVar("R")
T_co = TypeVar("T_co", covariant=True)


class Items(Protocol[T_co]):
    """A sequence from which a team can take any item by its index."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> T_co: ...


@overload
def map(
    fn: Callable[[T], R],
    items: Items[T],
    *,
    ranks_each: int = 1,
    name: str | None = None,
    return_exceptions: Literal[False] = False,
    **options: "Unpack[MapKeywords]",
) -> list[R]: ...
@overload
def map(
    fn: Callable[[T], R],
    items: Items[T],
    *,
    ranks_each: int = 1,
    name: str | None = None,
    return_exceptions: bool,
    **options: "Unpack[MapKeywords]",
) -> list[R | StageError]: ...
@keywords.in_signature(MapKeywords)
def map(
    fn: Callable[[Any], Any],
    items: Items[Any],
    *,
    ranks_each: int = 1,
    name: str | None = None,
    return_exceptions: bool = False,
    **options: Any,
) -> Any:
    """Run ``fn(item)`` once for each item, as a stage on a team of ``ranks_each`` ranks.

    A team that is free takes the next item. Every rank passes the same sequence, and gets the
    results in its order: each is that of the team's first member, with its tensors on the CPU.

    The other options are each item's, as in ``stage``. With ``resume``, a later run does only the
    items that have not finished, with any number of teams.

    A failed item disturbs no other. At the end, every rank raises the first one's ``StageError``,
    whose ``index`` is the item's. With ``return_exceptions``, each stands in the list instead.
    """
    keywords.refuse_unknown(map, options)
    validation.plain_function(fn, "pglife.map")
    validation.flag(return_exceptions, "return_exceptions")
    # There may be no world yet, and so nothing else that follows the user's signal handlers.
    with handling.following():
        digest_each = handlers.deferring(key_digests.of_items)
        rough_digests = digest_each(items, validation.item_count(items))
        close_digests = digest_each(items, len(items), closely=True)
    named = fn.func if isinstance(fn, functools.partial) else fn
    request = keywords.request_for(
        "map",
        name=getattr(named, "__name__", type(named).__name__) if name is None else name,
        items=len(items),
        items_digest=digest_of(rough_digests)[:8],
        ranks_each=ranks_each,
        **options,
    )
    outcomes = MapCall(request, fn, items, rough_digests, close_digests).outcomes()
    if outcomes is None:
        return None  # This rank is no member of the enclosing stage.
    for each in outcomes:
        if each.failure and not return_exceptions:
            raise Failure.decode(each.failure).error()
    return [
        Failure.decode(each.failure).error() if each.failure else each.value for each in outcomes
    ]
