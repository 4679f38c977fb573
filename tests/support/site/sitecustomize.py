"""Makes a test's new interpreter cheaper, as the zygote does for its ranks."""

import atexit
import gc
import sys

import quick_exit

gc.set_threshold(100_000)  # Otherwise it collects some thousand times as torch is imported.


@atexit.register
def _exit_quickly():
    if "torch" in sys.modules:
        quick_exit.skip_static_destructors()
        quick_exit.keep_large_packages()
