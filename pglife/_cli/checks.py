"""What ``pglife doctor`` flags. Pure."""

import collections
from collections.abc import Iterator, Mapping, Sequence

import attrs

from pglife._errors import UsageError
from pglife._rendezvous import devices
from pglife._rendezvous.locating import place
from pglife._rendezvous.placement import Ancestry, Placement
from pglife._rendezvous.roster import Member
from pglife._rendezvous.values import Variables
from pglife._text import name_ranks, one_line, shown
from pglife._torch.backends import accelerator_of

_BY_HAND = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_OURS = ("BACKEND", "TIMEOUT", "RENDEZVOUS_TIMEOUT", "JOB_ID", "TRACE", "WARN_AFTER", "STRICT")


@attrs.frozen(kw_only=True)
class Facts:
    """What a rank knows about itself."""

    rank: int
    host: str
    device: str
    backend: str
    interface: str
    loopback: bool  # gloo or NCCL would use a loopback interface
    unknown_interface: bool
    torch: str
    pglife: str
    descriptors: int
    stale: list[str]


@attrs.frozen
class Flag:
    fatal: bool
    problem: str
    remedy: str


def stale_variables(environ: Mapping[str, str], placement: Placement) -> list[str]:
    """Those that nothing reads, and those that hide the launcher's own."""
    env = Variables(environ)
    ours = (name for name in environ if name.startswith("PGLIFE_"))
    names = [name for name in ours if name.removeprefix("PGLIFE_") not in _OURS]
    if placement.source == "a single process":
        names += [*_BY_HAND, "TORCHELASTIC_RUN_ID"]
    elif placement.source == "env://":
        rest = {name: value for name, value in environ.items() if name not in _BY_HAND[:4]}
        try:
            hidden = place(rest, Ancestry())
        except UsageError:
            hidden = placement
        if hidden.size > 1 and (hidden.rank, hidden.size) != (placement.rank, placement.size):
            names += ["RANK", "WORLD_SIZE"]
    return [f"{one_line(name)}={shown(env.text(name))}" for name in names if env.has(name)]


def flags(facts: Sequence[Facts], members: Sequence[Member]) -> Iterator[Flag]:
    for package in ("torch", "pglife"):
        by_version = collections.defaultdict(list)
        for each in facts:
            by_version[getattr(each, package)].append(each.rank)
        if len(by_version) > 1:
            sides = "; ".join(f"{one_line(v)} on {name_ranks(r)}" for v, r in by_version.items())
            remedy = "Run every rank from one environment or image."
            yield Flag(False, f"the versions of {package} differ: {sides}", remedy)
    for adapter in filter(None, map(accelerator_of, {each.backend for each in facts})):
        try:
            devices.require_own_gpus(members, 1, may_share=not adapter.refuses_sharing)
        except UsageError as error:
            problem, _, remedy = str(error).partition(". ")
            yield Flag(True, problem, remedy)
    choose = "Unset GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME, or name one that `ip addr` lists"
    if ranks := [each.rank for each in facts if each.unknown_interface]:
        yield Flag(
            True, f"the chosen interface does not exist on {name_ranks(ranks)}", f"{choose}."
        )
    if len({each.machine for each in members}) > 1 and (
        ranks := [each.rank for each in facts if each.loopback]
    ):
        problem = f"the job spans hosts, but {name_ranks(ranks)} would use a loopback interface"
        yield Flag(True, problem, f"{choose} and that the other hosts reach.")
    # A gloo group takes a socket for each peer, and rank 0 serves up to five more for each.
    least, enough = 8 * len(facts) + 32, 16 * len(facts) + 512
    if low := [each for each in facts if each.descriptors < enough]:
        limit = min(each.descriptors for each in low)
        problem = f"the descriptor limit is {limit} on {name_ranks(each.rank for each in low)}"
        yield Flag(limit < least, problem, f"Run `ulimit -n {max(4096, enough)}` before the job.")
    if stale := [each for each in facts if each.stale]:
        problem = f"stale variables on {name_ranks(each.rank for each in stale)}"
        remedy = "Unset them: they are misspelt, left from another job, or hide the launcher's own."
        yield Flag(False, f"{problem}: {', '.join(stale[0].stale)}", remedy)
