"""The version that is installed."""

import importlib.metadata


def version() -> str:
    try:
        return importlib.metadata.version("pglife")
    except importlib.metadata.PackageNotFoundError:
        return "unknown (not installed)"
