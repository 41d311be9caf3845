"""Whether a fused block may read a child module's weights in place of calling it.

LoRA, hooks, weight norm, quantisation and offloading can arrive at any time, so this is asked on every call, and
torch.compile traces it. Each `*_obstacle` returns the reason why not, or None.
"""

import functools
from collections.abc import Container, Iterable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fusedops._torch import has_global_hooks, has_hooks
from fusedops.ops._plain_tensors import KERNEL_DTYPES, PLAIN_TENSORS
from fusedops.ops.packed.weight import FrozenWeight
from fusedops.policy.tools import tool_obstacle

PATCH = "_fusedops_patch"  # the attribute in which a patched module keeps its `patching.entries.Patch`
LINEAR = "torch.nn.modules.linear.Linear"
CONV1D = "transformers.pytorch_utils.Conv1D"  # a linear layer whose weight is [inputs, outputs]
NOT_INFERENCE = "its weights are frozen, and the call is not a plain one under `no_grad` or `inference_mode`"
_MODULE_CALL = nn.Module.__call__


def is_replaced(module: Any, method: str) -> bool:
    """Whether the instance overrides this method of its class. An entry of ours does not count."""
    own = module.__dict__.get(method)
    if own is None:
        return False
    if not isinstance(own, MethodType):  # not by `getattr`, which finds no `__self__` under torch 2.11's Dynamo
        return True
    patch = module.__dict__.get(PATCH)
    if patch is not None and own.__self__ is patch.handle:
        return method in patch.displaced or own.__func__.__name__ != method
    # accelerate leaves the class's own method there when it removes its hook.
    return own.__self__ is not module or own.__func__ is not getattr(type(module), method, None)


def definer(module: Any, method: str = "forward") -> str:
    """The full name of the class that defined this method, or "" if it was wrapped or replaced since.

    Classes are known by name, so that none of their libraries has to be imported.
    """
    cls: type = type(module)
    function = getattr(cls, method, None)
    if function is None or is_replaced(module, method):
        return ""
    return _class_definer(cls, method, function) if is_dynamo_compiling() else _cached_definer(cls, method, function)


def _class_definer(cls: type, method: str, function: Any) -> str:
    for base in cls.__mro__:
        if method in base.__dict__:
            is_own = getattr(function, "__module__", None) == base.__module__ and not hasattr(function, "__wrapped__")
            return f"{base.__module__}.{base.__name__}" if is_own else ""
    return ""


_cached_definer = functools.lru_cache(maxsize=256)(_class_definer)


def child_of(module: Any, name: str) -> Any:
    """None if there is none. nn.Module's own lookup is slow: it runs only after an AttributeError."""
    registered = name in module._modules and name not in module.__dict__
    return module._modules[name] if registered else getattr(module, name, None)


def weight_and_bias(child: Any) -> tuple[Any, Any]:
    parameters = child._parameters
    if "weight" in parameters and "bias" in parameters:
        return parameters["weight"], parameters["bias"]
    return getattr(child, "weight", None), getattr(child, "bias", None)


def child_obstacle(path: str, child: Any, stock: Container[str]) -> str | None:
    """Why `child` must be called, if it must. `stock` names the classes whose `forward` the fused block computes."""
    if child is None:
        return f"`{path}` is missing"
    if definer(child) not in stock and not (isinstance(child, nn.Module) and is_replaced(child, "forward")):
        return f"`{path}` is a {type(child).__module__}.{type(child).__name__}, whose forward is not known"
    return f"`{path}` {extra}" if (extra := beyond_forward(child)) else None


def beyond_forward(module: Any) -> str | None:
    """What makes a call of `module` more than its class's `forward`."""
    if is_replaced(module, "forward"):
        return "has had its forward replaced"
    if has_hooks(module):
        return "has hooks"
    if "parametrizations" in module._modules:
        return "is parametrized"
    # torch.export replaces the method of nn.Module itself while it traces.
    usual = nn.Module.__call__ if torch.compiler.is_compiling() else _MODULE_CALL
    if type(module).__call__ is not usual or "_call_impl" in module.__dict__:
        return "has a `__call__` of its own"
    return None if module._compiled_call_impl is None else "is compiled on its own"


def is_frozen(weight: Any) -> bool:
    return type(weight) is FrozenWeight


def weights_obstacle(path: str, child: nn.Module, in_call: bool, may_be_frozen: bool = False) -> str | None:
    tensors = weight_and_bias(child)
    if tensors[0] is None and not isinstance(child, nn.LayerNorm):
        return f"`{path}` has no weight"  # as between calls, where a wrapper sets one for each
    for tensor in tensors:
        if tensor is not None and (kind := unusual_weight(tensor, in_call, may_be_frozen)):
            return f"`{path}` holds {kind}"
    return None


def holding_obstacle(weights: Iterable[Any], in_call: bool) -> str | None:
    """For a block or layer whose operator takes frozen weights too. None among `weights` is an absent one."""
    for weight in weights:
        if weight is not None and (kind := unusual_weight(weight, in_call, may_be_frozen=True)):
            return f"it holds {kind}"
    return None


def unusual_weight(tensor: Any, in_call: bool, may_be_frozen: bool = False) -> str | None:
    """What the tensor is, if the kernels cannot take it."""
    # FSDP keeps DTensors between calls, and gathers them into plain tensors for each.
    if not in_call and type(tensor).__name__ == "DTensor":
        return None
    return None if may_be_frozen and type(tensor) is FrozenWeight else unusual_tensor(tensor)


def unusual_tensor(tensor: Any, may_be_mask: bool = False) -> str | None:
    if type(tensor) not in PLAIN_TENSORS:
        return f"a {type(tensor).__name__}"
    if tensor.layout != torch.strided:
        return f"a tensor of layout {tensor.layout}"
    if tensor.dtype in KERNEL_DTYPES or (may_be_mask and tensor.dtype == torch.bool):
        return None
    return f"a tensor of {tensor.dtype}"


def global_hook_obstacle() -> str | None:
    return "hooks are registered for all modules" if has_global_hooks() else None


def call_obstacle(x: Any) -> str | None:
    """Why a call with the input `x` cannot run fused, or None."""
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
