"""Translates a rank's operations into what they need of other ranks, and what they give them.

A ``Need`` asks that some ranks have counted up to a number. Each rank's snapshot has its counters,
so a diagnosis can tell who has yet to do its part. These functions have no side effects.
"""

import sys

import attrs

from pglife._diagnostics.rank_snapshot import COLLECTIVE, LAUNCHED, Need
from pglife._text import pack_ranks
from pglife._torch.following.ledger import MONITORED, Backlog, Ledger, Operation
from pglife._torch.frames import Sync


def of(operation: Operation) -> Need:
    """Return the need of a collective, or of a p2p operation on a device.

    On a device, the nth send to a peer meets that peer's nth receive.
    """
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
    """Return the needs of a send or receive on the host, any one of which can end it.

    It needs one more call of the opposite kind, with its tag, than have been used up.
    """
    ledger = operation.ledger
    peers = range(len(ledger.ranks)) if operation.peer is None else [operation.peer]
    return [
        _of_p2p(operation, peer, ledger.completed[operation.counter(operation.op, peer)] + 1)
        for peer in peers
        if peer != ledger.rank
    ]


def _of_p2p(operation: Operation, peer: int, number: int) -> Need:
    """Return the need that ``peer`` has posted this many of the operation's opposite."""
    ledger = operation.ledger
    opposite = "recv" if operation.op == "send" else "send"
    return Need(
        owner=ledger.key,
        counter=operation.counter(opposite, ledger.rank),
        number=number,
        ranks=str(ledger.ranks[peer]),
        op=operation.op,
    )


def roughly(operation: Operation) -> Need:
    """Return a need that is good enough to follow a chain of waits, but not for a proof."""
    ledger = operation.ledger
    if operation.op == MONITORED:
        return of(operation)
    if operation.is_p2p:
        peers = ledger.ranks if operation.peer is None else [ledger.ranks[operation.peer]]
        return Need(owner=ledger.key, counter="", number=1, ranks=pack_ranks(peers))
    number = operation.index or ledger.count + 1
    return Need(owner=ledger.key, counter=LAUNCHED, number=number, ranks=ledger.packed_ranks)


def launched(ledger: Ledger) -> dict[str, int]:
    """Return those of a ledger's counters that are known without the flight recorder."""
    return {LAUNCHED: ledger.count, MONITORED: ledger.monitored}


def of_sync(sync: Sync | None, queued: list[Operation]) -> list[Operation]:
    """Return those of the ``queued`` operations that such a device sync cannot end before."""
    if sync is Sync.DEVICE:
        return queued
    if sync is Sync.STREAM:
        return [each for each in queued if each.holds_up_device]
    return []


def is_comparable(operation: Operation) -> bool:
    """Return whether it is a mistake if a peer has another collective at this one's number."""
    is_plain = operation.ledger.is_complete or "coalesced" not in operation.op
    return is_plain and not operation.is_p2p


def as_if_launched(operation: Operation, backlog: Backlog) -> tuple[Operation, Backlog]:
    """Number an operation whose launch has not returned. Return it, and a backlog with it."""
    ledger = operation.ledger
    if operation.is_p2p:
        # One in a batch was numbered as it was added.
        number = operation.number or ledger.posted[operation.counter()] + 1
    elif backlog.count is None:
        return operation, backlog
    elif backlog.last and backlog.last.stamp > operation.stamp:  # The recorder has it already.
        return backlog.last, backlog
    else:
        number = backlog.count + 1
        backlog = attrs.evolve(backlog, count=number)
    numbered = attrs.evolve(operation, number=number)
    return numbered, attrs.evolve(backlog, unfinished=[*backlog.unfinished, numbered])


def counters_of(ledger: Ledger, backlog: Backlog) -> dict[str, int]:
    """Return a ledger's counters. They may overstate what was posted, but never understate it."""
    counters = dict(ledger.posted)
    for each in backlog.unfinished:
        if each.is_p2p:  # It may still be in its launch, and so not yet posted.
            counter = each.counter()
            counters[counter] = max(counters.get(counter, 0), each.number)
    # A receive from any rank counts as one from each of them.
    from_any = {name: count for name, count in counters.items() if name.startswith("recv None")}
    for name, posted in from_any.items():
        for peer in range(len(ledger.ranks)):
            counter = name.replace("None", str(peer))
            counters[counter] = counters.get(counter, 0) + posted
    if ledger.was_captured:  # A graph's replays may have posted any number.
        peers = range(len(ledger.ranks))
        counters = {f"{op} {peer}": sys.maxsize for op in ("send", "recv") for peer in peers}
    # With collectives that nobody has counted, no rank can be said to lack one.
    count = sys.maxsize if backlog.count is None else backlog.count
    return {**counters, **launched(ledger), COLLECTIVE: count}
