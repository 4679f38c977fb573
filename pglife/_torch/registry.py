"""A registry of groups for each stage, in place of torch's one for the process.

Merely swapping the default group would let a library's ``destroy_process_group()`` take the
outer groups down too.
"""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch.distributed as dist

from pglife._errors import UsageError
from pglife._torch.names import TABLES, c10d, native

Entry = dict[str, Any]


class Registry:
    """Puts torch's tables aside and leaves them empty, until ``restore``.

    New groups are numbered from ``first_name``. A name must never return: a DTensor that was
    kept looks its group up by name, and would silently reduce over the wrong one.
    """

    def __init__(self, first_name: int) -> None:
        world = c10d._world
        self._tables = {name: dict(getattr(world, name)) for name in TABLES}
        self._names = c10d._pg_names
        self._default, self._count = world.default_pg, world.group_count
        self._globals = c10d._backend, c10d._default_pg_init_method
        self._comms = list(getattr(world, "comms", ()))
        c10d._pg_names = _Names()
        _clear()
        c10d._update_default_pg(None)
        world.group_count = first_name

    def inherit(self, outer: Sequence[int], inner: Sequence[int]) -> None:
        """Keep the outer groups usable, given the job ranks of the old and new default groups.

        They stay out of ``pg_names``, the list of what ``destroy_process_group()`` shuts down.
        """
        world = c10d._world
        for name in ("pg_map", "pg_backend_config", "pg_to_tag"):
            getattr(world, name).update(self._tables[name])
        for group, table in self._tables["pg_group_ranks"].items():
            if outer != inner:
                table = _Foreign(group, table, outer, inner)
            world.pg_group_ranks[group] = table
        for tag, groups in self._tables["tags_to_pg"].items():
            if tag and outer == inner:
                world.tags_to_pg[tag] = list(groups)

    def restore(self) -> None:
        world = c10d._world
        for name in world.pg_names.values():
            native._unregister_process_group(name)
        _clear()
        c10d._pg_names = self._names
        for name, table in self._tables.items():
            getattr(world, name).update(table)
        getattr(world, "comms", []).extend(self._comms)
        world.group_count = self._count
        c10d._backend, c10d._default_pg_init_method = self._globals
        _set_default(self._default)
        # Destroying a default group unregisters every group in C++, the outer ones too.
        for group in world.pg_map:
            if not isinstance(group, NoGroup):
                _register(group)
        self._tables, self._default = {}, None


def _clear() -> None:
    for name in TABLES:
        getattr(c10d._world, name).clear()
    getattr(c10d._world, "comms", []).clear()


def _register(group: dist.ProcessGroup) -> None:
    try:
        native._resolve_process_group(group.group_name)
    except RuntimeError:
        native._register_process_group(group.group_name, group)


def _set_default(group: Any) -> None:
    c10d._update_default_pg(None if isinstance(group, NoGroup) else group)
    c10d._world.default_pg = group


@contextlib.contextmanager
def no_trace_of_non_members() -> Iterator[None]:
    """``new_group`` files its ranks under NON_GROUP_MEMBER too, and nothing removes them."""
    table, key = c10d._world.pg_group_ranks, dist.GroupMember.NON_GROUP_MEMBER
    before = {key: table[key]} if key in table else {}
    try:
        yield
    finally:
        table.pop(key, None)
        table.update(before)


def is_registered(group: dist.ProcessGroup) -> bool:
    return group in c10d._world.pg_map


def registered_groups() -> dict[dist.ProcessGroup, tuple[str, list[int]]]:
    """Each group with its backend and its ranks."""
    world = c10d._world
    return {
        group: (str(backend), list(world.pg_group_ranks[group]))
        for group, (backend, _) in world.pg_map.items()
    }


def default_store() -> dist.Store:
    """The store under the default group, without its prefixes."""
    store = c10d._world.pg_map[c10d._world.default_pg][1]
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store  # type: ignore[no-any-return]


def entry_of(group: dist.ProcessGroup) -> Entry:
    """What ``reinstate`` needs to make ``group`` the default of a later stage."""
    tables = ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "pg_to_tag")
    return {name: getattr(c10d._world, name)[group] for name in tables}


def reinstate(group: dist.ProcessGroup, entry: Entry) -> None:
    world = c10d._world
    for name, value in entry.items():
        getattr(world, name)[group] = value
    for tag in ("", entry["pg_to_tag"]):
        world.tags_to_pg.setdefault(tag, []).append(group)
    world.group_count += 1  # as if the group had been made here
    native._register_process_group(group.group_name, group)  # its last stage unregistered it
    _set_default(group)


def forbid_default(message: str) -> None:
    """Make any use of the default group a UsageError.

    torch stays initialised: with no default group, libraries would run silently on one rank.
    """
    group = NoGroup(message)
    c10d._world.pg_map[group] = ("gloo", None)  # torch's error logger looks the backend up
    _set_default(group)


class NoGroup:
    """The default group of a rank that is no member of the stage."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise UsageError(self._message)


class _Names(dict[Any, str]):
    """``pg_names``, which also answers for the outer groups that it does not list."""

    def __missing__(self, group: Any) -> str:
        return str(group.group_name)


class _Foreign(dict[int, int]):
    """The rank table of a group whose stage numbers its ranks differently from this one.

    No global rank can be right for every caller, so looking one up raises. torch also reads the
    table where the user named no global rank, and those callers get the true answer.
    """

    _RECEIVERS = frozenset({"recv", "recv_object_list"})

    def __init__(
        self, group: Any, table: dict[int, int], outer: Sequence[int], inner: Sequence[int]
    ) -> None:
        self._rank: int = group.rank()
        self._job_ranks: list[int] = (
            table._job_ranks if isinstance(table, _Foreign) else [outer[rank] for rank in table]
        )
        self._inner = inner

    def _refuse(self) -> NoReturn:
        raise UsageError(
            "this group belongs to an outer stage that numbers its ranks differently, so a global "
            "rank is ambiguous here. Name its ranks with group_src= or group_dst=, and use "
            "group.rank() and group.size()."
        )

    def __contains__(self, rank: object) -> bool:
        return sys._getframe(2).f_code.co_name == "get_rank" or self._refuse()

    def __getitem__(self, rank: int) -> int:
        return self._rank

    def __len__(self) -> int:
        return len(self._job_ranks)

    def __iter__(self) -> Iterator[int]:
        self._refuse()

    def keys(self) -> Any:
        self._refuse()

    def items(self) -> Any:
        if sys._getframe(2).f_code.co_name not in self._RECEIVERS:
            self._refuse()
        # A receive returns its sender: by its rank here, or as -1 if it is not in this stage.
        here = {job_rank: rank for rank, job_rank in enumerate(self._inner)}
        return [(here.get(job_rank, -1), index) for index, job_rank in enumerate(self._job_ranks)]
