"""How one call of ``pglife.map`` runs.

The map is a scope whose parts are its teams. In its body each team takes items from the core's
queue, and runs each as a stage of its own. At the end the teams share their outcomes.
"""

import collections
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, cast

import attrs

from pglife._api import keywords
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
from pglife._storage.location import Location
from pglife._teams import item_seeds
from pglife._teams.delivery import packed
from pglife._teams.layout import plan_map
from pglife._text import shown
from pglife._torch import parcels
from pglife._world.process import process


@attrs.define
class Outcome:
    """What became of one item. The teams send these to every rank at the end of the map."""

    value: Any = None
    failure: bytes = b""  # the encoded `Failure`, if the item has failed
    chain: str = ""  # a digest of the records of format 1 that the item has used, if any
    result_digest: str = ""  # a digest of what its stages gave, if they have records


def request_for_items(of_map: Request) -> Request:
    """Return the request for each item's stage, which is derived from the map's own request."""
    changes: dict[str, Any] = {
        "kind": "stage",
        "items": None,
        "ranks_each": 1,
        "reuse": True,
        "share": True,
        # The map itself listens for the signals.
        "stop_on": (),
        # An item may change the working directory.
        "resume": of_map.resume.absolute()
        if isinstance(of_map.resume, Location)
        else of_map.resume,
    }
    # This digests the map's `version` a second time, which is how stored records name it.
    return keywords.request_for(**(attrs.asdict(of_map, recurse=False) | changes))


class MapCall:
    """One call of ``pglife.map`` on one rank. It is the ``ItemRunner`` of ``_core/queue.py``.

    A team's first member holds the outcomes of the team's items.
    """

    def __init__(
        self,
        request: Request,
        fn: Callable[[Any], Any],
        items: Any,
        rough_digests: Sequence[str],
        close_digests: Sequence[str],
    ) -> None:
        self._request = request
        self._fn = fn
        self._items = items
        self._item_request = request_for_items(request)
        self._outcomes: dict[int, Outcome] = {}
        # The rough keys are the same on every rank, and seed the items. The close keys tell more
        # items apart, and name their records.
        self._rough_keys = _item_keys(rough_digests)
        self._close_keys = _item_keys(close_digests)

    def outcomes(self) -> list[Outcome] | None:
        """Run the map, and return each item's outcome in order, or None on a non-member."""
        history = process.history
        # Each rank runs other items, so what those add to its history is undone afterwards. The
        # map as a whole is then added, in the same way on every rank.
        chain = history.chain
        item = history.item
        savepoint = history.savepoint()
        try:
            work = functools.partial(self._work)
            users_code = functools.partial(self._fn)
            teams = DecoratedCall(self._request, work, plan_map, users_code=users_code).run()
        finally:
            history.chain = chain
            history.item = item
            history.rewind(savepoint)
        if teams is None:
            return None
        history.count(self._call, self._count)
        found = {index: each for team in teams for index, each in team.items()}
        outcomes = [found[index] for index in range(len(found))]
        if any(each.chain for each in outcomes):
            history.chain = digest_of(self._chain, [each.chain for each in outcomes])
        if any(each.result_digest for each in outcomes):
            history.give(self._request.name, digest_of([each.result_digest for each in outcomes]))
        return outcomes

    def _work(self) -> dict[int, Outcome]:
        """Run the map's body, and return the outcomes that this rank holds, by index."""
        assert process.runtime
        job = process.runtime.job
        scope = job.scopes[-1]
        self._groups = groups = cast(ScopeResources, scope.groups)
        self._agree(job, scope)
        if self._request.resume and groups.rank == 0:
            # An unusable folder fails the map here, and not each item by itself.
            handlers.deferring(claim_folder)(process.runtime.folders, self._request)
        state = randomness.capture(groups.devices)
        try:
            queue.work_through(job, scope, self)
        finally:
            # Only the stage's own devices get their state back, so the others get a new seed.
            item_seeds.seed(self._drawn, "after")
            randomness.restore(state, groups.devices)
        return self._outcomes

    def _agree(self, job: Job, scope: Scope) -> None:
        """Agree with all ranks on the earlier records, and on the seeds.

        The nth member of every team takes the seeds of the map's nth rank, so that an item's result
        does not depend on the team that runs it.
        """
        seeding_ranks = scope.plan.ranks[: self._request.ranks_each]
        chosen = Seeds.now()
        drawn = item_seeds.draw()

        history = process.history
        self._call = digest_of(names_of(job), around(job, history), position_in(job))

        def decide(offers: dict[int, str]) -> str:
            found = {rank: json.loads(offer) for rank, offer in offers.items()}
            chain = digest_of(sorted({chain for chain, _, _ in found.values()}))
            count = max(count for _, count, _ in found.values())
            return json.dumps([chain, count, [found[rank][2] for rank in seeding_ranks]])

        # An offer holds the rank's chain, its count of this call, and its seeds if they are needed.
        own = [drawn, attrs.asdict(chosen)] if job.rank in seeding_ranks else []
        offer = json.dumps([history.chain, history.count_of(self._call), own])
        self._chain, self._count, given = json.loads(
            entry.gather(job, scope, "start", offer, decide)
        )
        self._drawn, noted = given[self._groups.rank]
        self._shared = Shared(Seeds(**noted))
        self._savepoint = history.savepoint()
        scope.raise_held()

    @handlers.deferring
    def _read(self, index: int) -> "tuple[functools.partial[Any], ItemKey]":
        """Return the call for an item, and what tells the item's record from others."""
        item_key = self._close_keys[index]
        read = functools.partial(self._items.__getitem__, index)
        try:
            item = read()
            function = functools.partial(self._fn, item)
            if not item_key.digest:
                (digest,) = key_digests.of_items([item], 1, closely=True)
                item_key = ItemKey(digest, item_key.repeat)
        except Exception:  # The item is read again inside its stage, so that the error fails that.
            function = functools.partial(lambda: self._fn(read()))
        return function, item_key

    def run(self, index: int, /) -> bool:
        """Run one item's stage, and return whether a record let it be skipped."""
        function, item_key = self._read(index)
        history = process.history
        history.rewind(self._savepoint)
        history.item = digest_of(self._call, self._count, *item_key)
        if self._request.resume:
            chain_before = digest_of(self._chain)
        else:
            chain_before = digest_of(self._chain, *item_key)
        history.chain = chain_before
        earlier = history.latest()
        seed = functools.partial(item_seeds.seed, self._drawn, tuple(self._rough_keys[index]))
        call = _ItemCall(self._item_request, function, index, item_key, self._shared, seed)
        outcome = Outcome()
        if self._groups.rank == 0:
            self._outcomes[index] = outcome
        try:
            outcome.value = call.run()
        finally:
            if history.chain != chain_before:
                outcome.chain = history.chain
            given = sorted(set(history.latest()) - set(earlier))
            outcome.result_digest = digest_of(given) if given else ""
        return call.is_skipped

    def note_failure(self, index: int, cause: Failure, /) -> None:
        if outcome := self._outcomes.get(index):
            outcome.failure = attrs.evolve(cause, index=index, origin=0).encode()


def _item_keys(digests: Sequence[str]) -> list[ItemKey]:
    """Return a key for each digest. Items with equal digests are told apart by a count."""
    seen = collections.Counter[str]()
    keys = []
    for digest in digests:
        seen[digest] += 1
        keys.append(ItemKey(digest, seen[digest]))
    return keys


def _with_new_containers(value: Any, copies: dict[int, Any]) -> Any:
    """Copy the dicts and lists in a value, so that ``config.pop("rate")`` does not reach a retry.

    ``copies`` holds the copies so far by the original's id, which preserves sharing and cycles.
    """
    if id(value) in copies:
        return copies[id(value)]
    if type(value) is dict:
        copies.setdefault(id(value), {}).update(
            (key, _with_new_containers(each, copies)) for key, each in value.items()
        )
    elif type(value) is list:
        copies.setdefault(id(value), []).extend(
            _with_new_containers(each, copies) for each in value
        )
    elif type(value) is tuple:
        return tuple(_with_new_containers(each, copies) for each in value)
    return copies.get(id(value), value)


class _ItemCall(DecoratedCall):
    """The stage of one item.

    It is its own ``Commit``, which copies the result, since a later item on the team might change
    it.
    """

    is_skipped = False
    needs_all = False  # As a `Commit`, this needs no barrier.

    def __init__(
        self,
        request: Request,
        function: "functools.partial[Any]",
        index: int,
        item_key: ItemKey,
        shared: Shared,
        seed: Callable[[], None],
    ) -> None:
        planner = functools.partial(plan_stage, item=index)
        super().__init__(request, function, planner, item_key, shared)
        self._given = function
        self._seed = seed

    def _body(self, scope: Scope) -> None:
        self._seed()
        given = self._given
        # The item is the last argument. Any before it come from the user's own `partial`.
        arguments = *given.args[:-1], *_with_new_containers(given.args[-1:], {})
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
