"""The simulator's long run, or the replay of one schedule."""

import argparse
import collections
import concurrent.futures
import contextlib
import sys
import time

from tests.sim import search
from tests.sim.scenarios import SCENARIOS

# Each search with its number of ranks and its bound on pre-emptions.
EXHAUSTIVE = [
    (search.faulted, 2, 0),
    (search.faulted, 3, 0),
    (search.preempted, 2, 2),
    (search.preempted, 3, 1),
]
SEEDED = [
    *[(search.seeded, 2)] * 14,
    *[(search.seeded, 3)] * 3,
    (search.seeded, 4),
    (search.seeded_in_pages, 3),
    (search.seeded_in_pages, 4),
]
BATCH = 100


def seeded(total, first):
    names = list(SCENARIOS)
    for index, seed in enumerate(range(first, first + total, BATCH)):
        explore, size = SEEDED[index // len(names) % len(SEEDED)]
        seeds = range(seed, min(seed + BATCH, first + total))
        yield explore, names[index % len(names)], size, seeds


def run_all(pool, searches, counts):
    """Gives the number of violations."""
    violations = 0
    for each, future in [(each, pool.submit(search.count, *each)) for each in searches]:
        number, violation = future.result()
        before, violations = counts.total(), violations + bool(violation)
        counts[each[0].__name__, each[2]] += number
        if violation or before // 10_000 < counts.total() // 10_000:
            print(violation or f"{counts.total():,} schedules", flush=True)
    return violations


def main():
    parser = argparse.ArgumentParser("python -m tests.sim", description=__doc__)
    parser.add_argument("seed", nargs="?", help="as a failure prints it, such as retry/2/s17")
    parser.add_argument("--seeds", type=int, default=730_000, help="how many seeded schedules")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--only-seeds", action="store_true", help="skip the exhaustive searches")
    parser.add_argument("--paged", action="store_true", help="replay with two ranks on a page")
    arguments = parser.parse_args()
    if arguments.seed:
        with search.paged() if arguments.paged else contextlib.nullcontext():
            return search.replay(arguments.seed)
    bounded = [] if arguments.only_seeds else EXHAUSTIVE
    searches = [(explore, name, *rest) for explore, *rest in bounded for name in SCENARIOS]
    began, counts = time.monotonic(), collections.Counter()
    with concurrent.futures.ProcessPoolExecutor() as pool:
        violations = run_all(pool, [*searches, *seeded(arguments.seeds, arguments.first)], counts)
    for (kind, size), number in counts.items():
        print(f"{kind}, {size} ranks: {number:,}")
    print(f"{counts.total():,} schedules in {time.monotonic() - began:.0f} s, {violations} failed")
    return int(violations > 0)


if __name__ == "__main__":
    sys.exit(main())
