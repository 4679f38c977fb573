"""`keep=True` finds what an ordinary loop changes, and a stopped job ends as if untouched."""

import signal
import textwrap

import pytest

from pglife._cli.main import main
from tests.multiproc.resume.loops import script, stop_twice
from tests.support.oracle import needs

MODEL = """
model = nn.Sequential(nn.Linear(2, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
optimizer = torch.optim.Adam(model.parameters(), 0.1)
def train(batch):
    optimizer.zero_grad()
    (loss := model(batch).square().mean()).backward()
    optimizer.step()
    return loss
"""
ROWS = "rows = torch.arange(24.0).view(12, 2)\n"

# Each has code before the loop, the loop's body, and its outcome. The loop has four steps.
LOOPS = {
    "a model with a scheduler and an average": (
        MODEL + "schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 - n / 10)\n"
        "average = torch.optim.swa_utils.AveragedModel(model)",
        "loss = train(torch.rand(4, 2)); schedule.step(); average.update_parameters(model); work()",
        "model, average, schedule.last_epoch, loss",
    ),
    "variables": (
        "best, history, chosen = -1, [], None",
        "score = [5, 9, 6, 7][epoch]\nhistory = history + [score]\nif score > best:\n"
        "    best, chosen = score, copy.deepcopy(nn.Linear(1, 1))\nwork()",
        "best, history, chosen, epoch",
    ),
    "objects of its own": (
        "class Meter:\n    def __init__(self): self.sum, self.last = 0, collections.deque([], 3)\n"
        "    def add(self, n): self.sum += n; self.last.append(n)\n"
        "meters, counts = collections.defaultdict(Meter), np.zeros(4)",
        "meters[epoch % 2].add(random.random()); counts[epoch] = np.random.rand(); work()",
        "[(each.sum, list(each.last)) for each in meters.values()], counts",
    ),
    "a helper's global": (
        "def count():\n    global STEPS\n    STEPS += 1\n"
        "def total(): return STEPS\ndef reset():\n    global STEPS\n    STEPS = 0\nreset()",
        "count(); work()",
        "total()",
    ),
    "a layer's setting": (MODEL, "train(torch.rand(4, 2)); model[2].p *= 0.5; work()", "model"),
    "torch's settings": (
        "seen = []",
        "if epoch == 0: torch.set_default_dtype(torch.float64)\nwith torch.no_grad():\n"
        "    for _ in stage.lockstep(range(3)):\n        work()\n"
        "seen.append((torch.ones(()).itemsize, torch.is_grad_enabled()))",
        "seen",
    ),
    "torch's settings in an inner loop": (
        "seen = []",
        "torch.set_num_threads(3)\nfor n in stage.lockstep(range(3)):\n"
        "    seen.append((torch.get_num_threads(), torch.backends.cudnn.benchmark))\n"
        "    if n == 0: torch.set_num_threads(1); torch.backends.cudnn.benchmark ^= True\n"
        "    work()",
        "seen",
    ),
    "sums within an epoch": (
        MODEL + ROWS + "loader, means = DataLoader(rows, 4, shuffle=True), []",
        "total, losses = 0, []\nfor batch in stage.lockstep(loader):\n"
        "    total += train(batch); losses.append(batch[0, 0]); work()\n"
        "means.append((total.item(), losses))",
        "model, means",
    ),
    "an epoch in a helper": (
        MODEL + ROWS + "log = []\ndef run(loader, offset):\n    meter = {'sum': offset}\n"
        "    log.append(meter)\n    for batch in pglife.current().lockstep(loader):\n"
        "        meter['sum'] += train(batch).item(); work()\n    return meter['sum']\ntotal = 0",
        "total += run(DataLoader(rows, 4, shuffle=True), len(log))",
        "model, total, log",
    ),
    "an order from a generator": (
        "rng, seen = np.random.default_rng(1), []",
        "for part in stage.lockstep(np.split(rng.permutation(6), 3)):\n"
        "    seen.append((part, rng.random())); work()",
        "seen",
    ),
    "a list that is shuffled in place": (
        "data, seen = [1, 2, 3], []",
        "random.shuffle(data)\nfor each in stage.lockstep(data):\n    seen.append(each); work()",
        "seen",
    ),
    "a sampler that counts its epochs": (
        "class Turns(torch.utils.data.Sampler):\n    epoch = 0\n"
        "    def __init__(self): self.epoch = 0\n    def __len__(self): return 3\n"
        "    def __iter__(self):\n        self.epoch += 1\n"
        "        yield from ((n + self.epoch) % 3 for n in range(3))\n"
        "loader, seen = DataLoader(range(3), sampler=Turns()), []",
        "for each in stage.lockstep(loader):\n    seen.append(each); work()",
        "seen",
    ),
    "a model for each step": (
        "made = []",
        "probe = nn.Linear(1, 1); rule = torch.optim.Adam(probe.parameters())\n"
        "for _ in stage.lockstep(range(3)):\n"
        "    probe(torch.rand(1)).backward(); rule.step(); work()\n"
        "made.append(probe)",
        "made",
    ),
    "progress bars": (
        "import io, tqdm\nseen = []",
        "for n in (bar := tqdm.tqdm(stage.lockstep(range(3)), file=io.StringIO())):\n"
        "    seen.append(n); bar.set_postfix(n=n); work()",
        "seen",
    ),
    "state in another type than its parameters": (
        "class Exact(torch.optim.Optimizer):\n    def step(self):\n"
        "        for each in self.param_groups[0]['params']:\n"
        "            self.state[each].setdefault('sum', torch.zeros(1)).add_(1.0001)\n"
        "weight = nn.Parameter(torch.ones(1, dtype=torch.bfloat16)); rule = Exact([weight], {})",
        "rule.step(); work()",
        "rule.state[weight]",
    ),
    "a checkpoint at the top of an epoch": (
        MODEL,
        "torch.save(model.state_dict(), f'{epoch}.pt')\nfor _ in stage.lockstep(range(3)):\n"
        "    train(torch.rand(4, 2)); work()",
        "[torch.load(f'{each}.pt') for each in range(4)]",
    ),
    "targets from the model at the top of an epoch": (
        MODEL + ROWS,
        "with torch.no_grad(): pairs = TensorDataset(rows, model(rows) + 1)\n"
        "for batch, targets in stage.lockstep(DataLoader(pairs, 4, shuffle=True)):\n"
        "    train(batch * targets); work()",
        "model",
    ),
    "a part of a list that is shuffled in place": (
        "data, seen = list(range(9)), []",
        "random.shuffle(data)\nfor each in stage.lockstep(data[:3]): seen.append(each); work()",
        "seen",
    ),
    "a generator over data from the top of an epoch": (
        "table, seen = torch.arange(3), []",
        "table = table[torch.randperm(3)] + 1\n"
        "for each in stage.lockstep(each for each in table):\n    seen.append(each); work()",
        "seen",
    ),
    "a generator that shuffles its list in place": (
        "data, seen = [1, 2, 3], []\n"
        "def each_of(data):\n    random.shuffle(data)\n    yield from data",
        "for each in stage.lockstep(each_of(data)):\n    seen.append(each); work()",
        "seen",
    ),
    "a generator that draws between the body's draws": (
        "def stream():\n    sum = 0\n    for _ in range(5):\n"
        "        sum += torch.rand(()).item() + np.random.rand()\n        yield sum\nseen = []",
        "for each in stage.lockstep(stream()):\n"
        "    seen.append((each, torch.rand(()), np.random.rand())); work()",
        "seen",
    ),
    "layers that are unfrozen": (
        MODEL + "optimizer = torch.optim.Adam(model[3].parameters())",
        "if epoch == 1: optimizer.add_param_group({'params': model[0].parameters(), 'lr': 0.5})\n"
        "train(torch.rand(4, 2)); work()",
        "model",
    ),
    "files that are open": (
        "import csv\nlines = open('a.out', 'w'); table = csv.writer(rows := open('b.log', 'w'))\n"
        "print('head', file=lines)",
        "print(epoch, file=lines); table.writerow([epoch])\n"
        "with open('more', 'a') as more: more.write('x')\n"
        "with open(f'{epoch}.txt', 'w') as own:\n"
        "    for each in stage.lockstep('abc'):\n        own.write(each); work()",
        "lines.close(), rows.close(), "
        "[open(each).read() for each in ('a.out', 'b.log', 'more', '0.txt', '1.txt')]",
    ),
    "early stopping": (
        "patience = 0",
        "patience += 1; work()\nif patience == 3:\n    break",
        "patience, epoch",
    ),
}
LIBRARIES = {
    "torchmetrics": (
        "import torchmetrics\nmean, joined = torchmetrics.MeanMetric(), torchmetrics.CatMetric()",
        "mean.update(float(epoch)); joined(torch.rand(2)); work()",
        "mean.compute(), joined.compute()",
    ),
    "accelerate": (
        MODEL + ROWS + "import accelerate\naccelerator = accelerate.Accelerator(cpu=True)\n"
        "model, optimizer, loader = accelerator.prepare(model, optimizer, "
        "DataLoader(torch.cat([rows, -rows]), 4, shuffle=True))\nseen = []",
        "for batch in stage.lockstep(loader):\n    train(batch); seen.append(batch[0]); work()",
        "model, seen",
    ),
}
LIBRARIES["accelerate with a stateful loader"] = (
    LIBRARIES["accelerate"][0].replace(
        "cpu=True",
        "cpu=True, "
        "dataloader_config=accelerate.DataLoaderConfiguration(use_stateful_dataloader=True)",
    ),
    *LIBRARIES["accelerate"][1:],
)


@pytest.mark.parametrize(("number", "row"), [*enumerate(LOOPS.values())], ids=LOOPS)
def test_a_stopped_loop_ends_as_an_untouched_one(oracle, number, row):
    stop_twice(oracle, script(*row, in_function=number % 2 or "helper" in str(row)))


def test_a_loop_keeps_what_a_patch_or_a_global_hook_changes(oracle):
    installed = """
from torch.optim.optimizer import register_optimizer_step_post_hook
calls, steps = 0, []
def warm_up(x, inplace):
    global calls
    calls += 1
    return x * calls
nn.functional.relu = warm_up
register_optimizer_step_post_hook(lambda *_: steps.append(calls))
"""
    loop = script(MODEL, "train(nn.ReLU()(torch.rand(4, 2))); work()", "model")
    stop_twice(oracle, f"{installed}{loop}\nRESULT += [calls, steps]")


@pytest.mark.libraries
@pytest.mark.extended
@pytest.mark.parametrize(("package", "row"), LIBRARIES.items(), ids=LIBRARIES)
def test_a_stopped_loop_with_a_library_ends_as_an_untouched_one(oracle, package, row):
    needs(package.split()[0])
    stop_twice(oracle, script(*row), 2, steps=[2] if package == "torchmetrics" else [4, 2, 3])


NOISY = """
class Noisy(Dataset):
    def __init__(self): self.own = np.random.default_rng(0)
    def __len__(self): return 4
    def __getitem__(self, index):
        return torch.rand(()) + random.random() + np.random.rand() + self.own.random()
options = dict(num_workers=1, persistent_workers=True, multiprocessing_context="fork")
loader, other = DataLoader(Noisy(), shuffle=True, **options), DataLoader(Noisy(), **options)
seen = []
"""


def test_persistent_workers_go_on_with_their_random_numbers(oracle):
    body = (
        "for each in stage.lockstep(loader):\n    seen.append((each, torch.rand(()))); work()\n"
        "seen.append(next(iter(other)))"
    )
    source = script(NOISY, body, "seen", iterable="range(3)")
    stop_twice(oracle, source, steps=[6])


def test_a_skipped_stage_leaves_persistent_workers_as_it_did(oracle):
    source = f"""{NOISY}
pglife.stage("first", resume="run")(lambda: work() or len(list(loader)))()
RESULT = list(loader)"""
    first, second = (oracle.run(source) for _ in range(2))
    assert (second.results, second.work) == (first.results, 0), second


CHANGING = """
class Changing(Dataset):
    def __init__(self):
        self.calls, self.order, self.cache, self.file = 0, [1, 2, 3, 4], {}, None
        self.is_open, self.stream = False, itertools.count()
    def __len__(self): return 2
    def __getitem__(self, index):
        self.calls += 1
        random.shuffle(self.order)
        %s
options = dict(num_workers=1, persistent_workers=True, multiprocessing_context="fork")
loader = DataLoader(Changing(), **options)
seen = []
"""
WORKERS = {
    "data": "return self.calls, self.order[0], self.cache.setdefault(index, random.random())",
    "an open file": "if not self.is_open: self.file, self.is_open = open(os.devnull), True\n"
    "        return self.calls, self.order[0], self.file.read()",
    "an iterator": "return next(self.stream)",
}


@pytest.mark.parametrize("kind", WORKERS)
def test_what_a_persistent_worker_has_changed_comes_back_or_is_named(oracle, kind):
    body = "for each in stage.lockstep(loader):\n    seen.append(each); work()"
    source = script(CHANGING % WORKERS[kind], body, "seen", iterable="range(3)")
    assert oracle.run(source, stop_after=3).error == "Stopped"
    found, expected = oracle.compare(source)
    if kind == "an iterator":
        assert "had moved the iterator dataset.stream on" in found.error
    else:
        assert (found.results, found.work) == (expected.results, 3), found


@pytest.mark.extended
def test_a_stateful_loader_whose_workers_draw_is_refused(oracle):
    needs("torchdata")
    setup = NOISY + "from torchdata.stateful_dataloader import StatefulDataLoader"
    source = script(setup, "work()", "0", iterable="StatefulDataLoader(Noisy(), **options)")
    assert "its workers draw random numbers" in oracle.run(source, stop_after=1).output
    assert "which its state_dict leaves out" in oracle.run(source).error


def test_one_line_lists_what_is_kept_and_a_frozen_teacher_is_not(oracle):
    setup = MODEL + "logging.basicConfig(level='INFO')\nteacher, best = nn.Linear(500, 500), 0"
    body = "with torch.no_grad(): batch = teacher(torch.rand(400, 500))\n"
    run = oracle.run(script(setup, body + "best = max(best, train(batch[:, :2]).item())", "0"))
    assert "stage 'train' keeps best, model, optimizer, its position and the random" in run.output
    assert sum(each.stat().st_size for each in oracle.folder.glob("run/*/*/*")) < 2 * 10**5


def test_an_unseeded_split_is_drawn_as_in_the_first_run(oracle):
    source = """
    teacher, trained = nn.Linear(9, 9), []
    with pglife.stage("train", resume="run") as stage:
        train, held_out = torch.utils.data.random_split(range(40), [30, 10])
        for epoch in stage.lockstep(range(4), keep=True):
            trained += [*train, teacher.bias[0].item()]
            work()
    RESULT = len(set(trained)), set(trained) & set(held_out)
    """
    oracle.run(source, stop_after=2)
    assert oracle.run(source).results == [[31, set()]]


def test_a_split_that_no_record_can_draw_again_is_refused(oracle):
    setup = "order, seen = np.random.default_rng().permutation(100), []"
    source = script(setup, "seen.append(order[epoch]); work()", "0")
    oracle.run(source, stop_after=2)
    assert "order has changed as the loop begins" in oracle.run(source).error


@pytest.mark.parametrize(
    ("loop", "text"),
    [
        (
            "for n, each in enumerate(stage.lockstep(range(3), keep=True)): pass",
            "Use the loop's `index`",
        ),
        (
            "import tqdm; loop = stage.lockstep(range(3), keep=True)\n"
            "for pair in tqdm.tqdm(zip(loop, 'abc')): pass",
            "zip() around a loop",
        ),
        (
            "for _ in stage.lockstep(range(3), keep=True):\n"
            "    for pair in enumerate(stage.lockstep('ab')): pass",
            "enumerate() around a loop",
        ),
        (
            "[each for each in stage.lockstep(range(3), keep=True)]",
            "into a call or a comprehension",
        ),
        ("sum(stage.lockstep(range(3), keep=True))", "into a call or a comprehension"),
        (
            "batches = iter(DataLoader(range(9)))\n"
            "for _ in stage.lockstep(range(3), keep=True): next(batches); work()",
            "changes batches, which cannot be kept: it is a _SingleProcessDataLoaderIter",
        ),
    ],
    ids=["enumerate", "zip", "inner", "comprehension", "sum", "iterator"],
)
def test_what_cannot_be_kept_is_refused_in_the_first_run(oracle, loop, text):
    run = oracle.run(
        f"with pglife.stage('a', resume='run') as stage:\n{textwrap.indent(loop, '    ')}"
    )
    assert run.error.startswith("UsageError")
    assert text in run.error
    assert run.work <= 1


def test_what_shows_only_later_refuses_the_resume_and_not_the_run(oracle):
    source = script("extra = iter('abc')", "epoch == 1 and next(extra); work()", "0")
    assert oracle.run(source, stop_after=3).error == "Stopped"
    assert "its loop has changed extra, which could not be kept" in oracle.run(source).error


def test_lines_that_were_appended_after_the_last_save_are_not_there_twice(oracle):
    source = """
    with pglife.stage("train", resume="run", ignore="FAILS") as stage:
        for step in stage.lockstep(range(5), keep=True, save_every=1e-6):
            stage._scope.record_store.await_record()
            with open("results", "a") as file:
                file.write(str(step))
            if step == 3 and os.environ.get("FAILS"):
                raise pglife.UsageError("it fails")
    RESULT = open("results").read(), open("results.unsaved").read()
    """
    assert "it fails" in oracle.run(source, FAILS=1).error
    assert oracle.run(source).results == [["01234", "3"]]


def test_progress_whose_files_are_gone_is_refused(oracle):
    source = script("", "torch.save(0, f'{epoch}.pt'); work()", "0")
    oracle.run(source, stop_after=2)
    (oracle.folder / "0.pt").unlink()
    assert "the file '0.pt', which it wrote, is gone" in oracle.run(source).error


def test_checkpoints_that_were_rotated_away_since_the_last_save_come_back(oracle):
    body = (
        "os.makedirs(f'c{epoch}', exist_ok=True)\n"
        "torch.save(0, f'c{epoch}/a.pt'); torch.save(0, f'{epoch}.pt')\n"
        "if epoch: shutil.rmtree(f'c{epoch - 1}'); os.remove(f'{epoch - 1}.pt')\n"
        "work()\nif os.getenv('PGLIFE_FAILS'): raise pglife.UsageError('it fails')"
    )
    source = script("import shutil", body, "sorted(map(str, pathlib.Path().glob('[c0-9]*')))")
    oracle.run(source, stop_after=2)
    assert "it fails" in oracle.run(source, PGLIFE_FAILS=1).error
    found = oracle.run(source)
    assert (found.results, found.work) == ([[["3.pt", "c3"]]], 2), found
    assert not list(oracle.folder.glob("run/*/deleted-*"))


def test_progress_for_another_argument_stays_and_can_be_accepted(oracle):
    source = """
    @pglife.stage("train", resume="run")
    def train(args, rate):
        for step in pglife.current().lockstep(range(args.epochs), keep=True):
            work()
        return step * rate
    RESULT = train(argparse.Namespace(epochs=%d), %d)
    """
    oracle.run(source % (4, 1), stop_after=3)
    other = oracle.run(source % (2, 1))
    assert "is for another value of 'args.epochs'. To go on from that record" in other.output
    assert main(["records", "accept", str(oracle.folder / "run"), "train"]) == 0
    assert oracle.run(source % (6, 2), stop_after=1).error == "Stopped"
    found = oracle.run(source % (6, 2))
    assert (found.results, found.work) == ([10], 2)


def test_a_loop_left_by_return_runs_its_last_steps_again(oracle):
    source = """
    def search(stage):
        for step in stage.lockstep(range(9), keep=True):
            if step == 2:
                return "found"
        return "not found"
    with pglife.stage("train", resume="run") as stage:
        RESULT = search(stage)
    """
    assert [oracle.run(source).results for _ in range(2)] == [["found"]] * 2


def test_ctrl_c_that_the_stage_catches_does_not_finish_it(oracle):
    source = """
    @pglife.stage("train", resume="run")
    def train():
        steps = 0
        try:
            for _ in pglife.current().lockstep(range(5), keep=True):
                steps += 1
                work()
        except KeyboardInterrupt:
            pass
        return steps
    RESULT = train()
    """
    assert oracle.run(source, stop_after=2, by=signal.SIGINT).results == [2]
    assert oracle.run(source).results == [5]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1", "SIGHUP"])
def test_a_trainer_that_returns_at_its_own_handlers_word_has_not_finished(oracle, name):
    source = f"""
    import signal
    @pglife.stage("train", resume="run")
    def train():
        asked = []
        before = signal.signal(signal.{name}, lambda *_: asked.append(1))
        steps = next((step for step in range(1, 6) if work() or asked), 5)
        signal.signal(signal.{name}, before)
        return steps
    RESULT = train()
    """
    stopped = oracle.run(source, stop_after=2, by=getattr(signal, name))
    assert "may have ended early" in stopped.output
    assert oracle.run(source).results == [5]


WARNED = """
import signal, threading
is_warned, event = False, threading.Event()
def warn(*_):
    global is_warned
    is_warned = True
signal.signal(signal.SIGUSR1, %s)
def wait():
    return next((step for step in range(1, 4) if work() or event.is_set()), 10)
def train(item=0):
    return next((step for step in range(1, 4) if work() or is_warned), 10)
"""


@pytest.mark.parametrize(
    ("handler", "calls"),
    [
        ("warn", "[pglife.stage(name, resume='run')(train)() for name in 'abc']"),
        ("lambda *_: event.set()", "[pglife.stage(name, resume='run')(wait)() for name in 'abc']"),
        ("warn", "pglife.map(train, range(3), resume='run')"),
    ],
    ids=["stages", "an event", "a map"],
)
def test_nothing_that_has_seen_the_flag_of_a_warning_has_finished(oracle, handler, calls):
    source = f"{WARNED % handler}RESULT = {calls}"
    assert oracle.run(source, stop_after=5, by=signal.SIGUSR1).results == [[10, 2, 1]]
    found = oracle.run(source)
    assert (found.results, found.work) == ([[10, 10, 10]], 6)


def test_a_handler_that_only_prints_costs_no_record(oracle):
    source = WARNED % "lambda number, _: print(f'got {number}', flush=True)"
    source += "RESULT = pglife.stage('a', resume='run')(train)()"
    assert "got 10" in oracle.run(source, stop_after=2, by=signal.SIGUSR1).output
    assert oracle.run(source).work == 0


def test_a_loop_does_not_keep_the_flags_that_a_signal_handler_has_set(oracle):
    setup = """
import signal
class Killer:
    is_killed = False
    def __init__(self):
        self.steps, self.when = 0, None
        signal.signal(signal.SIGTERM, self.handle)
    def handle(self, number, frame):
        global STOP
        self.is_killed, self.when, STOP = True, time.time(), True
        state.update(stop=True); got.append(number); seen.add(number)
    def says_stop(self):
        self.steps += 1
        return self.is_killed or self.when or STOP
STOP, killer, state, got, seen = False, Killer(), {"stop": False, "best": 0}, [], set()
"""
    body = "if killer.says_stop() or state['stop'] or got or seen: break\n"
    body += "state['best'] += epoch; work()"
    source = setup + script("", body, "killer.steps, state['best']", in_function=True)
    stop_twice(oracle, source, steps=[2, 1])


@pytest.mark.parametrize("every", [600, 1e-6])
def test_a_retry_starts_from_the_state_in_which_the_loop_began(oracle, every):
    source = f"""
    @pglife.stage("train", resume="run", retries=1)
    def train(model, log):
        stage = pglife.current()
        first = model.weight.item()
        for step in stage.lockstep(range(10), keep=True, save_every={every}):
            model.weight.data += 1
            log.append(step)
            if step == 6 and stage.attempt == 1:
                raise OSError
        return first
    model, log = nn.Linear(1, 1, bias=False), []
    model.weight.data.zero_()
    RESULT = train(model, log), model.weight.item(), log
    """
    assert oracle.run(source).results == [[0, 10, list(range(10))]]


DIVERGES = """
RATE = %s
@pglife.stage("train", resume="run")
def train():
    stage, weight = pglife.current(), nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.SGD([weight], RATE)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
    for step in stage.lockstep(range(6), keep=True, save_every=1e-6):
        stage._scope.record_store.await_record()
        weight.grad = -torch.ones(1) * (torch.nan if step == 2 and RATE > 8 else 1)
        optimizer.step()
        schedule.step()
        work()
    return weight.item()
RESULT = train()
"""


def test_after_an_accept_a_diverged_run_goes_on_from_good_weights_at_the_new_rate(oracle, capsys):
    oracle.run(DIVERGES % 16.0, stop_after=5)
    assert "RATE was 16.0, and is now 8.0" in oracle.run(DIVERGES % 8.0).error
    assert main(["records", "accept", str(oracle.folder / "run"), "train"]) == 0
    assert "will use 1 record" in capsys.readouterr().out
    accepted = oracle.run(DIVERGES % 8.0, stop_after=1)
    assert "goes on from step 2" in accepted.output
    assert "not finite" in accepted.output
    assert "RATE was 8.0, and is now 4.0" in oracle.run(DIVERGES % 4.0).error
    assert oracle.run(DIVERGES % 8.0).results == [16 + 8 + 2 + 1 + 0.5 + 0.25]


def test_accept_lets_an_edited_stage_be_skipped_once(oracle):
    source = "RESULT = pglife.stage('a', resume='run')(lambda: work() or %d)()"
    oracle.run(source % 1)
    assert main(["records", "accept", str(oracle.folder / "run"), "a"]) == 0
    assert [oracle.run(source % each).results for each in (2, 2, 3)] == [[1], [1], [3]]


def test_a_flat_loop_over_shards_is_refused_with_other_ranks(oracle):
    source = script(
        "", "work()", "0", iterable="DataLoader(range(8), sampler=DistributedSampler(range(8)))"
    )
    oracle.run(source, stop_after=2)
    assert "with 2 ranks in place of 1, its steps stand for other" in oracle.run(source, 2).error


COUNTED = """
class Rows(Dataset):
    def __len__(self): return 10**5
    def __getitem__(self, index):
        os.write(1, b"loads %d.\\n" % index)
        return index + NOISE
seen, FORK = [], "fork"
"""


@pytest.mark.parametrize(
    ("workers", "noise"), [(0, "random.random()"), (1, "0"), (1, "random.random()")]
)
def test_going_on_loads_no_earlier_batch_unless_workers_have_drawn_for_it(oracle, workers, noise):
    body = "seen.append(epoch); work()\nif len(seen) == 7: break"
    loader = f"DataLoader(Rows(){', num_workers=1, multiprocessing_context=FORK' * workers})"
    source = script(COUNTED.replace("NOISE", noise), body, "seen", iterable=loader)
    oracle.run(source, stop_after=4)
    found, expected = oracle.compare(source)
    assert found.results == expected.results
    assert ("loads 1." in found.output) == bool(workers and noise != "0")


def test_a_replay_shows_its_progress_and_can_be_stopped(oracle):
    setup = (
        "def stream():\n    for each in range(9):\n        work()\n        yield each\nseen = []"
    )
    source = "from pglife._timing import timing\ntiming.replay_report = 0\n"
    source += script(setup, "seen.append(epoch)", "seen", iterable="stream()")
    oracle.run(source, stop_after=7)
    stopped = oracle.run(source, stop_after=2)
    assert (stopped.error, stopped.work) == ("Stopped", 2)
    assert "has passed over 2 of the" in stopped.output
    assert oracle.run(source).results == [[list(range(9))]]


def test_a_pass_that_next_has_begun_leaves_later_passes_whole(oracle):
    source = """
    with pglife.stage("a") as stage:
        loop = stage.lockstep(range(3))
        RESULT = next(loop), list(loop), list(loop)
    """
    assert oracle.run(source).results == [[0, [1, 2], [0, 1, 2]]]


def test_a_loop_that_has_ended_holds_nothing_of_its_frame(oracle):
    source = """
    import weakref
    def fit(stage):
        model = nn.Linear(1, 1)
        for _ in stage.lockstep(range(2), keep={"model": model}):
            model.weight.data += 1
        return weakref.ref(model)
    with pglife.stage("train", resume="run") as stage:
        RESULT = fit(stage)() is None
    """
    assert [oracle.run(source).results for _ in range(2)] == [[True]] * 2


def test_no_copy_of_the_model_outlives_its_stage(oracle):
    source = """
    import gc
    def copies():
        return sum(type(each) is torch.Tensor and each.numel() == 777 for each in gc.get_objects())
    gc.disable()
    model = nn.Linear(777, 1)
    with pglife.stage("train", resume="run") as stage:
        for epoch in (loop := stage.lockstep(range(3), keep=True)):
            model.weight.data += 1
            if epoch == 1:
                break
    RESULT = copies()
    """
    assert oracle.run(source).results == [0]


def test_a_class_that_was_made_in_the_stage_does_not_keep_its_model(oracle):
    source = """
    import gc, weakref
    def train():
        model = nn.Linear(2, 1)
        class Scorer:
            def score(self): return model.bias.item()
        scorer, scores = Scorer(), []
        with pglife.stage("train", resume="run") as stage:
            for _ in stage.lockstep(range(3), keep=True):
                scores.append(scorer.score())
        return weakref.ref(model)
    left = train()
    gc.collect()
    RESULT = left() is None
    """
    assert oracle.run(source).results == [True]
