"""How a rank's watcher is woken: by a key of its own or, in a large job, by one for everyone.

Neither key says what has happened. A watcher first makes sure that the next write will wake it, and
then reads all that may have changed.
"""

from collections.abc import Callable, Sequence

from pglife._core import keys, ops, pages
from pglife._core.ports import Store, Watch


def notify(job: str, ranks: Sequence[int], size: int = 0) -> list[ops.Op]:
    """Return the requests that wake the watchers of these ranks.

    If the job's ``size`` is given, they may wake all other watchers too, where that is cheaper.
    """
    if pages.is_most(len(ranks), size):
        return ops.ring(keys.everyone(job))
    some = (ranks[start : start + pages.RANKS] for start in range(0, len(ranks), pages.RANKS))
    return [ops.put_all([keys.inbox(job, rank) for rank in each], b"1") for each in some]


class Inbox:
    """A watcher's standing waits for the keys that wake it.

    They end early once ``stop`` is true.
    """

    def __init__(
        self, store: Store, job: str, rank: int, size: int, stop: Callable[[], object]
    ) -> None:
        self._store = store
        self._job = job
        self._rank = rank
        self._stop = stop
        self._is_large = bool(pages.of(size))
        self._own: Watch | None = None
        self._common: Watch | None = None

    def is_notified(self, within: float) -> bool:
        """Wait up to ``within`` seconds to be woken.

        After True, the caller deletes the rank's key, and only then reads what may have changed.
        """
        if self._is_large and not self._common:
            self._common = self._store.watch_for_ring(keys.everyone(self._job), self._stop)
            return True
        if self._own is None:
            self._own = self._store.watch(keys.inbox(self._job, self._rank), self._stop)
        own = self._own
        common = self._common
        if common:
            self._store.await_any([own, common], within)
            if common.arrived(0):
                self._common = None
                common.close()
                return self.is_notified(0)
        if not own.arrived(0 if common else within):
            return False
        self._own = None
        own.close()
        return True

    def close(self) -> None:
        for watch in filter(None, (self._own, self._common)):
            watch.close()
