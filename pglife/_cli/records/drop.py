"""``pglife records drop``, which makes a stage run again, or rolls it back to an earlier record."""

from collections.abc import Sequence

from pglife._cli import folder as status
from pglife._cli.records import deletion
from pglife._cli.records.deletion import Deletion
from pglife._cli.style import counted
from pglife._errors import UsageError
from pglife._resume import listing, records
from pglife._resume.disk import amendments, homes, marks
from pglife._resume.disk.claims import Claims
from pglife._resume.inputs import kinds
from pglife._resume.listing import Home, Listed
from pglife._storage.location import Location
from pglife._text import one_line, shown

_MOST_FILES = 5  # A note names no more files than this.


def run(
    folder: Location,
    stage: str,
    claims: Claims,
    *,
    record: str | None,
    after: str | None,
    is_confirmed: bool,
) -> int:
    """Delete one ``record``, those ``after`` one, or else the stage's calls."""
    found = listing.of_stage(folder, stage)
    if after is not None:
        home, kept = listing.named(found, after)
        later = home.records[: home.records.index(kept or home.newest)]
        if not later:
            names = ", ".join(each.name for each in home.records[1:])
            remedy = f"Give one of {names}." if names else "`keep_last` makes a loop retain more."
            raise UsageError(f"{home.newest.name} is the newest record of its call. {remedy}")
        return _drop_records(found, home, later, claims, is_confirmed)
    if record is not None:
        home, one = listing.named(found, record)
        if one and len(home.records) > 1:
            return _drop_records(found, home, [one], claims, is_confirmed)
        chosen = [home]
    else:
        # Unfinished work is what stands in a run's way, so it goes first, and alone.
        chosen = [each for each in found if each.newest.is_unfinished] or found
    everything = listing.homes_in(folder)
    plan = Deletion.of(everything, chosen)
    plan.show(folder, everything)
    if record is None and (others := len(found) - len(chosen)):
        print(f"The {others} that had finished will stay. To delete those too, run this again.")
    if not deletion.is_agreed(folder, claims, is_confirmed=is_confirmed):
        return 1
    plan.carry_out()
    return 0


def _drop_records(
    found: Sequence[Home], home: Home, chosen: list[Listed], claims: Claims, is_confirmed: bool
) -> int:
    """Delete some of a call's records. If its newest is among them, that rolls the call back."""
    folder = home.path.parent
    left = next(each for each in home.records if each not in chosen)
    is_rollback = left is not home.newest
    if is_rollback:  # The user must not give up good records for one that is damaged.
        records.verify(left.path, left.readable(), 0, 1)
    print(f"This deletes from {one_line(str(folder), 1000)}:")
    print(status.table_of(found, chosen))
    if is_rollback:
        _explain_rollback(left, chosen)
    if not deletion.is_agreed(folder, claims, is_confirmed=is_confirmed):
        return 1
    if is_rollback:
        _prepare(left, home.newest)
    # The newest goes last, so that a kill never leaves a record in between to go on from.
    for each in reversed(chosen):
        deletion.delete_record(each.path)
    print(f"Deleted {counted(len(chosen), 'record')}.")
    return 0


def _explain_rollback(left: Listed, chosen: list[Listed]) -> None:
    record = left.readable()
    if record.state == records.ENDED:
        print(f"The next run goes on after the loop, from {left.name}.")
    elif record.is_finite:
        print(f"The next run goes on at step {records.step_of(record)}, from {left.name}.")
    else:
        print(f"The weights in {left.name} are not finite, so a run prefers an earlier record.")
    written = {
        homes.as_own_file(noted["shown"])
        for each in chosen
        for rows in (each.record.inputs.values() if each.record else ())
        for _, noted in rows
        if noted["kind"] == kinds.WRITTEN
    }
    if written:
        names = ", ".join(map(shown, sorted(written)[:_MOST_FILES]))
        more = f" and {len(written) - _MOST_FILES} more" if len(written) > _MOST_FILES else ""
        print(
            f"Files that it has written stay as they are until it writes them again: {names}{more}."
        )
    elif homes.FILES in left.files.parent.names():
        print("The files in its stage.folder stay as they are until it writes them again.")


def _prepare(left: Listed, newest: Listed) -> None:
    """Make the record fit to go on from, although the stage had gone further."""
    record = left.readable()
    marks.mark_rolled_back(left.path, record.size)
    if record.state != records.ENDED or not newest.record:
        return
    # Code after the loop may have written over a file of the loop, and will do so again.
    for member in range(min(record.size, newest.record.size)):
        saved = amendments.inputs_of(left.path, record, member)
        later = amendments.inputs_of(newest.path, newest.record, member)
        written = {
            name: each
            for name, each in later.items()
            if name in saved and each.kind == saved[name].kind == kinds.WRITTEN
        }
        if saved | written != saved:
            amendments.amend(left.path, member, saved | written)
