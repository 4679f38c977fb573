"""What a call of ``init_process_group`` asks for, read as torch reads it."""

import urllib.parse
from collections.abc import Mapping
from datetime import timedelta
from typing import Any

import attrs
import torch
import torch.distributed as dist

from pglife._torch import creation


@attrs.frozen(kw_only=True)
class InitCall:
    """The arguments of one call. None stands for what neither it nor the environment gives."""

    backend: str | None
    rank: int | None
    size: int | None
    timeout: float | None
    device: torch.device | int | None
    store: dist.Store | None
    host: str | None
    port: int | None
    file: str | None
    is_usual: bool  # It meets in one of torch's three ways, for one job of fixed ranks.

    @property
    def real_backend(self) -> str:
        """The backend that was named, or else the one that torch would choose."""
        by_device = dist.Backend.default_device_backend_map
        kind = self.device.type if isinstance(self.device, torch.device) else ""
        return creation.resolved(self.backend or by_device.get(kind) or "undefined")


def read(arguments: Mapping[str, Any], environ: Mapping[str, str]) -> InitCall | None:
    """Return what the arguments ask for, or None if torch would refuse them."""
    store, method, timeout = map(arguments.get, ("store", "init_method", "timeout"))
    if not isinstance(timeout, timedelta | None) or (store is not None and method is not None):
        return None
    try:
        url = urllib.parse.urlparse("env://" if method is None else method)
        env = environ if url.scheme == "env" and store is None else {}
        query = dict(urllib.parse.parse_qsl(url.query))

        def number(name: str) -> int | None:
            found = arguments.get(name, -1)
            if found == -1:
                found = query.get(name) or env.get(name.upper())
            return None if found in (None, "") else int(found)

        port = url.port if url.scheme == "tcp" else env.get("MASTER_PORT")
        backend = arguments.get("backend")
        return InitCall(
            backend=None if backend is None else str(dist.Backend(backend)),
            rank=number("rank"),
            size=number("world_size"),
            timeout=timeout.total_seconds() if timeout else None,
            device=arguments.get("device_id"),
            store=store,
            host=url.hostname if url.scheme == "tcp" else env.get("MASTER_ADDR"),
            port=int(port) if port else None,
            file=url.path if url.scheme == "file" else None,
            is_usual=url.scheme in ("env", "tcp", "file")
            and not (arguments.get("_ranks") or arguments.get("enable_reconfigure")),
        )
    except (AttributeError, TypeError, ValueError):
        return None
