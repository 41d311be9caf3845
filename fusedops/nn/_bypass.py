"""Whether a fused block may bypass a child module, and the warning for when it may not.

LoRA, hooks, weight norm, quantisation and offloading can arrive at any time, so this is asked on every call, and
torch.compile traces it. Classes are known by name, so that none of their libraries has to be imported.
"""

import functools
import warnings
import weakref
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as module_globals

LINEAR = "torch.nn.modules.linear.Linear"

# The last two stand for plain tensors while torch.export traces.
_PLAIN_TENSORS = ("Tensor", "Parameter", "FakeTensor", "FunctionalTensor")

_warned: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def definer(module: Any, method: str = "forward") -> str:
    """The full name of the class that defined this method, or "" if it was wrapped or replaced since."""
    cls: type = type(module)
    function = getattr(cls, method, None)
    if function is None:
        return ""
    if method in module.__dict__:
        # accelerate leaves the class's own method there when its hook is removed.
        bound = module.__dict__[method]
        if getattr(bound, "__func__", None) is not function or getattr(bound, "__self__", None) is not module:
            return ""
    return _class_definer(cls, method, function) if is_dynamo_compiling() else _cached_definer(cls, method, function)


def _class_definer(cls: type, method: str, function: Any) -> str:
    for base in cls.__mro__:
        if method in base.__dict__:
            is_own = getattr(function, "__module__", None) == base.__module__ and not hasattr(function, "__wrapped__")
            return f"{base.__module__}.{base.__name__}" if is_own else ""
    return ""


_cached_definer = functools.lru_cache(maxsize=256)(_class_definer)


def find(module: Any, names: Sequence[str]) -> Any:
    """The child at this path, or None. nn.Module's own lookup is slow: it runs only after an AttributeError."""
    for name in names:
        if module is None:
            break
        registered = name in module._modules and name not in module.__dict__
        module = module._modules[name] if registered else getattr(module, name, None)
    return module


def weight_and_bias(child: Any) -> tuple[Any, Any]:
    parameters = child._parameters
    if "weight" in parameters and "bias" in parameters:
        return parameters["weight"], parameters["bias"]
    return child.weight, child.bias


def child_obstacle(path: str, child: Any, stock: Container[str]) -> str | None:
    """Why `child` must be called, if it must. `stock` names the classes whose `forward` the fused block computes."""
    if child is None:
        return f"`{path}` is missing"
    if definer(child) not in stock:
        if isinstance(child, nn.Module) and "forward" in child.__dict__:
            return f"`{path}` has had its forward replaced"
        return f"`{path}` is a {type(child).__module__}.{type(child).__name__}, whose forward is not known"
    if child._forward_hooks or child._forward_pre_hooks or child._backward_hooks or child._backward_pre_hooks:
        return f"`{path}` has hooks"
    if "parametrizations" in child._modules:
        return f"`{path}` is parametrized"
    return None


def weights_obstacle(path: str, child: nn.Module, in_call: bool) -> str | None:
    for tensor in weight_and_bias(child):
        if tensor is None:
            continue
        kind = type(tensor).__name__
        # FSDP keeps DTensors between calls, and gathers them into plain tensors for each.
        if kind not in _PLAIN_TENSORS and (in_call or kind != "DTensor"):
            return f"`{path}` holds a {kind}"
        if tensor.layout != torch.strided or not tensor.dtype.is_floating_point:
            return f"`{path}` holds a tensor that is not dense and floating-point"
    return None


def call_obstacle(x: Any, weight: Tensor) -> str | None:
    """What stands in the way of one call, whose input `x` meets `weight` first."""
    if (
        module_globals._global_forward_hooks
        or module_globals._global_forward_pre_hooks
        or module_globals._global_backward_hooks
        or module_globals._global_backward_pre_hooks
    ):
        return "hooks are registered for all modules"
    if type(x).__name__ not in _PLAIN_TENSORS:
        return f"its input is a {type(x).__name__}"
    if x.layout != torch.strided:
        return f"its input has layout {x.layout}"
    if x.dtype != weight.dtype and (x.is_meta or not torch.is_autocast_enabled(x.device.type)):
        return f"its input is {x.dtype} and its weights are {weight.dtype}"
    return None


def warn_unfused(module: nn.Module, obstacle: str) -> None:
    """Once for each module. Python's default filter then shows one warning for all layers with the same obstacle."""
    if not is_dynamo_compiling():
        if module in _warned:
            return
        _warned.add(module)
    _warn(f"fusedops: {type(module).__name__} runs unfused, because {obstacle}")


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=1)


# Dynamo then calls it while tracing, with no graph break. torch.compiler.assume_constant_result sets the same mark, but
# takes seconds to import Dynamo first.
_warn._dynamo_marked_constant = True  # type: ignore[attr-defined]
