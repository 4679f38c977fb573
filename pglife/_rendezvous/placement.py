"""The description of a rank's place in its job, and of how its process was started.

``locating`` works a placement out, and ``meeting`` acts on it.
"""

from collections.abc import Mapping
from typing import Literal

import attrs

from pglife._core import keys
from pglife._policy import STAGES, Policy
from pglife._rendezvous.pals import Application


@attrs.frozen(kw_only=True)
class Placement:
    """A process's place in its job, and the address at which the ranks meet."""

    source: str  # the launcher, or whatever else has given the rank
    rank: int
    size: int
    local_rank: int | None = None
    node: str = ""  # a label that tells apart launchers that share a host
    one_host: bool = False  # The job is known to be on one host before the ranks meet.
    is_one_host_a_guess: bool = False  # Only a loopback address suggests it.
    several_hosts: bool = False  # The launcher says that this host has only some of the ranks.
    job: str | None = None
    family: int | None = None  # the pid of a parent that started this rank and rank 0
    host: str | None = None
    port: int | None = None  # With None, rank 0 picks one and posts it in a file.
    file: str | None = None
    server: Literal["pglife", "launcher", "user"] = "pglife"  # the party that runs the store
    variables: Mapping[str, str] = attrs.field(factory=dict, eq=False)
    warning: str | None = None
    doubt: str = ""  # Variables that give other numbers are named here, in case the meeting fails.
    no_launcher: str = ""  # This says why no other rank seems to have been started.
    rendezvous_key: str = keys.INVITATION
    policy: Policy = STAGES
    may_narrow: bool = True  # The job may listen on loopback only, if it proves to be on one host.


@attrs.frozen(kw_only=True)
class Ancestry:
    """What the process itself knows about how it was started."""

    parent: int | None = None  # if multiprocessing started it
    spawn_index: int | None = None
    hydra_proxy: int | None = None
    pals_application: Application | None = None
