"""Runs a method of a patched module in eager mode: as a fused block, or else inside a `Scope`.

A scope is our TorchFunctionMode. To "answer" a call to torch is to compute its result on our kernels (see calls.py).
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from fusedops._torch import (
    any_requires_grad,
    count_function_modes,
    function_mode_at,
    is_device_mode,
    is_intercepted,
    is_jit_tracing,
    native_function,
    pop_function_mode,
    push_function_mode,
    saved_tensor_hooks,
    without_torch_function,
)
from fusedops.ops.packed.weight import FrozenWeight, multiply
from fusedops.patching import calls, encoder, logits
from fusedops.patching.originals import NATIVE_TYPES, is_torchs, really_called
from fusedops.patching.recording import Recorder
from fusedops.policy import limits, outcomes
from fusedops.policy.guards import CONV1D, definer, is_frozen
from fusedops.policy.outcomes import Declined
from fusedops.policy.tools import tool_obstacle, wants_stock_code

# A module's role is its kind, from which `_device_to_watch` decides whether to enter the mode.
GENERAL, LINEAR, RECURRENT, LOSS, FAST_PATH = "general", "linear", "recurrent", "loss", "fast path"

_FUNCTIONAL = vars(F)
_LINEAR_CODE = nn.Linear.forward.__code__ if is_torchs(nn.Linear.forward) else NotImplemented
_ADDMM = native_function("addmm")
redispatch = getattr(torch.overrides, "redispatch_function", None)  # torch 2.11 has none


def role_of(module: nn.Module) -> str:
    weight = module._parameters.get("weight")
    if isinstance(module, nn.RNNBase):
        return RECURRENT
    if isinstance(module, (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)):
        return FAST_PATH
    if isinstance(module, nn.CrossEntropyLoss):
        return LOSS
    return LINEAR if weight is not None and (isinstance(module, nn.Linear) or "nf" in vars(module)) else GENERAL


class Scope(TorchFunctionMode):
    """Answers the calls that have a kernel, and passes on the rest.

    It answers only while the saved-tensor hooks are those that it started with. New hooks may mean a checkpointed
    function, which will run again outside this scope and must save the same tensors. Patched modules inside that
    function open their own scopes, in both runs.
    """

    def __init__(self, module: nn.Module, is_on_cpu: bool) -> None:
        self.module, self.is_on_cpu = module, is_on_cpu
        self.hooks, self.step = saved_tensor_hooks(), logits.running.step

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_dynamo_compiling():  # a compiled function, called from a patched module
            return pass_on_in_graph(function, args, kwargs or {})
        key = function
        if type(function) not in NATIVE_TYPES:
            function = really_called(function)
            key = function.__name__ if getattr(function, "__globals__", None) is _FUNCTIONAL else None
        if self.step is not None and (out := self.step.intercept(function, args, kwargs or {})) is not None:
            return out
        if key in calls.ANSWERS and saved_tensor_hooks() == self.hooks:
            return calls.answer(self.module, key, function, args, kwargs or {})
        if key == calls.MULTI_HEAD_ATTENTION and redispatch and all(kind is Tensor for kind in types):
            with self:  # to see the calls that it makes in turn
                return redispatch(function, types, args, kwargs or {})
        return function(*args, **kwargs) if kwargs else function(*args)


def pass_on_in_graph(function: Any, args: Any, kwargs: Any) -> Any:
    if function is Tensor.unflatten:  # Dynamo knows the method by its name, and cannot trace its code
        return args[0].unflatten(*args[1:], **kwargs)
    return function(*args, **kwargs)


def run(module: nn.Module, patch: Any, name: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if (
        patch.role == LINEAR
        and len(args) == 1
        and not (kwargs or patch.displaced)
        and _is_only_a_call_of_linear(method)
    ):
        return calls.linear_or_torchs(module, args[0], module.weight, module.bias)
    outer, has_other_modes = None, False
    for index in range(count_function_modes()):
        mode = function_mode_at(index)
        if type(mode) is Recorder:
            return method(*args, **kwargs)
        if type(mode) is Scope:
            outer = mode
        elif not (is_device_mode(mode) or type(mode).__module__.startswith(("torch.", "fusedops."))):
            has_other_modes = True
    block = patch.blocks.get(name)
    if block is None or name in patch.displaced or wants_stock_code(patched=True):
        return _run_method(module, patch, outer, method, args, kwargs)
    if outer and count_function_modes() == 1 and block.hides_calls:
        with without_torch_function():  # our own calls of torch need not pass through our mode
            out = _run_block(module, block, has_other_modes, args, kwargs)
    else:
        out = _run_block(module, block, has_other_modes, args, kwargs)
    if not isinstance(out, Declined):
        outcomes.note_block(module, None)
        return out
    obstacle, out = out.reason, _run_method(module, patch, outer, method, args, kwargs)
    if isinstance(out, torch.fx.Proxy):  # torch.fx only traced the method, so there is nothing to report
        return out
    if block.is_worth_a_warning(obstacle):
        outcomes.note_unfused(module, obstacle, block.obstacle)
    else:
        outcomes.note_block(module, obstacle)
    return out


def frozen_linear(module: Any, method: Any, x: Any) -> Tensor | None:
    """Runs a stock linear layer on its frozen weight directly. None if a mode, tracer or autograd must see the call."""
    parameters = module._parameters
    weight, bias = parameters.get("weight"), parameters.get("bias")
    if type(weight) is not FrozenWeight or "bias" not in parameters or is_intercepted():
        return None
    if "weight" in module.__dict__ or "bias" in module.__dict__:  # which hide the parameters
        return None
    is_linear = type(module) is nn.Linear
    if is_linear:
        is_stock = getattr(method, "__code__", None) is _LINEAR_CODE and F.linear is calls.torch_linear
    else:
        is_stock = definer(module) == CONV1D and bias is not None and torch.addmm is _ADDMM
    if not is_stock or (torch.is_grad_enabled() and any_requires_grad(x, weight, bias)):
        return None
    if (out := multiply(x, weight, bias, is_linear)) is not None:
        outcomes.note_call(module, calls.LINEAR, None)
    return out


def _is_only_a_call_of_linear(method: Any) -> bool:
    """Whether a plain `nn.Linear` in inference can skip the mode, which costs more than a decoding step's product."""
    is_stock = getattr(method.func, "__code__", None) is _LINEAR_CODE and F.linear is calls.torch_linear
    if not is_stock or torch.is_grad_enabled() or count_function_modes():
        return False
    return not (is_compiling() or is_jit_tracing() or tool_obstacle())


def _run_block(module: nn.Module, block: Any, has_other_modes: bool, args: Any, kwargs: Any) -> Any:
    found: list[Any] = []
    verdict = outcomes.as_in_first_run(
        module, _for_other_modes if has_other_modes else block.judge, args, kwargs, found
    )
    return Declined(verdict) if isinstance(verdict, str) else block.run(module, verdict, args, kwargs, found)


def _for_other_modes(*call: Any) -> str:
    return "a function mode must see its calls"


def _run_method(module: nn.Module, patch: Any, outer: Scope | None, method: Any, args: Any, kwargs: Any) -> Any:
    if patch.head is not None and logits.can_begin(module):
        return logits.run_step(module, patch.head, lambda: _in_scope(module, patch, outer, method, args, kwargs))
    return _in_scope(module, patch, outer, method, args, kwargs)


def _in_scope(module: nn.Module, patch: Any, outer: Scope | None, method: Any, args: Any, kwargs: Any) -> Any:
    is_continued = outer is not None and outer.hooks == saved_tensor_hooks() and outer.step is logits.running.step
    if outer is not None and is_continued and outer.is_on_cpu and patch.role != FAST_PATH:
        caller, outer.module = outer.module, module
        try:
            return method(*args, **kwargs)
        finally:
            outer.module = caller
    device = outcomes.as_in_first_run(module, _device_to_watch, patch, args, kwargs)
    scope = Scope(module, device == "cpu") if device in ("cpu", "other") else None
    if scope is None and outer is None and device != FAST_PATH:
        return method(*args, **kwargs)
    try:
        _put_at_bottom(scope)
        with encoder.mode_for(module, args, kwargs) if device == FAST_PATH else contextlib.nullcontext():
            return method(*args, **kwargs)
    finally:
        _put_at_bottom(outer)


def _device_to_watch(module: nn.Module, patch: Any, args: Any, kwargs: Any) -> str | None:
    """Whether to enter the mode: "cpu" or "other", by the input's device, or None if the call cannot gain from it.

    FAST_PATH means that no function mode may be active, since torch would then refuse its own fast path.
    """
    if patch.role == FAST_PATH and encoder.may_take_fast_path(module, args, kwargs):
        return FAST_PATH
    x = args[0] if args and isinstance(args[0], Tensor) else _first_tensor(args, kwargs)
    _refuse_frozen_export(module)
    if is_compiling():  # for torch.export, which would unroll torch's recurrences
        return "other" if patch.role == RECURRENT and not wants_stock_code(patched=True) else None
    if is_jit_tracing():
        return None
    if (
        x is None
        or patch.role in (RECURRENT, LOSS)
        or encoder.is_frozen_attention(module)
        or logits.running.step is not None
    ):
        gains = True
    elif not x.is_cpu:  # on a GPU only the loss gains, and only a module that is given tokens leads to one
        gains = not x.is_floating_point() and torch.is_grad_enabled()
    elif patch.role == LINEAR:
        gains = calls.layer_gains(module, x)
    else:
        gains = limits.is_worth_watching(x)
    if not gains or tool_obstacle():
        return None
    return "cpu" if x is not None and x.is_cpu and x.is_floating_point() else "other"


def _refuse_frozen_export(module: nn.Module) -> None:
    if wants_stock_code(patched=True) and any(is_frozen(weight) for weight in module.parameters()):
        raise RuntimeError("fusedops: TorchScript and ONNX cannot hold a frozen weight; call fusedops.unpatch(model)")


def _first_tensor(args: Any, kwargs: Any) -> Tensor | None:
    return next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)


def _put_at_bottom(scope: Scope | None) -> None:
    """Makes it the only scope on this thread, below the user's modes, which then see each call before we do."""
    others = [mode for mode in [pop_function_mode() for _ in range(count_function_modes())] if type(mode) is not Scope]
    if others and is_device_mode(others[-1]):
        push_function_mode(others.pop())
    for mode in ([] if scope is None else [scope]) + others[::-1]:
        push_function_mode(mode)
