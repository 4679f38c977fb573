"""The evidence of each mistake as JSON, which outlives new fields since it omits defaults."""

import enum
import json
from collections.abc import Mapping

import attrs

from pglife import _policy
from pglife._diagnostics import calls, clues, diagnosis, rank_snapshot
from pglife._diagnostics.rules import evidence
from tests.support.jobs import ROOT

FOLDER = ROOT / "tests/stored/mistakes"
_MODULES = calls, clues, diagnosis, evidence, rank_snapshot, _policy
_CLASSES = {name: value for module in _MODULES for name, value in vars(module).items()}
_LEFT_OUT = "stack", "pace", "progress", "answers", "still", "mark", "age", "detail"


def _plain(value):
    if isinstance(value, enum.Enum):
        return {"is": type(value).__name__, "member": value.name}
    if attrs.has(type(value)):
        fields = {each: getattr(value, each.name) for each in attrs.fields(type(value))}
        kept = {k.name: v for k, v in fields.items() if v != k.default and k.name not in _LEFT_OUT}
        return {"is": type(value).__name__, **{name: _plain(each) for name, each in kept.items()}}
    if isinstance(value, Mapping):
        return {"is": "dict", "items": [[key, _plain(each)] for key, each in value.items()]}
    return list(map(_plain, value)) if isinstance(value, (list, tuple)) else value


def _built(value):
    if isinstance(value, list):
        return tuple(map(_built, value))
    if not isinstance(value, dict):
        return value
    kind = value.pop("is")
    fields = {name: _built(each) for name, each in value.items()}
    if kind == "dict":
        return dict(fields["items"])
    return _CLASSES[kind][fields["member"]] if "member" in fields else _CLASSES[kind](**fields)


def write(name, case):
    (FOLDER / f"{name}.json").write_text(json.dumps(_plain(case), separators=(",", ":")) + "\n")


def read(name):
    return _built(json.loads((FOLDER / f"{name}.json").read_text()))
