"""Colour, on a terminal only."""

import os
import sys
from typing import Literal

_CODES = {"bold": 1, "red": 31, "green": 32, "yellow": 33}


def on_terminal() -> bool:
    return sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def paint(text: str, colour: Literal["bold", "red", "green", "yellow"]) -> str:
    if not on_terminal() or os.environ.get("NO_COLOR"):
        return text
    return f"\x1b[{_CODES[colour]}m{text}\x1b[0m"
