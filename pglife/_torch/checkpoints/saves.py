"""Following ``torch.distributed.checkpoint.async_save``, however it was imported.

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
_SAVER, _PROCESS = f"{_PACKAGE}.state_dict_saver", f"{_PACKAGE}._async_process_executor"
EXECUTORS = (
    f"{_PACKAGE}._async_thread_executor:_ThreadBasedAsyncCheckpointExecutor",
    f"{_PROCESS}:_ProcessBasedAsyncCheckpointExecutor",
)
WRITER, WRITE = f"{_PACKAGE}.filesystem", "_write_files_from_queue"
_COPY_AHEAD = "inflight_threshhold"

savers: set[int] = set()  # the threads that are saving, which a failure does not stop at once
_port = contextlib.ExitStack()  # that of the helper of the save that is just beginning


class Owner(Protocol):
    """The stage in which a save begins."""

    @property
    def address(self) -> str:
        """At which the other members reach this rank."""

    def side_group(self) -> Any: ...
    def saves_on(self, group: Any, /) -> "list[Future[Any]]": ...
    def add_save(self, future: "Future[Any]", group: Any, /) -> None: ...


def follow(patches: Patches, owner: Callable[[], Owner], *, in_stages: bool) -> None:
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
        patches.wrap(f"{_PROCESS}:get_free_port", _kept_free)


def _with_cpu(owner: Callable[[], Owner], default: Callable[[], Any]) -> Any:
    """``async_save`` refuses a default group that has no backend for the CPU."""
    group = default()
    is_alone = sys._getframe(2).f_locals.get("no_dist")  # Then the other members may never come.
    return group if is_alone or names.backend_of(group, "cpu") else owner().side_group()


@handlers.deferring
def _kept_free(find: Callable[[], int]) -> int:
    """The helper listens only once it has imported torch, and any connection could take its port.

    Linux gives a bound port to none of those, and yet lets the helper have it.
    """
    port = find()
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            held = _port.enter_context(socket.socket())
            held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            held.bind(("", port))
    return port


def _write(write: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """To copy ahead, torch waits for the default stream, which a failed peer leaves stuck.

    An asynchronous save has its data on the host already, so it has nothing to copy.
    """
    given = inspect.signature(write).bind(*args, **kwargs).arguments
    if threading.get_ident() in savers:
        given[_COPY_AHEAD] = 0
    write(**given)


def _execute_in_stage(
    owner: Callable[[], Owner], execute: Any, /, *args: Any, **kwargs: Any
) -> Any:
    """Give a save that names no group one of its own, which training's collectives do not use."""
    given = inspect.signature(execute).bind(*args, **kwargs).arguments
    stage = owner()
    group = given.get("process_group")
    earlier = []
    if group is None and not given.get("no_dist"):
        kwargs["process_group"] = group = stage.side_group()
        earlier = stage.saves_on(group)
    # A helper process meets its peers at the address of the group's first rank.
    is_helped = type(args[0]).__module__ == _PROCESS
    variables = {"MASTER_ADDR": stage.address, "DCP_USE_PREFIX_STORE": "0"} if is_helped else {}
    with environment(variables):
        return _begin(stage, functools.partial(execute, *args, **kwargs), args[0], group, earlier)


def _execute(owner: Callable[[], Owner], execute: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(execute).bind(*args, **kwargs).arguments
    group = given.get("process_group") or names.c10d.GroupMember.WORLD
    return _begin(owner(), functools.partial(execute, *args, **kwargs), args[0], group, [])


def _begin(
    stage: Owner,
    execute: Callable[[], Any],
    executor: Any,
    group: Any,
    earlier: "list[Future[Any]]",
) -> Any:
    def begin() -> int:
        savers.add(thread := threading.get_ident())
        concurrent.futures.wait(earlier)  # two at once would pair each other's collectives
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
    """torch keeps one helper process, made for the first group. Dropping one ends it."""

    def swap(helper: object) -> object:
        found = vars(module) if (module := sys.modules.get(_PROCESS)) else {}
        before, found["_CHECKPOINT_PROCESS"] = found.get("_CHECKPOINT_PROCESS"), helper
        return before

    outer = swap(None)
    try:
        yield
    finally:
        # torch gives it 5 s, and then signals it without waiting.
        if process := getattr(swap(outer), "_save_process", None):
            process.join(timing.saver_exit)


def await_earlier() -> None:
    """As a world opens. A save that began before could not follow torch's tables into a stage."""
    for thread in threading.enumerate() if _PACKAGE in sys.modules else ():
        if thread.name.startswith("AsyncCheckpointExecutor"):
            thread.join()
