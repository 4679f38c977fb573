"""Follows ``torch.distributed.checkpoint.async_save``, however it was imported.

Its thread looks the default group up at each collective, and so would meet training's collectives,
or a later stage's. Its two executors are wrapped, which every such save goes through.
"""

import concurrent.futures
import contextlib
import functools
import inspect
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, Protocol

from pglife._os import handlers
from pglife._os.environment import environment
from pglife._timing import timing
from pglife._torch import names
from pglife._torch.checkpoints import save_errors, shards
from pglife._torch.names import Feature
from pglife._torch.patching.installing import Patches

_PACKAGE = "torch.distributed.checkpoint"
_SAVER = f"{_PACKAGE}.state_dict_saver"
_PROCESS = f"{_PACKAGE}._async_process_executor"
EXECUTORS = (
    f"{_PACKAGE}._async_thread_executor:_ThreadBasedAsyncCheckpointExecutor",
    f"{_PROCESS}:_ProcessBasedAsyncCheckpointExecutor",
)
WRITER = f"{_PACKAGE}.filesystem"
WRITE = "_write_files_from_queue"
_COPY_AHEAD = "inflight_threshhold"  # torch spells it so.

savers: set[int] = set()  # the threads that are saving, which a failure does not stop at once
_port = contextlib.ExitStack()  # the port reserved for the helper of the save that is beginning


class SavingStage(Protocol):
    """The stage in which a save begins."""

    @property
    def address(self) -> str:
        """The address at which the other members reach this rank."""

    def side_group(self) -> Any:
        """Return the stage's group for saves, which training's collectives do not use."""

    def saves_on(self, group: Any, /) -> "list[Future[Any]]":
        """Return the saves on this group that have not finished."""

    def add_save(self, future: "Future[Any]", group: Any, /) -> None:
        """Note a save that has begun on this group."""


def follow(patches: Patches, owner: Callable[[], SavingStage], *, in_stages: bool) -> None:
    """Install the patches, after the package's import. Outside stages, a save is only followed."""
    has_executors = names.need(
        Feature.SAVES, *(f"{e}.execute_save(process_group=)" for e in EXECUTORS)
    )
    if has_executors:
        for each in EXECUTORS:
            patches.wrap(
                f"{each}.execute_save", _execute_in_stage if in_stages else _execute, owner
            )
    if names.need(Feature.SAVES, f"{WRITER}:{WRITE}({_COPY_AHEAD}=)"):
        patches.wrap(f"{WRITER}:{WRITE}", _write)
    if save_errors.is_needed():
        patches.wrap(save_errors.SUMMARISE, save_errors.summarise)
        patches.wrap(f"{save_errors.HELPER}.__init__", save_errors.start_helper)
    if in_stages:
        patches.wrap(f"{_SAVER}:_save_state_dict", shards.save)
    if in_stages and has_executors:
        patches.wrap(f"{_SAVER}:_get_default_group", _with_cpu, owner)
        patches.wrap(f"{_PROCESS}:get_free_port", _reserved_port)


def _with_cpu(owner: Callable[[], SavingStage], default: Callable[[], Any]) -> Any:
    """Return the default group, or the side group if the default has no backend for the CPU.

    ``async_save`` would refuse such a default group.
    """
    group = default()
    # Two frames up, past the patch's wrapper, is `async_save`. With `no_dist`, the other members
    # may never come.
    is_alone = sys._getframe(2).f_locals.get("no_dist")
    return group if is_alone or names.backend_of(group, "cpu") else owner().side_group()


@handlers.deferring
def _reserved_port(find: Callable[[], int]) -> int:
    """Find a port for the helper process, and keep it bound until the save ends.

    The helper listens only once it has imported torch, and any connection could take its port
    meanwhile. Linux gives a bound port to none of those, and yet lets the helper have it.
    """
    port = find()
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            held = _port.enter_context(socket.socket())
            held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            held.bind(("", port))
    return port


def _write(write: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """Write a save's files, and in an asynchronous save do so without copying ahead.

    To copy ahead, torch waits for the default stream, which a failed peer leaves stuck. An
    asynchronous save has its data on the host already, so it has nothing to copy.
    """
    given = inspect.signature(write).bind(*args, **kwargs).arguments
    if threading.get_ident() in savers:
        given[_COPY_AHEAD] = 0
    write(**given)


def _execute_in_stage(
    owner: Callable[[], SavingStage], execute: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Give a save that names no group one of its own, which training's collectives do not use."""
    given = inspect.signature(execute).bind(*args, **kwargs).arguments
    stage = owner()
    group = given.get("process_group")
    earlier = []
    if group is None and not given.get("no_dist"):
        group = stage.side_group()
        kwargs["process_group"] = group
        earlier = stage.saves_on(group)
    # A helper process meets its peers at the address of the group's first rank.
    is_helped = type(args[0]).__module__ == _PROCESS
    variables = {"MASTER_ADDR": stage.address, "DCP_USE_PREFIX_STORE": "0"} if is_helped else {}
    with environment(variables):
        return _begin(stage, functools.partial(execute, *args, **kwargs), args[0], group, earlier)


def _execute(owner: Callable[[], SavingStage], execute: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Follow a save outside stages, on the group that torch would use."""
    given = inspect.signature(execute).bind(*args, **kwargs).arguments
    group = given.get("process_group") or names.c10d.GroupMember.WORLD
    return _begin(owner(), functools.partial(execute, *args, **kwargs), args[0], group, [])


def _begin(
    stage: SavingStage,
    execute: Callable[[], Any],
    executor: Any,
    group: Any,
    earlier: "list[Future[Any]]",
) -> Any:
    """Start a save behind the ``earlier`` ones, and list its thread in ``savers`` meanwhile."""

    def begin() -> int:
        thread = threading.get_ident()
        savers.add(thread)
        concurrent.futures.wait(earlier)  # Two at once would pair each other's collectives.
        return thread

    begun = executor._executor.submit(begin)  # It has one thread.
    try:
        future = execute()
    except BaseException:
        _port.close()
        begun.add_done_callback(lambda done: savers.discard(done.result()))
        raise
    port = _port.pop_all()
    future.add_done_callback(lambda _: port.close())
    future.add_done_callback(lambda _: savers.discard(begun.result()))
    stage.add_save(future, group)
    return future


@contextlib.contextmanager
def own_helper() -> Iterator[None]:
    """Give the block a helper process of its own, and end that afterwards.

    torch has one helper process, made for the first group. Dropping a helper ends it.
    """

    def swap(helper: object) -> object:
        found = vars(module) if (module := sys.modules.get(_PROCESS)) else {}
        before = found.get("_CHECKPOINT_PROCESS")
        found["_CHECKPOINT_PROCESS"] = helper
        return before

    outer = swap(None)
    try:
        yield
    finally:
        # torch gives it 5 s, and then signals it without waiting.
        process = getattr(swap(outer), "_save_process", None)
        if process:
            process.join(timing.saver_exit)


def await_earlier() -> None:
    """Wait for the saves that began before the world. Call it as a world opens.

    Such a save could not follow torch's tables into a stage.
    """
    if _PACKAGE not in sys.modules:
        return
    for thread in threading.enumerate():
        if thread.name.startswith("AsyncCheckpointExecutor"):
            thread.join()
