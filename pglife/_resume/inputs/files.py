"""The inputs that stand for the files and folders which a stage has named, read or written.

``watching.py`` sees what the stage opens, and the inventory finds the strings that may be paths.
``Files`` turns both into inputs for a record, and ``difference`` checks one in a later run. If the
output folder is named after the time of its run, ``moves`` maps the record's to this run's.
"""

import dataclasses
import glob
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

import attrs

from pglife._resume.disk import homes
from pglife._resume.inputs import file_sets, filenames, kinds, logs, sampling, traces, watching
from pglife._resume.inputs.file_sets import Group
from pglife._resume.inputs.kinds import Input, Inputs
from pglife._resume.inputs.sampling import MISSING
from pglife._resume.reach.paths import ANYTHING, Access, Lead
from pglife._storage.location import Location
from pglife._text import shown

_OUTPUT = re.compile(
    r"(^|[^a-z])(out|outputs?|outdir|logs?|logdir|save|savedir|results?|runs?|exp|experiments?|"
    r"checkpoints?|ckpts?|best|last|latest|final|cache|tmp|work|workdir)([^a-z]|$)",
    re.IGNORECASE,
)
_LIKE_A_FILE = re.compile(r"[\w./-]*\w\.[A-Za-z]\w{0,11}")
HOMES = "/*/files"  # After a run's folder, this stands for each `Stage.folder` in it.
# These inputs say where a record was written.
RUNS_PATH = "the run's whole path"
RUNS_URL = "the run's URL"
_DEEP = "/"  # A listed folder's path ends so if its subfolders count too.
# These are values of `Input.method`, which says how a later run reads the input again. Beside them
# there are those of `file_sets.py` and `logs.py`, and a number for a file of which so many bytes
# were sampled.
_PATTERN = "pattern"  # The path is a glob, whose matches count.
_MODULE = "module"  # The file is Python code, whose bytecode counts.
_TESTED = "tested"  # Only the file's existence counts.
_PRESENT = "present"  # the digest of a file that was only tested for, and was there
# Compiled code opens such files, so that no audit event shows them.
_UNSEEN = re.compile(r"[\w./-]*\.(safetensors|parquet|arrow|feather|h5|hdf5|lmdb|onnx|gguf|db)")
_IN_A_RESULT = 1000  # This many values of a result are searched for paths.
_MOST_MATCHES = 100
_IN_A_SAMPLE = 2**20  # At least this many bytes of each file in a folder's sample are read.
_IN_ALL_SAMPLES = 2**28


@attrs.frozen
class Named:
    """A string among a stage's values, which may be a path."""

    label: str  # the path of the value that holds it, such as `args.data`
    is_direct: bool = False  # whether the code itself names it, and not some object
    is_read: bool = False  # whether it is given to something that seems to read it
    is_written: bool = False  # whether it is given to something that seems to write to it


def with_lead(named: Named | None, lead: Lead) -> Named:
    """Return what is known of a string once the code is seen to give it to a library."""
    is_read = lead.access is Access.READ
    is_written = lead.access is Access.WRITE
    named = named or Named("output" if is_written else lead.label, is_direct=is_read)
    return attrs.evolve(
        named, is_read=named.is_read or is_read, is_written=named.is_written or is_written
    )


def name_of(path: str) -> str:
    """Return the name under which a record notes a file.

    A path below the working directory is relative to that, so that a project can move.
    """
    whole = os.path.abspath(path)
    base = os.path.join(os.getcwd(), "")
    return whole.removeprefix(base) if base != "/" else whole


class Files:
    """The files of one call of a stage, over all its attempts."""

    def __init__(self, *, counts_code: bool) -> None:
        self.counts_code = counts_code
        self.activity = watching.FileActivity()
        self.ignored: set[str] = set()  # the paths that `ignore` covers
        self._began = time.time_ns()
        self._earlier: set[str] = set()  # the files that earlier runs of the stage wrote
        # These are caches, so that not every save reads the same data again.
        self._read: Inputs = {}
        self._folders: dict[str, list[str]] = {}
        self._matches: dict[str, list[str]] = {}
        self._groups: Inputs = {}
        self._earlier_groups: Inputs = {}  # the groups in the record that the stage goes on from
        self._allowance = file_sets.Allowance()

    def take_over(self, saved: Inputs, now: Inputs) -> None:
        """Count the files in the chosen record as this run's, in this run's output folder."""
        moved = moves(saved, now)
        for name, each in saved.items():
            path = ""
            if each.kind in kinds.FILES:
                path = os.path.abspath(moved_path(each.shown, moved))
            if each.method == _MODULE:
                self.activity.modules.setdefault(path, each.digest)
            elif logs.is_held(each):
                self._restore_log(each, path)
            elif each.method == _TESTED:
                self.activity.tested.setdefault(path, each.digest == _PRESENT)
            elif each.method == file_sets.METHOD:
                self._groups[name] = each
                self._earlier_groups[name] = each
            elif each.kind == kinds.READ and each.digest != MISSING and not each.method:
                self.activity.read.setdefault(path, watching.version_of(path))
                watching.note("open", path, os.O_RDONLY)  # This tells the stages around it.
            elif each.kind == kinds.WRITTEN:
                self._earlier.add(path)
                with watching.paused():
                    copy_from_earlier_run(each.shown, path)
                watching.note("open", path, os.O_WRONLY)

    def _restore_log(self, saved: Input, path: str) -> None:
        """Write again what a skipped stage had written to a log, if that lacks it."""
        watching.note("open", path, os.O_WRONLY | os.O_APPEND)  # This tells the stages around it.
        with watching.paused():
            logs.restore(saved, path, self._began)
            logs.move_to_end(path)

    @watching.paused()
    def written(self) -> list[tuple[str, str]]:
        """Return the base name and the digest of each file that the stage has written."""
        paths = sorted(filter(self._counts_as_output, self.activity.written))
        digests = ((os.path.basename(each), sampling.digest_of_file(each)) for each in paths)
        return [each for each in digests if each[1] != MISSING]

    @watching.paused()
    def inputs(self, named: Mapping[str, Named], *, is_over: bool, is_finished: bool) -> Inputs:
        """Return the inputs for all that the stage has done to files so far.

        ``named`` are the strings that may be paths. Until the work ``is_over``, what it writes may
        still change, and so gets no digest. ``is_finished`` is for the record of a whole stage.
        """
        activity = self.activity
        paths = self._paths_of(named)
        paths = {path: each for path, each in paths.items() if self._counts_unopened(path)}
        read = {path for path, version in list(activity.read.items()) if version}
        read = set(filter(self._counts_as_input, read))
        written = set(filter(self._counts_as_output, [*self._earlier, *activity.written]))

        # Where several of these have an input for one file, the later one prevails.
        found = self._of_tests(written, is_over) | self._earlier_groups
        found |= self._of_wildcards(named, read, written)
        found |= self._of_named(paths, read, written, is_over)
        for path in read - written:
            found |= self._of_read(path)
        found |= self._of_listed(written)
        for path in filter(os.path.exists, written):
            found |= _entry(kinds.WRITTEN, path, sampling.digest_of_file(path) if is_over else "")
        for path, start in list(activity.appended.items()):
            found |= _appended(path, start, is_checked=is_finished and self._counts(path))
        for path in filter(filenames.is_log, list(activity.written) if is_finished else ()):
            if self._counts(path) and os.path.isfile(path):
                found |= _appended(path, 0, is_checked=True, method=logs.REWRITTEN)
        for group in file_sets.merged_to_fit(list(activity.more_read)):
            found |= self._of_group(group)
        if is_over:
            for group in file_sets.merged_to_fit(list(activity.more_written)):
                found |= self._of_group(group, is_written=True)
        # A run that goes on from unfinished work starts again the programs before its loop.
        unseen = activity.programs if is_finished else activity.programs_of_loop or set()
        found |= {f"the code of {each}": Input(kinds.PROGRAM, "", each) for each in sorted(unseen)}
        return found | self._of_patterns(named, written) | self._of_modules()

    def _paths_of(self, named: Mapping[str, Named]) -> dict[str, Named]:
        """Return the named paths and those that other programs were given, all absolute."""
        found: dict[str, Named] = {}
        for text, how in named.items():
            path = os.path.abspath(text)
            if ANYTHING not in text and (path not in found or not found[path].is_read):
                found[path] = how
        for word, before in list(self.activity.handed.items()):
            is_glob = not os.path.exists(word) and glob.escape(word) != word
            if is_glob:
                self.activity.patterns.add(word)
            for path in sampling.matches_of(word)[: watching.MOST_READ] if is_glob else [word]:
                handed = self._handed(path, before)
                if handed and (handed.is_read or path not in found):
                    found[path] = handed
        return found

    def _handed(self, path: str, before: str) -> Named | None:
        """Return how a word of a command counts, if it is a path. ``before`` is the word before."""
        if filenames.is_installed(path.removesuffix(".py")) or not os.path.exists(path):
            return None
        if path.endswith(".py") and not self._is_new(path):
            self.activity.modules.setdefault(path, sampling.digest_of_module(path))
        # Other stages add to such a file too, so it need not stay as this one leaves it.
        if before == ">>" or (before == watching.DATABASE and self._is_new(path)):
            return None
        if before in (">", "-o") or (before.startswith("-") and _OUTPUT.search(before)):
            return Named("output")
        return Named("", is_read=os.path.isfile(path))

    def _of_wildcards(
        self, named: Mapping[str, Named], read: set[str], written: set[str]
    ) -> Inputs:
        """Add to ``read`` the files that fit a partly known path which a library is to read.

        If they are many, return inputs for their groups.
        """
        found: Inputs = {}
        seen = {*read, *written}
        for text in (each for each in named if ANYTHING in each):
            pattern = "*".join(map(glob.escape, re.split(f"{ANYTHING}+", text)))
            if pattern not in self._matches:
                matches = map(os.path.abspath, sampling.matches_of(pattern))
                self._matches[pattern] = list(filter(os.path.isfile, matches))
            matches_now = self._matches[pattern]
            # If the audit hook has seen one of them, it has seen all that the call has opened.
            if not seen.isdisjoint(matches_now):
                continue
            counted = [e for e in matches_now if self._counts_unopened(e) and not self._is_new(e)]
            read.update(counted[:_MOST_MATCHES])
            for group in file_sets.merged_to_fit(map(Group.around, counted[_MOST_MATCHES:])):
                found |= self._of_group(group)
        return found

    def _of_named(
        self, paths: Mapping[str, Named], read: set[str], written: set[str], is_over: bool
    ) -> Inputs:
        """Return the inputs for named folders and missing files.

        Compiled code may have opened the other named files, so add them to ``read`` or ``written``.
        """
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
        return found

    def _of_listed(self, written: set[str]) -> Inputs:
        """Return the inputs for the folders that the stage has listed, and has not written to."""
        found: Inputs = {}
        for path in filter(self._counts_unopened, list(self.activity.listed)):
            if not (self._is_new(path) or _holds(path, written) or path in sys.path):
                names = sampling.files_in(path, is_deep=False)
                found |= _entry(kinds.LISTED, path, sampling.digest_of_names(names))
        return found

    def _of_tests(self, written: set[str], is_over: bool) -> Inputs:
        """Return the inputs for paths whose existence the stage has tested, and has not changed."""
        found: Inputs = {}
        for path, was_there in list(self.activity.tested.items()):
            is_own = path in written or path in self.activity.appended or self._is_new(path)
            if is_own or was_there != os.path.exists(path) or not self._counts_unopened(path):
                continue
            # The steps after the save may write it, and are then run again.
            is_for_output = watching.is_checkpoint(path) or _OUTPUT.search(name_of(path))
            if was_there or is_over or not is_for_output:
                digest = _PRESENT if was_there else MISSING
                found[_title(path)] = Input.of_file(kinds.READ, digest, name_of(path), _TESTED)
        return found

    def _of_group(self, group: Group, *, is_written: bool = False) -> Inputs:
        """Return the one input for a group of files, unless their folder does not count."""
        if not self._counts(os.path.join(group.folder, "*")):
            return {}
        group = group._replace(folder=os.path.dirname(name_of(f"{group.folder}/*")) or ".")
        name = f"the files {group.pattern}"
        if is_written:  # What later stages add to them does not count.
            found = file_sets.input_of(group, self._allowance, math.inf)
            self._groups[name] = found.with_bounds([time.time()])
        elif name not in self._groups:
            self._groups[name] = file_sets.input_of(group, self._allowance, self._began / 1e9)
        return {name: self._groups[name]}

    def _of_patterns(self, named: Mapping[str, Named], written: set[str]) -> Inputs:
        """Return the inputs for globs, and for the ends of names such as ``f"{split}.parquet"``."""
        found: Inputs = {}
        for pattern in list(self.activity.patterns):
            name = name_of(pattern)
            matches = sampling.matches_of(name)
            if not any(self._is_new(each) or os.path.abspath(each) in written for each in matches):
                digest = sampling.digest_of_names(matches)
                found[_title(pattern)] = Input.of_file(kinds.LISTED, digest, name, _PATTERN)
        for text, how in named.items():
            if how.is_direct and _UNSEEN.fullmatch(text) and not os.path.exists(text):
                matches = [e for depth in ("*", "*/*") for e in sampling.matches_of(depth + text)]
                for path in map(os.path.abspath, matches[:_MOST_MATCHES]):
                    is_output = self._is_new(path) or _OUTPUT.search(name_of(path))
                    if self._counts_unopened(path) and path not in written and not is_output:
                        found |= self._of_read(path)
        return found

    def _of_modules(self) -> Inputs:
        """Return the inputs for the user's own modules that were loaded while the stage ran."""
        if not self.counts_code:
            return {}
        return {
            _title(path): Input.of_file(kinds.READ, digest, name_of(path), _MODULE)
            for path, digest in list(self.activity.modules.items())
        }

    def _counts(self, path: str) -> bool:
        """Return whether a path can count at all.

        A folder that holds the whole project never does.
        """
        is_above = os.path.join(os.getcwd(), "").startswith(os.path.join(path, ""))
        is_ignored = any(path == each or path.startswith(each + "/") for each in self.ignored)
        is_general = path in ("/tmp", "/dev/shm", os.path.expanduser("~"))
        return not (is_above or is_ignored or is_general or filenames.is_bookkeeping(path))

    def _counts_unopened(self, path: str) -> bool:
        """Return whether a path counts if the stage has only named, listed or tested for it."""
        is_data = not (sampling.is_ignored(path) or filenames.is_stop_file(path))
        return is_data and self._counts(path)

    def _counts_as_input(self, path: str) -> bool:
        """Return whether a file that was read counts.

        A log does, unless the job is still writing it.
        """
        is_running_log = sampling.is_ignored(path) and self._is_new(path)
        return self._counts(path) and not is_running_log

    def _counts_as_output(self, path: str) -> bool:
        """Return whether a written file counts.

        A log does not, nor does an open file like ``job.out``.
        """
        is_printed_to = sampling.is_ignored(path) and _is_open(path)
        return self._counts(path) and not (filenames.is_log(path) or is_printed_to)

    def _is_new(self, path: str) -> bool:
        """Return whether the file has been written since the stage began, by any rank."""
        version = watching.version_of(path)
        return bool(version and self._began <= version[0] <= time.time_ns() + 10**10)

    def _of_read(self, path: str) -> Inputs:
        """Return the input for a file that was read, unless it is gone or is a folder."""
        if not os.path.exists(path) or os.path.isdir(path):  # A folder is opened to be synced.
            return {}
        if path not in self._read:
            opened = self.activity.read.get(path)
            is_edited = opened and opened != watching.version_of(path)
            digest = "edited while the stage ran" if is_edited else sampling.digest_of_file(path)
            if sampling.is_sampled(digest):
                digest += traces.MARK + traces.of_file(path)
            self._read[path] = Input(kinds.READ, digest, name_of(path))
        return {_title(path): self._read[path]}

    def _of_folder(
        self, folder: str, how: Named, read: set[str], written: set[str], is_over: bool
    ) -> Inputs:
        """Return the inputs for a named folder, and add its new files to ``written``.

        Its other files count, unless it is for output. Of many files, a sample is read.
        """
        is_output = _is_output(folder, how) and not _holds(folder, read)
        if folder not in self._folders or is_over or is_output:
            self._folders[folder] = sampling.files_in(folder)
        names = self._folders[folder]
        step = math.ceil(len(names) / sampling.MOST_FILES) or 1
        sample = [os.path.join(folder, each) for each in names[::step]]
        new = (each for each in sample if self._is_new(each) and each not in read)
        written.update(filter(self._counts, new))
        is_written = _holds(folder, written)
        if is_output or (is_written and _is_output(folder, how)):
            return {}
        found: Inputs = {}
        if not is_written:
            found = _entry(kinds.LISTED, folder, sampling.digest_of_names(names), _DEEP)
        most = max(_IN_A_SAMPLE, _IN_ALL_SAMPLES // max(1, len(sample)))
        found |= self._of_sample(sample, most, written)
        sizes = (version[1] for version in map(sampling.version_of_file, sample) if version)
        if step > 1 or max(sizes, default=0) > most:  # The sample has missed a part.
            for group in self._unwritten_parts(folder, names, written):
                found |= self._of_group(group)
        return found

    def _of_sample(self, sample: list[str], most: int, written: set[str]) -> Inputs:
        """Return inputs from ``most`` bytes of each file that is not beside a written one."""
        beside = {os.path.dirname(each) for each in written}
        found: Inputs = {}
        for path in sample:
            if os.path.dirname(path) not in beside and self._counts(path):
                key = path + _DEEP  # The path itself is the key for a digest of the whole file.
                if key not in self._read:
                    digest = sampling.digest_of_sample(path, most)
                    self._read[key] = Input.of_file(kinds.READ, digest, name_of(path), str(most))
                found[_title(path)] = self._read[key]
        return found

    def _unwritten_parts(self, folder: str, names: list[str], written: set[str]) -> list[Group]:
        """Return groups that hold the folder's files, but none that lies beside a written one."""
        beside = {os.path.dirname(each) for each in written}
        above = {str(e) for each in (*written, *self.ignored) for e in pathlib.Path(each).parents}
        found = set()
        for inner in {os.path.dirname(each) for each in names}:
            path = pathlib.Path(folder, inner)
            depth = inner.count("/") + 1 if inner else 0
            # Of the folders from `folder` down to this one, take the first that is untouched.
            inwards = [*reversed(path.parents[:depth]), path]
            flat = Group(str(path), is_deep=False)
            if whole := next((str(e) for e in inwards if str(e) not in above), None):
                found.add(Group(whole, is_deep=True))
            elif str(path) not in beside and not any(map(flat.holds, self.ignored)):
                found.add(flat)
        return sorted(found)


def _appended(path: str, start: int, *, is_checked: bool, method: str = logs.APPENDED) -> Inputs:
    """Return the input for a file that the stage has appended to, from the offset ``start``.

    With ``is_checked`` a later run requires those bytes to be there. Of a log, the input holds
    them, and a skip writes them again by this ``method``.
    """
    version = watching.version_of(path)
    if not (is_checked and version and version[1] > start):
        return as_appended(path)
    digest = sampling.digest_of_part(path, start, version[1])
    text = logs.packed(path, start, version[1]) if filenames.is_log(path) else ""
    method = method + text if text else ""
    bounds = start, version[1]
    return {_title(path): Input.of_file(kinds.APPENDED, digest, name_of(path), method, bounds)}


def _is_output(path: str, how: Named) -> bool:
    """Return whether the path is named like one for output. It may not be written to yet."""
    if os.path.isdir(f"{path}/.pglife"):
        return True  # It is some stage's `resume` folder.
    if how.is_read and not how.is_written and os.path.isfile(path):
        return False
    last = re.split(r"[.\[]", how.label)[-1]
    return bool(_OUTPUT.search(last) or _OUTPUT.search(os.path.basename(path).partition(".")[0]))


def _is_open(path: str) -> bool:
    """Return whether this process has the file open."""
    descriptors = pathlib.Path("/proc/self/fd").iterdir()
    return os.path.realpath(path) in map(os.path.realpath, descriptors)


def _is_missing_file(path: str) -> bool:
    """Return whether the path looks like a file's name, and nothing is there."""
    return bool(_LIKE_A_FILE.fullmatch(os.path.basename(path))) and not os.path.exists(path)


def _holds(folder: str, paths: Iterable[str]) -> bool:
    """Return whether any of the paths lies in this folder."""
    return any(each.startswith(folder + "/") for each in paths)


def _title(path: str) -> str:
    """Return the name of the input for a file."""
    return f"the file {name_of(path)}"


def _entry(kind: str, path: str, digest: str, end: str = "") -> Inputs:
    return {_title(path) + end: Input(kind, digest, name_of(path) + end)}


def as_appended(path: str) -> Inputs:
    """Return an input that marks a file as appended to, and that no later run finds changed."""
    return _entry(kinds.APPENDED, path, "")


def digest_now(saved: Input, path: str) -> str:
    """Return the digest that a saved input has now, read from this path as it was read then."""
    if logs.is_held(saved):
        return saved.digest
    if saved.kind == kinds.APPENDED:
        return saved.digest and sampling.digest_of_part(path, *map(int, saved.bounds))
    if saved.method == _PATTERN:
        return sampling.digest_of_names(sampling.matches_of(path))
    if saved.method == _MODULE:
        return sampling.digest_of_module(path)
    if saved.method == _TESTED:
        return _PRESENT if os.path.exists(path) else MISSING
    if saved.method == file_sets.METHOD:
        return file_sets.digest_now(saved, path)
    if saved.kind == kinds.LISTED:
        return sampling.digest_of_names(sampling.files_in(path, is_deep=path.endswith(_DEEP)))
    if saved.method:
        return sampling.digest_of_sample(path, int(saved.method))
    digest = sampling.digest_of_file(path)
    then, _, trace = saved.digest.partition(traces.MARK)
    if not (trace and sampling.is_sampled(digest)):
        return digest
    if digest == then and not traces.is_file_edited(trace, path):
        return saved.digest
    return digest + traces.MARK + traces.of_file(path)


def difference(saved: Input, moved: Mapping[str, str], *, is_unfinished: bool) -> str:
    """Return a phrase for how a file differs from its saved input, or an empty string."""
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
    if saved.method == _PATTERN:
        return f"{shown(path)} matches other files"
    if saved.kind == kinds.LISTED:
        return f"the folder {shown(path)} has other files"
    if saved.method == file_sets.METHOD and file_sets.has_content(saved):
        return f"one of the files {shown(path)} has changed"
    if saved.digest.partition(traces.MARK)[0] == now.partition(traces.MARK)[0]:
        what = "one of the files" if saved.method == file_sets.METHOD else "the file"
        return f"{what} {shown(path)} has been written over, and there is too much to read"
    if saved.method == file_sets.METHOD:
        return f"one of the files {shown(path)} has a new date, and they are too much to read"
    if sampling.differ_only_in_date(saved.digest, now):
        how = "has a new date, and is too large to read"
    elif now == MISSING:
        how = "is gone"
    elif saved.digest == MISSING:
        how = "is new"
    else:
        how = "has changed"
    whose = ", which it wrote," if saved.kind == kinds.WRITTEN else ""
    return f"the file {shown(path)}{whose} {how}"


def as_they_are(saved: Inputs, now: Inputs) -> Inputs:
    """Return a record's files with their present digests."""
    moved = moves(saved, now)
    found = {}
    for name, each in saved.items():
        if each.kind in kinds.FILES:
            path = moved_path(each.shown, moved)
            found[name] = attrs.evolve(each, digest=digest_now(each, path), shown=path)
    return found


def in_a_copy(saved: Inputs, folder: Location, copy: Location) -> Inputs:
    """Return the inputs with the files in a copy of this folder, in place of the folder's own."""
    moved = {name_of(folder.path): name_of(copy.path)}
    found = {}
    for name, each in saved.items():
        path = moved_path(each.shown, moved) if each.kind in kinds.FILES else each.shown
        found[name.replace(each.shown, path, 1)] = attrs.evolve(each, shown=path)
    return found


def with_writes_as_they_are(saved: Inputs) -> Inputs:
    """Return the inputs with the present digests of the files that were written.

    A file that is gone retains its digest, so that its loop runs again and makes it.
    """
    written = {
        n: e for n, e in saved.items() if e.kind == kinds.WRITTEN and os.path.exists(e.shown)
    }
    return saved | as_they_are(written, {})


def named_in(result: object) -> dict[str, Named]:
    """Return the strings in a result, which may name what compiled code has written."""
    found = {}
    pending = [result]
    for value in itertools.islice(pending, _IN_A_RESULT):  # The list grows meanwhile.
        if isinstance(value, str | pathlib.PurePath):
            text = os.fspath(value)
            if 0 < len(text) < 1000 and text.isprintable():
                found[text] = Named("")
        elif isinstance(value, dict | list | tuple):
            pending += itertools.islice(
                value.values() if isinstance(value, dict) else value, _IN_A_RESULT
            )
        elif dataclasses.is_dataclass(value) or isinstance(value, types.SimpleNamespace):
            pending.append(getattr(value, "__dict__", None))
    return found


def place_of_records(folder: Location) -> Inputs:
    """Return the inputs by which each ``Stage.folder`` follows a run's folder that has moved."""
    if folder.local is None:
        return {RUNS_URL: Input(kinds.STAMP, "", str(folder / HOMES.lstrip("/")))}
    paths = {"the run's folder": name_of(folder.path), RUNS_PATH: folder.path}
    return {name: Input(kinds.STAMP, "", path + HOMES) for name, path in paths.items()}


def moves(saved: Inputs, now: Inputs) -> dict[str, str]:
    """Return this run's path for each path that says when or where the record's run was."""
    pairs = (
        (e.shown, now[name].shown)
        for name, e in saved.items()
        if e.kind == kinds.STAMP and name in now
    )
    return {then: present for then, present in pairs if then != present}


def moved_path(path: str, moved: Mapping[str, str]) -> str:
    """Return where a path from the record's run is in this run, given the ``moves``."""
    for then, now in moved.items():
        if then.endswith(HOMES):
            root = then.removesuffix(HOMES) + "/"
            whole = os.path.abspath(path) if os.path.isabs(root) else path
            if homes.is_among_files(whole, root):
                found = name_of(os.path.join(now.removesuffix(HOMES), whole.removeprefix(root)))
                return found + _DEEP if path.endswith(_DEEP) else found
        elif path == then or path.startswith(then + "/"):
            return now + path.removeprefix(then)
    return path


def copy_from_earlier_run(source: str, target: str, *, is_forced: bool = False) -> None:
    """Copy a file from an earlier run's output folder, over an existing one if ``is_forced``."""
    if is_forced:  # The target may be open, and so has to stay the same file.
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
