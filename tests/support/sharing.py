"""The pytest plugin with which xdist's workers share the imports of their zygotes.

The first worker to need a kind of zygote starts one that only forks others. Each worker then gets
a fork of its own.
"""

import fcntl
import os
import shutil
import socket
import subprocess
import tempfile
import zlib
from pathlib import Path

import pytest

from tests.support import leaks
from tests.support.jobs import DEADLINE, Zygote, start_zygote

pids = set()  # These zygotes serve this worker, and are not its children.
_meeting = {}  # It has the run's folder of sockets, and the pid of the process that owns it.


def pytest_configure(config):
    _meeting.update(getattr(config, "workerinput", {}).get("zygotes", {}))


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    if not _meeting:
        _meeting.update(folder=tempfile.mkdtemp(prefix="zygotes"), owner=os.getpid())
        node.config.add_cleanup(lambda: shutil.rmtree(_meeting["folder"]))
    node.workerinput["zygotes"] = _meeting


def zygote(*modules, variables=()):
    """Return a new zygote. Under xdist it is a fork of the one that the workers share."""
    return (_SharedZygote if _meeting else Zygote)(*modules, variables=variables)


class _SharedZygote(Zygote):
    def __init__(self, *modules, variables):
        kind = zlib.crc32(repr([modules, variables]).encode())
        path = Path(_meeting["folder"], f"{kind:x}")
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                arguments = [*modules, "--share", path, str(_meeting["owner"])]
                streams = dict.fromkeys(("stdin", "stdout"), subprocess.DEVNULL)
                code = start_zygote(arguments, variables, **streams).wait(250)
                assert code == 0, f"the zygote ended with {code}"
        (its_input, orders), (replies, its_output) = os.pipe(), os.pipe()
        with socket.socket(socket.AF_UNIX) as channel:
            channel.connect(str(path))
            socket.send_fds(channel, [b"."], [its_input, its_output, 2])
        os.close(its_input)
        os.close(its_output)
        self._orders, self._replies = os.fdopen(orders, "w"), os.fdopen(replies)
        self.pid = int(self._replies.readline())
        pids.add(self.pid)

    def close(self):
        pids.remove(self.pid)
        self._orders.close()
        leaks.until(lambda: not leaks.is_alive(self.pid), "the zygote to end", DEADLINE)
        self._replies.close()
