"""The files and folders that a stage has named, read or written."""

import dataclasses
import itertools
import math
import os
import pathlib
import re
import shutil
import sys
import time
import types
from collections.abc import Iterable, Mapping
from typing import Any

import attrs

from pglife._resume.inputs import file_sets, filenames, kinds, sampling, watching
from pglife._resume.inputs.file_sets import Group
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
# These say how an input is to be read again.
_PATTERN, _MODULE, _TESTED = "pattern", "module", "tested"
_PRESENT = "present"  # This is the digest of a file that was only tested for, and was there.
# Compiled code opens such files, so that no audit event shows them.
_UNSEEN = re.compile(r"[\w./-]*\.(safetensors|parquet|arrow|feather|h5|hdf5|lmdb|onnx|gguf|db)")
_IN_A_RESULT = 1000
_MOST_MATCHES = 100
_IN_A_SAMPLE = 2**20  # At least this many bytes of each file in a folder's sample are read.
_IN_ALL_SAMPLES = 2**28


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
    def __init__(self, *, counts_code: bool) -> None:
        self.counts_code = counts_code
        self.watch = watching.Watch()
        self.ignored: set[str] = set()
        self._began = time.time_ns()
        self._earlier: set[str] = set()  # These are the files that earlier runs of it wrote.
        self._read: Inputs = {}
        self._folders: dict[str, list[str]] = {}
        self._groups: Inputs = {}
        self._earlier_groups: Inputs = {}
        self._allowance = file_sets.Allowance()

    def carry_on(self, saved: Inputs, now: Inputs) -> None:
        """Take over the files of a record that is used, in this run's output folder."""
        moved = moves(saved, now)
        for name, each in saved.items():
            path = (
                os.path.abspath(moved_path(each.shown, moved)) if each.kind in kinds.FILES else ""
            )
            if each.loose == _MODULE:
                self.watch.modules.setdefault(path, each.digest)
            elif each.loose == _TESTED:
                self.watch.tested.setdefault(path, each.digest == _PRESENT)
            elif each.loose == file_sets.MARK:
                self._groups[name] = self._earlier_groups[name] = each
            elif each.kind == kinds.READ and each.digest != MISSING and not each.loose:
                self.watch.read.setdefault(path, watching.version_of(path))
                watching.note("open", path, os.O_RDONLY)  # This tells the stages around it.
            elif each.kind == kinds.WRITTEN:
                self._earlier.add(path)
                with watching.paused():
                    bring(each.shown, path)
                watching.note("open", path, os.O_WRONLY)

    @watching.paused()
    def written(self) -> list[tuple[str, str]]:
        paths = sorted(filter(self._counts_as_output, self.watch.written))
        digests = ((os.path.basename(each), sampling.digest_of_file(each)) for each in paths)
        return [each for each in digests if each[1] != MISSING]

    @watching.paused()
    def inputs(self, named: Mapping[str, Named], *, is_over: bool, is_finished: bool) -> Inputs:
        """Until the work ``is_over``, what it writes may still change, and so gets no digest."""
        watch = self.watch
        paths = {os.path.abspath(text): each for text, each in named.items()}
        paths = {path: each for path, each in paths.items() if self._counts_unopened(path)}
        read = {path for path, version in list(watch.read.items()) if version}
        read = set(filter(self._counts_as_input, read))
        written = set(filter(self._counts_as_output, [*self._earlier, *watch.written]))
        found = self._of_tests(written, is_over) | self._earlier_groups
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
        for path in filter(self._counts_unopened, list(watch.listed)):
            if not (self._is_new(path) or _holds(path, written) or path in sys.path):
                names = sampling.files_in(path, is_deep=False)
                found |= _entry(kinds.LISTED, path, sampling.digest_of_names(names))
        for path in filter(os.path.exists, written):
            found |= _entry(kinds.WRITTEN, path, sampling.digest_of_file(path) if is_over else "")
        for path, start in list(watch.appended.items()):
            is_checked = is_finished and self._counts(path) and not filenames.is_log(path)
            found |= _appended(path, start, is_checked=is_checked)
        for group in file_sets.few(list(watch.more_read)):
            found |= self._of_group(group)
        for group in file_sets.few(list(watch.more_written)) if is_over else ():
            found |= self._of_group(group, is_written=True)
        return found | self._of_patterns(named, written) | self._of_modules()

    def _of_tests(self, written: set[str], is_over: bool) -> Inputs:
        """Return the paths whose existence the stage has asked for, and has not changed."""
        found: Inputs = {}
        for path, was_there in list(self.watch.tested.items()):
            is_own = path in written or path in self.watch.appended or self._is_new(path)
            if is_own or was_there != os.path.exists(path) or not self._counts_unopened(path):
                continue
            # The steps after the save may write it, and are then run again.
            is_for_output = watching.is_checkpoint(path) or _OUTPUT.search(name_of(path))
            if was_there or is_over or not is_for_output:
                digest = _PRESENT if was_there else MISSING
                found[_title(path)] = Input(kinds.READ, digest, name_of(path), _TESTED)
        return found

    def _of_group(self, group: Group, *, is_written: bool = False) -> Inputs:
        if not self._counts(os.path.join(group.folder, "*")):
            return {}
        group = group._replace(folder=os.path.dirname(name_of(f"{group.folder}/*")) or ".")
        name = f"the files {group.pattern}"
        if is_written:  # What later stages add to them does not count.
            found = file_sets.input_of(group, self._allowance, math.inf)
            self._groups[name] = attrs.evolve(found, spread=[time.time()])
        elif name not in self._groups:
            self._groups[name] = file_sets.input_of(group, self._allowance, self._began / 1e9)
        return {name: self._groups[name]}

    def _of_patterns(self, named: Mapping[str, Named], written: set[str]) -> Inputs:
        """Return the stage's globs, and the ends of names such as ``f"{split}.parquet"``."""
        found: Inputs = {}
        for pattern in list(self.watch.patterns):
            matches = sampling.matches_of(name := name_of(pattern))
            if not any(self._is_new(each) or os.path.abspath(each) in written for each in matches):
                digest = sampling.digest_of_names(matches)
                found[_title(pattern)] = Input(kinds.LISTED, digest, name, _PATTERN)
        for text, how in named.items():
            if how.is_direct and _UNSEEN.fullmatch(text) and not os.path.exists(text):
                matches = [e for depth in ("*", "*/*") for e in sampling.matches_of(depth + text)]
                for path in map(os.path.abspath, matches[:_MOST_MATCHES]):
                    is_output = self._is_new(path) or _OUTPUT.search(name_of(path))
                    if self._counts_unopened(path) and path not in written and not is_output:
                        found |= self._of_read(path)
        return found

    def _of_modules(self) -> Inputs:
        """Return the user's own modules that the stage has loaded under a name that it computed."""
        loaded = list(self.watch.modules.items()) if self.counts_code else []
        return {
            _title(path): Input(kinds.READ, each, name_of(path), _MODULE) for path, each in loaded
        }

    def _counts(self, path: str) -> bool:
        """A folder that holds the whole project is nobody's input."""
        is_above = os.path.join(os.getcwd(), "").startswith(os.path.join(path, ""))
        is_ignored = any(path == each or path.startswith(each + "/") for each in self.ignored)
        is_general = path in ("/tmp", "/dev/shm", os.path.expanduser("~"))
        return not (is_above or is_ignored or is_general or filenames.is_bookkeeping(path))

    def _counts_unopened(self, path: str) -> bool:
        """Whether a path counts that the stage has only named, listed or tested for."""
        return self._counts(path) and not sampling.is_passed_over(path)

    def _counts_as_input(self, path: str) -> bool:
        """A log that the stage reads is its data, unless the job is still writing it."""
        is_running_log = sampling.is_passed_over(path) and self._is_new(path)
        return self._counts(path) and not is_running_log

    def _counts_as_output(self, path: str) -> bool:
        """A file such as ``job.out`` that is still open takes what the job goes on to print."""
        is_printed_to = sampling.is_passed_over(path) and _is_open(path)
        return self._counts(path) and not (filenames.is_log(path) or is_printed_to)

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
        new = (each for each in sample if self._is_new(each) and each not in read)
        written.update(filter(self._counts, new))
        is_written = _holds(folder, written)
        if is_output or (is_written and _is_output(folder, how)):
            return {}
        found: Inputs = {}
        if not is_written:
            found = _entry(kinds.LISTED, folder, sampling.digest_of_names(names), _DEEP)
        beside = {os.path.dirname(each) for each in written}
        most = max(_IN_A_SAMPLE, _IN_ALL_SAMPLES // max(1, len(sample)))
        for path in sample:
            if os.path.dirname(path) not in beside and self._counts(path):
                if (key := path + _DEEP) not in self._read:
                    digest = sampling.digest_of_sample(path, most)
                    self._read[key] = Input(kinds.READ, digest, name_of(path), loose=str(most))
                found[_title(path)] = self._read[key]
        sizes = (version[1] for version in map(sampling.version_of_file, sample) if version)
        if step > 1 or max(sizes, default=0) > most:  # The sample has missed a part.
            for group in self._unwritten_parts(folder, names, written):
                found |= self._of_group(group)
        return found

    def _unwritten_parts(self, folder: str, names: list[str], written: set[str]) -> list[Group]:
        """Return groups that hold the folder's files, but none that lies beside a written one."""
        beside = {os.path.dirname(each) for each in written}
        above = {str(e) for each in (*written, *self.ignored) for e in pathlib.Path(each).parents}
        found = set()
        for inner in {os.path.dirname(each) for each in names}:
            path = pathlib.Path(folder, inner)
            inwards = [*path.parents[: inner.count("/") + bool(inner)][::-1], path]
            if whole := next((str(e) for e in inwards if str(e) not in above), None):
                found.add(Group(whole, is_deep=True))
            elif str(path) not in beside and not any(
                map(Group(str(path), False).holds, self.ignored)
            ):
                found.add(Group(str(path), is_deep=False))
        return sorted(found)


def _appended(path: str, start: int, *, is_checked: bool) -> Inputs:
    """A skip appends nothing, so what the stage appended must still be there."""
    version = watching.version_of(path)
    if not (is_checked and version and version[1] > start):
        return as_appended(path)
    digest = sampling.digest_of_part(path, start, version[1])
    return {_title(path): Input(kinds.APPENDED, digest, name_of(path), spread=[start, version[1]])}


def _is_output(path: str, how: Named) -> bool:
    """Go by its name, since the stage may not have written there yet."""
    if os.path.exists(f"{path}/lock") and os.path.exists(f"{path}/owner"):
        return True  # It is some stage's `resume` folder.
    last = re.split(r"[.\[]", how.label)[-1]
    return bool(_OUTPUT.search(last) or _OUTPUT.search(os.path.basename(path).partition(".")[0]))


def _is_open(path: str) -> bool:
    descriptors = pathlib.Path("/proc/self/fd").iterdir()
    return os.path.realpath(path) in map(os.path.realpath, descriptors)


def _is_missing_file(path: str) -> bool:
    return bool(_LIKE_A_FILE.fullmatch(os.path.basename(path))) and not os.path.exists(path)


def _holds(folder: str, paths: Iterable[str]) -> bool:
    return any(each.startswith(folder + "/") for each in paths)


def _title(path: str) -> str:
    return f"the file {name_of(path)}"


def _entry(kind: str, path: str, digest: str, end: str = "") -> Inputs:
    return {_title(path) + end: Input(kind, digest, name_of(path) + end)}


def as_appended(path: str) -> Inputs:
    return _entry(kinds.APPENDED, path, "")


def digest_now(saved: Input, path: str) -> str:
    if saved.kind == kinds.APPENDED:
        return saved.digest and sampling.digest_of_part(path, *map(int, saved.spread))
    if saved.loose == _PATTERN:
        return sampling.digest_of_names(sampling.matches_of(path))
    if saved.loose == _MODULE:
        return sampling.digest_of_module(path)
    if saved.loose == _TESTED:
        return _PRESENT if os.path.exists(path) else MISSING
    if saved.loose == file_sets.MARK:
        return file_sets.digest_now(saved, path)
    if saved.kind == kinds.LISTED:
        return sampling.digest_of_names(sampling.files_in(path, is_deep=path.endswith(_DEEP)))
    if saved.loose:
        return sampling.digest_of_sample(path, int(saved.loose))
    return sampling.digest_of_file(path)


def difference(saved: Input, moved: Mapping[str, str], *, is_unfinished: bool) -> str:
    path = moved_path(saved.shown, moved)
    if saved.kind == kinds.WRITTEN and not os.path.exists(path):
        path = saved.shown  # It will be copied from there.
    if saved.kind == kinds.WRITTEN and is_unfinished and os.path.exists(path):
        return ""  # The steps after the save may have written it again.
    now = digest_now(saved, path)
    if now == saved.digest:
        return ""
    if saved.kind == kinds.APPENDED:
        return f"the file {shown(path)} no longer has what it appended"
    if saved.loose == _PATTERN:
        return f"{shown(path)} matches other files"
    if saved.kind == kinds.LISTED:
        return f"the folder {shown(path)} has other files"
    if saved.loose == file_sets.MARK and file_sets.has_content(saved):
        return f"one of the files {shown(path)} has changed"
    if saved.loose == file_sets.MARK:
        return f"one of the files {shown(path)} has a new date, and they are too much to read"
    how = "is gone" if now == MISSING else "is new" if saved.digest == MISSING else "has changed"
    if sampling.differ_only_in_date(saved.digest, now):
        how = "has a new date, and is too large to read"
    whose = ", which it wrote," if saved.kind == kinds.WRITTEN else ""
    return f"the file {shown(path)}{whose} {how}"


def as_they_are(saved: Inputs, now: Inputs) -> Inputs:
    """Return a record's files with their present digests."""
    moved, found = moves(saved, now), {}
    for name, each in saved.items():
        if each.kind in kinds.FILES:
            path = moved_path(each.shown, moved)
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


def moved_path(path: str, moved: Mapping[str, str]) -> str:
    for then, now in moved.items():
        if path == then or path.startswith(then + "/"):
            return now + path.removeprefix(then)
    return path


def move_texts(value: Any, moved: Mapping[str, str], depth: int = 5) -> Any:
    """Make the paths in a loaded value lead to this run's output folder."""
    if moved and isinstance(value, str | pathlib.PurePath) and "/" in (text := os.fspath(value)):
        now = moved_path(name := name_of(text), moved)
        if now != name:
            return type(value)(os.path.abspath(now) if os.path.isabs(text) else now)
    elif moved and depth and type(value) in (dict, list, tuple) and len(value) <= _IN_A_RESULT:
        for key, each in list(value.items() if type(value) is dict else enumerate(value)):
            if (new := move_texts(each, moved, depth - 1)) is not each and type(value) is not tuple:
                value[key] = new
    return value


def bring(source: str, target: str, *, is_forced: bool = False) -> None:
    """Copy a file from an earlier run's output folder."""
    if is_forced:  # It may be open, and so has to stay the same file.
        os.makedirs(os.path.dirname(target) or ".", exist_ok=True)
        shutil.copyfile(source, target)
    elif os.path.isfile(source) and not os.path.exists(target):
        os.makedirs(os.path.dirname(target), exist_ok=True)
        # Several ranks may copy it at once, and none must see half of it.
        folder, name = os.path.split(target)
        draft = f"{folder}/.{name}.pglife-{os.urandom(4).hex()}"
        os.replace(shutil.copy2(source, draft), target)
    elif os.path.isdir(source):
        os.makedirs(target, exist_ok=True)
