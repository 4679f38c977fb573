"""Asks a DataLoader's workers for the line that they are at, and for the state that they have."""

import contextlib
import functools
import multiprocessing
import pickle
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from types import CodeType, FrameType
from typing import Any

import torch
from torch.utils import data

from pglife._diagnostics import places
from pglife._os import handlers, stacks
from pglife._os.threads import Thread
from pglife._timing import timing
from pglife._torch import hidden

_LINE = b"?"  # This question asks for the line. Any other is a pickle, and so is its answer.
_PICKLE = pickle.PROTO
_PATIENCE = 300.0  # Workers get this many seconds to load the batches that they were asked for.
_POLL = 0.001  # seconds between two looks at a worker


def is_fetching(code: CodeType) -> bool:
    """Return whether the code is the method in which a loader's iterator waits for its workers."""
    return code.co_name == "_try_get_data" and code.co_filename.endswith("dataloader.py")


def awaited_worker(iterator: Any) -> tuple[int, Any] | None:
    """Return the number and the process of the worker whose batch the iterator needs next."""
    with contextlib.suppress(AttributeError, LookupError):
        number = iterator._task_info[iterator._rcvd_idx][0]
        return number, iterator._workers[number]
    return None


@contextlib.contextmanager
def answering(process: Any) -> Iterator[None]:
    """Give a worker that starts within the block a thread that answers its rank's questions."""
    questions, ask = multiprocessing.Pipe(duplex=False)
    hear, answers = multiprocessing.Pipe(duplex=False)
    process._target = functools.partial(run, questions, answers, process._target)
    with questions, answers:
        yield
    process._pglife_line = ask, hear, threading.Lock()


def run(questions: Connection, answers: Connection, target: Any, /, *args: Any, **kw: Any) -> None:
    """Start the thread that answers, and then run the worker's own target."""

    def answer(worker: int) -> None:
        # ValueError comes as the worker ends.
        with contextlib.suppress(OSError, EOFError, ValueError):
            while question := questions.recv_bytes():
                answers.send_bytes(
                    _line(worker) if question == _LINE else _answer_call(worker, question)
                )

    me = threading.get_ident()
    Thread("line", functools.partial(answer, me), is_listed=False)
    target(*args, **kw)


def _line(worker: int) -> bytes:
    """Return the user's line that the worker's thread is at."""
    stack = stacks.stack(worker)
    # Below the worker's loop lie the frames that it was forked from.
    begin = [code for code, _ in stack].index(run.__code__)
    return "  ".join(places.user_place(stack[begin:])).encode()


def _answer_call(worker: int, question: bytes) -> bytes:
    """Call a pickled function. The answer is a list with its result, or is empty if it raised."""
    with contextlib.suppress(Exception):
        function, when_idle = pickle.loads(question)
        while when_idle and not _is_idle(worker):
            time.sleep(_POLL)
        return pickle.dumps([function()])
    return pickle.dumps([])


def _frames_of(thread: int) -> list[FrameType]:
    """Return a thread's frames from the worker's loop inwards, or none if it is not in one."""
    inwards = []
    for frame in stacks.frames(thread):
        inwards.append(frame)
        if frame.f_code.co_name == "_worker_loop":
            return inwards[::-1]
    return []


def _is_idle(worker: int) -> bool:
    """Return whether the worker polls its queue of indices, and so has not taken any."""
    names = [each.f_code.co_name for each in _frames_of(worker)]
    return names[1:3] == ["get", "poll"]


def drop_workers(loader: Any) -> None:
    """Have the loader's next pass start new workers.

    The old ones end with the last loop that holds them.
    """
    loader._iterator = None


def start_workers(loader: Any) -> None:
    """Start the loader's persistent workers. That loads no batch, and draws from no generator."""
    generator = loader.generator
    loader.generator = torch.Generator()
    try:
        hidden.iter_by(loader, lambda sampler: ())
    finally:
        loader.generator = generator


def own_sources() -> dict[str, Any]:
    """In a worker, return its copies of the data set and of the function that collates."""
    loops = filter(None, map(_frames_of, stacks.innermost_codes()))
    variables = next(loops)[0].f_locals
    return {name: variables[name] for name in ("dataset", "collate_fn")}


def own_seed() -> int | None:
    """In a worker, return the seed that ``get_worker_info`` gives."""
    return getattr(data.get_worker_info(), "seed", None)


def set_own_seed(seed: int | None) -> None:
    """In a worker, set the seed that ``get_worker_info`` gives."""
    object.__setattr__(data.get_worker_info(), "seed", seed)  # The class forbids assignments.


def ask_workers(
    loader: Any, function: Callable[[], object], *, when_idle: bool = True
) -> list[Any] | None:
    """Return what the function gives in each live worker, or None if one does not answer.

    With ``when_idle``, each first loads the batches that it has been asked for. A worker that was
    started outside a stage never answers.
    """
    iterator = loader._iterator
    deadline = time.monotonic() + _PATIENCE
    question = pickle.dumps((function, when_idle))
    found = []
    for number, worker in enumerate(getattr(iterator, "_workers", ())):
        if not (when_idle or worker.is_alive()):
            continue  # It has come to the end of its part of a stream.
        if not hasattr(worker, "_pglife_line"):
            return None
        while when_idle and iterator._index_queues[number].qsize():
            if time.monotonic() > deadline or not worker.is_alive():
                return None
            time.sleep(_POLL)
            handlers.checkpoint()
        answer = _ask(worker, question, deadline)
        if answer:
            found += answer
        elif when_idle or worker.is_alive():
            return None
    return found


def _ask(worker: Any, question: bytes, deadline: float) -> Any:
    """Return a worker's answer to a pickled question, or None if none comes by the deadline."""
    ask, hear, turn = worker._pglife_line
    with turn, contextlib.suppress(OSError, EOFError):
        while hear.poll(0):  # This answer came too late.
            hear.recv_bytes()
        ask.send_bytes(question)
        while time.monotonic() < deadline and worker.is_alive():
            if hear.poll(timing.loader_answer):
                answer = hear.recv_bytes()
                if answer.startswith(_PICKLE):
                    return pickle.loads(answer)
    return None


def line_of(worker: Any) -> str:
    """Return the line that a worker is at, or '' if it holds the GIL or began outside a stage."""
    with contextlib.suppress(AttributeError, OSError, EOFError):
        ask, hear, turn = worker._pglife_line
        if not turn.acquire(blocking=False):
            return ""
        try:
            while hear.poll(0):  # This answer came too late.
                hear.recv_bytes()
            ask.send_bytes(_LINE)
            if hear.poll(timing.loader_answer):
                answer = hear.recv_bytes()
                if not answer.startswith(_PICKLE):
                    return str(answer.decode(errors="replace").strip())
        finally:
            turn.release()
    return ""
