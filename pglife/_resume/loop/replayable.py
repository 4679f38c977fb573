"""The test of whether a later run could go on inside an inner loop.

If it could not, saves wait for the end of the outer loop's step.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from pglife._resume import snapshot
from pglife._resume.reach.ownership import Ownership
from pglife._resume.values import anatomy, holders
from pglife._resume.values.objects import ObjectTable


def is_replayable(
    source: Any, objects: ObjectTable, ownership: Ownership, context: snapshot.SnapshotContext
) -> bool:
    """Return whether a later run could replay this iterable of an inner loop.

    It could if a record holds the iterable, or if its data is from before the outer loop. Either
    way, a pass must not reorder that data in place.
    """
    known = objects.known()
    ids = set(map(id, known.values()))
    is_saved = id(source) in ids or _can_pickle(source, snapshot.knowing(context, known))
    if type(source) in (list, tuple, range, torch.Tensor) or anatomy.is_array(source):
        return is_saved
    roots = [source]
    skipped = []
    if is_saved and isinstance(source, DataLoader):
        roots = [source.sampler, source.batch_sampler]
        skipped = [source.dataset]
    nodes = {id(node.value): node for node in objects.nodes.values()}
    for each in anatomy.data_in(roots, ownership, skipped):
        if id(each) in nodes and nodes[id(each)].has_changed():
            return False
        if not (is_saved or id(each) in ids):
            return False
    return True


def _can_pickle(source: object, context: snapshot.SnapshotContext) -> bool:
    if isinstance(source, Iterator) or holders.is_stateful(source):
        return False
    try:
        snapshot.take("iterable", source, context, copy=False)
    except snapshot.Unpicklable:
        return False
    return True
