"""The style of the commands' output: plurals, and colour on a terminal."""

import os
import sys
from typing import Literal

_CODES = {"bold": 1, "red": 31, "green": 32, "yellow": 33}


def on_terminal() -> bool:
    return sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def paint(text: str, colour: Literal["bold", "red", "green", "yellow"]) -> str:
    """Return the text in that colour, unless the output is no terminal or ``NO_COLOR`` is set."""
    if not on_terminal() or os.environ.get("NO_COLOR"):
        return text
    return f"\x1b[{_CODES[colour]}m{text}\x1b[0m"


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, as in ``1 rank`` and ``2 ranks``."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"
