"""Users' programs. Each runs on every rank inside the world, and a healthy stage follows it."""

import contextlib
import signal

import attrs

from pglife._core import blame, keys, queue, steps
from pglife._core.overdue import Overdue
from pglife._core.strict import Comparisons
from pglife._core.transfer_agreement import TransferAgreement
from pglife._diagnostics.calls import Call
from pglife._errors import (
    DeadlockError,
    PeerFailedError,
    StageError,
    StageMismatchError,
    StageTimeoutError,
    Stopped,
    UsageError,
)
from tests.sim.disk import FINISHED
from tests.sim.groups import TransportError, symptom_of
from tests.sim.rank import GRACE, Boom
from tests.sim.scheduler import Violation

SCENARIOS = {}


@attrs.frozen
class Scenario:
    program: object
    gives: object = None  # on every rank, if no fault is injected
    last_is_guilty: bool = False
    seconds: float = 0.0  # that it spends on purpose
    exposes_world: bool = False  # faults strike in the world's own entry and exit too
    is_protected: bool = False  # it is all of a world, which its ranks leave one by one
    catches: bool = False  # it goes on after torch's error
    has_signals: bool = False  # of its own, so no other exception is injected
    may_tie: bool = False  # if only two ranks have compared, both are blamed
    on_device: bool = False  # its groups behave as NCCL's
    killer: int = 0  # the signal of which a rank dies

    def culprits(self, size):
        if self.may_tie:
            return list(range(size))
        return [size - 1] * self.last_is_guilty

    def check(self, cluster):
        if self.is_protected and self.last_is_guilty and not self.catches:
            if list(map(type, cluster.surfaced)) != [DeadlockError] * (cluster.size - 1):
                raise Violation(f"it raised {cluster.surfaced}")
        elif cluster.results != dict.fromkeys(range(cluster.size), self.gives):
            raise Violation(f"it gave {cluster.results}, after {cluster.surfaced}")


def scenario(**facts):
    def register(program):
        SCENARIOS[program.__name__] = Scenario(program, **facts)

    return register


def train(scope):
    scope.groups.group.all_reduce()


def is_last(rank):
    return rank.rank == rank.job.size - 1


def failure_of(run):
    """The name of the failure's kind, the same on every rank."""
    try:
        run()
    except (Boom, PeerFailedError):
        return "raised"
    except StageTimeoutError:
        return "timeout"
    return None


@scenario(exposes_world=True)
def world(rank, root):
    rank.work()


@scenario(exposes_world=True, is_protected=True, seconds=2)
def protected(rank, root):
    """The last rank leaves first, then rank 0, and any others work on."""
    train(root)
    rank.work(0 if is_last(rank) else 0.5 + bool(rank.rank))


@scenario(exposes_world=True, is_protected=True, last_is_guilty=True, seconds=3)
def deserted(rank, root):
    """The last rank leaves without the collective that the others then make."""
    if not is_last(rank):
        rank.work(0.1)
        train(root)


@scenario(exposes_world=True, is_protected=True, last_is_guilty=True, catches=True, seconds=3)
def deserted_and_caught(rank, root):
    """The others catch torch's error, which then fails nothing."""
    if is_last(rank):
        return
    rank.work(0.1)
    try:
        train(root)
    except TransportError as error:
        report = blame.explain_broken_connection(rank.job, root, symptom_of(error))
        if not (rank.cluster.fault or (report and report.ranks == (rank.job.size - 1,))):
            rank.scheduler.violate(f"the rank that left is not named: {report}")


@scenario(exposes_world=True, is_protected=True, seconds=2)
def new_group_given_up(rank, root):
    """The last rank comes to a new group just as the others give up on it, and all go on."""
    rank.work(0.5 * is_last(rank))
    missing = steps.gate_or_give_up(rank.job, root, "1", root.plan.ranks, None, 0.5)
    if not (rank.cluster.fault or set(missing) <= {rank.job.size - 1}):
        rank.scheduler.violate(f"ranks that had come are missing: {missing}")
    train(root)


@scenario(seconds=2 * GRACE + 6)
def overdue(rank, root):
    """Nothing takes a SIGTERM up. No rank may obey it while the last is saving."""

    def body(scope):
        overdue = Overdue(rank.job)
        saved_at = GRACE + 2
        while not overdue.look(is_saving=is_last(rank) and rank.scheduler.now < saved_at):
            rank.work(1)
            rank.job.check()
            if rank.scheduler.now > 2 * saved_at:
                return rank.cluster.fault or rank.scheduler.violate("the signal is never obeyed")
        if rank.scheduler.now < saved_at:
            rank.scheduler.violate("it is obeyed during a save")
        return None

    rank.stage("a", body)


@scenario()
def stage(rank, root):
    rank.stage("a", train)


@scenario()
def subset(rank, root):
    rank.stage("a", train, ranks=range(1, rank.job.size))


@scenario(gives=2, last_is_guilty=True)
def retry(rank, root):
    def body(scope):
        if scope.plan.attempt == 1 and is_last(rank):
            raise Boom
        train(scope)
        return scope.plan.attempt

    return rank.stage("a", body, retries=1)


@scenario()
def planning(rank, root):
    rank.stage("a", train, slow_plan=True)


@scenario()
def nesting(rank, root):
    rank.stage("outer", lambda outer: (rank.stage("inner", train), train(outer)))


@scenario()
def split(rank, root):
    def body(scope):
        rank.stage(f"in part {scope.plan.part}", train)

    rank.stage("parts", body, parts=[[0], range(1, rank.job.size)])


@scenario(gives=("raised", "cut"), last_is_guilty=True, seconds=1)
def outer_group(rank, root):
    """The actors wait on the world's group for a learner that raises."""

    def body(scope):
        if is_last(rank):
            rank.work(0.2)
            raise Boom
        train(root)

    first = failure_of(
        lambda: rank.stage("rl", body, parts=[range(rank.job.size - 1), [rank.job.size - 1]])
    )
    if root.cuts:
        with contextlib.suppress(StageError):
            train(root)
            return first, "works"
    return first, "cut" if root.cuts else "whole"


@scenario(gives=2, last_is_guilty=True, seconds=1)
def retry_after_a_slow_abort(rank, root):
    """The others are still blocked when their liveness threads look, and so cut their own group."""

    def body(scope):
        if scope.plan.attempt == 1:
            group = scope.groups.group
            before = group.before_abort
            group.before_abort = lambda: (before(), rank.scheduler.sleep(0.3))
            if is_last(rank):
                rank.work(0.1)
                raise Boom
        train(scope)
        return scope.plan.attempt

    return rank.stage("a", body, retries=1)


@scenario(gives=[False, False, False, True])
def reuse(rank, root):
    """Rank 0 cannot keep the first group, and rank 1 not the second. All keep the third."""
    used = [None]

    def body(scope):
        scope.groups.may_be_kept = rank.rank != len(used) - 1 or len(used) > 2
        used.append(scope.groups.group)
        train(scope)
        return used[-1] is used[-2]

    return rank.stage("all", lambda _: [rank.stage(name, body, reuse=True) for name in "abcd"])


@scenario(gives="evaluated", last_is_guilty=True, seconds=1, has_signals=True)
def ctrl_c_between_stages(rank, root):
    """Ctrl-C finds the last rank at an entry, to which the others then never come."""
    with contextlib.suppress(KeyboardInterrupt, PeerFailedError):
        if is_last(rank):
            rank.signal = KeyboardInterrupt()
            rank.stage("epoch", train)
    return rank.stage("evaluate", lambda scope: train(scope) or "evaluated")


@scenario(gives=b"weights")
def share(rank, root):
    value = rank.stage("a", lambda scope: rank.work() or b"weights", unpack=lambda data: data)
    if value != b"weights":
        rank.scheduler.violate(f"rank {rank.rank} was given {value!r}")
    return value


@scenario(gives="raised", last_is_guilty=True)
def share_unreadable(rank, root):
    def unpack(data):
        if is_last(rank):
            raise Boom
        return data

    return failure_of(lambda: rank.stage("a", lambda scope: b"weights", ranks=[0], unpack=unpack))


@attrs.define
class Worker:
    """The team's last member raises in item 0."""

    rank: object
    outcomes: dict = attrs.field(factory=dict)

    def run(self, index):
        def body(scope):
            if index == 0 and self.rank.rank == scope.plan.members[-1]:
                self.rank.cluster.raisers.add(self.rank.rank)
                raise Boom
            train(scope)

        self.outcomes[index] = "ran"
        self.rank.stage(f"item {index}", body, reuse=True)
        return False

    def note_failure(self, index, cause):
        self.outcomes[index] = "failed"


def mapped(rank, teams):
    count = len(teams) + 1

    def body(scope):
        queue.work_through(rank.job, scope, worker := Worker(rank))
        return worker.outcomes

    def merge(*outcomes):
        found = sorted(pair for each in outcomes for pair in each.items())
        if [index for index, _ in found] != list(range(count)):
            rank.scheduler.violate(f"an item was lost, or ran twice: {found}")
        return [outcome for _, outcome in found]

    return rank.stage("map", body, parts=teams, items=count, unpack=merge)


@scenario(gives=["failed", "ran", "ran"])
def map_on_two_teams(rank, root):
    return mapped(rank, [[0], range(1, rank.job.size)])


@scenario(gives=["failed", "ran"])
def map_on_one_team(rank, root):
    return mapped(rank, [range(rank.job.size)])


def transfer(rank, scope, plan, shape="[2]"):
    """Gives the plan's name."""
    crossing = TransferAgreement(rank.job, scope, "transfer()", scope.plan.ranks)
    with crossing.all_or_nothing():
        if not (plan := crossing.common_plan(plan)):
            crossing.require_same({"weight": shape})
            crossing.before_connecting("", lambda offers: "")
            scope.groups.make_bridge(scope, scope.plan.ranks)
            plan = crossing.approve()
        rank.cluster.sizes["transfer"].add(shape)
        if len(rank.cluster.sizes["transfer"]) > 1:
            rank.scheduler.violate("tensors that differ were overwritten")
        scope.groups.bridge.all_reduce()
    return plan


@scenario(gives=True)
def transfers(rank, root):
    def body(scope):
        return (plan := transfer(rank, scope, "")) == transfer(rank, scope, plan)

    return rank.stage("rl", body, parts=[[0], range(1, rank.job.size)])


@scenario(gives="refused", may_tie=True)
def transfer_of_another_shape(rank, root):
    def body(scope):
        transfer(rank, scope, "", f"[{2 + is_last(rank)}]")

    try:
        return rank.stage("rl", body, parts=[[0], range(1, rank.job.size)])
    except StageMismatchError:
        return "refused"


@scenario(gives="raised", last_is_guilty=True, seconds=1, on_device=True)
def abort_on_a_device(rank, root):
    """The others are stuck in a collective, and the first to abort releases them all."""

    def body(scope):
        train(scope)
        if is_last(rank):
            rank.work(0.1)
            raise Boom
        train(scope)

    return failure_of(lambda: rank.stage("a", body))


def make_communicator(rank, scope):
    """Nothing can interrupt this, so it must begin only if every member is about to."""
    members, timeout = scope.plan.members, scope.plan.timeout
    key = keys.step(scope.plan.space, "first", "all")
    steps.first_call(rank.job, scope, scope, key, members, "all_reduce", timeout)
    came = rank.cluster.wires[key].launched
    came[rank.rank] = 1
    is_made = rank.scheduler.block(lambda: len(came) == len(members), 2, is_interruptible=False)
    if not is_made and rank.cluster.fault not in ("kill", "freeze", "lose-store"):
        raise Violation(f"rank {rank.rank} connects alone")


@scenario()
def first_call(rank, root):
    rank.stage("a", lambda scope: (make_communicator(rank, scope), train(scope)))


@scenario(gives="raised", last_is_guilty=True, seconds=1)
def failure_before_a_first_call(rank, root):
    def body(scope):
        if is_last(rank):
            raise Boom
        make_communicator(rank, scope)

    return failure_of(lambda: rank.stage("a", body))


@scenario()
def barrier(rank, root):
    rank.stage("a", lambda scope: (rank.barrier(scope), rank.barrier(scope)))


@scenario(gives=[False, True, True])
def any_of(rank, root):
    flags = False, is_last(rank), True
    return rank.stage("a", lambda scope: [steps.any_of(rank.job, scope, each) for each in flags])


def strictly(rank, scope, sizes):
    comparisons = Comparisons(window=1)
    for number, size in enumerate(sizes):
        call = Call(op="all_reduce", tensors=[("float32", [size])])
        key = keys.step(scope.plan.space, "call", number)
        comparisons.same_call(rank.job, scope, key, scope.plan.members, call)
        rank.cluster.sizes[number].add(size)
        if len(rank.cluster.sizes[number]) > 1:
            rank.scheduler.violate("calls that differ were launched")
        train(scope)


@scenario()
def strict(rank, root):
    rank.stage("a", lambda scope: strictly(rank, scope, [1, 2]))


@scenario(gives=True, may_tie=True)
def strict_and_unlike(rank, root):
    size = rank.job.size
    try:
        rank.stage("a", lambda scope: strictly(rank, scope, [1 + is_last(rank)]))
    except StageMismatchError as error:
        return error.ranks == ((0, 1) if size == 2 else (size - 1,))
    return None


@scenario(killer=signal.SIGABRT)
def aborted(rank, root):
    """The report of such a death asks the others what they had posted."""
    rank.stage("a", train)


@scenario(gives=(1, 1, []))
def lockstep(rank, root):
    def body(scope):
        uneven = rank.lockstep(scope, 1 + rank.rank, rank.work)
        broken = rank.lockstep(scope, 3, rank.work, stop_at=1 if is_last(rank) else None)
        rank.barrier(scope)
        return uneven, broken, [key for key in rank.cluster.server.data if "/loop1/" in key]

    return rank.stage("a", body)


@scenario(gives="raised", last_is_guilty=True, seconds=1)
def busy(rank, root):
    """Rank 0 is saving when the last rank raises."""

    def body(scope):
        if is_last(rank):
            raise Boom
        rank.work(1 if rank.rank == rank.job.size - 2 else 0)
        rank.work()

    return failure_of(lambda: rank.stage("a", body))


@scenario(gives="timeout", last_is_guilty=True, seconds=4)
def deadline(rank, root):
    def body(scope):
        rank.work(4 if is_last(rank) else 0)

    return failure_of(lambda: rank.stage("a", body, deadline=2))


@scenario(gives=2, may_tie=True, seconds=4)
def paused_host(rank, root):
    """The store stands still for longer than a brief call, while a deadline passes."""
    server, scheduler = rank.cluster.server, rank.scheduler

    def pause():
        if not rank.cluster.fault:
            server.is_frozen = rank.cluster.has_had_enough = True
            scheduler.timers.append((scheduler.now + 1.7, server.thaw))

    def body(scope):
        if scope.plan.attempt == 1:
            if rank.rank == 0:
                scheduler.timers.append((scheduler.now + 0.9, pause))
            rank.work(3)
        return scope.plan.attempt

    return rank.stage("a", body, deadline=1, retries=1, retry_on=(StageTimeoutError,))


@scenario(gives=True, may_tie=True)
def out_of_threads(rank, root):
    rank.shortage = "threads" * is_last(rank)
    try:
        return rank.stage("a", train)
    except UsageError as error:
        return f"rank {rank.job.size - 1} would run out of threads" in str(error)
    finally:
        rank.shortage = ""


@scenario(gives="timeout", last_is_guilty=True, seconds=4)
def late_for_a_step(rank, root):
    def body(scope):
        rank.lockstep(scope, 2, lambda: rank.work(4 if is_last(rank) else 0))

    return failure_of(lambda: rank.stage("a", body, timeout=2))


@scenario(gives="timeout", last_is_guilty=True, seconds=4)
def late_for_a_group(rank, root):
    def body(scope):
        rank.work(4 if is_last(rank) else 0)
        rank.stage("group", train, group_limit=(2, scope.plan.members))

    return failure_of(lambda: rank.stage("a", body))


def stop_of(run):
    try:
        run()
    except Stopped as stopped:
        return stopped.code
    return None


@scenario(gives=143, seconds=1)
def stop(rank, root):
    """The signal finds a rank that is no member, or with two ranks the only one that is none."""

    def body(scope):
        rank.lockstep(scope, 8, lambda: rank.work(0.01))
        if not rank.cluster.fault:
            rank.scheduler.violate("the members were never stopped")

    if is_last(rank):
        rank.scheduler.timers.append((rank.scheduler.now + 0.015, rank.hear_sigterm))
    return stop_of(lambda: rank.stage("a", body, ranks=range(rank.job.size - 1)))


@scenario(gives=(143, True))
def stop_and_save(rank, root):
    """To fetch moves the loader, so the stop waits for a step at which no rank has done so."""

    def body(scope):
        source = scope.record_store.keep(9, can_put_back=False, save_at=None)
        rank.lockstep(scope, 9, lambda: is_last(rank) and rank.hear_sigterm(), source=source)

    code = stop_of(lambda: rank.stage("a", body, resume=True))
    if code and not rank.cluster.fault and list(rank.cluster.disk.records) != [1]:
        rank.scheduler.violate("a rank has left before the record was whole")
    return code, bool(rank.cluster.disk.records)


@scenario(gives=(143, False))
def stop_with_no_save(rank, root):
    """One member has left out work for the signal, so all stop, and none writes a record."""

    def body(scope):
        source = scope.record_store.keep(9, can_put_back=False, save_at=1)

        def step():
            if is_last(rank):
                source.has_skipped_work = True
                rank.hear_sigterm()

        rank.lockstep(scope, 9, step, source=source)

    code = stop_of(lambda: rank.stage("a", body, resume=True))
    return code, bool(rank.cluster.disk.folders)


def _call_twice(rank):
    """A periodic save, one at the loop's end, the finished record, and a call that finds it."""
    ran = []

    def body(scope):
        ran[-1] = "ran"
        source = scope.record_store.keep(2 + rank.rank, can_put_back=True, save_at=1)
        steps = rank.lockstep(scope, 2, rank.work, source=source)
        if steps != 2 and rank.cluster.fault != "handler-exits":  # which leaves the loop
            rank.scheduler.violate("the loop has lost its place")

    def both(scope):
        for name in ("a", "again"):
            ran.append("skipped")
            rank.stage(name, body, resume=True)
            if rank.cluster.disk.newest != FINISHED and not rank.cluster.fault:
                rank.scheduler.violate("the stage has succeeded, and has no record")

    rank.stage("all", both)
    return ran


@scenario(gives=["ran", "skipped"])
def resume(rank, root):
    return _call_twice(rank)


@scenario(gives=True)
def taken_over(rank, root):
    """Another job takes this one for dead during a save. A whole record must stay all the same."""
    rank.cluster.disk.rival_at = 2
    rank.cluster.raisers.add(0)

    def body(scope):
        source = scope.record_store.keep(2, can_put_back=True, save_at=1)
        rank.lockstep(scope, 2, rank.work, source=source)

    with contextlib.suppress(StageError):
        rank.stage("a", body, resume=True)
    return rank.cluster.disk.newest > 0


@scenario(gives=["ran", "ran"])
def stale_record(rank, root):
    """One member objects to a finished record, so no rank skips the stage."""
    rank.cluster.disk.is_stale = True
    return _call_twice(rank)
