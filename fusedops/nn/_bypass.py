"""Whether a fused block may bypass a child module.

LoRA, hooks, weight norm, quantisation and offloading can arrive at any time, so this is asked on every call, and
torch.compile traces it. Classes are known by name, so that none of their libraries has to be imported.
"""

import functools
from collections.abc import Container, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as module_globals

from fusedops.nn._tools import tool_obstacle
from fusedops.ops._plain_tensors import KERNEL_DTYPES, PLAIN_TENSORS

STOCK_CLASS = "_fusedops_stock_class"  # on a patched class
LINEAR = "torch.nn.modules.linear.Linear"
LINEAR_LAYERS = (LINEAR, "transformers.pytorch_utils.Conv1D")  # the second holds its weight transposed


def is_patched(module: nn.Module) -> bool:
    return hasattr(type(module), STOCK_CLASS)


def definer(module: Any, method: str = "forward") -> str:
    """The full name of the class that defined this method, or "" if it was wrapped or replaced since."""
    cls: type = type(module)
    function = getattr(cls, method, None)
    if function is None:
        return ""
    if method in module.__dict__ and _is_replaced(module, method):
        return ""
    function = getattr(getattr(cls, STOCK_CLASS, cls), method) if STOCK_CLASS in cls.__dict__ else function
    return _class_definer(cls, method, function) if is_dynamo_compiling() else _cached_definer(cls, method, function)


def _is_replaced(module: Any, method: str) -> bool:
    """Of a method that is in the instance's dictionary. accelerate leaves the class's own there after its hook."""
    bound, own = module.__dict__[method], getattr(type(module), method)
    return getattr(bound, "__func__", None) is not own or getattr(bound, "__self__", None) is not module


def _class_definer(cls: type, method: str, function: Any) -> str:
    for base in cls.__mro__:
        if method in base.__dict__ and STOCK_CLASS in base.__dict__:
            stock = getattr(base, STOCK_CLASS)  # a patch leaves what a method computes as it was
            return _class_definer(stock, method, getattr(stock, method))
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
    return getattr(child, "weight", None), getattr(child, "bias", None)


def widths(linear: Any) -> tuple[int, int]:
    return (linear.in_features, linear.out_features) if isinstance(linear, nn.Linear) else (linear.nx, linear.nf)


def child_obstacle(path: str, child: Any, stock: Container[str]) -> str | None:
    """Why `child` must be called, if it must. `stock` names the classes whose `forward` the fused block computes."""
    if child is None:
        return f"`{path}` is missing"
    if definer(child) not in stock:
        if isinstance(child, nn.Module) and "forward" in child.__dict__:
            return f"`{path}` has had its forward replaced"
        return f"`{path}` is a {type(child).__module__}.{type(child).__name__}, whose forward is not known"
    return hook_obstacle(path, child)


def hook_obstacle(path: str, child: Any) -> str | None:
    """Whether a call of `child` does more than its class's `forward`."""
    if "forward" in child.__dict__ and _is_replaced(child, "forward"):
        return f"`{path}` has had its forward replaced"
    if child._forward_hooks or child._forward_pre_hooks or child._backward_hooks or child._backward_pre_hooks:
        return f"`{path}` has hooks"
    if "parametrizations" in child._modules:
        return f"`{path}` is parametrized"
    return None


def weights_obstacle(path: str, child: nn.Module, in_call: bool) -> str | None:
    tensors = weight_and_bias(child)
    if tensors[0] is None and not isinstance(child, nn.LayerNorm):
        return f"`{path}` has no weight"  # as between calls, where a wrapper sets one for each
    for tensor in tensors:
        if tensor is not None and (kind := unusual_weight(tensor, in_call)):
            return f"`{path}` holds {kind}"
    return None


def unusual_weight(tensor: Any, in_call: bool) -> str | None:
    """What the tensor is, if the kernels cannot take it."""
    # FSDP keeps DTensors between calls, and gathers them into plain tensors for each.
    if not in_call and type(tensor).__name__ == "DTensor":
        return None
    return unusual_tensor(tensor)


def unusual_tensor(tensor: Any, may_be_mask: bool = False) -> str | None:
    kind = type(tensor).__name__
    if kind not in PLAIN_TENSORS:
        return f"a {kind}"
    if tensor.layout != torch.strided:
        return f"a tensor of layout {tensor.layout}"
    if tensor.dtype in KERNEL_DTYPES or (may_be_mask and tensor.dtype == torch.bool):
        return None
    return f"a tensor of {tensor.dtype}"


def global_hook_obstacle() -> str | None:
    if (
        module_globals._global_forward_hooks
        or module_globals._global_forward_pre_hooks
        or module_globals._global_backward_hooks
        or module_globals._global_backward_pre_hooks
    ):
        return "hooks are registered for all modules"
    return None


def call_obstacle(x: Any) -> str | None:
    """What stands in the way of one call, whose input is `x`."""
    kind = unusual_tensor(x)
    return f"its input is {kind}" if kind else tool_obstacle()


def is_autocast(x: Tensor) -> bool:
    """Whether autocast would lower a product of `x`."""
    if x.dtype == torch.float64 or x.is_meta:
        return False
    return torch.is_autocast_enabled("cpu" if x.is_cpu else x.device.type)


def dtype_obstacle(x: Tensor, weight: Tensor) -> str | None:
    if x.dtype != weight.dtype and not (is_autocast(x) and weight.dtype != torch.float64):
        return f"its input is {x.dtype} and its weights are {weight.dtype}"
    return None
