"""The user's own programs among those that a command starts, and the paths that stand in them.

An installed program, such as ``tar`` or ``nvidia-smi``, reads what its command names. One of the
user's may read anything, and no audit event shows what. Its text shows only a part of that.
"""

import ast
import contextlib
import os
import re
import shutil
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from pglife._diagnostics import places
from pglife._resume.inputs import commands, filenames

_PYTHON = re.compile(r"python[\d.]*t?|pypy[\d.]*|torchrun|accelerate|deepspeed|uv")
_INTERPRETERS = *commands.SHELLS, "source", ".", "Rscript", "perl", "ruby", "node", "julia"
_BUILDERS = "make", "just", "snakemake"  # Each finds the user's recipes by itself.
# Each of these starts the program that follows its own options.
_WRAPPERS = "env", "nohup", "time", "timeout", "nice", "exec", "srun", "mpirun", "xargs", "conda"
_SEPARATOR = re.compile(r"[;&|()]+|then|do|else")
_LARGEST = 2**20  # A larger file is not read as a script.
_MOST_SCRIPTS = 200


def own_in(command: Any, folder: Any) -> Iterator[tuple[str, str]]:
    """Yield the name of each program of the user's that a command starts, and its file if known."""
    base = os.path.abspath(os.fsdecode(folder or "."))
    words: list[str] = []
    for word in [*commands.words_of(command), ";"]:
        if not _SEPARATOR.fullmatch(word):
            words.append(word)
            continue
        if words[:1] == ["cd"]:
            base = os.path.join(base, os.path.expanduser(words[-1]))
        elif found := _own_in_one(words, base):
            yield found
        words = []


def _own_in_one(words: list[str], base: str) -> tuple[str, str] | None:
    """Return the user's program in a command without separators, which runs in ``base``."""
    is_wrapped = False
    for index, word in enumerate(words):
        name = os.path.basename(word)
        if _PYTHON.fullmatch(name) or word == sys.executable:
            return _run_by_python(name, words[index + 1 :], base)
        if name in _INTERPRETERS:
            paths = (os.path.join(base, each) for each in words[index + 1 :])
            return next((_named(each) for each in paths if _is_own_file(each)), None)
        if name in _BUILDERS:
            return name, ""
        path = os.path.join(base, word) if "/" in word else shutil.which(word) or ""
        is_in_bin = os.path.basename(os.path.dirname(path)) in ("bin", "sbin")
        is_in_project = os.path.abspath(path).startswith(os.path.join(os.getcwd(), ""))
        is_installed = is_in_bin and (not is_in_project or os.getcwd() == "/")
        if _is_own_file(path) and os.access(path, os.X_OK) and not is_installed:
            return _named(path)
        is_wrapped = is_wrapped or name in _WRAPPERS
        if not (is_wrapped or "=" in word):
            break
    return None


def _run_by_python(name: str, arguments: list[str], base: str) -> tuple[str, str] | None:
    for before, word in zip(["", *arguments], arguments, strict=False):
        path = os.path.join(base, word)
        if before == "-c" or word == "-":
            return name, ""
        if before == "-m":
            spec = PathFinder.find_spec(word.partition(".")[0], [base, *sys.path])
            folders = list(spec.submodule_search_locations or ()) if spec else []
            place = spec and (folders[0] if folders else spec.origin)
            if place and places.is_own(place):
                stem = os.path.join(os.path.dirname(place), *word.split("."))
                return word, next(filter(os.path.isfile, [f"{stem}.py", f"{stem}/__main__.py"]), "")
        elif word.endswith(".py") and _is_own_file(path):
            return _named(path)
    return None


def _named(path: str) -> tuple[str, str]:
    return os.path.basename(path), os.path.normpath(path)


def _is_own_file(path: str) -> bool:
    path = os.path.abspath(path)
    is_installed = filenames.is_installed(path.removesuffix(".py"))
    return os.path.isfile(path) and not (is_installed or path.startswith(commands.INSTALLED))


def paths_in(script: str, folder: Any) -> Iterator[tuple[str, str]]:
    """Yield a script, the user's code that it imports or starts, and the paths that these name.

    Each comes with the word before it, as in a command. The script runs in ``folder``, if given.
    """
    base = os.path.abspath(os.fsdecode(folder or "."))
    pending = [script]
    for path in pending:  # The list grows meanwhile.
        yield path, ""
        found: list[str] = []
        with contextlib.suppress(OSError, SyntaxError, ValueError):  # It may be a compiled program.
            text = Path(path).read_text() if os.path.getsize(path) <= _LARGEST else ""
            if path.endswith(".py"):
                nodes = list(ast.walk(ast.parse(text)))
                roots = [os.path.dirname(script), base]
                found = [e for node in nodes for e in _imported_by(node, path, roots)]
                yield from ((each, "") for node in nodes for each in _paths_named_by(node, base))
            else:
                line = " ; ".join(re.sub(r"(^|\s)#.*", "", text).replace("\\\n", "").splitlines())
                found = [file for _, file in own_in(line, base)]
                yield from commands.paths_in(line, base)
        for each in filter(_is_own_file, found):
            if each not in pending and len(pending) < _MOST_SCRIPTS:
                pending.append(each)


def _imported_by(node: ast.AST, file: str, roots: list[str]) -> Iterator[str]:
    """Yield each file that a statement may import, from these roots or from beside its own file."""
    if isinstance(node, ast.Import):
        names = [each.name for each in node.names]
    elif isinstance(node, ast.ImportFrom):
        names = [f"{node.module or ''}.{each.name}" for each in node.names]
        if node.level:
            roots = [os.path.normpath(os.path.join(file, *[".."] * node.level))]
    else:
        return
    for name in names:
        for path in roots:
            for word in filter(None, name.split(".")):
                path = os.path.join(path, word)
                yield from (f"{path}.py", f"{path}/__init__.py")


def _paths_named_by(node: ast.AST, base: str) -> Iterator[str]:
    """Yield the path that a string may be. Only one with a folder or an ending may be a glob."""
    text = node.value if isinstance(node, ast.Constant) else None
    if isinstance(text, str) and re.fullmatch(r"[\w~./-]*\w[\w./*-]*|\*\.\w+", text):
        yield os.path.normpath(os.path.join(base, os.path.expanduser(text)))
