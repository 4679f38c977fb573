"""Finds work that a member would do only if its ``LOCAL_RANK`` were 0, and that nobody does."""

import ast
import contextlib
import functools
import os
import types
from collections.abc import Callable, Sequence
from typing import Any

from pglife._core.job import Job
from pglife._core.scope import Plan
from pglife._diagnostics import places
from pglife._errors import UsageError
from pglife._options.options import Request
from pglife._rendezvous.directory import directory_of
from pglife._resume.reach.attributes import namespace_in
from pglife._text import one_line, shown
from pglife._world.local_zero import values
from pglife._world.local_zero.dry_run import DryRun, Frame, Role, Test, TooLarge

# A stage's code is the call of its function, or the frame that enters its `with` block.
Code = functools.partial[Any] | types.FrameType

_MOST_REMEMBERED = 1024
_passed: set[object] = set()  # A stage in a loop is read only once.


def refusal(job: Job, plan: Plan, request: Request, code: Code) -> UsageError | None:
    """Return the error that this rank must raise at the stage's entry, if there is one.

    Only the first member on a host without ``LOCAL_RANK`` 0 reads the code. A variable that holds
    the rank within the stage is 0 there, and so is never taken for the local rank.
    """
    if len(plan.members) in (0, job.size) or plan.is_item:
        return None
    here = {each.rank: each.local_rank or 0 for each in directory_of(job).here}
    members = [rank for rank in plan.members if rank in here]
    local_ranks = [here[rank] for rank in members]
    if members[0] != job.rank or 0 in local_ranks:
        return None
    is_block = isinstance(code, types.FrameType)
    key = plan.name, tuple(local_ranks), _identity_of(code)
    if key in _passed:
        return None

    roles = [Role(each, True, plan.part_name) for each in local_ranks]
    # Work that these would do too is not meant for local rank 0 alone.
    roles += [Role(each, True, plan.part_name) for each in (1, job.size)]
    # The real local rank 0 runs the code too if it is in another part, or if this is a block.
    parts = [
        name
        for name, ranks in (request.parts or {}).items()
        if any(here.get(plan.ranks[each]) == 0 for each in ranks)
    ]
    if parts or is_block:
        roles.append(Role(0, bool(parts), parts[0] if parts else None))

    with contextlib.suppress(TooLarge, RecursionError):
        walk = functools.partial(_walk, code, here[job.rank])
        if test := _test_before_lost_work(walk, Role(0, True, plan.part_name), roles):
            return _error(plan, test, local_ranks)
    if len(_passed) >= _MOST_REMEMBERED:
        _passed.clear()
    _passed.add(key)
    return None


def _identity_of(code: Code) -> object:
    if isinstance(code, types.FrameType):
        return code.f_code, code.f_lineno
    return getattr(code.func, "__code__", None)


def _test_before_lost_work(
    walk: Callable[[Role], DryRun], missing: Role, roles: Sequence[Role]
) -> Test | None:
    """Return the test that keeps all ``roles`` from some work of the ``missing`` one."""
    wished = walk(missing)
    lost = dict(wished.work)
    runs = []
    for role in dict.fromkeys(roles):
        runs.append(walk(role))
        lost = {node: tests for node, tests in lost.items() if node not in runs[-1].work}
        if not lost:
            return None
    real = runs[0].outcomes
    for test in reversed(next(iter(lost.values()))):
        if test in real and real[test] != wished.outcomes[test]:
            return test
    return None


def _walk(code: Code, own_local_rank: int, role: Role) -> DryRun:
    run = DryRun(role, own_local_rank)
    if isinstance(code, types.FrameType):
        path = code.f_code.co_filename
        if places.is_own(path) and (block := _block_at(path, code.f_lineno)):
            frame = Frame(path, values.reader_of(namespace_in(code)))
            frame.variables = _targets_of(block)
            run.run(block.body, frame)
            frame.variables.clear()
    elif isinstance(function := values.live(code.func), values.Function):
        keywords = {name: values.live(each) for name, each in code.keywords.items()}
        caller = Frame(function.path, function.outer)
        run.call(function, list(map(values.live, code.args)), keywords, caller)
    run.close()
    return run


@functools.lru_cache(256)
def _block_at(path: str, line: int) -> ast.With | None:
    """Return the ``with`` statement whose header has this line."""
    for node in ast.walk(places.syntax_of(path)):
        if isinstance(node, ast.With):
            last = node.items[-1].context_expr.end_lineno or 0
            if node.lineno <= line <= last:
                return node
    return None


def _targets_of(block: ast.With) -> dict[str, values.Value]:
    """Return the variables of the ``as`` clauses. One of them holds the stage."""
    found: dict[str, values.Value] = {}
    for item in block.items:
        if isinstance(item.optional_vars, ast.Name):
            callee = ast.unparse(item.context_expr).partition("(")[0]
            is_stage = len(block.items) == 1 or callee.endswith(("stage", "split"))
            found[item.optional_vars.id] = values.StageHandle() if is_stage else None
    return found


def _error(plan: Plan, test: Test, local_ranks: Sequence[int]) -> UsageError:
    place = one_line(f"{os.path.basename(test.path)}:{test.node.lineno}")
    return UsageError(
        f"stage {shown(plan.name)} leaves work to local rank 0, by "
        f"`{one_line(ast.unparse(test.node), 100)}` at {place}, and nobody would do it. LOCAL_RANK "
        f"names a device, and is {', '.join(map(str, local_ranks))} for the members on this host. "
        "Test `dist.get_rank() == 0` instead, or choose ranks that include each host's first."
    )
