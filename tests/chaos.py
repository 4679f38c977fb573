"""A seeded soak: random programs with random faults, several jobs at a time.

    python -m tests.chaos --stages 4000 --faults 2000

A job is a series of rounds. Each round is a tree of stages with one fault or none, and a job can
end with a kill or a Ctrl-C. Every rank draws the same plan, and so knows what should happen. Each
fault must leave one report on disk. One job in six runs on emulated GPUs, where that is possible.
"""

import argparse
import collections
import concurrent.futures
import copy
import functools
import itertools
import os
import random
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import attrs
import torch
import torch.distributed as dist

import pglife
from pglife._history import jobs as history
from pglife._history import reports
from pglife._storage.local import LocalLocation
from tests.emulator import build, environment
from tests.support import oddities, timings, waits
from tests.support.accelerators import Accelerator
from tests.support.jobs import Jobs, Zygote
from tests.support.training import total

ROUNDS = 12
# Those that are quick to set up, in any stage.
WAITS = (*waits.CALLS, "backward", "full_tensor", "fsdp_forward", "fsdp_backward", "zero_step")
ON_ANY_DEVICE = "sum", "ddp", "lockstep", "barrier", "group", "map", "transfer"
OPERATIONS = {
    **dict.fromkeys(ON_ANY_DEVICE, 40),
    "ring": 40,
    **dict.fromkeys(WAITS, 5),
    **dict.fromkeys(oddities.HEALTHY, 2),
}
FAULTS = {
    "none": 4,
    "raise": 4,
    "wrong stage": 2,
    "skip": 4,
    "stop": 1,
    **dict.fromkeys(oddities.MISTAKES, 0.6),
}


class Boom(Exception):
    pass


@attrs.define(eq=False)
class Node:
    name: str
    kind: str
    outer: list  # the job ranks that enter it
    parts: list  # of job ranks
    bodies: list  # for each part, its operations and nodes
    retried: bool  # it, or a stage around it, runs again after a Boom

    def walk(self):
        yield self
        for step in itertools.chain(*self.bodies):
            if isinstance(step, Node):
                yield from step.walk()


@attrs.define
class Fault:
    kind: str
    rank: int
    node: Node
    step: int
    delay: float
    wait: str  # the one that is skipped
    spent: bool = False


def draw_tree(draws, ranks, name, depth=2, retried=False):
    kind = draws.choice(["stage", "reuse", "retry", "subset", "split"])
    order, cut = draws.sample(ranks, len(ranks)), draws.randint(1, len(ranks))
    parts = {"subset": [order[:cut]], "split": [order[:cut], order[cut:]]}.get(kind, [ranks])
    node = Node(name, kind, ranks, [part for part in parts if part], [], retried or kind == "retry")
    for index, part in enumerate(node.parts):
        node.bodies.append(
            [
                draw_tree(draws, part, f"{name}.{index}{step}", depth - 1, node.retried)
                if depth and draws.random() < 0.4
                else draws.choices(list(OPERATIONS), list(OPERATIONS.values()))[0]
                for step in range(draws.randint(0, 3))
            ]
        )
    return node


def draw_round(draws, size, name, on_gpus):
    tree = draw_tree(draws, list(range(size)), name)
    (kind,) = draws.choices(list(FAULTS), list(FAULTS.values()))
    node = draws.choice(list(tree.walk()))
    index = draws.randrange(len(node.parts))
    ranks = node.outer if kind == "wrong stage" else node.parts[index]
    if kind not in ("none", "stop") and len(ranks) == 1:
        kind = "raise"
    if on_gpus and kind in oddities.MISTAKES:  # Those are written for the CPU.
        kind = "skip"
    step, delay = draws.randint(0, len(node.bodies[index])), draws.uniform(0, 0.03)
    rank = ranks[-1] if kind == "skip" or kind in oddities.MISTAKES else draws.choice(ranks)
    return tree, Fault(kind, rank, node, step, delay, "barrier" if on_gpus else draws.choice(WAITS))


def operate(operation, s):
    if s.device.type != "cpu" and operation not in ON_ANY_DEVICE:
        operation = "sum"
    if operation == "map":
        assert pglife.map(lambda item: item * total(), range(3)) == [0, 1, 2]
    elif operation == "transfer" and s.size > 1:
        with pglife.split("transfer", {"from": [0], "to": range(1, s.size)}) as pair:
            state = {"weight": torch.full([2], float(s.rank), device=s.device)}
            pair.transfer(state, source="from")
            assert state["weight"].tolist() == [0, 0]
    elif operation == "sum":
        assert total(2**s.job_rank) == sum(2**rank for rank in s.ranks)
    elif operation == "ddp":
        net = s.ddp(torch.nn.Linear(1, 1))
        net(torch.tensor([[float(s.rank)]], device=s.device)).sum().backward()
        assert abs(net.module.weight.grad.item() - (s.size - 1) / 2) < 1e-5
    elif operation == "ring" and s.size > 1:
        value = torch.zeros(1)
        receiving = dist.irecv(value, (s.rank - 1) % s.size)
        dist.send(torch.tensor([float(s.rank)]), (s.rank + 1) % s.size)
        receiving.wait()
        assert value.item() == (s.rank - 1) % s.size
    elif operation == "lockstep":
        assert [total() for _ in s.lockstep(range(2))] == [s.size] * 2
    elif operation == "barrier":
        s.barrier()
        dist.barrier()
    elif operation in WAITS and s.size > 1:
        waits.WAITS[operation](s)()
    elif operation in oddities.HEALTHY and s.size > 1:
        oddities.HEALTHY[operation](s)
    elif operation == "group":
        with pglife.group() as side:
            assert total(group=side) == s.size


def run_node(node, fault, entered):
    me = pglife.current().job_rank
    here = fault is not None and fault.node is node

    def body():
        s = pglife.current()
        entered.add(node.name)
        (steps,) = (
            steps for part, steps in zip(node.parts, node.bodies, strict=True) if me in part
        )
        for index, step in enumerate([*steps, None]):
            if here and index == fault.step and fault.rank in s.ranks:
                strike(fault, s)
            run_node(step, fault, entered) if isinstance(step, Node) else operate(step, s)

    name = node.name + "?" * (here and fault.kind == "wrong stage" and fault.rank == me)
    parts = [[node.outer.index(rank) for rank in part] for part in node.parts]
    if node.kind == "split":
        pglife.split(name, {str(index): part for index, part in enumerate(parts)})(body)()
    else:
        retries = {"retries": 1, "retry_on": Boom} if node.kind == "retry" else {}
        pglife.stage(name, ranks=parts[0], reuse=node.kind == "reuse", **retries)(body)()


def strike(fault, s):
    if fault.kind == "raise" and fault.rank == s.job_rank and not fault.spent:
        fault.spent = True
        time.sleep(fault.delay * (fault.delay < 0.015))
        raise Boom
    if fault.kind == "skip":
        call = waits.WAITS[fault.wait](s)
        if fault.rank != s.job_rank:
            call()
        s.barrier()  # or a later collective would stand in for the skipped one
    if fault.kind in oddities.MISTAKES:
        oddities.MISTAKES[fault.kind](s)
        s.barrier()


def signal_self(script):
    """From a shell, so that the signal lands at any instruction."""
    return subprocess.Popen(["sh", "-c", script.replace("PID", str(os.getpid()))])


def check_round(tree, fault, me, entered, is_strict):
    stopper = error = None
    if fault.kind == "stop" and fault.rank == me:
        pause = 40 * fault.delay
        stopper = signal_self(
            f"sleep {fault.delay:f}; kill -STOP PID; sleep {pause:f}; kill -CONT PID"
        )
    try:
        run_node(tree, fault, entered)
    except (Boom, pglife.StageError) as raised:
        error = copy.copy(raised)  # its traceback would keep this frame, and the work in it, alive
    if stopper:
        stopper.wait(60)
    expected = {
        "raise": None
        if fault.node.retried
        else Boom
        if me == fault.rank
        else pglife.PeerFailedError,
        "wrong stage": pglife.StageMismatchError,
        **dict.fromkeys(["skip", *oddities.MISTAKES], pglife.DeadlockError),
        "root": pglife.StageMismatchError if is_strict else pglife.DeadlockError,
    }.get(fault.kind)
    context = f"round {tree.name}, {fault.kind} ({fault.wait}) on rank {fault.rank}: {error!r}"
    assert (error and type(error)) is expected, context
    if isinstance(error, pglife.StageError):
        members = next(part for part in [*fault.node.parts, [fault.rank]] if fault.rank in part)
        if (fault.kind, fault.wait, len(members)) == ("skip", "full_tensor", 2):
            assert error.ranks == (members[0],), context  # of two, it is the one that gathers alone
            return
        assert fault.rank in error.ranks, context
        # Of two ranks that merely disagree, neither is the odd one.
        is_a_barrier = fault.kind == "skip" and fault.wait.endswith("barrier")
        is_a_tie = is_a_barrier or fault.kind in ("wrong stage", "root", "tag")
        assert len(error.ranks) <= 1 + is_a_tie, context


def plan(seed, on_gpus):
    draws = random.Random(seed)
    size, ending = draws.randint(2, 4), draws.choice([None, "KILL", "INT", "INT"])
    count = draws.randint(0, 2) if ending else ROUNDS
    rounds = [draw_round(draws, size, str(number), on_gpus) for number in range(count)]
    return draws, size, rounds, ending, draws.randrange(size)


def program(seed, on_gpus):
    draws, size, rounds, ending, victim = plan(seed, on_gpus)
    me, entered, delay = int(os.environ["RANK"]), set(), draws.uniform(0, 0.1)
    warnings.filterwarnings("ignore", ".* is deprecated")
    with pglife.world(strict=(is_strict := seed % 3 == 0)):
        for tree, fault in rounds:
            check_round(tree, fault, me, entered, is_strict)
        if not ending:
            return entered, None, None
    finished = 0
    try:
        with pglife.world():
            if me == victim:
                # Python drops a KeyboardInterrupt that lands in a finaliser, so press again.
                signal_self(
                    f"sleep {delay:f}; kill -{ending} PID; sleep 5; "
                    f'[ "$(cut -d" " -f4 /proc/$$/stat)" = PID ] && kill -{ending} PID'
                )
            for finished in range(10_000):
                run_node(draw_tree(draws, list(range(size)), f"last{finished}"), None, entered)
    except pglife.StageError as error:
        return entered, finished, error


def check_reports(folder, rounds, ending, victim):
    """Each fault has left one report, in their order, which blames the right rank."""
    (job,) = history.all_in(LocalLocation(str(folder)))
    paths = Path(job.path).glob("failure-*")
    found = [reports.read(LocalLocation(str(each))) for each in paths]
    assert all(each and each.stacks for each in found), found
    found.sort(key=lambda each: each.time)
    faults = [fault for _, fault in rounds if fault.kind not in ("none", "stop")]
    causes = "\n".join(each.cause for each in found)
    # A second Ctrl-C, or one that strikes as the world closes, also ends the rank by itself.
    assert len(found) - len(faults) in {None: [0], "KILL": [1], "INT": [1, 2]}[ending], causes
    for fault, report in zip(faults, found, strict=False):
        is_a_tie = (fault.kind, fault.wait) == ("skip", "full_tensor")
        assert fault.rank in report.ranks or is_a_tie, f"{fault.kind}\n{causes}"
    assert all(each.ranks == [victim] for each in found[len(faults) :]), causes
    assert job.state == ("failed" if ending else "finished"), job


def run_job(jobs, seed, start=None):
    """Returns how many stages and faults it had. With `start`, it runs on an accelerator."""
    on_gpus = start is not None
    _, size, rounds, ending, victim = plan(seed, on_gpus)
    from tests import chaos  # so that the ranks import it too, rather than __main__

    program = functools.partial(chaos.program, seed, on_gpus)
    job = (start or jobs.start)(program, size, tidy=not ending, PGLIFE_FOLDER="run")
    codes = job.wait()
    if ending:
        assert codes[victim] == {"KILL": -9, "INT": -2}[ending], f"{codes}\n{job.output}"
        survivors = job[:victim] + job[victim + 1 :]
        entered, finished, errors = zip(*(each.result for each in survivors), strict=True)
        for error in errors:
            assert error.ranks == (victim,), error
            lost = type(error) is pglife.PeerLostError
            assert lost or (ending == "INT" and pglife.caused_by(error, KeyboardInterrupt)), error
        # With the store's host goes the verdict, which some ranks may not yet have read.
        assert max(finished) - min(finished) <= (victim == 0), finished
    else:
        entered = [each[0] for each in job.results]
        # gloo itself logs a monitored barrier that is aborted.
        lines = (each for each in job.output.splitlines() if "monitoredBarrier" not in each)
        assert all("starting attempt" in line for line in lines), job.output
    check_reports(jobs.folder / "run", rounds, ending, victim)
    tally = collections.Counter(fault.kind for _, fault in rounds if fault.kind != "none")
    return tally + collections.Counter({"stages": len(set().union(*entered)), ending: bool(ending)})


def run_on_the_emulator(jobs, seed):
    way = environment.chosen_way()
    accelerator = Accelerator(jobs, "nccl", way)
    accelerator.emulator_folder.mkdir()
    jobs.variables.update(environment.file_variables(accelerator.emulator_folder))
    jobs.variables.update(environment.loader_variables() | environment.guesses(way))
    jobs.variables["CUDA_MODULE_LOADING"] = "LAZY"
    tally = run_job(jobs, seed, accelerator.start)
    assert not (complaints := accelerator.take_complaints()), complaints
    return tally


def soak(seeds, enough):
    zygote, tally = Zygote("tests.chaos"), collections.Counter()
    emulated = None
    if not build.obstacle():
        emulated = Zygote("tests.emulator.preload", variables=environment.loader_variables())
    for seed in seeds:
        if enough(tally):
            break
        try:
            own, run = (emulated, run_on_the_emulator) if seed % 6 == 5 else (None, None)
            with tempfile.TemporaryDirectory() as home, Jobs(own or zygote, Path(home)) as jobs:
                tally += run(jobs, seed) if own else run_job(jobs, seed)
        except AssertionError as error:
            print(f"seed {seed} FAILED: {error}", flush=True)
            tally["failed"] += 1
    for each in filter(None, [zygote, emulated]):
        each.close()
    return tally


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    for name, default in {"stages": 4000, "faults": 2000, "seed": 0, "jobs": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    chosen = parser.parse_args()
    os.environ["RES_OPTIONS"] = "attempts:0"
    timings.assign(timings.PATIENT)

    def enough(tally):
        faults = tally.total() - tally["stages"] - tally["failed"]
        shares = tally["stages"] / chosen.stages, faults / chosen.faults
        return min(shares) * chosen.jobs >= 1 or tally["failed"] > 3

    lanes = [itertools.count(chosen.seed + lane, chosen.jobs) for lane in range(chosen.jobs)]
    with concurrent.futures.ThreadPoolExecutor(chosen.jobs) as pool:
        tally = sum(pool.map(lambda seeds: soak(seeds, enough), lanes), collections.Counter())
    print(", ".join(f"{name}: {count}" for name, count in tally.most_common()))
    return bool(tally["failed"])


if __name__ == "__main__":
    sys.exit(main())
