"""Finds the user's own line in a stack, and what the source around that line does.

A report shows a rank at the line that its user wrote, and not deep inside torch. A place is a text
such as ``train.py:41``.
"""

import ast
import functools
import importlib.util
import inspect
import itertools
import linecache
import os
import re
import sys
import sysconfig
import traceback
from collections.abc import Iterable, Iterator
from types import CodeType, TracebackType

from pglife._diagnostics.clues import Frame
from pglife._os.stacks import Stack as Stack
from pglife._text import one_line

PGLIFE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(getattr(importlib.util.find_spec("torch"), "origin", "\0/")) + os.sep
_MODULE = os.path.join(_TORCH, "nn", "modules", "module.py")
_STDLIB = sysconfig.get_path("stdlib") + os.sep
# How far a file is from the user's own code.
_OWN = 0
_LIBRARY = 1  # any installed package but those below
_FRAMEWORK = 2  # torch, pytest, Python and pglife

_MOST_FRAMES = 40
_PRINTED_FRAME = re.compile(r'^  File "(.*)", line (\d{1,9}), in .*(?:\n    (.*))?', re.MULTILINE)
_CATCHES = re.compile(r"\b(RuntimeError|Exception|BaseException|Dist\w*Error)\b")
_SUPPRESSES = re.compile(rf"\b(suppress|raises)\(.*{_CATCHES.pattern}")
_GIVES_UP = re.compile(r"raise\b|(sys\.|os\._)?exit\(")

# Python 3.14 imports this function's code at its first call. By then the rank that a report is
# about may have no descriptor left for an import.
ast.unparse(ast.Pass())


def stack_of_traceback(trace: TracebackType | None) -> Stack:
    return [(frame.f_code, line) for frame, line in traceback.walk_tb(trace)]


def has_left_pglife(stack: Stack) -> bool:
    """Return whether any of the user's code runs on top of pglife's last frame."""
    for code, _ in reversed(stack):
        if code.co_filename.startswith(PGLIFE) or is_users(code):
            return is_users(code)
    return True


def is_test_runner(path: str) -> bool:
    return any(f"{os.sep}{name}{os.sep}" in path for name in ("_pytest", "pluggy"))


@functools.lru_cache(4096)
def _distance(path: str) -> int:
    """Return how far this file is from the user's own code."""
    if path.startswith((PGLIFE, _TORCH, "<frozen", "<string>")) or is_test_runner(path):
        return _FRAMEWORK
    if "site-packages" in path or "dist-packages" in path:
        return _LIBRARY
    return _FRAMEWORK if path.startswith(_STDLIB) else _OWN


def is_users(code: CodeType) -> bool:
    """Return whether the code is the user's own, or that of a library which the user installed."""
    return _distance(code.co_filename) < _FRAMEWORK


def is_own(path: str) -> bool:
    """Return whether the file is the user's, and no installed library's."""
    return _distance(path) == _OWN


def expects_ctrl_c(stack: Stack) -> bool:
    """Return whether the user's code on the stack names KeyboardInterrupt, as if to catch it."""
    return any(is_own(c.co_filename) and "KeyboardInterrupt" in c.co_names for c, _ in stack)


def user_place(stack: Stack) -> tuple[str, str]:
    """Return the place and source of the innermost frame that is most the user's own.

    Both are empty if the stack has none of the user's code.
    """
    return _nearest(reversed(stack))


def here() -> tuple[str, str]:
    """Return the ``user_place`` of this thread's own stack."""
    return _nearest(outwards())


def outwards() -> Iterator[tuple[CodeType, int]]:
    """Yield the code and line of each frame of this thread, innermost first."""
    return ((frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe(1)))


def line_here() -> str:
    """Return this thread's own line in one piece, with the library function that it has led to."""
    stack = list(outwards())[::-1]
    line = "  ".join(user_place(stack)).rstrip()
    function = library_function(stack)
    return f"{line} (in {function})" if function else line


def in_printed_traceback(text: str) -> tuple[str, str]:
    """Return the ``user_place`` of a traceback that has been printed."""
    frames = _PRINTED_FRAME.findall(text)
    path, number, source = min(
        reversed(frames), key=lambda each: _distance(each[0]), default=(PGLIFE, 0, "")
    )
    return ("", "") if _distance(path) == _FRAMEWORK else _shown(path, int(number), source)


@functools.lru_cache(4096)
def library_of(path: str) -> str:
    """Return the name of the installed library that has this file, or ""."""
    if _distance(path) != _LIBRARY:
        return ""
    return path.rpartition("-packages" + os.sep)[2].partition(os.sep)[0].removesuffix(".py")


def _function(code: CodeType) -> str:
    name = getattr(code, "co_qualname", code.co_name).rpartition("<locals>.")[2]
    library = library_of(code.co_filename)
    return f"{library}: {name}" if library else name


def library_function(stack: Stack) -> str:
    """Return the innermost function of the library that the user's own line has called, or ""."""
    below = itertools.takewhile(lambda each: not is_own(each[0].co_filename), reversed(stack))
    codes = [code for code, _ in below if library_of(code.co_filename)]
    called = (c for c in codes if library_of(c.co_filename) == library_of(codes[-1].co_filename))
    return next(map(_function, called), "")


def frames_of(stack: Stack) -> tuple[Frame, ...]:
    """Return the frames of the user's own code and of libraries, outermost first."""
    kept = [(code, line) for code, line in stack if is_users(code)][:_MOST_FRAMES]
    return tuple(Frame(_function(code), *_nearest([(code, line)])) for code, line in kept)


def _nearest(outwards: Iterable[tuple[CodeType, int]]) -> tuple[str, str]:
    return place_among((code.co_filename, line) for code, line in outwards)


def place_among(outwards: Iterable[tuple[str, int]]) -> tuple[str, str]:
    """Return the place and source of the first file and line that is nearest to the user's code."""
    least = _FRAMEWORK
    path = ""
    number = 0
    for file, line in outwards:
        distance = _distance(file)
        if distance < least:
            least = distance
            path = file
            number = line
            if least == _OWN:
                break
    if not path:
        return "", ""
    return _shown(path, number, linecache.getline(path, number or 0))


@functools.lru_cache(256)
def _shown(path: str, number: int, source: str) -> tuple[str, str]:
    return one_line(f"{os.path.basename(path)}:{number}"), one_line(source.strip(), 100)


def format_stack(stack: Stack) -> str:
    frames = [(code.co_filename, line, code.co_name, None) for code, line in stack[-60:]]
    return "".join(traceback.format_list(frames)).rstrip()


def outside_models(stack: Stack) -> Stack:
    """Return the frames of the user and of libraries, up to the first call of a module."""
    outside = itertools.takewhile(lambda each: each[0].co_filename != _MODULE, stack)
    return [each for each in outside if is_users(each[0])]


def loops(stack: Stack, *, fetching: bool = False) -> tuple[str, ...]:
    """Return the places of the loops that the stack is in, outermost first, outside any model.

    With ``fetching``, only the loops that are asking for their next item count.
    """
    found: list[str] = []
    for code, line in reversed(outside_models(stack)):
        in_frame = []
        for first, header_end, last in loops_in(code.co_filename):
            end = header_end if fetching else last
            if code.co_firstlineno <= first <= (line or 0) <= end:
                in_frame.append(f"{os.path.basename(code.co_filename)}:{first}")
        found = in_frame + found
        passes_items_on = code.co_flags & inspect.CO_GENERATOR or code.co_name == "__next__"
        if fetching and in_frame and not passes_items_on:
            break  # Its caller may be on a loop's first line too, as in a comprehension.
    return tuple(found)


def syntax_of(path: str) -> ast.AST:
    """Parse the file. It counts as empty if it has become invalid since it was loaded."""
    for _ in range(3):
        try:
            return ast.parse("".join(linecache.getlines(path)))
        except (SyntaxError, ValueError, RecursionError):
            break
        except SystemError:  # Python 3.11 raises this if another thread parses at the same moment.
            continue
    return ast.parse("")


@functools.lru_cache(16)
def loops_in(path: str) -> list[tuple[int, int, int]]:
    """Return the first line, the header's last line and the last line of each loop in a file."""
    kinds = ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp
    found = []
    for node in ast.walk(syntax_of(path)):
        if isinstance(node, kinds):
            # A comprehension has neither, and is all header.
            header = getattr(node, "iter", getattr(node, "test", node))
            found.append((node.lineno, header.end_lineno or 0, node.end_lineno or 0))
    return sorted(found)


def goes_on_after_an_error(stack: Stack) -> bool:
    """Return whether the user's own code on the stack would catch a ``RuntimeError`` and go on."""
    own = ((code.co_filename, line or 0) for code, line in stack if is_own(code.co_filename))
    return any(line in lines for path, line in own for lines in _guarded_lines(path))


@functools.lru_cache(16)
def _guarded_lines(path: str) -> list[range]:
    """Return the lines of each block in the file whose errors are caught and not raised again."""
    return [
        range(node.body[0].lineno, (node.body[-1].end_lineno or 0) + 1)
        for node in ast.walk(syntax_of(path))
        if isinstance(node, (ast.With, ast.Try)) and _swallows_errors(node)
    ]


def _swallows_errors(node: ast.With | ast.Try) -> bool:
    if isinstance(node, ast.With):
        return any(_SUPPRESSES.search(ast.unparse(each.context_expr)) for each in node.items)
    return any(
        (each.type is None or _CATCHES.search(ast.unparse(each.type)))
        and not _GIVES_UP.match(ast.unparse(each.body[-1]))
        for each in node.handlers
    )
