"""In a survey of a large job, the watcher of each page's first rank folds that page's answers.

To fold is to store the answers of ranks that are alike as one. Whoever asks then reads one key for
each page.
"""

import math
from collections.abc import Callable

from pglife._core import keys, ops, survey
from pglife._core.job import Job
from pglife._diagnostics import folds
from pglife._diagnostics.rank_snapshot import Head


class Folder:
    """Folds the answers of one page.

    It never waits: whoever asks reads for itself what no fold holds.
    """

    def __init__(self, job: Job, page: range, host_of: Callable[[int], int]) -> None:
        self._job = job
        self._page = page
        self._host_of = host_of
        self._question: bytes | None = None
        self._heads: dict[int, Head] = {}
        self.due = math.inf  # when to call `work`
        self._until = math.inf  # when to give up on the ranks that have not answered

    def listen(self) -> None:
        """Look for a new survey to fold. The watcher calls this when it has been woken."""
        job = self._job
        (question,) = job.call(ops.peek(keys.to_fold(job.key)), within=math.inf)
        if question and question != self._question:
            self._question = question
            self._heads = {}
            now = job.clock.monotonic()
            self.due = now + survey.for_answers(job.size)
            self._until = now + survey.for_folds(job.size)

    def work(self) -> None:
        """Fold the answers that have come. The watcher calls this once it is ``due``."""
        job = self._job
        page = self._page
        self.due = math.inf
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
