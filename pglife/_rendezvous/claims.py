"""What each launcher's variables say about this process, and whether they agree.

Variables are inherited, so a process can carry those of several launchers, one inside the other.
A wrong choice among them is dangerous only if it gives a job of one. In a larger job it makes two
processes take the same rank, or leaves a rank missing, and the meeting reports either.
"""

from collections.abc import Sequence

import attrs

from pglife._rendezvous.pals import Application
from pglife._rendezvous.values import Variables

OPEN_MPI = "Open MPI"
MPICH = "MPICH"
PALS = "Cray PALS"
FLUX = "Flux"
SRUN = "srun"
UNKNOWN = "a launcher that pglife does not know"

_SLURM_SPECIAL_STEPS = 0xFFFFFFFA  # The batch, extern and interactive steps are from here up.

# These name the rank and the size under launchers that pglife cannot place. Some give no size.
_OTHER_LAUNCHERS = (
    ("PMI_RANK", "PMI_SIZE"),
    ("PMI_ID", ""),
    ("PMIX_RANK", ""),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"),
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("ALPS_APP_PE", ""),
    # A container may have been given only one of a known launcher's two variables.
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("FLUX_TASK_RANK", "FLUX_JOB_SIZE"),
)


@attrs.frozen(kw_only=True)
class Claim:
    """One launcher's account of this process."""

    launcher: str
    rank: int
    size: int | None
    least_size: int  # The launcher has started at least this many processes.
    variables: str  # They are quoted with their values, for a message.

    def fits(self, rank: int, size: int | None) -> bool:
        """Return whether this may be another account of that rank in a job of that size."""
        if self.rank != rank:
            return False
        return size is None or (self.size in (None, size) and self.least_size <= size)

    def __str__(self) -> str:
        size = f"{self.size}" if self.size else f"at least {self.least_size}"
        return f"{self.launcher} made this process rank {self.rank} of {size} ({self.variables})"


def is_in_slurm_step(env: Variables) -> bool:
    """Return whether ``srun`` started this process or one of its ancestors as a task."""
    if not env.has("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"):
        return False
    step = env.peek_integer("SLURM_STEP_ID")
    return step is not None and step < _SLURM_SPECIAL_STEPS


def all_claims(env: Variables, application: Application | None) -> list[Claim]:
    """Return each launcher's claim, with the launcher that is likely to be innermost first."""
    candidates = []
    if env.has("OMPI_COMM_WORLD_SIZE"):
        candidates.append(_read(env, OPEN_MPI, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"))
    if env.has("PMI_SIZE", "MPI_LOCALRANKID"):
        candidates.append(_read(env, MPICH, "PMI_RANK", "PMI_SIZE"))
    candidates += [pals_claim(env, application), *_schedulers(env)]
    known = [each for each in candidates if each]
    others = (_read(env, UNKNOWN, rank, size) for rank, size in _OTHER_LAUNCHERS)
    return known + [each for each in others if each and not _repeats(each, known)]


def pals_claim(env: Variables, application: Application | None) -> Claim | None:
    """Return the claim of Cray PALS, if it has started this process.

    Flux and ``srun`` set the same variables for Cray's MPI, and the result is then None.
    """
    if (rank := env.peek_integer("PALS_RANKID")) is None:
        return None
    least_size = max(rank + 1, env.peek_integer("PALS_LOCAL_SIZE") or 1)
    names = ["PALS_RANKID", "PALS_LOCAL_SIZE"]
    size = None
    if application and application.size >= least_size:
        names.append("PALS_APINFO")
        size = application.size
    elif env.peek_integer("PMI_RANK") == rank and (env.peek_integer("PMI_SIZE") or 0) >= least_size:
        names.append("PMI_SIZE")
        size = env.peek_integer("PMI_SIZE")
    claim = Claim(
        launcher=PALS,
        rank=rank,
        size=size,
        least_size=size or least_size,
        variables=env.quote(*names),
    )
    return None if _repeats(claim, _schedulers(env)) else claim


def _schedulers(env: Variables) -> list[Claim]:
    """Return the claims of Flux and of ``srun``."""
    candidates = []
    if env.has("FLUX_JOB_SIZE"):
        candidates.append(_read(env, FLUX, "FLUX_TASK_RANK", "FLUX_JOB_SIZE"))
    if is_in_slurm_step(env):
        candidates.append(_read(env, SRUN, "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"))
    return [each for each in candidates if each]


def _read(env: Variables, launcher: str, rank_name: str, size_name: str) -> Claim | None:
    """Return the claim that these two variables make, or None if the rank is not set."""
    if (rank := env.peek_integer(rank_name)) is None:
        return None
    size = env.peek_integer(size_name) or None
    return Claim(
        launcher=launcher,
        rank=rank,
        size=size,
        least_size=max(rank + 1, size or 1),
        variables=env.quote(rank_name, size_name),
    )


def _repeats(claim: Claim, others: Sequence[Claim]) -> bool:
    """Return whether the claim may be only another account of one of the others."""
    return any(claim.fits(other.rank, other.size) for other in others)


def rival(env: Variables, claims: Sequence[Claim], rank: int, size: int) -> Claim | None:
    """Return a claim that makes this process one of several, but not that rank of that size."""
    has_inner_launcher = any(
        each.launcher not in (SRUN, UNKNOWN) and each.fits(rank, size) for each in claims
    )
    # Other launchers start their helpers as a step, and `srun --pty` has only one usable shell.
    ignores_srun = has_inner_launcher or env.has("SLURM_PTY_PORT")
    for claim in claims:
        if claim.launcher == SRUN and ignores_srun:
            continue
        if claim.least_size > 1 and not claim.fits(rank, size):
            return claim
    return None
