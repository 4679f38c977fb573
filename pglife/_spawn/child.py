"""``pglife.spawn``: a rank's side, and the pickling that both sides use."""

import contextlib
import multiprocessing.spawn
import os
import pickle
import socket
import sys
from typing import Any

from pglife._errors import Stopped, UsageError
from pglife._rendezvous.placement import Placement
from pglife._spawn.children import Channel, join_parent
from pglife._text import one_line

importing_main = False


def dumps(value: object, what: str) -> bytes:
    """By reference where the other side can import it, else with cloudpickle."""
    main = sys.modules["__main__"]
    importable = main.__spec__ or os.path.isfile(getattr(main, "__file__", ""))
    try:
        data = pickle.dumps(value)
        if importable or b"__main__" not in data:
            return data
        problem = "a notebook or prompt defined them"
    except Exception as error:
        problem = one_line(str(error))
    try:
        import cloudpickle

        return bytes(cloudpickle.dumps(value))
    except ImportError:
        remedy = "Define them at the top of a module, or `pip install cloudpickle`."
    except Exception as error:
        problem, remedy = one_line(str(error)), "Use plain data, such as a state dict."
    raise UsageError(f"pglife.spawn cannot pickle {what}: {problem}. {remedy}")


def main() -> None:
    placement, channel = join_parent()
    from pglife._diagnostics import failure  # after join_parent, as is all that imports torch

    try:
        result = _run(placement, channel)
    except Stopped as stopped:
        channel.send({"event": "done", "failure": None, "signal": stopped.signal})
        raise
    except BaseException as error:
        who = f"{socket.gethostname()}, pid {os.getpid()}"
        cause = failure.cause_of(error) or failure.raised(error, "world", placement.rank, who)
        data = b""
        with contextlib.suppress(UsageError):
            data = dumps(error, "the exception")
        channel.send({"event": "done", "failure": cause.encode().decode()}, data)
        sys.exit(1)
    channel.send({"event": "done", "failure": None}, result)


def _is_clean_exit(error: BaseException | None) -> bool:
    return isinstance(error, SystemExit) and error.code in (None, 0)


def _run(placement: Placement, channel: Channel) -> bytes:
    global importing_main
    channel.send({"event": "ready"})
    order, payload = channel.receive()
    importing_main = True
    multiprocessing.spawn.prepare(order["preparation"])
    importing_main = False
    function, args = pickle.loads(payload)

    from pglife._options.options import WorldOptions
    from pglife._world.opening import Assignment
    from pglife._world.process import process

    process.assigned = Assignment(placement, WorldOptions(timeout=order["timeout"]))
    process.open(WorldOptions(), implicit=True)
    channel.send({"event": "met"})
    value: Any = None
    try:
        with contextlib.ExitStack() as stack:
            stack.push(lambda _, error, __: _is_clean_exit(error))
            value = function(*args)
        if runtime := process.runtime:
            runtime.groups.release_wrappers()  # a live wrapper cannot be unpickled without a group
        result = dumps(value, "the result")
    except BaseException as error:
        process.close(error)
        raise
    process.shut_down()
    return result
