"""A stage that the user's own time limit, signal, event or file has ended goes on later."""

import time

import pytest

from tests.multiproc.resume.loops import script, stop_twice

# After six pieces of work the time is up, an event is set, or a file asks for a stop.
OUTSIDE = """
import threading
event = threading.Event()
def step():
    work()
    if oracle.count() == 6 and os.environ.get("IS_ASKED"):
        %s
step, start = oracle.as_a_librarys(step), time.time()
@pglife.stage("train", resume="run", ignore=["step", %r])
def train():
    stage, total, is_ending = pglife.current(), 0, False
    for epoch in %s:
        for batch in stage.lockstep(range(4)):
            total += batch; step()
            if %s: is_ending = True
        if is_ending or total > 100: break
    return total
RESULT = train()
"""
KEPT = "stage.lockstep(range(3), keep=True, save_every=1e-6)"
TIME_IS_UP = "time.time = lambda real=time.time: real() + 1000", "time.time() - start > 900"
REQUESTS = {
    "a time limit": TIME_IS_UP,
    "an event": ("event.set()", "event.is_set()"),
    "a file": ("os.close(os.open('STOP', os.O_CREAT))", "os.path.exists('STOP')"),
}


@pytest.mark.parametrize("loop", [KEPT, "range(3)"], ids=["kept", "plain"])
@pytest.mark.parametrize(("asking", "test"), REQUESTS.values(), ids=REQUESTS)
def test_a_stage_that_was_asked_to_end_early_goes_on(oracle, asking, test, loop):
    source = OUTSIDE % (asking, "IS_ASKED", loop, test)
    first = oracle.run(source, IS_ASKED=1)
    assert first.results == [12] and "may have ended early" in first.output
    (oracle.folder / "STOP").unlink(missing_ok=True)
    found = oracle.run(source)
    assert found.results == [18]
    assert ("goes on from step" in found.output) == (loop == KEPT)
    assert oracle.run(source).work == 0


@pytest.mark.parametrize(
    "ending",
    [
        "work()\nif epoch >= 2 or time.time() - start > 3600: break",
        "work()\nif is_late() or epoch >= 2: break",
        "work()\nif time.time() - start > 3600 or epoch >= 2: over = True\nif over: break",
        "if time.time() - start > 3600: over = True\nif epoch >= 2: over = True\n"
        "for _ in stage.lockstep(range(2)): work()\nif over: break",
    ],
)
def test_a_time_limit_that_is_not_reached_changes_nothing(oracle, ending):
    setup = "start, over = time.time(), False\ndef is_late(): return time.time() - start > 3600"
    source = script(setup, ending, "epoch", in_function=True)
    stop_twice(oracle, source, steps=[5 if "lockstep" in ending else 1])
    assert "is skipped" in oracle.run(source).output


# After so many pieces of work, the first rank is asked to end in the given way.
ASKED = """
import signal, threading
event, is_killed = threading.Event(), False
def handle(*_):
    global is_killed
    is_killed = True
signal.signal(signal.SIGUSR1, handle); signal.signal(signal.SIGTERM, handle)
def step():
    work()
    if oracle.count() == %d and os.environ.get("IS_ASKED") and pglife.current().rank == 0:
        %s
step, start = oracle.as_a_librarys(step), time.time()
"""
INNER_ONLY = """
def is_late(): return time.time() - start > 900
def is_past(limit):
    if limit and time.time() - start > limit: return True
    return False
@pglife.stage("train", resume="run", ignore=["step", "IS_ASKED"])
def train():
    stage, total = pglife.current(), 0
    for epoch in stage.lockstep(range(3), keep=True, save_every=1e-6):
        for batch in stage.lockstep(range(4)):
            total += batch; step()
            if %s: break
    return total
RESULT = train()
"""
SIGNALS = {
    name: (f"signal.raise_signal(signal.{name})", "is_killed") for name in ("SIGUSR1", "SIGTERM")
}
ONE_OF_TWO_REASONS = {
    "a short function": (TIME_IS_UP[0], "is_late() or sum([total]) > 100"),
    "a long function": (TIME_IS_UP[0], "is_past(900) or total == 100"),
}
INNER_REQUESTS = REQUESTS | SIGNALS | ONE_OF_TWO_REASONS


@pytest.mark.parametrize(
    ("kind", "steps", "size"),
    [(each, 6, 1) for each in INNER_REQUESTS] + [("a time limit", n, 2) for n in (6, 10)],
)
def test_an_inner_loop_that_was_asked_to_end_is_done_again(oracle, kind, steps, size):
    source = (ASKED + INNER_ONLY) % (steps, *INNER_REQUESTS[kind])
    first = oracle.run(source, size, IS_ASKED=1)
    assert first.error == "Stopped" if kind == "SIGTERM" else max(first.results) < 18
    (oracle.folder / "STOP").unlink(missing_ok=True)
    found = oracle.run(source, size)
    assert found.results == [18] * size and "goes on from step" in found.output
    assert oracle.run(source, size).work == 0


@pytest.mark.parametrize(
    "test",
    [
        "time.time() - began >= 0",
        "time.time() - start > 3600 or batch > 0",
        "is_late() or batch > 0",
        "is_past(3600) or batch > 0",
        "is_past(3600) or sum([batch]) > 0",
    ],
)
def test_an_inner_loop_may_end_early_by_design(oracle, test):
    body = (
        f"began = time.time()\nfor batch in stage.lockstep(range(9)):\n    if {test}: break\nwork()"
    )
    setup = (
        "start = time.time()\ndef is_late(): return time.time() - start > 3600\n"
        "def is_past(limit): return limit and time.time() - start > limit"
    )
    source = script(setup, body, "epoch", in_function=True)
    assert oracle.run(source, stop_after=2).error == "Stopped"
    assert "goes on from step" in oracle.run(source).output
    assert "is skipped" in oracle.run(source).output


def test_a_time_limit_can_be_part_of_the_result(oracle):
    source = OUTSIDE % (TIME_IS_UP[0], "time", KEPT, TIME_IS_UP[1])
    assert oracle.run(source, IS_ASKED=1).results == [12]
    assert oracle.run(source).work == 0


PLAIN_INNER = """
def one_epoch(limit):
    total = 0
    for batch in range(4):
        total += batch; step()
        if %s: break
    return total
@pglife.stage("train", resume="run", ignore=["step", "IS_ASKED"])
def train():
    total = 0
    for epoch in pglife.current().lockstep(range(3), keep=True, save_every=1e-6):
        total += one_epoch(900)
    return total
RESULT = train()
"""
PLAIN_REQUESTS = SIGNALS | {"a time limit": (TIME_IS_UP[0], "time.time() - start > limit")}


@pytest.mark.parametrize(("kind", "size"), [("a time limit", 2), ("SIGUSR1", 1), ("SIGTERM", 2)])
def test_an_epoch_whose_plain_loop_was_asked_to_end_is_done_again(oracle, kind, size):
    source = (ASKED + PLAIN_INNER) % (6, *PLAIN_REQUESTS[kind])
    first = oracle.run(source, size, IS_ASKED=1)
    assert first.error == "Stopped" if kind == "SIGTERM" else first.results[0] < 18
    assert ("stops without a save" in first.output) == (kind == "SIGTERM")
    found = oracle.run(source, size)
    assert found.results == [18] * size and "goes on from step" in found.output
    assert oracle.run(source, size).work == 0


# The first text runs after six pieces of work, the next two before the stage and before its loop.
FLAT = """
import threading
def step():
    work()
    if oracle.count() == 6 and os.environ.get("IS_ASKED"):
        %s
step = oracle.as_a_librarys(step)
%s
@pglife.stage("train", resume="run", ignore=["step", "IS_ASKED"])
def train():
    total = 0
    %s
    for number in pglife.current().lockstep(range(9), keep=True, save_every=1e-6):
        total += number; step()
        %s
    return total
RESULT = train()
"""
LATE = TIME_IS_UP[0]
START = "start = time.time()"
FIRE = (
    "[(e.cancel(), e.function(), e.join(10)) for e in threading.enumerate() "
    "if type(e) is threading.Timer]"
)
TIMER = "timer = threading.Timer(3600, %s); timer.daemon = True; timer.start()"
WAYS_TO_END = {
    "a count": (
        LATE,
        START,
        "stop = 0",
        "if time.time() - start > 900: stop += 1\n        if stop: break",
    ),
    "a choice of two numbers": (
        LATE,
        START,
        "pass",
        "sent = torch.tensor(1 if time.time() - start > 900 else 0)\n        if sent: break",
    ),
    "a list that is broadcast": (
        LATE,
        START,
        "pass",
        "sent = [time.time() - start > 900]; torch.distributed.broadcast_object_list(sent)\n"
        "        if sent[0]: break",
    ),
    "an event of the stage's": (
        FIRE,
        "",
        "event = threading.Event(); " + TIMER % "event.set",
        "if event.is_set(): break",
    ),
    "a timer's flag": (
        FIRE,
        "is_over = False\ndef end():\n    global is_over\n    is_over = True\n" + TIMER % "end",
        "pass",
        "if is_over: break",
    ),
    "a deadline": (LATE, "", "end = time.time() + 900", "if time.time() > end: break"),
    "a global deadline": (LATE, "end = time.time() + 900", "pass", "if time.time() > end: break"),
}


@pytest.mark.parametrize("way", WAYS_TO_END)
def test_a_loop_that_a_request_has_ended_by_a_detour_goes_on(oracle, way):
    source = FLAT % WAYS_TO_END[way]
    assert oracle.run(source, IS_ASKED=1).results == [15]
    found = oracle.run(source)
    assert found.results == [36] and found.work < 9
    assert oracle.run(source).work == 0


def test_a_loop_that_has_no_time_for_another_epoch_goes_on(oracle):
    source = """
def epoch():
    work()
    if oracle.count() == 2 and os.environ.get("IS_ASKED"): %s
epoch = oracle.as_a_librarys(epoch)
@pglife.stage("train", resume="run", ignore=["epoch", "IS_ASKED"])
def train():
    start = time.time()
    for number in pglife.current().lockstep(range(4), keep=True, save_every=1e-6):
        began = time.time(); epoch(); took = time.time() - began
        left = 1500 - (time.time() - start)
        if left < 1.2 * took: break
    return number
RESULT = train()
"""
    assert oracle.run(source % LATE, IS_ASKED=1).results == [1]
    assert oracle.run(source % LATE).results == [3]
    assert oracle.run(source % LATE).work == 0


RAISING = """
class TimeIsUp(Exception): pass
def check():
    if time.time() - start > 900: raise TimeIsUp
def step():
    work()
    if oracle.count() == 6 and os.environ.get("IS_ASKED"): %s
step, start = oracle.as_a_librarys(step), time.time()
@pglife.stage("train", resume="run", ignore=["step", "IS_ASKED"])
def train():
    stage, total = pglife.current(), 0
    try:
        for epoch in %s:
            try:
                for batch in %s:
                    total += batch; step(); check()
            except %s: pass
    except TimeIsUp: pass
    return total
RESULT = train()
"""


@pytest.mark.parametrize(
    ("outer", "inner", "caught_in_step"),
    [
        (KEPT, "range(4)", "KeyError"),
        (KEPT, "range(4)", "TimeIsUp"),
        (KEPT, "stage.lockstep(range(4))", "KeyError"),
        (KEPT, "stage.lockstep(range(4))", "Exception"),
        ("range(3)", "range(4)", "KeyError"),
    ],
)
def test_a_stage_that_has_caught_its_time_limits_exception_goes_on(
    oracle, outer, inner, caught_in_step
):
    source = RAISING % (LATE, outer, inner, caught_in_step)
    assert oracle.run(source, IS_ASKED=1).results == [7]
    assert oracle.run(source).results == [18]
    assert oracle.run(source).work == 0


@pytest.mark.parametrize("ending", ["if guard.is_late(): break", "guard.check()"])
def test_a_timer_object_from_before_the_loop_is_a_limit_and_no_budget(oracle, ending):
    guard = """
class Guard:
    def __init__(self): self.end = time.time() + 900
    def is_late(self): return time.time() > self.end
    def check(self):
        if self.is_late(): raise TimeIsUp
guard = Guard()
"""
    source = RAISING % (LATE, KEPT, "stage.lockstep(range(4))", "KeyError")
    source = guard + source.replace("; check()", "\n" + " " * 20 + ending)
    assert oracle.run(source, IS_ASKED=1).results == [7]
    assert oracle.run(source).results == [18]


@pytest.mark.parametrize(
    "body",
    [
        "if time.time() - last >= 0:\n    last = time.time()\n    if epoch >= 2: break",
        "with contextlib.suppress(TimeoutError): wait()\nif epoch >= 2: break",
        "watch = Watch()\nfor _ in stage.lockstep(range(9)):\n    if watch.is_over(): break\n"
        "if epoch >= 2: break",
    ],
    ids=["an evaluation by time", "a wait that times out", "a timer of each step"],
)
def test_a_clock_that_ends_no_training_costs_no_record(oracle, body):
    setup = (
        "import contextlib\nlast = time.time()\ndef wait():\n    began = time.time()\n"
        "    while True:\n        if time.time() - began >= 0: raise TimeoutError\n"
        "class Watch:\n    def __init__(self): self.start = time.time()\n"
        "    def is_over(self): return time.time() - self.start >= 0"
    )
    source = script(setup, f"work()\n{body}", "epoch", in_function=True)
    assert [oracle.run(source).work for _ in range(2)] == [3, 0]


DEADLINES = """
import datetime
end = time.time() + 3600
latest = time.monotonic() + 3600 - 60
closing = datetime.datetime.now() + datetime.timedelta(hours=1)
args = argparse.Namespace(end_time=int(os.environ["END"]))
"""


def test_a_deadline_that_differs_in_every_run_costs_no_record(oracle):
    body = (
        "work()\nif time.time() > min(end, own, args.end_time): break\n"
        "if time.monotonic() > latest or datetime.datetime.now() > closing: break"
    )
    source = DEADLINES + script("own = time.time() + 600", body, "epoch", in_function=True)
    end = int(time.time()) + 3600
    assert oracle.run(source, stop_after=2, END=end).error == "Stopped"
    assert oracle.run(source, END=end + 1).work == 2
    assert oracle.run(source, END=end + 2).work == 0


def test_a_number_with_a_deadlines_name_counts_where_no_clock_is_tested(oracle):
    source = """
args = argparse.Namespace(end_time=int(os.environ["END"]))
@pglife.stage("forecast", resume="run")
def forecast():
    work(); print(time.time())
    return [args.end_time]
RESULT = forecast()
"""
    end = int(time.time()) + 3600
    runs = [oracle.run(source, END=each) for each in (end, end, end + 1)]
    assert [(each.results, each.work) for each in runs] == [
        ([[end]], 1),
        ([[end]], 0),
        ([[end + 1]], 1),
    ]


@pytest.mark.parametrize("ignore", [[], ["time"]])
def test_a_stage_whose_deadline_has_passed_is_not_skipped_with_a_later_one(oracle, ignore):
    source = f"""
deadline = time.time() + float(os.environ["HOURS"]) * 3600
@pglife.stage("search", resume="run", ignore={ignore})
def search():
    time.time = lambda real=time.time: real() + 7200
    return [n for n in range(3) if time.time() < deadline]
RESULT = search()
"""
    assert oracle.run(source, HOURS=1).results == [[]]
    assert oracle.run(source, HOURS=3).results == [[0, 1, 2]]


def test_a_limit_that_a_method_shares_with_early_stopping_costs_no_record(oracle):
    source = """
class Trainer:
    def __init__(self): self.start, self.limit, self.should_stop = time.time(), 3600, False
    def check(self, epoch):
        if time.time() - self.start > self.limit: self.should_stop = True
        if epoch >= 2: self.should_stop = True
    def fit(self):
        for epoch in pglife.current().lockstep(range(9), keep=True):
            work(); self.check(epoch)
            if self.should_stop: break
        return epoch
RESULT = pglife.stage("train", resume="run")(lambda: Trainer().fit())()
"""
    assert [oracle.run(source).work for _ in range(2)] == [3, 0]
