"""`python -m tests.support.workers COUNT ARGUMENTS...` is pytest on that many workers.

They are spares, so they share this process's import of torch. No plugin is imported before the
forks, since pytest has to rewrite the plugins' assertions.
"""

import gc
import importlib
import sys

import pytest

from tests.support import spares


class Dismissal:
    @pytest.hookimpl(tryfirst=True)
    def pytest_collection(self):
        """The workers have started. If `-n` has asked for fewer, no test may get the rest."""
        spares.dismiss()


if __name__ == "__main__":
    count, *arguments = sys.argv[1:]
    gc.disable()
    torch = importlib.import_module("torch")
    for name in ("checkpoint", "fsdp"):  # which each worker would import as it collects
        importlib.import_module(f"torch.distributed.{name}")
    gc.freeze()
    gc.set_threshold(10_000)  # The workers only wait for ranks, or collect when they need to.
    gc.enable()
    if command := spares.stand_by(int(count)):
        # After a fork torch replaces its pool at first use, which autograd's threads race to do.
        torch.set_num_threads(torch.get_num_threads())
        spares.run(command)
    else:
        sys.exit(pytest.main([f"--numprocesses={count}", *arguments], [Dismissal()]))
