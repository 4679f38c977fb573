"""Reads torch's flight recorder, which shows what C++ launched where no hook sees that."""

import collections
import os
import pickle
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch

from pglife._os.environment import environment
from pglife._torch import names
from pglife._torch.following import terms
from pglife._torch.following.ledger import LATEST, Backlog, Ledger, Operation, family
from pglife._torch.names import Feature

_SIZE = "TORCH_FR_BUFFER_SIZE"
DUMP = f"{names.NATIVE}:_dump_fr_trace"
NCCL_DUMP = f"{names.NATIVE}:_dump_nccl_trace"  # The old NCCL has a recorder of its own.

# This returns a recorder's pickled entries, given whether only the active ones are wanted.
Dump = Callable[[bool], bytes | None]


def recorder_environment() -> dict[str, str]:
    """Return the variables that turn the recorder on, unless the user has chosen its size.

    It is off by default on older releases.
    """
    chosen = _SIZE in os.environ or "TORCH_NCCL_TRACE_BUFFER_SIZE" in os.environ
    return {} if chosen else {_SIZE: "2000"}


def start_recorder() -> None:
    """Use each recorder once with those variables set, since it reads its size on first use."""
    for dump in filter(None, map(names.find, (DUMP, NCCL_DUMP))):
        with environment(recorder_environment()):
            dump(includeCollectives=False)


def dump_of(backend_name: str, only_active: bool) -> bytes | None:
    """Return the pickled entries of this backend's recorder, or None if it has none.

    Where a hook feeds the recorder, each backend has one. Before that, only gloo used it.
    """
    hooked = hasattr(names.native, "FlightRecorderHook")
    dump = names.find(DUMP)
    if not dump or not (hooked or backend_name == "gloo"):
        return None
    which = {} if backend_name == "gloo" else {"backend": backend_name}
    return bytes(dump(includeStackTraces=False, onlyActive=only_active, **which))


def of_groups(dump: Dump, groups: Mapping[str, Sequence[int]]) -> bytes | None:
    """Return a whole dump for torch's analyser, given the job ranks of each open group by name.

    The recorder does not know the groups of gloo, and would list a stage's by the stage's ranks.
    """
    if not (data := dump(False)):
        return None
    found = pickle.loads(data)
    entries = [each for each in found.get("entries", ()) if each["process_group"][0] in groups]
    found["entries"] = entries
    found["pg_config"] = {
        name: {"name": name, "desc": description, "ranks": str(list(groups[name]))}
        for name, description in {tuple(each["process_group"]) for each in entries}
    }
    return pickle.dumps(found)


class Reading:
    """One look at the recorders. A full one takes 50 ms or more, so each is dumped only once."""

    def __init__(self, *, only_active: bool = False) -> None:
        self._only_active = only_active
        self._entries: dict[str, dict[str, list[dict[str, Any]]]] = {}

    def backlog(self, source: str, dump: Dump, ledger: Ledger) -> Backlog | None:
        """Return the group's collectives, or None if the recorder has none of them."""
        if not names.has(Feature.PROOFS):
            return None
        if source not in self._entries:
            by_group = self._entries[source] = collections.defaultdict(list)
            data = dump(self._only_active)  # from this process's own recorder
            if data:
                for entry in pickle.loads(data).get("entries", ()):
                    by_group[entry["process_group"][0]].append(entry)
        return parse(self._entries[source][ledger.name], ledger)


def parse(entries: list[dict[str, Any]], ledger: Ledger) -> Backlog | None:
    """Return the backlog that one group's entries show, or None if they have no collective."""
    entries = [entry for entry in entries if entry["time_created_ns"] / 1e9 >= ledger.since]
    threads = frozenset(int(entry.get("thread_id") or 0) for entry in entries)
    entries = [entry for entry in entries if not entry["is_p2p"]]
    entries = [entry for entry in entries if entry["collective_seq_id"] > ledger.uncounted]
    if not entries:
        return None
    # Entries of coalesced work never retire, so they say nothing of what is unfinished.
    coalesced_ids = {
        each["collective_seq_id"] for each in entries if "coalesced" in each["profiling_name"]
    }
    unfinished = [
        _operation(entry, ledger)
        for entry in entries
        if not (entry["retired"] or entry["state"] == "completed")
        and entry["collective_seq_id"] not in coalesced_ids
    ]
    numbered = {entry["collective_seq_id"]: entry for entry in entries}
    latest = [_operation(numbered[number], ledger) for number in sorted(numbered)[-LATEST:]]
    return Backlog(unfinished, latest[-1].number, latest, threads)


def _operation(entry: dict[str, Any], ledger: Ledger) -> Operation:
    """Return an entry as an operation, with what the ledger knows of the same launch."""
    name = entry["profiling_name"].rpartition(":")[2]
    stamp = entry["time_created_ns"] / 1e9
    op = family(name) or name
    seen = ledger.launch_at(stamp)
    root = seen.terms.root if seen and seen.op == op else None
    return Operation(
        ledger=ledger,
        op=op,
        number=entry["collective_seq_id"] - ledger.uncounted,
        terms=attrs.evolve(terms.of_entry(op, entry), root=root),
        thread=seen.thread if seen else 0,
        began=time.monotonic() - (time.time() - stamp),
        stamp=stamp,
        trail=seen.trail if seen else (),
        in_backward=entry.get("thread_name", "").startswith("pt_autograd"),
    )


def is_profiling() -> bool:
    """Return whether torch's profiler records this thread."""
    return names.has(Feature.PROFILER) and bool(torch.autograd._profiler_enabled())
