"""Finds out which signal has killed a rank on this host, as far as Linux still knows."""

import contextlib
import fcntl
import os
import struct
from collections.abc import Mapping

from pglife._os.processes import status_of

_INFO = struct.Struct("Q52xi")  # the mask and the exit status of `struct pidfd_info`
_GET_INFO = 0xC040FF0B  # PIDFD_GET_INFO
_EXIT = 1 << 3  # PIDFD_INFO_EXIT


class Killers:
    """Reads the exit status of this host's ranks, although they are not this process's children."""

    def __init__(self, pids: Mapping[int, int], neighbours: set[int]) -> None:
        """``pids`` has the pid of each rank on this host.

        A pidfd is opened for each of ``neighbours``, through which Linux 6.15 and later give the
        status even after the process has been reaped.
        """
        self._pids = pids
        self._pidfds: dict[int, int] = {}
        for rank in neighbours & pids.keys():
            with contextlib.suppress(OSError, AttributeError):
                self._pidfds[rank] = os.pidfd_open(pids[rank])

    def of(self, rank: int) -> int:
        """Return the signal that killed the rank, or 0 if none did or its status is gone."""
        status = 0
        if rank in self._pids:
            status = status_of(self._pids[rank]) or 0
        with contextlib.suppress(OSError, LookupError):
            found = fcntl.ioctl(self._pidfds[rank], _GET_INFO, _INFO.pack(_EXIT, 0))
            status = status or _INFO.unpack(found)[1]
        return os.WTERMSIG(status) if os.WIFSIGNALED(status) else 0

    def close(self) -> None:
        while self._pidfds:
            os.close(self._pidfds.popitem()[1])
