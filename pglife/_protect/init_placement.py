"""Works out this rank's place in a job that ``init_process_group`` describes. This does no I/O."""

from collections.abc import Mapping

import attrs

from pglife._errors import UsageError
from pglife._protect.policy import PROTECTED
from pglife._rendezvous.addresses import is_loopback
from pglife._rendezvous.claims import is_in_slurm_step
from pglife._rendezvous.launchers import BY_HAND, contradiction, launched
from pglife._rendezvous.placement import Ancestry, Placement
from pglife._rendezvous.values import Variables

_OWN = "the script"


def agents_port(environ: Mapping[str, str]) -> int | None:
    """Return the port of the store that torchrun's agent hosts, if it hosts one."""
    port = environ.get("MASTER_PORT", "").strip()
    is_hosted = environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return int(port) if is_hosted and port.isdecimal() else None


def place(
    environ: Mapping[str, str], process: Ancestry, rank: int, size: int, is_agents: bool
) -> Placement:
    """Return the placement, as yet without an address.

    The call gives the rank and the size. A launcher says only which job this is, and only if it has
    started the whole job. ``is_agents`` says that the ranks meet in the store of torchrun's agent.
    """
    env = Variables(environ)
    try:
        found = launched(env, process)
    except UsageError:  # The script may read its variables in some other way.
        found = None
    warning = None
    # Plain torch would run this job of one, so a protected script does too, but not in silence.
    if found and found.size == size == 1 and (problem := contradiction(found, env, process)):
        warning = (
            f"{problem}. It runs alone, as it would without pglife, and averages nothing. If the "
            "ranks should form one job, set RANK and WORLD_SIZE in each from the launcher's."
        )
    if found is None or found.size != size:
        found = Placement(source=_OWN, rank=rank, size=size, local_rank=process.spawn_index)
    # Only such a rank ends with its parent. A rank's helper has the same variables.
    is_launched = process.parent is None and (found.source != "torchrun" or is_agents)
    return attrs.evolve(
        found,
        server="launcher" if is_agents else "pglife",
        source=found.source if is_launched else _OWN,
        rank=rank,
        job=env.text("PGLIFE_JOB_ID") or found.job,
        family=process.parent if process.spawn_index == rank else None,
        host=None,
        warning=warning,
        no_launcher=_sbatch_without_srun(env, process, found),
        policy=PROTECTED,
    )


def _sbatch_without_srun(env: Variables, process: Ancestry, found: Placement) -> str:
    """Return a sentence if the script counts on SLURM's tasks, and nothing has started them."""
    is_by_hand = found.source in (_OWN, BY_HAND) and process.parent is None
    counts_on_tasks = env.has("SLURM_PROCID") and env.peek_integer("SLURM_NTASKS") == found.size
    if not (is_by_hand and counts_on_tasks) or is_in_slurm_step(env):
        return ""
    return (
        f" SLURM allocated {found.size} tasks, but this process was not started with srun, which "
        "is what starts them. Put `srun` before the command."
    )


def at(found: Placement, host: str, port: int) -> Placement:
    """Add the store's address to a placement.

    The script may have other uses for its store, so that listens where the script says.
    """
    if found.size == 1 and found.server == "pglife":
        host = "127.0.0.1"
    is_local = is_loopback(host)
    return attrs.evolve(
        found,
        host="127.0.0.1" if host.lower() == "localhost" else host,
        port=port,
        one_host=is_local and (found.one_host or found.size == 1),
        may_narrow=is_local,
    )
