"""Lets a launcher start Python children that have already imported torch.

Before the launcher runs, it forks spares, which wait. `subprocess.Popen` then hands a Python
command to one, instead of starting an interpreter, and so does the spawn method of
`multiprocessing`. So each is the launcher's own child, and has none of its state. When they run
out, children start in the usual way.
"""

import fcntl
import json
import multiprocessing.util
import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
import types

_spares = []


def fork():
    """After `os.fork` alone, Python 3.11 leaves the main thread with its parent's native id."""
    if not (pid := os.fork()):
        threading.main_thread()._set_native_id()
    return pid


def stand_by(count):
    """Returns None in this process, and in a spare the command that it is to run."""
    for _ in range(count):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if not (pid := fork()):
            for _, other in [*_spares, (0, ours)]:
                other.close()
            _spares.clear()
            with theirs:  # Its number may be one that the command is to inherit.
                channel = socket.socket(fileno=fcntl.fcntl(theirs, fcntl.F_DUPFD, 400))
            with channel:
                return become(channel)
        theirs.close()
        _spares.append((pid, ours))
    if count:
        subprocess.Popen._execute_child = _execute_child
        multiprocessing.util.spawnv_passfds = _spawn
    return None


def dismiss():
    """End the spares that are left."""
    while _spares:
        pid, channel = _spares.pop()
        channel.close()
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def become(channel):
    """Wait for ``hand_over``, take on its streams and environment, and return its command."""
    handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # one for the whole group is not ours
    data, descriptors, *_ = socket.recv_fds(channel, 1 << 20, 16)
    signal.signal(signal.SIGINT, handler)
    if not data:
        os._exit(0)
    order = json.loads(data)
    aside = [fcntl.fcntl(each, fcntl.F_DUPFD, 500) for each in descriptors]
    for each in descriptors:
        os.close(each)
    for source, target in zip(aside, order["targets"], strict=True):
        os.dup2(source, target)
        os.close(source)
    if order["session"]:
        os.setsid()
    os.chdir(order["folder"])
    os.environ.clear()
    os.environ.update(order["environment"])
    return order["command"]


_start_interpreter = subprocess.Popen._execute_child


def _execute_child(self, *arguments):
    command, _, prepare, _, passed, folder, environment, _, _, shell, *pipes = arguments[:16]
    if shell or prepare or not _spares or not is_python(command):
        return _start_interpreter(self, *arguments)
    given = {0: pipes[0], 1: pipes[3], 2: pipes[5], **{each: each for each in passed}}
    descriptors = {target: target if source == -1 else source for target, source in given.items()}
    self.pid, channel = _spares.pop()
    hand_over(channel, command, environment, folder, descriptors, new_session=arguments[21])
    self._child_created = True
    return self._close_pipe_fds(*pipes)


_spawn_interpreter = multiprocessing.util.spawnv_passfds


def _spawn(path, arguments, passed):
    command = list(map(os.fsdecode, arguments))
    if not (_spares and is_python(command) and command[-1] == "--multiprocessing-fork"):
        return _spawn_interpreter(path, arguments, passed)
    pid, channel = _spares.pop()
    hand_over(channel, command, None, None, {each: each for each in (0, 1, 2, *passed)})
    return pid


def hand_over(channel, command, environment, folder, descriptors, *, new_session=False):
    """Give a spare its command. ``descriptors`` maps the spare's numbers to this process's."""
    order = {
        "command": list(map(str, command)),
        "environment": dict(os.environ if environment is None else environment),
        "folder": os.path.abspath(folder or "."),
        "targets": list(descriptors),
        "session": new_session,
    }
    with channel:
        socket.send_fds(channel, [json.dumps(order).encode()], list(descriptors.values()))
        channel.recv(1)  # which ends once the spare has its session and its streams


def is_python(command):
    """Whether `run` can stand in for it."""
    if isinstance(command, str) or str(command[0]) != sys.executable:
        return False
    return command[1] in ("-u", "-m", "-c") or not str(command[1]).startswith("-")


def run(command):
    """As `python [-u] (-m module | -c code | script) ...` would."""
    first, *rest = command[2:] if command[1] == "-u" else command[1:]
    extra = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    sys.path[:1] = [os.getcwd(), *filter(None, extra)]
    if first == "-m":
        sys.argv = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
        return
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if first == "-c":
        sys.argv, code = [first, *rest[1:]], rest[0]
    else:
        sys.argv, main.__file__ = [first, *rest], os.path.abspath(first)
        sys.path[0] = os.path.dirname(main.__file__)
        with open(first, "rb") as file:
            code = compile(file.read(), main.__file__, "exec")
    exec(code, vars(main))
