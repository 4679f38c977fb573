"""The pools of ranks that pglife's own pytest plugin keeps for the suite."""

import sys


def is_pooled_rank():
    """A pooled rank is a pytest session too, with the same arguments and the same conftest."""
    return "pglife._pytest.rank import main" in " ".join(sys.orig_argv[:3])
