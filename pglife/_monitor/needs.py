"""From a rank's operations to what they need of the other ranks, and what they give them. Pure."""

import sys

import attrs

from pglife._diagnostics.rank_snapshot import COLLECTIVE, LAUNCHED, Need
from pglife._text import pack_ranks
from pglife._torch.following.ledger import MONITORED, Backlog, Ledger, Operation
from pglife._torch.frames import Sync


def of(operation: Operation) -> Need:
    """For a collective, or a transfer on a device, where the nth send meets the nth receive."""
    ledger = operation.ledger
    if operation.peer is not None:
        return _of_p2p(operation, operation.peer, operation.number)
    return Need(
        owner=ledger.key,
        counter=MONITORED if operation.op == MONITORED else COLLECTIVE,
        number=operation.number,
        ranks=ledger.packed_ranks,
        op=operation.op.removesuffix("_coalesced"),
    )


def of_host_p2p(operation: Operation) -> list[Need]:
    """It needs one more of its opposite, with its tag, than have been used up."""
    ledger = operation.ledger
    peers = range(len(ledger.ranks)) if operation.peer is None else [operation.peer]
    return [
        _of_p2p(operation, peer, ledger.completed[operation.counter(operation.op, peer)] + 1)
        for peer in peers
        if peer != ledger.rank
    ]


def _of_p2p(operation: Operation, peer: int, number: int) -> Need:
    ledger, opposite = operation.ledger, "recv" if operation.op == "send" else "send"
    return Need(
        owner=ledger.key,
        counter=operation.counter(opposite, ledger.rank),
        number=number,
        ranks=str(ledger.ranks[peer]),
        op=operation.op,
    )


def roughly(operation: Operation) -> Need:
    """Good enough to follow a chain of waits, and no part of a proof."""
    ledger = operation.ledger
    if operation.op == MONITORED:
        return of(operation)
    if operation.is_p2p:
        peers = ledger.ranks if operation.peer is None else [ledger.ranks[operation.peer]]
        return Need(owner=ledger.key, counter="", number=1, ranks=pack_ranks(peers))
    number = operation.index or ledger.count + 1
    return Need(owner=ledger.key, counter=LAUNCHED, number=number, ranks=ledger.packed_ranks)


def launched(ledger: Ledger) -> dict[str, int]:
    return {LAUNCHED: ledger.count, MONITORED: ledger.monitored}


def of_sync(sync: Sync | None, queued: list[Operation]) -> list[Operation]:
    """Those of the ``queued`` operations that such a wait for the device cannot end before."""
    if sync is Sync.DEVICE:
        return queued
    return [each for each in queued if each.holds_up_device] if sync is Sync.STREAM else []


def is_comparable(operation: Operation) -> bool:
    """Whether a collective of another name at its number is a mistake."""
    is_plain = operation.ledger.is_complete or "coalesced" not in operation.op
    return is_plain and not operation.is_p2p


def as_if_launched(operation: Operation, backlog: Backlog) -> tuple[Operation, Backlog]:
    """An operation whose launch has not returned, with its number, and the backlog that has it."""
    ledger = operation.ledger
    if operation.is_p2p:
        # One in a batch was numbered as it was added.
        number = operation.number or ledger.posted[operation.counter()] + 1
    elif backlog.count is None:
        return operation, backlog
    elif backlog.last and backlog.last.stamp > operation.stamp:  # the recorder has it already
        return backlog.last, backlog
    else:
        number = backlog.count + 1
        backlog = attrs.evolve(backlog, count=number)
    numbered = attrs.evolve(operation, number=number)
    return numbered, attrs.evolve(backlog, unfinished=[*backlog.unfinished, numbered])


def progress(ledger: Ledger, backlog: Backlog) -> dict[str, int]:
    counters = dict(ledger.posted)
    for each in backlog.unfinished:
        if each.is_p2p:  # one may still be in its launch
            counter = each.counter()
            counters[counter] = max(counters.get(counter, 0), each.number)
    for name, anyone in [each for each in counters.items() if each[0].startswith("recv None")]:
        for counter in (name.replace("None", str(peer)) for peer in range(len(ledger.ranks))):
            counters[counter] = counters.get(counter, 0) + anyone
    if ledger.was_captured:
        peers = range(len(ledger.ranks))
        counters = {f"{op} {peer}": sys.maxsize for op in ("send", "recv") for peer in peers}
    # With collectives that nobody has counted, no rank can be said to lack one.
    count = sys.maxsize if backlog.count is None else backlog.count
    return {**counters, **launched(ledger), COLLECTIVE: count}
