"""Which rank does a host's own work, such as a download, in Accelerate and Transformers.

Both give that role to the process whose ``LOCAL_RANK`` is 0, which a subset may not have. They take
the same number for the index of the device, so the number has to stay. Only the questions about
the role get other answers.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

from pglife._libraries.stage_ranks import StageRanks
from pglife._torch.patching.installing import Patches


@contextlib.contextmanager
def in_stage(ranks: StageRanks) -> Iterator[None]:
    """Give the role to the stage's first member on each host."""
    if not ranks.renumbered:
        yield
        return
    with Patches() as patches:
        _patch_the_role(patches, ranks.local_rank)
        yield


def _patch_the_role(patches: Patches, local_rank: int) -> None:
    """Replace each question about the role, also in a library that the stage itself imports."""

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

    def wrap(target: str, around: Callable[..., Any]) -> None:
        patches.once_imported(target.partition(":")[0], lambda: patches.wrap(target, around))

    wrap("accelerate.state:PartialState.is_local_main_process", is_local_main_process)
    wrap("accelerate.state:PartialState.on_local_process", on_local_process)
    # The Trainer reads this number only to decide who logs and saves, and never for a device.
    wrap("transformers.training_args:TrainingArguments.local_process_index", lambda *_: local_rank)
    # Under FSDP, `from_pretrained` may load real weights on this one rank of each host only.
    wrap("transformers.modeling_utils:is_local_dist_rank_0", lambda _: local_rank == 0)
