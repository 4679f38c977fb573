"""What the members of a stage do together in its body: barriers, loops and making groups."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence

from pglife._control import report
from pglife._control.failure import cause_of, raised
from pglife._control.job import BRIEFLY, Job, Scope
from pglife._control.meeting import GO, Decide, Meeting, arrive, await_result, compare, patience
from pglife._store import wire
from pglife._text import one_line, shown

_STOP = b"stop "  # followed by the rank and its reason


@contextlib.contextmanager
def _all_or_nothing(job: Job, scope: Scope) -> Iterator[None]:
    """A rank that has signed in and stops waiting puts the members out of step for good."""
    job.check()
    try:
        yield
    except BaseException as error:
        failure = cause_of(error) or raised(error, scope.name, job.rank, str(job.members[job.rank]))
        job.fail(scope, failure, BRIEFLY)
        raise


def _numbered(scope: Scope, series: str, number: int) -> Meeting:
    return Meeting(f"{scope.space}/{series}/{number}", scope.members)


def _meet_next(
    job: Job,
    scope: Scope,
    series: str,
    doing: str,
    timeout: float,
    offer: str = "",
    decide: Decide | bytes = GO,
) -> bytes:
    """Hold the series' current meeting, which deletes the keys of the one before."""
    number = scope.counts[series]
    meeting, previous = _numbered(scope, series, number), _numbered(scope, series, number - 1)
    scope.litter.update(meeting.keys())
    result = arrive(job, meeting, timeout, offer, decide, discard=previous.keys())
    if result is None:
        need = meeting.need(scope.space, series, number)
        nudge = notice_breaks(job, scope, meeting)
        result = await_result(job, scope, meeting, doing, need, timeout, meanwhile=nudge)
    scope.litter.difference_update(previous.keys())
    return result


def _differ(job: Job, scope: Scope, cause: str, sides: Sequence[report.Side], remedy: str) -> None:
    job.fail(scope, report.mismatch(scope.name, cause, sides, remedy))
    job.check()


def barrier(job: Job, scope: Scope, name: str | None, timeout: float) -> None:
    doing = "barrier" if name is None else f"barrier {shown(name)}"
    with _all_or_nothing(job, scope):
        meeting = _numbered(scope, "barrier", scope.count("barrier"))
        scope.litter.update(meeting.keys())
        if sides := compare(job, meeting.key, f"barrier({name!r})", timeout):
            remedy = "Every member must reach the same barriers, in the same order."
            _differ(job, scope, "ranks are at different barriers", sides, remedy)
        _meet_next(job, scope, "barrier", doing, timeout)


def same_group(job: Job, scope: Scope, name: str, ranks: Sequence[int], timeout: float) -> Meeting:
    """Fail the stage if an earlier member gave this new group other ranks. Waits for nobody."""
    meeting = Meeting(f"{scope.space}/group/{name}", ranks)
    with _all_or_nothing(job, scope):
        scope.litter.update(meeting.keys())
        if sides := compare(job, meeting.key, f"new_group of job ranks {list(ranks)}", timeout):
            remedy = (
                "Every member must make every group, with the same ranks and in the same order."
            )
            _differ(job, scope, "ranks asked for different subgroups in one call", sides, remedy)
    return meeting


def gate(
    job: Job, scope: Scope, name: str, ranks: Sequence[int], number: int | None, timeout: float
) -> None:
    """Wait until all of a new group's ranks are about to connect, which then takes moments."""
    meeting = same_group(job, scope, name, ranks, timeout)
    with _all_or_nothing(job, scope):
        result = arrive(job, meeting, timeout)
        need = meeting.need(scope.space, "new_group", number) if number else None
        wait_or_withdraw(
            job,
            meeting,
            lambda: result or await_result(job, scope, meeting, "new_group", need, timeout),
        )


def pool(
    job: Job, scope: Scope, name: str, offer: str, decide: Callable[[dict[int, str]], str]
) -> str:
    """Just after its entry, all the scope's ranks learn what one decides from their offers."""
    meeting, within = Meeting(f"{scope.key}/{name}", scope.ranks), patience(scope)
    scope.litter.update(meeting.keys())
    result = arrive(job, meeting, within, offer, lambda offers: GO + decide(offers).encode())
    result = wait_or_withdraw(
        job, meeting, lambda: result or await_result(job, scope, meeting, name, None, within)
    )
    return result.removeprefix(GO).decode()


def wait_or_withdraw(job: Job, meeting: Meeting, wait: Callable[[], bytes]) -> bytes:
    """Either every rank goes on to connect, or none: gloo cannot stop waiting for a peer."""
    try:
        result = wait()
    except Exception:
        if not job.failure or job.failure.kind == "lost":
            raise
        (result,) = job.call(wire.claim(meeting.result, _STOP), within=BRIEFLY)
        job.withhold()
    if result == _STOP:
        with job.reaching_store(job.grace):
            scopes = job.scopes
            verdicts = job.store.call(
                *(wire.peek(each.verdict) for each in scopes), within=job.grace
            )
        for scope, verdict in zip(scopes, verdicts, strict=True):
            job.learn(scope, verdict)
        job.check()
    return result


def same_model(job: Job, scope: Scope, tensors: Sequence[str]) -> None:
    """Fail the stage if the members' tensors differ. Each is a name, a NUL and what must agree."""
    job.check()
    key = f"{scope.space}/model/{scope.count('model')}"
    scope.litter.add(key)
    text = "\n".join([str(job.rank), *(line.replace("\n", " ") for line in tensors)])
    (first,) = job.call(wire.claim(key, text.encode()[: wire.MAX_VALUE]), within=scope.timeout)
    rank, *theirs = first.decode(errors="replace").split("\n")
    mine = text.split("\n")[1:]
    if len(first) == wire.MAX_VALUE or (pair := first_difference(theirs, mine)) is None:
        barrier(job, scope, "ddp()", scope.timeout)  # or the first to come would not hear the rest
        return
    sides = [
        report.Side(who, line.replace("\0", ": "))
        for who, line in zip((int(rank), job.rank), pair, strict=True)
    ]
    remedy = "DDP needs the same parameters and buffers on every member. Build them the same way."
    _differ(job, scope, "the ranks' models differ", sides, remedy)


def first_difference(theirs: Sequence[str], mine: Sequence[str]) -> tuple[str, str] | None:
    for index in range(max(len(theirs), len(mine))):
        a, b = (side[index] if index < len(side) else "no more tensors" for side in (theirs, mine))
        if a.rpartition("\0")[2] != b.rpartition("\0")[2]:
            return a, b
    return None


def shortest(job: Job, scope: Scope, length: int | None) -> int | None:
    """The least of the lengths that the members know."""

    def least(offers: dict[int, str]) -> bytes:
        return b"%d" % min((int(offer) for offer in offers.values() if offer), default=-1)

    with _all_or_nothing(job, scope):
        scope.count("length")
        offer = "" if length is None else str(length)
        result = _meet_next(job, scope, "length", "lockstep", scope.timeout, offer, least)
    return None if int(result) < 0 else int(result)


class Loop:
    """Before each step the members meet. One that has no item, or has left, writes the stop."""

    def __init__(self, job: Job, scope: Scope) -> None:
        self._job, self._scope = job, scope
        self._series = f"loop{scope.count('loop')}"
        self._token = collections.deque([True])  # popped once, by whichever thread ends the loop
        self.steps = 0
        self.left = False
        self.stopped_by = ""
        scope.loops.append(self)

    def _next(self, offset: int = 1) -> Meeting:
        return _numbered(self._scope, self._series, self.steps + offset)

    def advance(self) -> bool:
        """Whether every member has an item for the next step."""
        job, scope, meeting = self._job, self._scope, self._next()
        if not self._token:
            return False
        with _all_or_nothing(job, scope):
            number = scope.counts[self._series] = self.steps + 1
            result = arrive(job, meeting, scope.timeout, discard=self._next(0).keys()[1:])
            if result is None:
                need = meeting.need(scope.space, self._series, number)
                result = await_result(job, scope, meeting, "lockstep", need, scope.timeout)
        if result == GO:
            self.steps += 1
        else:
            self.stopped_by = one_line(result.removeprefix(_STOP).decode())
            self._end()
        return result == GO

    def leave(self) -> None:
        """For a finaliser: never blocks, and the sentinel tells the others."""
        self.left = True
        self._job.alert()

    def stop(self, why: str, within: float) -> None:
        if self._end():
            reason = _STOP + f"rank {self._job.rank} {why}".encode()
            self._job.call(wire.claim(self._next().result, reason), within=within)

    def _end(self) -> bool:
        try:
            self._token.pop()
        except IndexError:
            return False
        self._scope.loops.remove(self)
        self._scope.counts.pop(self._series, None)
        self._scope.litter.update(self._next(0).keys()[1:], self._next().keys()[1:])
        return True

    def others_have_gone_on(self, unfinished: Meeting) -> bool:
        peeks = wire.peek(f"{self._next().key}/count"), wire.peek(unfinished.result)
        stepping, finished = self._job.call(*peeks, within=self._scope.timeout)
        return bool(stepping) and not finished


def notice_breaks(job: Job, scope: Scope, meeting: Meeting) -> Callable[[], None]:
    """For a rank that waits at ``meeting`` with a loop still open, whose iterator it may have kept.

    The call could be inside the loop or after a ``break``. It is after, if another member has
    gone on to the next step without making it.
    """

    def look() -> None:
        for loop in list(scope.loops):
            if loop.others_have_gone_on(meeting):
                loop.stop("left the loop", scope.timeout)

    return look
