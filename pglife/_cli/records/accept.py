"""``pglife records accept``, which lets the next run use a record although inputs have changed.

Unfinished work goes on. A loop that has ended, or a trainer with a ``Stage.folder``, is *continued*
by a call that asks for more. Any other finished stage is skipped.
"""

from collections.abc import Sequence

from pglife._cli import folder as status
from pglife._cli.style import counted
from pglife._errors import UsageError
from pglife._resume import listing, records
from pglife._resume.disk import amendments, homes, marks
from pglife._resume.disk.marks import Audience, Traits
from pglife._resume.listing import Home, Listed
from pglife._resume.records import Record
from pglife._storage.location import Location
from pglife._text import one_line, shown


def run(folder: Location, stage: str, *, record: str | None) -> int:
    """Accept one ``record``, or the stage's unfinished work, or else its finished calls."""
    found = listing.of_stage(folder, stage)
    readable = [each for each in found if each.newest.record]
    sweep = _Sweep([each for each in readable if _can_be_continued(each)])
    if record is not None:
        chosen = [_named(found, record, stage)]
    elif unfinished := [each for each in readable if each.newest.is_unfinished]:
        chosen = unfinished
    else:
        others = [each for each in readable if not _can_be_continued(each)]
        newest = {each.newest.readable().call or each.path.name: each for each in others}
        chosen = [*newest.values(), *sweep.latest()]
    if not chosen:
        found[-1].newest.readable()  # This raises, since every record is damaged.

    for home in sweep.calls:  # This accept replaces an earlier one that no run has used.
        amendments.withdraw_accept(home.newest.path)
    for home in chosen:
        if _can_be_continued(home):
            marks.set_audience(home.newest.path, sweep.audience(home, is_named=record is not None))
        amendments.accept(_to_go_on_from(home).path)

    count = counted(len(chosen), "record")
    print(f"The next run will use {count} of stage {shown(stage)}, whatever has changed:")
    print(status.table_of(found, list(map(_to_go_on_from, chosen))))
    for text in dict.fromkeys(map(_outcome_of, chosen)):
        print(text)
    if sweep.names and any(map(_can_be_continued, chosen)):
        names = one_line(", ".join(each.removeprefix(marks.ARGUMENT) for each in sweep.names))
        if record is None:
            print(f"Each is only for a call with the same {names}. To change that, give --record.")
        else:
            print(f"It is not for a call that has another record's {names}.")
    return 0


def _named(found: Sequence[Home], given: str, stage: str) -> Home:
    """Return the home of the record that the user has named, if a run would go on from it."""
    home, one = listing.named(found, given)
    home.newest.readable()
    if one and one not in (home.newest, _to_go_on_from(home), home.ended_loop()):
        command = records.command("drop", home.path.parent, stage)
        raise UsageError(
            f"{one.name} has later records, and a run goes on from the newest. Roll back first: "
            f"{command} --after {one.name}"
        )
    return home


def _to_go_on_from(home: Home) -> Listed:
    path = homes.newest_sound(home.path)
    return next(each for each in home.records if each.path == path)


def _can_be_continued(home: Home) -> bool:
    """Return whether the call's work has ended, and has left a state to train on from."""
    if home.newest.is_unfinished or home.newest.readable().has_format_1:
        return False
    return bool(home.ended_loop()) or homes.has_started(home.path)


def _outcome_of(home: Home) -> str:
    """Return a sentence that says what the next run does with an accepted record."""
    if home.newest.is_unfinished:
        return "The stage goes on from where it was stopped, and a changed setting wins."
    if not _can_be_continued(home):
        return "The stage is skipped, and gives what it gave."
    if home.ended_loop():
        return (
            "The next call that has other inputs takes up the loop where it ended, with all that "
            "it kept, and runs the steps that have been added. A loop that was left by `break` "
            "gets none. The code after the loop runs again, and these records stay."
        )
    return "The next call that has other inputs runs with a copy of this stage.folder."


class _Sweep:
    """The calls of a stage that could be continued, the oldest first, and what tells them apart."""

    def __init__(self, calls: Sequence[Home]) -> None:
        self.calls = calls
        # Of calls that share their files, each later one has continued the one before it.
        self._heads = list({each.newest.files: each for each in calls}.values())
        self._traits = {each.path: _traits_of(each.newest.readable()) for each in calls}
        traits = [self._traits[each.path] for each in self._heads]
        shared = set.intersection(*map(set, traits)) if traits else set()
        differing = [name for name in sorted(shared) if len({each[name] for each in traits}) > 1]
        self.names = [
            name
            for name in differing
            if not (_is_explained(name, differing) or self._is_length(name))
        ]

    def _is_length(self, name: str) -> bool:
        """Return whether a value is in proportion to the steps of each loop, as ``epochs`` is."""
        pairs = []
        for home in self._heads:
            loop = home.ended_loop()
            text = listing.short_values(home.newest.readable()).get(name, "")
            if not (loop and loop.record and text.isdecimal()):
                return False
            pairs.append((int(text), loop.record.step[0]))
        first_value, first_steps = pairs[0]
        return all(steps and value * first_steps == first_value * steps for value, steps in pairs)

    def _telling(self, home: Home) -> Traits:
        traits = self._traits[home.path]
        return {name: traits[name] for name in self.names if name in traits}

    def latest(self) -> list[Home]:
        """Return the newest of each set of calls that differ only in their length or their code.

        Equal calls of one job, and those in different steps of a loop, have a record each.
        """
        found: dict[object, list[Home]] = {}
        for home in self._heads:
            record = home.newest.readable()
            alike = found.setdefault((record.family, *self._telling(home).values()), [])
            alike[:] = [e for e in alike if _is_repeat(e.newest.readable(), record)] + [home]
        return [home for alike in found.values() for home in alike]

    def audience(self, home: Home, *, is_named: bool) -> Audience:
        """Return the calls that may continue this one. The user may have named it alone."""
        own = self._telling(home)
        if is_named:
            return Audience(excluded=[e for e in map(self._telling, self._heads) if e != own])
        return Audience(required=own)


def _traits_of(record: Record) -> Traits:
    return marks.traits_of(record.key, record.inputs_of(0))


def _is_explained(name: str, differing: Sequence[str]) -> bool:
    """Return whether this is a whole argument whose differing parts are known, as ``args.lr``."""
    argument = name.removeprefix(marks.ARGUMENT)
    parts = f"{argument}.", f"{argument}["
    return argument != name and any(e == argument or e.startswith(parts) for e in differing)


def _is_repeat(earlier: Record, later: Record) -> bool:
    """Return whether a job has made two calls with the same arguments."""
    return earlier.key.arguments == later.key.arguments and earlier.call != later.call
