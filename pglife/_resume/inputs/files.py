"""The files and folders that a stage has named, read or written."""

import dataclasses
import itertools
import os
import pathlib
import re
import shutil
import sys
import time
import types
from collections.abc import Iterable, Mapping

import attrs

from pglife._resume.inputs import kinds, sampling, watching
from pglife._resume.inputs.kinds import Input, Inputs
from pglife._resume.inputs.sampling import FOLDER, MISSING
from pglife._text import shown

_OUTPUT = re.compile(
    r"(^|[^a-z])(out|outputs?|outdir|logs?|logdir|save|savedir|results?|runs?|exp|experiments?|"
    r"checkpoints?|ckpts?|best|last|latest|final|cache|tmp|work|workdir)([^a-z]|$)",
    re.IGNORECASE,
)
_LIKE_A_FILE = re.compile(r"[\w./-]*\w\.[A-Za-z]\w{0,11}")
_DEEP = "/"  # A listed folder's path ends so if its subfolders count too.
_IN_A_RESULT = 1000
_IN_A_SAMPLE = 2**20  # This many bytes of each file in a folder's sample are read.


@attrs.frozen
class Named:
    """A text among a stage's values, which may be a path."""

    label: str
    is_direct: bool = False  # Whether the code itself names it, and not some object.


def name_of(path: str) -> str:
    """A path below the working directory is noted from there, so that a project can move."""
    whole, base = os.path.abspath(path), os.path.join(os.getcwd(), "")
    return whole.removeprefix(base) if base != "/" else whole


class Files:
    def __init__(self) -> None:
        self.watch = watching.Watch()
        self.ignored: set[str] = set()
        self._began = time.time_ns()
        self._earlier: set[str] = set()  # These are the files that earlier runs of it wrote.
        self._read: Inputs = {}
        self._folders: dict[str, list[str]] = {}

    def carry_on(self, saved: Inputs, now: Inputs) -> None:
        """Take over the files of a record that is used, in this run's output folder."""
        moved = moves(saved, now)
        for each in saved.values():
            path = os.path.abspath(_moved(each.shown, moved)) if each.kind in kinds.FILES else ""
            if each.kind == kinds.READ and each.digest != MISSING and not each.loose:
                self.watch.read.setdefault(path, watching.version_of(path))
                watching.note("open", path, os.O_RDONLY)  # This tells the stages around it.
            elif each.kind == kinds.WRITTEN:
                self._earlier.add(path)
                with watching.paused():
                    _bring(each.shown, path)
                watching.note("open", path, os.O_WRONLY)

    @watching.paused()
    def written(self) -> list[tuple[str, str]]:
        paths = sorted(filter(self._counts, self.watch.written))
        digests = ((os.path.basename(each), sampling.digest_of_file(each)) for each in paths)
        return [each for each in digests if each[1] != MISSING]

    @watching.paused()
    def inputs(self, named: Mapping[str, Named], *, is_over: bool) -> Inputs:
        """Until the work ``is_over``, what it writes may still change, and so gets no digest."""
        watch = self.watch
        paths = {os.path.abspath(text): each for text, each in named.items()}
        paths = {path: each for path, each in paths.items() if self._counts(path)}
        read = {path for path, version in list(watch.read.items()) if version}
        read, listed = set(filter(self._counts, read)), list(watch.listed)
        written = set(filter(self._counts, [*self._earlier, *watch.written]))
        found: Inputs = {}
        for path, how in paths.items():
            if os.path.isdir(path):
                found |= self._of_folder(path, how, read, written, is_over)
            elif self._is_new(path) and path not in read:
                written.add(path)
            elif os.path.isfile(path) and not _is_output(path, how):
                read.add(path)
            elif is_over and how.is_direct and _is_missing_file(path) and path not in written:
                found |= _entry(kinds.READ, path, MISSING)
        for path in read - written:
            found |= self._of_read(path)
        for path in filter(self._counts, listed):
            if not (self._is_new(path) or _holds(path, written) or path in sys.path):
                names = sampling.files_in(path, is_deep=False)
                found |= _entry(kinds.LISTED, path, sampling.digest_of_names(names))
        for path in filter(os.path.exists, filter(self._counts, written)):
            found |= _entry(kinds.WRITTEN, path, sampling.digest_of_file(path) if is_over else "")
        for path in list(watch.appended):
            found |= _entry(kinds.APPENDED, path, "")
        return found

    def _counts(self, path: str) -> bool:
        """A folder that holds the whole project is nobody's input."""
        is_above = os.path.join(os.getcwd(), "").startswith(os.path.join(path, ""))
        is_ignored = any(path == each or path.startswith(each + "/") for each in self.ignored)
        is_general = path in ("/tmp", "/dev/shm", os.path.expanduser("~"))
        return not (is_above or is_ignored or is_general or sampling.is_passed_over(path))

    def _is_new(self, path: str) -> bool:
        """Whether it has been written since the stage began, perhaps by another rank."""
        version = watching.version_of(path)
        return bool(version and self._began <= version[0] <= time.time_ns() + 10**10)

    def _of_read(self, path: str) -> Inputs:
        if path not in self._read:
            opened = self.watch.read.get(path)
            is_edited = opened and opened != watching.version_of(path)
            digest = "edited while the stage ran" if is_edited else sampling.digest_of_file(path)
            self._read[path] = Input(kinds.READ, digest, name_of(path))
        is_there = self._read[path].digest != FOLDER and os.path.exists(path)
        return {_title(path): self._read[path]} if is_there else {}

    def _of_folder(
        self, folder: str, how: Named, read: set[str], written: set[str], is_over: bool
    ) -> Inputs:
        """Add to ``written`` what is new in it. The rest counts, unless it is for output."""
        is_output = _is_output(folder, how) and not _holds(folder, read)
        if folder not in self._folders or is_over or is_output:
            self._folders[folder] = sampling.files_in(folder)
        names = self._folders[folder]
        step = -(-len(names) // sampling.MOST_FILES) or 1
        sample = [os.path.join(folder, each) for each in names[::step]]
        written.update(each for each in sample if self._is_new(each) and each not in read)
        is_written = _holds(folder, written)
        if is_output or (is_written and _is_output(folder, how)):
            return {}
        found: Inputs = {}
        if not is_written:
            found = _entry(kinds.LISTED, folder, sampling.digest_of_names(names), _DEEP)
        beside = {os.path.dirname(each) for each in written}
        most = max(_IN_A_SAMPLE, sampling.WHOLE_FILE // max(1, len(sample)))
        for path in sample:
            if os.path.dirname(path) not in beside and self._counts(path):
                if (key := path + _DEEP) not in self._read:
                    digest = sampling.digest_of_file(path, most)
                    self._read[key] = Input(kinds.READ, digest, name_of(path), loose=str(most))
                found[_title(path)] = self._read[key]
        return found


def _is_output(path: str, how: Named) -> bool:
    """Go by its name, since the stage may not have written there yet."""
    if os.path.exists(f"{path}/lock") and os.path.exists(f"{path}/owner"):
        return True  # It is some stage's `resume` folder.
    last = re.split(r"[.\[]", how.label)[-1]
    return bool(_OUTPUT.search(last) or _OUTPUT.search(os.path.basename(path).partition(".")[0]))


def _is_missing_file(path: str) -> bool:
    return bool(_LIKE_A_FILE.fullmatch(os.path.basename(path))) and not os.path.exists(path)


def _holds(folder: str, paths: Iterable[str]) -> bool:
    return any(each.startswith(folder + "/") for each in paths)


def _title(path: str) -> str:
    return f"the file {name_of(path)}"


def _entry(kind: str, path: str, digest: str, end: str = "") -> Inputs:
    return {_title(path) + end: Input(kind, digest, name_of(path) + end)}


def digest_now(saved: Input, path: str) -> str:
    if saved.kind == kinds.LISTED:
        return sampling.digest_of_names(sampling.files_in(path, is_deep=path.endswith(_DEEP)))
    return sampling.digest_of_file(path, int(saved.loose or sampling.WHOLE_FILE))


def difference(saved: Input, moved: Mapping[str, str], *, is_unfinished: bool) -> str:
    if saved.kind == kinds.APPENDED or (saved.kind == kinds.WRITTEN and is_unfinished):
        return ""
    path = _moved(saved.shown, moved)
    if saved.kind == kinds.WRITTEN and not os.path.exists(path):
        path = saved.shown  # It will be copied from there.
    now = digest_now(saved, path)
    if now == saved.digest:
        return ""
    if saved.kind == kinds.LISTED:
        return f"the folder {shown(path)} has other files"
    how = "is gone" if now == MISSING else "is new" if saved.digest == MISSING else "has changed"
    return f"the file {shown(path)}{', which it wrote,' * (saved.kind == kinds.WRITTEN)} {how}"


def as_they_are(saved: Inputs, now: Inputs) -> Inputs:
    """Return a record's files with their present digests."""
    moved, found = moves(saved, now), {}
    for name, each in saved.items():
        if each.kind in kinds.FILES:
            path = _moved(each.shown, moved)
            found[name] = attrs.evolve(each, digest=digest_now(each, path), shown=path)
    return found


def with_writes_as_they_are(saved: Inputs) -> Inputs:
    """A file that is gone keeps its digest, so that its loop runs again and makes it."""
    written = {
        n: e for n, e in saved.items() if e.kind == kinds.WRITTEN and os.path.exists(e.shown)
    }
    return saved | as_they_are(written, {})


def named_in(result: object) -> dict[str, Named]:
    """Return the texts in a result, which may name what compiled code has written."""
    found, pending = {}, [result]
    for value in itertools.islice(pending, _IN_A_RESULT):  # The list grows meanwhile.
        if isinstance(value, str | pathlib.PurePath):
            if 0 < len(text := os.fspath(value)) < 1000 and text.isprintable():
                found[text] = Named("")
        elif isinstance(value, dict | list | tuple):
            pending += itertools.islice(
                value.values() if isinstance(value, dict) else value, _IN_A_RESULT
            )
        elif dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace):
            pending.append(getattr(value, "__dict__", None))
    return found


def moves(saved: Inputs, now: Inputs) -> dict[str, str]:
    """Return where each path that holds the time of the record's run is in this run."""
    pairs = (
        (e.shown, now[name].shown)
        for name, e in saved.items()
        if e.kind == kinds.STAMP and name in now
    )
    return {then: present for then, present in pairs if then != present}


def _moved(path: str, moved: Mapping[str, str]) -> str:
    for then, now in moved.items():
        if path == then or path.startswith(then + "/"):
            return now + path.removeprefix(then)
    return path


def _bring(source: str, target: str) -> None:
    if os.path.isfile(source) and not os.path.exists(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        # Several ranks may copy it at once, and none must see half of it.
        folder, name = os.path.split(target)
        os.replace(shutil.copy2(source, f"{folder}/.{name}.{os.urandom(4).hex()}"), target)
    elif os.path.isdir(source):
        os.makedirs(target, exist_ok=True)
