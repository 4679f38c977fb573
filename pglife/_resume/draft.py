"""A record while it is written, by the planner and writer of ``torch.distributed.checkpoint``.

``_core/record_protocol.py`` calls the steps in order, and passes their results between the members.
``dcp.save`` would run these same steps, but it needs NumPy and torch's tables of groups.
"""

import collections
import contextlib
import functools
import json
import pickle
import time
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import attrs
import torch

from pglife._errors import ResumeError
from pglife._resume import records, snapshot
from pglife._resume.disk import homes
from pglife._resume.disk.claims import Claims
from pglife._resume.inputs.kinds import Inputs
from pglife._resume.records import Record
from pglife._storage.location import Location
from pglife._text import pack_ranks
from pglife._torch import tensors


@attrs.frozen(kw_only=True)
class Save:
    """One member's part of a record."""

    state: str
    items: Mapping[str, snapshot.Item]
    inputs: Inputs
    divided: Collection[str] = ()  # the items of which each rank has a part, such as ZeRO's state
    step: list[int] = attrs.field(factory=list)
    keep_last: int = 1


class Draft:
    """One member's side of a record that is being written, as the core's ``Draft`` describes it.

    It is made on the user's thread, and then used on one other thread.
    """

    def __init__(
        self,
        path: Location,
        claims: Claims,
        record: Record | None,  # None except on the first member
        save: Save,
        group: Any,
    ) -> None:
        import torch.distributed.checkpoint as dcp  # This import takes a second.

        from pglife._resume.disk import checkpoint_files

        _silence_warning()
        self.path = path
        self.is_last = save.state != records.PROGRESS
        self.position = save.state, save.step
        self._claims = claims
        self._whole: Record | None = None  # the manifest, once every share is written
        self._record = record
        self._items = save.items
        self._divided = save.divided
        self._group = group
        self._inputs = save.inputs
        self._keep_last = save.keep_last
        # To flatten sharded tensors, torch 2.8 would hold the copies in a reference cycle.
        self._planner = dcp.DefaultSavePlanner(
            flatten_state_dict=False, flatten_sharded_tensors=False
        )
        self._files = checkpoint_files.CheckpointFiles(path)
        self._writer = checkpoint_files.writer_of(self._files)

    def send(self, member: int, data: bytes, /) -> None:
        for tensor in (torch.tensor([len(data)]), tensors.from_bytes(data)):
            self._group.send([tensor], member, 0).wait()

    def receive(self, member: int, /) -> bytes:
        size = torch.tensor([0])
        self._group.recv([size], member, 0).wait()
        data = torch.empty(int(size), dtype=torch.uint8)
        self._group.recv([data], member, 0).wait()
        return tensors.to_bytes(data)

    def plan(self) -> bytes:
        """Return DCP's plan of what this member has to write."""
        state, self._index = snapshot.flatten(self._items, self._divided)
        is_first = self._group.rank() == 0
        self._planner.set_up_planner(state, self._writer.storage_meta(), is_first)
        self._writer.set_up_storage_writer(is_first)
        return pickle.dumps(self._writer.prepare_local_plan(self._planner.create_local_plan()))

    def divide(self, plans: Sequence[bytes], /) -> Sequence[bytes]:
        """Return each member's share of the writing. This runs on the first member."""
        self._claims.share(self.path.parent.parent)  # The user may have deleted the folder.
        self.path.make()
        shares, self._metadata = self._planner.create_global_plan(list(map(pickle.loads, plans)))
        return list(map(pickle.dumps, self._writer.prepare_global_plan(shares)))

    def write(self, share: bytes, /) -> bytes:
        """Write this member's share, and return a receipt with what ``seal`` has to know of it."""
        plan = self._planner.finish_plan(pickle.loads(share))
        self.path.make()
        results = self.path.retrying(lambda: self._writer.write_data(plan, self._planner).wait())
        files = self._files.receipts
        inputs = {name: json.dumps(each.as_data()) for name, each in self._inputs.items()}
        is_finite = all(each.is_finite() for each in self._items.values())
        return pickle.dumps((results, json.dumps([files, self._index, inputs, is_finite])))

    def seal(self, receipts: Sequence[bytes], /) -> None:
        """Write DCP's metadata, and draw up the manifest. This runs on the first member."""
        results, texts = zip(*map(pickle.loads, receipts), strict=True)
        assert self._record
        self.path.retrying(lambda: self._writer.finish(self._metadata, list(results)))
        files = dict(self._files.receipts)
        members_with = collections.defaultdict(list)
        written, indices, inputs, finite = zip(*map(json.loads, texts), strict=True)
        for member, (own, index) in enumerate(zip(written, indices, strict=True)):
            files.update(own)
            for name, (entry, comparable_digest) in index.items():
                members_with[name, entry, comparable_digest].append(member)
        items = collections.defaultdict(list)
        for (name, *rest), members in members_with.items():
            items[name].append([pack_ranks(members), *rest])
        self._whole = attrs.evolve(
            self._record,
            files=files,
            items=dict(items),
            inputs=records.merged_inputs(inputs),
            is_finite=all(finite),
            written=time.time(),
        )

    def confirm(self) -> None:
        self._claims.confirm(self.path.parent.parent)

    def publish(self) -> None:
        assert self._whole
        homes.publish(self.path, self._whole)

    def prune(self) -> None:
        with contextlib.suppress(OSError):  # The next record deletes what this one could not.
            homes.delete_replaced(self.path, self._keep_last)

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            try:
                records.require_sizes(self.path, records.read(self.path))
            except ResumeError:
                homes.delete(self.path)

    def close(self) -> None:
        """Drop the group and the copies, since an exception's frames may still hold the draft."""
        vars(self).clear()


@functools.cache
def _silence_warning() -> None:
    """Silence a warning that the writer of torch 2.8 gives about a call of its own."""
    warnings.filterwarnings("ignore", "TypedStorage is deprecated", module=r".*\.checkpoint\.")
