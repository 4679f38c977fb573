"""DDP wrappers after their stage: no group, no hooks, and no silent training."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel import distributed as ddp_module

from pglife._diagnostics.rules import errors
from pglife._diagnostics.rules.evidence import Replica
from pglife._errors import UsageError
from pglife._os import handlers
from pglife._text import shown
from pglife._torch.names import Feature, has

# A wrapper reaches its group through these attributes, and no others.
_RELEASED = ("reducer", "logger", "process_group", "device_mesh")
_never_compiled: Callable[[Any], Callable[..., None]] = getattr(
    torch, "_disable_dynamo", lambda function: function
)


def retire(ddp: Any, stage: str) -> None:
    """Detach a wrapper from its group, and make it a ``RetiredDDP``.

    The caller must hold the group, because a reducer that frees it deadlocks.
    """
    if isinstance(ddp, RetiredDDP):
        return
    if getattr(ddp, "reducer", None) is not None and has(Feature.UNHOOKING):
        ddp._remove_autograd_hooks()
    for handle in getattr(ddp, "_accum_grad_hooks", ()):
        handle.remove()
    for key, hook in list(ddp._forward_pre_hooks.items()):
        if hook is require_reduced:
            del ddp._forward_pre_hooks[key]
    vars(ddp).update(dict.fromkeys(_RELEASED), _comm_hooks=[], _accum_grad_hooks=[])
    ddp._pglife_stage = stage
    ddp.__class__ = _retired_class(ddp.__class__)


class RetiredDDP(DistributedDataParallel):
    """A wrapper whose stage has ended. Its forward is the module's own."""

    _pglife_stage: str

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        if self.device_ids and has(Feature.MOVING):
            device = self._input_device(self.device_ids[0])
            moved, named = ddp_module._to_kwargs(inputs, kwargs, device, False)
            if moved:
                inputs = moved[0]
                kwargs = named[0]
        output = self.module(*inputs, **kwargs)
        if torch.is_grad_enabled() and has(Feature.GUARD):
            self._guard(output)
        return output

    def _input_device(self, index: int) -> torch.device:
        """Return the device of ``device_ids``, unless the module has left it.

        The module of a shared result does leave it.
        """
        named = torch.device(self.device_type, index)
        device = named
        for parameter in self.module.parameters():
            device = parameter.device
            if device == named:
                break
        return device

    @_never_compiled
    def _guard(self, output: object) -> None:
        """Hook the outputs, so that a backward into the module's parameters raises."""
        trainable = [p for p in self.module.parameters() if p.requires_grad]
        if trainable:
            hook = functools.partial(_refuse_training, trainable, self._pglife_stage)
            for tensor in ddp_module._find_tensors(output):
                if tensor.grad_fn is not None:
                    tensor.register_hook(hook)

    def join(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _ended(self._pglife_stage, "join() needs its group")

    def register_comm_hook(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise _ended(self._pglife_stage, "a comm hook needs its group")

    def __getstate__(self) -> dict[str, Any]:
        return torch.nn.Module.__getstate__(self)  # type: ignore[no-any-return]

    def __setstate__(self, state: dict[str, Any]) -> None:
        torch.nn.Module.__setstate__(self, state)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        live = DistributedDataParallel if type(self) is RetiredDDP else type(self).__bases__[0]
        return _blank, (live,), self.__getstate__()


@functools.cache
def _retired_class(live: type) -> type:
    """Return the retired counterpart of DDP or of a subclass of it."""
    if live is DistributedDataParallel:
        return RetiredDDP
    return type(live.__name__, (live, RetiredDDP), {})


def _blank(live: type) -> Any:
    """Return an empty retired wrapper. Stored pickles name this function, so it must not move."""
    return object.__new__(_retired_class(live))


def _ended(stage: str, problem: str) -> UsageError:
    """Return the error for a use of a retired wrapper."""
    return UsageError(
        f"this DistributedDataParallel was built in stage {shown(stage)}, which has ended, and "
        f"{problem}. To train it, wrap it again in this stage: stage.ddp(wrapper.module). To use "
        "it frozen, call it under torch.no_grad() or set requires_grad_(False)."
    )


@handlers.deferring
def _refuse_training(parameters: list[torch.Tensor], stage: str, gradient: object) -> None:
    """Raise if the running backward would give one of these parameters a gradient."""
    with torch.enable_grad():
        nodes = [
            torch.autograd.graph.get_gradient_edge(p).node for p in parameters if p.requires_grad
        ]
    # torch raises where autograd.grad() asks for one of the parameters, which also reaches it.
    with contextlib.suppress(RuntimeError):
        if not any(map(torch._C._will_engine_execute_node, nodes)):
            return
    raise _ended(stage, "this backward would give its parameters gradients that no rank averages")


def unreduced(ddp: Any) -> str:
    """Return advice that names the parameters which the last backward left out, or ''."""
    return errors.for_unreduced(replica(ddp)) if _unreduced_indices(ddp) else ""


def replica(ddp: Any) -> Replica:
    """Describe a wrapper, which may be only half built, as evidence for a remedy."""
    indices = _unreduced_indices(ddp)
    names = list(_reduced_names(ddp)) if getattr(ddp, "reducer", None) is not None else []
    return Replica(
        names=names,
        unreduced=[name for index, name in enumerate(names) if index in indices],
        finds_unused=bool(getattr(ddp, "find_unused_parameters", False)),
    )


def _unreduced_indices(ddp: Any) -> set[int]:
    try:
        if getattr(ddp, "reducer", None) is not None and has(Feature.UNUSED):
            ddp.reducer._check_reducer_finalized()
    except RuntimeError as error:
        listed = re.search(r"indices which did not receive grad for rank \d+:([\d ]*)", str(error))
        return {int(index) for index in listed.group(1).split()} if listed else set()
    return set()


def _reduced_names(ddp: Any) -> Iterator[str]:
    """Yield the parameters' names in the reducer's order."""
    for name, parameter in ddp.module.named_parameters():
        if parameter.requires_grad and name not in ddp.parameters_to_ignore:
            yield name


@_never_compiled
def require_reduced(ddp: Any, inputs: object = None) -> None:
    """Raise, as a forward pre-hook, if the last backward left parameters out.

    torch's own error for this gives indices, and no names.
    """
    if torch.is_grad_enabled() and (advice := unreduced(ddp)):
        raise UsageError(advice)


def verified_state(module: torch.nn.Module, buffers: bool) -> list[str]:
    """Return one line for each tensor that DDP needs to be the same on every rank."""
    ignored = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
    tensors: list[tuple[str, str, torch.Tensor]]
    tensors = [("parameter", *item) for item in module.named_parameters()]
    tensors += [("buffer", *item) for item in module.named_buffers() if buffers]
    return [
        f"{kind} {name}\0{list(tensor.shape)}, {str(tensor.dtype).removeprefix('torch.')}"
        + (", frozen" if kind == "parameter" and not tensor.requires_grad else "")
        for kind, name, tensor in tensors
        if name not in ignored and not torch.nn.parameter.is_lazy(tensor)
    ]
