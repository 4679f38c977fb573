"""What ranks tell each other as they meet, and the addresses at which they reach each other."""

import collections
import functools
import os
import time
from collections.abc import Sequence
from typing import Any

import attrs

from pglife._core import keys
from pglife._rendezvous import network
from pglife._rendezvous.addresses import is_loopback
from pglife._text import as_strings, from_json, one_line

PROTOCOL = 10


@attrs.frozen(kw_only=True)
class LocalFacts:
    """The GPUs that a rank has and wants, and its count of worlds, as it reports them to meet."""

    gpus: tuple[str, ...] = attrs.field(default=(), converter=as_strings)  # the GPUs that it sees
    device: int | None = None  # the index of the one that it uses, if its group is adopted
    gpus_wanted: int = 1
    worlds: int = 0  # how many worlds it has been in


@attrs.frozen(kw_only=True)
class Member:
    """One rank, as it describes itself in its slot."""

    rank: int
    host: str
    machine: str
    pid: int
    ticket: str  # a random id, which is new for each meeting
    node: str = ""
    local_rank: int | None = None
    address: str = "127.0.0.1"  # this end of its connection to the store
    store_address: str = "127.0.0.1"  # the other end of that connection
    lifeline: int = 0  # a port that is open for as long as it lives
    links: int = 0  # the port for the messages of other ranks
    gpus: tuple[str, ...] = attrs.field(default=(), converter=as_strings)
    gpus_wanted: int = 1
    device: int | None = None
    worlds: int = 0
    is_narrow: bool = False  # It listens on loopback only.
    may_narrow: bool = True

    @staticmethod
    def unknown(rank: int) -> "Member":
        """Return a placeholder for a rank that the store can no longer be asked about."""
        return Member(rank=rank, host="another host", machine="", pid=0, ticket="")

    @staticmethod
    def decode(data: bytes) -> "Member":
        return from_json(data, lambda fields: Member(**fields), "a rank's claim")

    def __str__(self) -> str:
        host = one_line(self.host)
        return f"{host}, pid {self.pid}" if self.pid else host

    def is_same_process(self, other: "Member") -> bool:
        return (self.machine, self.pid) == (other.machine, other.pid)


@attrs.frozen(kw_only=True)
class Invitation:
    """What rank 0 puts in the store for the others to find."""

    key: str
    size: int
    job: str | None
    family: int | None
    leader: Member
    name: str = ""  # the name of the job's history, which is the same in all its worlds
    shares_its_address: bool = False  # as in the job's policy
    protocol: int = PROTOCOL

    @staticmethod
    def decode(data: bytes) -> "Invitation":
        if from_json(data, lambda fields: fields.get("protocol"), "an invitation") != PROTOCOL:
            raise ValueError("the job there runs another version of pglife")

        def build(fields: dict[str, Any]) -> Invitation:
            return Invitation(**{**fields, "leader": Member(**fields["leader"])})

        return from_json(data, build, "an invitation")

    def slot(self, rank: int) -> str:
        """Return the key under which a rank describes itself."""
        return keys.slot(self.key, rank)

    @property
    def result(self) -> str:
        """The key of the meeting's result."""
        return keys.roster(self.key)

    @property
    def leavers(self) -> str:
        """The key that counts the ranks which have left the world."""
        return keys.part_of(keys.barrier(keys.world(self.key), "left"), "count")

    @property
    def readers(self) -> str:
        """The key that counts the ranks which have read the result."""
        return keys.readers(self.key)


@functools.lru_cache(1)
def name_of_job(pid: int) -> str:
    """Return the name of the job whose rank 0 is this process. Names sort by their time."""
    return f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{os.urandom(3).hex()}"


def with_local_ranks(members: Sequence[Member]) -> list[Member]:
    """Where the launcher gave no local rank, number the ranks of each host in order."""
    seen: collections.Counter[str] = collections.Counter()
    numbered = []
    for member in members:
        local = seen[member.machine] if member.local_rank is None else member.local_rank
        numbered.append(attrs.evolve(member, local_rank=local))
        seen[member.machine] += 1
    return numbered


def address_of(member: Member, me: Member) -> str:
    """Return where this rank reaches ``member``."""
    if member.machine == me.machine:
        return member.address
    if is_loopback(member.address):  # A rank that met over loopback is on the store's host.
        return me.store_address
    return _with_own_scope(member.address, me, member)


def own_address(me: Member, viewer: Member) -> str:
    """Return the address of this host at which ``viewer`` reaches this rank."""
    if me.machine != viewer.machine and is_loopback(me.address):
        return _with_own_scope(viewer.store_address, me, viewer)
    return me.address


def _with_own_scope(address: str, me: Member, remote: Member) -> str:
    """Replace a link-local address's scope, which names an interface of the remote rank's host."""
    bare, _, remote_scope = address.partition("%")
    if not remote_scope:
        return address
    scope = me.store_address.partition("%")[2]
    # A rank that named the store by loopback finds the interface at which the other dialled it.
    scope = scope or network.interface_of(remote.store_address.partition("%")[0]) or ""
    return f"{bare}%{scope}" if scope else bare
