"""Python loads this at its start under ``pglife drill``. It hooks a process that imports torch.

Any interpreter may load it, so it imports next to nothing, and keeps to what Python 3.0 can parse.
It imports pglife only once a hook runs: while torch is being imported, pglife may be half imported.
"""

import os
import sys

# `traces.py` names this variable and the files in its folder too.
_FOLDER = os.environ.get("_PGLIFE_DRILL", "")
_RANK_VARIABLES = (
    *("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK"),
    *("PALS_RANKID", "FLUX_TASK_RANK", "SLURM_PROCID"),
)


class _Hooks:
    """Passes torch's calls on to this process's probe, which it makes at the first step."""

    def begin(self) -> None:
        """Note that a process has begun. This runs again in each fork."""
        self.probe = None
        self.is_after_fault = os.path.exists(os.path.join(_FOLDER, "fault"))
        ranks = [os.environ[name] for name in _RANK_VARIABLES if name in os.environ]
        with open(os.path.join(_FOLDER, "processes"), "a") as file:
            print(os.getppid(), *ranks[:1], file=file)

    def before_step(self, optimizer: object, *_: object) -> None:
        if self.probe is None:
            from pglife._drill.probe import Probe

            self.probe = Probe(_FOLDER, is_after_fault=self.is_after_fault)  # type: ignore[assignment]
        self.probe.before_step(optimizer)  # type: ignore[attr-defined]

    def after_step(self, optimizer: object, *_: object) -> None:
        if self.probe is not None:
            self.probe.after_step(optimizer)


def _install() -> None:
    """Hook every optimizer's step, and the construction of every DDP wrapper."""
    import functools

    from torch.nn.parallel import DistributedDataParallel
    from torch.optim.optimizer import (
        register_optimizer_step_post_hook,
        register_optimizer_step_pre_hook,
    )

    hooks = _Hooks()
    hooks.begin()
    os.register_at_fork(after_in_child=hooks.begin)
    register_optimizer_step_pre_hook(hooks.before_step)
    register_optimizer_step_post_hook(hooks.after_step)

    construct = DistributedDataParallel.__init__

    @functools.wraps(construct)
    def construct_and_settle(
        self: DistributedDataParallel, *args: object, **kwargs: object
    ) -> None:
        from pglife._torch import hidden

        construct(self, *args, **kwargs)  # type: ignore[arg-type]
        hidden.settle_buckets(self)

    DistributedDataParallel.__init__ = construct_and_settle  # type: ignore[method-assign]


if __name__ == "sitecustomize":
    _path = os.path.join(os.path.dirname(__file__), os.pardir, os.pardir, "_run", "startup.py")
    _startup = type(sys)("startup")
    with open(_path, "rb") as _file:
        exec(compile(_file.read(), _path, "exec"), vars(_startup))
    try:
        _startup.load_hidden_sitecustomize(__file__)
    finally:
        if os.path.isdir(_FOLDER):  # On another host, the folder may not be there.
            _startup.after_torch(_install)
