"""One call of ``pglife.map``: its own stage, and that of each item."""

import collections
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, cast

import attrs

from pglife._api.decorated import DecoratedCall
from pglife._core import entry, life, queue
from pglife._core.job import Job
from pglife._core.scope import Scope
from pglife._core.voting import Votes
from pglife._diagnostics.failure import Failure
from pglife._groups.owned import ScopeResources
from pglife._groups.stage_groups import plan_stage
from pglife._options.options import Request
from pglife._os import handlers
from pglife._resume import key_digests, randomness
from pglife._resume.body import ItemKey, Shared
from pglife._resume.inputs.seeds import Seeds
from pglife._resume.records import digest_of
from pglife._resume.resuming import around, claim_folder, names_of, position_in
from pglife._teams import item_seeds
from pglife._teams.delivery import packed
from pglife._teams.layout import plan_map
from pglife._text import shown
from pglife._torch import parcels
from pglife._world.process import process


@attrs.define
class Outcome:
    value: Any = None
    failure: bytes = b""
    chain: str = ""  # the records of format 1 that the item has used, if any
    gave: str = ""  # a digest of its outcome, if it has a record


class Sweep:
    """The core's ``Worker``. A team's first member holds the outcomes of its items."""

    def __init__(
        self,
        request: Request,
        fn: Callable[[Any], Any],
        items: Any,
        sketches: Sequence[str],
        closely: Sequence[str],
    ) -> None:
        self._request, self._fn, self._items = request, fn, items
        self._of_items = request.of_an_item()
        self._outcomes: dict[int, Outcome] = {}
        # The first are the same on every rank, and the second are for records.
        self._roughly = _counted(sketches)
        self._closely = _counted(closely)

    def outcomes(self) -> list[Outcome] | None:
        history = process.history
        chain, item, mark = history.chain, history.item, history.mark()
        try:
            teams = DecoratedCall(self._request, functools.partial(self._work), plan_map).run()
        finally:
            history.chain, history.item = chain, item
            history.rewind(mark)
        if teams is None:
            return None
        history.count(self._call, self._count)
        found = {index: each for team in teams for index, each in team.items()}
        outcomes = [found[index] for index in range(len(found))]
        if any(each.chain for each in outcomes):
            history.chain = digest_of(self._chain, [each.chain for each in outcomes])
        if any(each.gave for each in outcomes):
            history.give(self._request.name, digest_of([each.gave for each in outcomes]))
        return outcomes

    def _work(self) -> dict[int, Outcome]:
        assert process.runtime
        job = process.runtime.job
        scope = job.scopes[-1]
        self._groups = groups = cast(ScopeResources, scope.groups)
        self._agree(job, scope)
        if self._request.resume and groups.rank == 0:  # or each item would fail by itself
            handlers.deferring(claim_folder)(process.runtime.locks, self._request.resume)
        state = randomness.capture(groups.devices)
        try:
            queue.work_through(job, scope, self)
        finally:
            item_seeds.seed(self._drawn, "after")  # for devices that are not the stage's
            randomness.restore(state, groups.devices)
        return self._outcomes

    def _agree(self, job: Job, scope: Scope) -> None:
        """On the earlier records, and on the seeds. A team's nth member takes the nth rank's."""
        givers, chosen = scope.plan.ranks[: self._request.ranks_each], Seeds.now()
        drawn = item_seeds.draw()

        history = process.history
        self._call = digest_of(names_of(job), around(job, history), position_in(job))

        def decide(offers: dict[int, str]) -> str:
            found = {rank: json.loads(offer) for rank, offer in offers.items()}
            chain = digest_of(sorted({each[0] for each in found.values()}))
            count = max(each[1] for each in found.values())
            return json.dumps([chain, count, [found[rank][2] for rank in givers]])

        own = [drawn, attrs.asdict(chosen)] * (job.rank in givers)
        offer = json.dumps([history.chain, history.count_of(self._call), own])
        self._chain, self._count, given = json.loads(entry.pool(job, scope, "start", offer, decide))
        self._drawn, noted = given[self._groups.rank]
        self._shared = Shared(Seeds(**noted))
        self._mark = history.mark()
        scope.raise_held()

    @handlers.deferring
    def _read(self, index: int) -> "tuple[functools.partial[Any], ItemKey]":
        """Return the call for an item, and what tells the item's record from others."""
        likeness = self._closely[index]
        read = functools.partial(self._items.__getitem__, index)
        try:
            function = functools.partial(self._fn, item := read())
            if not likeness.digest:
                (digest,) = key_digests.of_items([item], 1, closely=True)
                likeness = ItemKey(digest, likeness.repeat)
        except Exception:  # It is read again in its stage, which that fails.
            function = functools.partial(lambda: self._fn(read()))
        return function, likeness

    def run(self, index: int, /) -> bool:
        function, likeness = self._read(index)
        history = process.history
        history.rewind(self._mark)
        history.item = digest_of(self._call, self._count, *likeness)
        history.chain = before = digest_of(self._chain, *(() if self._request.resume else likeness))
        earlier = history.latest()
        seed = functools.partial(item_seeds.seed, self._drawn, tuple(self._roughly[index]))
        call = _Item(self._of_items, function, index, likeness, self._shared, seed)
        outcome = Outcome()
        if self._groups.rank == 0:
            self._outcomes[index] = outcome
        try:
            outcome.value = call.run()
        finally:
            outcome.chain = history.chain * (history.chain != before)
            given = sorted(set(history.latest()) - set(earlier))
            outcome.gave = digest_of(given) if given else ""
        return call.is_skipped

    def note_failure(self, index: int, cause: Failure, /) -> None:
        if outcome := self._outcomes.get(index):
            outcome.failure = attrs.evolve(cause, index=index, origin=0).encode()


def _counted(digests: Sequence[str]) -> list[ItemKey]:
    seen = collections.Counter[str]()
    return [ItemKey(each, seen.update([each]) or seen[each]) for each in digests]


def _fresh(value: Any, copies: dict[int, Any]) -> Any:
    """With new dicts and lists, so that ``config.pop("rate")`` does not reach a retry."""
    if id(value) in copies:
        return copies[id(value)]
    if type(value) is dict:
        copies.setdefault(id(value), {}).update(
            (key, _fresh(each, copies)) for key, each in value.items()
        )
    elif type(value) is list:
        copies.setdefault(id(value), []).extend(_fresh(each, copies) for each in value)
    elif type(value) is tuple:
        return tuple(_fresh(each, copies) for each in value)
    return copies.get(id(value), value)


class _Item(DecoratedCall):
    """Its ``Commit`` copies the result, which a later item on the team might change."""

    is_skipped = needs_all = False

    def __init__(
        self,
        request: Request,
        function: "functools.partial[Any]",
        index: int,
        likeness: ItemKey,
        shared: Shared,
        seed: Callable[[], None],
    ) -> None:
        planner = functools.partial(plan_stage, item=index)
        super().__init__(request, function, planner, likeness, shared)
        self._given, self._seed = function, seed

    def _body(self, scope: Scope) -> None:
        self._seed()
        given = self._given
        arguments = *given.args[:-1], *_fresh(given.args[-1:], {})
        self._function = functools.partial(given.func, *arguments, **given.keywords)
        self._invocation.function = self._function
        self.is_skipped = scope.is_skipped
        super()._body(scope)

    def _sharing(self, job: Job, error: BaseException | None) -> list[life.Commit]:
        return [self]

    def prepare(self, job: Job, scope: Scope) -> Sequence[str]:
        if job.rank == scope.plan.members[0]:
            parcel = packed(self._value, f"stage {shown(scope.plan.name)} is an item of a map")
            self._value = parcels.unpack(parcel.copy())
        return ()

    def commit(self, job: Job, scope: Scope, votes: Votes) -> None:
        pass
