"""What the emulator's zygote does once, so that each rank that it forks need not.

Nothing here may initialise CUDA, or every rank would find it dead.
"""

import importlib
import resource

from tests.emulator import controls

controls.install_kernels()
importlib.import_module("tests.support.accelerators")
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # torch's watchdog ends ranks with SIGABRT.
