"""The tracking of which files a running stage opens, lists, tests for and deletes.

Python's audit hook shows most of that, and the arguments of the programs that the stage starts,
though not what compiled code opens. ``torch.save`` and the tests for a file's existence raise no
audit event, so they are patched.
"""

import contextlib
import contextvars
import functools
import os
import subprocess
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from typing import Any

from pglife._diagnostics import places
from pglife._os import handlers
from pglife._resume.inputs import commands, filenames, programs
from pglife._resume.inputs.file_sets import Group
from pglife._resume.reach.flow import flow_of
from pglife._resume.reach.ownership import package_of
from pglife._resume.spares import Spares
from pglife._torch import compiler
from pglife._torch.patching import diversion
from pglife._torch.patching.installing import Patches
from pglife._torch.patching.table import EXISTENCE_TESTS

# Beyond these numbers, files are noted by groups and not one by one.
MOST_READ = 1000
MOST_WRITTEN = 10_000

_EVENTS = frozenset(["open", "os.listdir", "os.scandir", "os.mkdir"])
# Each of these events takes a file away. The number is the position of its argument `dir_fd`.
_REMOVALS = {"os.remove": 1, "os.rmdir": 1, "os.rename": 2}
_RETURNS_OUTPUT = "check_output", "popen"  # These functions of Python's return a program's output.
_HANDING = frozenset(["subprocess.Popen", "os.system", "os.posix_spawn", "sqlite3.connect"])
DATABASE = "<database>"  # This stands for the word before the path of a database.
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

_activities: list["FileActivity"] = []  # one for each open stage with `resume`
_is_paused = contextvars.ContextVar("pglife is reading files itself", default=False)


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Return a context in which pglife's own use of files is not taken for the stage's."""
    token = _is_paused.set(True)
    try:
        yield
    finally:
        _is_paused.reset(token)


class FileActivity:
    """What one stage has done to files. Every path is absolute."""

    def __init__(self) -> None:
        self.read: dict[str, tuple[int, int] | None] = {}  # each one's version when last opened
        self.written: dict[str, None] = {}  # a set, in the order of the first writes
        self.appended: dict[str, int] = {}  # each one's size at first
        self.patterns: set[str] = set()  # the globs
        self.modules: dict[str, str] = {}  # the digest of each loaded module's code
        self.listed: set[str] = set()
        # These paths and globs were given to other programs or to SQLite, each after this word.
        self.handed: dict[str, str] = {}
        # These are the names of the user's own programs that were started, and of those whose
        # output was read since the `keep` loop began. The set is None without such a loop.
        self.programs: set[str] = set()
        self.programs_of_loop: set[str] | None = None
        self.checkpoints = 0  # the number of writes of files that are named like a checkpoint
        self.tested: dict[str, bool] = {}  # whether each was there when first tested for
        self.stop_files: set[str] = set()  # those that were there at any test
        # These stand for the files beyond `MOST_READ` and `MOST_WRITTEN`.
        self.more_read: set[Group] = set()
        self.more_written: set[Group] = set()
        self.spares: Spares | None = None  # A loop sets this with each record of its progress.
        self.before_write: Callable[[str], None] | None = None  # `Stage.folder` sets this.
        self.before_read: Callable[[], None] | None = None  # The note for that folder sets this.

    def start(self, undo: contextlib.ExitStack) -> None:
        """Note what happens to files from now on, until ``undo`` is closed."""
        _install_hook()
        _activities.append(self)
        undo.callback(_activities.remove, self)
        # Given a path, torch opens the file in C++.
        patches = Patches()
        undo.callback(patches.remove)
        patches.divert("torch.serialization:save", _save)
        for each in EXISTENCE_TESTS:
            patches.divert(each, _test)

    def note_append(self, path: str) -> None:
        if path not in self.appended:
            self.appended[path] = (version_of(path) or (0, 0))[1]

    def note(self, event: str, path: str, flags: int) -> None:
        """Note an audit event that lists, writes or reads this path."""
        if event in ("os.listdir", "os.scandir"):
            if path in self.listed or len(self.listed) < MOST_READ:
                self.listed.add(path)
            else:
                self.more_read.add(Group(path, is_deep=False))
        elif flags & os.O_APPEND:
            self.note_append(path)
        elif event != "open" or flags & (os.O_WRONLY | os.O_RDWR):
            if len(self.written) >= MOST_WRITTEN:
                oldest = next(iter(self.written))
                self.written.pop(oldest, None)
                self.more_written.add(Group.around(oldest))
            self.written[path] = None
            if is_checkpoint(path):
                self.checkpoints += 1
        elif path in self.read or len(self.read) < MOST_READ:
            self.read[path] = version_of(path)
        else:
            self.more_read.add(Group.around(path))

    def note_test(self, path: str) -> None:
        if filenames.is_stop_file(path) and version_of(path):
            self.stop_files.add(path)
        if path in self.tested:
            return
        if len(self.tested) < MOST_READ:
            self.tested[path] = version_of(path) is not None
        else:
            self.more_read.add(Group.around(path))


def is_checkpoint(path: str) -> bool:
    return path.endswith(_CHECKPOINTS)


def version_of(path: str) -> tuple[int, int] | None:
    """Return the time of the last change and the size of whatever is at this path, if anything."""
    with contextlib.suppress(OSError, ValueError):
        found = os.stat(path)
        return found.st_mtime_ns, found.st_size
    return None


@functools.cache
def _install_hook() -> None:
    """Install the audit hook, once.

    Python cannot remove it again. Outside a stage with ``resume`` it returns at once.
    """
    sys.addaudithook(compiler.untraced(_on_event))
    # A forked child is a worker.
    os.register_at_fork(after_in_child=functools.partial(_is_paused.set, True))


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if not _activities:
        return
    if event == "exec":
        _note_module(arguments[0])
    elif event == "glob.glob":
        _note_pattern(arguments[:1])
    elif event == "pathlib.Path.glob":
        _note_pattern(arguments[:2])
    elif event in _HANDING:
        _note_handed(event, arguments)
    elif event in _EVENTS:
        note(event, arguments[0], arguments[2] if event == "open" else 0)
    elif event in _REMOVALS:
        _note_removal(arguments[0], arguments[_REMOVALS[event]])
        if event == "os.rename":
            note(event, arguments[1], 0)


@handlers.deferring
def _note_removal(given: Any, folder: int) -> None:
    """Preserve a file that is about to be deleted or renamed. ``folder`` is its ``dir_fd``."""
    if _is_paused.get() or not any(each.spares for each in _activities):
        return
    # The call itself will raise for a bad argument.
    with contextlib.suppress(OSError, ValueError, TypeError), paused():
        base = os.readlink(f"/proc/self/fd/{folder}") if folder >= 0 else ""
        if path := _counted(os.path.join(base, os.fsdecode(given)), is_written=True):
            for activity in list(_activities):
                if spares := activity.spares:
                    spares.preserve(path)


@handlers.deferring
def _note_handed(event: str, arguments: tuple[Any, ...]) -> None:
    """Note the paths that the user's own code gives to another program, or to SQLite."""
    if _is_paused.get() or not _is_asked_by_user():
        return
    # The call itself will raise for a bad argument.
    with contextlib.suppress(OSError, ValueError, TypeError):
        own = {}
        if event == "sqlite3.connect":
            found = [(commands.path_of_database(arguments[0]), DATABASE)]
        else:
            command = arguments[0 if event == "os.system" else 1]
            folder = arguments[2] if event == "subprocess.Popen" else None
            with paused():
                found = list(commands.paths_in(command, folder))
                own = dict(programs.own_in(command, folder))
                for script in filter(None, own.values()):
                    found += programs.paths_in(script, folder)
        for activity in list(_activities):
            activity.programs.update(own)
            if own and activity.programs_of_loop is not None and _is_output_read():
                activity.programs_of_loop.update(own)
            for path, before in found:
                if len(activity.handed) < MOST_WRITTEN:
                    activity.handed.setdefault(path, before)
                elif os.path.isfile(path):
                    activity.more_read.add(Group.around(path))


def _is_output_read() -> bool:
    """Return whether the user's code reads the output of the program that it is starting.

    A loop's other programs, such as an upload, reach its result only through files, which count.
    """
    # This frame is left out. In its own variable it would make a cycle, and keep the user's alive.
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    starting = (each for each in frames if each.f_code is subprocess.Popen.__init__.__code__)
    is_piped = any(each.f_locals["self"].stdout is not None for each in starting)
    caller = next(each.f_code for each in frames if places.is_own(each.f_code.co_filename))
    is_returned = any(each.f_code.co_name in _RETURNS_OUTPUT for each in frames)
    return is_piped and (is_returned or bool({"stdout", "communicate"} & set(caller.co_names)))


def _is_asked_by_user() -> bool:
    """Return whether only Python's own library stands between the user's code and this call."""
    frame: types.FrameType | None = sys._getframe(1)
    while frame and not places.is_own(frame.f_code.co_filename):
        package = package_of(frame.f_globals.get("__name__"))
        if package != "pglife" and package not in sys.stdlib_module_names:
            return False
        frame = frame.f_back
    return frame is not None


def _note_module(code: object) -> None:
    """Note the digest of a module of the user's that is about to run."""
    if type(code) is types.CodeType and code.co_name == "<module>" and not _is_paused.get():
        path = os.path.abspath(code.co_filename)
        if places.is_own(path) and os.path.isfile(path):
            for activity in list(_activities):
                activity.modules[path] = flow_of(code).digest(flow_of(code).whole)


@handlers.deferring
def _note_pattern(parts: tuple[Any, ...]) -> None:
    """Note a glob, unless it is a library's."""
    with contextlib.suppress(OSError, ValueError, TypeError):
        pattern = os.path.abspath(os.path.join(*map(os.fsdecode, parts)))
        is_librarys = filenames.is_for_a_library(pattern, is_written=False)
        if not (_is_paused.get() or filenames.is_installed(pattern) or is_librarys):
            for activity in list(_activities):
                activity.patterns.add(pattern)


@handlers.deferring
def note(event: str, given: object, flags: int) -> None:
    """Tell every open stage of an audit event for this path, if it may be the user's data."""
    if isinstance(given, str | bytes | os.PathLike) and not _is_paused.get():
        # The call itself will raise for a bad argument.
        with contextlib.suppress(OSError, ValueError, TypeError):
            if path := _counted(given, is_written=bool(flags & (os.O_WRONLY | os.O_RDWR))):
                for activity in list(_activities):
                    activity.note(event, path, flags)
                    is_written = path in activity.written or path in activity.appended
                    if is_written and activity.before_write:
                        activity.before_write(path)
                    elif activity.before_read:
                        activity.before_read()


def _counted(given: Any, *, is_written: bool) -> str:
    """Return the absolute path, or an empty string if it cannot be the user's data."""
    path = os.path.abspath(os.fsdecode(given))
    if filenames.is_installed(path) or filenames.is_bookkeeping(path):
        return ""
    return "" if filenames.is_for_a_library(path, is_written=is_written) else path


def _test(test: Callable[..., bool], arguments: dict[str, Any]) -> bool:
    """Run a test for a file's existence, and note it if the user's own code has asked.

    Libraries test for many files, and those do not count.
    """
    caller: types.FrameType | None = sys._getframe(1)
    while caller and caller.f_code.co_filename == diversion.__file__:
        caller = caller.f_back
    if caller and places.is_own(caller.f_code.co_filename) and not _is_paused.get():
        _note_test(next(iter(arguments.values())))
    return test(**arguments)


@handlers.deferring
def _note_test(given: object) -> None:
    with contextlib.suppress(OSError, ValueError, TypeError):  # It may be a descriptor.
        if path := _counted(given, is_written=False):
            for activity in list(_activities):
                activity.note_test(path)


def _save(save: Callable[..., None], arguments: dict[str, Any]) -> None:
    """Run ``torch.save``, and note the file that it writes."""
    note("open", arguments["f"], os.O_WRONLY)
    save(**arguments)
