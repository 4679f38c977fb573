"""Two tables of changes between runs. `«a|b»` is `a` at first, and `b` after the change.

A row has code for the top of the script, and an expression that the stage computes.
"""

import re
import sys

import attrs
import torch


@attrs.frozen
class Change:
    setup: str
    value: str
    told: str = ""  # The log or the error says this.
    files: dict = attrs.field(factory=dict)
    variables: dict = attrs.field(factory=dict)

    def at(self, side):
        def chosen(text):
            return re.sub(r"«(.*?)\|(.*?)»", lambda found: found[1 + side], text, flags=re.DOTALL)

        files = {chosen(name): chosen(text) for name, text in self.files.items()}
        variables = {name: chosen(text) for name, text in self.variables.items()}
        return Change(chosen(self.setup), chosen(self.value), self.told, files, variables)


LOADED = """
model = nn.Linear(2, 1)
model.load_state_dict({'weight': torch.full((1, 2), %s), 'bias': torch.ones(1)})"""
DATASET = """
class Data(Dataset):
    def __init__(self): self.rows = torch.tensor([«1|2»])
    def __len__(self): return 1
    def __getitem__(self, index): return self.rows[index]
data = Data()"""

NOTICED = {
    "its code": Change("", "«1|2»", "the code of"),
    "an annotation that it reads": Change(
        "def layer(width: «int|float»): pass",
        "layer.__annotations__['width'](2.5)",
        "the signature of layer",
    ),
    "an annotation in a signature": Change(
        "import inspect\ndef layer(width: «int|float»): pass",
        "inspect.signature(layer).parameters['width'].annotation(2.5)",
        "the signature of layer",
    ),
    "the annotation of a result": Change(
        "import inspect\ndef layer() -> «int|float»: pass",
        "inspect.signature(layer).return_annotation(2.5)",
        "the signature of layer",
    ),
    "an annotation that a library reads": Change(
        "import cloudpickle\ndef layer(width: «int|float»): pass",
        "b'float' in cloudpickle.dumps(layer)",
        "the signature of layer",
    ),
    "a traced graph": Change(
        "scaled = torch.fx.symbolic_trace(lambda x: x * «2|3»)", "scaled(2)", "scaled"
    ),
    "a custom operator": Change(
        "@torch.library.custom_op('my::scaled', mutates_args=())\n"
        "def scaled(x: torch.Tensor) -> torch.Tensor: return x * «2|3»",
        "torch.ops.my.scaled(torch.ones(())).item()",
        "scaled",
    ),
    "a custom operator that it calls by its own name": Change(
        "@torch.library.custom_op('my::scaled', mutates_args=())\n"
        "def scaled(x: torch.Tensor) -> torch.Tensor: return x * «2|3»",
        "scaled(torch.ones(())).item()",
        "scaled",
    ),
    "an operator's gradient": Change(
        "@torch.library.custom_op('my::same', mutates_args=())\n"
        "def same(x: torch.Tensor) -> torch.Tensor: return x * 1\n"
        "def backward(context, gradient): return gradient * «2|3»\n"
        "same.register_autograd(backward)\nchosen = torch.ops.my.same.default",
        "torch.autograd.grad(chosen(x := torch.ones((), requires_grad=True)), x)",
        "the code of backward",
    ),
    "an operator's kernel for one device": Change(
        "@torch.library.custom_op('my::scaled', mutates_args=())\n"
        "def scaled(x: torch.Tensor) -> torch.Tensor: return x * 1\n"
        "@scaled.register_kernel('cpu')\ndef on_cpu(x): return x * «2|3»",
        "torch.ops.my.scaled(torch.ones(())).item()",
        "the code of on_cpu",
    ),
    "a patch of a library's function": Change(
        "def leaky(x, inplace): return x * «2|3»\nnn.functional.relu = leaky",
        "nn.ReLU()(torch.ones(())).item()",
        "the code of leaky",
    ),
    "a patch that is new": Change(
        "@torch.no_grad()\ndef forward(self, x): return -x\n"
        "if «False|True»: nn.ReLU.forward = forward",
        "nn.ReLU()(torch.ones(())).item()",
        "torch.nn.modules.activation.ReLU.forward",
    ),
    "a patch that is an object": Change(
        "class Scaled:\n    def __call__(self, x, inplace): return x * «2|3»\n"
        "nn.functional.relu = Scaled()",
        "nn.ReLU()(torch.ones(())).item()",
        "__call__",
    ),
    "a patch that is a method": Change(
        "class Scale:\n    def apply(self, x, inplace): return x * «2|3»\n"
        "nn.functional.relu = Scale().apply",
        "nn.ReLU()(torch.ones(())).item()",
        "apply",
    ),
    "a patch that is an autograd function": Change(
        "class Scaled(torch.autograd.Function):\n"
        "    forward = staticmethod(lambda context, x: x * «2|3»)\ntorch.tanh = Scaled.apply",
        "nn.Tanh()(torch.ones(())).item()",
        "lambda",
    ),
    "a patch that an earlier stage has made": Change(
        "def leaky(x, inplace): return x * «2|3»\n"
        "@pglife.stage('patch', resume='run3')\ndef patch(): nn.functional.relu = leaky\npatch()",
        "nn.ReLU()(torch.ones(())).item()",
        "the code of leaky",
    ),
    "a patch that an earlier stage has made by a call": Change(
        "def leaky(x, inplace): return x * «2|3»\n@pglife.stage('patch', resume='run3')\n"
        "def patch(): setattr(nn.functional, 'relu', leaky)\npatch()",
        "nn.ReLU()(torch.ones(())).item()",
        "the code of leaky",
    ),
    "a hook that an earlier stage has left": Change(
        "def scale(layer, given, result): return result * «2|3»\n"
        "@pglife.stage('hook', resume='run3')\n"
        "def hook(): nn.modules.module.register_module_forward_hook(scale)\nhook()",
        "nn.ReLU()(torch.ones(())).item()",
        "the code of scale",
    ),
    "a patch of a distribution": Change(
        "torch.distributions.Normal.entropy = lambda self: «2|3»",
        "torch.distributions.Normal(0, 1).entropy()",
        "lambda",
    ),
    "one of torch's classes in place of another": Change(
        "if «False|True»: nn.GELU = nn.ReLU", "nn.GELU()(torch.ones(())).item()", "torch.nn.GELU"
    ),
    "another library's function in place of a library's": Change(
        "import cloudpickle\nif «False|True»: cloudpickle.cloudpickle.dumps = np.iterable",
        "cloudpickle.cloudpickle.dumps([1])",
        "cloudpickle.cloudpickle.dumps",
    ),
    "a mode": Change(
        "class Scaled(torch.overrides.TorchFunctionMode):\n"
        "    def __torch_function__(self, function, types, args=(), kwargs=None):\n"
        "        result = function(*args, **kwargs or {})\n"
        "        return result * «2|3» if function is torch.tanh else result\n"
        "Scaled().__enter__()",
        "torch.tanh(torch.ones(())).item()",
        "__torch_function__",
    ),
    "a function's attribute": Change(
        "def scale(): return scale.factor\nscale.factor = «2|3»", "scale()", "scale"
    ),
    "a function in a library's table": Change(
        "import cloudpickle\ndef width(): return «2|3»\ncloudpickle.WIDTHS = {'net': width}",
        "cloudpickle.WIDTHS['net']()",
        "the code of width",
    ),
    "a class's annotation that a library reads": Change(
        "import attrs\nclass Config:\n    width: «int|float» = 1",
        "attrs.fields(attrs.define(Config)).width.type(2.5)",
        "the definition of Config",
    ),
    "a global hook": Change(
        "def scale(module, given, result): return result * «2|3»\n"
        "nn.modules.module.register_module_forward_hook(scale)",
        "nn.ReLU()(torch.ones(())).item()",
        "the code of scale",
    ),
    "a class in a library's registry": Change(
        "import cloudpickle\n"
        "class Registry:\n    __module__ = 'cloudpickle'\n"
        "class Net:\n    width = «2|3»\n"
        "cloudpickle.MODELS = Registry()\ncloudpickle.MODELS.classes = {'net': Net}",
        "cloudpickle.MODELS.classes['net'].width",
        "cloudpickle.MODELS['net'].width was 2, and is now 3",
    ),
    "a global": Change("RATE = «0.1|0.01»", "RATE", "RATE was 0.1, and is now 0.01"),
    "an option": Change(
        "args = argparse.Namespace(lr=«0.1|0.01»)", "args.lr", "args.lr was 0.1, and is now 0.01"
    ),
    "all options": Change(
        "args = argparse.Namespace(a=1, lr=«1|2»)", "sum(vars(args).values())", "args.lr was 1"
    ),
    "a closure": Change("get = (lambda n: lambda: n)(«1|2»)", "get()", "n was 1, and is now 2"),
    "a default": Change("def get(n=«1|2»): return n", "get()", "get has changed"),
    "a helper's helper": Change(
        "def inner(): return «1|2»\ndef outer(): return inner()", "outer()", "the code of inner"
    ),
    "a decorated helper": Change(
        "@torch.no_grad()\ndef get(): return «1|2»", "get()", "the code of get"
    ),
    "another function": Change("get = «min|max»", "get(1, 2)", "get has changed"),
    "a method": Change(
        "class A(nn.Module):\n    def forward(self): return «1|2»\na = A()", "a()", "forward has"
    ),
    "a base class": Change(
        "class A:\n    def get(self): return «1|2»\nclass B(A): pass", "B().get()", "get has"
    ),
    "a class of constants": Change("class CFG:\n    lr = «1|2»", "CFG.lr", "CFG.lr was 1"),
    "an object of its own class": Change(
        "class A:\n    __slots__ = 'n',\n    def get(self): return self.n\na = A(); a.n = «1|2»",
        "a.get()",
        "a.n was 1",
    ),
    "a module of its own": Change(
        "import config", "config.LR", "config.LR was 1", {"config.py": "LR = «1|2»"}
    ),
    "a module that a helper imports": Change(
        "def get():\n    import late\n    return late.get()",
        "get()",
        "the code of late",
        {"late.py": "def get(): return «1|2»"},
    ),
    "a variable of the environment": Change(
        "", "len(os.environ['SIZE'])", "variable SIZE has changed", variables={"SIZE": "«a|bb»"}
    ),
    "a word of the command line": Change(
        "import sys\nsys.argv[1:] = [«'fast'|'slow'»]", "'fast' in sys.argv", "sys.argv['fast'] has"
    ),
    "a checkpoint": Change(LOADED % "«1.0|2.0»", "model.weight.sum().item()", "weights of model"),
    "a layer's setting": Change("act = nn.LeakyReLU(«0.5|0.25»)", "act(-torch.ones(())).item()"),
    "one element of a large array": Change(
        "rows = np.zeros(10**6); rows[123457] = «1|2»", "float(rows.sum())", "rows has changed"
    ),
    "one row of a long list": Change(
        "rows = [{'n': n, 'tags': {'a', 'b'}} for n in range(3000)]; rows[1777]['n'] = «0|1»",
        "sum(each['n'] for each in rows)",
    ),
    "a data set": Change(DATASET, "data[0].item()", "data.rows has changed"),
    "a batch size": Change(
        "loader = DataLoader(range(8), «2|4»)", "len(loader)", "batch_size was 2"
    ),
    "a file by its name": Change(
        "", "int(pathlib.Path('a.txt').read_text())", "'a.txt' has changed", {"a.txt": "«1|2»"}
    ),
    "a file whose name is computed": Change(
        "",
        "int(pathlib.Path('%s.txt' % chr(97)).read_text())",
        "'a.txt' has changed",
        {"a.txt": "«1|2»"},
    ),
    "a file in a hidden folder": Change(
        "", "int(np.loadtxt('.data/%s' % chr(97)))", "'.data/a' has changed", {".data/a": "«1|2»"}
    ),
    "a file that is named like a log": Change(
        "", "pathlib.Path('a.log').read_text()", "'a.log' has changed", {"a.log": "«1|2»"}
    ),
    "a file that is only tested for": Change(
        "", "os.path.exists('%s.txt' % chr(98))", "'b.txt' is new", {"«a|b».txt": ""}
    ),
    "a file that only a cache has read": Change(
        "import functools\n@functools.lru_cache\n"
        "def get(n): return pathlib.Path(chr(n) + '.txt').read_text()\nget(97)",
        "get(97)",
        "get.<cached>",
        {"a.txt": "«1|2»"},
    ),
    "a number near the uptime": Change(
        "RATE = time.clock_gettime(time.CLOCK_MONOTONIC) - «0.01|0.02»", "RATE", "RATE was"
    ),
    "a setting that is named like a duration": Change(
        "decay_time = «1|2» / np.pi", "decay_time", "decay_time was"
    ),
    "a setting that is named like a device": Change("gpu = «5|6»", "gpu", "gpu was 5"),
    "a global model that is changed through .data": Change(
        "model = nn.Linear(9, 9); model.bias.data.mul_(«0.9|0.8»)",
        "model.bias.sum().item()",
        "weights of model",
    ),
    "the spread that one small layer is drawn with": Change(
        "model = nn.Sequential(nn.Linear(200, 200), nn.Linear(9, 9))\n"
        "model[1].weight.data.normal_(0, «0.02|0.021»); model[1].bias.data.zero_()",
        "model[1].weight.sum().item()",
        "weights of model",
    ),
    "a spread that a helper was given": Change(
        "def make(spread):\n    found = nn.Sequential(nn.Linear(200, 200), nn.Linear(16, 16))\n"
        "    found[1].weight.data.normal_(0, spread); found[1].bias.data.zero_()\n"
        "    return found\nmodel = make(«0.02|0.05»)",
        "model[1].weight.sum().item()",
        "weights of model",
    ),
    "a row that is zeroed through .data": Change(
        "model = nn.Linear(9, 9); model.weight.data[«1|2»].zero_()",
        "model.weight.sum().item()",
        "weights of model",
    ),
    "a helper that scales the tensor that it is given": Change(
        "def scale(p): p.data.mul_(«0.9|0.8»)\nmodel = nn.Linear(9, 9); scale(model.weight)",
        "model.weight.sum().item()",
        "weights of model",
    ),
    "a lambda that writes through .data": Change(
        "model = nn.Linear(9, 9).apply(lambda m: m.weight.data.mul_(«0.9|0.8»))",
        "model.weight.sum().item()",
        "weights of model",
    ),
    "a variable that holds .data": Change(
        "model = nn.Linear(9, 9); w = model.weight.data; w *= «0.9|0.8»",
        "model.weight.sum().item()",
        "weights of model",
    ),
    "a file that another process reads": Change(
        "import subprocess\nROOT = 'data'",
        "int(subprocess.check_output(f'cat {ROOT}/*/*', shell=True))",
        "'data/x/a' has changed",
        {"data/x/a": "«1|2»"},
    ),
    "a new file in a folder": Change(
        "", "len(os.listdir('data'))", "has other files", {"data/a": "", "data/«a|b»": ""}
    ),
    "a file that a pattern matches": Change(
        "import glob", "len(glob.glob('*.txt'))", "matches other", {"a.txt": "", "«a|b».txt": ""}
    ),
    "a file that compiled code opens by a computed name": Change(
        "SPLIT = 'a'",
        "os.popen('cat ' + f'x_{SPLIT}.parquet').read()",
        "'x_a.parquet' has changed",
        {"x_a.parquet": "«1|2»"},
    ),
    "a path that it builds for compiled code": Change(
        "NAME = 'a'",
        "torch.from_file(os.path.join('runs', NAME, f'best_{NAME}.bin'), size=1, dtype=torch.uint8)"
        ".item()",
        "'runs/a/best_a.bin' has changed",
        {"runs/a/best_a.bin": "«1|2»"},
    ),
    "a path that its data set builds for compiled code": Change(
        "class Data:\n    def __init__(self, name): self.form = name + '-{:02d}.u8'\n"
        "    def get(self, n): return torch.from_file(self.form.format(n), size=1).item()",
        "Data('part').get(1)",
        "'part-01.u8' has changed",
        {"part-01.u8": "«1111|2222»"},
    ),
    "a word of a command": Change(
        "import subprocess",
        "int(subprocess.check_output(['cat', chr(97)], cwd=chr(98)))",
        "'b/a' has changed",
        {"b/a": "«1|2»"},
    ),
    "a launcher's number that it computes with": Change(
        "args = argparse.Namespace(node_rank=int(os.environ['NODE_RANK']))\n"
        "def shard(number): return [5, 6][number]",
        "shard(args.node_rank)",
        "args.node_rank was 0, and is now 1",
        variables={"NODE_RANK": "«0|1»"},
    ),
    "a module whose name is computed": Change(
        "import importlib, sys\ndef load():\n    sys.modules.pop('conf_a', 0)\n"
        "    return importlib.import_module('conf_' + chr(97))",
        "load().LR",
        "'conf_a.py' has changed",
        {"conf_a.py": "LR = «1|2»"},
    ),
    "the default dtype": Change(
        "torch.set_default_dtype(torch.«float32|float64»)", "torch.ones(()).itemsize", "dtype was"
    ),
    "the precision": Change(
        "torch.set_float32_matmul_precision('«high|medium»')",
        "torch.get_float32_matmul_precision()",
        "precision was high",
    ),
    "torch's seed": Change("torch.manual_seed(«1|2»)", "torch.rand(()).item()", "seed was 1"),
    "NumPy's seed": Change("np.random.seed(«1|2»)", "np.random.rand()", "NumPy's random"),
    "Python's seed": Change("random.seed(«1|2»)", "random.random()", "Python's random"),
    "an earlier draw": Change(
        "torch.manual_seed(1); torch.rand(«1|2»)", "torch.rand(()).item()", "torch's random"
    ),
    "a generator's seed": Change("rng = np.random.default_rng(«1|2»)", "rng.random()", "rng has"),
    "what an earlier stage gave": Change(
        "def fill():\n    os.system('echo «1|2» > .hidden')\n    return «1|2»\n"
        "pglife.stage('fill', resume='run')(fill)()",
        "int(os.popen('cat .hid*').read())",
        "what stage 'fill' gave",
    ),
}

FREE = {
    "nothing": Change("", "1"),
    "annotations that a library might read, and that stay": Change(
        """
import cloudpickle, typing, numpy.typing, collections.abc
T = typing.TypeVar('T')
class Marker: pass
kept = [Marker() for _ in range(«1|99»)]
class Sized(typing.Protocol):
    def size(self) -> int: ...
def get(
    x: typing.Optional[torch.Tensor] | list[T], a: numpy.typing.NDArray[numpy.float32] = None,
    b: collections.abc.Callable[..., nn.Module] = None, c: typing.Literal['a'] = 'a',
    d: typing.Annotated[int, Marker(), lambda: 0, frozenset('abcdef')] = 0,
    e: 'Later' = None, f: Sized = None, g: Dataset[T] = None,
    h: torch.optim.Optimizer | None = None, i: typing.Any = None,
) -> tuple[int, ...]:
    return x  # «one|other»""",
        "get(1) + bool(cloudpickle)",
    ),
    "an annotation that nothing reads": Change("def get(x: «int|float»): return x", "get(1)"),
    "a patch and an operator that stay": Change(
        "@torch.library.custom_op('my::scaled', mutates_args=())\n"
        "def scaled(x: torch.Tensor) -> torch.Tensor: return x * 2\n"
        "nn.ReLU.forward = lambda self, x: scaled(x)",
        "nn.ReLU()(torch.ones(())).item()",
    ),
    "an operator that it never calls": Change(
        "@torch.library.custom_op('my::scaled', mutates_args=())\n"
        "def scaled(x: torch.Tensor) -> torch.Tensor: return x * «2|3»\n"
        "add, absolute = torch.ops.aten.add, torch.ops.aten.abs.default",
        "add(absolute(torch.ones(())), 1).item()",
    ),
    "a patch that an earlier stage makes, and that stays": Change(
        "def leaky(x, inplace): return x * 2\n"
        "@pglife.stage('patch', resume='run3')\ndef patch(): nn.functional.relu = leaky\npatch()",
        "nn.ReLU()(torch.ones(())).item()",
    ),
    "a patch that an earlier stage makes by a call, and that stays": Change(
        "def leaky(x, inplace): return x * 2\n@pglife.stage('patch', resume='run3')\n"
        "def patch(): setattr(nn.functional, 'relu', leaky)\npatch()",
        "nn.ReLU()(torch.ones(())).item()",
    ),
    "a patch that measures time": Change(
        "spent = collections.defaultdict(float)\n"
        "def timed(x, inplace):\n    began = time.perf_counter()\n"
        "    spent['relu'] += time.perf_counter() - began\n    return x\n"
        "nn.functional.relu = timed\ntimed(1, False)",
        "nn.ReLU()(torch.ones(())).item()",
    ),
    "a patch of how files are saved": Change(
        "save = torch.save\ntorch.save = lambda *given, **named: «1|2» and save(*given, **named)",
        "1",
    ),
    "a patch of a library that it does not use": Change(
        "import cloudpickle\ncloudpickle.dumps = lambda value: «1|2»", "1"
    ),
    "a library's class that raises if it is looked at": Change(
        "import cloudpickle\n"
        "class Absent(type):\n    def __getattribute__(cls, name): raise ImportError(name)\n"
        "cloudpickle.Missing = Absent('Missing', (), {'__module__': 'cloudpickle'})",
        "bool(cloudpickle)",
    ),
    "a hook that an earlier stage has left": Change(
        "@pglife.stage('hook', resume='run3')\n"
        "def hook(): nn.modules.module.register_module_forward_hook(lambda *given: None)\nhook()",
        "1",
    ),
    "comments and docstrings": Change(
        'def get():\n«|    """Say."""\n    # Why.\n\n»    return «1|(\n        1\n    )»', "get()"
    ),
    "a moved function": Change(
        "«def a(): return b()\ndef b(): return 1|\n\ndef b(): return 1\n\ndef a(): return b()»",
        "a()",
    ),
    "a function that it never calls": Change("def other(): return «1|2»\nUNUSED = «1|2»", "1"),
    "an option that it never reads": Change(
        "args = argparse.Namespace(lr=1, name=«'a'|'b', more=1»)\ndef get(given): return given.lr",
        "get(args)",
    ),
    "an option that it only prints": Change("NAME = «'a'|'b'»", "print(NAME) or 1"),
    "a word of the command line that it never looks for": Change(
        "import sys\nsys.argv[1:] = ['a', «'b'|'c'»]", "('fast' in sys.argv) + len(sys.argv[1])"
    ),
    "a logger": Change(
        "log = logging.getLogger(«'a'|'b'»); log.addHandler(logging.FileHandler('«a|b».log'))",
        "log.warning('hello') or 1",
    ),
    "an open file, a pool and a progress bar": Change(
        "import concurrent.futures, tqdm\npool = concurrent.futures.ThreadPoolExecutor(«1|2»)\n"
        "bar = tqdm.tqdm(total=«5|6», disable=True)\nnotes = open('notes.txt', 'a', 1)",
        "pool.submit(int, 1).result() + bool(bar.update()) + notes.write('a\\n')",
    ),
    "a launcher's variables": Change(
        "PORT = os.environ.get('MASTER_PORT')\nOUT = 'job' + os.environ['SLURM_JOB_ID']",
        "bool(os.environ['MASTER_PORT']) + bool(os.getenv('SLURM_JOB_ID')) + len(OUT)",
        variables={"SLURM_JOB_ID": "«123456|123999»", "OTHER": "«a|b»"},
    ),
    "a launcher's number that picks a device": Change(
        "args = argparse.Namespace(gpu=int(os.environ['CUDA_VISIBLE_DEVICES']))\n"
        "def place(index): print(f'on {index}'); return torch.device(f'cuda:{index}')",
        "place(args.gpu).type",
        variables={"CUDA_VISIBLE_DEVICES": "«5|6»"},
    ),
    "a file beside one that compiled code opens": Change(
        "def read(name): return torch.from_file('%s.bin' % name, size=1).item()",
        "read('a')",
        files={"a.bin": "1111", "b.bin": "«1111|2222»"},
    ),
    "a log that the script empties": Change("log = open('log.txt', 'w')", "log.write('step\\n')"),
    "a device": Change(
        "device = «'cpu'|torch.device('cpu')»", "torch.ones((), device=device).item()"
    ),
    "a timer": Change("began, tick = time.time(), time.perf_counter()", "int(began > 0 < tick)"),
    "a run's name from the clock": Change(
        "NAME = time.strftime('exp-%m%d-%H%M') + '«00|01»'", "len(NAME)"
    ),
    "a duration": Change(
        "began = time.perf_counter(); load_time = time.perf_counter() - began", "int(load_time > 0)"
    ),
    "a cache that is no longer warm": Change(
        "import functools\n@functools.cache\ndef get(n): return n\n«get(1)|»", "get(1)"
    ),
    "a new random initialisation": Change(
        "model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8), nn.LayerNorm(8), nn.GRU(8, 2))"
        "\nargs = argparse.Namespace(); args.data = len(list(model.parameters()))"
        "\ndef shrink(): model[1].weight.data.mul_(0.5)",
        "len(model(torch.tensor([1])))",
    ),
    "a new draw of its own initialisation": Change(
        "SPREAD = 0.02\ndef draw(«m|layer»):\n    «m|layer».weight.data.normal_(0, SPREAD)\n"
        "    nn.init.zeros_(«m|layer».bias)\nmodel = nn.Linear(16, 16).apply(draw)",
        "len(model.weight)",
    ),
    "programs that run none of its code": Change(
        "import subprocess, sys",
        "os.system('uname; cp a.py /dev/null') + subprocess.call([sys.executable, '--version'])",
        files={"a.py": ""},
    ),
    "data with a new date": Change(
        "ROOT = pathlib.Path('data')",
        "int((ROOT / 'a').read_text())",
        files={"data/a": "1", "data/deep/b": "2"},
    ),
    "an output folder that has grown": Change(
        "OUT = pathlib.Path('somewhere')",
        "(OUT / 'mine').write_text('1')",
        files={"somewhere/«a|b»": "", "somewhere/notes": "«1|2»"},
    ),
    "an output folder that it has yet to use": Change(
        "args = argparse.Namespace(output_dir='x')", "len(args.output_dir)", files={"x/«a|b»": ""}
    ),
    "an output folder of this run's own": Change(
        "import datetime\nOUT = f'runs/{datetime.datetime.now():%Y-%m-%d_%H-%M-%S.%f}'\n"
        "os.makedirs(OUT)",
        "torch.save(1, OUT + '/a.pt') or 1",
    ),
    "an earlier stage that gives the same": Change(
        "pglife.stage('first', resume='run')(lambda: «2|len('ab')»)()", "1"
    ),
    "a new earlier stage": Change("«|pglife.stage('first', resume='run')(lambda: 1)()»", "1"),
}

if hasattr(torch.jit, "script"):
    NOTICED["an annotation that TorchScript reads"] = Change(
        "def same(x: «int|float»): return x", "torch.jit.script(same)(2)", "the signature of same"
    )
    NOTICED["a scripted function"] = Change(
        "@torch.jit.script\ndef scaled(x: int): return x * «2|3»", "scaled(2)", "scaled"
    )
if sys.version_info >= (3, 12):
    NOTICED["a type alias"] = Change(
        "import typing\ntype Width = typing.Literal[«1|2»]",
        "typing.get_args(Width.__value__)[0]",
        "Width",
    )
if sys.version_info >= (3, 14):
    FREE["an annotation of a name that only a type checker has"] = Change(
        "@pglife.stage('get', resume='run3')\ndef get(x: «Missing|Other» = 1): return x\n"
        "found = get()",
        "found",
    )
