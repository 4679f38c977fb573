"""Records the evidence of each mistake, or of those that are named, from real processes.

Run `python -m tests.stored.write_mistakes [NAME...]` with the `libraries` extra. It prints each
job's output, so that you can read the reports.
"""

import importlib
import multiprocessing
import os
import sys
import tempfile

from pglife._diagnostics import advice
from tests.support import mistakes, recordings
from tests.support.jobs import DEADLINE, by_hand, free_port

LIBRARIES = {"trainer": "transformers.trainer", "lightning": "lightning", "logged": "lightning"}


def rank_of(name, rank, port):
    program, size = mistakes.MISTAKES[name]
    variables = {**by_hand(rank, size, port), "LOCAL_RANK": rank, "LOCAL_WORLD_SIZE": size}
    os.environ.update({key: str(value) for key, value in variables.items()})
    first = advice._first

    def record(case):
        if not (recordings.FOLDER / f"{name}.json").exists():
            recordings.write(name, case)
        return case

    advice._first = lambda rules, case: first(rules, record(case))
    mistakes.run(program)


def main(names):
    recordings.FOLDER.mkdir(exist_ok=True)
    for module in ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.pipelining"):
        importlib.import_module(module)
    for name in names:
        print(f"\n##### {name}", flush=True)
        for word in filter(name.__contains__, LIBRARIES):
            importlib.import_module(LIBRARIES[word])
        (recordings.FOLDER / f"{name}.json").unlink(missing_ok=True)
        port = free_port()
        start = multiprocessing.get_context("fork").Process
        size = mistakes.MISTAKES[name][1]
        ranks = [start(target=rank_of, args=(name, rank, port)) for rank in range(size)]
        for each in ranks:
            each.start()
        for each in ranks:
            each.join(DEADLINE)
            each.kill()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(sys.argv[1:] or list(mistakes.MISTAKES))
