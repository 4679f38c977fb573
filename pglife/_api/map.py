"""``pglife.map``."""

import functools
from collections.abc import Callable
from typing import Any, Literal, Protocol, TypeVar, overload

from pglife._api.map_call import Sweep
from pglife._api.stage import ExceptionTypes
from pglife._diagnostics.failure import Failure
from pglife._errors import StageError
from pglife._options import options
from pglife._options.options import Duration, Folder, Names, Request
from pglife._os import handlers
from pglife._resume import key_digests
from pglife._resume.records import digest_of
from pglife._torch.patching import handling

T = TypeVar("T")
R = TypeVar("R")
T_co = TypeVar("T_co", covariant=True)


class Items(Protocol[T_co]):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> T_co: ...


@overload
def map(
    fn: Callable[[T], R],
    items: Items[T],
    *,
    ranks_each: int = 1,
    name: str | None = None,
    backend: str | None = None,
    timeout: Duration | None = None,
    deadline: Duration | None = None,
    retries: int = 0,
    retry_on: ExceptionTypes = Exception,
    resume: Folder | None = None,
    version: object = None,
    ignore: Names = (),
    return_exceptions: Literal[False] = False,
) -> list[R]: ...
@overload
def map(
    fn: Callable[[T], R],
    items: Items[T],
    *,
    ranks_each: int = 1,
    name: str | None = None,
    backend: str | None = None,
    timeout: Duration | None = None,
    deadline: Duration | None = None,
    retries: int = 0,
    retry_on: ExceptionTypes = Exception,
    resume: Folder | None = None,
    version: object = None,
    ignore: Names = (),
    return_exceptions: bool,
) -> list[R | StageError]: ...
def map(
    fn: Callable[[Any], Any],
    items: Items[Any],
    *,
    ranks_each: int = 1,
    name: str | None = None,
    backend: str | None = None,
    timeout: Duration | None = None,
    deadline: Duration | None = None,
    retries: int = 0,
    retry_on: ExceptionTypes = Exception,
    resume: Folder | None = None,
    version: object = None,
    ignore: Names = (),
    return_exceptions: bool = False,
) -> Any:
    """Run ``fn(item)`` once for each item, as a stage on a team of ``ranks_each`` ranks.

    A team that is free takes the next item. Every rank passes the same sequence, and gets the
    results in its order: each is that of the team's first member, with its tensors on the CPU.

    The other options are each item's, as in ``stage``. With ``resume``, a later run does only the
    items that have not finished, with any number of teams.

    A failed item disturbs no other. At the end, every rank raises the first one's ``StageError``,
    whose ``index`` is the item's. With ``return_exceptions``, each stands in the list instead.
    """
    options.plain_function(fn, "pglife.map")
    options.flag(return_exceptions, "return_exceptions")
    with handling.following():  # There may be no world yet.
        sketches = handlers.deferring(key_digests.of_items)(items, options.item_count(items))
        closely = handlers.deferring(key_digests.of_items)(items, len(items), closely=True)
    named = fn.func if isinstance(fn, functools.partial) else fn
    request = Request.of(
        "map",
        name=getattr(named, "__name__", type(named).__name__) if name is None else name,
        items=len(items),
        sketch=digest_of(sketches)[:8],
        ranks_each=ranks_each,
        backend=backend,
        timeout=timeout,
        deadline=deadline,
        retries=retries,
        retry_on=retry_on,
        resume=resume,
        version=version,
        ignore=ignore,
    )
    outcomes = Sweep(request, fn, items, sketches, closely).outcomes()
    if outcomes is None:
        return None  # on a rank that is no member of the enclosing stage
    for each in outcomes:
        if each.failure and not return_exceptions:
            raise Failure.decode(each.failure).error()
    return [Failure.decode(e.failure).error() if e.failure else e.value for e in outcomes]
