"""Finds out what this release of torch allows as a world opens, and warns once of what it lacks."""

import functools
import importlib
import logging
import os

import torch

from pglife._errors import UsageError
from pglife._rendezvous import network
from pglife._store import clients
from pglife._torch import caches, names, registry, trials
from pglife._torch.following import hooks, recorder
from pglife._torch.names import Feature

logger = logging.getLogger("pglife")

_reported: set[Feature] = set()


def prepare_torch() -> None:
    """Refuse a torch on which no stage can work, before anything is created."""
    _examine_torch()
    # The first DDP imports this, and its default arguments would pin that stage's group for ever.
    importlib.import_module("torch.distributed.nn.functional")


@functools.cache
def can_protect() -> bool:
    """Return whether this torch can be protected, and warn if it cannot.

    This does not raise, since a script that ran without pglife must run on any torch.
    """
    try:
        _examine_torch()
        if names.has(Feature.CREATION):
            return True
        raise names.unsupported(names.missing(names.NEEDS[Feature.CREATION]))
    except UsageError as error:
        logger.warning("pglife: this process is not protected: %s", error)
        return False


def _examine_torch() -> None:
    """Raise if torch lacks something essential, and note the optional features that it lacks."""
    names.require_essentials()
    registry.find_tables()
    caches.find_clearers()
    if not has_hooks():
        names.need(Feature.PROOFS, recorder.DUMP)
    # These variables switch the store to TLS.
    is_set_up = any(name.startswith("TORCH_TCPSTORE_") for name in os.environ)
    if (is_set_up or not names.is_known_release()) and not clients.try_own_client():
        names.lost.setdefault(Feature.STORE, "has a store that pglife's own client cannot talk to")


@functools.cache
def has_hooks() -> bool:
    """Return whether torch's groups have hooks that report each operation."""
    if names.is_known_release():
        return hooks.has_hooks()
    return trials.try_gloo(network.interface_of("127.0.0.1"))


def warn(job_rank: int) -> None:
    """Log one warning for the whole job, about the lost features that have not been reported."""
    fresh = [feature for feature in names.lost if feature not in _reported]
    _reported.update(fresh)
    if fresh and job_rank == 0:
        losses = (f"It {names.lost[each]}, so pglife cannot {each.value}." for each in fresh)
        message = "pglife: torch %s differs from what pglife knows. %s The rest works."
        logger.warning(message, torch.__version__, " ".join(losses))
