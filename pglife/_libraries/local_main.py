"""Which rank does a host's own work, such as a download, in Accelerate and Transformers.

Both give that role to the process whose ``LOCAL_RANK`` is 0, which a subset may not have. They take
the same number for the index of the device, so the number has to stay. Only the questions about
the role get other answers.
"""

import contextlib
import functools
import logging
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from pglife._libraries.stage_ranks import StageRanks
from pglife._torch.patching.installing import Patches

logger = logging.getLogger("pglife")


@contextlib.contextmanager
def in_stage(ranks: StageRanks) -> Iterator[None]:
    """Give the role to the stage's first member on each host."""
    if not ranks.renumbered:
        yield
        return
    is_first = ranks.local_rank == 0
    was_imported = "accelerate.state" in sys.modules
    with Patches() as patches:
        _patch_the_role(patches, ranks.local_rank)
        yield
    state = None if was_imported else sys.modules.get("accelerate.state")
    if state and state.PartialState._shared_state and is_first and os.getenv("LOCAL_RANK") != "0":
        logger.warning(
            "pglife: Accelerate was first imported inside a stage on a subset of the ranks, so the "
            "first member on this host, with LOCAL_RANK=%s, was not its local main process. Work "
            "that is done once on each host may have been left out. Import it before the stage.",
            os.getenv("LOCAL_RANK"),
        )


def _patch_the_role(patches: Patches, local_rank: int) -> None:
    """Replace each question about the role, in the libraries that are imported."""

    def on_local_process(
        original: object,
        state: Any,
        function: Callable[..., Any] | None = None,
        local_process_index: int | None = None,
    ) -> Any:
        if function is None:
            return functools.partial(
                state.on_local_process, local_process_index=local_process_index
            )
        is_chosen = local_process_index == local_rank or not state.use_distributed
        return function if is_chosen else sys.modules["accelerate.state"].do_nothing

    def is_local_main_process(original: Callable[[Any], bool], state: Any) -> bool:
        if state.distributed_type == "MEGATRON_LM":  # It gives the role to its last process.
            return original(state)
        return local_rank == 0

    patches.wrap("accelerate.state:PartialState.is_local_main_process", is_local_main_process)
    patches.wrap("accelerate.state:PartialState.on_local_process", on_local_process)
    # The Trainer reads this number only to decide who logs and saves, and never for a device.
    patches.wrap(
        "transformers.training_args:TrainingArguments.local_process_index", lambda *_: local_rank
    )
    # Under FSDP, `from_pretrained` may load real weights on this one rank of each host only.
    patches.wrap("transformers.modeling_utils:is_local_dist_rank_0", lambda _: local_rank == 0)
