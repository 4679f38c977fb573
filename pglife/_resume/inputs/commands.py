"""The paths that may stand in a command line, or in the address of an SQLite database."""

import contextlib
import os
import re
import shlex
import sys
import urllib.parse
from collections.abc import Iterator
from typing import Any

SHELLS = "sh", "bash", "dash", "zsh", "ksh"
INSTALLED = "/bin/", "/sbin/", "/usr/bin/", "/usr/sbin/", "/usr/local/bin/", f"{sys.prefix}/bin/"
_MOST_WORDS = 1000


def paths_in(command: Any, folder: Any) -> Iterator[tuple[str, str]]:
    """Yield each word that may be a path or a glob, with the word before it.

    The command is a line for a shell or a list of words. It runs in ``folder``, if given.
    """
    base = os.path.abspath(os.fsdecode(folder or "."))
    before = ""
    for word in words_of(command)[:_MOST_WORDS]:
        option, _, value = word.rpartition("=")
        path = os.path.normpath(os.path.join(base, os.path.expanduser(value)))
        if before == "cd":
            base = path
        elif value and not value.startswith("-") and not path.startswith(INSTALLED):
            yield path, option or before
        before = word


def words_of(command: Any) -> list[str]:
    """Return a command's words. Of a shell that is given a line, those are the line's."""
    if isinstance(command, str | bytes):
        lexer = shlex.shlex(os.path.expandvars(os.fsdecode(command)), None, True, True)
        lexer.whitespace_split = True
        with contextlib.suppress(ValueError):  # A quote is left open.
            return list(lexer)
        return os.fsdecode(command).split()
    words = list(map(os.fsdecode, command))
    is_shell = len(words) > 2 and os.path.basename(words[0]) in SHELLS
    if is_shell and re.fullmatch(r"-\w*c", words[1]):
        return words_of(words[2]) + words[3:]
    return words


def path_of_database(address: Any) -> str:
    """Return the absolute path of what ``sqlite3.connect`` was given."""
    text = os.fsdecode(address)
    if text.startswith("file:"):
        text = urllib.parse.unquote(urllib.parse.urlsplit(text).path)
    return os.path.abspath(text)
