"""The problems that ``pglife doctor`` looks for in the facts that it has gathered from the ranks.

Nothing here talks to another rank, so it can be tested without a job.
"""

import collections
from collections.abc import Iterator, Mapping, Sequence

import attrs

from pglife._errors import UsageError
from pglife._options import variables
from pglife._rendezvous import devices
from pglife._rendezvous.locating import place
from pglife._rendezvous.placement import Ancestry, Placement
from pglife._rendezvous.roster import Member
from pglife._rendezvous.values import Variables
from pglife._text import name_ranks, one_line, shown
from pglife._torch.backends import accelerator_of

# torch's `env://` reads these, and people set them by hand.
_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_ADDRESS_VARIABLES = ("MASTER_ADDR", "MASTER_PORT")


@attrs.frozen(kw_only=True)
class RankFacts:
    """What a rank knows about itself."""

    rank: int
    host: str
    device: str
    backend: str
    interface: str
    loopback: bool  # gloo or NCCL would use a loopback interface.
    unknown_interface: bool  # The interface that is chosen for gloo does not exist.
    torch: str  # the version of torch
    pglife: str  # the version of pglife
    descriptors: int  # the limit on open files
    stale: list[str]  # the result of `stale_variables`


@attrs.frozen
class Flag:
    """One problem and its remedy. A fatal problem would keep a job from running."""

    fatal: bool
    problem: str
    remedy: str


def stale_variables(environ: Mapping[str, str], placement: Placement) -> list[str]:
    """Return the variables that nothing reads or that hide the launcher's, as ``NAME=value``."""
    env = Variables(environ)
    names = variables.unknown(environ)
    if placement.source == "a single process":
        names += [*_RANK_VARIABLES, *_ADDRESS_VARIABLES, "TORCHELASTIC_RUN_ID"]
    elif placement.source == "env://":
        rest = {name: value for name, value in environ.items() if name not in _RANK_VARIABLES}
        try:
            hidden = place(rest, Ancestry())
        except UsageError:
            hidden = placement
        if hidden.size > 1 and (hidden.rank, hidden.size) != (placement.rank, placement.size):
            names += ["RANK", "WORLD_SIZE"]
    return [f"{one_line(name)}={shown(env.text(name))}" for name in names if env.has(name)]


def flags(facts: Sequence[RankFacts], members: Sequence[Member]) -> Iterator[Flag]:
    """Yield every problem with these ranks."""
    yield from _differing_versions(facts)
    yield from _missing_gpus(facts, members)
    yield from _unusable_interfaces(facts, members)
    yield from _too_few_descriptors(facts)
    yield from _stale_environments(facts)


def _differing_versions(facts: Sequence[RankFacts]) -> Iterator[Flag]:
    for package in ("torch", "pglife"):
        by_version = collections.defaultdict(list)
        for each in facts:
            by_version[getattr(each, package)].append(each.rank)
        if len(by_version) > 1:
            sides = "; ".join(
                f"{one_line(version)} on {name_ranks(ranks)}"
                for version, ranks in by_version.items()
            )
            remedy = "Run every rank from one environment or image."
            yield Flag(False, f"the versions of {package} differ: {sides}", remedy)


def _missing_gpus(facts: Sequence[RankFacts], members: Sequence[Member]) -> Iterator[Flag]:
    for adapter in filter(None, map(accelerator_of, {each.backend for each in facts})):
        try:
            devices.require_own_gpus(members, 1, may_share=not adapter.refuses_sharing)
        except UsageError as error:
            problem, _, remedy = str(error).partition(". ")
            yield Flag(True, problem, remedy)


def _unusable_interfaces(facts: Sequence[RankFacts], members: Sequence[Member]) -> Iterator[Flag]:
    choose = "Unset GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME, or name one that `ip addr` lists"
    if ranks := [each.rank for each in facts if each.unknown_interface]:
        problem = f"the chosen interface does not exist on {name_ranks(ranks)}"
        yield Flag(True, problem, f"{choose}.")
    spans_hosts = len({each.machine for each in members}) > 1
    ranks = [each.rank for each in facts if each.loopback]
    if spans_hosts and ranks:
        problem = f"the job spans hosts, but {name_ranks(ranks)} would use a loopback interface"
        yield Flag(True, problem, f"{choose} and that the other hosts reach.")


def _too_few_descriptors(facts: Sequence[RankFacts]) -> Iterator[Flag]:
    # A gloo group takes a socket for each peer, and rank 0 serves up to five more for each.
    least = 8 * len(facts) + 32
    enough = 16 * len(facts) + 512
    if low := [each for each in facts if each.descriptors < enough]:
        limit = min(each.descriptors for each in low)
        problem = f"the descriptor limit is {limit} on {name_ranks(each.rank for each in low)}"
        yield Flag(limit < least, problem, f"Run `ulimit -n {max(4096, enough)}` before the job.")


def _stale_environments(facts: Sequence[RankFacts]) -> Iterator[Flag]:
    if stale := [each for each in facts if each.stale]:
        problem = f"stale variables on {name_ranks(each.rank for each in stale)}"
        remedy = "Unset them: they are misspelt, left from another job, or hide the launcher's own."
        yield Flag(False, f"{problem}: {', '.join(stale[0].stale)}", remedy)
