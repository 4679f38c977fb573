"""The settings, such as a learning rate, that the user may change between two runs.

After ``pglife records accept``, a setting that has been changed wins over the saved one.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from pglife._resume.loop.call_site import Site
from pglife._resume.values import holders, nodes
from pglife._resume.values.objects import ObjectTable

# The keys are a path, and a name in it. A variable's path is empty.
Settings = dict[tuple[str, object], object]

_PLAIN = bool, int, float, str


def _is_setting(value: Any) -> bool:
    is_short = type(value) in (list, tuple) and 0 < len(value) <= 64
    return type(value) in _PLAIN or (is_short and all(type(each) in _PLAIN for each in value))


def _tables(objects: ObjectTable) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the dicts that hold settings: an optimizer's groups, and a scheduler's attributes."""
    for path, node in objects.nodes.items():
        value = node.value
        if isinstance(value, torch.optim.Optimizer):
            yield from ((f"{path}[{n}]", each) for n, each in enumerate(value.param_groups))
        elif _is_like_a_scheduler(node):
            yield path, vars(value)


def _is_like_a_scheduler(node: nodes.Node) -> bool:
    has_state = isinstance(node, nodes.Whole) and node.holder is holders.Holder
    is_loader = isinstance(node.value, torch.utils.data.DataLoader)
    return has_state and not is_loader and hasattr(node.value, "__dict__")


def of(objects: ObjectTable, sites: Sequence[Site]) -> Settings:
    """Return the settings of optimizers and schedulers, and the floats that the loop rebinds."""
    found: Settings = {}
    for path, table in _tables(objects):
        for name, each in table.items():
            if _is_setting(each):
                found[path, name] = list(each) if type(each) is list else each
    for name in sites[0].flow.stored(sites[0].body) & sites[0].needed():
        if type(value := sites[0].variable(name).read()) is float:
            found["", name] = value
    return found


def apply_changed_settings(
    objects: ObjectTable, site: Site, then: Mapping[Any, Any], now: Mapping[Any, Any]
) -> None:
    """Write each setting that the user has changed over the one that has been loaded.

    ``then`` and ``now`` are the settings with which the record's run and this run began the loop.
    """
    tables = dict(_tables(objects))
    for (path, name), value in now.items():
        if then.get((path, name), value) == value:
            continue
        if not path:
            site.variable(name).write(value)
        elif name == "lr" and "initial_lr" in tables[path] and then[path, name]:
            # The scheduler has scaled the old rate, so the new one is scaled alike.
            tables[path][name] *= value / then[path, name]
        else:
            tables[path][name] = value
