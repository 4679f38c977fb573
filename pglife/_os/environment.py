"""Sets environment variables only for the moment at which torch reads them."""

import contextlib
import os
from collections.abc import Iterator, Mapping


def _set(values: Mapping[str, str | None]) -> dict[str, str | None]:
    """Set variables, or unset those given as None, and return their previous values."""
    before = {name: os.environ.get(name) for name in values}
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        elif value != before[name]:
            os.environ[name] = value
    return before


@contextlib.contextmanager
def environment(values: Mapping[str, str | None]) -> Iterator[None]:
    """Set these variables within the block. A value of None unsets its variable."""
    before = _set(values)
    try:
        yield
    finally:
        _set(before)
