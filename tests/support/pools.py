"""Starts the pools of pglife's own pytest plugin from the zygote.

A pooled rank would otherwise be a new interpreter, which takes seconds to import torch. The
plugin's own tests start their pools as a user's project does.
"""

import json
import os
import socket
import sys
from unittest import mock

from pglife._pytest.forks import _Fork
from pglife._spawn.children import Children
from tests.support import spares

# A pooled rank is a pytest session too, with the same arguments and the same conftest. Only there
# has this module been imported before the conftest.
IS_POOLED_RANK = "pglife._pytest.rank" in sys.modules


class WarmChildren(Children):
    """Takes the place of ``Children`` in a pool. Each child also gets ``variables``."""

    def __init__(self, get_zygote, variables, *arguments, **options):
        self._zygote = get_zygote()
        self._variables = variables
        with mock.patch("subprocess.Popen", self._fork):
            super().__init__(*arguments, **options)

    def _fork(self, command, *, env, pass_fds, stdin, stdout, stderr, cwd):
        # The last argument ends with the pid of the parent, with which the child dies.
        *identity, _ = json.loads(command[-1])
        command = [*command[:-1], json.dumps([*identity, self._zygote.pid])]
        descriptors = {each: each for each in pass_fds}
        descriptors[1] = stdout.fileno() if stdout else 1
        descriptors[2] = stderr.fileno() if stderr else 2
        address = f"\0pglife-tests-{os.urandom(8).hex()}"
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(address)
            listener.listen()
            listener.settimeout(90)
            pid = self._zygote.ask({"spare": address})
            channel, _ = listener.accept()
        spares.hand_over(channel, command, {**env, **self._variables}, cwd, descriptors)
        return _Fork(pid)
