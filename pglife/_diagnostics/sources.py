"""Reads evidence for a remedy from the source around the lines of a stack."""

import ast
import functools
import linecache
import os
import re

from pglife._diagnostics import places
from pglife._diagnostics.places import Stack

_TRAINS = re.compile(r"backward|\.step\(|train(ing)?_(step|batch)")
_NO_GRADIENTS = re.compile(r"\b(no_grad|inference_mode)(\(\))?$|\bset_grad_enabled\(False\)$")
_RANK = r"[\w.]*(rank|process_index|gpu_id)(\(\))?"
_ONE_RANK = re.compile(
    rf"{_RANK} == \d+|not {_RANK}|[\w.]*(main_process|master_process|is_main|is_master|_zero)"
    r"(\(\))?",
    re.IGNORECASE,
)


def library_loops(stack: Stack) -> dict[str, str]:
    """Return the library of each loop on the stack that is not the user's own, by its place."""
    return {
        place: places.library_of(code.co_filename)
        for code, line in places.outside_models(stack)
        if not places.is_own(code.co_filename)
        for place in places.loops([(code, line)])
    }


def loop_trains(stack: Stack) -> bool:
    """Return whether the innermost loop, or a function that it is in now, has a backward."""
    for code, line in reversed(places.outside_models(stack)):
        path = code.co_filename
        around = [
            (first, last)
            for first, _, last in places.loops_in(path)
            if code.co_firstlineno <= first <= (line or 0) <= last
        ]
        if around:
            first, last = around[-1]
            return any(map(_TRAINS.search, linecache.getlines(path)[first - 1 : last]))
        if "backward" in code.co_names:
            return True
    return False


def rank_branch(stack: Stack) -> str:
    """Return the outermost ``if`` for one rank that the user's code is under, with its place."""
    for code, line in stack:
        if places.is_own(code.co_filename):
            for start, lines, test in _rank_branches(code.co_filename):
                if code.co_firstlineno <= start and line in lines:
                    return f"`if {test}` at {os.path.basename(code.co_filename)}:{start}"
    return ""


@functools.lru_cache(16)
def _rank_branches(path: str) -> list[tuple[int, range, str]]:
    """Return the line, the body's lines and the test of each ``if`` for one rank in the file.

    One with an ``else`` is left out, since that may make the matching calls.
    """
    found = []
    for node in ast.walk(places.syntax_of(path)):
        if isinstance(node, ast.If) and not node.orelse:
            test = node.test
            is_and = isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And)
            parts = test.values if is_and and isinstance(test, ast.BoolOp) else [test]
            if any(_ONE_RANK.fullmatch(ast.unparse(each)) for each in parts):
                found.append((node.lineno, _body_lines(node), ast.unparse(test)))
    return found


def is_without_gradients(stack: Stack) -> bool:
    """Return whether the user's code is under ``no_grad``, as a block or as a decorator.

    No thread can ask torch for that of another, so the source has to tell.
    """
    own = ((code.co_filename, line) for code, line in stack if places.is_own(code.co_filename))
    return any(line in lines for path, line in own for lines in _lines_without_gradients(path))


@functools.lru_cache(16)
def _lines_without_gradients(path: str) -> list[range]:
    found = []
    for node in ast.walk(places.syntax_of(path)):
        if isinstance(node, ast.With):
            managers = [each.context_expr for each in node.items]
        elif isinstance(node, ast.FunctionDef):
            managers = node.decorator_list
        else:
            continue
        if any(_NO_GRADIENTS.search(ast.unparse(each)) for each in managers):
            found.append(_body_lines(node))
    return found


def _body_lines(node: ast.If | ast.With | ast.FunctionDef) -> range:
    return range(node.body[0].lineno, (node.body[-1].end_lineno or 0) + 1)
