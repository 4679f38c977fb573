"""One rank's writing to its job's folder. Only the history's own thread uses this."""

import collections
import contextlib
import logging
import os
import time
from collections.abc import Callable

from pglife._history import events, job_folder
from pglife._history.events import Event
from pglife._history.job_folder import EventFile
from pglife._storage.location import Location
from pglife._text import one_line, shown, to_json

logger = logging.getLogger("pglife")

_MOST_PENDING = 5000  # While the disk hangs, older events than so many are dropped.


class Journal:
    """Stores a rank's events, and falls back on the private folder if the chosen one fails."""

    def __init__(
        self, folder: Location | None, private: Location | None, rank: int, world: int
    ) -> None:
        """``folder`` and ``private`` are the job's own folders, if it has them."""
        self._private = private
        self._rank = rank
        self._world = world
        # Any thread may add an event here, with the count of its kind.
        self.pending = collections.deque[tuple[Event, int]](maxlen=_MOST_PENDING)
        self._lines: list[bytes] = []
        self._latest: dict[str, Event] = {}  # the newest event of each kind that has had too many
        self.has_fallen_back = False
        self._is_named = folder is not None  # whether the user has named it for the history
        self._has_used_folder = False
        self._use(folder or private)

    def _use(self, folder: Location | None) -> None:
        self.folder = folder
        self._file = EventFile(folder, self._rank, self._world) if folder else None

    def move(self, folder: Location) -> None:
        """Go on in this folder, with the events so far. Its base is not made if it is missing."""
        with contextlib.suppress(OSError):
            if not folder.parent.parent.is_folder():
                self.has_fallen_back = True
                return
            self._use(folder)
            self._has_used_folder = True
            self._flush()
            if self._private and self.folder == folder and (self._rank, self._world) == (0, 1):
                for name in job_folder.EVENTS, job_folder.LATEST:
                    (self._private / name).remove()

    def store(self) -> None:
        """Store the pending events."""
        if not self.pending:
            return
        while self.pending:
            event, count = self.pending.popleft()
            if count > events.MOST_OF_A_KIND:
                self._latest[event["event"]] = event | {"count": count}
            else:
                self._lines.append(to_json(event) + b"\n")
        self._flush()

    def beat(self) -> None:
        """Leave a sign of life, with the events that are not in the file. Rank 0 does this."""
        data = to_json({"time": events.utc(time.time()), "events": list(self._latest.values())})
        self.writing(lambda folder: job_folder.replace(folder / job_folder.LATEST, data))

    def close(self) -> None:
        """Store the newest of the events that were too many."""
        self.store()
        if self._latest and self._rank == 0:
            self.beat()
        elif self._latest and self._world <= events.MOST_OF_A_KIND:
            self._lines += [to_json(each) + b"\n" for each in self._latest.values()]
            self._flush()
        if self._private and self._private.local and self.folder != self._private:
            with contextlib.suppress(OSError):  # Only the last rank to leave finds it empty.
                self._private.local.rmdir()

    def _flush(self) -> None:
        self.writing(lambda _: self._file.write(self._lines) if self._file else None)

    def writing(self, write: Callable[[Location], object]) -> None:
        """Call ``write`` with the job's folder, and if that fails, with the private one."""
        folder = self.folder
        if folder is None:
            return
        try:
            if self._has_used_folder and folder.local and folder != self._private:
                os.stat(folder.parent.parent.path)  # A folder that was deleted is not made again.
            write(folder)
            self._has_used_folder = True
        except OSError as error:
            if self._private is None or folder == self._private:
                return
            is_deleted = isinstance(error, FileNotFoundError) and self._has_used_folder
            if is_deleted and self._is_named and folder.parent.parent.is_folder():
                self._is_named = False  # The script has emptied its output folder, which is usual.
                self._use(folder)
            else:
                self._fall_back(error, warns=self._rank == 0 and not is_deleted)
            self._flush()
            self.writing(write)

    def _fall_back(self, error: OSError, *, warns: bool) -> None:
        if warns:
            logger.warning(
                "pglife: the job's history goes to %s, because %s cannot be written: %s.",
                shown(self._private),
                shown(self.folder),
                one_line(error.strerror or str(error)),
            )
        self.has_fallen_back = True
        self._use(self._private)
