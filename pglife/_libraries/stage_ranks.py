"""The facts about a stage that other libraries are told."""

import attrs
import torch


@attrs.frozen(kw_only=True)
class StageRanks:
    """A rank's place in a stage."""

    rank: int
    size: int
    local_rank: int = 0  # among the stage's members on its host
    node_rank: int = 0  # among the stage's hosts
    spans_hosts: bool = False
    device: torch.device | None = None
    renumbered: bool = False  # This is true where the launcher's numbers do not hold in the stage.
