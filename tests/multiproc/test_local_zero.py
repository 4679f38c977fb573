"""A stage without ``LOCAL_RANK`` 0 is refused if, and only if, that would lose work."""

import argparse
import inspect
import logging
import os
from pathlib import Path

import torch
import torch.distributed as dist

import pglife

LOST, KEPT = [], []


def lost(function):
    LOST.append(function)
    return function


def kept(function):
    KEPT.append(function)
    return function


def save():
    Path("saved").touch()


def is_main():
    return int(os.getenv("LOCAL_RANK", "0")) == 0


def say(text):
    logging.getLogger("user").info(text)


class Trainer:
    def __init__(self):
        self.gpu = int(os.environ["LOCAL_RANK"])

    def fit(self):
        for epoch in range(2):
            if self.gpu == 0 and epoch % 2 == 0:
                save()


@kept
def only_shows_things(args):
    if args.local_rank == 0:
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(message)s"))
        logging.Logger("user").addHandler(handler)
        lines = []
        lines.append(f"{torch.cuda.is_available()} {torch.cuda.device_count()}")
        print("\n".join(lines))
    save()


@lost
def by_an_argument(args):
    if args.local_rank in (-1, 0):
        save()


@lost
def by_the_environment(args):
    if os.environ["LOCAL_RANK"] == "0":
        torch.save(1, "saved")


@lost
@torch.no_grad()
def by_a_copy(args):
    rank, local = dist.get_rank(), int(os.environ.get("LOCAL_RANK", -1))
    if not local:
        torch.save(rank, "saved")


@lost
def by_an_early_return(args):
    if args.local_rank > 0:
        return
    save()


@lost
def by_a_helper(args):
    is_first = is_main()
    if is_first:
        say("saving")
    if is_first:
        save()


@lost
def by_a_method(args):
    Trainer().fit()


@lost
def by_a_keyword(args):
    args.model.save_pretrained("saved", is_main_process=args.local_rank == 0)


@kept
def only_prints(args):
    if args.local_rank not in (-1, 0):
        dist.barrier()
    if args.local_rank == 0:
        dist.barrier()
        loss = args.loss.item()
        print(loss, os.getcwd())
        say("done")
    save()


@kept
def holds_something_else(args):
    local_rank = dist.get_rank()
    if local_rank == 0:
        save()


@kept
def holds_another_number(args):
    if args.other.local_rank == 0:
        save()


@kept
def is_overwritten(args):
    args.local_rank = dist.get_rank()
    if args.local_rank == 0:
        save()


@kept
def has_another_way(args):
    if is_main() or dist.get_rank() == 0:
        save()


@kept
def means_another_rank(args):
    if args.local_rank in (0, 2):
        save()


def arguments():
    local_rank = int(os.environ["LOCAL_RANK"])
    return argparse.Namespace(local_rank=local_rank, other=argparse.Namespace(local_rank=0))


def in_a_block(ranks):
    local_rank = int(os.environ["LOCAL_RANK"])
    with pglife.stage("block", ranks=ranks) as stage:
        if stage.member and local_rank == 0:
            save()


def by_a_non_member():
    with pglife.stage("block", ranks=[1, 2]):
        if is_main():
            save()


def in_a_split(saver):
    with pglife.split("split", {"a": [0], "b": [1, 2]}) as stage:
        if stage.part == saver and is_main():
            save()


def outcome(function, *args):
    """Return the function's error, if any, and whether it has saved."""
    error = None
    try:
        function(*args)
    except pglife.PglifeError as raised:
        error = raised
    with pglife.stage("look"):
        has_saved = os.path.exists("saved")
    with pglife.stage("tidy"):
        Path("saved").unlink(missing_ok=True)
    return error, has_saved


def test_a_stage_is_refused_if_nobody_would_do_the_work_of_local_rank_0(jobs):
    def program():
        os.environ["LOCAL_RANK"] = os.environ["RANK"]
        subset = pglife.stage("subset", ranks=[1, 2])
        refused = {each.__name__: outcome(subset(each), arguments()) for each in LOST}
        refused["block"] = outcome(in_a_block, [1, 2])
        refused["split"] = outcome(in_a_split, "b")
        refused["map"] = outcome(lambda: pglife.map(by_a_method, [1], ranks_each=1))
        passed = {each.__name__: outcome(subset(each), arguments()) for each in KEPT}
        passed["with rank 0"] = outcome(in_a_block, [1, 0])
        passed["non-member"] = outcome(by_a_non_member)
        passed["split"] = outcome(in_a_split, "a")
        del os.environ["LOCAL_RANK"]
        return refused, passed

    results = jobs.run(program, 3)
    for refused, passed in results:
        assert passed == dict.fromkeys(passed, (None, True))
        for name, (error, has_saved) in refused.items():
            assert pglife.caused_by(error, pglife.UsageError), name
            assert not has_saved, name
    error, _ = results[1][0]["by_an_argument"]
    line = inspect.getsourcelines(by_an_argument)[1] + 2
    assert type(error) is pglife.UsageError
    assert f"`args.local_rank in (-1, 0)` at test_local_zero.py:{line}," in str(error)
    assert "is 1, 2 for the members on this host. Test `dist.get_rank() == 0`" in str(error)
