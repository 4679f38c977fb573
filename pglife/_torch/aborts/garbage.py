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

_TAINT = "_pglife_mark"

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
class Taint:
    """What is noted on a tensor that holds garbage, or may turn out to."""

    own_class: type
    await_checksums: Callable[[], None]  # It returns once it is known which tensors changed.
    error: Callable[[], Exception]
    content: bytes | None = None  # a sample of the garbage, if it could be read
    source: "Taint | None" = None  # the taint of the tensor of which this one is a view
    # the size of each view that has been overwritten
    overwritten: dict[object, int] = attrs.field(factory=dict)


# The key is the id. A WeakSet's callback is Python, and would swallow an exception that lands in
# it.
_taints: dict[int, weakref.ref[Taint]] = {}


def taint(
    tensor: torch.Tensor, await_checksums: Callable[[], None], error: Callable[[], Exception]
) -> Taint:
    """Make each use of the tensor wait until it is known whether the abort has changed it.

    ``await_checksums`` does that waiting. The use then raises, unless the tensor has been cleared.
    """
    made = Taint(type(tensor), await_checksums, error)
    _taints[id(made)] = weakref.ref(made, functools.partial(_taints.pop, id(made)))
    _guard_saves()
    vars(tensor)[_TAINT] = made
    tensor.__class__ = _garbage_class(made.own_class)
    return made


def clear(tensor: torch.Tensor) -> None:
    """Make the tensor an ordinary one again."""
    if found := vars(tensor).get(_TAINT):
        tensor.__class__ = found.own_class
        vars(tensor).pop(_TAINT, None)


def is_tainted(tensor: torch.Tensor) -> bool:
    return _TAINT in vars(tensor)


def require_sound(tensors: Iterable[torch.Tensor]) -> None:
    """Raise if one of the tensors holds garbage. This may wait until that is known."""
    for tensor in tensors:
        if found := _standing_taint(tensor):
            raise found.error()


def _standing_taint(tensor: torch.Tensor) -> Taint | None:
    """Wait until it is known whether the tensor holds garbage, and return its taint if it does."""
    found: Taint | None = vars(tensor).get(_TAINT)
    if found is None:
        return None
    found.await_checksums()
    if is_tainted(tensor) and _is_overwritten(tensor, found):
        clear(tensor)
    return found if is_tainted(tensor) else None


def _is_overwritten(tensor: torch.Tensor, found: Taint) -> bool:
    """Return whether all the tensor's garbage has been replaced."""
    if found.overwritten:
        return sum(found.overwritten.values()) >= samples.size_of(tensor)
    # Nothing can compute with it, so other content was written through an older view, or by C++.
    return found.content is not None and samples.sample(tensor) not in (found.content, None)


def _note_overwriting(view: torch.Tensor) -> None:
    """Clear a view that has been overwritten, and tell the tensors that it is a view of."""
    found: Taint | None = vars(view).get(_TAINT)
    source = found.source if found else None
    while source:
        source.overwritten[samples.region_of(view)] = samples.size_of(view)
        source = source.source
    clear(view)


@functools.cache
def _garbage_class(own_class: type) -> type:
    members = {
        "__slots__": (),
        "__torch_function__": classmethod(_torch_function),
        "__module__": __name__,
    }
    return type(own_class)(f"Garbage{own_class.__name__}", (own_class,), members)


def _torch_function(
    cls: type,
    function: Callable[..., Any],
    types: object,
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
) -> Any:
    """Run a use of a marked tensor that cannot spread its garbage, and raise at any other."""
    kwargs = kwargs or {}
    name = getattr(function, "__name__", "")
    given = [*args, *kwargs.values()]

    def run() -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)

    if name in _HARMLESS:
        return run()
    if name == "__get__":
        value = run()
        if not isinstance(value, torch.Tensor):
            return value
    garbage = [each for each in _tensors_in(given) if _standing_taint(each)]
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
    # `module.to` and the like call such a method on each tensor.
    is_a_move = name == garbage[0].device.type
    if name in _VIEWS or is_a_move:
        result = run()
        if isinstance(result, torch.Tensor):
            is_view = _pass_on(garbage[0], result)
            # A property may give another tensor, as `grad` does.
            if is_view or name == "__get__":
                return result
    raise vars(garbage[0])[_TAINT].error()


def _assign(setter: Any, tensor: torch.Tensor, value: object, run: Callable[[], None]) -> None:
    """Set a property. With ``data``, the tensor becomes what the value is."""
    run()
    if setter.__self__.__name__ == "data" and isinstance(value, torch.Tensor):
        if is_tainted(value):
            _pass_on(value, tensor)
        else:
            clear(tensor)


def _pass_on(source: torch.Tensor, view: torch.Tensor) -> bool:
    """Taint ``view`` if it shares the memory of ``source``, and return whether it does."""
    if samples.memory_of(view) != samples.memory_of(source):
        return False
    if not is_tainted(view):
        found: Taint = vars(source)[_TAINT]
        made = taint(view, found.await_checksums, found.error)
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
# taints do, and removes itself once it finds none left.
_guard = Patches()


def _guard_saves() -> None:
    _guard.divert("torch.serialization:save", _save_unless_garbage)


def _save_unless_garbage(save: Callable[..., None], arguments: dict[str, Any]) -> None:
    if _taints:
        require_sound(saving.tensors_in(arguments["obj"]))
    else:
        _guard.remove()
    save(**arguments)
