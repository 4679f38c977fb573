"""What a thread that stands still at an instruction is waiting for: a device, or the host."""

import dis
import enum
import functools
import os
import sysconfig
from collections.abc import Sequence
from types import CodeType

import torch

from pglife._diagnostics import places

_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
# These parts of torch write files and wait for other processes.
_TORCH_ON_THE_HOST = tuple(
    os.path.join(_TORCH, *path.split("/"))
    for path in (
        "serialization.py",
        "distributed/checkpoint",
        "distributed/elastic",
        "multiprocessing",
        "utils/data",
    )
)
# Compiled code launches its kernels from files in folders with these names.
_COMPILED = (f"{os.sep}triton{os.sep}", f"{os.sep}torchinductor_")

_OUTPUT = frozenset(
    ("print", "write", "writelines", "write_record", "send", "sendall", "dump", "replace", "rename")
)
_ON_THE_HOST = _OUTPUT | {
    *("sleep", "acquire", "wait", "waitpid", "join", "get", "put", "input", "system"),
    *("open", "read", "readline", "readinto", "flush", "fsync", "close"),
    *("select", "poll", "accept", "connect", "recv", "recv_into"),
}
_CONVERSIONS = frozenset(("float", "int", "bool", "complex", "max", "min", "any", "all", "sorted"))

_CALLS = ("CALL", "PRECALL", "CALL_METHOD", "CALL_FUNCTION")
# With these, the names of the keywords take one more place on the stack.
_CALLS_WITH_NAMES = ("CALL_KW", "CALL_FUNCTION_KW")
_OPERATORS = (
    *("BINARY_", "INPLACE_", "UNARY_", "STORE_SUBSCR", "STORE_SLICE"),
    *("COMPARE_OP", "CONTAINS_OP", "TO_BOOL", "POP_JUMP_", "JUMP_IF_"),
)


class Blocker(enum.Enum):
    """What a blocked thread is waiting for."""

    DEVICE = enum.auto()  # a call of torch, which a stuck queue can block
    HOST = enum.auto()  # a file, a lock or a sleep
    UNKNOWN = enum.auto()  # a function of some other library


@functools.lru_cache(256)
def blocker_at(code: CodeType, offset: int) -> Blocker:
    """Return what blocks a thread whose innermost frame is at this instruction."""
    instructions = list(dis.get_instructions(code))
    index = _index_of(instructions, offset)
    instruction = instructions[index]
    path = code.co_filename
    if instruction.opname.startswith(_OPERATORS):
        # An example is `if loss > 1`, which only a tensor makes slow.
        return Blocker.DEVICE
    if "CALL" not in instruction.opname:
        return Blocker.HOST
    name = _callee(instructions, index)
    is_standard = path.startswith(_STANDARD_LIBRARY) and not places.is_users(code)
    if name in _ON_THE_HOST or is_standard:
        return Blocker.HOST
    if name in _CONVERSIONS or name in _names_of_operators() or "synchronize" in name:
        return Blocker.DEVICE
    if path.startswith((places.PGLIFE, *_TORCH_ON_THE_HOST)):
        return Blocker.HOST
    if path.startswith(_TORCH) or any(folder in path for folder in _COMPILED):
        return Blocker.DEVICE
    return Blocker.UNKNOWN


def writes_before_it_can_raise(code: CodeType, offset: int) -> bool:
    """Return whether the thread may write what it is reading to a file before it can raise.

    Python looks for an exception from another thread after each call, but not after an operator.
    So in ``file.write("%f" % loss)``, the write would still happen.
    """
    instructions = list(dis.get_instructions(code))
    index = _index_of(instructions, offset)
    instruction = instructions[index]
    gives_a_plain_value = instruction.opname in ("BINARY_MODULO", "BINARY_SUBSCR") or (
        instruction.opname == "BINARY_OP" and instruction.argrepr in ("%", "[]")
    )
    if not gives_a_plain_value:
        return False
    for later in range(index + 1, len(instructions)):
        if "CALL" in instructions[later].opname:
            return _callee(instructions, later) in _OUTPUT
    return False


@functools.cache
def _names_of_operators() -> frozenset[str]:
    owners = torch._C.TensorBase, torch._C._VariableFunctions, torch._C._nn
    return frozenset(name for owner in owners for name in dir(owner))


def _index_of(instructions: Sequence[dis.Instruction], offset: int) -> int:
    """Return the index of the instruction at an offset, which may point into its inline cache."""
    return max(0, sum(each.offset <= offset for each in instructions) - 1)


def _callee(instructions: Sequence[dis.Instruction], index: int) -> str:
    """Return the name of what this instruction calls, or ''.

    The callee is loaded just before the arguments, so this walks back past them.
    """
    call = instructions[index]
    if call.opname not in _CALLS + _CALLS_WITH_NAMES:
        return ""
    arguments = call.arg or 0
    if call.opname in _CALLS_WITH_NAMES:
        arguments += 1
    for each in reversed(instructions[:index]):
        if each.opname == "PRECALL" and each is instructions[index - 1]:
            continue  # Python 3.11 makes a call in two instructions.
        if "JUMP" in each.opname:
            return ""
        if arguments > 0:
            arguments -= dis.stack_effect(each.opcode, each.arg)
        elif each.opname != "PUSH_NULL":
            is_named = each.opname.startswith("LOAD_") and isinstance(each.argval, str)
            return each.argval if is_named and arguments == 0 else ""
    return ""
