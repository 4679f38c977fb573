"""Asking ranks what they are doing.

A rank's watcher waits on its bell. A question is a counter that has gone up, and an answer is a
snapshot that names the counters it saw, so it was taken after the question was asked.
"""

import time
from collections.abc import Callable, Iterable, Sequence

from pglife._control.snapshot import Detail, Snapshot
from pglife._store import wire
from pglife._store.client import Store


def bell(world: str, rank: int) -> str:
    return f"{world}/bell/{rank}"


def question(world: str, detail: Detail) -> str:
    return f"{world}/question/{detail.value}"


def answer(world: str, rank: int) -> str:
    return f"{world}/answer/{rank}"


def ring(world: str, ranks: Iterable[int]) -> wire.Request:
    return wire.put_all((bell(world, rank) for rank in ranks), b"1")


def survey(
    store: Store,
    world: str,
    ranks: Sequence[int],
    detail: Detail,
    within: float,
    *,
    patience: float = 1.0,
    pause: Callable[[float], object] = time.sleep,
) -> dict[int, Snapshot]:
    """Fresh snapshots of those ``ranks`` that answer in time. ``patience`` bounds each call."""
    deadline, interval = time.monotonic() + within, 0.001
    number, _ = store.call(wire.add(question(world, detail)), ring(world, ranks), within=patience)
    answers: dict[int, Snapshot] = {}
    while len(answers) < len(ranks) and time.monotonic() < deadline:
        pause(interval := min(2 * interval, 0.05))
        latest = last_answers(store, world, [r for r in ranks if r not in answers], patience)
        answers |= {rank: each for rank, each in latest.items() if each.answers[detail] >= number}
    return answers


def last_answers(
    store: Store, world: str, ranks: Sequence[int], patience: float
) -> dict[int, Snapshot]:
    found = store.call(*(wire.peek(answer(world, rank)) for rank in ranks), within=patience)
    return {rank: Snapshot.decode(data) for rank, data in zip(ranks, found, strict=True) if data}
