"""``pglife records prune``, which deletes the records that the newest job has not used."""

from collections.abc import Collection, Sequence

from pglife._cli.records import deletion
from pglife._cli.records.deletion import Deletion
from pglife._cli.style import counted
from pglife._errors import UsageError
from pglife._resume import listing
from pglife._resume.disk import homes, usage
from pglife._resume.disk.claims import Claims
from pglife._resume.disk.usage import Usage
from pglife._resume.listing import Home
from pglife._resume.records import Record, shown_path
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
            "The newest job was stopped, has failed or has left by sys.exit(), and may not have "
            "made all its calls. So only records that it has replaced are pruned."
        )
    if unreadable := [e for e in everything if not e.record and e.path.name not in used.homes]:
        count = counted(len(unreadable), "call")
        print(f"The records of {count} cannot be read, and stay. `pglife status` names them.")
    if used.has_ended and (uncalled := _uncalled(everything, used)):
        print(
            f"The newest job has not called {shown(uncalled)}, whose records stay, since another "
            "script may need them. `pglife records drop` deletes a stage's records."
        )
    plan = Deletion.of(everything, _unused(everything, used), leftovers)
    if not (plan.doomed or plan.leftovers):
        print("There is nothing to prune.")
        return 0
    plan.show(folder, everything)
    if not deletion.is_agreed(folder, claims, is_confirmed=is_confirmed):
        return 1
    plan.carry_out()
    return 0


def _usage_of(folder: Location) -> Usage:
    found = usage.read(folder)
    if found is None:
        raise UsageError(
            f"no job has noted which records in {shown_path(folder)} it uses, as releases before "
            f"0.3.0 did not. {_REMEDY}"
        )
    if not found.is_whole:
        raise UsageError(
            f"the newest job in {shown_path(folder)} has left no whole list of the records that it "
            f"uses, as happens when a rank is killed. {_REMEDY}"
        )
    return found


def _in_use(everything: Sequence[Home], used: Usage) -> list[Record]:
    return [each.record for each in everything if each.record and each.path.name in used.homes]


def _is_nested(names: Sequence[str], stages: Collection[tuple[str, ...]]) -> bool:
    """Return whether the stage with these names lies inside one of the stages."""
    return any(tuple(names[:depth]) in stages for depth in range(1, len(names)))


def _unused(everything: Sequence[Home], used: Usage) -> list[Home]:
    """Return the homes of the job's stages that it neither has used nor may come to use."""
    in_use = _in_use(everything, used)
    stages = {tuple(each.key.stage) for each in in_use}
    calls = {each.call for each in in_use if each.call}
    found = []
    for home in everything:
        record = home.record
        if not record or home.path.name in used.homes or tuple(record.key.stage) not in stages:
            continue
        # A stage that is skipped, or goes on from a later step, never calls those inside it.
        if not _is_nested(record.key.stage, stages) and (used.has_ended or record.call in calls):
            found.append(home)
    return found


def _uncalled(everything: Sequence[Home], used: Usage) -> list[str]:
    """Return the names of the stages that have records, and are no part of the job."""
    called = {tuple(each.key.stage) for each in _in_use(everything, used)}
    others = {tuple(each.record.key.stage) for each in everything if each.record} - called
    return sorted(" / ".join(each) for each in others if not _is_nested(each, called))
