"""The installed version of pglife, for ``--version``, for ``doctor`` and for reports."""

import importlib.metadata


def version() -> str:
    try:
        return importlib.metadata.version("pglife")
    except importlib.metadata.PackageNotFoundError:
        return "unknown (not installed)"
