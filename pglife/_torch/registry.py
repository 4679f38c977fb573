"""A registry of groups for each stage, in place of torch's one for the process.

Merely swapping the default group would let a library's ``destroy_process_group()`` take the
outer groups down too.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch.distributed as dist

from pglife._errors import UsageError
from pglife._torch import ended
from pglife._torch.foreign import ForeignRanks
from pglife._torch.names import c10d, native
from pglife._torch.patching import diversion

Entry = dict[str, Any]  # what each of torch's tables holds for one group, by the table's name

TABLES: list[str] = []  # the dicts, lists and sets of torch's `_world`, by attribute
_INHERITED = ("pg_map", "pg_backend_config", "pg_to_tag", "pg_group_ranks")
_GLOBALS = ("_backend", "_default_pg_init_method", "_pg_names")


def find_tables() -> None:
    """Find torch's tables by looking, so that one which a later release adds is put aside too."""
    found: dict[int, str] = {}
    for name in sorted(dir(c10d._world), key=lambda name: not name.startswith("_")):
        with contextlib.suppress(Exception):  # A property may need a default group.
            value = getattr(c10d._world, name)
            is_stored = value is getattr(c10d._world, name) and not name.startswith("__")
            if is_stored and isinstance(value, (dict, list, set)):
                found[id(value)] = name
    TABLES[:] = found.values()


class Registry:
    """One stage's registry, which puts torch's tables aside until ``restore``.

    New groups are numbered from ``first_name``. A name must never return: a DTensor that outlives
    its stage looks its group up by name, and would silently reduce over the wrong one.
    """

    def __init__(self, first_name: int, outer: Sequence[int], inner: Sequence[int]) -> None:
        """``outer`` and ``inner`` are the job ranks of the old and the new default group."""
        world = c10d._world
        self._tables = {name: getattr(world, name).copy() for name in TABLES}
        self._default = world.default_pg
        self._count = world.group_count
        self._globals = {name: vars(c10d)[name] for name in _GLOBALS if name in vars(c10d)}
        if "_pg_names" in self._globals:
            c10d._pg_names = _NameTable()
        _fill(self._inherited(outer, inner))
        c10d._update_default_pg(None)
        world.group_count = first_name

    def _inherited(self, outer: Sequence[int], inner: Sequence[int]) -> dict[str, Any]:
        """Return the tables that keep the outer groups usable.

        They stay out of ``pg_names``, the list of what ``destroy_process_group()`` shuts down.
        """
        tables = {name: self._tables[name] for name in _INHERITED}
        if outer == inner:
            tags = self._tables["tags_to_pg"]
            tables["tags_to_pg"] = {tag: list(groups) for tag, groups in tags.items() if tag}
        else:
            tables["pg_group_ranks"] = {
                group: ForeignRanks(group, table, outer, inner)
                for group, table in self._tables["pg_group_ranks"].items()
                if group in tables["pg_map"]  # torch also lists groups that this rank is not in.
            }
        return tables

    @contextlib.contextmanager
    def surviving_destroy(self) -> Iterator[None]:
        """Keep the outer groups and the count of groups across a destroy of the default group.

        torch's own destroy forgets both.
        """
        world = c10d._world
        count = world.group_count
        own = set(world.pg_names)
        before = {name: getattr(world, name).copy() for name in _INHERITED}
        tags = {
            tag: [g for g in groups if g not in own] for tag, groups in world.tags_to_pg.items()
        }
        yield
        world.group_count = count
        for name, table in before.items():
            outer = (each for each in table if each in self._tables["pg_map"])
            getattr(world, name).update({each: table[each] for each in outer})
        world.tags_to_pg.update({tag: groups for tag, groups in tags.items() if groups})
        for group in world.pg_map:
            _register(group)
        ended.register_again()

    def restore(self) -> None:
        """Forget the stage's groups, and give torch its earlier tables and default group back."""
        world = c10d._world
        for name in world.pg_names.values():
            native._unregister_process_group(name)
        vars(c10d).update(self._globals)
        _fill(self._tables)
        world.group_count = self._count
        _set_default(self._default)
        # Destroying a default group unregisters every group in C++, the outer ones too.
        for group in world.pg_map:
            if not isinstance(group, NoGroup):
                _register(group)
        self._tables = {}
        self._default = None


def _fill(contents: Mapping[str, Any]) -> None:
    """Give torch's tables these contents, and empty the others.

    An entry that stays is never absent, since another thread may be using its group.
    """
    for name in TABLES:
        table = getattr(c10d._world, name)
        wanted = contents.get(name, {} if isinstance(table, dict) else ())
        if isinstance(table, list):
            table[:] = wanted
        elif isinstance(table, set):
            table.update(wanted)
            table.intersection_update(wanted)
        else:
            table.update(wanted)
            for key in table.keys() - wanted.keys():
                del table[key]


def name_of(group: Any) -> str:
    """Return the group's name. A group that is written in Python does not know its own."""
    try:
        return str(group.group_name)
    except RuntimeError:
        return str(c10d._world.pg_names.get(group, ""))


def _register(group: dist.ProcessGroup) -> None:
    """Register the group's name in C++, unless that name is registered."""
    try:
        native._resolve_process_group(name_of(group))
    except RuntimeError:
        native._register_process_group(name_of(group), group)


def _set_default(group: Any) -> None:
    c10d._update_default_pg(None if isinstance(group, NoGroup) else group)
    c10d._world.default_pg = group


@contextlib.contextmanager
def no_trace_of_non_members() -> Iterator[None]:
    """Undo what ``new_group`` files under NON_GROUP_MEMBER in the block, as nothing else does."""
    table = c10d._world.pg_group_ranks
    key = dist.GroupMember.NON_GROUP_MEMBER
    before = {key: table[key]} if key in table else {}
    try:
        yield
    finally:
        table.pop(key, None)
        table.update(before)


@contextlib.contextmanager
def without_outer_groups() -> Iterator[None]:
    """Hide the outer stages' groups from torch within the block.

    ``shrink_group`` of the default group aborts every other group that has a table of ranks.
    """
    world = c10d._world
    outer = {key: table for key, table in world.pg_group_ranks.items() if key not in world.pg_names}
    for key in outer:
        del world.pg_group_ranks[key]
    try:
        yield
    finally:
        world.pg_group_ranks.update(outer)


def end_coalescing(group: dist.ProcessGroup) -> None:
    """End the group's coalescing block, in which torch would only collect its collectives."""
    getattr(c10d._world, "pg_coalesce_state", {}).pop(group, None)


def destroy(group: dist.ProcessGroup) -> None:
    """Destroy this group alone. That goes through torch, which knows all it holds for a group."""
    end_coalescing(group)
    if group is c10d._world.default_pg:
        c10d._update_default_pg(None)
    with diversion.undiverted():
        dist.destroy_process_group(group)
    forget(group)  # torch may empty a table only when it destroys all groups.


def forget(group: dist.ProcessGroup) -> None:
    """Remove the group from torch's tables, without shutting it down."""
    if is_registered(group):
        native._unregister_process_group(name_of(group))
    for name in entry_of(group):
        del getattr(c10d._world, name)[group]


def backend_of(group: dist.ProcessGroup) -> str:
    return str(c10d._world.pg_map[group][0])


def is_registered(group: dist.ProcessGroup) -> bool:
    return group in c10d._world.pg_map


def registered_groups() -> dict[dist.ProcessGroup, tuple[str, list[int]]]:
    """Return each group with its backend and its ranks."""
    world = c10d._world
    return {
        group: (str(backend), list(world.pg_group_ranks[group]))
        for group, (backend, _) in world.pg_map.items()
    }


def prefixed_default_store() -> Any:
    """Return the default group's store, as the very object that torch gives to a script."""
    return c10d._world.pg_map[c10d._world.default_pg][1]


def default_store() -> dist.Store:
    """Return the store under the default group, without its prefixes."""
    store = prefixed_default_store()
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store  # type: ignore[no-any-return]


def entry_of(group: dist.ProcessGroup) -> Entry:
    """Return what ``reinstate`` needs to make ``group`` the default of a later stage."""
    tables = {name: getattr(c10d._world, name) for name in TABLES}
    return {
        n: each[group] for n, each in tables.items() if isinstance(each, dict) and group in each
    }


def put_back(group: dist.ProcessGroup, entry: Entry) -> None:
    """Enter a group from an earlier stage in torch's tables again."""
    world = c10d._world
    ended.revive(group)
    for name, value in entry.items():
        getattr(world, name)[group] = value
    for tag in ("", entry["pg_to_tag"]):
        world.tags_to_pg.setdefault(tag, []).append(group)
    native._register_process_group(name_of(group), group)  # Its last stage unregistered it.


def reinstate(group: dist.ProcessGroup, entry: Entry) -> None:
    """Make a group from an earlier stage the default group."""
    put_back(group, entry)
    c10d._world.group_count += 1  # The count is as if the group had been made here.
    _set_default(group)


def forbid_default(message: str) -> None:
    """Make any use of the default group a UsageError.

    torch stays initialised: with no default group, libraries would run silently on one rank.
    """
    group = NoGroup(message)
    c10d._world.pg_map[group] = ("gloo", None)  # torch's error logger looks the backend up.
    _set_default(group)


class NoGroup:
    """The default group of a rank that is no member of the stage."""

    def __init__(self, message: str) -> None:
        self._message = message

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise UsageError(self._message)


class _NameTable(dict[Any, str]):
    """A ``pg_names`` that also answers for the outer groups, which it does not list."""

    def __missing__(self, group: Any) -> str:
        return str(group.group_name)
