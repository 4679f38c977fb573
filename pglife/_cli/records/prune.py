"""``pglife records prune``, which deletes the records that the newest job has not used."""

from collections.abc import Sequence

from pglife._cli.records import deletion
from pglife._cli.records.deletion import Deletion
from pglife._cli.style import counted
from pglife._errors import UsageError
from pglife._resume import listing
from pglife._resume.disk import homes, usage
from pglife._resume.disk.claims import Claims
from pglife._resume.disk.usage import Usage
from pglife._resume.listing import Home
from pglife._resume.records import shown_path
from pglife._storage.location import Location
from pglife._text import shown

_REMEDY = "Run the job again, which skips what has finished, or use `pglife records drop`."


def require_records(folder: Location) -> None:
    """Raise unless this is a run's folder, so that no claim is written to any other."""
    if homes.BOOKKEEPING not in folder.names() and not any(homes.all_in(folder)):
        raise UsageError(f"{shown_path(folder)} has no records. Give a `resume` folder.")


def run(folder: Location, claims: Claims, *, is_confirmed: bool) -> int:
    """Delete the homes that the newest job has no need of, and return the exit code."""
    used = _usage_of(folder)
    everything = listing.homes_in(folder)
    leftovers = []
    if used.has_ended:
        accounted = used.homes | {each.path.name for each in everything}
        leftovers = [each for each in homes.all_in(folder) if each.name not in accounted]
    else:
        print(
            "The newest job was stopped or has failed, and may not have reached all its stages. "
            "So only records that it has replaced are pruned."
        )
    if unreadable := [e for e in everything if not e.record and e.path.name not in used.homes]:
        count = counted(len(unreadable), "call")
        print(f"The records of {count} cannot be read, and stay. `pglife status` names them.")
    plan = Deletion.of(everything, _unused(everything, used), leftovers)
    if not (plan.doomed or plan.leftovers):
        print("There is nothing to prune.")
        return 0
    plan.show(folder, everything)
    if uncalled := _uncalled(everything, plan.doomed):
        print(
            f"No record of {shown(uncalled)} will be left. If the newest job was another script, "
            "or has called sys.exit() before its end, run the whole job first."
        )
    if not deletion.is_agreed(folder, claims, is_confirmed=is_confirmed):
        return 1
    plan.carry_out()
    return 0


def _usage_of(folder: Location) -> Usage:
    found = usage.read(folder)
    if found is None:
        raise UsageError(
            f"no job has noted which records in {shown_path(folder)} it uses, as releases up to "
            f"0.2.4 did not. {_REMEDY}"
        )
    if not found.is_whole:
        raise UsageError(
            f"the newest job in {shown_path(folder)} has left no whole list of the records that it "
            f"uses, as happens when a rank is killed. {_REMEDY}"
        )
    return found


def _unused(everything: Sequence[Home], used: Usage) -> list[Home]:
    """Return the homes that the job neither has used nor may come to use."""
    in_use = [each.record for each in everything if each.record and each.path.name in used.homes]
    stages = {tuple(each.key.stage) for each in in_use}
    calls = {each.call for each in in_use if each.call}
    found = []
    for home in everything:
        record = home.record
        if not record or home.path.name in used.homes:
            continue
        # A stage that is skipped, or goes on from a later step, never calls those inside it.
        names = record.key.stage
        is_nested = any(tuple(names[:depth]) in stages for depth in range(1, len(names)))
        if not is_nested and (used.has_ended or record.call in calls):
            found.append(home)
    return found


def _uncalled(everything: Sequence[Home], doomed: Sequence[Home]) -> list[str]:
    """Return the names of the stages that would lose all their records."""
    going = {each.path for each in doomed}
    stages = {e.path: " / ".join(e.record.key.stage) for e in everything if e.record}
    staying = {name for path, name in stages.items() if path not in going}
    return sorted(set(stages.values()) - staying)
