"""The random generators of an accelerator that the job may never use, and must not initialise."""

from typing import Any

import torch

_SEEDERS = "manual_seed", "manual_seed_all"


def accelerator_module() -> Any:
    """Return the module of the accelerator that torch was built for, such as ``torch.cuda``."""
    accelerator = torch.accelerator.current_accelerator()
    return getattr(torch, accelerator.type, None) if accelerator else None


def initialised_devices() -> list[torch.device]:
    """Return every visible device if this process has begun to use the accelerator, else none."""
    module = accelerator_module()
    if not (hasattr(module, "is_initialized") and module.is_initialized()):
        return []
    return [torch.device(index) for index in range(module.device_count())]


def pending_seeds() -> list[tuple[str, int]]:
    """Return the calls, such as ``("manual_seed_all", 7)``, that torch puts off until first use."""
    tracker = getattr(accelerator_module(), "_lazy_seed_tracker", None)
    if tracker is None or initialised_devices():
        return []
    calls = []
    for callback, _ in filter(None, tracker.get_calls()):
        function = callback.__qualname__.partition(".")[0]
        if function in _SEEDERS and "seed" in callback.__code__.co_freevars:
            cell = callback.__closure__[callback.__code__.co_freevars.index("seed")]
            calls.append((function, cell.cell_contents))
    return calls


def repeat_seeds(calls: list[tuple[str, int]]) -> None:
    """Make the calls that ``pending_seeds`` gave. They initialise nothing."""
    if calls != pending_seeds():
        for function, seed in calls:
            if seeder := getattr(accelerator_module(), function, None):
                seeder(seed)
