"""The ``pglife`` marker: which tests are distributed, and with what options."""

import difflib
import inspect
import os
from typing import Any

import attrs
import pytest

from pglife._errors import UsageError
from pglife._options import validation
from pglife._rendezvous.values import Variables
from pglife._text import shown

FIXTURE = "pglife_stage"
DEADLINE_OPTION = "pglife_deadline"
RUNNER = "pglife-runner"  # the name of the plugin that runs distributed tests in this process


@attrs.frozen(kw_only=True)
class MarkerOptions:
    """The checked options of one test, with the defaults filled in."""

    world_size: int
    backend: str
    timeout: float | None
    deadline: float
    isolate: bool
    strict: bool | None


def is_distributed(item: pytest.Item) -> bool:
    """Return whether the test has the marker, or uses the ``pglife_stage`` fixture."""
    return isinstance(item, pytest.Function) and (
        FIXTURE in item.fixturenames or item.get_closest_marker("pglife") is not None
    )


def given(item: pytest.Item) -> dict[str, Any]:
    """Return the unchecked options of the test's markers.

    A function's options override its class's, and those override the module's.
    """
    marks = reversed(list(item.iter_markers("pglife")))
    return {name: value for mark in marks for name, value in mark.kwargs.items()}


def listed_sizes(item: pytest.Item) -> list[Any]:
    """Return the sizes if ``world_size`` lists several, and otherwise an empty list."""
    sizes = given(item).get("world_size")
    return list(sizes) if isinstance(sizes, (list, tuple, range)) else []


def options_of(item: pytest.Function) -> MarkerOptions:
    """Return the test's options. This fails it if they are wrong, and skips it for lack of GPUs."""
    try:
        chosen = _checked(item)
    except UsageError as error:
        raise pytest.fail.Exception(f"pglife: {error}", pytrace=False) from None
    from pglife._torch.backends import accelerator_of  # This imports torch.

    if adapter := accelerator_of(chosen.backend):
        size = chosen.world_size
        gpus = adapter.device_count()
        if gpus < size:
            raise skipped(f"needs {size} GPU(s) for {adapter.title}, and this host has {gpus}")
    return chosen


def skipped(reason: str, kind: Any = pytest.skip.Exception) -> BaseException:
    """Return an exception that skips the test, and is reported at the test's own line."""
    error: BaseException = kind(reason, _use_item_location=True)
    return error


def _checked(item: pytest.Function) -> MarkerOptions:
    """Return the test's options, or raise a ``UsageError``."""
    from pglife._torch.backends import checked_backend  # This imports torch.

    values = given(item)
    known = list(attrs.fields_dict(MarkerOptions))
    for mark in item.iter_markers("pglife"):
        if mark.args:
            raise UsageError(
                f"the marker got {shown(mark.args[0])} without a name. Give options by name, as in "
                "@pytest.mark.pglife(world_size=2)."
            )
    if unknown := values.keys() - known:
        name = min(unknown)
        close = difflib.get_close_matches(name, known, 1)
        remedy = f"Did you mean {close[0]!r}?" if close else f"It takes {', '.join(known)}."
        raise UsageError(f"the marker has no option {shown(name)}. {remedy}")
    if inspect.iscoroutinefunction(item.obj) or inspect.isasyncgenfunction(item.obj):
        raise UsageError(
            f"{shown(item.name)} is async, and a stage needs a plain function. Write it with "
            "`def`, and call asyncio.run() inside."
        )
    parameters = getattr(getattr(item, "callspec", None), "params", {})
    size = parameters.get(FIXTURE, values.get("world_size", 2))
    backend = values.get("backend") or Variables(os.environ).text("PGLIFE_BACKEND") or "gloo"
    # A lack of devices is no mistake, and only skips the test.
    backend = checked_backend(backend, even_without_devices=True)
    ini = Variables({DEADLINE_OPTION: str(item.config.getini(DEADLINE_OPTION))})
    deadline = validation.optional_seconds(values.get("deadline"), "deadline")
    return MarkerOptions(
        world_size=validation.whole(size, "world_size", 1),
        backend=backend,
        timeout=validation.optional_seconds(values.get("timeout"), "timeout"),
        deadline=deadline or ini.duration(DEADLINE_OPTION) or 60.0,
        isolate=validation.flag(values.get("isolate", False), "isolate"),
        strict=validation.flag(values["strict"], "strict") if "strict" in values else None,
    )


def address(item: pytest.Item) -> str:
    """Return a name for the test that is the same in every process.

    Its node id will not do, since xdist can add to that.
    """
    names = [node.name for node in item.listchain() if isinstance(node, pytest.Class)]
    return "::".join([str(item.path), *names, item.name])
