"""State that torch derives from the default group. Stale, it gives wrong results."""

import sys


def reset_torch(*, renumbered: bool) -> None:
    """Call on each side of a stage. ``renumbered``: this rank's number or the size has changed."""
    # DTensor compares meshes by their layout, so a cached plan can name another stage's ranks.
    if "torch.distributed.tensor" in sys.modules:
        from torch.distributed.tensor import debug

        debug._clear_sharding_prop_cache()
    # Compiled code has the rank and the size baked in.
    if renumbered and (dynamo := sys.modules.get("torch._dynamo")):
        dynamo.reset()
