"""The name of every key in the store. A scope's key counts, so users' names never get there."""

INVITATION = "pglife/door"  # names the prefix of the current job
ADDRESS = "pglife/address"  # in an adopted group's store, where that is no TCPStore


def job(nonce: str) -> str:
    return f"pglife/{nonce}"


def rendezvous_key(word: str) -> str:
    """In place of ``INVITATION``, in a store that jobs share by their prefixes."""
    return f"{INVITATION}/{word}"


def slot(job: str, rank: int) -> str:
    return f"{job}/rank/{rank}"


def roster(job: str) -> str:
    return f"{job}/roster"


def arrivals(job: str) -> str:
    return f"{job}/arrivals"


def counter(job: str) -> str:
    """Of the ranks that are missing from the meeting."""
    return f"{job}/counter"


def all_came(job: str) -> str:
    return f"{job}/all-came"


def summary(job: str, page: int) -> str:
    """A page goes by its first rank."""
    return f"{job}/summary/{page}"


def hardware(job: str, digest: str) -> str:
    return f"{job}/hardware/{digest}"


def readers(job: str) -> str:
    return f"{job}/readers"


def inbox(job: str, rank: int) -> str:
    return f"{job}/inbox/{rank}"


def everyone(job: str) -> str:
    return f"{job}/inbox/all"


def rings(key: str) -> str:
    return f"{key}/rings"


def question(job: str, detail: int) -> str:
    return f"{job}/question/{detail:d}"


def answer(job: str, rank: int) -> str:
    return f"{job}/answer/{rank}"


def answer_body(job: str, rank: int) -> str:
    return f"{answer(job, rank)}/body"


def to_fold(job: str) -> str:
    return f"{job}/question/fold"


def fold(job: str, page: int) -> str:
    return f"{job}/fold/{page}"


def overdue(job: str) -> str:
    return f"{job}/overdue"


def prober(job: str) -> str:
    return f"{job}/prober"


def suspicion(job: str) -> str:
    return f"{job}/suspicion"


def warner(job: str, space: str) -> str:
    return f"{job}/warner{space.removeprefix(job)}"


def stop(job: str) -> str:
    return f"{job}/stop"


def trace(job: str) -> str:
    return f"{job}/trace"


def doctor(job: str, step: str) -> str:
    return f"{job}/doctor/{step}"


# A scope's own, for all the ranks that enter it


def world(job: str) -> str:
    return f"{job}/world"


def child(space: str, number: int) -> str:
    return f"{space}.{number}"


def is_inside(key: str, scope: str) -> bool:
    return key.startswith(f"{scope}/")


def barrier(scope: str, name: str) -> str:
    return f"{scope}/{name}"


def part_of(barrier: str, name: str) -> str:
    """``first``, ``count``, ``result``, or a page of the roll."""
    return f"{barrier}/{name}"


def verdict(scope: str) -> str:
    return part_of(barrier(scope, "exit"), "result")


def kept(scope: str) -> str:
    return f"{scope}/kept"


def abandoned(scope: str) -> str:
    return f"{scope}/abandoned"


def tally(scope: str, count: str) -> str:
    return f"{scope}/tally/{count}"


def expiring(scope: str) -> str:
    return f"{scope}/expiring"


def first_report(scope: str) -> str:
    return f"{scope}/first-report"


def announcer(scope: str) -> str:
    return f"{scope}/announcer"


# Those of the members that share a default group


def space(scope: str, part: int) -> str:
    return f"{scope}/{part}"


def step(space: str, series: str, number: int | str) -> str:
    """A barrier: the nth of its series, or that of the group with this name."""
    return f"{space}/{series}/{number}"


def group(space: str, name: str) -> str:
    return f"{space}/{name}"


def cuts(space: str) -> str:
    return f"{space}/cuts"


def for_torch(space: str) -> str:
    return f"{space}/torch/"
