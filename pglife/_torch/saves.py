"""Following ``torch.distributed.checkpoint.async_save``, however it was imported.

Its thread looks the default group up at each collective, and so would meet training's collectives,
or a later stage's. Its two executors are wrapped, which every such save goes through.
"""

import concurrent.futures
import contextlib
import importlib.abc
import importlib.util
import inspect
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, Protocol

from pglife._diagnostics.handlers import Ignoring
from pglife._timing import timing
from pglife._torch import names, save_errors, shards
from pglife._torch.environment import environment
from pglife._torch.names import Feature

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
    def is_plain(self) -> bool:
        """Whether a save is only followed, and runs as it would without pglife."""

    @property
    def address(self) -> str:
        """At which the other members reach this rank."""

    def side_group(self) -> Any: ...
    def saves_on(self, group: Any, /) -> "list[Future[Any]]": ...
    def add_save(self, future: "Future[Any]", group: Any, /) -> None: ...


def follow(wrap: Callable[..., None], owner: Callable[[], Owner]) -> Callable[[], None]:
    """Now or on import, which takes too long to do for every job. Gives what undoes the latter."""

    def install() -> None:
        if names.need(Feature.SAVES, *(f"{e}.execute_save(process_group=)" for e in EXECUTORS)):
            for each in EXECUTORS:
                wrap(names.find(each), "execute_save", _execute, owner)
            # It refuses a default group that has no backend for the CPU.
            wrap(sys.modules[_SAVER], "_get_default_group", _with_cpu, owner)
            wrap(sys.modules[_PROCESS], "get_free_port", _kept_free, owner)
        wrap(sys.modules.get(_SAVER), "_save_state_dict", shards.save)
        if names.need(Feature.SAVES, f"{WRITER}:{WRITE}({_COPY_AHEAD}=)"):
            wrap(sys.modules[WRITER], WRITE, _write)
        if save_errors.is_needed():
            wrap(sys.modules[save_errors.UTILS], save_errors.SUMMARISE, save_errors.summarise)
            wrap(names.find(save_errors.HELPER), "__init__", save_errors.start_helper)

    if _PACKAGE in sys.modules:
        install()
        return lambda: None
    sys.meta_path.insert(0, finder := _AfterImport(install))
    return finder.remove


class _AfterImport(importlib.abc.MetaPathFinder):
    def __init__(self, then: Callable[[], None]) -> None:
        self._then, self._is_asking = then, False

    def remove(self) -> None:
        self._then = lambda: None
        with contextlib.suppress(ValueError):
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: object, target: object = None) -> Any:
        if name != _PACKAGE or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_asking = False
        run = spec.loader.exec_module

        def exec_module(module: object) -> None:
            del spec.loader.exec_module
            run(module)
            self._then()

        spec.loader.exec_module = exec_module
        return spec


def _with_cpu(owner: Callable[[], Owner], default: Callable[[], Any]) -> Any:
    group, caller = default(), sys._getframe(2).f_locals
    is_alone = caller.get("no_dist") or owner().is_plain  # the other members may never come
    return group if is_alone or names.backend_of(group, "cpu") else owner().side_group()


def _kept_free(owner: Callable[[], Owner], find: Callable[[], int]) -> int:
    """The helper listens only once it has imported torch, and any connection could take its port.

    Linux gives a bound port to none of those, and yet lets the helper have it.
    """
    port = find()
    if sys.platform == "linux" and not owner().is_plain:
        with Ignoring(OSError):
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


def _execute(owner: Callable[[], Owner], execute: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(execute).bind(*args, **kwargs).arguments
    stage, pool = owner(), args[0]._executor
    group, earlier = given.get("process_group"), []
    if group is None and stage.is_plain:
        group = names.c10d.GroupMember.WORLD
    elif group is None and not given.get("no_dist"):
        kwargs["process_group"] = group = stage.side_group()
        earlier = stage.saves_on(group)

    def begin() -> int:
        savers.add(thread := threading.get_ident())
        concurrent.futures.wait(earlier)  # two at once would pair each other's collectives
        return thread

    begun = pool.submit(begin)  # it has one thread
    # A helper process meets its peers at the address of the group's first rank.
    is_helped = type(args[0]).__module__ == _PROCESS and not stage.is_plain
    variables = {"MASTER_ADDR": stage.address, "DCP_USE_PREFIX_STORE": "0"} if is_helped else {}
    try:
        with environment(variables):
            future = execute(*args, **kwargs)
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
