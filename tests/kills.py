"""Kills jobs at random instants, saves included. Each must end with an untouched job's bits."""

import argparse
import collections
import functools
import gc
import os
import random
import signal
import tempfile
import time
from pathlib import Path

import pglife
from tests.support import leaks, pipeline
from tests.support.jobs import Jobs, Zygote

STEPS = 2 * pipeline.EPOCHS * pipeline.BATCHES


def start(jobs, folder, size):
    def program():
        with pglife.world():
            print(
                "step", flush=True
            )  # a rank that dies before they have met is the launcher's task
            digest = pipeline.run(folder, lambda step: print("step", flush=True), save_every=0.001)
        gc.collect()  # ZeRO holds its group until then
        return digest

    return jobs.start(program, size)


def survive(jobs, seed, size, kills):
    """Gives the job's results, and a count of where the kills fell."""
    chance, folder, found = random.Random(seed), jobs.folder / f"run{seed}", collections.Counter()
    for _ in range(kills):
        job, steps = start(jobs, folder, size), 1 + chance.randrange(2 * STEPS // kills)
        has_come = functools.partial(_has_come, job, steps)
        leaks.until(has_come, lambda job=job: job.output)
        time.sleep(chance.random() * 0.05)
        victims = chance.choice([job, chance.sample(job, 1)])
        for each in victims:
            each.signal(signal.SIGKILL)
        codes = job.wait()
        assert set(codes) <= {0, 1, -signal.SIGKILL}, job.output
        assert "ResumeError" not in job.output, job.output
        if -signal.SIGKILL in codes:
            found["kills"] += 1
            found["during a save"] += any(map(_is_draft, folder.glob("*-[0-9a-f]*/*-*")))
    results = start(jobs, folder, size).results
    assert not any(map(_is_draft, folder.glob("*-[0-9a-f]*/*-*"))), "a draft is left"
    homes = list(folder.glob("*-[0-9a-f]*"))
    assert len(homes) == 3, "a stage has run again"
    assert all(len(list(each.glob("progress-*"))) <= 1 for each in homes), "old progress is left"
    return results, found


def _is_draft(path):
    return path.name.startswith(("progress-", "finished-")) and not (path / "record.json").exists()


def _has_come(job, steps):
    return job[0].ended() or job[0].output.count("step\n") >= steps


def main():
    parser = argparse.ArgumentParser("python -m tests.kills", description=__doc__)
    parser.add_argument("--kills", type=int, default=200, help="how many, at least")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    arguments = parser.parse_args()
    os.environ["RES_OPTIONS"] = "attempts:0"
    zygote, total = Zygote(), collections.Counter()
    with tempfile.TemporaryDirectory() as folder, Jobs(zygote, Path(folder)) as jobs:
        expected = {size: start(jobs, f"whole{size}", size).results for size in (2, 3)}
        for seed in range(arguments.first, arguments.first + arguments.kills):
            size = 3 if seed % 3 == 2 else 2
            results, found = survive(jobs, seed, size, 8)
            assert results == expected[size], f"seed {seed} ends with other bits"
            total += found + collections.Counter(jobs=1)
            print(dict(total), flush=True)
            if total["kills"] >= arguments.kills:
                break
    zygote.close()


if __name__ == "__main__":
    main()
