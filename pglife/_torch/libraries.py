import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def fresh_state(rank: int) -> Iterator[None]:
    yield
