"""What pglife reads from the instruction that a thread stands at, on this release of Python."""

import functools
import sys
import threading
import types

import pytest
import torch

from pglife._torch.aborts import interruption
from pglife._torch.aborts.blocking import Blocker, blocker_at, writes_before_it_can_raise
from tests.support import leaks


class Probe:
    """Stands for a tensor or a library, and notes the instruction that has called into it."""

    def _note(self, *args, **kwargs):
        frame = sys._getframe(1)
        self.position = frame.f_code, frame.f_lasti
        return 1.0

    item = to = sleep = write = fit = __float__ = __add__ = __getitem__ = _note

    def __bool__(self):
        frame = sys._getframe(1)
        self.position = frame.f_code, frame.f_lasti
        return True


def position_in(statement):
    probe = Probe()
    names = {"x": probe, "log": types.SimpleNamespace(write=len, info=len), "flag": True}
    exec(f"def run():\n    {statement}", names)
    for _ in range(100):  # Python replaces the instructions of code that runs often.
        names["run"]()
    return probe.position


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("x.item()", Blocker.DEVICE),
        ("x.to('cpu', len([1, 2]), copy=True)", Blocker.DEVICE),
        ("log.write(str(float(x)))", Blocker.DEVICE),
        ("return 1 if x else 2", Blocker.DEVICE),
        ("x + 1", Blocker.DEVICE),
        ("x.sleep(1)", Blocker.HOST),
        ("x.write(str(abs(-1)).encode())", Blocker.HOST),
        ("x.fit(1, b=2)", Blocker.UNKNOWN),
        ("x.write(1 if flag else 2)", Blocker.UNKNOWN),
        ("x.write(*[1])", Blocker.UNKNOWN),
    ],
)
def test_what_a_call_may_be_waiting_for(statement, expected):
    assert blocker_at(*position_in(statement)) is expected


@pytest.mark.parametrize(
    ("statement", "expected"),
    [
        ("log.write('%f' % x)", True),
        ("text = '%f' % x; log.write(text)", True),
        ("log.write('%f' % x.item())", False),
        ("log.write(str(x[0]))", False),
        ("log.info('%f' % x)", False),
        ("x and log.write('')", False),
    ],
)
def test_statements_that_write_before_an_exception_could_stop_them(statement, expected):
    assert writes_before_it_can_raise(*position_in(statement)) is expected


class Temporary(functools.partial):
    """Is dropped as its call returns, so that the next Python code is its finaliser."""

    def __del__(self):
        pass


@pytest.mark.parametrize("how", ["plainly", "in a finaliser", "withdrawn"])
def test_an_interrupted_thread_raises_once_its_call_returns(how):
    error, seen, gate = KeyError("stuck"), [], threading.Lock()
    interruptions, hook = interruption.Interruptions(), sys.unraisablehook
    kind = Temporary if how == "in a finaliser" else functools.partial

    def wait():
        try:
            seen.append("waiting")
            seen.append(kind(gate.acquire, timeout=30)())
        except KeyError as raised:
            seen.append(raised)

    with gate:
        thread = threading.Thread(target=wait)
        thread.start()
        while not seen:
            thread.join(0.01)
        thread.join(0.1)
        interruptions.interrupt(thread.ident, KeyError, lambda: error)
        if how == "withdrawn":
            interruptions.withdraw(thread.ident)
    thread.join(30)
    interruptions.close()
    assert seen == ["waiting", True if how == "withdrawn" else error]
    assert sys.unraisablehook is hook


def test_a_profiler_still_works_while_an_exception_is_set_and_once_it_is_withdrawn(jobs):
    def program():
        def calls_seen():
            events = []
            sys.setprofile(lambda frame, event, _: events.append(event))
            (lambda: None)()
            sys.setprofile(None)
            return events.count("call")

        interruptions, gate = interruption.Interruptions(), threading.Lock()
        with gate:
            (thread := threading.Thread(target=gate.acquire, args=(True, 60))).start()
            leaks.until(lambda: sys._current_frames()[thread.ident].f_code.co_name == "run", "it")
            interruptions.interrupt(thread.ident, KeyError, KeyError)
            counts = [calls_seen()]
            interruptions.withdraw(thread.ident)
            counts.append(calls_seen())
        thread.join(60)
        interruptions.close()
        return counts

    assert jobs.rank(program).result == [1, 1]


def test_a_thread_knows_that_it_runs_a_backward():
    seen = []
    value = torch.ones(1, requires_grad=True)
    value.register_hook(lambda _: seen.append(interruption.is_in_backward()))
    value.sum().backward()
    assert (seen, interruption.is_in_backward()) == ([True], False)
