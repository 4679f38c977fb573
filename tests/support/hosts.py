"""Two hosts: network namespaces joined by one link, each with a host name of its own."""

import contextlib
import ctypes
import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

ADDRESSES = "10.231.0.1", "10.231.0.2"
_NEW_NETWORK, _NEW_NAMES, _NEW_MOUNTS = 0x40000000, 0x04000000, 0x00020000
_NEW_PIDS = 0x20000000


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


@contextlib.contextmanager
def own_tmp():
    """Give this process a /tmp of its own, as a container has, until the block ends.

    It is empty, but for the checkout and the environment if they lie there.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    assert libc.unshare(_NEW_MOUNTS) == 0
    assert libc.mount(None, b"/", None, 0x44000, None) == 0  # Later mounts are then private.
    needed = {str(Path(__file__).resolve().parents[2]), os.path.realpath(sys.prefix)}
    hidden = {each: os.open(each, os.O_PATH) for each in sorted(needed) if each.startswith("/tmp/")}
    assert libc.mount(b"tmpfs", b"/tmp", b"tmpfs", 0, None) == 0
    for path, descriptor in hidden.items():
        os.makedirs(path, exist_ok=True)
        source, bind_recursively = f"/proc/self/fd/{descriptor}".encode(), 0x5000
        assert libc.mount(source, os.fsencode(path), None, bind_recursively, None) == 0
        os.close(descriptor)
    try:
        yield
    finally:
        ctypes.CDLL(None).umount2(b"/tmp", 2)  # The flag detaches it even if it is in use.


def in_another_pid_namespace(function):
    """Return the small number that ``function`` gives in a child that sees no other process."""
    libc = ctypes.CDLL(None, use_errno=True)

    def in_a_child(work):
        if not (child := os.fork()):
            try:
                os._exit(work())
            finally:
                os._exit(255)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    def with_its_own_proc():
        assert libc.mount(None, b"/", None, 0x44000, None) == 0  # Later mounts are then private.
        assert libc.mount(b"proc", b"/proc", b"proc", 0, None) == 0
        return function()

    def make_the_namespace():
        assert libc.unshare(_NEW_PIDS | _NEW_MOUNTS) == 0
        return in_a_child(with_its_own_proc)

    return in_a_child(make_the_namespace)


def require_namespaces():
    command = ["unshare", "--mount", "--pid", "--fork", "--mount-proc", "true"]
    if not shutil.which("unshare") or subprocess.run(command, timeout=30).returncode:
        pytest.skip("cannot make namespaces")


def add_name(name, address):
    """From a process that has entered a host."""
    with open(f"hosts{os.getpid()}", "a") as file:
        file.write(f"{address} {name}\n")


class Hosts:
    def __init__(self):
        self.names = [f"pglife{os.getpid()}{letter}" for letter in "ab"]

    def use_link_local_addresses_only(self):
        """Return rank 0's address as each host writes it, for their interfaces get other names."""
        for number, name in enumerate(self.names, 1):
            ip("-n", name, "link", "set", "wire", "down")
            ip("-n", name, "address", "flush", "dev", "wire")
            ip("-n", name, "link", "set", "wire", "addrgenmode", "none", "name", f"wire{number}")
            ip("-n", name, "link", "set", f"wire{number}", "up")
            ip("-n", name, "address", "add", f"fe80::{number}/64", "dev", f"wire{number}", "nodad")
        return "fe80::1%wire1", "fe80::1%wire2"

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
