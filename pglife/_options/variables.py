"""The ``PGLIFE_`` variables that exist, and a warning about any other, which may be misspelt."""

import difflib
import logging
from collections.abc import Mapping

from pglife._rendezvous.values import Variables
from pglife._text import one_line

logger = logging.getLogger("pglife")

_PREFIX = "PGLIFE_"
KNOWN = (
    "PGLIFE_BACKEND",
    "PGLIFE_FOLDER",
    "PGLIFE_JOB_ID",
    "PGLIFE_RENDEZVOUS_TIMEOUT",
    "PGLIFE_STRICT",
    "PGLIFE_TIMEOUT",
    "PGLIFE_TRACE",
    "PGLIFE_WARN_AFTER",
)
_warned_of: set[str] = set()


def unknown(environ: Mapping[str, str]) -> list[str]:
    """Return the variables that are set and look like pglife's, but that nothing reads."""
    alike = (name for name in environ if name.upper().startswith(_PREFIX))
    return sorted(name for name in alike if name not in KNOWN and Variables(environ).has(name))


def warn_of_unknown(environ: Mapping[str, str]) -> None:
    """Warn once of each such variable. Its value is not shown, since it may hold credentials."""
    for name in unknown(environ):
        if name not in _warned_of:
            _warned_of.add(name)
            logger.warning(
                "pglife: %s is set, but pglife has no such variable. %s",
                one_line(name),
                _remedy(name),
            )


def _remedy(name: str) -> str:
    endings = [each.removeprefix(_PREFIX) for each in KNOWN]
    if closest := difflib.get_close_matches(name.upper().removeprefix(_PREFIX), endings, n=1):
        return f"Did you mean {_PREFIX}{closest[0]}?"
    return f"It reads {', '.join(KNOWN)}."
