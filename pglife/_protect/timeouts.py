"""Decides whether a script counts on a timeout, so that a wait must be left to run into it.

Most scripts set a long timeout only to be spared it, and want a deadlock reported in seconds. Some
probe with one, catch the error and go on. For those a cycle of waits is no deadlock.
"""

from pglife._diagnostics import places
from pglife._timing import timing
from pglife._torch.adapters.base import Adapter


def is_counted_on(seconds: float, stack: places.Stack, *, is_the_inits: bool) -> bool:
    """Return whether the script expects this timeout to pass, and means to go on after it.

    Any two of three signs will do. The timeout is short. It was chosen for a group or set later,
    and is not that of the init. The script's own code around the wait catches the error, and does
    not then raise or exit.
    """
    if seconds >= Adapter.default_timeout.total_seconds():
        return False
    is_short = seconds < timing.deliberate_timeout
    signs = [is_short, not is_the_inits, places.goes_on_after_an_error(stack)]
    return signs.count(True) >= 2
