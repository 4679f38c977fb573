"""Reads a placement from the variables of each launcher that pglife knows.

Each reader gives None unless its launcher's variables are set. ``claims`` says whether the
variables of several launchers agree.
"""

import re

import attrs

from pglife._errors import UsageError
from pglife._rendezvous import claims, nodelist
from pglife._rendezvous.addresses import is_loopback
from pglife._rendezvous.placement import Ancestry, Placement
from pglife._rendezvous.values import Variables

# These are the sources of a placement that no launcher has made.
ALONE = "a single process"
BY_HAND = "env://"


def launched(env: Variables, process: Ancestry) -> Placement | None:
    """Return the place that the first source gives, or None if no source gives one."""
    return (
        _torchrun(env)
        or _by_hand(env)
        or _mpi(env, process)
        or _pals(env, process)
        or _flux(env)
        or _srun(env)
    )


def contradiction(found: Placement, env: Variables, process: Ancestry) -> str:
    """Describe the variables that put this process in another job of several, if there are any."""
    if found.source == "torchrun":  # It sets every variable anew, whatever has started it.
        return ""
    every = claims.all_claims(env, process.pals_application)
    if not (rival := claims.rival(env, every, found.rank, found.size)):
        return ""
    if found.source == ALONE:
        return str(rival)
    chosen = (each.variables for each in every if each.launcher == found.source)
    variables = next(chosen, env.quote("RANK", "WORLD_SIZE"))
    return f"{variables} say rank {found.rank} of {found.size}, but {rival}"


def _from_variables(
    env: Variables, source: str, rank: str, size: str, local: str, count: str
) -> Placement:
    """Read a placement from the variables with these names.

    They give the rank, the size, the local rank and the number of ranks on this host.
    """
    total = env.integer(size, 1) or 1
    return Placement(
        source=source,
        rank=env.integer(rank) or 0,
        size=total,
        local_rank=env.local_rank(local),
        one_host=env.integer(count, 1) == total,
        several_hosts=(env.integer(count, 1) or total) < total,
    )


def _torchrun(env: Variables) -> Placement | None:
    if not env.has("TORCHELASTIC_RUN_ID") or not (found := _by_hand(env)):
        return None
    run = env.text("TORCHELASTIC_RUN_ID")
    return attrs.evolve(
        found,
        source="torchrun",
        job=None if run == "none" else f"torchrun-{run}",
        node=env.text("GROUP_RANK") or "",
    )


def _by_hand(env: Variables) -> Placement | None:
    """Read ``RANK`` and ``WORLD_SIZE``, as torch's ``env://`` does."""
    if not env.has("RANK", "WORLD_SIZE"):
        return None
    # LOCAL_SIZE is DeepSpeed's name for it.
    count = "LOCAL_WORLD_SIZE" if env.has("LOCAL_WORLD_SIZE") else "LOCAL_SIZE"
    found = _from_variables(env, BY_HAND, "RANK", "WORLD_SIZE", "LOCAL_RANK", count)
    # Enroot's hook leaves the variables like this.
    if not env.has("MASTER_ADDR") and claims.is_in_slurm_step(env):
        step = _step_address(env, found)
        return attrs.evolve(step, one_host=True, several_hosts=False) if found.one_host else step
    return found


def _mpi(env: Variables, process: Ancestry) -> Placement | None:
    """Read the variables of Open MPI, or of MPICH's launcher hydra."""
    if env.has("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"):
        names = (f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
        found = _from_variables(env, claims.OPEN_MPI, *names)
        uri = env.text("OMPI_MCA_orte_hnp_uri") or ""
        job = env.text("PMIX_NAMESPACE") or uri
        listed = re.search(r"tcp://([\d.,]+)", uri)
        hosts = [host for host in listed[1].split(",") if not is_loopback(host)] if listed else []
        found = attrs.evolve(
            found, job=f"ompi-{job}" if job else None, host=next(iter(hosts), None)
        )
    # srun --mpi=pmi2 sets PMI_RANK too, but never hydra's local rank.
    elif env.has("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"):
        found = _from_variables(
            env, claims.MPICH, "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"
        )
        if found.one_host and process.hydra_proxy:
            found = attrs.evolve(found, job=f"hydra-{process.hydra_proxy}")
    else:
        return None
    if found.host is None and env.has("SLURM_JOB_NODELIST") and not env.has("MASTER_ADDR"):
        found = attrs.evolve(found, host=_nodes(env, "SLURM_JOB_NODELIST")[0])
    return _checked_against_world_size(env, found, "mpirun")


def _pals(env: Variables, process: Ancestry) -> Placement | None:
    application = process.pals_application
    if not (claim := claims.pals_claim(env, application)):
        return None
    size = claim.size or env.integer("WORLD_SIZE", 1)
    if size is None:
        raise UsageError(
            f"Cray PALS started this process ({claim.variables}), but neither PMI_SIZE nor a file "
            "at PALS_APINFO says how many ranks there are. Set WORLD_SIZE to the number that "
            "mpiexec was given."
        )
    if size < claim.least_size:
        problem = f"is too small, since {claim}"
        env.reject("WORLD_SIZE", problem, "Set it to the number that mpiexec was given.")
    count = env.integer("PALS_LOCAL_SIZE", 1)
    job = env.text("PALS_APID")
    found = Placement(
        source=claims.PALS,
        rank=env.integer("PALS_RANKID") or 0,
        size=size,
        local_rank=env.local_rank("PALS_LOCAL_RANKID"),
        one_host=count == size,
        several_hosts=(count or size) < size,
        # A size from the user may count the ranks of several runs of mpiexec, each with its own id.
        job=f"pals-{job}" if job and (claim.size or count == size) else None,
    )
    if application and application.size == size:
        found = attrs.evolve(
            found,
            host=application.first_host or None,
            one_host=application.nodes == 1,
            several_hosts=application.nodes > 1,
        )
    return _checked_against_world_size(env, found, claims.PALS)


def _flux(env: Variables) -> Placement | None:
    if not env.has("FLUX_TASK_RANK", "FLUX_JOB_SIZE"):
        return None
    found = _from_variables(
        env, claims.FLUX, "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID", ""
    )
    nodes = env.integer("FLUX_JOB_NNODES", 1)
    job = env.text("FLUX_JOB_ID_PATH") or env.text("FLUX_JOB_ID")
    if job and nodes == 1:
        # Each instance of Flux numbers its own jobs. The URI names its broker on this host.
        job += env.text("FLUX_URI") or ""
    found = attrs.evolve(
        found,
        job=f"flux-{job}" if job else None,
        one_host=nodes == 1,
        several_hosts=(nodes or 1) > 1,
    )
    return _checked_against_world_size(env, found, claims.FLUX)


def _srun(env: Variables) -> Placement | None:
    if not claims.is_in_slurm_step(env):
        return None
    found = _from_variables(
        env, claims.SRUN, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""
    )
    if found.size > 1 and env.has("SLURM_PTY_PORT"):
        warning = (
            f"this is one of {found.size} tasks of 'srun --pty', and only one has a usable shell. "
            "If the others never come, start the script itself with srun."
        )
        found = attrs.evolve(found, warning=warning)
    return _checked_against_world_size(env, _step_address(env, found), "srun")


def _step_address(env: Variables, found: Placement) -> Placement:
    """Add the job's id and rank 0's host, as the SLURM step gives them."""
    job = f"slurm-{env.text('SLURM_JOB_ID') or env.text('SLURM_JOBID')}.{env.text('SLURM_STEP_ID')}"
    host, is_one_host = _nodes(env, "SLURM_STEP_NODELIST")
    is_one_host = is_one_host or env.integer("SLURM_STEP_NUM_NODES") == 1
    several = found.several_hosts or (host is not None and not is_one_host)
    return attrs.evolve(found, job=job, host=host, one_host=is_one_host, several_hosts=several)


def _nodes(env: Variables, name: str) -> tuple[str | None, bool]:
    """Return the first host of the node list in a variable, and whether it is the only one."""
    nodes = env.text(name)
    if not nodes:
        return None, False
    try:
        return nodelist.first_host(nodes), nodelist.is_one_host(nodes)
    except ValueError as error:
        env.reject(name, str(error), "Leave it as SLURM set it.")


def _checked_against_world_size(env: Variables, found: Placement, launcher: str) -> Placement:
    """Return the placement, or raise if ``WORLD_SIZE`` contradicts the launcher."""
    if env.integer("WORLD_SIZE", 1) not in (None, found.size):
        problem = f"contradicts {launcher}, which started {found.size} ranks"
        env.reject("WORLD_SIZE", problem, "Unset it, or make the two agree.")
    return found


def alone(env: Variables) -> Placement:
    """Return a job of one, with a warning if more ranks were probably meant."""
    if (env.integer("WORLD_SIZE", 1) or 1) > 1:
        remedy = "Start the script with torchrun, srun or mpirun, set RANK, or unset WORLD_SIZE."
        env.reject("WORLD_SIZE", "is set, but nothing gives this process a rank", remedy)
    if env.integer("RANK"):
        env.reject("RANK", "is set, but WORLD_SIZE is not", "Set both or neither.")
    tasks = env.integer("SLURM_NTASKS") or env.integer("SLURM_JOB_NUM_NODES") or 1
    warning = None
    if tasks > 1:
        warning = (
            f"SLURM allocated {tasks} tasks, but this script was not started with srun, so it runs "
            "as one process. To use them all, run 'srun python script.py'."
        )
    return Placement(source=ALONE, rank=0, size=1, warning=warning)
