"""``pglife run`` replaces its own process with the user's command.

It puts the folder ``site`` first on ``PYTHONPATH``, so that every interpreter under the command
loads the ``sitecustomize.py`` there.
"""

import errno
import os
import shutil
import signal
import sys
from collections.abc import Sequence

from pglife._errors import UsageError
from pglife._storage.parsing import location_of
from pglife._text import shown

_SITE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")


def run(command: Sequence[str]) -> int:
    """Become the command. If that cannot start, return the exit code that a shell would give."""
    try:
        variables, command = _options(command)
    except UsageError as error:
        return _refuse(2, str(error))
    if command[:1] == ["--"]:
        command = command[1:]
    if not command:
        return _refuse(2, "run needs a command, as in: pglife run torchrun --nproc-per-node=8 x.py")
    program = command[0]
    command = with_interpreter(command)
    search_path = [_SITE]
    if inherited := os.environ.get("PYTHONPATH"):
        search_path.append(inherited)
    # Python ignores these signals, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(
            command[0],
            list(command),
            {**os.environ, **variables, "PYTHONPATH": os.pathsep.join(search_path)},
        )
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno not in (errno.ENOENT, errno.ENOTDIR):
            return _refuse(126, f"cannot run {shown(program)}: {error.strerror}.")
        return _refuse(127, f"{shown(program)} was not found. {remedy_for_missing(program, 'run')}")


def _options(words: Sequence[str]) -> tuple[dict[str, str], Sequence[str]]:
    """Return the variables that the options before the command stand for, and the other words."""
    option, equals, value = words[0].partition("=") if words else ("", "", "")
    if option != "--folder":
        return {}, words
    if not equals:
        value = "".join(words[1:2])
    rest = words[1 if equals else 2 :]
    folder = location_of(value, option).anchored()
    is_a_program = not equals and shutil.which(value) and not os.path.isdir(value)
    if value.startswith("-") or is_a_program or (folder.local and folder.local.is_file()):
        raise UsageError(
            f"--folder={shown(value)} is no folder. Give one before the command, as in: pglife run "
            "--folder runs/7 torchrun --nproc-per-node=8 x.py"
        )
    return {"PGLIFE_FOLDER": folder.address}, rest


def with_interpreter(command: Sequence[str]) -> Sequence[str]:
    """Put this interpreter before a command that begins with a bare Python script."""
    program = command[0]
    if program.endswith(".py") and os.path.isfile(program) and not _names_its_interpreter(program):
        return [sys.executable, *command]
    return command


def _names_its_interpreter(path: str) -> bool:
    """Return whether a shell could run this script as it is, by its ``#!`` line."""
    if os.sep not in path or not os.access(path, os.R_OK | os.X_OK):
        return False
    with open(path, "rb") as file:
        return file.read(2) == b"#!"


def remedy_for_missing(program: str, subcommand: str) -> str:
    """Return advice for a program that was not found."""
    if "=" in program.partition(" ")[0] and not program.startswith("-"):
        return f"Put variables before `pglife {subcommand}`."
    if program.startswith("-"):
        return "Begin with a program, such as python or torchrun."
    if " " in program.strip():
        return "Leave out the quotes around the command."
    return "Check its spelling, the current folder and PATH."


def _refuse(code: int, message: str) -> int:
    """Print the message, and return the exit code."""
    print(f"pglife: {message}", file=sys.stderr)
    return code
