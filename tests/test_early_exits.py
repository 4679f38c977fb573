"""Which loops a clock can end, going by their bytecode, and which names hand that on."""

import datetime
import sys
import textwrap
import time
import types

import pytest

from pglife._resume.exits.cues import CLOCKS, Cues
from pglife._resume.exits.limits import Limits
from pglife._resume.exits.outcomes import outcome_of
from pglife._resume.exits.statements import statements_in
from pglife._resume.reach.assignments import nested_in
from pglife._resume.reach.flow import flow_of
from pglife._resume.values import deadlines

LOOP = "def train(self):\n    for batch in loader:\n{}\n    return model\n"

# Each is the body of a loop, with the flags that end it and that only a clock can set.
ENDED_BY_A_CLOCK = {
    "if time.time() - start > limit: break": "",
    "if datetime.now() >= end: return None": "",
    "if step > most or monotonic() > end: break\nstep += 1": "",
    "if step % 10 == 0 and time.time() > end:\n    if rank == 0: save()\n    break": "",
    "if time.time() < end: continue\nbreak": "",
    "with no_grad(): work()\nif time.time() > end: break": "",
    "try: work()\nexcept OSError: pass\nif time.time() > end: break": "",
    "while time.time() < end: work()": "",
    "left = end - time.time()\nif left < 600: break": "",
    "hours = (datetime.now() - start).total_seconds() / 3600\nif hours > 4: break": "",
    "if time.time() > end: late = True\nwork()\nif late: break": "late",
    "if time.time() > end or step > most: late = True\nif late or diverged: break": "",
    "if time.time() > end: late = True\nif loss < 0.1: late = True\nif late: break": "",
    "late = time.time() > end or loss < 0.1\nif late: break": "",
    "late = loss < 0.1 or time.time() > end\nif late: break": "",
    "late = limit and time.time() > end\nif late: break": "late",
    "if time.time() > due:\n    if loss > best: late = True\nif late: break": "",
    "if datetime.now(timezone.utc) - start > timedelta(hours=4): break": "",
    "left = max(0, end - time.time())\nif left <= 0: break": "",
    "if time.time() > end: break\nif slow: time.sleep(1)": "",
    "self.late = time.time() > end\nif self.late: break": "late",
    "if time.time() > end: state['late'] = True\nif state['late']: break": "late",
    "sent = torch.tensor([int(time.time() > end)])\nreduce(sent)\nif sent.item(): break": "sent",
    "if time.time() > end: sent.fill_(1)\nreduce(sent)\nif sent.item() > 0: break": "sent",
    "stop = agree(time.time() > end)\nif stop: break": "stop",
    "def late(): return time.time() > end\nif late(): break": "",
    "self.sum = getattr(self, 'sum', 0) + time.time() - start\nif self.sum > limit: break": "",
    "def elapsed(): return time.time() - start\nif elapsed() > limit: break": "",
}
NOT_ENDED_BY_A_CLOCK = [
    "if time.time() - last > 60:\n    log(); last = time.time()\nif step > most: break",
    "due = time.time() > next_log\nloss = step(batch, due)\nif loss < 0.1: break",
    "stats = {'took': time.time() - start, 'loss': loss}\nif stats['loss'] < 0.1: break",
    "loss = step(batch, time.time() - start)\nif loss < 0.1: break",
    "def step(): return loss, time.time() - start\nloss, took = step()\nif loss < 0.1: break",
    "if time.time() > next_save: saves += 1\nif saves > 3 or loss < 0.1: work()",
    "if time.time() > end: raise TimeoutError",
    "timer.val = time.time() - start\nmeter.val = loss\nif meter.val < 0.1: break",
    "start = time.time()\nstart = batch * size\nif start > rows: break",
    "time = batch[0]\nif time > 3: break",
    "def other():\n    done = time.time() > end\ndone = step()\nif done: break",
]


def exits_in(source, **cues):
    return Cues(list(nested_in(compile(source, "script.py", "exec"))), CLOCKS, **cues)


def loop(body):
    return LOOP.format(textwrap.indent(body, " " * 8))


@pytest.mark.parametrize(("body", "flags"), ENDED_BY_A_CLOCK.items())
def test_a_clock_ends_the_loop(body, flags):
    exits = exits_in(loop(body))
    assert exits.of_loops()
    assert {each.text for each in exits.pure_flags()} == set(flags.split())


@pytest.mark.parametrize(
    "test",
    [
        "time.time() > end",
        "time.time() > end or step > most",
        "step > most or time.time() > end",
        "time.time() > end and step > least",
    ],
)
def test_only_the_break_after_the_clock_is_its_doing(test):
    body = f"""
for batch in loader:
    if time.time() > end: break
if loss < 0.1:
    before(); break
if {test}:
    late(); break
if loss > 10:
    after(); break
"""
    module = compile(loop(body), "script.py", "exec")
    _, code = nested_in(module)
    exits = Cues([code], CLOCKS)
    places = {each.value: index for index, each in enumerate(flow_of(code).instructions)}
    assert [e for e in ("before", "late", "after") if exits.deciding(code, places[e])] == ["late"]


@pytest.mark.parametrize("body", NOT_ENDED_BY_A_CLOCK)
def test_a_clock_does_not_end_the_loop(body):
    assert not exits_in(loop(body)).of_loops()


@pytest.mark.parametrize(
    ("body", "trains"),
    [
        ("while time.time() < end: loss.backward(); time.sleep(0)", True),
        ("while time.time() < end: train_once()", True),
        ("while time.time() < end and not exists(train_file): time.sleep(1)", False),
        ("while time.time() > due: due += 60", False),
    ],
)
def test_only_some_loops_train(body, trains):
    assert bool(exits_in(f"def run():\n    {body}").of_training()) == trains


HELPERS = """
calls = 0
def is_late(start, hours=1):
    elapsed = time.time() - start
    return elapsed > hours * 3600
def is_late_if_set(start, limit=0): return limit and time.time() - start > limit
def counting_is_late(start):
    global calls
    calls += 1
    return is_late(start)
class Timer:
    def __init__(self, start): self.end = start + 3600
    @property
    def left(self): return self.end - time.time()
    def is_late(self): return self.left <= 0
timer = Timer(time.time() - 100)
"""


@pytest.mark.parametrize(
    ("test", "outcome"),
    [
        ("time.time() - start > 3600", False),
        ("time.time() - start > args.hours * 60 / 2", True),
        ("not time.time() < start + 3600", True),  # The jump is reversed, and not the value.
        ("(datetime.now(timezone.utc) - began).total_seconds() >= 3600", False),
        ("max(0, time.time() - start) > timedelta(seconds=1).total_seconds()", True),
        ("start", True),
        ("time.time() // start == 1", True),
        ("is_late(start)", False),
        ("is_late(start, hours=0.01)", True),
        ("Timer(start).is_late()", None),
        ("timer.is_late()", False),
        ("timer.left < 3000", False),
        ("timer.left < 3550", True),
        ("is_late_if_set(start)", None),
        ("counting_is_late(start)", None),
        ("time.time() > never()", None),
        ("time.time() > args.missing", None),
        ("time.time() > start / 0", None),
    ],
)
def test_a_test_is_computed_again_without_the_users_code(test, outcome):
    variables = {**vars(datetime), "time": time, "args": types.SimpleNamespace(hours=1)}
    variables |= {
        "never": pytest.fail,
        "sys": sys,
        "__name__": __name__,
        "began": datetime.datetime.now(datetime.timezone.utc),
    }
    source = f"def run(start):\n    yield sys._getframe()\n    if {test}: yield\n    yield"
    exec(HELPERS + source, variables)
    running = variables["run"](time.time() - 100)
    frame = next(running)
    (statement,) = (each for each in statements_in(frame.f_code) if each.is_test)
    assert outcome_of(statement, frame) is outcome
    assert variables["calls"] == 0


@pytest.mark.parametrize(
    ("body", "may_be_late", "is_late"),
    [
        ("if late() or step > 9: mark(); break", True, False),
        ("if time.time() > self.due: self.reset(); mark(); break", True, True),
        ("if time.time() > self.due or converged(): mark(); break", False, False),
    ],
)
def test_a_reason_is_found_where_each_comparison_is_false_afterwards(body, may_be_late, is_late):
    helpers = "def late(): return time.time() > end\ndef reset(self): self.count = self.due = 0\n"
    source = helpers + loop(body)
    exits = exits_in(source).knowing(lambda test: False if test.compares_order else None)
    *_, code = nested_in(compile(source, "script.py", "exec"))
    flow = flow_of(code)
    index = next(n for n, each in enumerate(flow.instructions) if each.value == "mark")
    assert bool(exits.deciding(code, index)) == may_be_late
    assert bool(exits.proving(code, index, flow.whole)) == is_late


LIMITED = """
def is_late(start, limit): return time.time() - start > limit
def epoch(start, limit):
    for batch in range(3):
        elapsed = time.time() - start
        if elapsed > limit: break
class Clock:
    def __init__(self, end): self.end = end
    def check(self):
        if time.time() >= self.end: self.should_stop = True
def run(start, limit):
    yield sys._getframe()
    while True:
        %s
"""


@pytest.mark.parametrize(("limit", "is_reached"), [(10, True), (3600, False)])
@pytest.mark.parametrize(
    ("step", "function"),
    [
        ("if time.time() - start > limit: break", "run"),
        ("if time.time() < start + limit: continue\n        break", "run"),
        ("left = start + limit - time.time()\n        if left <= 0: break", "run"),
        ("if is_late(start, limit=limit): break", "is_late"),
        ("epoch(start, limit)", "epoch"),
        ("clock.check()", "check"),
    ],
)
def test_a_limit_is_computed_also_where_it_is_not_running(step, function, limit, is_reached):
    module = compile(LIMITED % step, "script.py", "exec")
    variables = {"time": time, "sys": sys, "__name__": __name__}
    exec(module, variables)
    start = time.time() - 100
    running = variables["run"](start, limit)
    codes = list(nested_in(module))
    comparisons = [e for e in Cues(codes, CLOCKS).fixed_limits() if e.code.co_name == function]
    limits = Limits(comparisons, codes, [variables["Clock"](start + limit)])
    assert list(limits.reached([next(running)]).values()) == [is_reached]


def test_a_limit_whose_timer_is_reset_cannot_be_computed_afterwards():
    exits = exits_in(loop("last = time.time()\nif time.time() - last > 60: last = time.time()"))
    assert exits.comparisons and not exits.fixed_limits()


def test_only_some_values_are_deadlines():
    soon = int(time.time()) + 3600
    ahead = datetime.datetime.fromtimestamp(soon + 0.5)
    for each in [(soon + 0.5,), (ahead,), (soon, "args.end_time"), (soon, "cfg['deadline']")]:
        assert deadlines.is_deadline(*each)
    typed = [(soon,), (soon, "args.tokens"), (ahead.replace(microsecond=0),), (0.5, "end_time")]
    for each in [*typed, (soon + 0.5 + 10**8,), (soon + 0.5 - 10**8,)]:
        assert not deadlines.is_deadline(*each)


def test_a_copy_of_a_handlers_flag_is_a_flag():
    handler = compile("killer.now = True", "script.py", "exec")
    body = "if killer.now: ending = True\nif best: found = True\nif ending or found: break"
    flags = exits_in(loop(body), handlers=[handler]).pure_flags()
    assert [each.text for each in flags] == ["ending"]


@pytest.mark.parametrize(("test", "is_found"), [("time.time() > end", True), ("loss < 1", False)])
def test_a_callback_that_stops_its_trainer(test, is_found):
    source = f"def hook(control):\n    log(time.time())\n    if {test}: control.should_stop = True"
    assert bool(exits_in(source).of_trainers()) == is_found
