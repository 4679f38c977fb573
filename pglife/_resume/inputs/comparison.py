"""The comparison of this run's inputs with those in a record, and the words for what differs."""

import re
from collections.abc import Collection

import attrs

from pglife._resume.inputs import files, kinds, packages
from pglife._resume.inputs.kinds import Ignored, Input, Inputs
from pglife._resume.values import initial
from pglife._text import one_line, shown

_COMPARED_BY_NAME = kinds.VALUE, kinds.CODE, kinds.WEIGHTS, kinds.SHARD, kinds.ENVIRONMENT


@attrs.frozen(kw_only=True)
class Comparison:
    """All that is known of this run, for comparing it with a record."""

    now: Inputs
    ignored: Ignored
    objects: Collection[str]  # the paths of what this run could load a state into
    read: Collection[str] = ()  # the variables whose saved values this run would read
    given: Collection[tuple[str, str]] = ()  # the names and tokens of earlier stages
    has_version: bool = False  # With a version, the code may name other things than it did.
    is_retry: bool = False
    is_unfinished: bool = False  # whether the record is a loop's progress
    sizes: tuple[int, int] = (0, 0)  # the numbers of ranks, then and now

    def differences(self, saved: Inputs) -> list[str]:
        """Return a phrase for each input that differs, the most telling first."""
        moves = files.moves(saved, self.now)
        found = []
        for name in {**saved, **self.now}:
            then = saved.get(name)
            now = self.now.get(name)
            if then and then.kind in kinds.FILES:
                text = files.difference(then, moves, is_unfinished=self.is_unfinished)
            elif self._is_excused(name, then, now):
                continue
            else:
                text = self._differ(name.strip(), then, now)
            if text:
                either = then or now
                assert either
                has_values = bool(then and now and then.shown)
                # Differences that show both values come first, and inputs that are new or gone
                # last.
                found.append((either.at_loop, not has_values, not (then and now), text))
        # What the stage's code makes usually differs only because some other input does.
        causes = [each for each in found if not each[0]] or found
        return [one_line(each[-1], 400) for each in sorted(causes)]

    def _is_excused(self, name: str, then: Input | None, now: Input | None) -> bool:
        """Return whether this input may differ without costing the record."""
        either = then or now
        assert either
        if either.kind in (kinds.STAMP, kinds.CALL) or self.ignored.covers(path_in(name)):
            return True
        if either.kind in kinds.PACKAGES:
            counts = then and now and kinds.PACKAGE in (then.kind, now.kind)
            return self.has_version or not counts
        if either.kind == kinds.PROGRAM:
            return self.is_retry or self.has_version
        if kinds.CACHED in name and either.kind != kinds.STATE and not (then and now):
            return True  # A function gives the same whether or not its cache is warm.
        if then and self.is_retry and (then.is_state or then.at_loop):
            return True
        if self.sizes[0] != self.sizes[1]:
            is_size = then and now and (then.shown, now.shown) == tuple(map(str, self.sizes))
            if then and now and _is_launchers(then) and _is_launchers(now):
                return True
            if is_size or either.at_loop or either.kind in (kinds.SHARD, kinds.RANDOM):
                return True
        return either.at_loop and (not (then and now) or either.is_state)

    def _differ(self, name: str, then: Input | None, now: Input | None) -> str:
        """Return a phrase for how this input differs, or an empty string if it does not."""
        if then and then.kind == kinds.REFUSAL:
            return then.shown
        if then and then.kind == kinds.PROGRAM:
            return (
                f"it ran {shown(then.shown)}, and pglife cannot see all that this reads (to answer "
                f"for that, give the stage a `version`, or ignore=[{then.shown!r}])"
            )
        if then and then.kind == kinds.STATE:
            return "" if then.shown in self.objects else f"it no longer has {then.shown}"
        if then and then.kind == kinds.DROPPED:
            is_read = then.shown in self.read
            return f"its code now reads {then.shown}, which was not kept" if is_read else ""
        if then and then.kind == kinds.GIVEN:
            has_run = any(stage == then.shown for stage, _ in self.given)
            is_same = all((then.shown, each) in self.given for each in then.digest.split())
            return "" if is_same or not has_run else f"{name} has changed"
        if then and now:
            return _changed(name, then, now)
        either = then or now
        assert either
        is_new = either.kind in _COMPARED_BY_NAME and not self.has_version
        return f"{name} is {'new' if now else 'gone'}" if is_new else ""


def _is_launchers(each: Input) -> bool:
    return each.digest.startswith(kinds.LAUNCHERS)


def _changed(name: str, then: Input, now: Input) -> str:
    """Return a phrase for how an input that both runs have has changed, or an empty string."""
    if kinds.UNREADABLE in (then.digest, now.digest):
        return f"{name} holds {now.shown or then.shown}, which cannot be compared"
    if (_is_launchers(then) or _is_launchers(now)) and then.shown == now.shown != "":
        return ""  # It is a constant, which has equalled the launcher's value by chance.
    if kinds.LAUNCHERS in (then.digest, now.digest) and _is_launchers(then) and _is_launchers(now):
        return ""  # The code of one run has not computed with it.
    is_same_start = then.loose == now.loose != ""
    if then.digest == now.digest or (
        is_same_start and initial.is_same_spread(then.spread, now.spread)
    ):
        return ""
    where = " as the loop begins" if then.at_loop else ""
    if then.shown and now.shown and then.shown != now.shown:
        return f"{name} was {then.shown}{where}, and is now {now.shown}"
    return f"{name} {'have' if then.kind in (kinds.WEIGHTS, kinds.SHARD) else 'has'} changed{where}"


def path_in(name: str) -> str:
    """Return the name by which ``ignore`` would leave out this input."""
    if stage := re.fullmatch(r"what stage '(?:.* / )?(.*)' gave", name):
        return stage[1]
    for prefix in "the weights of ", "the code of ", "the environment variable ", "the state of ":
        name = name.removeprefix(prefix)
    return name.removeprefix(packages.PREFIX)


def outermost(paths: list[str]) -> list[str]:
    """Return the paths in order, without those that lie inside another."""
    found: list[str] = []
    for path in sorted(set(paths)):
        if not any(path.startswith((f"{each}.", f"{each}[")) for each in found[-30:]):
            found.append(path)
    return found


def summary(differences: list[str]) -> str:
    """Join the first three differences, and count the rest."""
    more = len(differences) - 3
    return "; ".join(differences[:3]) + (f"; and {more} more" if more > 0 else "")
