"""Makes a test's new interpreter cheaper, as the zygote does for its ranks."""

import atexit
import gc
import sys

import quick_exit


def _freeze_imports(phase, _):
    """Put what imports make out of the collector's sight, until the script has opened a group.

    Each of the collections at the exit would otherwise walk through all of torch.
    """
    has_group = getattr(sys.modules.get("torch.distributed"), "is_initialized", bool)()
    if has_group or "triton" in sys.modules:  # Triton would report frozen objects as leaks.
        gc.callbacks.remove(_freeze_imports)
    elif phase == "start" and _is_importing():
        gc.freeze()


def _is_importing():
    frame = sys._getframe()
    while frame and frame.f_code.co_name != "_find_and_load":
        frame = frame.f_back
    return frame is not None


gc.set_threshold(20_000)  # Otherwise it collects some thousand times as torch is imported.
gc.callbacks.append(_freeze_imports)


@atexit.register
def _exit_quickly():
    if "torch" in sys.modules:
        quick_exit.skip_static_destructors()
        quick_exit.keep_libraries()
