"""torch's tools that trace, count, convert or differentiate a model, and cannot see through a fused operator."""

import sys
from typing import Any, NoReturn

import torch
from torch import nn
from torch.compiler import is_compiling, is_dynamo_compiling

from fusedops._torch import dispatch_modes, forward_mode_active, has_dispatch_modes, is_jit_tracing


def is_exporting_to_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def wants_stock_code(patched: bool) -> bool:
    """Whether the call is being recorded for a runtime without fusedops, as libtorch is for a model's jit trace."""
    # ONNX's two exporters trace in these two ways. Asking it outright takes microseconds.
    if is_compiling():
        return is_exporting_to_onnx()
    return is_jit_tracing() and (patched or is_exporting_to_onnx())


def tool_obstacle() -> str | None:
    if forward_mode_active():
        return "the kernels have no forward-mode derivative"
    if not is_dynamo_compiling() and has_dispatch_modes():
        # torch's counter, and those modelled on it, count an unknown op as 0 FLOPs.
        for mode in dispatch_modes():
            if "Flop" in type(mode).__name__:
                return "FLOPs are being counted"
    return None


def is_fx_leaf(module: nn.Module, x: Any) -> bool:
    """Whether torch.fx is tracing a model around `module`, whose input is `x`."""
    return isinstance(x, torch.fx.Proxy) and getattr(x.tracer, "root", module) is not module


def call_as_fx_leaf(module: nn.Module, x: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Records one call of the whole module, as torch.fx does for torch's own layers."""
    return x.tracer.create_proxy("call_module", x.tracer.path_of_module(module), (x, *args), kwargs)


def refuse_script(module: nn.Module, patched: bool) -> NoReturn:
    """For `__prepare_scriptable__`: TorchScript's own error would name some detail of our code."""
    name = type(module).__name__
    if patched:
        raise RuntimeError(f"torch.jit.script cannot compile a patched {name}: call fusedops.unpatch(model) first")
    raise RuntimeError(
        f"torch.jit.script cannot compile fusedops' {name}, and fusedops.unpatch leaves such layers in place: "
        "use torch.export or torch.jit.trace, or load its state_dict into the class that it replaces"
    )
