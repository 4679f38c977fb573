"""A skip puts back what the body changed, and touches nothing else."""

import pytest

TRAIN = "optimizer.zero_grad(); model(torch.ones(2)).sum().backward(); optimizer.step()"
MODEL = """
torch.manual_seed(0)
model = nn.Linear(2, 1)
optimizer = torch.optim.Adam(model.parameters())"""

# Each has code before the stage, its body, and what must be the same after a skip.
EFFECTS = {
    "a global model": (MODEL, TRAIN, "model, model.bias.grad, optimizer.state_dict()"),
    "a global that it assigns to": (
        "torch.manual_seed(0)\nmade = None",
        "global made; made = nn.Linear(2, 1); return made",
        "made, made is returned",
    ),
    "a model's flags": (
        MODEL,
        "model.eval().requires_grad_(False); model.note = 3",
        "model.training, model.bias.requires_grad, model.note",
    ),
    "containers": (
        "a, b, c, d = {'x': 1, 'y': 2}, [1, [2]], {1}, collections.deque([1], 2)\ninner = b[1]",
        "del a['x']; a['z'] = b; b[1].append(3); b.append(4); c.add(2); d.extend([2, 3])",
        "a, b, sorted(c), list(d), a['z'] is b, b[1] is inner",
    ),
    "arrays and tensors": (
        "a, b, c = np.arange(10**6), torch.zeros(10**6), torch.zeros(3)\nview = c[1:]",
        "a[[5, 6]] = a[[6, 5]]; b.data[77] = 1; c.add_(1)",
        "a[:9], b.sum(), view",
    ),
    "attributes": (
        "class Trainer:\n    best, count = None, 0\n@dataclasses.dataclass(slots=True)\n"
        "class State:\n    step: int = 0\n"
        "trainer, state, args = Trainer(), State(), argparse.Namespace()",
        "trainer.best = 0.9; Trainer.count += 1; state.step += 2; args.found = 5",
        "trainer.best, Trainer.count, state.step, args.found",
    ),
    "torch's settings": (
        "cudnn = torch.backends.cudnn",
        "torch.set_float32_matmul_precision('medium'); torch.set_default_dtype(torch.float64); "
        "torch.set_grad_enabled(False); cudnn.benchmark = True; cudnn.allow_tf32 = False; "
        "torch.backends.cuda.enable_flash_sdp(False)",
        "torch.get_float32_matmul_precision(), torch.ones(()).itemsize, torch.is_grad_enabled(), "
        "cudnn.benchmark, cudnn.allow_tf32, torch.backends.cuda.flash_sdp_enabled()",
    ),
    "the default device and the number of threads": (
        "",
        "torch.set_default_device('meta'); torch.set_num_threads(3)",
        "torch.ones(()).device.type, torch.get_num_threads(), torch.set_default_device(None)",
    ),
    "patches of a library": (
        "def double(x, inplace): return 2 * x\ndef negate(self, x): return -x",
        "nn.functional.relu = double; torch.nn.Tanh.forward = negate",
        "nn.ReLU()(torch.ones(())), nn.Tanh()(torch.ones(()))",
    ),
    "patches that calls make": (
        "def double(x, inplace): return 2 * x\ndef negate(self, x): return -x",
        "import torch.nn.functional as F; F.relu = double; "
        "setattr(nn.Tanh, 'forward', negate); setattr(nn, 'GELU', nn.Identity)",
        "[each()(torch.ones(())) for each in (nn.ReLU, nn.Tanh, nn.GELU)]",
    ),
    "a patch that a library wraps meanwhile": (
        "torch.optim.Adagrad.step = lambda self: 7\nweight = nn.Parameter(torch.ones(1))",
        "torch.optim.Adagrad([weight]).step()",
        "torch.optim.Adagrad([weight]).step()",
    ),
    "a function's attributes": (
        "def count(): count.calls += 1; count.seen.append(1)\ncount.calls, count.seen = 0, []\n"
        "def bare(): pass",
        "count(); count(); bare.best = 3",
        "count.calls, count.seen, bare.best",
    ),
    "a library's setting": (
        "import cloudpickle",
        "cloudpickle.cloudpickle.DEFAULT_PROTOCOL = 2",
        "cloudpickle.dumps(1)",
    ),
    "a long list": ("rows = list(range(5000))", "rows.reverse()", "rows[:3], len(rows)"),
    "a generator": ("rng = random.Random(1)", "rng.random()", "rng.random()"),
    "a variable of the environment": ("", "os.environ['MADE'] = 'yes'", "os.environ['MADE']"),
    "a state dict that shares its model's memory": (
        MODEL,
        "return model.state_dict()",
        "returned['bias'].data_ptr() == model.bias.data_ptr()",
    ),
    "an instance of a class of its own": (
        "def make():\n    class Local:\n        n = 1\n    return Local\nLocal = make()",
        "return Local()",
        "type(returned) is Local",
    ),
    "a library's estimator": (
        "from sklearn.preprocessing import StandardScaler\nscaler = StandardScaler()",
        "scaler.fit([[1], [3]])",
        "scaler.transform([[5]])",
    ),
}
OF_A_LIBRARY = [pytest.mark.extended, pytest.mark.libraries]
SCRIPT = """
{}
@pglife.stage("call", resume="run")
def call():
    work()
    {}
returned = call()
RESULT = [{}]
"""


@pytest.mark.parametrize(
    "row",
    [
        pytest.param(row, id=name, marks=OF_A_LIBRARY * ("sklearn" in row[0]))
        for name, row in EFFECTS.items()
    ],
)
def test_a_skip_repeats_it(oracle, row):
    first, second = (oracle.run(SCRIPT.format(*row)) for _ in range(2))
    assert (first.work, second.work, second.results) == (1, 0, first.results), second


@pytest.mark.parametrize(
    "write", ["scores[index] = index", "ctypes.memmove(scores[index:].ctypes.data, one(index), 8)"]
)
def test_a_skipped_item_repeats_its_write_to_a_large_shared_array(oracle, write):
    source = f"""
    import ctypes
    def one(number): return np.float64(number).tobytes()
    scores = np.zeros(10**6)
    def score(index):
        work()
        {write}
    pglife.map(score, [5, 6], resume="run")
    RESULT = scores.sum()
    """
    runs = [oracle.run(source) for _ in range(2)]
    assert [(each.results, each.work) for each in runs] == [([11], 2), ([11], 0)]


def test_a_model_that_was_only_read_is_neither_saved_nor_written_to(oracle):
    setup = "torch.manual_seed(0)\nmodel = nn.Linear(500, 500)"
    source = SCRIPT.format(setup, "return model.eval().bias[0].item()", "model.weight._version")
    assert [(run.results, run.work) for run in map(oracle.run, [source] * 2)] == [
        ([[1]], 1),
        ([[1]], 0),
    ]
    assert sum(each.stat().st_size for each in oracle.folder.glob("run/*/*/*")) < 10**5


def test_a_random_teacher_comes_back_with_the_student_that_it_taught(oracle):
    setup = "teacher, student = nn.Linear(9, 9), nn.Linear(9, 9)"
    body = "student.load_state_dict(teacher.state_dict())"
    source = SCRIPT.format(setup, body, "torch.equal(teacher.weight, student.weight)")
    assert [(run.results, run.work) for run in map(oracle.run, [source] * 2)] == [
        ([[True]], 1),
        ([[True]], 0),
    ]


@pytest.mark.parametrize(
    ("setup", "body", "text"),
    [
        (
            "rows = iter([1, 2])",
            "next(rows)",
            "its change to rows cannot be put back: it is a list_it",
        ),
        (
            "hooks = []",
            "hooks.append(lambda: 0)",
            "its change to hooks cannot be put back: it holds",
        ),
        (
            "def hook(*given): pass",
            "nn.modules.module.register_module_forward_hook(hook)",
            "it has left torch.nn.modules.module._global_forward_hooks[0] active",
        ),
        (
            "nn.GELU = nn.ReLU",
            "setattr(nn, 'GELU', nn.modules.GELU)",
            "it has removed torch.nn.GELU",
        ),
        (
            "import functools",
            "nn.functional.silu = functools.wraps(nn.functional.silu)(lambda x: x)",
            "a wrapper has the name of torch.nn.functional's function",
        ),
        ("model = nn.Sequential()", "model.append(nn.ReLU())", "or cast '0' in model"),
    ],
)
def test_what_cannot_be_put_back_is_named_and_runs_again(oracle, setup, body, text):
    first, second = (oracle.run(SCRIPT.format(setup, body, "")) for _ in range(2))
    assert (first.work, second.work) == (1, 1)
    assert text in first.output


@pytest.mark.parametrize(
    "write",
    [
        "pathlib.Path('out/model').write_text(str(lr))",
        "torch.save(lr, 'out/' + 'model'[:9])",
        "os.system(f'sleep 0.05; echo {lr} > out/model'); return pathlib.Path('out')",
    ],
    ids=["Python", "torch.save", "another program"],
)
def test_a_file_that_it_wrote_must_still_be_its_own(oracle, write):
    source = f"""
    os.makedirs("out", exist_ok=True)
    @pglife.stage("sft", resume="run")
    def sft(lr):
        work()
        {write}
    sft(%d)
    RESULT = list(open("out/model", "rb").read())
    """
    runs = [oracle.run(source % each) for each in (1, 1, 2, 1)]
    assert [each.work for each in runs] == [1, 0, 1, 1]
    assert runs[0].results == runs[3].results != runs[2].results
    assert "the file 'out/model', which it wrote, has changed" in runs[3].output
    (oracle.folder / "out/model").unlink()
    assert oracle.run(source % 1).results == runs[0].results


def test_what_it_appended_must_still_be_there(oracle):
    source = """
    with open("results", %r) as file:
        file.write("head;" * (not file.tell()))
    @pglife.stage("trial", resume="run")
    def trial(number):
        work()
        with open("results", "a") as file:
            file.write(f"{number};")
    trial(1), trial(2)
    RESULT = open("results").read()
    """
    runs = [oracle.run(source % mode) for mode in "waw"]
    assert [(each.results, each.work) for each in runs] == [(["head;1;2;"], n) for n in (2, 0, 2)]


@pytest.mark.parametrize("size", [1, 2])
def test_a_skip_writes_again_what_a_log_has_lost(oracle, size):
    source = """
    if is_first := pglife.current().rank == 0:
        log = open("train.log", "w")
        print("head", file=log, flush=True)
    @pglife.stage("trial", resume="run")
    def trial(number):
        work()
        for rank in range(pglife.current().size):
            if rank == pglife.current().rank:
                with open("train.log", "a") as file:
                    print(number, rank, file=file)
            pglife.current().barrier()
        if is_first:
            pathlib.Path(f"{number}.log").write_text("done")
    pglife.current().barrier()
    trial(1), trial(2)
    pglife.current().barrier()
    RESULT = sorted(open("train.log")), open("2.log").read()
    """
    first = oracle.run(source, size)
    (oracle.folder / "2.log").unlink()
    second = oracle.run(source, size)
    assert (second.results, second.work) == (first.results, 0), second


def test_a_file_of_a_loop_that_code_after_it_writes_over_costs_nothing(oracle):
    source = """
    with pglife.stage("train", resume="run") as stage:
        for step in stage.lockstep(range(2), keep=True):
            torch.save(step, "last.pt")
            work()
        torch.save("final", "last.pt")
    RESULT = 0
    """
    assert [oracle.run(source).work for _ in range(3)] == [2, 0, 0]
