"""Which DataLoader worker a rank waits for, and the line that the worker is at."""

import contextlib
import functools
import multiprocessing
import sys
import threading
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from types import CodeType
from typing import Any

from pglife._diagnostics import places
from pglife._os.threads import Thread
from pglife._timing import timing


def is_fetching(code: CodeType) -> bool:
    """Whether it is the method in which a loader's iterator waits for its workers."""
    return code.co_name == "_try_get_data" and code.co_filename.endswith("dataloader.py")


def awaited_worker(iterator: Any) -> tuple[int, Any] | None:
    """Its number and its process."""
    with contextlib.suppress(AttributeError, LookupError):
        number = iterator._task_info[iterator._rcvd_idx][0]
        return number, iterator._workers[number]
    return None


@contextlib.contextmanager
def answering(process: Any) -> Iterator[None]:
    """Around a worker's start. A thread in it then tells its line to whoever asks."""
    (questions, ask), (hear, answers) = (multiprocessing.Pipe(duplex=False) for _ in range(2))
    process._target = functools.partial(run, questions, answers, process._target)
    with questions, answers:
        yield
    process._pglife_line = ask, hear


def run(questions: Connection, answers: Connection, target: Any, /, *args: Any, **kw: Any) -> None:
    def answer(worker: int) -> None:
        with contextlib.suppress(OSError, EOFError, ValueError):  # the last as the worker ends
            while questions.recv_bytes():
                outwards = traceback.walk_stack(sys._current_frames()[worker])
                stack = [(frame.f_code, line) for frame, line in outwards][::-1]
                # Below the worker's loop lie the frames that it was forked from.
                begin = [code for code, _ in stack].index(run.__code__)
                answers.send_bytes("  ".join(places.user_place(stack[begin:])).encode())

    me = threading.get_ident()
    Thread("line", functools.partial(answer, me), is_listed=False)
    target(*args, **kw)


def line_of(worker: Any) -> str:
    """Empty if it holds the GIL, or was started outside a stage."""
    with contextlib.suppress(AttributeError, OSError, EOFError):
        ask, hear = worker._pglife_line
        while hear.poll(0):  # an answer that came too late
            hear.recv_bytes()
        ask.send_bytes(b"?")
        if hear.poll(timing.loader_answer):
            return str(hear.recv_bytes().decode(errors="replace").strip())
    return ""
