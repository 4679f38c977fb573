"""Which signal has killed a rank on this host, as far as Linux still knows."""

import contextlib
import fcntl
import os
import struct
from collections.abc import Mapping

from pglife._os.processes import status_of

_INFO = struct.Struct("Q52xi")  # of `struct pidfd_info`, the mask and the exit status
_GET_INFO, _EXIT = 0xC040FF0B, 1 << 3


class Killers:
    def __init__(self, pids: Mapping[int, int], neighbours: set[int]) -> None:
        """``pids`` are those of this host's ranks. Linux 6.15 remembers its ``neighbours``."""
        self._pids = pids
        self._held: dict[int, int] = {}
        for rank in neighbours & pids.keys():
            with contextlib.suppress(OSError, AttributeError):
                self._held[rank] = os.pidfd_open(pids[rank])

    def of(self, rank: int) -> int:
        """0 if none did, or if its parent has already taken the news."""
        status = (rank in self._pids and status_of(self._pids[rank])) or 0
        with contextlib.suppress(OSError, LookupError):
            found = fcntl.ioctl(self._held[rank], _GET_INFO, _INFO.pack(_EXIT, 0))
            status = status or _INFO.unpack(found)[1]
        return os.WTERMSIG(status) if os.WIFSIGNALED(status) else 0

    def close(self) -> None:
        while self._held:
            os.close(self._held.popitem()[1])
