"""Tensors that aborted work has written to. They refuse use until they are overwritten.

Such a tensor gets a subclass of its own class, whose ``__torch_function__`` sees every use, as
torch does for a parameter that is not yet initialised. Nothing else about it changes.
"""

import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import attrs
import torch

from pglife._torch.aborts import samples, saving
from pglife._torch.patching.installing import Patches

_MARK = "_pglife_mark"

# These say nothing of a tensor's values.
_HARMLESS = frozenset(
    (
        *("size", "dim", "ndimension", "numel", "nelement", "stride", "storage_offset"),
        *("element_size", "get_device", "requires_grad_", "detach_", "record_stream"),
        *("is_contiguous", "is_floating_point", "is_complex", "is_inference", "is_pinned"),
        *("register_hook", "register_post_accumulate_grad_hook", "__len__", "__dir__"),
        *("empty_like", "zeros_like", "ones_like", "new_empty", "new_zeros", "new_ones"),
        "_has_compatible_shallow_copy_type",
    )
)
# These may give another view of the same memory, which is garbage too. "__get__" reads a property.
_VIEWS = frozenset(
    ("__get__", "detach", "view", "view_as", "narrow", "__getitem__", "to", "to_local")
)
# These replace the values of their first argument without reading them.
_OVERWRITES = frozenset(
    (
        *("copy_", "set_", "zero_", "fill_", "normal_", "uniform_", "constant_"),
        *("kaiming_normal_", "kaiming_uniform_", "_foreach_zero_", "_foreach_copy_"),
    )
)


@attrs.define(eq=False)
class Mark:
    """What is known of one tensor."""

    own_class: type
    await_verdict: Callable[[], None]  # returns once it is known which tensors have changed
    error: Callable[[], Exception]
    content: bytes | None = None  # a sample of the garbage, if it could be read
    source: "Mark | None" = None  # that of the tensor of which this one is a view
    overwritten: dict[object, int] = attrs.field(factory=dict)  # the size of each such view


# By id. A WeakSet's callback is Python, and would swallow an exception that lands in it.
_marks: dict[int, weakref.ref[Mark]] = {}


def mark(
    tensor: torch.Tensor, await_verdict: Callable[[], None], error: Callable[[], Exception]
) -> Mark:
    """From now on, a use of the tensor waits for the verdict. Unless it is cleared, it raises."""
    made = Mark(type(tensor), await_verdict, error)
    _marks[id(made)] = weakref.ref(made, functools.partial(_marks.pop, id(made)))
    _guard_saves()
    vars(tensor)[_MARK] = made
    tensor.__class__ = _garbage_class(made.own_class)
    return made


def clear(tensor: torch.Tensor) -> None:
    if found := vars(tensor).get(_MARK):
        tensor.__class__ = found.own_class
        vars(tensor).pop(_MARK, None)


def is_marked(tensor: torch.Tensor) -> bool:
    return _MARK in vars(tensor)


def require_sound(tensors: Iterable[torch.Tensor]) -> None:
    for tensor in tensors:
        if found := _mark_that_stands(tensor):
            raise found.error()


def _mark_that_stands(tensor: torch.Tensor) -> Mark | None:
    found: Mark | None = vars(tensor).get(_MARK)
    if found is None:
        return None
    found.await_verdict()
    if is_marked(tensor) and _is_overwritten(tensor, found):
        clear(tensor)
    return found if is_marked(tensor) else None


def _is_overwritten(tensor: torch.Tensor, found: Mark) -> bool:
    if found.overwritten:
        return sum(found.overwritten.values()) >= samples.size_of(tensor)
    # Nothing can compute with it, so other content was written through an older view, or by C++.
    return found.content is not None and samples.sample(tensor) not in (found.content, None)


def _note_overwriting(view: torch.Tensor) -> None:
    found: Mark | None = vars(view).get(_MARK)
    while found and (found := found.source):
        found.overwritten[samples.place_of(view)] = samples.size_of(view)
    clear(view)


@functools.cache
def _garbage_class(own_class: type) -> type:
    members = {"__slots__": (), "__torch_function__": classmethod(_use), "__module__": __name__}
    return type(own_class)(f"Garbage{own_class.__name__}", (own_class,), members)


def _use(
    cls: type,
    function: Callable[..., Any],
    types: object,
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
) -> Any:
    kwargs = kwargs or {}
    name = getattr(function, "__name__", "")
    given = [*args, *kwargs.values()]

    def run() -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)

    if name in _HARMLESS:
        return run()
    if name == "__get__" and not isinstance(value := run(), torch.Tensor):
        return value
    garbage = [each for each in _tensors_in(given) if _mark_that_stands(each)]
    if not garbage:
        return function(*args, **kwargs)
    if name == "__repr__":
        return "tensor(<garbage from an aborted operation>)"
    if name == "__set__":
        return _assign(function, args[0], args[1], run)
    if name in _OVERWRITES:
        require_sound(_tensors_in(given[1:]))
        result = run()
        for each in _tensors_in(given[:1]):
            _note_overwriting(each)
        return result
    is_a_move = name == garbage[0].device.type  # as `module.to` and the like call for each tensor
    if (name in _VIEWS or is_a_move) and isinstance(result := run(), torch.Tensor):
        is_view = _pass_on(garbage[0], result)
        if is_view or name == "__get__":  # a property may give another tensor, as `grad` does
            return result
    raise vars(garbage[0])[_MARK].error()


def _assign(setter: Any, tensor: torch.Tensor, value: object, run: Callable[[], None]) -> None:
    """Set a property. With ``data``, the tensor becomes what the value is."""
    run()
    if setter.__self__.__name__ == "data" and isinstance(value, torch.Tensor):
        if is_marked(value):
            _pass_on(value, tensor)
        else:
            clear(tensor)


def _pass_on(source: torch.Tensor, view: torch.Tensor) -> bool:
    """Mark ``view``, if it is one of ``source``."""
    if samples.memory_of(view) != samples.memory_of(source):
        return False
    if not is_marked(view):
        found: Mark = vars(source)[_MARK]
        made = mark(view, found.await_verdict, found.error)
        made.content = samples.sample(view)
        made.source = found
    return True


def _tensors_in(values: Iterable[object]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


# torch.save empties its file before it looks at a tensor. This guard outlives the world, as the
# marks do, and removes itself once it finds none left.
_guard = Patches()


def _guard_saves() -> None:
    _guard.divert("torch.serialization:save", _save_unless_garbage)


def _save_unless_garbage(save: Callable[..., None], arguments: dict[str, Any]) -> None:
    if _marks:
        require_sound(saving.tensors_in(arguments["obj"]))
    else:
        _guard.remove()
    save(**arguments)
