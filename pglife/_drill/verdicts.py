"""What the drill concludes from the steps of its runs, and in which words."""

from collections.abc import Callable, Sequence

import attrs

from pglife._drill import causes, untrained
from pglife._drill.comparison import (
    Mismatch,
    Place,
    Reference,
    changes_in,
    repeated_steps,
)
from pglife._drill.traces import Fault, Series
from pglife._text import one_line, shown

AGREE = "agree"
DIFFER = "differ"
UNKNOWN = "unknown"

_USE_THE_FOLDER = (
    "Have the job keep its checkpoints in the drill's folder: put {folder} in the command, or read "
    "PGLIFE_FOLDER."
)
_MOST_NAMES = 3


@attrs.frozen
class Verdict:
    """The drill's result. Its fields are keys of the ``--json`` output."""

    outcome: str
    reason: str | None
    message: str
    resumed_at: int | None = None
    repeated: int | None = None
    step: int | None = None
    rank: int | None = None
    parameter: str | None = None
    also_differed: tuple[str, ...] = ()


class Concluded(Exception):
    """Ends the drill early, with a verdict."""

    def __init__(self, verdict: Verdict) -> None:
        self.verdict = verdict


def cannot_tell(reason: str, why: str) -> Concluded:
    return Concluded(Verdict(UNKNOWN, reason, f"The drill cannot tell: {why}"))


def steps(count: int) -> str:
    return "1 step" if count == 1 else f"{count} steps"


def require_repeatable(reference: Reference, run: Sequence[Series], *, is_whole: bool) -> None:
    """Conclude unless an untouched run, or its first part, has repeated the reference."""
    if not run or reference.is_continued_by(run):
        why = f"a run in a new folder did not begin with the first step. {_USE_THE_FOLDER}"
        raise cannot_tell("state_elsewhere", why)
    if mismatches := reference.first_mismatches(run, set()):
        step = mismatches[0].found.step
        raise _not_repeatable(step.number, step.rank)
    if is_whole and (gap := reference.first_gap(changes_in(run))):
        raise _not_repeatable(gap.step.number, gap.step.rank)


def _not_repeatable(number: int, rank: int, name: str | None = None) -> Concluded:
    where = f", in {one_line(name)}" if name else ""
    why = (
        f"two untouched runs already differ, at step {number} on rank {rank}{where}. Seed every "
        "random generator, and call torch.use_deterministic_algorithms(True) on a GPU."
    )
    verdict = cannot_tell("not_repeatable", why).verdict
    return Concluded(attrs.evolve(verdict, step=number, rank=rank, parameter=name))


def judge(
    reference: Reference,
    interrupted: Sequence[Series],
    restart: Sequence[Series],
    saved: Sequence[str] | None,
    fault: Fault,
    run_untouched: Callable[[], Sequence[Series]],
) -> Verdict:
    """Compare a restart that has exited with 0 with the reference.

    Before the restart is blamed for a difference, ``run_untouched`` shows that a second whole run
    has none. ``saved`` has the names in the folder as the restart began, if they are known.
    """
    done = changes_in(interrupted)
    restart = [reference.without_warm_up(each) for each in restart]
    mismatches = reference.first_mismatches(restart, done)
    left_out = None if mismatches else reference.first_left_out(restart, done)
    if not (mismatches or left_out):
        verdict = _of_matching_restart(reference, restart, interrupted, saved, fault)
        if difference := untrained.first_difference(reference, restart):
            return _of_untrained(difference, reference, run_untouched())
        return verdict

    control = run_untouched()
    require_repeatable(reference, control, is_whole=True)
    if left_out is None:
        return _of_mismatches(mismatches, Reference(control))
    step = left_out.step
    what = "ended early" if restart else "changed no weights"
    message = (
        f"The runs differ: the restart {what}, and never took step {step.number} on rank "
        f"{step.rank}. Check the step or epoch from which it goes on, and that it loads the "
        "weights."
    )
    return Verdict(DIFFER, "ended_early", message, step=step.number, rank=step.rank)


def not_interrupted() -> Concluded:
    why = (
        "the job took all its steps in spite of the fault. Give an earlier --at, or --fault kill "
        "if it ignores SIGTERM."
    )
    return cannot_tell("not_interrupted", why)


def _of_matching_restart(
    reference: Reference,
    restart: Sequence[Series],
    interrupted: Sequence[Series],
    saved: Sequence[str] | None,
    fault: Fault,
) -> Verdict:
    """Pass a restart that ends with the right weights, if its own checkpoint has led to them."""
    if not restart:
        raise not_interrupted()
    done = changes_in(interrupted)
    taken = changes_in(restart)
    if not reference.first_gap(taken):
        raise _from_step_0(saved)
    if gap := reference.first_gap(taken | done):
        why = (
            f"neither the interrupted run nor the restart took step {gap.step.number}, so the "
            f"restart has loaded a checkpoint of another run. {_USE_THE_FOLDER}"
        )
        raise cannot_tell("state_elsewhere", why)
    place = reference.resumed_at(restart)
    repeated = repeated_steps(restart, done)
    begun = reference.interrupted_places(restart, interrupted, fault.rank)
    if begun and not any(each.index for each in begun):
        why = (
            "the restart skipped finished work, but began the interrupted optimizer anew from step "
            f"{begun[0].step.number}. So no checkpoint of its progress was tried. If the job had "
            f"yet to save one, give a later --at.{_name_untried(reference, begun[0])}"
        )
        raise cannot_tell("from_step_0", why)
    untried = _name_untried(reference, place)
    message = (
        f"The runs end alike. The restart went on with step {place.step.number}, and repeated "
        f"{steps(repeated)}."
    )
    if not place.index:
        message += " The fault came between two optimizers. To try one's checkpoints, move --at."
    return Verdict(AGREE, None, message + untried, resumed_at=place.step.number, repeated=repeated)


def _from_step_0(saved: Sequence[str] | None) -> Concluded:
    why = "the restart began from step 0, so it has loaded no checkpoint."
    later = "If the job had yet to save one, give a later --at."
    if saved is None:
        advice = f"{later} Otherwise, have the script load the checkpoint that it finds."
    elif saved:
        names = ", ".join(shown(name) for name in saved[:_MOST_NAMES])
        more = " and more" if len(saved) > _MOST_NAMES else ""
        advice = (
            f"The drill's folder held {names}{more}. The restart repeats your command, so that "
            f"must load a checkpoint if it finds one. {later}"
        )
    else:
        advice = (
            f"The drill's folder was still empty. {later} Otherwise, it saves none, or saves them "
            "somewhere other than {folder} or PGLIFE_FOLDER."
        )
    return cannot_tell("from_step_0", f"{why} {advice}")


def _name_untried(reference: Reference, resumed: Place) -> str:
    """Return a line on a part of the job that this fault says nothing about, if there is one."""
    other = reference.longest_beside(resumed)
    if other is None:
        return ""
    options = f"--at {other.steps[len(other.steps) * 2 // 3 - 1].number}"
    if other.rank != min(series.rank for series in reference.run):
        options = f"--rank {other.rank} {options}"
    return (
        f"\nAnother optimizer takes steps {other.steps[0].number} to {other.steps[-1].number}. "
        f"To try its checkpoints, drill with {options}."
    )


def _of_untrained(
    difference: untrained.Difference, reference: Reference, control: Sequence[Series]
) -> Verdict:
    require_repeatable(reference, control, is_whole=True)
    if noise := untrained.first_difference(reference, control):
        raise _not_repeatable(noise.number, noise.rank, noise.name)
    message = (
        f"The runs differ at step {difference.number} on rank {difference.rank}, first in "
        f"{one_line(difference.name)}.\nThe trained weights are the same, but this differs to the "
        "last step. Save and load it too."
    )
    return Verdict(
        DIFFER,
        "untrained_state",
        message,
        step=difference.number,
        rank=difference.rank,
        parameter=difference.name,
    )


def _of_mismatches(mismatches: Sequence[Mismatch], control: Reference) -> Verdict:
    first = mismatches[0]
    rank = first.found.step.rank
    if first.is_extra or first.expected is None:
        what = (
            f"went on for {steps(first.surplus)} after step {first.number - 1}"
            if first.is_extra
            else "stepped an optimizer with other parameters than any of the untouched run"
        )
        message = f"The runs differ: on rank {rank}, the restart {what}."
        return Verdict(DIFFER, "extra_steps", message, step=first.number, rank=rank)

    parameter = causes.parameter_of(first)
    found = causes.causes_of(mismatches, control)
    where = f", first in {one_line(parameter)}" if parameter else ""
    lines = [f"The runs differ at step {first.number} on rank {rank}{where}."]
    if found:
        lines.append(f"What else differed there: {'; '.join(found.values())}.")
    elif not first.surplus:
        lines.append(
            "The weights before it, the learning rate, the optimizer state and the random state "
            "were the same. That points at the data order: check the sampler's epoch, the position "
            "in the epoch, and any generator or loader worker with a random state of its own."
        )
    if first.surplus:
        relation = "more" if first.surplus > 0 else "fewer"
        lines.append(
            f"The restart also took {steps(abs(first.surplus))} {relation} than were left, so "
            "check the step or epoch from which it goes on."
        )
    return Verdict(
        DIFFER,
        "weights",
        "\n".join(lines),
        step=first.number,
        rank=rank,
        parameter=parameter,
        also_differed=tuple(found),
    )
