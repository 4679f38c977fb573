"""Which files a stage opens. Python's audit hook tells, except for what compiled code opens."""

import contextlib
import contextvars
import functools
import os
import re
import sys
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pglife._diagnostics import places
from pglife._diagnostics.handlers import Ignoring
from pglife._resume.inputs import sampling
from pglife._resume.reach.flow import flow_of
from pglife._torch import compiler
from pglife._torch.patching.installing import Patches

MOST_READ, MOST_WRITTEN = 1000, 10_000

_EVENTS = frozenset(["open", "os.listdir", "os.scandir", "os.rename", "os.mkdir", "os.remove"])
_CHECKPOINTS = (
    ".pt",
    ".pth",
    ".ckpt",
    ".bin",
    ".tar",
    ".safetensors",
    ".distcp",
    ".pkl",
    ".npy",
    ".npz",
)
_NO_INPUT = re.compile(
    r"^/(proc|sys|etc|usr|run|var/(run|lib)|dev(?!/shm))/|/(site|dist)-packages(/|$)"
    r"|/(__pycache__|torchinductor_[^/]*|torchelastic_[^/]*|pymp-[^/]*|torch_extensions)(/|$)"
    r"|\.(pyc?|so)$|/\.[^/]"
)

_LIBRARIES = tuple(f"{each}/" for each in (Path(os.__file__).parent, Path(__file__).parents[2]))

_watches: list["Watch"] = []
_is_paused = contextvars.ContextVar("pglife is reading files itself", default=False)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    token = _is_paused.set(True)
    try:
        yield
    finally:
        _is_paused.reset(token)


class Watch:
    """Every path is absolute."""

    def __init__(self) -> None:
        self.read: dict[str, tuple[int, int] | None] = {}  # This is how each was when last opened.
        self.written: dict[str, None] = {}
        self.appended: dict[str, int] = {}  # This is how long each was at first.
        self.patterns: set[str] = set()
        self.modules: dict[str, str] = {}  # These have the digests of their code.
        self.listed: set[str] = set()
        self.checkpoints = 0  # This counts the writes of files that are named like one.
        self.removals = 0  # This counts the files that it has written and then deleted.

    def start(self, undo: contextlib.ExitStack) -> None:
        _install_hook()
        _watches.append(self)
        undo.callback(_watches.remove, self)
        # Given a path, torch opens the file in C++.
        patches = Patches()
        undo.callback(patches.remove)
        patches.divert("torch:save", _save)

    def note_append(self, path: str) -> None:
        if path not in self.appended:
            self.appended[path] = (version_of(path) or (0, 0))[1]

    def note(self, event: str, path: str, flags: int) -> None:
        if event in ("os.listdir", "os.scandir"):
            if len(self.listed) < MOST_READ:
                self.listed.add(path)
        elif event == "os.remove":
            self.removals += path in self.written
        elif flags & os.O_APPEND:
            self.note_append(path)
        elif event != "open" or flags & (os.O_WRONLY | os.O_RDWR):
            if len(self.written) >= MOST_WRITTEN:
                self.written.pop(next(iter(self.written)), None)
            self.written[path] = None
            self.checkpoints += path.endswith(_CHECKPOINTS)
        elif path in self.read or len(self.read) < MOST_READ:
            self.read[path] = version_of(path)


def version_of(path: str) -> tuple[int, int] | None:
    with Ignoring(OSError, ValueError):
        found = os.stat(path)
        return found.st_mtime_ns, found.st_size
    return None


@functools.cache
def _install_hook() -> None:
    """Python cannot remove an audit hook. Outside a stage with ``resume`` it returns at once."""
    sys.addaudithook(compiler.untraced(_on_event))
    os.register_at_fork(after_in_child=functools.partial(_is_paused.set, True))  # It is a worker.


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _watches:
        return
    if event == "exec":
        _note_module(arguments[0])
    elif event in ("glob.glob", "pathlib.Path.glob"):
        _note_pattern(arguments[: 1 + (event != "glob.glob")])
    elif event in _EVENTS:
        flags = arguments[2] if event == "open" else 0
        note(event, arguments[1 if event == "os.rename" else 0], flags)


def _note_module(code: object) -> None:
    if type(code) is types.CodeType and code.co_name == "<module>" and not _is_paused.get():
        path = os.path.abspath(code.co_filename)
        if places.is_own(path) and os.path.isfile(path):
            for watch in list(_watches):
                watch.modules[path] = flow_of(code).digest(flow_of(code).whole)


def _note_pattern(parts: tuple[Any, ...]) -> None:
    with Ignoring(OSError, ValueError, TypeError):
        pattern = os.path.abspath(os.path.join(*map(os.fsdecode, parts)))
        if not (_is_paused.get() or _NO_INPUT.search(pattern) or pattern.startswith(_LIBRARIES)):
            for watch in list(_watches):
                if len(watch.patterns) < MOST_READ:
                    watch.patterns.add(pattern)


def note(event: str, given: object, flags: int) -> None:
    if isinstance(given, str | bytes | os.PathLike) and not _is_paused.get():
        with Ignoring(OSError, ValueError, TypeError):  # The call itself will raise that.
            path = os.path.abspath(os.fsdecode(given))
            is_own = not (_NO_INPUT.search(path) or path.startswith(_LIBRARIES))
            if is_own and not sampling.is_passed_over(path):
                for watch in list(_watches):
                    watch.note(event, path, flags)


def _save(save: Callable[..., None], arguments: dict[str, Any]) -> None:
    note("open", arguments["f"], os.O_WRONLY)
    save(**arguments)
