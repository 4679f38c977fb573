"""A model of the TCPStore, which can be frozen and lost."""

import collections
import math

from pglife._core.ports import StoreLost, StoreSilent


class Server:
    def __init__(self):
        self.data, self.puts = {}, collections.Counter()
        self.is_lost = self.is_frozen = False
        self.unread = []  # what came while it was frozen, each with a list for the replies

    def thaw(self):
        self.is_frozen = False
        while self.unread:
            ops, replies = self.unread.pop()  # in no promised order
            replies += self.run(ops)

    def run(self, ops):
        return [getattr(self, name)(*arguments) for name, arguments in ops]

    def put(self, key, value):
        self.data[key] = value
        self.puts[key] += 1

    def put_all(self, keys, value):
        self.data.update(dict.fromkeys(keys, value))

    def append(self, key, value):
        self.data[key] = self.data.get(key, b"") + value

    def add(self, key, amount):
        self.data[key] = b"%d" % (total := int(self.data.get(key, 0)) + amount)
        return total

    def swap(self, key, expected, desired):
        if self.data.get(key, b"") == expected:
            self.data[key] = desired
        return self.data.get(key, expected)

    def ping(self):
        return b"ping"

    def peek(self, key):
        return self.data.get(key) or None

    def delete(self, key):
        return int(self.data.pop(key, None) is not None)


class Watch:
    def __init__(self, client, has_come, stop):
        self._client, self._has_come, self._stop = client, has_come, stop

    def is_over(self):
        return self._stop() or self._client._is_gone() or self._has_arrived()

    def _has_arrived(self):
        return self._has_come() and not self._client._server.is_frozen

    def arrived(self, within):
        if within:
            self._client.await_any([self], within)
        if self._client._is_gone():
            raise StoreLost("it closed the connection")
        return self._has_arrived()

    def close(self):
        pass


class Client:
    def __init__(self, scheduler, server, grace):
        self._scheduler, self._server, self._grace = scheduler, server, grace
        self._is_closed, self._wakes = False, 0

    def _is_gone(self):
        return self._is_closed or self._server.is_lost

    def call(self, *ops, within=math.inf):
        scheduler, server = self._scheduler, self._server
        scheduler.step()
        if scheduler.current.name == "liveness" and within > self._grace:
            scheduler.violate(f"a frozen store would hold the liveness thread for {within} s")
        if server.is_frozen and not self._is_gone():
            server.unread.append((ops, replies := []))
            if not scheduler.block(lambda: self._is_gone() or not server.is_frozen, within):
                raise StoreSilent("it does not answer")
            if not self._is_gone():
                return replies
        if self._is_gone():
            raise StoreLost("it closed the connection")
        replies = server.run(ops)
        scheduler.step()
        return replies

    def wait(self, key, within, stop=bool, patience=1.0):
        server, data = self._server, self._server.data
        self._scheduler.step()
        seen, is_stopped = self._wakes, stop()

        def is_over():
            # As in the real client, `stop` is looked at again only after a `wake`.
            if is_stopped or self._is_gone() or (self._wakes != seen and stop()):
                return True
            return key in data and not server.is_frozen

        self._scheduler.block(is_over, within)
        if self._is_gone():
            raise StoreLost("it closed the connection")
        if key not in data or server.is_frozen:
            return None
        return self.call(("peek", (key,)), within=patience)[0] or b""

    def watch(self, key, stop=bool):
        return Watch(self, lambda: key in self._server.data, stop)

    def watch_for_ring(self, key, stop):
        self.call(("delete", (key,)))
        server, seen = self._server, self._server.puts[key]
        is_there = key in server.data
        return Watch(self, lambda: is_there or server.puts[key] > seen, stop)

    def await_any(self, watches, within):
        self._scheduler.step()
        self._scheduler.block(lambda: any(each.is_over() for each in watches), within)

    def wake(self):
        self._wakes += 1

    def close(self):
        self._is_closed = True
