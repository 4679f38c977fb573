"""How the parts of a split agree on a transfer, before anything is overwritten."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NoReturn

from pglife._core import blame, entry, keys, ops, steps
from pglife._core.barrier import GO, Decide, decision_in
from pglife._core.comparing import digest_of, first_value
from pglife._core.job import BRIEFLY, Job
from pglife._core.scope import Scope
from pglife._diagnostics import places, report
from pglife._diagnostics.rank_snapshot import Activity
from pglife._errors import UsageError
from pglife._text import one_line, shown


class TransferAgreement:
    """The meetings for the transfers that have one ``source`` and ``to``.

    ``ranks`` are the members of all those parts, and ``call`` is the call as the user wrote it.
    """

    def __init__(self, job: Job, scope: Scope, call: str, ranks: Sequence[int]) -> None:
        self._job = job
        self._scope = scope
        self._call = call
        self._among = steps.Among(scope.key, ranks)
        self._series = f"transfer-{digest_of(call)}"

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Fail the split if the block raises, since its parts would be out of step.

        That holds even for the failure of a stage inside one part.
        """
        job = self._job
        scope = self._scope
        job.check()
        try:
            yield
        except BaseException as error:
            if job.failure:
                job.fail(scope, job.failure, BRIEFLY)
            elif not job.symptom_of(error):  # The stage's exit finds the cause of a symptom.
                blame.interrupt(job, scope, error)
            raise

    def common_plan(self, mine: str) -> str:
        """Return the name of the plan that every rank has for this call, or an empty text if none
        does.

        Each call of ``transfer`` begins with this.
        """

        def decide(offers: dict[int, str]) -> str:
            first, *others = set(offers.values())
            return "" if others else first

        return self._meet(mine, decide)

    def require_same(self, tensors: Mapping[str, str]) -> None:
        """Fail the split if this rank's tensors differ from those of the first rank to come.

        ``tensors`` has what must agree, by name. The others learn of a difference at the next
        meeting.
        """
        job = self._job
        scope = self._scope
        key = keys.step(scope.key, f"{self._series}-tensors", scope.counts[self._series])
        mine = {one_line(name, 2000): form for name, form in tensors.items()}
        lines = [str(job.rank), one_line(scope.plan.part_name or ""), *map("\t".join, mine.items())]
        text = "\n".join(lines).encode()
        if len(text) > ops.MAX_VALUE:
            raise UsageError(
                f"transfer() was given {len(mine):,} tensors, whose names and shapes take more "
                f"than {ops.MAX_VALUE >> 20} MB. Send them in several calls."
            )
        first, _ = first_value(job, scope, key, text, scope.plan.timeout)
        rank, part, *rest = first.decode().split("\n")
        theirs = dict(line.split("\t") for line in rest)
        if theirs == mine:
            return
        for name in sorted(theirs.keys() | mine.keys()):
            if theirs.get(name) != mine.get(name):
                self.refuse(
                    f"the tensor {shown(name)} is not the same on every rank of a transfer",
                    theirs=report.Side(int(rank), _has(part, theirs.get(name))),
                    mine=_has(lines[1], mine.get(name)),
                    remedy="Give every part the same names and shapes. A module's names lose "
                    "the prefixes of its wrappers, and a dict's do not.",
                )

    def before_connecting(self, offer: str, decide: Decide) -> str:
        """Return what one rank decides from all offers.

        Then either all ranks connect or none does.
        """
        scope = self._scope
        barrier = steps.numbered(scope, self._series, scope.counts[self._series] + 1, self._among)
        scope.written_keys.update(barrier.keys(self._job.rank))

        def meet() -> bytes:
            return GO + self._meet(offer, decide).encode()

        return decision_in(entry.go_ahead(self._job, scope, barrier, meet))

    def approve(self) -> str:
        """Wait until every rank has found the new plan sound, and return the plan's name."""
        self._meet("", GO)
        return str(self._scope.counts[self._series])

    def refuse(
        self, cause: str, *, mine: str, remedy: str, theirs: report.Side | None = None
    ) -> NoReturn:
        """Fail the split over a mismatch, and raise that."""
        job = self._job
        scope = self._scope
        sides = [report.Side(job.rank, mine, *places.here()), *filter(None, [theirs])]
        remedy += " Nothing has been overwritten."
        failure = report.mismatch(scope.plan.name, cause, sides, remedy)
        job.fail(scope, failure)
        job.check()
        raise failure.error()

    def _meet(self, offer: str, decide: Decide | bytes) -> str:
        self._scope.count(self._series)
        return steps.gather(
            self._job,
            self._scope,
            self._series,
            self._call,
            offer,
            decide,
            activity=Activity.WEIGHT_TRANSFER,
            among=self._among,
        )


def _has(part: str, form: str | None) -> str:
    return f"part '{part}' has {form or 'no such tensor'}"
