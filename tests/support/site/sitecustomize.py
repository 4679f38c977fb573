"""Makes a test's new interpreter cheaper, as the zygote does for its ranks."""

import atexit
import gc
import sys

gc.set_threshold(100_000)  # Otherwise it collects some thousand times as torch is imported.


@atexit.register
def _skip_static_destructors():
    if "torch" in sys.modules:
        libc = sys.modules["ctypes"].CDLL(None)
        if hasattr(libc, "on_exit"):
            libc.on_exit(libc._exit, None)
