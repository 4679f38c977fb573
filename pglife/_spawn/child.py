"""The side of ``pglife.spawn`` that runs in each rank, and the pickling that both sides use.

A rank sends its parent (``parent.py``) three events: "ready" to be sent the function, "met" once
its world is open, and "done" with its result or its failure.
"""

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

# This is true while the rank imports the user's script, which must not call `spawn` meanwhile.
importing_main = False


def dumps(value: object, what: str) -> bytes:
    """Pickle a value, by reference if the other side can import it, and else with cloudpickle.

    ``what`` names the value in the ``UsageError`` that is raised if neither works.
    """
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
        problem = one_line(str(error))
        remedy = "Use plain data, such as a state dict."
    raise UsageError(f"pglife.spawn cannot pickle {what}: {problem}. {remedy}")


def main() -> None:
    """Run the parent's function as one rank, and report how that ended."""
    placement, channel = join_parent()
    # Slow imports, such as torch's, wait until the process is sure to die with its parent.
    from pglife._diagnostics import failure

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


def _run(placement: Placement, channel: Channel) -> bytes:
    """Receive the function, run it in a new world, and return its pickled result."""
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
        try:
            value = function(*args)
        except SystemExit as exiting:
            if exiting.code not in (None, 0):  # A clean exit counts as returning None.
                raise
            process.script_end.note_exit()
        if runtime := process.runtime:
            # A live DDP wrapper cannot be unpickled without a group.
            runtime.groups.release_wrappers()
        result = dumps(value, "the result")
    except BaseException as error:
        process.close(error)
        raise
    process.shut_down()
    return result
