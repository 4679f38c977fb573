"""A survey of all that some code can reach. It finds the code's inputs, and what it may change.

Each value is known by a *path*, such as ``args.lr``, which is the same in every run.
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

from pglife._resume.inputs import files, kinds
from pglife._resume.inputs.files import Named
from pglife._resume.inputs.kinds import Ignored, Input, Inputs
from pglife._resume.reach import roots
from pglife._resume.reach.attributes import Namespace, namespace_of
from pglife._resume.reach.flow import Region, flow_of
from pglife._resume.reach.ownership import Ownership, imported_code, package_of
from pglife._resume.reach.uses import uses_in
from pglife._resume.reach.variables import Global
from pglife._resume.values import anatomy, digest, stamps, tools
from pglife._resume.values.anatomy import ATOMS, Form, Parts
from pglife._resume.values.contents import Contents
from pglife._resume.values.digest import Digester, digest_of_atom, hashed
from pglife._resume.values.models import Weights
from pglife._resume.values.objects import Registry
from pglife._resume.values.timers import Timers
from pglife._text import one_line, shown

_DEEPEST_FIELD, _MOST_FIELDS = 4, 200  # Within these, a message can name the field that differs.
_MOST_NODES = 20_000  # After this many, every container is read in bulk.
_MOST_TEXTS = 5000
_DATA_PACKAGES = {"builtins", "collections", "types", "argparse", "torch", "numpy", "pandas"}
_VARIABLE_NAME = re.compile(r"[A-Z][A-Z0-9_]+")


class Inventory:
    """With ``only_data``, the objects of other libraries count only by their class.

    ``may_be_written`` says whether weights that look initial may have been changed unseen.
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
        may_be_written: Callable[[], bool] = bool,
    ) -> None:
        self._ownership = ownership
        self._ignored = ignored
        self.contents = contents
        self._counts_code = counts_code
        self._only_data = only_data
        self.job_rank = job_rank
        self.inputs: Inputs = {}
        self.objects = Registry(ownership, contents)
        self.weights = Weights(self.objects, contents, may_be_written)
        self.named: dict[str, Named] = {}
        self.ignored_paths: set[str] = set()
        self.open_files: set[str] = set()  # These were open for writing.
        self.regions: dict[types.CodeType, Region] = {}
        self._labels = roots.Labels()
        # What led to each input: another input, a piece of code, or one use of a name in it.
        self._links = collections.defaultdict[object, set[object]](set)
        self._source: object = ""
        self._seen: dict[int, tuple[str, object, object]] = {}  # A digest, a source, the value.
        self._pending: collections.deque[Callable[[], None]] = collections.deque()
        self._reads_any_variable = False
        self._timers = Timers()

    # What to survey

    def add_value(self, path: str, value: object) -> None:
        self._note(path, value, _DEEPEST_FIELD, is_direct=True)

    def add_code(self, namespace: Namespace, region: Region, live: Collection[str] | None) -> None:
        """Give the variables that are ``live`` where the region begins, if it is in a frame."""
        code = namespace.code
        self._links[self._source].add(code)
        self.regions[code] = region
        self._timers.add_code(namespace)
        self._pending.append(functools.partial(self._read_code, namespace, region, live))

    def add_function(self, function: types.FunctionType, arguments: Mapping[str, object]) -> None:
        self._seen[id(function)] = function.__qualname__, self._source, function
        self.add_code(namespace_of(function, arguments), flow_of(function.__code__).whole, None)

    def finish(self) -> None:
        while self._pending:
            self._guarded(self._pending.popleft())
        self._guarded(self._add_weights)
        self._source = ""
        if self._reads_any_variable:
            for name in sorted(self.named.keys() & os.environ.keys()):
                self._note_variable(name)

    def _add_weights(self) -> None:
        for name, each, source in self.weights.finish():
            self.inputs[name] = each
            self._links[source].add(name)

    def _guarded(self, step: Callable[[], None]) -> None:
        """The stage runs whatever it reaches, but no later run trusts what was not all seen."""
        try:
            step()
        except Exception as error:
            text = f"something whose reading raised {shown(error)}"
            self.inputs["the stage"] = Input(kinds.CODE, kinds.UNREADABLE, text)
            self._links[""].add("the stage")

    def close(self) -> None:
        """Let go of the user's values."""
        self._seen.clear()
        self._labels = roots.Labels(self._labels)
        self.weights.close()

    # Code

    def _read_code(
        self, namespace: Namespace, region: Region, live: Collection[str] | None
    ) -> None:
        code = self._source = namespace.code
        uses = uses_in(flow_of(code), region)
        self._note_code(code, flow_of(code).digest(region))
        package = namespace.globals.get("__package__") or ""
        for name, imported in imported_code(uses.imports, package, set()):
            self._note_code(imported, flow_of(imported).digest(flow_of(imported).whole), name)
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
        if root.role is roots.Role.ENVIRONMENT:
            self._reads_any_variable |= not root.path
            for name in [root.path] if root.path else filter(_VARIABLE_NAME.fullmatch, texts):
                self._note_variable(name)
        elif self._ignored.covers(root.path) or root.role is roots.Role.READ:
            self.add_value(root.path, root.value)
        elif root.role is roots.Role.REBOUND:
            self.objects.add_binding(root.path, root.value)
        elif root.role is roots.Role.ASSIGNED:
            self.objects.add_assigned(root.path, root.value, self._ignored)
        else:
            self.objects.know(root.path, root.value)

    def code_name(self, code: types.CodeType, name: str = "") -> str:
        plain = name or getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
        return f"the code of {self._labels.of_code(code, plain.replace('<module>', 'the script'))}"

    def _note_code(self, code: types.CodeType, found: str, name: str = "") -> None:
        if self._counts_code:
            self.inputs[name := self.code_name(code, name)] = Input(kinds.CODE, found)
            self._links[self._source].add(name)

    def _note_variable(self, variable: str) -> None:
        if not (tools.is_launchers_variable(variable) or self._ignored.covers(variable)):
            name, value = f"the environment variable {variable}", os.environ.get(variable)
            self.inputs[name] = Input(kinds.ENVIRONMENT, hashed(variable, digest_of_atom(value)))
            self._links[self._source].add(name)
            self.objects.add_binding(f"os.environ[{variable!r}]", Global(os.environ, variable))
            self._note_text(variable, value or "", is_secret=True)

    # Values

    def _note(self, path: str, value: object, depth: int, *, is_direct: bool = False) -> str:
        """Make the value an input of its own. Return the digest of all of it."""
        if self._ignored.covers(path):
            return self._pass_over(path, value)
        outer, self._source = self._source, path
        self._links[outer].add(path)
        whole = self._visit(path, value, depth, is_direct=is_direct)
        self._source = outer
        if path not in self.inputs:
            found = whole if whole == kinds.LAUNCHERS else hashed(whole)[:16]
            self.inputs[path] = Input(kinds.VALUE, found, _shown(path, value))
        return whole

    def _pass_over(self, path: str, value: Any) -> str:
        self.objects.know(path, value)
        if isinstance(value, str | os.PathLike) and type(value).__module__.startswith(
            ("builtins", "pathlib")
        ):
            self.ignored_paths.add(os.path.abspath(value))
        return "ignored"

    def _visit(self, path: str, value: Any, depth: int, *, is_direct: bool = False) -> str:
        if type(value) in ATOMS or stamps.is_clock_reading(value):
            if type(value) is str:
                self._note_text(path, value, is_direct=is_direct)
            if tools.is_launchers_value(path, value, self.job_rank):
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
        self._seen[id(value)] = "itself", self._source, value
        try:
            longest = anatomy.LONG if len(self.objects.nodes) < _MOST_NODES else 0
            parts = anatomy.parts_of(value, self._ownership, longest)
            if parts.form in (Form.ATTRIBUTES, Form.WHOLE, Form.MODULE):
                self._timers.add_object(value)
            found = self._digest(path, value, parts, depth)
            if anatomy.is_cached_function(value):
                self._note_cache(path, value)
            if parts.path:
                self._note_text(path, parts.path, is_direct=is_direct)
            if parts.path and parts.form is Form.TOOL:
                self.open_files.add(os.path.abspath(parts.path))
                self.objects.add_tool(path, anatomy.file_behind(value))
        except Exception:
            found = self._note_unreadable(value)
        self._seen[id(value)] = found, self._source, value
        return found

    def _note_cache(self, path: str, function: Any) -> None:
        """A result from before the stage stands for all that the function has read to make it."""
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
        is_opaque = self._only_data and self._is_foreign(value, parts)
        has_fields = parts.has_fields and depth > 0 and len(parts.children) <= _MOST_FIELDS
        content = self._content(path, value, parts)
        children, fields = [], []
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
            return self._labels.of_object(value, value.__name__)
        return digest.combined(parts, content, children + fields)

    def _is_foreign(self, value: object, parts: Parts) -> bool:
        if parts.form not in (Form.ATTRIBUTES, Form.WHOLE) or issubclass(type(value), type):
            return False
        kind = type(value)
        return not (
            package_of(kind.__module__) in _DATA_PACKAGES or self._ownership.has_class(kind)
        )

    def _content(self, path: str, value: Any, parts: Parts) -> object:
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
        for each in self.contents.code_in(value, code) if parts.form is Form.BULK else code:
            self._visit(f"{path}.{each.__name__}", each, 0)
        return found

    def _note_text(
        self, path: str, text: str, *, is_direct: bool = False, is_secret: bool = False
    ) -> None:
        if not 0 < len(text) < 1000 or not text.isprintable() or len(self.named) >= _MOST_TEXTS:
            return
        is_secret = is_secret or tools.is_secret(path, None)
        if (plain := stamps.without_stamps(text)) != text and (
            os.path.exists(text) or not is_secret
        ):
            self.inputs[name := f"the stamp {hashed(plain)}"] = Input(
                kinds.STAMP, "", files.name_of(text)
            )
            self._links[self._source].add(name)
        text = os.path.expanduser(text) if text.startswith("~/") else text
        self.named.setdefault(text, Named(path, is_direct and not is_secret))
        self._links[self._source].add(("text", text))

    # What follows from it

    def reached_within(self, regions: Mapping[types.CodeType, Region]) -> set[object]:
        """Return the inputs and texts that are reached if of this code only these parts run."""
        found: set[object] = set()
        pending: list[object] = [""]
        uses = collections.defaultdict[object, list[object]](list)
        for source in list(self._links):
            if isinstance(source, tuple) and isinstance(source[0], types.CodeType):
                uses[source[0]].append(source)
        while pending:
            if (source := pending.pop()) in found:
                continue
            found.add(source)
            pending += self._links.get(source, ())
            if isinstance(source, types.CodeType) and source in regions:
                part = uses_in(flow_of(source), regions[source])
                pending += [(source, each) for each in (None, *part.reads, *part.texts)]
            else:
                pending += uses.get(source, ())
        return found

    def noted(self, inputs: Inputs, changed: Collection[str], carried: Collection[int]) -> Inputs:
        """Return these inputs as a record notes them, given the paths of what has changed.

        Another random start can stand in only for weights that the record replaces, or ``carried``.
        """
        changed = {each.removesuffix(".__dict__") for each in changed}
        above = {path for each in changed for path in _prefixes(each)}
        found = {}
        for name, each in inputs.items():
            node, path = self.weights.nodes.get(name), name.removeprefix("the weights of ")
            is_state = path in above or not changed.isdisjoint(_prefixes(path))
            if node:
                is_state = node.has_changed()
            is_loose = is_state or (node is not None and id(node.value) in carried)
            found[name] = attrs.evolve(
                each, is_state=is_state, loose=each.loose if is_loose else ""
            )
        return found


def _prefixes(path: str) -> Iterator[str]:
    yield from (path[: each.start()] for each in re.finditer(r"[.\[<{]", path))
    yield path


def _texts_in(rows: list[Any]) -> Iterator[str]:
    for row in rows:
        inner = row.values() if type(row) is dict else row if type(row) in (list, tuple) else [row]
        for each in list(inner)[:8]:
            if type(each) is str or type(each).__module__.startswith("pathlib"):
                yield str(each)


def _shown(path: str, value: Any) -> str:
    """Return an empty text unless the value is short, plain and no secret."""
    parts = value if type(value) in (list, tuple) and len(value) <= 8 else [value]
    is_plain = all(
        (
            type(each) in ATOMS
            or type(each) is torch.dtype
            or type(each).__module__.startswith("pathlib")
        )
        and not (type(each) in (str, bytes) and len(each) > 80)
        and not (type(each) is int and abs(each) > 2**64)
        and not tools.is_secret(path, each)
        for each in parts
    )
    text = repr(value) if is_plain and not path.startswith("sys.argv") else ""
    return one_line(text) if len(text) <= 80 else ""
