"""`python -m tests.emulator COMMAND...` runs a command on four emulated GPUs.

It exits as the command does, or with 1 if the command succeeded but the emulator complained.
"""

import contextlib
import os
import resource
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.emulator import build, environment


@contextlib.contextmanager
def temporary_folder():
    """A folder that is removed when the block ends, even if this process is killed."""
    folder = tempfile.mkdtemp(prefix="emulator-")
    remover = ["sh", "-c", 'read -r nothing; rm -rf "$0"', folder]
    with subprocess.Popen(remover, stdin=subprocess.PIPE, start_new_session=True):
        yield Path(folder)


def run(command, folder):
    variables = {
        **os.environ,
        **environment.loader_variables(),
        **environment.file_variables(folder),
        **environment.guesses(environment.chosen_way()),
    }
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with subprocess.Popen(command, env=variables) as child:
        # The terminal sends Ctrl-C to the command too.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda number, frame: child.send_signal(number))
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


def main(command):
    if not command:
        return "usage: python -m tests.emulator COMMAND..."
    if build.obstacle():
        return f"The emulator cannot run, because {build.obstacle()}."
    with temporary_folder() as folder:
        code = run(command, folder)
        complaints = environment.take_complaints(folder)
    if complaints:
        print(f"The emulator complained {len(complaints)} time(s).", file=sys.stderr)
        return code or 1
    return code


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
