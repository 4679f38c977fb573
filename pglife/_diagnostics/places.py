"""Finding the user's own line in a stack."""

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

from pglife._os.stacks import Stack as Stack
from pglife._text import one_line

PGLIFE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TORCH = os.path.dirname(getattr(importlib.util.find_spec("torch"), "origin", "\0/")) + os.sep
_MODULE = os.path.join(_TORCH, "nn", "modules", "module.py")
_STDLIB = sysconfig.get_path("stdlib") + os.sep
_CATCHES = re.compile(r"\b(RuntimeError|Exception|BaseException|Dist\w*Error)\b")
_SUPPRESSES = re.compile(rf"\b(suppress|raises)\(.*{_CATCHES.pattern}")
_GIVES_UP = re.compile(r"raise\b|(sys\.|os\._)?exit\(")


def stack_of_traceback(trace: TracebackType | None) -> Stack:
    return [(frame.f_code, line) for frame, line in traceback.walk_tb(trace)]


def has_left_pglife(stack: Stack) -> bool:
    """Whether any of the user's code runs on top of pglife's last frame."""
    for code, _ in reversed(stack):
        if code.co_filename.startswith(PGLIFE) or is_users(code):
            return is_users(code)
    return True


def is_test_runner(path: str) -> bool:
    return any(f"{os.sep}{name}{os.sep}" in path for name in ("_pytest", "pluggy"))


@functools.lru_cache(4096)
def _distance(path: str) -> int:
    """0 for the user's code, 1 for an installed library, 2 for torch, pytest, Python, pglife."""
    if path.startswith((PGLIFE, _TORCH, "<frozen", "<string>")) or is_test_runner(path):
        return 2
    if "site-packages" in path or "dist-packages" in path:
        return 1
    return 2 if path.startswith(_STDLIB) else 0


def is_users(code: CodeType) -> bool:
    return _distance(code.co_filename) < 2


def is_own(path: str) -> bool:
    """Whether the file is the user's, and no installed library's."""
    return _distance(path) == 0


def expects_ctrl_c(stack: Stack) -> bool:
    """Whether a function of the user's own on the stack names it, as an ``except`` does."""
    return any(is_own(c.co_filename) and "KeyboardInterrupt" in c.co_names for c, _ in stack)


def user_place(stack: Stack) -> tuple[str, str]:
    """``train.py:41`` and its source, for the innermost frame that is most the user's own."""
    return _nearest(reversed(stack))


def here() -> tuple[str, str]:
    return _nearest(outwards())


def outwards() -> Iterator[tuple[CodeType, int]]:
    """This thread's stack, innermost first."""
    return ((frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe(1)))


def _nearest(outwards: Iterable[tuple[CodeType, int]]) -> tuple[str, str]:
    least, path, number = 2, "", 0
    for code, line in outwards:
        if (distance := _distance(code.co_filename)) < least:
            least, path, number = distance, code.co_filename, line
            if least == 0:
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


def loops(stack: Stack, *, fetching: bool = False) -> tuple[str, ...]:
    """The loops that the stack is in, outermost first, and outside any model.

    With ``fetching``, only those that are asking for their next item.
    """
    outside = itertools.takewhile(lambda each: each[0].co_filename != _MODULE, stack)
    found: list[str] = []
    for code, line in reversed([each for each in outside if is_users(each[0])]):
        here = [
            f"{os.path.basename(code.co_filename)}:{first}"
            for first, header, last in _loops_in(code.co_filename)
            if code.co_firstlineno <= first <= (line or 0) <= (header if fetching else last)
        ]
        found[:0] = here
        passes_items_on = code.co_flags & inspect.CO_GENERATOR or code.co_name == "__next__"
        if fetching and here and not passes_items_on:
            break  # its caller may be on a loop's first line too, as in a comprehension
    return tuple(found)


def _syntax_of(path: str) -> ast.AST:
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
def _loops_in(path: str) -> list[tuple[int, int, int]]:
    """The first line of each, the last of its header, and its last."""
    nodes = ast.walk(_syntax_of(path))
    kinds = ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp
    found = [each for each in nodes if isinstance(each, kinds)]
    heads = (getattr(each, "iter", getattr(each, "test", each)) for each in found)
    pairs = zip(found, heads, strict=True)
    return sorted((e.lineno, head.end_lineno or 0, e.end_lineno or 0) for e, head in pairs)


def goes_on_after_an_error(stack: Stack) -> bool:
    """Whether the user's own code on the stack would catch a ``RuntimeError``, and go on."""
    own = ((code.co_filename, line or 0) for code, line in stack if is_own(code.co_filename))
    return any(line in lines for path, line in own for lines in _guarded_lines(path))


@functools.lru_cache(16)
def _guarded_lines(path: str) -> list[range]:
    blocks = (each.body for each in ast.walk(_syntax_of(path)) if _swallows_errors(each))  # type: ignore[attr-defined]
    return [range(body[0].lineno, body[-1].end_lineno + 1) for body in blocks]


def _swallows_errors(node: ast.AST) -> bool:
    if isinstance(node, ast.With):
        return any(_SUPPRESSES.search(ast.unparse(each.context_expr)) for each in node.items)
    return isinstance(node, ast.Try) and any(
        (each.type is None or _CATCHES.search(ast.unparse(each.type)))
        and not _GIVES_UP.match(ast.unparse(each.body[-1]))
        for each in node.handlers
    )
