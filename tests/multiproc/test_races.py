"""Races at entry and exit, each forced into its bad order on real processes.

`tests/sim` has every other order. A wait that must not be sat out is set to an hour, so that it
would pass the job's deadline.
"""

import collections
import concurrent.futures
import contextlib
import ctypes
import gc
import inspect
import itertools
import os
import signal
import socket
import sys
import threading
import time
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import pglife
from pglife import PeerFailedError, PeerLostError, StageMismatchError, StageTimeoutError
from pglife._core import barrier, connecting, entry, leaving, life, ops
from pglife._groups.owned import ScopeResources
from pglife._os import stacks
from pglife._store.adapter import GroupStore
from pglife._teams import delivery
from pglife._torch import registry
from tests.support import leaks
from tests.support.accelerators import outcome
from tests.support.training import caught, runtime_here, total

HOUR = 3600


def once(owner, name, *, before=lambda: None, after=lambda: None):
    """Do something around the next call of a function."""
    real = getattr(owner, name)

    def patched(*arguments, **options):
        setattr(owner, name, real)
        before()
        result = real(*arguments, **options)
        after()
        return result

    setattr(owner, name, patched)


def reached(name):
    Path(name).touch()


def after(name):
    leaks.until(Path(name).exists, name)


def when_waiting(doing, act):
    """Act from another thread, once the main one is in that wait of pglife's."""
    waits, main = runtime_here().job.waits, threading.get_ident()

    def watch():
        leaks.until(lambda: getattr(waits.get(main), "doing", "").startswith(doing), doing)
        act()

    (thread := threading.Thread(target=watch)).start()
    return thread


def signal_self(number):
    return lambda: os.kill(os.getpid(), number)


def fail(error):
    def raise_it(*_):
        raise error

    return raise_it


def is_stopped(pid):
    return leaks.state_of(pid) == "T"


def freeze_rank_0():
    os.kill(pid := runtime_here().job.members[0].pid, signal.SIGSTOP)
    leaks.until(lambda: is_stopped(pid), "rank 0 to stop")


def results_while_stopped(job, stopped):
    try:
        return [each.result for each in job if each is not job[stopped]]
    finally:
        job[stopped].signal(signal.SIGKILL)
        job.wait()


def evaluate():
    with pglife.stage("evaluate"):
        return total()


# Entry


@pytest.mark.parametrize("code", [0, 3])
def test_an_exit_from_a_handler_during_entry_is_told_at_once(jobs, code):
    def train():
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(code))
        with pglife.world(timeout=HOUR) as world:
            if world.rank == 1:
                when_waiting("entering", signal_self(signal.SIGUSR1))
            else:
                job, key = runtime_here().job, runtime_here().job.scopes[0].plan.space
                leaks.until(lambda: job.store.ask(ops.peek(f"{key}.1/exit/result")), "the exit")
            with pglife.stage("train"):
                raise AssertionError("the body ran")

    stayed, left = jobs.run(lambda: outcome(train))
    assert (type(left), left.code) == (SystemExit, code)
    assert (type(stayed), stayed.ranks) == (PeerFailedError if code else StageMismatchError, (1,))
    assert code or ("rank 1 (" in str(stayed) and "left the job" in str(stayed))


@pytest.mark.parametrize(
    "step",
    [(ScopeResources, "set_up"), (connecting.Connecting, "run"), (GroupStore, "set")],
    ids=repr,
)
def test_an_exception_between_the_go_ahead_and_connecting_fails_only_that_stage(jobs, step):
    def program():
        with pglife.world(timeout=HOUR, grace=HOUR) as world:
            if world.rank == 1:
                once(*step, before=fail(OSError("too many files")))
            return outcome(evaluate), evaluate()

    (peer, first), (own, second) = jobs.run(program)
    assert (type(peer), peer.ranks, type(own)) == (PeerFailedError, (1,), OSError)
    assert first == second == 2


def test_ctrl_c_while_connecting_leaves_no_group_in_the_outer_tables(jobs):
    def program():
        with pglife.world(timeout=HOUR, grace=HOUR) as world:
            before = list(registry.registered_groups())
            if world.rank == 0:
                when_waiting("connecting", signal_self(signal.SIGINT))
            else:
                once(ScopeResources, "set_up", before=lambda: after("gave up"))
            once(ScopeResources, "tear_down", after=lambda: reached("gave up"))
            error = outcome(evaluate)
            is_connecting = lambda: any(t.name == "pglife-connect" for t in threading.enumerate())  # noqa: E731
            leaks.until(lambda: not is_connecting(), "the connecting thread to end")
            assert list(registry.registered_groups()) == before
            return pglife.caused_by(error, KeyboardInterrupt), evaluate()

    assert jobs.run(program) == [(True, 2)] * 2


@pytest.mark.parametrize("grace", [HOUR, 0.2])
def test_ranks_stay_in_step_when_ctrl_c_finds_only_one_at_an_entry(jobs, grace):
    def program():
        with pglife.world(timeout=HOUR, grace=grace) as world:
            if world.rank == 1:
                when_waiting("entering", signal_self(signal.SIGINT))
                once(leaving, "acknowledge", **{"before" if grace == HOUR else "after": go_on})
                assert type(outcome(pglife.stage("epoch")(total))) is KeyboardInterrupt
            after("interrupted")
            return evaluate(), evaluate()

    def go_on():
        reached("interrupted")

    assert jobs.run(program) == [(2, 2)] * 2


def test_an_exit_early_in_an_entry_does_not_wait_for_a_rank_that_has_left(jobs):
    def train():
        with pglife.world(timeout=HOUR, grace=HOUR), pglife.stage("job") as s:
            if s.rank == 0:
                when_waiting("finished", lambda: reached("left"))
                return
            after("left")
            signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
            once(entry, "compare", before=signal_self(signal.SIGTERM))
            evaluate()

    assert list(map(type, jobs.run(lambda: outcome(train)))) == [StageMismatchError, SystemExit]


@pytest.mark.parametrize("run", [lambda: evaluate(), lambda: pglife.stage("train")(total)()])
def test_ctrl_c_just_after_an_entry_does_not_leave_the_stage_open(jobs, run):
    def program():
        with pglife.world(timeout=HOUR, grace=HOUR) as world:
            if world.rank == 1:
                once(life, "open_scope", after=signal_self(signal.SIGINT))
            return pglife.caused_by(outcome(run), KeyboardInterrupt), evaluate()

    assert jobs.run(program) == [(True, 2)] * 2


def signal_at_a_call(index, first, last, number):
    """At that call from the function ``first`` on, or else at ``last``, which it notes."""
    calls = []

    def look(frame, event, _):
        name = frame.f_code.co_name
        is_ours = frame.f_globals.get("__name__", "").startswith("pglife.")
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR  # a finaliser may be closing it
        if event == "call" and is_ours and not is_generator and (calls or name == first):
            calls.append(name)
            if name == last:
                reached(f"{last} is next")
            if len(calls) > index or name == last:
                sys.setprofile(None)
                signal.raise_signal(number)

    sys.setprofile(look)


def block_of(opener, body=lambda: None):
    with opener():
        body()


@pytest.mark.parametrize(
    ("opener", "planner", "last", "raised"),
    [
        (lambda: pglife.stage("train"), "plan_stage", "new_scope", KeyboardInterrupt),
        (pglife.group, "plan_group", "new_scope", TimeoutError),
    ],
    ids=["stage", "group"],
)
def test_a_signal_while_an_entry_is_planned_fails_it(jobs, opener, planner, last, raised):
    def program():
        signal.signal(signal.SIGALRM, fail(raised))
        with pglife.world(timeout=HOUR, grace=HOUR) as world:
            for index in range(500):
                if world.rank == 1:
                    signal_at_a_call(index, planner, last, signal.SIGALRM)
                error = outcome(lambda: block_of(opener))
                assert type(error) is (raised if world.rank == 1 else PeerFailedError), error
                assert pglife.caused_by(error, raised)
                if world.any(Path(f"{last} is next").exists()):
                    return index > 5, evaluate()

    assert jobs.run(program) == [(True, 2)] * 2


def test_a_rank_that_a_signal_keeps_from_an_entry_has_not_used_its_turn(jobs):
    def program():
        with pglife.world(timeout=HOUR, grace=HOUR) as world:
            if world.rank == 1:
                once(life, "enter", before=signal_self(signal.SIGINT))
                assert type(outcome(pglife.stage("epoch")(total))) is KeyboardInterrupt
            return evaluate()

    assert jobs.run(program) == [2, 2]


@pytest.mark.parametrize(
    "opener", [lambda: pglife.stage("train"), pglife.world], ids=["stage", "world"]
)
def test_a_signal_as_a_block_ends_is_the_cause_on_every_rank(jobs, opener):
    def program():
        def body():
            if dist.get_rank() == 1:
                signal_at_a_call(index, "__exit__", "_finish", signal.SIGINT)

        causes = []
        for index in (0, 1, 2, 3):  # noqa: B007
            error = outcome(lambda: block_of(opener, body))
            causes.append([k for k in (KeyboardInterrupt, OSError) if pglife.caused_by(error, k)])
        return causes

    waiter, culprit = jobs.run(program)
    assert culprit == [[KeyboardInterrupt]] * 4
    assert waiter == [[], *culprit[1:]]  # at the first instruction, nothing can see it


def test_ranks_agree_on_which_group_they_reuse(jobs):
    def program():
        sends = []
        for sender in (0, 1):
            with pglife.stage("send", reuse=True, timeout=HOUR) as s:
                if s.rank == sender:
                    sends.append(dist.isend(torch.ones(1), 1 - sender))  # never waited for
                else:
                    dist.recv(torch.zeros(1), sender)
                dist.barrier()
        with pglife.stage("sum", reuse=True, timeout=HOUR):
            return total()

    assert jobs.run(program) == [2, 2]


def test_a_groups_timeout_bounds_the_wait_for_a_late_member(jobs):
    def train():
        with pglife.stage("train", timeout=HOUR) as s:
            if s.rank == 1:
                after("timed out")
            try:
                with pglife.group(timeout=0.5):
                    pass
            finally:
                reached("timed out")

    for error in jobs.run(lambda: outcome(train)):
        assert (type(error), error.ranks) == (StageTimeoutError, (1,))
        assert "waited 0.5 s for rank 1" in str(error)


# Waits on an outer group


def on_a_thread(group):
    def wait():
        with contextlib.suppress(RuntimeError):
            total(group=group)

    (thread := threading.Thread(target=wait)).start()
    thread.join()


WAITS = {
    "collective": lambda group: dist.broadcast(torch.ones(1), group=group, group_src=1),
    "recv": lambda group: dist.recv(torch.ones(1), group=group, group_src=1),
    "future": lambda group: (
        dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future().wait()
    ),
    "monitored_barrier": dist.monitored_barrier,
    "thread": on_a_thread,
}


def actor_and_learner(wait, learn):
    with pglife.split("rl", {"actor": [0], "learner": [1]}) as s:
        if s.part == "learner":
            learn(s)
        else:
            print("waiting")
            WAITS[wait](s.parent.group)


@pytest.mark.parametrize("wait", WAITS)
def test_the_next_stage_works_after_a_failure_that_cost_an_outer_group(jobs, wait):
    def learn(s):
        after("the actor waits")
        raise MemoryError

    def program():
        with pglife.world(timeout=HOUR, grace=HOUR) as world:
            error = outcome(lambda: actor_and_learner(wait, learn))
            later = outcome(lambda: total(group=world.group))
            return error, evaluate(), later

    job = jobs.start(program)
    job[0].await_text("waiting")
    time.sleep(0.3)  # in which the actor gets from its print into torch
    (jobs.folder / "the actor waits").touch()
    for (error, result, later), kind in zip(
        job.results, (PeerFailedError, MemoryError), strict=True
    ):
        assert (type(error), result) == (kind, 2)
        assert pglife.caused_by(later, MemoryError)
        assert "had to be aborted" in str(later)


@pytest.mark.parametrize("wait", ["future", "monitored_barrier"])
def test_ctrl_c_ends_a_wait_on_an_outer_group(jobs, wait):
    def program():
        with pglife.world(timeout=HOUR, grace=HOUR):
            learn = lambda s: leaks.until(s.check, "the failure")  # noqa: E731
            return type(outcome(lambda: actor_and_learner(wait, learn))), evaluate()

    job = jobs.start(program)
    job[0].await_text("waiting")
    time.sleep(0.3)  # in which the actor gets from its print into torch
    job[0].signal(signal.SIGINT)
    assert job.results == [(KeyboardInterrupt, 2), (PeerFailedError, 2)]


def in_a_block(body):
    with pglife.stage("train"):
        body()


def in_a_world(body):
    with pglife.world():
        body()


@pytest.mark.parametrize("run", [in_a_block, in_a_world, lambda body: pglife.stage(body)()])
def test_a_signal_that_waits_for_a_call_which_then_raises_does_not_skip_the_exit(jobs, run):
    def body():
        if dist.get_rank() == 0:
            leaks.until(pglife.current().check, "the failure")
        # All in C: the signal comes, and then an error.
        list(
            itertools.chain(
                map(ctypes.PyDLL(None)["raise"], [signal.SIGINT.value]), map(divmod, [1], [0])
            )
        )

    def program():
        return type(outcome(lambda: run(body))), evaluate()

    assert jobs.run(program) == [(PeerFailedError, 2), (KeyboardInterrupt, 2)]


class Preempted(RuntimeError):
    pass


class Signalling(OSError):
    """Has a handler raise on the main thread, at its ``nth`` reading."""

    def __init__(self, nth=1):
        self._readings, self._nth, self._handled = itertools.count(1), nth, threading.Event()
        signal.signal(signal.SIGUSR1, self._handle)

    def _handle(self, *_):
        self._handled.set()
        raise Preempted

    def __str__(self):
        if next(self._readings) == self._nth:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            assert self._handled.wait(30)
        return "unreadable"

    def __reduce__(self):
        return str, (str(self),)


@pytest.mark.parametrize("nth", [1, 2], ids=["message", "traceback"])
def test_a_handlers_exception_is_not_lost_while_another_is_described(jobs, nth):
    @pglife.stage("train", retries=1, retry_on=OSError)
    def train():
        if (pglife.current().attempt, dist.get_rank()) == (1, 1):
            raise Signalling(nth)

    def program():
        return type(caught(train)).__name__, evaluate()

    assert jobs.run(program) == [("PeerFailedError", 2), ("Preempted", 2)]


def test_an_exception_that_needs_a_lock_of_its_thread_is_still_described(jobs):
    def program():
        class Locking(Exception):
            def __str__(self):
                with lock:
                    return "under the lock"

        with (lock := threading.RLock()):
            error = caught(pglife.stage("train")(lambda: dist.get_rank() and fail(Locking())()))
        return str(error).partition("\n")[0].endswith("under the lock")

    assert jobs.run(program) == [True, True]


class Lazy(collections.UserList):
    def __getitem__(self, index):
        return str(self.data[index])


READINGS = {
    "result": lambda value: pglife.map(lambda _: value, [0]),
    "record": lambda value: pglife.stage("train", resume="run")(lambda: value)(),
    "item": lambda value: pglife.map(len, Lazy([value])),
}


@pytest.mark.parametrize("what", READINGS)
def test_a_handlers_exception_is_not_taken_for_a_fault_of_what_was_being_read(jobs, what):
    def program():
        return type(caught(lambda: READINGS[what](Signalling()))).__name__

    assert jobs.run(program, 1) == ["Preempted"]


def alarm_in(method, file):
    """Has a handler raise a TimeoutError as that file of pglife's next calls a socket's method."""

    def handle(*_):
        raise TimeoutError("the alarm's")

    def patched(*arguments):
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and sys._getframe(1).f_code.co_filename.endswith(file):
            delattr(socket.socket, method)
            signal.raise_signal(signal.SIGALRM)
        return real(*arguments)

    real = getattr(socket.socket, method)
    signal.signal(signal.SIGALRM, handle)
    setattr(socket.socket, method, patched)


@pytest.mark.parametrize("method", ["send", "recv"])
@pytest.mark.parametrize("file", ["connection.py", "links.py"])
def test_a_handlers_oserror_is_not_taken_for_a_sockets(jobs, method, file):
    @pglife.stage("train")
    def train():
        stage = pglife.current()
        if stage.rank == 1:
            alarm_in(method, file)
        stage.any(False)
        stage.barrier()

    def program():
        error = caught(train)
        return type(error).__name__, "the alarm's" in str(error), evaluate()

    assert jobs.run(program) == [("PeerFailedError", True, 2), ("TimeoutError", True, 2)]


def test_a_second_ctrl_c_ends_the_join_of_a_thread_that_is_in_a_collective(jobs):
    @pglife.stage("train", timeout=HOUR)
    def train():
        if dist.get_rank():
            leaks.until(pglife.current().check, "the failure")
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            try:
                pool.submit(total)
                leaks.until(lambda: runtime_here().traffic.waits, "the collective")
                signal.raise_signal(signal.SIGINT)
            finally:
                main = threading.get_ident()
                threading.Thread(target=interrupt_the_join, args=(main,)).start()

    def interrupt_the_join(main):
        leaks.until(lambda: "join" in [code.co_name for code, _ in stacks.stack(main)], "the join")
        signal.pthread_kill(main, signal.SIGINT)

    def program():
        return type(outcome(train)), evaluate()

    assert jobs.run(program) == [(KeyboardInterrupt, 2), (PeerFailedError, 2)]


# The verdict


def open_on_some_ranks():
    if os.environ["RANK"] == "2":
        raise ModuleNotFoundError("no module named 'models'")
    return "weights"


class Fragile:
    def __reduce__(self):
        return open_on_some_ranks, ()


@pytest.mark.parametrize("ranks", [None, [0]])
def test_a_shared_value_that_one_rank_cannot_unpickle_fails_them_all(jobs, ranks):
    def program():
        with pglife.world():
            return outcome(
                pglife.stage("a", ranks=ranks, share=True)(lambda: Fragile())
            ), evaluate()

    found = jobs.run(program, 3)
    kinds = [PeerFailedError, PeerFailedError, ModuleNotFoundError]
    assert [(type(error), result) for error, result in found] == [(kind, 3) for kind in kinds]


@pytest.mark.parametrize("leavers", [[0], [0, 1]])
def test_a_source_that_exits_shares_no_result(jobs, leavers):
    @pglife.stage("score", share=True)
    def score():
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        if dist.get_rank() in leavers:
            signal.raise_signal(signal.SIGTERM)
        return 0.9

    source, other = jobs.run(lambda: outcome(score))
    assert (type(source), source.code) == (SystemExit, 0)
    assert type(other) is (SystemExit if 1 in leavers else StageMismatchError)
    assert 1 in leavers or (other.ranks == (0,) and "before it had returned" in str(other))


@pytest.mark.parametrize("where", ["collective", "exit"])
def test_a_failed_stage_frees_its_tensors_with_no_collection(jobs, where):
    def train(held):
        with pglife.stage("train") as s:
            held.append(weakref.ref(activations := torch.ones(1)))
            s.barrier()
            if s.rank == 1:
                raise MemoryError
            if where == "collective":
                total(activations.item())

    def program():
        gc.disable()
        with contextlib.suppress(MemoryError, PeerFailedError):
            train(held := [])
        return [each() for each in held]

    assert jobs.run(program) == [[None]] * 2


def test_a_death_after_a_failure_does_not_change_its_cause(jobs):
    def train():
        with pglife.stage("train") as s:
            total()
            if s.rank == 1:
                raise MemoryError
            caught(leaks.until, s.check, "the failure")
            reached(f"heard {s.rank}")
            if s.rank == 3:
                for rank in (0, 2):
                    after(f"heard {rank}")
                signal_self(signal.SIGKILL)()
            if s.rank == 2:  # it alone is busy until the death is known
                leaks.until(lambda: runtime_here().job.scopes[0].failure, "the death")

    job = jobs.start(lambda: (outcome(train), outcome(evaluate)), 4)
    for first, second in (each.result for each in job[:3]):
        assert pglife.caused_by(first, MemoryError)
        assert (type(second), second.ranks) == (PeerLostError, (3,))
    job.wait()


def test_a_rank_that_dies_in_one_parts_stage_is_not_reported_under_anothers(jobs):
    def train():
        with pglife.split("rl", {"actor": [0, 1], "learner": [2]}) as s, pglife.stage(s.part) as t:
            reached(f"inside {s.job_rank}")
            if s.part == "learner":
                after("inside 0")
                after("inside 1")
                signal_self(signal.SIGKILL)()
            leaks.until(t.check, "the failure")

    job = jobs.start(lambda: outcome(train), 3)
    for error in (job[0].result, job[1].result):
        assert (type(error), error.ranks, error.stage) == (PeerLostError, (2,), "rl")
    job.wait()


def test_ctrl_c_just_after_a_success_waits_for_nobody(jobs):
    def program():
        with pglife.world(timeout=HOUR, grace=HOUR) as world:
            if world.rank == 1:
                once(leaving, "vote", after=signal_self(signal.SIGINT))
            first = type(outcome(evaluate)) if world.rank == 1 else evaluate()
            return first, evaluate()

    assert jobs.run(program) == [(2, 2), (KeyboardInterrupt, 2)]


# Every wait has a bound


def test_a_barrier_ends_although_its_last_signer_is_stopped(jobs):
    def train():
        with pglife.world(grace=1), pglife.stage("train", timeout=3) as s:
            if s.rank == 1:
                job = runtime_here().job
                count = f"{job.scopes[-1].plan.space}/barrier/1/count"
                leaks.until(lambda: job.store.ask(ops.peek(count)), "rank 0 to sign")
                once(barrier, "_conclude", before=signal_self(signal.SIGSTOP))
            s.barrier()

    (error,) = results_while_stopped(jobs.start(lambda: outcome(train), tidy=False), 1)
    assert (type(error), error.ranks) == (StageTimeoutError, (1,))


@pytest.mark.parametrize(("step", "source"), [("_send", 1), ("_receive", 0)])
def test_a_large_value_does_not_wait_for_a_frozen_store(jobs, step, source):
    def train():
        with pglife.world(grace=1) as world:
            if world.rank == 1:
                once(delivery, step, before=freeze_rank_0)
            pglife.stage("a", ranks=[source], timeout=3, share=True)(lambda: bytes(20 << 20))()

    (error,) = results_while_stopped(jobs.start(lambda: outcome(train), tidy=False), 0)
    assert (type(error), error.ranks) == (StageTimeoutError, (0,))


def test_a_break_from_lockstep_does_not_wait_for_a_frozen_store(jobs):
    def train():
        with pglife.world(grace=1), pglife.stage("train", timeout=HOUR, deadline=3) as s:
            for _ in s.lockstep(range(5)):
                if s.rank == 1:
                    freeze_rank_0()
                    break
            gc.collect()
            leaks.until(s.check, "the deadline, which the thread that tells of a break keeps")

    (error,) = results_while_stopped(jobs.start(lambda: outcome(train), tidy=False), 0)
    assert (type(error), error.ranks) == (StageTimeoutError, (0,))


def test_a_finished_loop_keeps_no_keys(jobs):
    def program():
        counts = []
        with pglife.stage("train") as s:
            for epoch in range(60):
                for step in s.lockstep(range(2 + s.rank)):
                    if epoch % 2 and step == s.rank == 0:
                        break
                s.barrier()
                counts.append(runtime_here().job.store.ask(ops.count_keys()))
        return min(counts[:10]), min(counts[-10:])

    for early, late in jobs.run(program):
        assert late <= early + 8  # those of the barriers, and of a probe
