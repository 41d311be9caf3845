"""An operator's forward in plain torch ops."""

import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusedops.runtime.operator import Op
from fusedops.runtime.values import flatten, is_differentiable, tensors_of, unflatten
from fusedops.runtime.vjp import vjp

formula_devices = tuple(name.strip() for name in os.environ.get("FUSEDOPS_USE_FORMULA", "").lower().split(",") if name)


def uses_formula(tensor: Tensor) -> bool:
    """Whether to run plain torch ops: for ONNX export, on a device with no kernels, or because the user asked."""
    device_type = tensor.device.type
    if device_type not in ("cpu", "cuda", "meta") or device_type in formula_devices:
        return True
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


def formula_rule(op: Op, formula: Callable[..., Any]) -> Callable[..., Any]:
    """The rule that differentiates `formula`, a function with the op's argument names and visible outputs."""
    meta = op.meta
    upstream = [f"grad_{slot.name}" for slot in meta.outputs if not slot.saved]

    def rule(needs: tuple[bool, ...], **arguments: Any) -> list[Any]:
        cotangents = flatten(arguments.pop(name) for name in upstream)[0]
        covered = [
            slot.name
            for slot in meta.inputs
            if (
                any(map(is_differentiable, tensors))
                if (tensors := tensors_of(arguments[slot.name]))
                else not slot.is_discrete
            )
        ]
        wanted = [name for name, need in zip(covered, needs, strict=True) if need]
        flat, structure = flatten(arguments[name] for name in wanted)
        varying = [index for index, tensor in enumerate(flat) if is_differentiable(tensor)]

        def function(*primals: Tensor) -> list[Any]:
            replaced = dict(zip(varying, primals, strict=True))
            values = unflatten([replaced.get(index, tensor) for index, tensor in enumerate(flat)], structure)
            result = formula(**(arguments | dict(zip(wanted, values, strict=True))))
            return flatten(result if len(upstream) > 1 else [result])[0]

        found = dict(zip(varying, vjp(function, [flat[index] for index in varying], cotangents), strict=True))
        gradients = dict(
            zip(wanted, unflatten([found.get(index) for index in range(len(flat))], structure), strict=True)
        )
        return [gradients.get(name) for name in covered]

    names = [*(slot.name for slot in meta.inputs), *(attr.name for attr in meta.attrs), *upstream, "needs"]
    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    rule.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return rule
