"""Reads SLURM's node lists without expanding them."""

import re

_RANGE = r"\d+(?:-\d+)?"
_HOST = re.compile(rf"(?:[\w.:-]|\[{_RANGE}(?:,{_RANGE})*\])+", re.ASCII)
_BRACKET = re.compile(r"\[(\d+)[^\]]*\]")


def _patterns(nodelist: str) -> list[str]:
    """Split a node list into its patterns, such as ``n[01-04]``."""
    patterns = _HOST.findall(nodelist)
    if not patterns or _HOST.sub("", nodelist).strip(", \t"):
        raise ValueError("is not a SLURM node list")
    return patterns


def first_host(nodelist: str) -> str:
    """Return the first host as listed, with its zeros: ``rack1-n01`` of ``rack[1-2]-n[01-04]``."""
    return _BRACKET.sub(r"\1", _patterns(nodelist)[0])


def is_one_host(nodelist: str) -> bool:
    first, *others = _patterns(nodelist)
    return not others and not re.search(r"\[\d+[,-]", first)
