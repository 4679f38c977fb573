"""Finds the random generators that a piece of code seeds before it does anything else.

What was in them before cannot change its result. So a trial that begins with ``torch.manual_seed``
is the same wherever it stands in a sweep. Only straight code at the very start counts, since any
other call could draw from a generator, or copy its state.
"""

import dis
import itertools
import sys
import types
from collections.abc import Iterator, Mapping

_ALL = frozenset(["python", "numpy", "torch"])
_SEEDERS = {
    "python": ("random", "seed"),
    "numpy": ("numpy.random", "seed"),
    "torch": ("torch", "manual_seed"),
}
_LIBRARIES = "transformers", "accelerate", "lightning", "lightning_fabric", "pytorch_lightning"
_ENDS_OF_STATEMENTS = "POP_TOP", "STORE_FAST", "STORE_NAME", "STORE_DEREF", "STORE_GLOBAL"
_WITHOUT_EFFECT = "LOAD_", "BINARY_", "PUSH_NULL", "PRECALL", "KW_NAMES", "EXTENDED_ARG", "NOP"
_PROLOGUE = "RESUME", "MAKE_CELL", "COPY_FREE_VARS"


def seeded_first(
    code: types.CodeType, names: Mapping[str, object], after: int = -1, depth: int = 1
) -> frozenset[str]:
    """Return the generators that the code seeds at once, after the instruction at this offset."""
    found: frozenset[str] = frozenset()
    for callee, has_arguments in _first_calls(code, names, after):
        if has_arguments and (seeded := _seeded_by(callee)):
            found |= seeded
        elif type(callee) is not types.FunctionType:
            break
        elif callee is not getattr(sys.modules["pglife"], "current", None):
            helper = callee.__code__, callee.__globals__
            return found | seeded_first(*helper, depth=depth - 1) if depth else found
    return found


def _first_calls(
    code: types.CodeType, names: Mapping[str, object], after: int
) -> Iterator[tuple[object, bool]]:
    """Yield what each of the first statements calls, and whether it passes any arguments.

    This ends at the first that branches, or that calls anything but one global function.
    """
    loaded: list[object] = []  # the values of this statement, of which unknown ones are None
    for each, following in itertools.pairwise(dis.get_instructions(code)):
        if each.offset <= after or each.opname in _PROLOGUE:
            continue
        if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            loaded.append(names.get(each.argval))
        elif each.opname in ("LOAD_ATTR", "LOAD_METHOD") and loaded:
            owner = loaded.pop()
            is_module = isinstance(owner, types.ModuleType)
            loaded.append(getattr(owner, each.argval, None) if is_module else None)
        elif each.opname.startswith("CALL") and loaded:
            # Unless the statement ends here, this call may only give an argument to another.
            if following.opname not in _ENDS_OF_STATEMENTS or not callable(loaded[0]):
                return
            yield loaded[0], len(loaded) > 1
        elif each.opname in _ENDS_OF_STATEMENTS:
            loaded = []
        elif not each.opname.startswith(_WITHOUT_EFFECT):
            return
        elif each.opname.startswith("LOAD_"):
            loaded.append(None)


def _seeded_by(function: object) -> frozenset[str]:
    """Return the default generators that a library's function seeds."""
    module = getattr(function, "__module__", None) or ""
    name = getattr(function, "__name__", "")
    if name in ("set_seed", "seed_everything") and module.partition(".")[0] in _LIBRARIES:
        return _ALL
    return frozenset(
        kind
        for kind, (owner, attribute) in _SEEDERS.items()
        if function is getattr(sys.modules.get(owner), attribute, None)
    )
