"""An ``except`` clause as a context manager, so that it can be used in many places."""

from collections.abc import Callable
from typing import Any

import attrs


@attrs.define
class Catching:
    """Passes an exception of the given kind to ``handle``, and swallows it unless that raises.

    It is no generator, because from Python 3.12 one that catches an exception makes a cycle with
    it. The cycle would hold the frames of the user's code, and so a failed stage's groups and
    tensors.
    """

    kind: type[BaseException]
    handle: Callable[[Any], None]

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        is_caught = isinstance(error, self.kind)
        if is_caught:
            self.handle(error)
        return is_caught
