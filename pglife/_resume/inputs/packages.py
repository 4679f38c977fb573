"""The installed packages that a stage's code names, as its inputs.

A package from a local path or a repository counts by content, since its version often stays the
same. Of one from an index only the version is noted, so that an upgrade costs no record.

All this is read once in a process, as the package's code is.
"""

import contextlib
import functools
import itertools
import json
import re
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from pglife._diagnostics import places
from pglife._resume.inputs import kinds
from pglife._resume.inputs.kinds import Input, Inputs
from pglife._resume.reach.ownership import is_library
from pglife._resume.records import digest_of

PREFIX = "the package "  # This begins the name of each such input.
_MOST_FILES = 1000  # of a package that no installer has listed


def inputs_of(package: str, *, counts_code: bool) -> Inputs:
    """Return the input for a top-level package, or nothing if that is not an installed one."""
    if not is_library(package):
        return {}
    places_of_package = _places_of(package)
    if not places_of_package:
        return {}
    content, version = _described(package, places_of_package)
    # A build of torch from source is no part of the user's code.
    if content and counts_code and package != "torch":
        return {PREFIX + package: Input(kinds.PACKAGE, content, version)}
    return {PREFIX + package: Input(kinds.VERSION, version, version)}


def other_versions(saved: Inputs, now: Inputs) -> list[str]:
    """Return a phrase for each package whose noted version is not the one that is installed."""
    return [
        f"{name.removeprefix(PREFIX)} was {then.shown}, and is now {now[name].shown}"
        for name, then in sorted(saved.items())
        if then.kind in kinds.PACKAGES and name in now and then.shown != now[name].shown
    ]


def _places_of(package: str) -> tuple[Path, ...]:
    """Return the installed folders of a package, or its one file, without importing it."""
    module = sys.modules.get(package)
    spec = getattr(module, "__dict__", {}).get("__spec__") or PathFinder.find_spec(package)
    found = (spec.submodule_search_locations or [spec.origin]) if spec else ()
    # Transformers lists its folder as a `Path`, where Python itself has a string.
    return tuple(Path(each) for each in found if each and not places.is_own(str(each)))


@functools.cache
def _described(package: str, paths: tuple[Path, ...]) -> tuple[str, str]:
    """Return a digest of a package's content, which is empty for an index's, and its version."""
    owners = [each for path in paths for each in _distributions_of(package, path.parent)]
    if not owners:  # Somebody has copied it there.
        sources = (each for path in paths for each in (path, *sorted(path.rglob("*.py"))))
        return digest_of(*map(_text_of, itertools.islice(sources, _MOST_FILES))), ""
    local = _with_local_requirements([each for each in owners if _is_local(each)])
    content = digest_of(*map(_listed_hashes, local)) if local else ""
    return content, ", ".join(map(_version_of, owners))


def _text_of(path: Path) -> str:
    """Return a file's text, or an empty string if it cannot be read."""
    try:
        return path.read_text("utf-8", "replace")
    except OSError:
        return ""


def _normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


@functools.cache
def _distributions_in(folder: Path) -> dict[str, Path]:
    """Return the metadata of each distribution in a ``site-packages``, by its name.

    ``importlib.metadata`` would take a second to tell which of them has a package.
    """
    found = {}
    with contextlib.suppress(OSError):
        for each in sorted(folder.iterdir()):
            if each.suffix in (".dist-info", ".egg-info"):
                found[_normalised(each.stem.partition("-")[0])] = each
    return found


def _distributions_of(package: str, folder: Path) -> list[Path]:
    """Return the metadata of the distributions that have installed a package in this folder."""
    distributions = _distributions_in(folder)
    if _normalised(package) in distributions:
        return [distributions[_normalised(package)]]
    return [each for each in distributions.values() if package in _packages_in(each)]


@functools.cache
def _packages_in(metadata: Path) -> frozenset[str]:
    """Return the top-level names that a distribution has installed."""
    listing = _text_of(metadata / "top_level.txt") or _text_of(metadata / "RECORD")
    return frozenset(re.findall(r"(?m)^\w+", listing))


def _fields_of(metadata: Path, name: str) -> Iterator[str]:
    """Yield each value of a field in a distribution's metadata."""
    text = _text_of(metadata / "METADATA") or _text_of(metadata / "PKG-INFO") or _text_of(metadata)
    yield from re.findall(rf"(?m)^{name}: *(\S+)", text.partition("\n\n")[0])


def _version_of(metadata: Path) -> str:
    return next(_fields_of(metadata, "Version"), "")


def _is_local(metadata: Path) -> bool:
    """Return whether a distribution was installed from a local path or from a repository."""
    if _text_of(metadata / "INSTALLER").strip() == "conda":  # It notes where it was built.
        return False
    try:
        origin = json.loads(_text_of(metadata / "direct_url.json"))
        return "vcs_info" in origin or origin["url"].startswith("file:")
    except (ValueError, TypeError, KeyError, AttributeError):
        return False


def _with_local_requirements(distributions: list[Path]) -> list[Path]:
    """Return these distributions, and the local ones that they require in turn."""
    found = list(distributions)
    for metadata in found:  # The list grows meanwhile.
        for requirement in _fields_of(metadata, "Requires-Dist"):
            name = _normalised(re.split(r"[^\w.-]", requirement)[0])
            other = _distributions_in(metadata.parent).get(name)
            is_new = other not in found and name not in ("torch", "pglife")
            if other and is_new and _is_local(other):
                found.append(other)
    return found


def _listed_hashes(metadata: Path) -> list[str]:
    """Return the installer's row for each file, which has its hash.

    Left out are the files that differ between two installs of the same source: the metadata,
    compiled bytecode, and scripts.
    """
    rows = _text_of(metadata / "RECORD").splitlines()
    return sorted(
        row
        for row in rows
        if not row.startswith((f"{metadata.name}/", "../", "bin/")) and ".pyc," not in row
    )
