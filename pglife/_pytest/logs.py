"""pytest's log capture, without its cost.

In each phase of each test, pytest attaches two handlers to every logger that does not propagate,
and then takes them off. torch has over fifty such loggers.
"""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

import _pytest.logging
import pytest

_Catch = Callable[[logging.Handler, int | None], contextlib.AbstractContextManager[Any]]


@contextlib.contextmanager
def _caught_by(catch: _Catch) -> Iterator[None]:
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_pytest.logging, "catching_logs", catch, raising=False)
        yield


def not_captured() -> contextlib.AbstractContextManager[None]:
    """For the pytest process, while a test runs elsewhere."""

    def ignore(handler: Any, level: int | None = None) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext(handler)

    return _caught_by(ignore)


@contextlib.contextmanager
def kept_attached(config: pytest.Config) -> Iterator[None]:
    """For a rank: the handlers stay where they are, until the loggers change."""
    attach, detach = _pytest.logging.catching_logs, contextlib.ExitStack()
    plugin = config.pluginmanager.get_plugin("logging-plugin")
    ours = [getattr(plugin, name, None) for name in ("caplog_handler", "report_handler")]
    handlers: list[logging.Handler] = []
    places: list[tuple[logging.Logger, list[logging.Handler]]] = []

    def catch(handler: Any, level: int | None = None) -> contextlib.AbstractContextManager[Any]:
        if handler not in ours or level is not None:  # a level is restored after each phase
            return attach(handler, level)
        if handlers[:1] == [handler] and places != _places():  # a phase begins
            detach.close()
            handlers.clear()
        if handler not in handlers:
            detach.enter_context(attach(handler))
            handlers.append(handler)
            places[:] = _places()
        return contextlib.nullcontext(handler)

    with detach, _caught_by(catch):
        yield


def _places() -> list[tuple[logging.Logger, list[logging.Handler]]]:
    """The loggers at which records end, with their handlers."""
    every = list(logging.root.manager.loggerDict.values())
    ends = [each for each in every if isinstance(each, logging.Logger) and not each.propagate]
    return [(each, each.handlers[:]) for each in (logging.root, *ends)]
