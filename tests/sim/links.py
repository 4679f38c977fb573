"""A model of the links between ranks. Messages to rank 2 lag, so that the store can be first."""


class Links:
    def __init__(self, rank):
        self._rank, self._scheduler = rank, rank.scheduler
        self._arrived, self._latest, self._is_woken = {}, {}, False

    def send(self, rank, topic, message, stop):
        self._scheduler.step()
        other = self._rank.cluster.ranks[rank].job.links

        def arrive():
            other._arrived[self._rank.rank, topic] = message

        self._scheduler.timers.append(
            (self._scheduler.now + 1e-4, arrive)
        ) if rank == 2 else arrive()

    def latest(self, rank, topic):
        return self._latest.get((rank, topic), "")

    def wait(self, within):
        self._scheduler.step()
        self._scheduler.block(lambda: self._arrived or self._is_woken, within)
        self._latest.update(self._arrived)
        self._arrived, self._is_woken = {}, False

    def wake(self):
        self._is_woken = True
