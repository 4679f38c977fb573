"""The installed version of pglife, which ``--version`` prints and ``doctor`` compares."""

import importlib.metadata


def version() -> str:
    try:
        return importlib.metadata.version("pglife")
    except importlib.metadata.PackageNotFoundError:
        return "unknown (not installed)"
