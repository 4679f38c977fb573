"""``Stage.transfer``: a plan for each layout of the tensors, and the broadcasts that follow it.

Each box of each tensor is broadcast once, by one rank of the source that holds it, and a receiver
keeps what overlaps its own box. So the cost is that of the model's bytes, however many receive.
"""

import collections
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, cast

import attrs
import torch

from pglife._core.comparing import digest_of
from pglife._core.job import Job
from pglife._core.scope import Scope
from pglife._core.transfer_agreement import TransferAgreement
from pglife._groups import hardware, owned
from pglife._groups.stage_groups import StageGroups
from pglife._teams import buckets
from pglife._teams.bridge import Bridge
from pglife._teams.buckets import Bucket, Piece
from pglife._text import pack_ranks, shown, to_json, unpack_ranks
from pglife._torch import backends
from pglife._torch.adapters.base import Adapter
from pglife._torch.adapters.choice import FALLBACK
from pglife._torch.weights import Box, Weight, weights_of

_IN_FLIGHT = 2  # buckets
_MOST_PLANS = 16

Weights = Mapping[str, Weight]


@attrs.frozen
class _Copy:
    """Between part of one of this rank's tensors and part of a piece."""

    name: str
    own: tuple[slice, ...]
    theirs: tuple[slice, ...]
    piece: Piece
    offset: int

    def in_weight(self, weights: Weights) -> torch.Tensor:
        local = weights[self.name].local
        return local[self.own] if self.own else local

    def in_bucket(self, data: torch.Tensor) -> torch.Tensor:
        piece = self.piece
        flat = data[self.offset : self.offset + piece.size].view(getattr(torch, piece.dtype))
        return flat.view(piece.box[1])[self.theirs]


@attrs.frozen
class _Plan:
    name: str
    bridge: Bridge | None  # None on a rank of the source that has nothing to send
    steps: Sequence[tuple[Bucket, Sequence[_Copy]]]


class Transfers:
    """Those of one split."""

    def __init__(self, job: Job, scope: Scope) -> None:
        self._job, self._scope, self._groups = job, scope, cast(StageGroups, scope.groups)
        self._bridges: dict[str, Bridge] = {}
        self._plans: dict[object, _Plan] = {}

    def run(self, state: object, source: str, to: Sequence[str]) -> None:
        job, scope, groups = self._job, self._scope, self._groups
        assert groups.parent
        outer, is_source = groups.parent.ranks, scope.plan.part_name == source
        ranks = [outer[rank] for part in (source, *to) for rank in groups.parts[part]]
        call = f"transfer(source={shown(source)}, to={shown(list(to))})"
        weights = weights_of(state, is_written=not is_source)
        tied: dict[object, list[str]] = collections.defaultdict(list)
        for name, each in weights.items():
            tied[each.memory].append(name)
        ties = tuple(map(tuple, tied.values()))
        key = source, tuple(to), ties, tuple(each.layout for each in weights.values())
        crossing = TransferAgreement(job, scope, call, ranks)
        with crossing.all_or_nothing():
            plan = self._plans.pop(key, None)
            if not (crossing.common_plan(plan.name if plan else "") and plan):
                plan = self._make_plan(crossing, weights, ties, ranks, is_source=is_source)
            self._plans[key] = plan
            if len(self._plans) > _MOST_PLANS:
                del self._plans[next(iter(self._plans))]
            if plan.bridge:
                self._follow(plan, plan.bridge, weights, is_source=is_source)

    def _make_plan(
        self,
        crossing: TransferAgreement,
        weights: Weights,
        ties: Sequence[tuple[str, ...]],
        ranks: Sequence[int],
        *,
        is_source: bool,
    ) -> _Plan:
        job, is_first = self._job, self._groups.rank == 0
        crossing.require_same({name: _form(each.tensor) for name, each in weights.items()})
        # Tensors that are tied count once, under the first of their names.
        boxes = {names: box for names in ties if (box := weights[names[0]].box())}
        mine = [
            Piece(names, str(each.dtype).removeprefix("torch."), each.element_size(), box)
            for names, box in boxes.items()
            if is_source and weights[names[0]].is_first_copy(is_first)
            for each in [weights[names[0]].tensor]
        ]
        role = "sends" if mine or (is_source and is_first) else "rests" if is_source else "receives"
        senders, bridge = self._connect(crossing, role, ranks)
        if bridge is None:
            return _Plan(crossing.approve(), None, ())
        held = buckets.once_each(
            {rank: _pieces(bridge.pass_bytes(to_json(mine), rank)) for rank in senders}
        )
        pieces = [each for found in held.values() for each in found]
        _require_whole(crossing, weights, pieces)
        if not is_source:
            _require_tied_alike(crossing, boxes, pieces)
        own = {name: (names[0], box) for names, box in boxes.items() for name in names}
        steps = [
            (bucket, _copies(bucket, own) if bucket.source == job.rank or not is_source else [])
            for bucket in buckets.fill(held, buckets.BUCKET)
        ]
        return _Plan(crossing.approve(), bridge, steps)

    def _connect(
        self, crossing: TransferAgreement, role: str, ranks: Sequence[int]
    ) -> tuple[list[int], Bridge | None]:
        """Gives the ranks that send, and the group of those and the receivers."""
        scope, groups = self._scope, self._groups
        adapter, gpu = backends.accelerator_of(groups.backend), f"rank-{self._job.rank}"
        if adapter and adapter.refuses_sharing:
            gpu = digest_of(hardware.identities(groups.backend)[groups.devices[0].index])

        def decide(offers: dict[int, str]) -> str:
            found = {r: offers[r].split() for r in ranks if not offers[r].startswith("rests")}
            senders = (rank for rank, (role, _) in found.items() if role == "sends")
            is_shared = len({gpu for _, gpu in found.values()}) < len(found)
            backend = FALLBACK if is_shared else groups.backend
            return f"{pack_ranks(senders)} {pack_ranks(sorted(found))} {backend}"

        if not self._bridges:
            groups.undo.callback(self._bridges.clear)
            groups.undo.callback(self._plans.clear)
        owned.innermost_stage(self._job)[1].background.finish_saves()  # they need torch's tables
        senders, among, backend = crossing.before_connecting(f"{role} {gpu}", decide).split()
        if role != "rests" and among not in self._bridges:
            name, timeout = f"bridge-{digest_of(among)}", scope.plan.timeout
            self._bridges[among] = Bridge(scope, name, unpack_ranks(among), backend, timeout)
        scope.raise_held()
        return unpack_ranks(senders), None if role == "rests" else self._bridges[among]

    @torch.inference_mode(False)  # a backend's thread may write to the buckets
    def _follow(self, plan: _Plan, bridge: Bridge, weights: Weights, *, is_source: bool) -> None:
        flying: collections.deque[tuple[Any, torch.Tensor, Sequence[_Copy]]] = collections.deque()
        spare: dict[int, torch.Tensor] = {}
        largest = max((bucket.size for bucket, _ in plan.steps), default=0)
        # An abort leaves garbage in a queued broadcast's tensor, so that must not be a weight.
        is_queued = bridge.device.type != "cpu"

        def land() -> None:
            work, data, copies = flying.popleft()
            work.wait()
            if copies and is_queued:
                self._require_sound(bridge.device)
            for each in copies:
                with torch.inference_mode(weights[each.name].local.is_inference()):
                    each.in_weight(weights).copy_(each.in_bucket(data))

        for number, (bucket, copies) in enumerate(plan.steps):
            if len(flying) == _IN_FLIGHT:
                land()
            data = None if is_queued else _in_place(bucket, copies, weights, bridge.device)
            if data is not None:
                copies = copies[1:]
            else:
                if (slot := number % _IN_FLIGHT) not in spare:
                    spare[slot] = torch.empty(largest, dtype=torch.uint8, device=bridge.device)
                data = spare[slot][: bucket.size]
                for each in copies if is_source else ():
                    each.in_bucket(data).copy_(each.in_weight(weights))
            flying.append((bridge.start(data, bucket.source), data, () if is_source else copies))
        while flying:
            land()
        if not is_source:  # so that a backward through the old weights raises, as after a copy_
            written = (each.tensor for each in weights.values())
            torch.autograd.graph.increment_version([e for e in written if not e.is_inference()])
            torch.clear_autocast_cache()  # which holds casts of the old ones
        if is_queued:
            with self._job.waiting("waiting for the GPU", drains=True):
                Adapter.drain(bridge.device)
            owned.check(self._job)

    def _require_sound(self, device: torch.device) -> None:
        """Wait for the broadcast that was last awaited, and raise if an abort has released it."""
        with self._job.waiting("waiting for the GPU"):
            torch.accelerator.current_stream(device).synchronize()
        owned.check(self._job)


def _form(tensor: torch.Tensor) -> str:
    """What must agree. Only a cast between floats keeps the values."""
    kind = "float" if tensor.is_floating_point() else str(tensor.dtype).removeprefix("torch.")
    return f"{kind}{list(tensor.shape)}"


def _pieces(data: bytes) -> list[Piece]:
    return [
        Piece(tuple(e["names"]), e["dtype"], e["itemsize"], (tuple(offsets), tuple(sizes)))
        for e in json.loads(data)
        for offsets, sizes in [e["box"]]
    ]


def _require_whole(crossing: TransferAgreement, weights: Weights, pieces: Sequence[Piece]) -> None:
    sent = collections.Counter[str]()
    for piece in pieces:
        sent.update(dict.fromkeys(piece.names, math.prod(piece.box[1])))
    for name, each in weights.items():
        if sent[name] != (size := math.prod(each.tensor.shape)):
            crossing.refuse(
                f"the source's shards do not make up the tensor {shown(name)}",
                mine=f"it has {size:,} elements, and they hold {sent[name]:,}",
                remedy="Shard it the same way on every rank of the source, over those ranks only.",
            )


def _require_tied_alike(
    crossing: TransferAgreement, boxes: Mapping[tuple[str, ...], Box], pieces: Sequence[Piece]
) -> None:
    tied = {name: names for names in boxes if names[1:] for name in names}
    for piece in pieces if tied else ():
        for name in piece.names:
            if apart := [other for other in tied.get(name, ()) if other not in piece.names]:
                crossing.refuse(
                    f"{shown(name)} and {shown(apart[0])} are two tensors in the source",
                    mine="has them tied, and so can hold only one",
                    remedy="Tie them in the source too, or give dicts with only one of the names.",
                )


def _copies(bucket: Bucket, own: Mapping[str, tuple[str, Box]]) -> list[_Copy]:
    return [
        _Copy(name, buckets.within(box, both), buckets.within(piece.box, both), piece, offset)
        for offset, piece in bucket.pieces
        for name, box in dict.fromkeys(own[each] for each in piece.names if each in own)
        if (both := buckets.overlap(box, piece.box))
    ]


def _in_place(
    bucket: Bucket, copies: Sequence[_Copy], weights: Weights, device: torch.device
) -> torch.Tensor | None:
    """The first copy's own memory, where it can stand in for the bucket."""
    if bucket.pieces[1:] or not copies or copies[0].theirs:
        return None
    view = copies[0].in_weight(weights)
    is_plain = type(view) is torch.Tensor and not (view.is_conj() or view.is_neg())
    is_plain = is_plain and not view.is_inference()
    is_alike = view.device == device and view.dtype == getattr(torch, copies[0].piece.dtype)
    if is_plain and is_alike and view.is_contiguous():
        return view.as_strided([view.numel()], [1]).view(torch.uint8)
    return None
