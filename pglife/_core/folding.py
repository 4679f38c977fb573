"""What the watcher of a page's first rank does in a survey: it folds that page's answers."""

import math
from collections.abc import Callable

from pglife._core import keys, ops, survey
from pglife._core.job import Job
from pglife._diagnostics import folds
from pglife._diagnostics.rank_snapshot import Head


class Folder:
    """It never waits for a rank. Whoever asks reads for itself what no fold holds."""

    def __init__(self, job: Job, page: range, host_of: Callable[[int], int]) -> None:
        self._job, self._page, self._host_of = job, page, host_of
        self._question: bytes | None = None
        self._heads: dict[int, Head] = {}
        self.due = self._until = math.inf

    def listen(self) -> None:
        """Call when the watcher has been woken."""
        job = self._job
        (question,) = job.call(ops.peek(keys.to_fold(job.key)), within=math.inf)
        if question and question != self._question:
            self._question, self._heads, now = question, {}, job.clock.monotonic()
            self.due = now + survey.for_answers(job.size)
            self._until = now + survey.for_folds(job.size)

    def work(self) -> None:
        """Call once it is ``due``."""
        job, page, self.due = self._job, self._page, math.inf
        detail, number = map(int, (self._question or b"").split())
        silent = [rank for rank in page if rank not in self._heads]
        with job.reaching_store():
            heads = survey.heads_of(job.store, job.key, silent, math.inf)
        if fresh := {rank: each for rank, each in heads.items() if each.answers[detail] >= number}:
            self._heads |= fresh
            fold = folds.encode(self._heads, self._host_of)
            job.call(ops.put(keys.fold(job.key, page.start), fold), within=math.inf)
        if len(self._heads) < len(page) and job.clock.monotonic() < self._until:
            self.due = job.clock.monotonic() + survey.for_answers(job.size) / 4
