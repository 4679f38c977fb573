"""From arguments and the environment to this rank's place in the job. Pure."""

import ipaddress
import re
import urllib.parse
import zlib
from collections.abc import Mapping
from typing import Literal

import attrs

from pglife._core import keys
from pglife._errors import UsageError
from pglife._policy import STAGES, Policy
from pglife._rendezvous import claims, nodelist
from pglife._rendezvous.pals import Application
from pglife._rendezvous.values import MOST_RANKS, Variables, parse_address
from pglife._text import shown

_DEFAULT_PORT = 29500
_ALONE = "a single process"
_BY_HAND = "env://"
_TO_RUN_ALONE = "If each process is meant to run alone, open pglife.world(rank=0, world_size=1)."


@attrs.frozen(kw_only=True)
class Placement:
    source: str
    rank: int
    size: int
    local_rank: int | None = None
    node: str = ""  # tells apart launchers that share a host
    one_host: bool = False  # known before the ranks meet
    is_one_host_a_guess: bool = False  # Only a loopback address suggests it.
    several_hosts: bool = False  # or several launchers: this one says it has only some ranks
    job: str | None = None
    family: int | None = None  # the pid of a parent that started this rank and rank 0
    host: str | None = None
    port: int | None = None  # with None, rank 0 picks one and posts it in a file
    file: str | None = None
    server: Literal["pglife", "launcher", "user"] = "pglife"  # who runs the store
    variables: Mapping[str, str] = attrs.field(factory=dict, eq=False)
    warning: str | None = None
    doubt: str = ""  # Variables that give other numbers are named here, in case the meeting fails.
    rendezvous_key: str = keys.INVITATION
    policy: Policy = STAGES
    may_narrow: bool = True  # to loopback, if the job turns out to be on one host


@attrs.frozen(kw_only=True)
class Ancestry:
    """What the process itself knows about how it was started."""

    parent: int | None = None  # if multiprocessing started it
    spawn_index: int | None = None
    hydra_proxy: int | None = None
    pals_application: Application | None = None


def place(
    environ: Mapping[str, str],
    process: Ancestry,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    init_method: str | None = None,
) -> Placement:
    env = Variables(environ)
    url = _parse_url(init_method)
    rank = url.rank if rank is None else rank
    world_size = url.size if world_size is None else world_size
    if rank is not None and world_size is not None:
        found = Placement(source="arguments", rank=rank, size=world_size)
        found = attrs.evolve(found, local_rank=process.spawn_index)
    else:
        found = launched(env, process) or _alone(env, process)
        _require_ranks_in_spawned_workers(found, process)
        found = _compared_with_other_launchers(found, env, process)
        if rank not in (None, found.rank) or world_size not in (None, found.size):
            given = f"rank={rank}" if rank is not None else f"world_size={world_size}"
            raise UsageError(
                f"{given} was given alone, and {found.source} makes this rank {found.rank} of "
                f"{found.size}. Give both rank and world_size, or neither."
            )
    if found.size > MOST_RANKS:
        raise UsageError(
            f"a world of {found.size:,} ranks (from {found.source}) is above the limit of "
            f"{MOST_RANKS:,}. Check the size."
        )
    if found.rank >= found.size:
        read = ", ".join(f"{name}={shown(value)}" for name, value in env.used.items())
        raise UsageError(
            f"rank {found.rank} is out of range for a world of {found.size} (from "
            f"{read or found.source}). Ranks count from 0 to {found.size - 1}."
        )
    # A rank that is not its own index has a rank 0 among some other parent's children.
    family = process.parent if process.spawn_index in (None, found.rank) else None
    found = attrs.evolve(found, family=family, job=env.text("PGLIFE_JOB_ID") or found.job)
    return attrs.evolve(_with_address(found, env, url), variables=env.used)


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
    if found.source == _ALONE:
        return str(rival)
    chosen = (each.variables for each in every if each.launcher == found.source)
    variables = next(chosen, env.quote("RANK", "WORLD_SIZE"))
    return f"{variables} say rank {found.rank} of {found.size}, but {rival}"


def _compared_with_other_launchers(
    found: Placement, env: Variables, process: Ancestry
) -> Placement:
    """Refuse a job of one in a process that some launcher has started as one of several."""
    problem = contradiction(found, env, process)
    if not problem or found.size > 1:
        return attrs.evolve(found, doubt=problem)
    if found.source == _ALONE:
        remedy = (
            "Set RANK, WORLD_SIZE and MASTER_ADDR in each process, or give them to pglife.world."
        )
    else:
        remedy = "Unset the variables that were inherited, so that the ranks form one job."
    raise UsageError(
        f"{problem}. It would run alone, and average nothing. {remedy} {_TO_RUN_ALONE}"
    )


def _require_ranks_in_spawned_workers(found: Placement, process: Ancestry) -> None:
    """Refuse a job of one in a worker of ``mp.spawn``, which sets no variables."""
    if process.spawn_index is None or found.size > 1:
        return
    # The only worker may have set RANK and WORLD_SIZE itself. If there are more, they raise.
    if process.spawn_index == 0 and found.source in (_BY_HAND, "torchrun"):
        return
    cause = "has no rank"
    if found.source != _ALONE:
        cause = f"has no rank of its own, but only rank 0 of 1 from {found.source}"
    raise UsageError(
        f"worker {process.spawn_index} of mp.spawn {cause}, so it would run alone, and average "
        "nothing. Open pglife.world(rank=index, world_size=nprocs) in the worker before its first "
        f"stage, or use pglife.spawn(fn, nprocs). {_TO_RUN_ALONE}"
    )


def _ranked(env: Variables, source: str, rank: str, size: str, local: str, count: str) -> Placement:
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
    if not env.has("RANK", "WORLD_SIZE"):
        return None
    count = "LOCAL_WORLD_SIZE" if env.has("LOCAL_WORLD_SIZE") else "LOCAL_SIZE"  # DeepSpeed's name
    found = _ranked(env, _BY_HAND, "RANK", "WORLD_SIZE", "LOCAL_RANK", count)
    if not env.has("MASTER_ADDR") and claims.is_in_slurm_step(env):  # as Enroot's hook leaves them
        step = _step_address(env, found)
        return attrs.evolve(step, one_host=True, several_hosts=False) if found.one_host else step
    return found


def _mpi(env: Variables, process: Ancestry) -> Placement | None:
    if env.has("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"):
        names = (f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
        found = _ranked(env, claims.OPEN_MPI, *names)
        uri = env.text("OMPI_MCA_orte_hnp_uri") or ""
        job = env.text("PMIX_NAMESPACE") or uri
        listed = re.search(r"tcp://([\d.,]+)", uri)
        hosts = [host for host in listed[1].split(",") if not is_loopback(host)] if listed else []
        found = attrs.evolve(
            found, job=f"ompi-{job}" if job else None, host=next(iter(hosts), None)
        )
    # srun --mpi=pmi2 sets PMI_RANK too, but never hydra's local rank.
    elif env.has("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"):
        found = _ranked(
            env, claims.MPICH, "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"
        )
        if found.one_host and process.hydra_proxy:
            found = attrs.evolve(found, job=f"hydra-{process.hydra_proxy}")
    else:
        return None
    if found.host is None and env.has("SLURM_JOB_NODELIST") and not env.has("MASTER_ADDR"):
        found = attrs.evolve(found, host=_nodes(env, "SLURM_JOB_NODELIST")[0])
    return _uncontradicted(env, found, "mpirun")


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
    count, job = env.integer("PALS_LOCAL_SIZE", 1), env.text("PALS_APID")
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
    return _uncontradicted(env, found, claims.PALS)


def _flux(env: Variables) -> Placement | None:
    if not env.has("FLUX_TASK_RANK", "FLUX_JOB_SIZE"):
        return None
    found = _ranked(env, claims.FLUX, "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID", "")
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
    return _uncontradicted(env, found, claims.FLUX)


def _srun(env: Variables) -> Placement | None:
    if not claims.is_in_slurm_step(env):
        return None
    found = _ranked(env, claims.SRUN, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "")
    if found.size > 1 and env.has("SLURM_PTY_PORT"):
        warning = (
            f"this is one of {found.size} tasks of 'srun --pty', and only one has a usable shell. "
            "If the others never come, start the script itself with srun."
        )
        found = attrs.evolve(found, warning=warning)
    return _uncontradicted(env, _step_address(env, found), "srun")


def _step_address(env: Variables, found: Placement) -> Placement:
    job = f"slurm-{env.text('SLURM_JOB_ID') or env.text('SLURM_JOBID')}.{env.text('SLURM_STEP_ID')}"
    host, alone = _nodes(env, "SLURM_STEP_NODELIST")
    alone = alone or env.integer("SLURM_STEP_NUM_NODES") == 1
    several = found.several_hosts or (host is not None and not alone)
    return attrs.evolve(found, job=job, host=host, one_host=alone, several_hosts=several)


def _nodes(env: Variables, name: str) -> tuple[str | None, bool]:
    nodes = env.text(name)
    try:
        return (nodelist.first_host(nodes), nodelist.is_one_host(nodes)) if nodes else (None, False)
    except ValueError as error:
        env.reject(name, str(error), "Leave it as SLURM set it.")


def _uncontradicted(env: Variables, found: Placement, launcher: str) -> Placement:
    if env.integer("WORLD_SIZE", 1) not in (None, found.size):
        problem = f"contradicts {launcher}, which started {found.size} ranks"
        env.reject("WORLD_SIZE", problem, "Unset it, or make the two agree.")
    return found


def _alone(env: Variables, process: Ancestry) -> Placement:
    if (env.integer("WORLD_SIZE", 1) or 1) > 1:
        remedy = "Start the script with torchrun, srun or mpirun, set RANK, or unset WORLD_SIZE."
        env.reject("WORLD_SIZE", "is set, but nothing gives this process a rank", remedy)
    if env.integer("RANK"):
        env.reject("RANK", "is set, but WORLD_SIZE is not", "Set both or neither.")
    tasks = env.integer("SLURM_NTASKS") or env.integer("SLURM_JOB_NUM_NODES") or 1
    sizeless = [e for e in claims.all_claims(env, process.pals_application) if e.size is None]
    warning = None
    if sizeless:  # The launcher's other ranks raise, but its first cannot know that there are any.
        warning = (
            f"{claims.UNKNOWN} has set {sizeless[0].variables} and no size, so this script runs "
            "as one process. If it has started more, set RANK, WORLD_SIZE and MASTER_ADDR in each."
        )
    elif tasks > 1:
        warning = (
            f"SLURM allocated {tasks} tasks, but this script was not started with srun, so it runs "
            "as one process. To use them all, run 'srun python script.py'."
        )
    return Placement(source=_ALONE, rank=0, size=1, warning=warning)


@attrs.frozen(kw_only=True)
class _Url:
    host: str | None = None
    port: int | None = None
    file: str | None = None
    rank: int | None = None
    size: int | None = None


def _parse_url(init_method: object) -> _Url:
    if init_method is None:
        return _Url()
    try:
        if not isinstance(init_method, str):
            raise ValueError("is not a string")
        base, _, query = init_method.strip().partition("?")
        scheme, separator, rest = base.partition("://")
        numbers = dict(urllib.parse.parse_qsl(query))
        if not all(numbers.get(name, "0").isdecimal() for name in ("rank", "world_size")):
            raise ValueError("has a rank or world_size that is no whole number")
        rank, size = (int(numbers[n]) if n in numbers else None for n in ("rank", "world_size"))
        if scheme.lower() == "tcp":
            host, port = parse_address(rest)
            if port is None:
                raise ValueError("has no port")
            return _Url(host=host, port=port, rank=rank, size=size)
        if scheme.lower() == "file" and rest.startswith("/"):
            return _Url(file=rest, rank=rank, size=size)
        if scheme.lower() == "env" and separator:
            return _Url(rank=rank, size=size)
        raise ValueError("is no method that pglife knows")
    except ValueError as error:
        raise UsageError(
            f"init_method={shown(init_method)} {error}. "
            "Use 'env://', 'tcp://host:port' or 'file:///absolute/path'."
        ) from None


def _with_address(found: Placement, env: Variables, url: _Url) -> Placement:
    if url.file:
        return attrs.evolve(found, file=url.file, host=None, job=f"file-{url.file}")
    host, port = (url.host, url.port) if url.host else _master(env)
    if env.text("TORCHELASTIC_USE_AGENT_STORE") == "True" and port and port == _master(env)[1]:
        found = attrs.evolve(found, server="launcher")
    elif found.size == 1:
        return attrs.evolve(found, one_host=True, host="127.0.0.1")
    host = host or found.host
    if host is not None and is_loopback(host):
        # On the first of several hosts, this is a right way to name rank 0's.
        is_guess = not (found.one_host or found.several_hosts)
        found = attrs.evolve(found, one_host=not found.several_hosts, is_one_host_a_guess=is_guess)
    elif found.one_host or (host is None and found.family):
        found, host = attrs.evolve(found, one_host=True), "localhost"
    elif host is None:
        raise UsageError(
            f"MASTER_ADDR is not set, and {found.source} does not say where rank 0 of "
            f"{found.size} runs. Set MASTER_ADDR to that host (127.0.0.1 for a job on one host), "
            "and MASTER_PORT to a free port there."
        )
    if found.rank > 0 and _lacks_its_scope(host):
        raise UsageError(
            f"rank 0's address {shown(host)} is link-local, so it needs the interface of this host "
            f"that reaches it. Write it as {host}%eth0, with the name that `ip addr` lists."
        )
    if port is None and not (found.one_host and (found.job or found.family)):
        port = agreed_port(found.job)
    return attrs.evolve(found, host="127.0.0.1" if host.lower() == "localhost" else host, port=port)


def agreed_port(job: str | None) -> int:
    """Return the port that the ranks of a job use on every host when none is given."""
    if not job:
        return _DEFAULT_PORT
    # These are below the range that the kernel hands out to outgoing connections.
    return 20000 + zlib.crc32(job.encode(errors="replace")) % 9000


def _lacks_its_scope(host: str) -> bool:
    try:
        address = ipaddress.IPv6Address(host)
    except ValueError:
        return False
    return address.is_link_local and not address.scope_id


def _master(env: Variables) -> tuple[str | None, int | None]:
    host, attached = env.address("MASTER_ADDR")
    port = env.integer("MASTER_PORT", 1, 65535)
    if attached and port and attached != port:
        env.reject("MASTER_ADDR", f"names another port than MASTER_PORT={port}", "Keep only one.")
    return host, port or attached


def is_loopback(host: str) -> bool:
    """By its spelling. A name that merely resolves to loopback here may be reachable elsewhere."""
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
