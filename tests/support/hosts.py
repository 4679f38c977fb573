"""Two hosts: network namespaces joined by one link, each with a host name of its own."""

import contextlib
import ctypes
import os
import shutil
import socket
import subprocess

import pytest

ADDRESSES = "10.231.0.1", "10.231.0.2"
_NEW_NETWORK, _NEW_NAMES, _NEW_MOUNTS = 0x40000000, 0x04000000, 0x00020000


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True, timeout=30)


def enter(namespace):
    """Move this process to the host, whose name resolves to loopback as on Debian."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open(f"/run/netns/{namespace}") as file:
        assert libc.setns(file.fileno(), _NEW_NETWORK) == 0
    assert libc.unshare(_NEW_NAMES | _NEW_MOUNTS) == 0
    name = f"host-{namespace[-1]}"
    socket.sethostname(name)
    with open(table := f"hosts{os.getpid()}", "w") as file:
        file.write(f"127.0.0.1 localhost\n127.0.1.1 {name}\n")
    private, bind = 0x44000, 0x1000
    assert libc.mount(None, b"/", None, private, None) == 0
    assert libc.mount(table.encode(), b"/etc/hosts", None, bind, None) == 0


def add_name(name, address):
    """From a process that has entered a host."""
    with open(f"hosts{os.getpid()}", "a") as file:
        file.write(f"{address} {name}\n")


class Hosts:
    def __init__(self):
        self.names = [f"pglife{os.getpid()}{letter}" for letter in "ab"]

    def set_link(self, up):
        """A cut drops packets silently, as a fault between two switches does."""
        ip("-n", f"pglife{os.getpid()}s", "link", "set", "bridge", "up" if up else "down")


@contextlib.contextmanager
def two_hosts():
    if not shutil.which("ip"):
        pytest.skip("needs the ip command")
    hosts, switch = Hosts(), f"pglife{os.getpid()}s"
    with contextlib.ExitStack() as cleanup:
        try:
            for name in (*hosts.names, switch):
                ip("netns", "add", name)
                cleanup.callback(ip, "netns", "delete", name)
            ip("-n", switch, "link", "add", "bridge", "type", "bridge")
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces: {error.stderr.decode().strip()}")
        for name, address in zip(hosts.names, ADDRESSES, strict=True):
            port = f"port{name[-1]}"
            ip("-n", name, "link", "add", "wire", "type", "veth", "peer", port, "netns", switch)
            ip("-n", switch, "link", "set", port, "master", "bridge", "up")
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for link in ("wire", "lo"):
                ip("-n", name, "link", "set", link, "up")
        hosts.set_link(up=True)
        yield hosts
