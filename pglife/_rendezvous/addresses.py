"""Decides at which address the ranks meet, from ``init_method`` and ``MASTER_ADDR``."""

import ipaddress
import urllib.parse
import zlib

import attrs

from pglife._errors import UsageError
from pglife._rendezvous.placement import Placement
from pglife._rendezvous.values import Variables, parse_address
from pglife._text import shown

_DEFAULT_PORT = 29500


@attrs.frozen(kw_only=True)
class InitMethod:
    """What an ``init_method`` says. None stands for what it leaves open."""

    host: str | None = None
    port: int | None = None
    file: str | None = None
    rank: int | None = None
    size: int | None = None


def parse_init_method(init_method: object) -> InitMethod:
    """Parse ``env://``, ``tcp://host:port`` or ``file:///path``, with any query."""
    if init_method is None:
        return InitMethod()
    try:
        if not isinstance(init_method, str):
            raise ValueError("is not a string")
        base, _, query = init_method.strip().partition("?")
        scheme, separator, rest = base.partition("://")
        numbers = dict(urllib.parse.parse_qsl(query))
        if not all(numbers.get(name, "0").isdecimal() for name in ("rank", "world_size")):
            raise ValueError("has a rank or world_size that is no whole number")
        rank, size = (int(numbers[n]) if n in numbers else None for n in ("rank", "world_size"))
        if scheme.lower() == "tcp":
            host, port = parse_address(rest)
            if port is None:
                raise ValueError("has no port")
            return InitMethod(host=host, port=port, rank=rank, size=size)
        if scheme.lower() == "file" and rest.startswith("/"):
            return InitMethod(file=rest, rank=rank, size=size)
        if scheme.lower() == "env" and separator:
            return InitMethod(rank=rank, size=size)
        raise ValueError("is no method that pglife knows")
    except ValueError as error:
        raise UsageError(
            f"init_method={shown(init_method)} {error}. "
            "Use 'env://', 'tcp://host:port' or 'file:///absolute/path'."
        ) from None


def with_address(found: Placement, env: Variables, url: InitMethod) -> Placement:
    """Return the placement with the address of the store, and with the party that runs it."""
    if url.file:
        return attrs.evolve(found, file=url.file, host=None, job=f"file-{url.file}")
    host, port = (url.host, url.port) if url.host else _master(env)
    if env.text("TORCHELASTIC_USE_AGENT_STORE") == "True" and port and port == _master(env)[1]:
        found = attrs.evolve(found, server="launcher")
    elif found.size == 1:
        return attrs.evolve(found, one_host=True, host="127.0.0.1")
    host = host or found.host
    if host is not None and is_loopback(host):
        # On the first of several hosts, this is a right way to name rank 0's.
        is_guess = not (found.one_host or found.several_hosts)
        found = attrs.evolve(found, one_host=not found.several_hosts, is_one_host_a_guess=is_guess)
    elif found.one_host or (host is None and found.family):
        found = attrs.evolve(found, one_host=True)
        host = "localhost"
    elif host is None:
        raise UsageError(
            f"MASTER_ADDR is not set, and {found.source} does not say where rank 0 of "
            f"{found.size} runs. Set MASTER_ADDR to that host (127.0.0.1 for a job on one host), "
            "and MASTER_PORT to a free port there."
        )
    if found.rank > 0 and _lacks_its_scope(host):
        raise UsageError(
            f"rank 0's address {shown(host)} is link-local, so it needs the interface of this host "
            f"that reaches it. Write it as {host}%eth0, with the name that `ip addr` lists."
        )
    if port is None and not (found.one_host and (found.job or found.family)):
        port = agreed_port(found.job)
    return attrs.evolve(found, host="127.0.0.1" if host.lower() == "localhost" else host, port=port)


def agreed_port(job: str | None) -> int:
    """Return the port that the ranks of a job use on every host when none is given."""
    if not job:
        return _DEFAULT_PORT
    # These are below the range that the kernel hands out to outgoing connections.
    return 20000 + zlib.crc32(job.encode(errors="replace")) % 9000


def _lacks_its_scope(host: str) -> bool:
    """Return whether the host is a link-local IPv6 address that names no interface."""
    try:
        address = ipaddress.IPv6Address(host)
    except ValueError:
        return False
    return address.is_link_local and not address.scope_id


def _master(env: Variables) -> tuple[str | None, int | None]:
    """Return the host and port of ``MASTER_ADDR`` and ``MASTER_PORT``."""
    host, attached = env.address("MASTER_ADDR")
    port = env.integer("MASTER_PORT", 1, 65535)
    if attached and port and attached != port:
        env.reject("MASTER_ADDR", f"names another port than MASTER_PORT={port}", "Keep only one.")
    return host, port or attached


def is_loopback(host: str) -> bool:
    """Return whether the host is spelt as loopback.

    A name that merely resolves to loopback here may be reachable elsewhere.
    """
    try:
        return ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
    except ValueError:
        return host.lower() == "localhost"
