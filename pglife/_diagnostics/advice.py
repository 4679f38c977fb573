"""Picks the one remedy that ends a report, by trying the rules for its kind of failure.

Wrong advice is worse than none. So where no rule has its evidence, a report says only what is true
of every failure of that kind.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from pglife._diagnostics.rank_snapshot import Activity, Snapshots
from pglife._diagnostics.rules import calls, deaths, errors, libraries, loops
from pglife._diagnostics.rules.evidence import Death, Raised, Stuck
from pglife._policy import Policy
from pglife._text import name_ranks

_Case = TypeVar("_Case")

FOR_DRIFT = (
    "DDP averages only gradients. Look for a learning rate, a schedule, a skipped step or a change "
    "to the weights that is not the same on every rank."
)

# If a job has made two mistakes, the earlier rule wins.
FOR_DEADLOCKS = (
    *loops.SHARPER,
    loops.break_in_a_step,
    loops.left_a_librarys_loop,
    loops.uneven_training,
    loops.uneven_inference,
    loops.extra_pass,
    loops.skipped_pass,
    calls.different_arguments,
    calls.different_tags,
    calls.missing_transfer,
    calls.crossed_transfers,
)
FOR_DEATHS = (
    deaths.two_threads,
    deaths.unused_parameters,
    deaths.lone_logged_key,
    deaths.longer_send,
)
FOR_ERRORS = (
    errors.marked_twice,
    errors.destroyed_group,
    errors.leaked_groups,
    errors.another_length,
    errors.no_gradient,
)


def _first(rules: Iterable[Callable[[_Case], str]], case: _Case) -> str:
    return next(filter(None, (rule(case) for rule in rules)), "")


def for_deadlock(case: Stuck) -> str:
    """Return the remedy for a deadlock."""
    return _first(FOR_DEADLOCKS, case) or calls.in_general(case)


def for_abort(case: Death) -> str:
    """Return the remedy for a process that gloo has aborted."""
    return _first(FOR_DEATHS, case) or deaths.in_general(case)


def for_error(case: Raised) -> str:
    """Return the remedy for a rank's own exception, or "" if that speaks for itself."""
    return _first(FOR_ERRORS, case)


def for_timeout(late: Sequence[int], snapshots: Snapshots, option: str, policy: Policy) -> str:
    """Return the remedy for a timeout. ``option`` names the limit that has passed."""
    who = name_ranks(late).capitalize()
    seen = [snapshots[r] for r in late if r in snapshots]
    activities = {each.activity for each in seen}
    if activities == {Activity.FINISHED}:
        return f"{who} left without making that call. {calls.SAME_ORDER}"
    if activities - {Activity.RUNNING}:
        # On a device, calls that differ only in their sizes may hang without a proof.
        unused = libraries.for_unused_parameters({r: each.clues for r, each in snapshots.items()})
        general = (
            f"{who} did not get there in time, and no rank is at work of its own. If a transfer is "
            f"only slow, raise `{option}`. Otherwise compare the calls above."
        )
        return calls.for_two_threads(seen) or unused or general
    remedy = f"{who} did not get there in time. If that is only slow, raise `{option}`"
    # A stage of its own would hang too if that work needs the other ranks.
    is_local = len(seen) == len(late) == 1 and not (seen[0].through or seen[0].context)
    if is_local and option == "timeout" and policy.suggests_a_stage and len(snapshots) > 1:
        remedy += ", or give long work that needs no collective a stage with `ranks=[...]`"
    return f"{remedy}."
