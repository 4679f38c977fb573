"""Warns, as a stage ends, of DDP replicas that have drifted apart. ``strict`` raises instead.

The first rank to finish leaves its samples in the store, and each later one compares its own. So
nobody waits, and a rank makes one request for each model that it has trained.
"""

import contextlib
import json
from typing import Any

import attrs
import torch

from pglife._core import keys, ops
from pglife._core.comparing import digest_of
from pglife._core.job import BRIEFLY, Job
from pglife._core.ports import StoreLost
from pglife._core.scope import Scope
from pglife._diagnostics import drift, places
from pglife._groups.owned import innermost_stage
from pglife._monitor.alerts import Alerts
from pglife._text import to_json
from pglife._torch.drift_samples import Samples, StepHook
from pglife._torch.following.lanes import followed

_MOST_MODELS = 8  # Only the newest are followed.


@attrs.frozen
class _Model:
    """A module that DDP has wrapped."""

    samples: Samples
    scope: str  # the key of the stage in which it was wrapped
    key: str  # the store key under which the ranks compare it
    place: str


class Drift:
    """Follows the DDP models of one world."""

    def __init__(self, job: Job, alerts: Alerts) -> None:
        self._job = job
        self._alerts = alerts
        self._models: list[_Model] = []
        self._hook: StepHook | None = None

    def note_wrapper(self, wrapper: Any, module: torch.nn.Module) -> None:
        """Begin to sample the module of a DDP wrapper that is being built."""
        group = followed.get(id(getattr(wrapper, "process_group", None)))
        if not (group and len(group.ranks) > 1):
            return
        scope, _ = innermost_stage(self._job)
        open_keys = {each.key for each in self._job.scopes}
        current = [each for each in self._models if each.scope in open_keys]
        # An earlier wrapper of this module is no longer the one that trains it.
        others = [each for each in current if each.samples.module() is not module]
        series = f"drift-{digest_of(group.key)}"
        key = keys.step(scope.key, series, scope.count(series))
        model = _Model(Samples(wrapper, module), scope.key, key, "  ".join(places.here()))
        self._follow([*others, model][-_MOST_MODELS:])

    def _follow(self, models: list[_Model]) -> None:
        self._models = models
        self._hook = self._hook or StepHook(lambda: [each.samples for each in self._models])
        self._hook.forget()

    def compare(self, scope: Scope) -> None:
        """Compare the models of a stage that this rank has finished."""
        if mine := [each for each in self._models if each.scope == scope.key]:
            self._follow([each for each in self._models if each.scope != scope.key])
        for model in mine:
            if not self._job.failure and (values := model.samples.values()):
                with contextlib.suppress(StoreLost):
                    self._compare(scope, model, values)

    def _compare(self, scope: Scope, model: _Model, values: drift.Samples) -> None:
        job = self._job
        first_rank, first_values = json.loads(self._claim(scope, model.key, [job.rank, values]))
        differing = drift.first_difference(values, first_values)
        warner = keys.part_of(model.key, "warner")
        if differing and json.loads(self._claim(scope, warner, job.rank)) == job.rank:
            ranks = sorted([first_rank, job.rank])
            text = drift.warning(scope.plan.name, ranks, differing, model.place)
            self._alerts.give("drift", text, ranks)

    def _claim(self, scope: Scope, key: str, value: object) -> bytes:
        """Return the value of the first rank to come to this key."""
        scope.written_keys.add(key)
        return bytes(self._job.store.call(ops.claim(key, to_json(value)), within=BRIEFLY)[0])

    def close(self) -> None:
        if self._hook:
            self._hook.remove()
        self._hook = None
        self._models = []
