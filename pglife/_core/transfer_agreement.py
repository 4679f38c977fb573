"""How the parts of a split agree on a transfer, before anything is overwritten."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NoReturn

from pglife._core import blame, entry, keys, ops, steps
from pglife._core.barrier import GO, Decide, digest_of
from pglife._core.job import BRIEFLY, Job
from pglife._core.scope import Scope
from pglife._diagnostics import places, report
from pglife._diagnostics.rank_snapshot import Activity
from pglife._errors import UsageError
from pglife._text import one_line, shown


class TransferAgreement:
    """The transfers with one ``source`` and ``to``. ``ranks`` are all the members of those."""

    def __init__(self, job: Job, scope: Scope, call: str, ranks: Sequence[int]) -> None:
        self._job, self._scope, self._call = job, scope, call
        self._among, self._series = steps.Among(scope.key, ranks), f"transfer-{digest_of(call)}"

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Even the failure of a stage inside one part leaves the other parts out of step."""
        job, scope = self._job, self._scope
        job.check()
        try:
            yield
        except BaseException as error:
            if job.failure:
                job.fail(scope, job.failure, BRIEFLY)
            elif not job.symptom_of(error):  # whose real cause the stage's exit finds
                blame.interrupt(job, scope, error)
            raise

    def common_plan(self, mine: str) -> str:
        """The first step of each call. Empty unless every rank has the same plan for it."""

        def decide(offers: dict[int, str]) -> bytes:
            first, *more = set(offers.values())
            return GO + first.encode() * (not more)

        return self._meet(mine, decide)

    def require_same(self, tensors: Mapping[str, str]) -> None:
        """Each has a name, and what must agree. The others learn of it at the next step."""
        job, scope = self._job, self._scope
        key = keys.step(scope.key, f"{self._series}-tensors", scope.counts[self._series])
        mine = {one_line(name, 2000): form for name, form in tensors.items()}
        lines = [str(job.rank), one_line(scope.plan.part_name or ""), *map("\t".join, mine.items())]
        if len(text := "\n".join(lines).encode()) > ops.MAX_VALUE:
            raise UsageError(
                f"transfer() was given {len(mine):,} tensors, whose names and shapes take more "
                f"than {ops.MAX_VALUE >> 20} MB. Send them in several calls."
            )
        scope.garbage.add(key)
        (first,) = job.call(ops.claim(key, text), within=scope.plan.timeout)
        rank, part, *rest = first.decode().split("\n")
        theirs = dict(line.split("\t") for line in rest)
        for name in sorted(theirs.keys() | mine.keys()) if theirs != mine else ():
            if theirs.get(name) != mine.get(name):
                self.refuse(
                    f"the tensor {shown(name)} is not the same on every rank of a transfer",
                    theirs=report.Side(int(rank), _has(part, theirs.get(name))),
                    mine=_has(lines[1], mine.get(name)),
                    remedy="Give every part the same names and shapes. A module's names lose "
                    "the prefixes of its wrappers, and a dict's do not.",
                )

    def before_connecting(self, offer: str, decide: Callable[[dict[int, str]], str]) -> str:
        """All the ranks learn what one decides. Then either all connect or none does."""
        scope = self._scope
        barrier = steps.numbered(scope, self._series, scope.counts[self._series] + 1, self._among)
        scope.garbage.update(barrier.keys(self._job.rank))

        def meet() -> bytes:
            return GO + self._meet(offer, lambda offers: GO + decide(offers).encode()).encode()

        return entry.go_ahead(self._job, scope, barrier, meet).removeprefix(GO).decode()

    def approve(self) -> str:
        """Every rank has found the new plan sound. Gives its name."""
        self._meet("", GO)
        return str(self._scope.counts[self._series])

    def refuse(
        self, cause: str, *, mine: str, remedy: str, theirs: report.Side | None = None
    ) -> NoReturn:
        job, scope = self._job, self._scope
        sides = [report.Side(job.rank, mine, *places.here()), *filter(None, [theirs])]
        remedy += " Nothing has been overwritten."
        job.fail(scope, failure := report.mismatch(scope.plan.name, cause, sides, remedy))
        job.check()
        raise failure.error()

    def _meet(self, offer: str, decide: Decide | bytes) -> str:
        job, scope = self._job, self._scope
        scope.count(self._series)
        result = steps.meet_next(
            job,
            scope,
            self._series,
            self._call,
            offer,
            decide,
            Activity.WEIGHT_TRANSFER,
            among=self._among,
        )
        if not result.startswith(GO):  # a rank has withdrawn, and has failed the stage
            job.hear(within=job.grace)
            job.check()
        return result.removeprefix(GO).decode()


def _has(part: str, form: str | None) -> str:
    return f"part '{part}' has {form or 'no such tensor'}"
