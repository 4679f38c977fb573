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


class _AfterTorch:
    """An import finder that calls ``_install`` once ``torch`` has been imported."""

    is_searching = False  # This is true while the other finders are being asked.

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != "torch" or self.is_searching:
            return None
        import importlib.util

        self.is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec and spec.origin and spec.loader and hasattr(spec.loader, "__dict__"):
            run = spec.loader.exec_module
            loader = vars(spec.loader)

            def exec_module(module: "type(sys)") -> None:  # type: ignore[valid-type]
                loader.pop("exec_module", None)
                run(module)
                sys.meta_path[:] = [each for each in sys.meta_path if id(each) != id(self)]
                _install()

            loader["exec_module"] = exec_module
        return spec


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


def _load_the_hidden_sitecustomize() -> None:
    """Import the ``sitecustomize`` that Python would have loaded without this one, if any."""
    here = os.path.dirname(__file__)
    this = sys.modules.pop(__name__)
    sys.path[:] = [each for each in sys.path if each != here]
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


if __name__ == "sitecustomize":
    try:
        _load_the_hidden_sitecustomize()
    finally:
        # On another host, the folder may not be there.
        if sys.version_info[:2] >= (3, 10) and os.path.isdir(_FOLDER):
            if "torch" in sys.modules:  # The user's own `sitecustomize` has imported it.
                _install()
            else:
                sys.meta_path.insert(0, _AfterTorch())  # type: ignore[arg-type]
