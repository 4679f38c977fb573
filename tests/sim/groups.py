"""A model of gloo: connecting needs every rank, and only a closed connection ends a collective.

In a scenario that is ``on_device`` it is a model of NCCL. Only an abort ends a collective there,
and that of one stuck member ends it for the others too, with garbage.
"""

import collections

from pglife._core import connecting, keys, ops, shielding
from pglife._core.connecting import Connecting
from pglife._core.ports import Symptom
from pglife._core.shielding import Peers, Shield
from tests.sim.scheduler import Violation


class TransportError(RuntimeError):
    def __init__(self, *, timed_out=False):
        super().__init__("timed out" if timed_out else "connection closed")
        self.timed_out = timed_out


def symptom_of(error):
    if isinstance(error, TransportError):
        return Symptom(doing="all_reduce", timed_out=error.timed_out)
    return None


class Wires:
    """What the members of one group share."""

    def __init__(self):
        self.launched, self.closed = collections.Counter(), set()
        self.shielded = set()  # the ranks that no garbage can reach
        self.has_garbage = False


class Group:
    """One rank's end."""

    def __init__(self, rank, key, members, timeout):
        self.rank, self.key, self.members, self.timeout = rank, key, members, timeout
        self.wires = rank.cluster.wires[key]
        self.is_broken, self.cut_by, self.before_abort = False, None, lambda: None

    def all_reduce(self):
        rank, wires, scheduler = self.rank, self.wires, self.rank.scheduler
        scheduler.step(is_users=True)
        rank.job.check()
        if self.cut_by:
            raise self.cut_by()
        number = wires.launched[rank.rank] = wires.launched[rank.rank] + 1
        peers = [rank.cluster.ranks[each] for each in self.members]

        def is_done():
            return all(wires.launched[each] >= number for each in self.members)

        def is_over():
            if rank.cluster.scenario.on_device:
                return is_done() or rank.rank in wires.closed or wires.has_garbage
            return is_done() or wires.closed or any(each.is_dead for each in peers)

        rank.blocked_on = self
        has_ended = scheduler.block(is_over, self.timeout, is_interruptible=False)
        rank.blocked_on = None
        if wires.has_garbage and not is_done() and rank.rank not in wires.shielded:
            raise Violation(f"rank {rank.rank} has read garbage")
        if not is_done():
            self.is_broken = True
            wires.closed.add(rank.rank)
        scheduler.step()
        if not is_done():
            raise TransportError(timed_out=not has_ended)

    def close(self):
        self.wires.closed.add(self.rank.rank)


class Groups:
    is_spoilt = False

    def __init__(self, rank, plan, *, reuse=False):
        self._rank, self._plan, self._reuse = rank, plan, reuse
        self.group, self.may_be_kept = None, True
        self._is_aborted, self._aborts = False, []
        self.bridge = None  # of ranks from several parts
        self.writer = None  # the thread that is writing a record

    def reusable_key(self):
        if not self._reuse:
            return None
        group = self._rank.kept.get(self._plan.members)
        return group and group.key if self._plan.members else ""

    def shortage(self):
        return self._rank.shortage

    def set_up(self, scope, *, reuse):
        rank, plan = self._rank, self._plan
        rank.scheduler.step()
        if plan.members:
            self.group = (
                rank.kept.pop(plan.members)
                if reuse
                else self._connect(scope, plan.space, plan.members)
            )
            if self._is_aborted:
                self._abort(self.group)

    def make_bridge(self, scope, ranks):
        self.bridge = self._connect(scope, keys.barrier(scope.key, "bridge"), ranks)
        if self._is_aborted:
            self._abort(self.bridge)
        scope.raise_held()
        return self.bridge

    def _connect(self, scope, space, ranks):
        rank, plan, job = self._rank, self._plan, self._rank.job
        group = Group(rank, keys.group(space, "0"), ranks, plan.timeout)
        addresses = {each: f"{keys.for_torch(space)}{each}" for each in ranks}

        def make():
            scope.written_keys.add(mine := addresses.pop(job.rank))
            job.call(ops.put(mine, b"here"), within=plan.timeout)
            for address in addresses.values():
                if connecting.await_key(job, address, plan.timeout) is None:
                    raise TransportError(timed_out=True)
            connecting.require_wanted(job)
            rank.groups.add(group)

        peers = Connecting(job, scope, group.key, len(ranks))
        group.before_abort = peers.await_all
        peers.run(make) if ranks[1:] else rank.groups.add(group)
        return group

    def drain(self):
        self._rank.scheduler.step()
        self.await_record()

    def await_record(self):
        scheduler, job = self._rank.scheduler, self._rank.job
        if self.writer:
            with job.waiting("saving"):
                scheduler.block(lambda: self.writer not in scheduler.tasks or job.failure)
        job.check()

    def await_queued(self):
        self._rank.scheduler.step()  # another rank's failure, or a signal, may come meanwhile

    def await_background(self):
        if (writer := self.writer) and writer in self._rank.scheduler.tasks:
            scheduler = self._rank.scheduler
            scheduler.block(lambda: writer not in scheduler.tasks, self._rank.job.grace)

    def tear_down(self):
        rank, group, self.group = self._rank, self.group, None
        if group and self._reuse and self.may_be_kept and not group.is_broken:
            group.before_abort = lambda: None
            rank.kept[group.members], group = group, rank.kept.get(group.members)
        if group:
            rank.groups.remove(group)
            group.close() if rank.job.policy.leaves_together else rank.lingering.append(group)
        if bridge := self.bridge:
            self.bridge = None
            rank.groups.remove(bridge)
            bridge.close()
        rank.scheduler.step()

    def close(self, *, settled):
        if self is self._rank.job.stack[0].groups:
            self._rank.close_world(settled)

    def remedy_for(self, error):
        return ""

    def mark(self):
        return None

    def unsettled(self, mark):
        group = self.group
        is_unsettled = group and group.is_broken and not (group.cut_by or self._is_aborted)
        return [group.key] if is_unsettled else []

    def is_coalescing(self):
        return False

    def fault(self):
        return None

    def abort(self, cause):
        if not self._is_aborted:
            self._is_aborted = True
            self._abort(self.group)
            self._abort(self.bridge)

    def cut(self, key, error, since):
        if self.group and self.group.key == key and not self._is_aborted:
            self.group.cut_by = error
            self._abort(self.group)
        return True

    def _abort(self, group):
        if group:
            group.is_broken = True

            def steps():
                group.before_abort()
                self.await_background()
                if self._rank.cluster.scenario.on_device:
                    self._shield(group)
                group.close()

            self._aborts.append(self._rank.scheduler.spawn(self._rank, "abort", steps))

    def _shield(self, group):
        rank, job, wires = self._rank, self._rank.job, group.wires
        owner = next((scope for scope in job.scopes if scope.groups is self), None)
        if owner is None or job.failure is None:
            return
        is_stuck = rank.blocked_on is group
        if is_stuck:
            rank.scheduler.sleep(0.1 * rank.rank)  # each takes its own time over its tensors
        wires.shielded.add(rank.rank)
        shield = Shield(owner, group.key, group.members, job.failure)
        shielding.declare(job, shield)
        deadline = rank.scheduler.now + job.grace / 2
        if is_stuck and shielding.await_peers(job, shield, deadline) is Peers.SHIELDED:
            wires.has_garbage = True

    def await_abort(self, seconds):
        scheduler = self._rank.scheduler
        return scheduler.block(lambda: all(e not in scheduler.tasks for e in self._aborts), seconds)
