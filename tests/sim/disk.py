"""A model of a run's folder, on which the real protocol looks for records and writes them."""

import collections

import attrs

from pglife._core import blame, record_protocol, voting
from pglife._core.ports import Fault
from tests.sim.groups import TransportError, symptom_of
from tests.sim.scheduler import Process

FINISHED = 99  # the number of a finished record, which is newer than any progress


class Disk:
    """Storage with no rename and no lock, on which each file is written or deleted by itself.

    A record is a folder with a whole manifest. It must have all its files, and from then on there
    is always one.
    """

    def __init__(self, scheduler, size):
        self._scheduler, self._size = scheduler, size
        # Each folder has each member's step, the seal, and the manifest.
        self.folders = collections.defaultdict(dict)
        self.newest = 0
        self.rival_at = None  # the number of the record during whose save another job comes
        self.is_claimed = True  # false once another job has taken the run's folder over
        self.spoilt = set()  # the drafts which that job has begun to delete
        self.skips = {}  # whether the first rank to decide has skipped each stage
        self.is_stale = False  # whether an input of the finished record has changed
        self.mail = collections.defaultdict(collections.deque)

    @property
    def records(self):
        """The files of each record, by its number."""
        return {
            number: files
            for (_, number), files in self.folders.items()
            if files.get("manifest") == "whole"
        }

    def check(self):
        sound = []
        for name, files in self.folders.items():
            if files.get("manifest") != "whole":
                continue
            steps = {files.get(member) for member in range(self._size)}
            is_whole = "seal" in files and len(steps) == 1 and None not in steps
            # The other job goes on to delete that manifest, or else the checksums refuse it.
            if name in self.spoilt:
                continue
            if not is_whole:
                self._scheduler.violate(f"a record is not whole: {files}")
            sound.append(name[1])
        if max(sound, default=0) < self.newest:
            self._scheduler.violate("the newest record has been lost")
        self.newest = max(sound, default=0)

    def delete(self, name, order=("manifest",)):
        """Delete a folder's files one at a time, beginning with those in `order`."""
        files = self.folders[name]
        for file in [*order, *files]:
            self._scheduler.step()
            files.pop(file, None)
            self.check()

    def take_over(self):
        """Do what a job does that has taken this one for dead: delete its claim and its drafts."""
        self._scheduler.step()
        self.is_claimed = False
        self._scheduler.step()
        drafts = [name for name, files in self.folders.items() if files.get("manifest") != "whole"]
        self.spoilt.update(drafts)
        for name in drafts:
            self.delete(name)


class OtherJob(Process):
    rank = 0  # A seeded schedule gives its tasks the same pace as this rank's.


class TakenOver(Exception):
    pass


class Draft:
    def __init__(self, rank, scope, number, step):
        self._rank, self._disk, self._group = rank, rank.cluster.disk, scope.groups.group
        self._name, self._number, self._step = (scope.key, number), number, step

    def _put(self, file, content):
        self._rank.scheduler.step()
        self._disk.folders[self._name][file] = content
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
        self._put(self._rank.rank, self._step)
        return b"receipt"

    def seal(self, receipts):
        self._put("seal", True)
        if self._number == self._disk.rival_at:
            self._rank.scheduler.spawn(OtherJob(), "rival", self._disk.take_over)

    def confirm(self):
        self._rank.scheduler.step()
        if not self._disk.is_claimed:
            raise TakenOver

    def publish(self):
        self._put("manifest", "half")
        self._put("manifest", "whole")

    def prune(self):
        for name in [each for each in self._disk.folders if each[1] < self._number]:
            self._disk.delete(name)

    def discard(self):
        files = self._disk.folders[self._name]
        if files.get("manifest") != "whole" or len(files) < self._rank.job.size + 2:
            self._disk.delete(self._name)


class RecordStore:
    """The core's ``RecordStore`` and a ``Commit``, and with ``keep`` its ``Source``."""

    ends_together = True

    def __init__(self, rank, scope):
        self._rank, self._scope, self._disk = rank, scope, rank.cluster.disk
        self._is_due = self._has_ended = False
        self.has_skipped_work = False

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
        votes = voting.stop(self._rank.job.stop_signal) + [voting.SAVE] * self._is_due
        return [*votes, voting.NO_SAVE] if self.has_skipped_work else votes

    def act(self, votes, *, now):
        self._is_due = not now and (self._is_due or voting.SAVE in votes)
        self._has_ended = voting.END in votes
        if now and voting.NO_SAVE not in votes:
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
            except TakenOver as error:
                job.fail(scope, attrs.evolve(blame.describe(job, scope, error), origin=0))

        scope.groups.writer = rank.scheduler.spawn(rank, "record", write)

    needs_all = True

    def prepare(self, job, scope):
        return ()

    def commit(self, job, scope, votes):
        if not (scope.is_skipped or voting.CUT_SHORT in votes):
            self._write(FINISHED, self.done if self._has_ended else None)
            scope.groups.await_record()
