"""Reading the configs of OmegaConf, ml_collections and wandb without running their resolvers.

With this, each setting in such a config can be an input of its own, as in a plain dict.
"""

import hashlib
import os
import re
from typing import Any

from pglife._resume.reach.variables import UNBOUND

_INNERMOST = re.compile(r"\$\{([^${}]*)\}")
_MOST_STEPS = 32  # This bounds references that lead in a circle.


def is_omegaconf(value: object) -> bool:
    return type(value).__module__ in ("omegaconf.dictconfig", "omegaconf.listconfig")


def is_wandbs(value: object) -> bool:
    return (type(value).__module__, type(value).__name__) == ("wandb.sdk.wandb_config", "Config")


def wandbs_config_of(value: object) -> Any:
    """Return the config if the value is one of wandb's runs, and otherwise ``UNBOUND``."""
    is_run = (type(value).__module__, type(value).__name__) == ("wandb.sdk.wandb_run", "Run")
    return vars(value).get("_config", UNBOUND) if is_run else UNBOUND


def settings_of_wandb(config: object) -> dict[str, Any]:
    """Return the settings in wandb's config, without what wandb notes there about the run."""
    return {name: each for name, each in vars(config)["_items"].items() if name != "_wandb"}


def is_config(value: object) -> bool:
    kind = type(value)
    is_config_dict = kind.__name__ == "ConfigDict" and kind.__module__.startswith("ml_collections")
    return is_config_dict or is_omegaconf(value) or is_wandbs(value)


def entry_of(config: Any, key: str | int) -> Any:
    """Return one entry of a config, or ``UNBOUND`` if it has no such entry."""
    if is_wandbs(config):
        return settings_of_wandb(config).get(str(key), UNBOUND)
    if not is_omegaconf(config):
        return vars(config)["_fields"].get(key, UNBOUND)
    return _resolved(_nodes(config).get(key, UNBOUND), _MOST_STEPS)


def entries_of(config: Any) -> dict[Any, Any]:
    """Return the entries of an OmegaConf config, with their references filled in."""
    return {key: _resolved(node, _MOST_STEPS) for key, node in _nodes(config).items()}


def _nodes(config: Any) -> dict[Any, Any]:
    """Return OmegaConf's own nodes for the entries of a config."""
    content = vars(config)["_content"] if is_omegaconf(config) else None
    if isinstance(content, list):
        return dict(enumerate(content))
    return content if isinstance(content, dict) else {}


def _resolved(node: Any, steps: int) -> Any:
    """Return a node's value, with up to ``steps`` references such as ``${a.b}`` filled in."""
    if node is UNBOUND:
        return node
    value = vars(node)["_content" if is_omegaconf(node) else "_val"]
    if is_omegaconf(node) and isinstance(value, dict | list):
        return node
    for _ in range(steps):
        found = _INNERMOST.search(value) if isinstance(value, str) else None
        if not found:
            break
        target = _target(node, found[1].strip(), steps // 2)
        if found[0] == value:
            return target
        text = entries_of(target) if is_omegaconf(target) else target
        value = value.replace(found[0], str(text))
    return value


def _target(node: Any, reference: str, steps: int) -> Any:
    """Return what a reference in this node stands for.

    A resolver's call stays as text, with the values of its arguments filled in.
    """
    resolver, _, arguments = reference.partition(":")
    first = arguments.partition(",")[0].strip(" '\"")
    unresolved = f"<{reference}>"
    if resolver == "oc.env" and first in os.environ:  # Its value must not be shown.
        return f"<{first}: {hashlib.sha256(os.environb[os.fsencode(first)]).hexdigest()[:12]}>"
    if arguments and resolver != "oc.select":
        return unresolved
    path = first or reference
    levels = len(path) - len(path.lstrip("."))
    for _ in range(levels or _MOST_STEPS):
        parent = vars(node)["_parent"]
        node = node if parent is None else parent
    for key in re.findall(r"[^.\[\]]+", path):
        entries = _nodes(node)
        index = int(key) if key.isdecimal() else key
        node = _resolved(entries.get(key, entries.get(index, UNBOUND)), steps)
    return unresolved if node is UNBOUND else node
