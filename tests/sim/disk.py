"""A model of a run's folder, on which the real protocol looks for records and writes them."""

import collections
import contextlib

from pglife._core import record_protocol, voting
from pglife._core.ports import Fault
from tests.sim.groups import TransportError, symptom_of

FINISHED = 99  # the number of a finished record, which is newer than any progress


class Disk:
    """Once a record has its name it is whole, and from then on there is always one."""

    def __init__(self, scheduler, size):
        self._scheduler, self._size = scheduler, size
        self.drafts = collections.defaultdict(dict)  # each member's step, and then the seal
        self.records, self.newest = {}, 0
        self.skips = {}  # whether the first rank to decide has skipped each stage
        self.is_stale = False  # whether an input of the finished record has changed
        self.mail = collections.defaultdict(collections.deque)

    def check(self):
        for files in self.records.values():
            steps = {files.get(member) for member in range(self._size)}
            if "seal" not in files or len(steps) != 1 or None in steps:
                self._scheduler.violate(f"a record is not whole: {files}")
        if max(self.records, default=0) < self.newest:
            self._scheduler.violate("the newest record has been lost")
        self.newest = max(self.records, default=0)


class Draft:
    def __init__(self, rank, scope, number, step):
        self._rank, self._disk, self._group = rank, rank.cluster.disk, scope.groups.group
        self._name, self._number, self._step = (scope.key, number), number, step

    @contextlib.contextmanager
    def _changing(self):
        self._rank.scheduler.step()
        yield self._disk.drafts
        self._disk.check()

    def send(self, member, data):
        self._rank.scheduler.step()
        self._disk.mail[self._name, self._rank.rank, member].append(data)

    def receive(self, member):
        rank, group = self._rank, self._group
        box, peer = self._disk.mail[self._name, member, rank.rank], rank.cluster.ranks[member]

        def is_over():
            return box or peer.is_dead or group.wires.closed & {member, rank.rank}

        has_ended = rank.scheduler.block(is_over, group.timeout)
        if not box:
            raise TransportError(timed_out=not has_ended)
        return box.popleft()

    def plan(self):
        return b"plan"

    def divide(self, plans):
        return plans

    def write(self, share):
        with self._changing() as drafts:
            drafts[self._name][self._rank.rank] = self._step
        return b"receipt"

    def seal(self, receipts):
        with self._changing() as drafts:
            drafts[self._name]["seal"] = True

    def confirm(self):
        pass

    def publish(self):
        with self._changing() as drafts:
            self._disk.records[self._number] = drafts.pop(self._name)

    def prune(self):
        for number in [each for each in self._disk.records if each < self._number]:
            with self._changing():
                self._disk.records.pop(number, None)

    def discard(self):
        with self._changing() as drafts:
            drafts.pop(self._name, None)


class RecordStore:
    """The core's ``RecordStore`` and a ``Commit``, and with ``keep`` its ``Source``."""

    ends_together = True

    def __init__(self, rank, scope):
        self._rank, self._scope, self._disk = rank, scope, rank.cluster.disk
        self._is_due = self._has_ended = False

    def history(self):
        return ""

    def look(self, history):
        self._rank.scheduler.step()
        return str(self._disk.newest)

    def merge(self, histories):
        return ""

    def compare(self, history, finding):
        """Only a finished record is compared at the entry. The last rank may object to it."""
        self._rank.work()
        self._number = int(finding)
        is_last = self._rank.rank == self._rank.job.size - 1
        return "objects" * (is_last and self._disk.is_stale) if self._number == FINISHED else None

    def weigh(self, objections):
        return max(objections.values())

    def inspect(self, objections):
        self._rank.work()
        self._number *= not objections
        record = self._disk.records.get(self._number, {})
        self.done = self._fetched = record.get(self._rank.rank, 0)
        skips = self._number == FINISHED
        if self._disk.skips.setdefault(self._scope.key, skips) != skips:
            self._rank.scheduler.violate("one rank skips a stage that another runs")
        return skips

    def keep(self, items, *, can_put_back, save_at):
        self._items, self.can_put_back, self._save_at = items, can_put_back, save_at
        return self

    def fetch(self):
        self._fetched += 1
        return self._fetched <= self._items

    def own_votes(self):
        self._is_due |= self._rank.rank == 0 and self.done == self._save_at
        return voting.stop(self._rank.job.stop_signal) + [voting.SAVE] * self._is_due

    def act(self, votes, *, now):
        self._is_due = not now and (self._is_due or voting.SAVE in votes)
        self._has_ended = voting.END in votes
        if now:
            is_exact = self.can_put_back or voting.END in votes or self._fetched == self.done
            self._write(self._number + 1, self.done if is_exact else None)
            if voting.signal_in(votes):
                self._scope.groups.await_record()

    def _write(self, number, step):
        rank, job, scope = self._rank, self._rank.job, self._scope
        scope.groups.await_record()
        self._number, draft = number, Draft(rank, scope, number, step)

        def write():
            try:
                record_protocol.write(draft, rank.rank, job.size)
            except TransportError as error:
                record_protocol.declare(job, scope, Fault(error, symptom_of(error)))

        scope.groups.writer = rank.scheduler.spawn(rank, "record", write)

    needs_all = True

    def prepare(self, job, scope):
        return ()

    def commit(self, job, scope, votes):
        if not (scope.is_skipped or voting.CUT_SHORT in votes):
            self._write(FINISHED, self.done if self._has_ended else None)
            scope.groups.await_record()
