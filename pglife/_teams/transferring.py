"""Runs ``Stage.transfer``, as broadcasts that follow one plan for each layout of the tensors.

Each box of each tensor is broadcast once, by one rank of the source that holds it, and a receiver
copies what overlaps its own box. So the cost is that of the model's bytes, however many receive.
"""

import collections
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import torch

from pglife._core.comparing import digest_of
from pglife._core.job import Job
from pglife._core.scope import Scope
from pglife._core.transfer_agreement import TransferAgreement
from pglife._groups import hardware, owned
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
    """A copy between part of one of this rank's tensors and part of a piece in a bucket."""

    name: str
    own: tuple[slice, ...]  # the index in this rank's tensor, or () for all of it
    theirs: tuple[slice, ...]  # the index in the piece, or () for all of it
    piece: Piece
    offset: int  # the piece's, in the bucket

    def in_weight(self, weights: Weights) -> torch.Tensor:
        local = weights[self.name].local
        return local[self.own] if self.own else local

    def in_bucket(self, data: torch.Tensor) -> torch.Tensor:
        piece = self.piece
        flat = data[self.offset : self.offset + piece.size].view(getattr(torch, piece.dtype))
        return flat.view(piece.box[1])[self.theirs]


@attrs.frozen
class _Plan:
    """The broadcasts of a transfer in order, each with the copies that this rank makes for it."""

    name: str
    bridge: Bridge | None  # None on a rank of the source that has nothing to send
    steps: Sequence[tuple[Bucket, Sequence[_Copy]]]


class _Broadcast(NamedTuple):
    """A broadcast that has been started, with the copies to make once it has finished."""

    work: Any
    data: torch.Tensor
    copies: Sequence[_Copy]


class Transfers:
    """Runs the transfers of one split, and caches their plans and bridges."""

    def __init__(self, job: Job, scope: Scope) -> None:
        self._job = job
        self._scope = scope
        self._groups = owned.resources_of(scope)
        self._bridges: dict[str, Bridge] = {}  # by their packed ranks
        self._plans: dict[object, _Plan] = {}  # the most recently used last

    def run(self, state: object, source: str, to: Sequence[str]) -> None:
        """Copy the tensors of ``state`` from the part ``source`` to the parts ``to``."""
        job = self._job
        scope = self._scope
        groups = self._groups
        assert groups.parent
        outer = groups.parent.ranks
        is_source = scope.plan.part_name == source
        ranks = [outer[rank] for part in (source, *to) for rank in groups.parts[part]]
        call = f"transfer(source={shown(source)}, to={shown(list(to))})"
        weights = weights_of(state, is_written=not is_source)
        tied: dict[object, list[str]] = collections.defaultdict(list)
        for name, each in weights.items():
            tied[each.memory].append(name)
        ties = tuple(map(tuple, tied.values()))
        key = source, tuple(to), ties, tuple(each.layout for each in weights.values())
        agreement = TransferAgreement(job, scope, call, ranks)
        with agreement.all_or_nothing():
            plan = self._plans.pop(key, None)
            is_common = agreement.common_plan(plan.name if plan else "")
            if plan is None or not is_common:
                plan = self._make_plan(agreement, weights, ties, ranks, is_source=is_source)
            self._plans[key] = plan
            if len(self._plans) > _MOST_PLANS:
                del self._plans[next(iter(self._plans))]
            if plan.bridge:
                self._run_plan(plan, plan.bridge, weights, is_source=is_source)

    def _make_plan(
        self,
        agreement: TransferAgreement,
        weights: Weights,
        ties: Sequence[tuple[str, ...]],
        ranks: Sequence[int],
        *,
        is_source: bool,
    ) -> _Plan:
        """Check with the other ranks that the tensors fit, and work out who sends what.

        ``ties`` groups the names of tensors that share their memory.
        """
        job = self._job
        is_first = self._groups.rank == 0
        agreement.require_same({name: _signature(each.tensor) for name, each in weights.items()})
        # Tensors that are tied count once, under the first of their names.
        boxes = {names: box for names in ties if (box := weights[names[0]].box())}
        mine = _pieces_to_send(weights, boxes, is_first=is_first) if is_source else []
        if not is_source:
            role = "receives"
        elif mine or is_first:
            role = "sends"
        else:
            role = "rests"
        senders, bridge = self._connect(agreement, role, ranks)
        if bridge is None:
            return _Plan(agreement.approve(), None, ())
        held = buckets.once_each(
            {rank: _pieces_from_json(bridge.pass_bytes(to_json(mine), rank)) for rank in senders}
        )
        pieces = [each for found in held.values() for each in found]
        _require_whole(agreement, weights, pieces)
        if not is_source:
            _require_tied_alike(agreement, boxes, pieces)
        own = {name: (names[0], box) for names, box in boxes.items() for name in names}
        steps = []
        for bucket in buckets.fill(held, buckets.BUCKET):
            is_concerned = bucket.source == job.rank or not is_source
            steps.append((bucket, _copies(bucket, own) if is_concerned else []))
        return _Plan(agreement.approve(), bridge, steps)

    def _connect(
        self, agreement: TransferAgreement, role: str, ranks: Sequence[int]
    ) -> tuple[list[int], Bridge | None]:
        """Return the ranks that send, and the bridge of those and the receivers.

        A rank of the source that has nothing to send is in no bridge.
        """
        scope = self._scope
        groups = self._groups
        adapter = backends.accelerator_of(groups.backend)
        gpu = f"rank-{self._job.rank}"
        if adapter and adapter.refuses_sharing:
            gpu = digest_of(hardware.identities(groups.backend)[groups.devices[0].index])

        def decide(offers: dict[int, str]) -> str:
            offered = {rank: offers[rank].split() for rank in ranks}
            active = {rank: offer for rank, offer in offered.items() if offer[0] != "rests"}
            senders = (rank for rank, (role, _) in active.items() if role == "sends")
            is_shared = len({gpu for _, gpu in active.values()}) < len(active)
            backend = FALLBACK if is_shared else groups.backend
            return f"{pack_ranks(senders)} {pack_ranks(sorted(active))} {backend}"

        if not self._bridges:
            groups.undo.callback(self._bridges.clear)
            groups.undo.callback(self._plans.clear)
        _, stage = owned.innermost_stage(self._job)
        # Saves need torch's tables, which making a bridge sets aside.
        stage.background.finish_saves()
        senders, among, backend = agreement.before_connecting(f"{role} {gpu}", decide).split()
        if role != "rests" and among not in self._bridges:
            name = f"bridge-{digest_of(among)}"
            timeout = scope.plan.timeout
            self._bridges[among] = Bridge(scope, name, unpack_ranks(among), backend, timeout)
        scope.raise_held()
        bridge = None if role == "rests" else self._bridges[among]
        return unpack_ranks(senders), bridge

    @torch.inference_mode(False)  # A backend's thread may write to the buckets.
    def _run_plan(self, plan: _Plan, bridge: Bridge, weights: Weights, *, is_source: bool) -> None:
        """Run the plan's broadcasts, a few at a time, and make this rank's copies."""
        in_flight: collections.deque[_Broadcast] = collections.deque()
        buffers: dict[int, torch.Tensor] = {}
        largest = max((bucket.size for bucket, _ in plan.steps), default=0)
        # An abort leaves garbage in a queued broadcast's tensor, so that must not be a weight.
        is_queued = bridge.device.type != "cpu"

        def finish_oldest() -> None:
            work, data, copies = in_flight.popleft()
            work.wait()
            if copies and is_queued:
                self._require_sound(bridge.device)
            for each in copies:
                with torch.inference_mode(weights[each.name].local.is_inference()):
                    each.in_weight(weights).copy_(each.in_bucket(data))

        for number, (bucket, copies) in enumerate(plan.steps):
            if len(in_flight) == _IN_FLIGHT:
                finish_oldest()
            data = None if is_queued else _in_place(bucket, copies, weights, bridge.device)
            if data is not None:
                copies = copies[1:]
            else:
                slot = number % _IN_FLIGHT
                if slot not in buffers:
                    buffers[slot] = torch.empty(largest, dtype=torch.uint8, device=bridge.device)
                data = buffers[slot][: bucket.size]
                if is_source:
                    for each in copies:
                        each.in_bucket(data).copy_(each.in_weight(weights))
            work = bridge.start(data, bucket.source)
            in_flight.append(_Broadcast(work, data, () if is_source else copies))
        while in_flight:
            finish_oldest()
        if not is_source:
            # A backward through the old weights must raise, as it does after a `copy_`.
            tensors = (each.tensor for each in weights.values())
            versioned = [tensor for tensor in tensors if not tensor.is_inference()]
            torch.autograd.graph.increment_version(versioned)
            torch.clear_autocast_cache()  # It holds casts of the old weights.
        if is_queued:
            with self._job.waiting("waiting for the GPU", drains=True):
                Adapter.drain(bridge.device)
            owned.check(self._job)

    def _require_sound(self, device: torch.device) -> None:
        """Wait for the broadcast that was last awaited, and raise if an abort has released it."""
        with self._job.waiting("waiting for the GPU"):
            torch.accelerator.current_stream(device).synchronize()
        owned.check(self._job)


def _signature(tensor: torch.Tensor) -> str:
    """Return what must agree between a tensor's ranks. Only a cast between floats is allowed."""
    kind = "float" if tensor.is_floating_point() else str(tensor.dtype).removeprefix("torch.")
    return f"{kind}{list(tensor.shape)}"


def _pieces_to_send(
    weights: Weights, boxes: Mapping[tuple[str, ...], Box], *, is_first: bool
) -> list[Piece]:
    """Return the boxes of a source's rank, except those of which it holds only a replica."""
    pieces = []
    for names, box in boxes.items():
        weight = weights[names[0]]
        if weight.is_first_copy(is_first):
            dtype = str(weight.tensor.dtype).removeprefix("torch.")
            pieces.append(Piece(names, dtype, weight.tensor.element_size(), box))
    return pieces


def _pieces_from_json(data: bytes) -> list[Piece]:
    pieces = []
    for each in json.loads(data):
        offsets, sizes = each["box"]
        box = tuple(offsets), tuple(sizes)
        pieces.append(Piece(tuple(each["names"]), each["dtype"], each["itemsize"], box))
    return pieces


def _require_whole(agreement: TransferAgreement, weights: Weights, pieces: Sequence[Piece]) -> None:
    """Refuse the transfer unless the pieces make up every tensor exactly."""
    sent = collections.Counter[str]()
    for piece in pieces:
        sent.update(dict.fromkeys(piece.names, math.prod(piece.box[1])))
    for name, each in weights.items():
        size = math.prod(each.tensor.shape)
        if sent[name] != size:
            agreement.refuse(
                f"the source's shards do not make up the tensor {shown(name)}",
                mine=f"it has {size:,} elements, and they hold {sent[name]:,}",
                remedy="Shard it the same way on every rank of the source, over those ranks only.",
            )


def _require_tied_alike(
    agreement: TransferAgreement, boxes: Mapping[tuple[str, ...], Box], pieces: Sequence[Piece]
) -> None:
    """Refuse the transfer if this receiver ties tensors that the source does not."""
    tied = {name: names for names in boxes if len(names) > 1 for name in names}
    if not tied:
        return
    for piece in pieces:
        for name in piece.names:
            if apart := [other for other in tied.get(name, ()) if other not in piece.names]:
                agreement.refuse(
                    f"{shown(name)} and {shown(apart[0])} are two tensors in the source",
                    mine="has them tied, and so can hold only one",
                    remedy="Tie them in the source too, or give dicts with only one of the names.",
                )


def _copies(bucket: Bucket, own: Mapping[str, tuple[str, Box]]) -> list[_Copy]:
    """Return this rank's copies for a bucket.

    ``own`` maps each name to the first name of its tie and to this rank's box.
    """
    copies = []
    for offset, piece in bucket.pieces:
        for name, box in dict.fromkeys(own[each] for each in piece.names if each in own):
            if common := buckets.overlap(box, piece.box):
                in_own = buckets.within(box, common)
                in_piece = buckets.within(piece.box, common)
                copies.append(_Copy(name, in_own, in_piece, piece, offset))
    return copies


def _in_place(
    bucket: Bucket, copies: Sequence[_Copy], weights: Weights, device: torch.device
) -> torch.Tensor | None:
    """Return the first copy's own memory as bytes, if it can stand in for the bucket."""
    if len(bucket.pieces) > 1 or not copies or copies[0].theirs:
        return None
    view = copies[0].in_weight(weights)
    is_plain = type(view) is torch.Tensor and not (
        view.is_conj() or view.is_neg() or view.is_inference()
    )
    is_alike = view.device == device and view.dtype == getattr(torch, copies[0].piece.dtype)
    if is_plain and is_alike and view.is_contiguous():
        return view.as_strided([view.numel()], [1]).view(torch.uint8)
    return None
