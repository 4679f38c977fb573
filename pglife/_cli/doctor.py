"""``pglife doctor``, which checks that a job would run.

It is started on every rank, as the job would be. The ranks meet, compare their facts
(``checks.py``), and then time an all-reduce in a real stage.
"""

import collections
import contextlib
import functools
import json
import os
import resource
import socket
import statistics
import sys
import time

import attrs
import torch
import torch.distributed as dist

from pglife._api.stage import stage
from pglife._api.world import world
from pglife._cli import checks
from pglife._cli.checks import Flag, RankFacts
from pglife._cli.style import paint
from pglife._core import keys
from pglife._core.barrier import Barrier, decision_in, sign
from pglife._core.ports import StoreLost
from pglife._diagnostics.failure import cause_of
from pglife._errors import RendezvousError, StageError, UsageError
from pglife._groups import hardware, torch_support
from pglife._rendezvous import devices, network, roster
from pglife._rendezvous.ancestry import this_process
from pglife._rendezvous.locating import place
from pglife._rendezvous.meeting import meet
from pglife._rendezvous.placement import Placement
from pglife._rendezvous.rendezvous import Session
from pglife._rendezvous.values import Variables
from pglife._text import duration, name_ranks, one_line, printable, shown, table, to_json
from pglife._torch import backends
from pglife._version import version
from pglife._world import opening
from pglife._world.runtime import job_of

_MEGABYTES = 16  # the size of the all-reduce that measures bandwidth


@attrs.define
class _Examination:
    """What the doctor has found so far. Its fields are the keys of the ``--json`` output."""

    launcher: str = ""
    variables: dict[str, str] = attrs.field(factory=dict)
    ranks: list[RankFacts] = attrs.field(factory=list)
    seconds_to_meet: float | None = None
    all_reduce_seconds: float | None = None
    all_reduce_bytes_per_second: float | None = None
    flags: list[Flag] = attrs.field(factory=list)

    @property
    def would_run(self) -> bool:
        return not any(flag.fatal for flag in self.flags)


def run(timeout: float | None, *, as_json: bool) -> int:
    """Run the checks on this rank, and return the exit code.

    Rank 0 prints the report, and so does any rank that could not reach it.
    """
    report = _Examination()
    is_reporter = True
    try:
        placement = place(os.environ, this_process())
        report.launcher = placement.source
        report.variables = dict(placement.variables)
        if placement.warning:
            problem, _, remedy = placement.warning.partition(". ")
            report.flags.append(Flag(False, problem, remedy))
        timeout = timeout or Variables(os.environ).duration("PGLIFE_RENDEZVOUS_TIMEOUT") or 60.0
        _examine(report, placement, timeout)
        is_reporter = placement.rank == 0
        if report.would_run:
            _measure(report, timeout)
    except RuntimeError as error:  # This covers pglife's errors, and those of a backend.
        cause = cause_of(error)
        report.flags.append(Flag(True, printable(cause.headline if cause else str(error)), ""))
    if is_reporter:
        data = {**attrs.asdict(report), "would_run": report.would_run}
        print(json.dumps(data) if as_json else _as_text(report), flush=True)
    elif not report.would_run:
        # A launcher kills rank 0 once another rank has failed, so give it time to print.
        time.sleep(0.5)
    return 0 if report.would_run else 1


def _examine(report: _Examination, placement: Placement, timeout: float) -> None:
    """Meet the other ranks, and add their facts and the problems with them to the report.

    This uses the store alone, so that it works where no backend could connect.
    """
    torch_support.prepare_torch()
    backend = opening.backend_from(Variables(os.environ))
    began = time.monotonic()
    session = meet(placement, timeout, roster.LocalFacts(gpus=hardware.identities(backend)))
    report.seconds_to_meet = time.monotonic() - began
    with session.resources:
        members = session.members.some(range(len(session.members)), timeout)
        try:
            report.ranks = _exchange(session, _facts(session, backend), timeout)
        except StoreLost as error:
            raise RendezvousError(f"the store stopped working: {error}. Try again.") from None
    report.flags += checks.flags(report.ranks, members)


def _facts(session: Session, backend: str) -> RankFacts:
    """Return this rank's facts."""
    me = session.members[session.placement.rank]
    env = Variables(os.environ)
    address = session.members.public_address
    device = "cpu"
    gloo = env.text("GLOO_SOCKET_IFNAME") or network.gloo_interface(address)
    interface = gloo or network.interface_of(address) or "unknown"
    existing = {name for _, name in socket.if_nameindex()}
    if adapter := backends.accelerator_of(backend):
        interface = env.text(adapter.interface_variable) or interface
        device = "none"
        with contextlib.suppress(UsageError):  # `checks.flags` reports this for all ranks.
            (index,) = devices.choose_devices(me.local_rank or 0, len(me.gpus), 1)
            device = f"{adapter.device_type}:{index}"
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return RankFacts(
        rank=me.rank,
        host=me.host,
        device=device,
        backend=backend,
        interface=interface,
        loopback=not {"lo", "lo0"}.isdisjoint(interface.lstrip("=").split(",")),
        unknown_interface=bool(gloo and not existing.issuperset(gloo.split(","))),
        torch=str(torch.__version__),
        pglife=version(),
        descriptors=sys.maxsize if limit == resource.RLIM_INFINITY else limit,
        stale=checks.stale_variables(os.environ, session.placement),
    )


def _exchange(session: Session, mine: RankFacts, timeout: float) -> list[RankFacts]:
    """Send this rank's facts through the store, and return those of every rank."""
    job = job_of(session, timeout)
    ranks = range(len(session.members))
    key = functools.partial(keys.doctor, job.key)

    def meet_at(barrier: Barrier, offer: str = "", *, wait: bool = True) -> bytes:
        result = sign(job, barrier, timeout, offer)
        if not result and wait:
            result = job.store.wait(barrier.result, timeout)
            if not result:
                raise StoreLost(f"a rank did not answer within {duration(timeout)}")
        return result or b""

    def gather(offers: dict[int, str]) -> str:
        return "\n".join(offers[rank] for rank in ranks)

    result = meet_at(Barrier(key("facts"), ranks, gather), to_json(mine).decode())
    lines = decision_in(result).split("\n")
    # Rank 0 waits until all have read the facts, and may then close the store at once.
    with contextlib.suppress(StageError):
        meet_at(Barrier(key("read"), ranks), wait=mine.rank == 0)
    return [RankFacts(**json.loads(line)) for line in lines]


def _measure(report: _Examination, timeout: float) -> None:
    """Run a real stage, and add the latency and bandwidth of its all-reduce to the report."""
    with world(timeout=timeout, rendezvous_timeout=timeout), stage("doctor") as here:

        def all_reduce(elements: int, rounds: int) -> float:
            seconds = []
            for _ in range(rounds + 1):
                tensor = torch.ones(elements, device=here.device)
                began = time.perf_counter()
                dist.all_reduce(tensor)
                total = tensor[-1].item()  # This waits for a GPU to finish.
                seconds.append(time.perf_counter() - began)
                if total != here.size:
                    raise RuntimeError(f"all_reduce gave {total} for a sum of {here.size} ones")
            return statistics.median(seconds[1:])  # The first round only warms up.

        report.all_reduce_seconds = all_reduce(1, 30)
        report.all_reduce_bytes_per_second = _MEGABYTES * 1e6 / all_reduce(_MEGABYTES * 250_000, 5)


def _as_text(report: _Examination) -> str:
    lines = []
    if report.launcher:
        read = " ".join(f"{name}={shown(value)}" for name, value in report.variables.items())
        line = f"launcher: {report.launcher}"
        if read:
            line += f", from {read}"
        lines.append(line)
    alike = collections.defaultdict(list)
    for each in report.ranks:
        row = each.host, each.device, each.backend, each.interface, each.torch, each.pglife
        alike[tuple(map(one_line, row))].append(each.rank)
    if alike:
        heading = "", "host", "device", "backend", "interface", "torch", "pglife"
        rows = [(name_ranks(ranks), *row) for row, ranks in alike.items()]
        lines.append(table([heading, *rows]))
    if report.seconds_to_meet is not None:
        lines.append(f"time to meet: {duration(report.seconds_to_meet)}")
    if report.all_reduce_seconds and report.all_reduce_bytes_per_second:
        lines.append(
            f"all-reduce: {report.all_reduce_seconds * 1e3:.2f} ms for one number, "
            f"{report.all_reduce_bytes_per_second / 1e6:.0f} MB/s for {_MEGABYTES} MB"
        )
    for flag in report.flags:
        label = paint("error", "red") if flag.fatal else paint("warning", "yellow")
        lines.append(f"{label}: {flag.problem}")
        if flag.remedy:
            lines.append(f"  {flag.remedy}")
    if report.would_run:
        lines.append(paint("A job would run.", "green"))
    else:
        lines.append(paint("A job would not run.", "red"))
    return "\n".join(lines)
