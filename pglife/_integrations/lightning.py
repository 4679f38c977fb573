"""Lightning and Fabric."""

import contextlib
import sys
from collections.abc import Iterator

from pglife._errors import UsageError
from pglife._integrations.seat import Seat

_LIGHTNING_ENVIRONMENTS = ("lightning.fabric", "lightning_fabric")


@contextlib.contextmanager
def seated(seat: Seat) -> Iterator[None]:
    """Lightning works its ranks out from the launcher's variables, never from the group."""

    def validate(_: object, num_devices: int, num_nodes: int) -> None:
        if num_devices * num_nodes != seat.size:
            raise UsageError(
                f"Lightning was given devices={num_devices} and num_nodes={num_nodes}, but this "
                f"stage has {seat.size} ranks. Make their product {seat.size}."
            )

    answers = {
        "global_rank": lambda _: seat.rank,
        "world_size": lambda _: seat.size,
        "local_rank": lambda _: seat.local_rank,
        "node_rank": lambda _: seat.node_rank,
        "validate_settings": validate,
    }
    with contextlib.ExitStack() as undo:
        for kind in _cluster_environments() if seat.renumbered else ():
            for name, answer in answers.items():
                if name in vars(kind):
                    undo.callback(setattr, kind, name, vars(kind)[name])
                else:
                    undo.callback(delattr, kind, name)
                setattr(kind, name, answer)
        yield


def _cluster_environments() -> list[type]:
    modules = (sys.modules.get(f"{name}.plugins.environments") for name in _LIGHTNING_ENVIRONMENTS)
    return [kind for each in modules if each for kind in each.ClusterEnvironment.__subclasses__()]
