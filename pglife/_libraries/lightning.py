"""This module makes Lightning and Fabric follow a stage.

They work their ranks out from the launcher's variables, and never from the default group.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from pglife._errors import UsageError
from pglife._libraries.stage_ranks import StageRanks
from pglife._torch.patching.installing import Patches
from pglife._torch.patching.table import LIGHTNING, STRATEGY_DEVICE

_FABRICS = ("lightning.fabric", "lightning_fabric")
_PACKAGES = (*_FABRICS, "lightning.pytorch", "pytorch_lightning")


@contextlib.contextmanager
def in_stage(ranks: StageRanks) -> Iterator[None]:
    """Patch Lightning to report the stage's ranks, wherever its own answers would be wrong."""

    def validate(
        original: object, environment: object, /, num_devices: int, num_nodes: int
    ) -> None:
        if num_devices * num_nodes != ranks.size:
            raise UsageError(
                f"Lightning was given devices={num_devices} and num_nodes={num_nodes}, but this "
                f"stage has {ranks.size} ranks. Make their product {ranks.size}."
            )

    answers: dict[str, Callable[..., object]] = {
        "global_rank": lambda *_: ranks.rank,
        "world_size": lambda *_: ranks.size,
        "local_rank": lambda *_: ranks.local_rank,
        "node_rank": lambda *_: ranks.node_rank,
        "validate_settings": validate,
    }

    def patch() -> None:
        for kind in _cluster_environments():
            # Lightning falls back on this class under a launcher that it does not know, such as
            # Flux or PALS, and then takes every host for the first.
            is_fallback = kind.__name__ == "LightningEnvironment"
            if ranks.renumbered or (is_fallback and ranks.spans_hosts):
                for name, answer in answers.items():
                    patches.add(f"{LIGHTNING}.{name}", answer, on=kind)
        if ranks.renumbered and ranks.device is not None and ranks.device.type != "cpu":
            for kind in _strategies_that_pick_a_device():
                patches.wrap(STRATEGY_DEVICE, _use_the_stages_device, ranks.device, on=kind)

    with Patches() as patches:
        if ranks.renumbered or ranks.spans_hosts:
            for package in _PACKAGES:
                patches.once_imported(package, patch)
        yield


def _cluster_environments() -> list[type]:
    modules = (sys.modules.get(f"{name}.plugins.environments") for name in _FABRICS)
    return [kind for each in modules if each for kind in each.ClusterEnvironment.__subclasses__()]


def _strategies_that_pick_a_device() -> list[type]:
    modules = (sys.modules.get(f"{name}.strategies.parallel") for name in _PACKAGES)
    kinds = [kind for each in modules if each for kind in each.ParallelStrategy.__subclasses__()]
    return [kind for kind in kinds if isinstance(vars(kind).get("root_device"), property)]


def _use_the_stages_device(
    device: torch.device, pick: Callable[[Any], torch.device], strategy: Any
) -> torch.device:
    """Return the stage's device in place of one of the same type that the strategy picks.

    A strategy picks its device by the local rank, which no longer names one in a subset of the
    ranks.
    """
    picked = pick(strategy)
    return device if picked.type == device.type else picked
