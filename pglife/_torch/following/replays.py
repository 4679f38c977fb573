"""Follows the graphs that have captured a group's operations, whose replays no hook sees."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

from pglife._torch.following import graphs
from pglife._torch.following.lanes import Lane, followed
from pglife._torch.following.traffic import Traffic
from pglife._torch.patching.installing import Patches
from pglife._torch.patching.table import GRAPH

Call = Callable[..., Any]


class Replays:
    """Notes which lanes each graph captures, and reports its replays to ``Traffic``.

    Its methods wrap those of a graph's class, and each is given the original.
    """

    def __init__(self, traffic: Traffic, patches: Patches) -> None:
        self._traffic = traffic
        self._patches = patches
        # Each lane's count of operations when a capture began, to tell which lanes it has used.
        self._counts: weakref.WeakKeyDictionary[Any, dict[Lane, int]] = weakref.WeakKeyDictionary()
        self._captured: weakref.WeakKeyDictionary[Any, list[Lane]] = weakref.WeakKeyDictionary()

    def follow(self, device_type: str) -> None:
        """Wrap ``capture_begin`` for this device. The first capture wraps the other methods."""
        for kind in graphs.graph_classes(device_type):
            self._patches.wrap(f"{GRAPH}.capture_begin", self.begin_capture, kind, on=kind)

    def begin_capture(
        self, kind: type, begin: Call, graph: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        self._patches.wrap(f"{GRAPH}.capture_end", self.end_capture, on=kind)
        self._patches.wrap(f"{GRAPH}.replay", self.replay, on=kind)
        lanes = (lane for group in list(followed.values()) for lane in group.lanes.values())
        self._counts[graph] = {lane: lane.operations() for lane in lanes if lane.queued}
        return graphs.begin_capture(begin, graph, *args, **kwargs)

    def end_capture(self, end: Call, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Note the lanes that had operations during the capture, and end it."""
        before = self._counts.pop(graph, {})
        self._captured[graph] = [lane for lane in before if lane.operations() != before[lane]]
        for lane in self._captured[graph]:
            lane.was_captured = True
            lane.graphs.add(graph)
        return graphs.end_capture(end, graph, *args, **kwargs)

    def replay(self, replay: Call, graph: Any) -> Any:
        return self._traffic.replay(self._captured.get(graph, ()), functools.partial(replay, graph))
