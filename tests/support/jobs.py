"""Jobs of real processes for tests that need their own: a start, an exit or a death."""

import contextlib
import itertools
import json
import os
import pickle
import re
import runpy
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import attrs
import cloudpickle

from pglife._timing import timing
from tests.support.leaks import is_alive, until
from tests.support.spares import is_python

ROOT = Path(__file__).parents[2]
PROGRAMS = ROOT / "tests/programs"
DEADLINE = 90
NO_GPUS = {"CUDA_VISIBLE_DEVICES": ""}
ALARMED = -signal.SIGABRT

# torch's own chatter: a name that it was told not to look up, and gloo's greeting in 2.8, whose
# pieces interleave where ranks share a stream.
_NO_NAME = re.compile(r".*hostname of the client socket cannot be retrieved.*\n?")
_GREETING = re.compile(
    r"^(\[Gloo\] Rank | is connected to | peer ranks\. |Expected number of connected peer ranks "
    r"is : |\d)*(\n|\Z)",
    re.MULTILINE,
)
_ports = itertools.count(os.getpid() * 97)


def free_port():
    """Below the range that the kernel hands out, so that no connection takes it meanwhile."""
    for number in itertools.islice(_ports, 9000):
        with (
            contextlib.suppress(OSError),
            socket.create_server(("127.0.0.1", 10000 + number % 9000)) as sock,
        ):
            return sock.getsockname()[1]
    raise AssertionError("no port is free")


@contextlib.contextmanager
def stranger(port, reply):
    """A listener that is not a store. Without a reply it accepts and says nothing."""
    with socket.create_server(("127.0.0.1", port)) as listener:

        def serve():
            with contextlib.suppress(OSError):
                while reply:
                    with listener.accept()[0] as client, contextlib.suppress(OSError):
                        client.sendall(reply)
                        client.recv(1000)

        thread = threading.Thread(target=serve)
        thread.start()
        try:
            yield
        finally:
            listener.shutdown(socket.SHUT_RDWR)
            thread.join(30)


def quiet(text):
    text = _NO_NAME.sub("", text)
    return (_GREETING.sub("", text) if "[Gloo] Rank" in text else text).strip("\n")


def by_hand(rank, size, port, host="127.0.0.1"):
    return {"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": host, "MASTER_PORT": port}


def script(path, *arguments):
    """A program that runs the file as ``__main__``."""

    def program():
        sys.argv[1:] = arguments
        runpy.run_path(str(path), run_name="__main__")

    return program


def torchrun(size, *arguments):
    return [
        *(sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={size}"),
        *("--master-addr=127.0.0.1", f"--master-port={free_port()}", *arguments),
    ]


class Zygote:
    def __init__(self, *modules, variables=()):
        """Those of ``modules`` that are installed are imported too."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = start_zygote(modules, variables, **pipes)
        self.pid = self._process.pid
        self._orders, self._replies = self._process.stdin, self._process.stdout

    def ask(self, order):
        print(json.dumps(order), file=self._orders, flush=True)
        return json.loads(self._replies.readline())

    def close(self):
        self._process.communicate(timeout=DEADLINE)


def start_zygote(arguments, variables, **streams):
    threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    return subprocess.Popen(
        [sys.executable, "-u", "-m", "tests.support.zygote", *arguments],
        env={**os.environ, **threads, **dict(variables)},
        cwd=ROOT,
        **streams,
    )


class Process:
    """One rank, or one command."""

    def __init__(self, pid, poll, stem, deadline):
        self.pid, self._poll, self._stem, self.deadline = pid, poll, stem, deadline
        self.code = None

    @property
    def output(self):
        return quiet(self._stem.with_suffix(".out").read_text(errors="replace"))

    @property
    def shown(self):
        """The output without the line that says when a failure was, and where its report is."""
        return re.sub(r"\n?pglife: this failed at .*", "", self.output)

    @property
    def result(self):
        assert self.wait() == 0, f"exit code {self.code}\n{self.output}"
        return pickle.loads(self._stem.with_suffix(".result").read_bytes())

    def ended(self):
        self.code = self._poll() if self.code is None else self.code
        return self.code is not None

    def wait(self, seconds=None):
        until(
            self.ended, lambda: f"pid {self.pid} to end:\n{self.output}", seconds or self.deadline
        )
        return self.code

    def await_text(self, text):
        """Wait for the whole line, since `print` writes its end apart."""

        def has_line():
            written = self._stem.with_suffix(".out").read_text(errors="replace")
            return "\n" in written.partition(text.strip("\n"))[2]

        until(
            lambda: self.ended() or has_line(),
            lambda: f"{text!r} in:\n{self.output}",
            self.deadline,
        )
        assert text in self.output, self.output

    def signal(self, number):
        if not self.ended():
            os.kill(self.pid, number)


class Job(list):
    def wait(self, seconds=None):
        seconds = seconds or max(each.deadline for each in self)
        until(
            lambda: all(each.ended() for each in self), lambda: f"the job:\n{self.output}", seconds
        )
        return [each.code for each in self]

    @property
    def output(self):
        return "\n".join(each.output for each in self if each.output)

    @property
    def results(self):
        assert not any(self.wait()), f"exit codes {self.wait()}\n{self.output}"
        return [each.result for each in self]

    def await_text(self, text):
        for each in self:
            each.await_text(text)

    def follow(self, milestones):
        """Give a long job a deadline for each text that rank 0 prints, and not one for them all.

        On a busy machine, one deadline would time the job rather than catch a hang.
        """
        for text in milestones:
            self[0].await_text(text)
        return self


class Jobs:
    def __init__(self, zygote, folder):
        self._zygote, self.folder = zygote, folder
        self.variables = {}  # Every rank and command gets these, unless it is given others.
        self._forked, self._commands = [], []
        self._names = itertools.count()
        self.deadline = DEADLINE  # for each wait that gives no other
        self.has_quick_exits = False  # Whether processes skip torch's static C++ destructors.
        self.has_teardown = True  # Whether Python takes a process's modules apart as it exits.

    def obey_markers_of(self, test):
        self.has_quick_exits = not test.get_closest_marker("whole_exit")
        self.has_teardown = not test.get_closest_marker("no_teardown")
        if test.get_closest_marker("extended"):  # Some take a minute beside other tests.
            self.deadline *= 2

    def _stem(self):
        stem = self.folder / f"process{next(self._names)}"
        stem.with_suffix(".out").touch()
        return stem

    def rank(self, program, environment=(), *, tidy=True, namespace=None, spares=0):
        """Start ``program()``. With ``tidy`` it then shuts pglife down, and fails on any leak."""
        stem = self._stem()
        stem.with_suffix(".program").write_bytes(cloudpickle.dumps(program))
        forked = self._fork(stem, environment, tidy=tidy, namespace=namespace, spares=spares)
        self._forked.append(forked)
        return forked

    def _fork(self, stem, environment, **order):
        environment = {**self.variables, **dict(environment)}
        pid = self._zygote.ask(
            {
                **{name: str(stem.with_suffix(f".{name}")) for name in ("program", "result")},
                "output": str(stem.with_suffix(".out")),
                "environment": {name: str(value) for name, value in environment.items()},
                "folder": str(self.folder),
                "namespace": None,
                "command": None,
                "timings": attrs.asdict(timing),
                "teardown": self.has_teardown,
                "quick exit": self.has_quick_exits,
                **order,
            }
        )
        return Process(pid, lambda: self._exit_code(pid), stem, self.deadline)

    def _exit_code(self, pid):
        """Only the zygote can reap a rank. Waking it for every look would cost more than /proc."""
        return None if is_alive(pid) else self._zygote.ask({"poll": pid})

    def start(self, program, size=2, *, tidy=True, spares=0, **variables):
        port = free_port()
        environments = ({**by_hand(rank, size, port), **variables} for rank in range(size))
        return Job(self.rank(program, each, tidy=tidy, spares=spares) for each in environments)

    def run(self, program, size=2, **options):
        return self.start(program, size, **options).results

    def command(self, arguments, *, cwd=None, cold=False, spares=4, **variables):
        """Unless it is ``cold``, a Python command and its first children have imported torch."""
        stem = self._stem()
        variables = {"OMP_NUM_THREADS": 1, "PYTHONPATH": ROOT, **self.variables, **variables}
        if is_python(arguments) and not cold:
            order = {"command": list(map(str, arguments)), "folder": str(cwd or self.folder)}
            self._commands.append(self._fork(stem, variables, spares=spares, **order))
            return self._commands[-1]
        if self.has_quick_exits and variables["PYTHONPATH"] == ROOT:
            variables["PYTHONPATH"] = f"{ROOT}{os.pathsep}{ROOT / 'tests/support/site'}"
        with stem.with_suffix(".out").open("ab") as output:
            child = subprocess.Popen(
                list(map(str, arguments)),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=cwd or self.folder,
                env={
                    **os.environ,
                    **{name: str(value) for name, value in variables.items()},
                },
                start_new_session=True,
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        self._commands.append(Process(child.pid, child.poll, stem, self.deadline))
        return self._commands[-1]

    def output_of(self, arguments, seconds=None, **variables):
        process = self.command(arguments, **variables)
        assert process.wait(seconds) == 0, process.output
        return process.output

    def __enter__(self):
        return self

    def __exit__(self, kind, *_):
        left = [each for each in self._forked + self._commands if not each.ended()]
        for each in left:
            if each in self._commands:
                os.killpg(each.pid, signal.SIGKILL)
            else:
                each.signal(signal.SIGABRT)  # faulthandler writes where each thread was
                each.signal(signal.SIGCONT)
        for each in left:
            each.wait()
            print(f"pid {each.pid} was left running:\n{each.output}")
        assert kind or not left, f"the test left {len(left)} processes running"
