"""A rank's view of the job's members: a summary of all, and the few that it has had to look up."""

import contextlib
from collections.abc import Iterable, Sequence
from typing import Any

import attrs

from pglife._core import keys, ops
from pglife._core.job import BRIEFLY, Job
from pglife._core.ports import Store, StoreLost
from pglife._errors import UsageError
from pglife._rendezvous import devices
from pglife._rendezvous.hosts import Hosts
from pglife._rendezvous.roster import Invitation, Member, own_address, with_local_ranks


def _as_hosts(value: Any) -> Hosts:
    return value if isinstance(value, Hosts) else Hosts(**value)


@attrs.frozen(kw_only=True)
class Summary:
    """What the meeting has found out about all the members, or about those on some machines."""

    size: int
    machines: Hosts = attrs.field(converter=_as_hosts)
    nodes: Hosts = attrs.field(converter=_as_hosts)  # Here each launcher counts as a host.
    worlds: int  # the most worlds that any member has been in
    stranger: int  # a rank on another machine than rank 0's, or 0 if there is none
    may_narrow: bool  # Listening on loopback is enough.
    is_settled: bool  # Every member already listens as `may_narrow` says.
    has_own_gpus: bool  # No two members would share a GPU, in this or any stage.
    chosen_apart: bool  # Each member is on a GPU of its own already.

    @staticmethod
    def of(members: Sequence[Member], invitation: Invitation) -> "Summary":
        """Summarise these members, which are in the order of their ranks."""
        machines = Hosts.of(each.machine for each in members)
        has_own_gpus = False
        leader = invitation.leader
        is_one_host = machines.count == 1 and len(members) == invitation.size
        may_narrow = is_one_host and all(each.may_narrow for each in members)
        with contextlib.suppress(UsageError):
            devices.require_own_gpus(with_local_ranks(members), leader.gpus_wanted)
            has_own_gpus = True
        return Summary(
            size=len(members),
            machines=machines,
            nodes=Hosts.of((each.machine, each.node) for each in members),
            worlds=max(each.worlds for each in members),
            stranger=next((each.rank for each in members if each.machine != leader.machine), 0),
            may_narrow=may_narrow,
            is_settled=all(each.is_narrow == may_narrow for each in members),
            has_own_gpus=has_own_gpus,
            chosen_apart=devices.chosen_apart(members),
        )

    @staticmethod
    def joined(parts: Sequence["Summary"]) -> "Summary":
        """Join the summaries of consecutive ranks. No two parts may share a machine or a GPU."""
        return Summary(
            size=sum(each.size for each in parts),
            machines=Hosts.of((n, host) for n, each in enumerate(parts) for host in each.machines),
            nodes=Hosts.of((n, node) for n, each in enumerate(parts) for node in each.nodes),
            worlds=max(each.worlds for each in parts),
            stranger=next((each.stranger for each in parts if each.stranger), 0),
            may_narrow=all(each.may_narrow for each in parts),
            is_settled=all(each.is_settled for each in parts),
            has_own_gpus=all(each.has_own_gpus for each in parts),
            chosen_apart=all(each.chosen_apart for each in parts),
        )


class Directory(Sequence[Member]):
    """The job's members by rank, which are read from the store as they are needed.

    Any thread may use it. It fetches at once the members that a report needs when the store has
    gone.
    """

    def __init__(self, summary: Summary, store: Store, job: str, rank: int, within: float) -> None:
        self.summary = summary
        self._store = store
        self._job = job
        self._rank = rank
        self._known: dict[int, Member] = {}
        around = ((rank + step) % summary.size for step in (-1, 1))
        self._fetch({0, summary.stranger, *around, *summary.machines.beside(rank)}, within)

    def __len__(self) -> int:
        return self.summary.size

    def __getitem__(self, rank: int) -> Member:  # type: ignore[override]
        if not 0 <= rank < len(self):
            raise IndexError(rank)
        return self._known.get(rank) or self.some([rank], BRIEFLY)[0]

    def some(self, ranks: Sequence[int], within: float) -> list[Member]:
        """Return these members, with a placeholder for each that the store cannot give in time."""
        with contextlib.suppress(StoreLost):
            self._fetch(ranks, within)
        return [self._known.get(rank) or Member.unknown(rank) for rank in ranks]

    def _fetch(self, ranks: Iterable[int], within: float) -> None:
        if not (wanted := [rank for rank in ranks if rank not in self._known]):
            return
        peeks = (ops.peek(keys.slot(self._job, rank)) for rank in wanted)
        for slot in filter(None, self._store.call(*peeks, within=within)):
            member = Member.decode(slot)
            if member.local_rank is None:
                local = self.summary.machines.beside(member.rank).index(member.rank)
                member = attrs.evolve(member, local_rank=local)
            self._known[member.rank] = member

    @property
    def here(self) -> list[Member]:
        """The members on this rank's machine, including itself."""
        return [self[rank] for rank in self.summary.machines.beside(self._rank)]

    @property
    def public_address(self) -> str:
        """The address at which the job's other hosts reach this rank, or loopback on one host."""
        me = self[self._rank]
        summary = self.summary
        remote = summary.stranger if me.machine == self[0].machine else 0
        return own_address(me, self[remote]) if summary.stranger else "127.0.0.1"


def directory_of(job: Job) -> Directory:
    """Return the job's members with their real type, which the core does not know."""
    assert isinstance(job.members, Directory)
    return job.members
