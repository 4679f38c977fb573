"""An inventory of all that some code can reach: its inputs, and the objects that it may change.

``reach/`` tells which values the code names, and ``values/`` takes each of them apart. This module
joins the two. It walks from the code to its values, and from the user's functions among those
values to their code in turn.

Each value is known by a *path*, such as ``args.lr``, which is the same in every run. An inventory
is taken at a stage's entry, and another as its ``keep`` loop begins.
"""

import collections
import functools
import os
import re
import sys
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import attrs
import torch

from pglife._os.signatures import annotations_of
from pglife._resume.exits.cues import CLOCKS, Cues
from pglife._resume.inputs import files, kinds, packages
from pglife._resume.inputs.files import Named
from pglife._resume.inputs.kinds import Ignored, Input, Inputs
from pglife._resume.reach import installed, paths, ranks, roots, writes
from pglife._resume.reach.attributes import Namespace, namespace_of
from pglife._resume.reach.flow import Region, flow_of
from pglife._resume.reach.ownership import Ownership, imported_code, package_of
from pglife._resume.reach.uses import uses_in
from pglife._resume.reach.variables import Attribute, Global
from pglife._resume.values import anatomy, deadlines, digest, stamps, tools
from pglife._resume.values.anatomy import ATOMS, Form, Parts
from pglife._resume.values.contents import Contents
from pglife._resume.values.digest import Digester, digest_of_atom, hashed
from pglife._resume.values.models import Weights
from pglife._resume.values.objects import ObjectTable
from pglife._resume.values.timers import Timers
from pglife._text import one_line, shown

# Within these limits each field is an input of its own, so that a message can name it.
_DEEPEST_FIELD = 4
_MOST_FIELDS = 200
_MOST_NODES = 20_000  # After this many, every container is read in bulk.
_MOST_TEXTS = 5000
_DATA_PACKAGES = {"builtins", "collections", "types", "argparse", "torch", "numpy", "pandas"}
_LAST_NAME = re.compile(r"([A-Za-z_]\w*)(?:'\])?$")
_VARIABLE_NAME = re.compile(r"[A-Z][A-Z0-9_]+")
# Code that has one of these names may compute with the annotations of any function.
_READS_ANNOTATIONS = {
    "__annotations__",
    "get_annotations",
    "get_type_hints",
    "annotation",
    "return_annotation",
    # These are torch's own readers.
    "script",
    "custom_op",
    "infer_schema",
}
# These libraries read annotations only in the calls above. Any other may read them anywhere, as
# those for command lines and for validation do.
_KNOWN_LIBRARIES = {"torch", "numpy"}


class Inventory:
    """The inputs, objects and possible file names that some code reaches.

    Add code and values, call ``finish``, and then ``close``. The results are in ``inputs``,
    ``objects``, ``weights`` and ``named``.

    With ``only_data``, the objects of other libraries count only by their class. ``weight_writes``
    says what may have been done, unseen, to weights that look initial.
    """

    def __init__(
        self,
        ownership: Ownership,
        ignored: Ignored,
        contents: Contents,
        *,
        job_rank: int,
        counts_code: bool,
        only_data: bool = False,
        weight_writes: Callable[[], writes.WeightWrites] = writes.WeightWrites,
    ) -> None:
        self._ownership = ownership
        self._ignored = ignored
        self.contents = contents
        self._counts_code = counts_code
        self._only_data = only_data
        self.job_rank = job_rank
        self.inputs: Inputs = {}
        self.objects = ObjectTable(ownership, contents)
        self.weights = Weights(self.objects, contents, weight_writes)
        self.named: dict[str, Named] = {}  # the strings that may be paths of files
        self.ignored_paths: set[str] = set()
        self.deadlines: dict[str, object] = {}  # the moments that count as times, by their paths
        self.open_files: set[str] = set()  # the files that were open for writing
        self.regions: dict[types.CodeType, Region] = {}  # the part of each code that was read
        self.installed: installed.Installed | None = None  # A loop is given its stage's.
        self.assigned: list[Attribute] = []  # the attributes of libraries that the code assigns to
        self._labels = roots.Labels()
        # `_links` is a graph from each source to all that it has led to. A source is the path of
        # an input, a code object, or a code object with one use of a name or one place in it. The
        # root is "".
        self._links = collections.defaultdict[object, set[object]](set)
        self._source: object = ""  # the source that is being read
        # Each visited id has its digest, its source, and its value, so that the id is not reused.
        self._seen: dict[int, tuple[str, object, object]] = {}
        self._pending: collections.deque[Callable[[], None]] = collections.deque()
        self._reads_any_variable = False  # whether code reads os.environ by a computed name
        self._timers = Timers()
        self._packages: dict[str, Inputs] = {}  # what each top-level name has turned out to be
        self._code: list[tuple[Namespace, Region]] = []  # all that was read, callers first
        self._annotated: list[types.FunctionType | type] = []  # the user's own that were reached
        self._fields: dict[str, list[str]] = {}  # the strings by the last names in their paths
        self._launchers: dict[str, tuple[object, object]] = {}  # each copy's value and source
        # This has the source of each value that only its name shows to be a deadline.
        self._named_deadlines: dict[str, object] = {}

    # Filling the inventory

    def add_value(self, path: str, value: object) -> None:
        """Add a value, and all that it holds, under this path."""
        self._note(path, value, _DEEPEST_FIELD, is_direct=True)

    def add_code(self, namespace: Namespace, region: Region, live: Collection[str] | None) -> None:
        """Add a region of code, which ``finish`` will read.

        For code in a running frame, ``live`` are the variables that are live where the region
        begins. For a function that has yet to be called, it is None.
        """
        code = namespace.code
        self._links[self._source].add(code)
        self.regions[code] = region
        self._timers.add_code(namespace)
        self._pending.append(functools.partial(self._read_code, namespace, region, live))

    def add_function(self, function: types.FunctionType, arguments: Mapping[str, object]) -> None:
        """Add the whole code of a function, with those of its arguments that are known."""
        self._seen[id(function)] = function.__qualname__, self._source, function
        self._annotated.append(function)
        self.add_code(namespace_of(function, arguments), flow_of(function.__code__).whole, None)

    def finish(self) -> None:
        """Read all code that has been added, and all code that this leads to."""
        self._read_pending()
        self._guarded(self._add_installed)
        self._guarded(self._add_annotations)
        self._guarded(self._add_weights)
        self._guarded(self._add_built_paths)
        self._guarded(self._add_launchers_numbers)
        self._guarded(self._add_false_deadlines)
        self._guarded(self._stop_sampling_if_handed_out)
        self._source = ""
        if self._reads_any_variable:
            for name in sorted(self.named.keys() & os.environ.keys()):
                self._note_variable(name)

    def _read_pending(self) -> None:
        while self._pending:
            self._guarded(self._pending.popleft())

    def _add_installed(self) -> None:
        """Add the user's code that the stage may reach through a library."""
        self.installed = self.installed or installed.Installed(self._packages, self._ownership)
        found = dict(self.installed.code)
        while paths_to_add := [each for each in found if installed.may_run(each, self.regions)]:
            self._source = ""
            for path in paths_to_add:
                self.add_value(path, found.pop(path))
            self._read_pending()

    def _add_annotations(self) -> None:
        """Make inputs of the annotations, if the code or a library may read any."""
        is_read = any(_READS_ANNOTATIONS.intersection(code.co_names) for code in self.regions)
        libraries = {package for package, inputs in self._packages.items() if inputs}
        has_other_library = not libraries.issubset(_KNOWN_LIBRARIES)
        if not (self._counts_code and (is_read or has_other_library)):
            return
        for each in self._annotated:
            if not (found := annotations_of(each)):
                continue
            if isinstance(each, type):
                self._source = self._seen[id(each)][1]
                name = f"the definition of {self._labels.of_object(each, each.__name__)}"
            else:
                self._source = each.__code__
                name = self.code_name(each.__code__).replace("code", "signature", 1)
            self._add_input(name, Input(kinds.CODE, self.objects.digest(found)))

    def _add_weights(self) -> None:
        for name, each, source in self.weights.finish():
            self.inputs[name] = each
            self._links[source].add(name)

    def _add_built_paths(self) -> None:
        """Note the paths that the code may give to compiled code."""
        for lead in paths.PathFinder(self._ownership, self._fields).leads_in(self._code):
            text = os.path.expanduser(lead.text) if lead.text.startswith("~/") else lead.text
            if "://" in text or tools.is_secret(lead.label, None):
                continue
            self.named[text] = files.with_lead(self.named.get(text), lead)
            self._links[lead.code, lead.place].add(("text", text))

    def _add_launchers_numbers(self) -> None:
        """Make an input of each copy of a launcher's number with which the code computes."""
        used = ranks.computed_with(self.regions) if self._launchers else ()
        for path, (value, source) in self._launchers.items():
            if tools.name_of_launchers_number(path) in used:
                found = f"{kinds.LAUNCHERS} {hashed(value)[:16]}"
                self.inputs[path] = Input(kinds.VALUE, found, shown_value(path, value))
                self._links[source].add(path)

    def _add_false_deadlines(self) -> None:
        """Make inputs of numbers such as ``end_time``, if the code never tests a clock."""
        if not self._named_deadlines or Cues(tuple(self.regions), CLOCKS).comparisons:
            return
        for path, source in self._named_deadlines.items():
            value = self.deadlines.pop(path)
            found = hashed(digest_of_atom(value))[:16]
            self.inputs[path] = Input(kinds.VALUE, found, shown_value(path, value))
            self._links[source].add(path)

    def _stop_sampling_if_handed_out(self) -> None:
        """Mark whole values, not samples, if a map's code gives an array to a library."""
        if not self.contents.only_samples:
            return
        if any(writes.hands_out_array(*each, self._ownership) for each in self._code):
            self.contents.stop_sampling()
            for node in self.objects.nodes.values():
                node.reset()

    def _guarded(self, step: Callable[[], None]) -> None:
        """Run one step of the walk. If it raises, note an input that never counts as unchanged.

        The stage must run whatever it reaches, but no later run may trust an incomplete inventory.
        """
        try:
            step()
        except Exception as error:
            text = f"something whose reading raised {shown(error)}"
            self.inputs["the stage"] = Input(kinds.CODE, kinds.UNREADABLE, text)
            self._links[""].add("the stage")

    def close(self) -> None:
        """Drop the references to the user's values."""
        self._seen.clear()
        self._code.clear()
        self._annotated.clear()
        self._labels = roots.Labels(self._labels)
        self.weights.close()

    # Code

    def _read_code(
        self, namespace: Namespace, region: Region, live: Collection[str] | None
    ) -> None:
        """Note a region's digest, its imports and its strings, and add the values that it names."""
        code = namespace.code
        self._source = code
        self._code.append((namespace, region))
        uses = uses_in(flow_of(code), region)
        self._note_code(code, flow_of(code).digest(region))
        package = namespace.globals.get("__package__") or ""
        for name, imported in imported_code(uses.imports, package, set()):
            self._note_code(imported, flow_of(imported).digest(flow_of(imported).whole), name)
        for module, level, _ in uses.imports:
            self._note_package("" if level else module)
        if {"parse_args", "parse_known_args"} & set(code.co_names):
            self.add_value("sys.argv", sys.argv[1:])
        for text in uses.texts:
            self._source = code, text
            self._note_text("", text, is_direct=True)
        found = roots.reached_by(namespace, uses, live, self._ownership, self._labels)
        for root in found:
            if root.role is roots.Role.PASSED:
                self._timers.add_object(root.value)
        for root in found:
            self._source = code, root.use
            self._add_root(root, uses.texts)

    def _add_root(self, root: roots.Root, texts: Iterable[str]) -> None:
        """Add what the code names, as an input or only as an object, depending on its role."""
        if root.role is roots.Role.LIBRARY:
            self._note_package(root.path)
        elif root.role is roots.Role.ENVIRONMENT:
            if root.path:
                self._note_variable(root.path)
            else:  # The name is computed, so any string in the code may be it.
                self._reads_any_variable = True
                for name in filter(_VARIABLE_NAME.fullmatch, texts):
                    self._note_variable(name)
        elif self._ignored.covers(root.path) or root.role is roots.Role.READ:
            self.add_value(root.path, root.value)
        elif root.role is roots.Role.REBOUND:
            self.objects.add_binding(root.path, root.value)
            if isinstance(root.value, Attribute):
                self.assigned.append(root.value)
        elif root.role is roots.Role.ASSIGNED:
            self.objects.add_assigned(root.path, root.value, self._ignored)
        else:
            self.objects.know(root.path, root.value)

    def code_name(self, code: types.CodeType, name: str = "") -> str:
        """Return the name of the input that stands for this code."""
        plain = name or getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
        return f"the code of {self._labels.of_code(code, plain.replace('<module>', 'the script'))}"

    def _note_code(self, code: types.CodeType, code_digest: str, name: str = "") -> None:
        if self._counts_code:
            self._add_input(self.code_name(code, name), Input(kinds.CODE, code_digest))

    def _note_package(self, module: object) -> None:
        """Make an input of the installed package that has this module, if there is one."""
        package = package_of(module)
        if package == self._ownership.package:  # Its code is read, as the user's own.
            return
        if package not in self._packages:
            self._packages[package] = packages.inputs_of(package, counts_code=self._counts_code)
        for name, each in self._packages[package].items():
            self._add_input(name, each)

    def _add_input(self, name: str, value: Input) -> None:
        """Note an input to which the present source has led."""
        self.inputs[name] = value
        self._links[self._source].add(name)

    def _note_variable(self, variable: str) -> None:
        """Make a variable of the environment an input, unless it is the launcher's or ignored."""
        if not (tools.is_launchers_variable(variable) or self._ignored.covers(variable)):
            value = os.environ.get(variable)
            noted = Input(kinds.ENVIRONMENT, hashed(variable, digest_of_atom(value)))
            self._add_input(f"the environment variable {variable}", noted)
            self.objects.add_binding(f"os.environ[{variable!r}]", Global(os.environ, variable))
            self._note_text(variable, value or "", is_secret=True)

    # Values

    def _note(self, path: str, value: object, depth: int, *, is_direct: bool = False) -> str:
        """Make the value an input of its own, and return the digest of all of it.

        Its fields become inputs too, down to ``depth`` levels. ``is_direct`` means that the code
        itself names the value.
        """
        if self._ignored.covers(path):
            return self._pass_over(path, value)
        outer = self._source
        self._source = path
        self._links[outer].add(path)
        whole = self._visit(path, value, depth, is_direct=is_direct)
        self._source = outer
        if path not in self.inputs:
            found = whole if whole == kinds.LAUNCHERS else hashed(whole)[:16]
            self.inputs[path] = Input(kinds.VALUE, found, shown_value(path, value))
        return whole

    def _pass_over(self, path: str, value: Any) -> str:
        """Note a value that ``ignore`` names, and return the digest that stands for it."""
        self.objects.know(path, value)
        if isinstance(value, str | os.PathLike) and type(value).__module__.startswith(
            ("builtins", "pathlib")
        ):
            self.ignored_paths.add(os.path.abspath(value))
        return "ignored"

    def _visit(self, path: str, value: Any, depth: int, *, is_direct: bool = False) -> str:
        """Walk the value, unless it has been seen, and return its digest."""
        if self._is_deadline(path, value):
            self.deadlines[path] = value
            if not (deadlines.is_deadline(value) or self._timers.is_deadline(value)):
                self._named_deadlines[path] = self._source
            return "a time"
        if type(value) in ATOMS or stamps.is_clock_reading(value):
            if type(value) is str:
                self._note_text(path, value, is_direct=is_direct)
            if tools.is_launchers_value(path, value, self.job_rank):
                if tools.name_of_launchers_number(path):
                    self._launchers[path] = value, self._source
                return kinds.LAUNCHERS
            return "a time" if value in self._timers else digest_of_atom(value)
        if id(value) in self._seen:
            found, source, _ = self._seen[id(value)]
            if source != self._source:
                self._links[self._source].add(source)
            return found
        if issubclass(type(value), type) and self._ownership.has_class(value) and not is_direct:
            label = self._labels.of_object(value, value.__name__)
            self._note(label, value, 1, is_direct=True)
            return label
        self._seen[id(value)] = "itself", self._source, value  # A cycle finds this digest.
        try:
            longest = anatomy.LONG if len(self.objects.nodes) < _MOST_NODES else 0
            parts = anatomy.parts_of(value, self._ownership, longest)
            if parts.form in (Form.ATTRIBUTES, Form.WHOLE, Form.MODULE):
                self._timers.add_object(value)
            if parts.form is not Form.TOOL:
                self._note_package(_module_of(value))
            found = self._digest(path, value, parts, depth)
            if anatomy.is_cached_function(value):
                self._note_cache(path, value)
            if parts.path:
                self._note_file(path, value, parts, is_direct=is_direct)
        except Exception:
            found = self._note_unreadable(value)
        self._seen[id(value)] = found, self._source, value
        return found

    def _is_deadline(self, path: str, value: object) -> bool:
        """Return whether the value is a deadline, and so no input.

        One from before a stage whose time is its budget is an input, since it holds that budget.
        """
        if not (deadlines.is_deadline(value, path) or self._timers.is_deadline(value)):
            return False
        is_reading = stamps.is_clock_reading(value) or value in self._timers
        return not is_reading and (self._only_data or not self._ignored.covers("time"))

    def _note_file(self, path: str, value: Any, parts: Parts, *, is_direct: bool) -> None:
        """Note the file or folder that a value stands for, and whether it is open for writing."""
        self._note_text(path, parts.path, is_direct=is_direct)
        if parts.form is Form.TOOL:
            self.open_files.add(os.path.abspath(parts.path))
            self.objects.add_tool(path, anatomy.file_behind(value))

    def _note_cache(self, path: str, function: Any) -> None:
        """Make inputs of the results that an ``lru_cache`` of the user's holds.

        A result from before the stage stands for all that the function has read to make it.
        """
        if not anatomy.is_own(function.__wrapped__, self._ownership):
            return
        results = {self.objects.digest(key): each for key, each in anatomy.cached_by(function)}
        keys = sorted(results)
        if len(keys) > _MOST_FIELDS:
            self._note(f"{path}{kinds.CACHED}[{hashed(keys)[:8]}]", [results[e] for e in keys], 0)
            return
        for key in keys:
            self._note(f"{path}{kinds.CACHED}[{hashed(key)[:8]}]", results[key], 1)

    def _note_unreadable(self, value: object) -> str:
        if not self._only_data and isinstance(self._source, str):
            kind = f"an object of the class {one_line(anatomy.name_of(type(value)))}"
            self.inputs[self._source] = Input(kinds.VALUE, kinds.UNREADABLE, kind)
        return kinds.UNREADABLE

    def _digest(self, path: str, value: Any, parts: Parts, depth: int) -> str:
        """Add the value's nodes, visit its children, and return the digest of all of it."""
        is_opaque = self._only_data and self._is_foreign(value, parts)
        has_fields = parts.has_fields and depth > 0 and len(parts.children) <= _MOST_FIELDS
        content = self._content(path, value, parts)
        children = []  # These count as part of the value's own input.
        fields = []  # These are inputs of their own.
        with self.objects.adding(path, value, parts, self._ignored):
            for suffix, child in parts.children:
                if has_fields and not is_opaque and not suffix.startswith(".__"):
                    fields.append((suffix, self._note(path + suffix, child, depth - 1)))
                elif self._ignored.covers(path + suffix):
                    self._pass_over(path + suffix, child)
                else:
                    children.append((suffix, self._visit(path + suffix, child, 0)))
        if is_opaque:
            return anatomy.name_of(type(value))
        if fields and path not in self.inputs:
            own = digest.combined(parts, content, children)
            self.inputs[path] = Input(kinds.VALUE, own[:16])
        if issubclass(type(value), type) and parts.form is Form.ATTRIBUTES:
            self._annotated.append(value)
            return self._labels.of_object(value, value.__name__)
        return digest.combined(parts, content, children + fields)

    def _is_foreign(self, value: object, parts: Parts) -> bool:
        """Return whether the value is a library's object that may not be plain data."""
        if parts.form not in (Form.ATTRIBUTES, Form.WHOLE) or issubclass(type(value), type):
            return False
        kind = type(value)
        return not (
            package_of(kind.__module__) in _DATA_PACKAGES or self._ownership.has_class(kind)
        )

    def _content(self, path: str, value: Any, parts: Parts) -> object:
        """Return what counts of the value beside its children, such as an array's bytes."""
        if parts.form is Form.FUNCTION:
            self.add_function(value, {})
            return value.__name__
        if parts.form is Form.MODULE:
            self.weights.add_module(path, value, self._source)
            return None
        if parts.form is Form.TENSOR:
            return self.weights.add_tensor(path, value, self._source)
        if parts.form is Form.BULK:
            for text in _texts_in(digest.sample_of(value)):
                self._note_text(path, text)
        code: list[Any] = []
        found = Digester(self._ownership, self.contents, on_code=code.append).content(value, parts)
        if parts.form is Form.BULK:
            code = self.contents.code_in(value, code)
        for each in code:
            self._visit(f"{path}.{each.__name__}", each, 0)
        return found

    def _note_text(
        self, path: str, text: str, *, is_direct: bool = False, is_secret: bool = False
    ) -> None:
        """Note a string that may be the path of a file, and any stamp of this run in it."""
        if not 0 < len(text) < 1000 or not text.isprintable() or len(self.named) >= _MOST_TEXTS:
            return
        is_secret = is_secret or tools.is_secret(path, None)
        plain = stamps.without_stamps(text)
        if plain != text and (os.path.exists(text) or not is_secret):
            stamp = Input(kinds.STAMP, "", files.name_of(text))
            self._add_input(f"the stamp {hashed(plain)}", stamp)
        if text.startswith("~/"):
            text = os.path.expanduser(text)
        if not is_secret and (last := _LAST_NAME.search(path)):
            self._fields.setdefault(last[1], []).append(text)
        self.named.setdefault(text, Named(path, is_direct and not is_secret))
        self._links[self._source].add(("text", text))

    # Using the inventory

    def reached_within(self, regions: Mapping[types.CodeType, Region]) -> set[object]:
        """Return the inputs and strings that are reached if only these regions of code run."""
        found: set[object] = set()
        pending: list[object] = [""]
        uses = collections.defaultdict[object, list[object]](list)
        for source in list(self._links):
            if isinstance(source, tuple) and isinstance(source[0], types.CodeType):
                uses[source[0]].append(source)
        while pending:
            source = pending.pop()
            if source in found:
                continue
            found.add(source)
            pending += self._links.get(source, ())
            if isinstance(source, types.CodeType) and source in regions:
                part = uses_in(flow_of(source), regions[source])
                pending += [(source, each) for each in (None, *part.reads, *part.texts)]
                pending += [(source, place) for place in regions[source]]
            else:
                pending += uses.get(source, ())
        return found

    def noted(self, inputs: Inputs, changed: Collection[str], carried: Collection[int]) -> Inputs:
        """Return these inputs as a record notes them, given the paths of what has changed.

        An input that has changed is flagged as state. Weights retain their loose digest, which lets
        another random start stand in for them, only if the record replaces them or if their model's
        id is in ``carried``.
        """
        changed = {each.removesuffix(".__dict__") for each in changed}
        above = {path for each in changed for path in _prefixes(each)}
        found = {}
        for name, each in inputs.items():
            node = self.weights.nodes.get(name)
            path = name.removeprefix("the weights of ")
            is_state = path in above or not changed.isdisjoint(_prefixes(path))
            if node:
                is_state = node.has_changed()
            is_loose = is_state or (node is not None and id(node.value) in carried)
            found[name] = attrs.evolve(
                each, is_state=is_state, loose=each.loose if is_loose else ""
            )
        return found


def _module_of(value: Any) -> object:
    """Return the name of the module that has a value's code. This runs none of the user's."""
    kind = type(value)
    if issubclass(kind, types.ModuleType):
        return object.__getattribute__(value, "__dict__").get("__name__")
    if kind is types.FunctionType:  # A decorator copies `__module__` from what it wraps.
        return value.__globals__.get("__name__")
    if kind is types.BuiltinFunctionType:
        return value.__module__
    return vars(value if issubclass(kind, type) else kind).get("__module__")


def _prefixes(path: str) -> Iterator[str]:
    """Yield the path of each value that holds this one, and then the path itself."""
    yield from (path[: each.start()] for each in re.finditer(r"[.\[<{]", path))
    yield path


def _texts_in(rows: list[Any]) -> Iterator[str]:
    """Yield the strings and paths among some rows of a long container, or their first fields."""
    for row in rows:
        if type(row) is dict:
            fields = list(row.values())
        elif type(row) in (list, tuple):
            fields = list(row)
        else:
            fields = [row]
        for each in fields[:8]:
            if type(each) is str or type(each).__module__.startswith("pathlib"):
                yield str(each)


def shown_value(path: str, value: Any) -> str:
    """Return the value's text for a message if it is short, plain and no secret, and else ""."""
    parts = value if type(value) in (list, tuple) and len(value) <= 8 else [value]
    if not all(_may_be_shown(path, each) for each in parts) or path.startswith("sys.argv"):
        return ""
    text = repr(value)
    return one_line(text) if len(text) <= 80 else ""


def _may_be_shown(path: str, value: Any) -> bool:
    kind = type(value)
    if not (kind in ATOMS or kind is torch.dtype or kind.__module__.startswith("pathlib")):
        return False
    if kind in (str, bytes) and len(value) > 80:
        return False
    if kind is int and abs(value) > 2**64:
        return False
    return not tools.is_secret(path, value)
