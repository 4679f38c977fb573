"""Looks up host names, this host's addresses, and its network interfaces."""

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
from pathlib import Path

from pglife._os import handlers
from pglife._os.threads import ThreadCall
from pglife._rendezvous.addresses import is_loopback
from pglife._store.connection import family_of, for_socket, host_in

_SIOCGIFADDR = 0x8915


def resolve(host: str, within: float) -> list[str]:
    """Return the host's addresses, IPv4 first, or none if its lookup fails or is too slow."""
    with contextlib.suppress(ValueError):
        return [str(ipaddress.ip_address(host))]

    def look_up() -> list[str]:
        with contextlib.suppress(OSError, UnicodeError):
            entries = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
            return list(dict.fromkeys(host_in(entry[4]) for entry in sorted(entries)))
        return []

    call = ThreadCall("resolve", look_up, forwards_errors=False)
    call.start()
    handlers.interruptibly(call.join, within)
    return call.result() if call.is_done() else []


def is_local(address: str) -> bool:
    """Return whether the address is one of this host's."""
    try:
        with socket.socket(family_of(address), socket.SOCK_DGRAM) as probe:
            probe.bind(for_socket((address, 0)))
    except OSError:
        return False
    return True


def machine_id() -> str:
    """Return an id that is equal for two processes exactly when they share a loopback interface."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot[:13]}-{os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return socket.gethostname()


def interface_of(address: str) -> str | None:
    """Return the name of this host's interface that has the address."""
    if is_loopback(address):
        return next((name for _, name in socket.if_nameindex() if name in ("lo", "lo0")), None)
    address, _, scope = address.partition("%")
    if scope:  # Several interfaces may have the same link-local address.
        return socket.if_indextoname(int(scope)) if scope.isdecimal() else scope
    wanted = ipaddress.ip_address(address).packed
    with contextlib.suppress(OSError):
        for line in Path("/proc/net/if_inet6").read_text().splitlines():
            if line.startswith(wanted.hex() + " "):
                return line.split()[-1]
    found = _ipv4_interfaces().items()
    return next((name for name, each in found if socket.inet_aton(each) == wanted), None)


def _ipv4_interfaces() -> dict[str, str]:
    """Return the address of each interface that has one, by the interface's name."""
    found = {}
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
                found[name] = socket.inet_ntoa(reply[20:24])
    return found


def own_addresses() -> list[str]:
    """Return this host's IPv4 addresses, without those of loopback."""
    return [each for each in _ipv4_interfaces().values() if not is_loopback(each)]


def gloo_interface(address: str) -> str | None:
    """Return the interface to give gloo on a rank that its peers reach at ``address``.

    None leaves the choice to the user's GLOO_SOCKET_IFNAME or to gloo, which takes the address of
    the host name. That is wrong on one host, which needs no more than loopback, and wherever the
    name resolves to loopback or not at all.
    """
    if os.environ.get("GLOO_SOCKET_IFNAME"):
        return None
    if not is_loopback(address):
        own = resolve(socket.gethostname(), 5)
        if own and is_local(own[0]) and not any(map(is_loopback, own)):
            return None
    return interface_of(address)
