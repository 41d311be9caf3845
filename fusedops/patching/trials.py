"""Compares a registered function with the `forward` that it would replace, on a copy that has random weights."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fusedops._torch import has_address, tree_leaves, tree_map, tree_map_only
from fusedops.patching.entries import without_entries
from fusedops.patching.originals import really_called
from fusedops.patching.recording import in_new_thread
from fusedops.policy.outcomes import Declined

# Small inputs show an epsilon, and large ones a clamp. With each scale, the tolerance for code that works in float32
# whatever it is given: on large inputs, a softmax magnifies that rounding.
_SCALES = {1.0: 1e-5, 1e-3: 1e-5, 30.0: 1e-3, 1e4: 1e-3}
_FLOAT64_SHARE = 1e-4  # of that tolerance, for code that stays in float64


class _DeclinedExample(Exception):
    pass


def disagreement(module: nn.Module, fused: Callable[..., Any], example: Callable[[Any], Any]) -> str | None:
    """How the two differ, in training or in eval, or None. It runs on the module's device, and builds for no other."""
    device = next((weight.device for weight in module.parameters() if has_address(weight)), torch.device("cpu"))
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            return in_new_thread(
                lambda: _try(module, fused, example, device, True) or _try(module, fused, example, device, False)
            )
    except _DeclinedExample as error:
        return str(error)
    except Exception as error:  # from the block's own code
        return f"a trial of it raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"


def _try(module: nn.Module, fused: Any, example: Any, device: torch.device, training: bool) -> str | None:
    generator = torch.Generator().manual_seed(0)

    def draw(like: Tensor) -> Tensor:
        if not like.is_floating_point():
            return like.to(device)
        return torch.randn(like.shape, dtype=torch.float64, generator=generator).to(device)

    def ours(*inputs: Any) -> Any:
        if (out := fused(copy, *inputs)) is NotImplemented or isinstance(out, Declined):
            raise _DeclinedExample(getattr(out, "reason", "the registered function declined its own example"))
        return out

    copy = _replica(module, draw, device, training)
    inputs, parameters = tree_map_only(Tensor, draw, tuple(example(copy))), list(copy.parameters())
    for scale, tolerance in _SCALES.items():
        with _Precision() as precision:
            theirs, mine = (_results(function, inputs, scale, parameters) for function in (copy.forward, ours))
        for what, expected, got in zip(("result", "gradient"), theirs, mine, strict=True):
            if not _agree(got, expected, tolerance * (1 if precision.is_lowered else _FLOAT64_SHARE)):
                return f"in a trial, its own code gave another {what} than the operator"
    return None


class _Precision(TorchFunctionMode):
    """Notices a float64 tensor being rounded."""

    is_lowered = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = really_called(function)(*args, **(kwargs or {}))
        self.is_lowered |= _is_floating(result) and result.dtype != torch.float64
        return result


def _replica(module: nn.Module, draw: Callable[[Tensor], Tensor], device: torch.device, training: bool) -> Any:
    """An unpatched copy that runs no hook."""

    def parameter(old: Tensor) -> Tensor:
        new = draw(old) / max(old.shape[-1], 1) ** 0.5 if old.dim() > 1 and old.is_floating_point() else draw(old)
        return nn.Parameter(new, new.is_floating_point())

    def buffer(old: Tensor) -> Tensor:
        return old.detach().to(device, torch.float64 if old.is_floating_point() else None, copy=True)

    copy: Any = object.__new__(type(module))
    state = without_entries(module)
    state |= {name: OrderedDict() for name in state if name.endswith("_hooks")}
    state.pop("forward", None)
    state.pop("_compiled_call_impl", None)
    state["training"] = training
    converters = {
        "_parameters": parameter,
        "_buffers": buffer,
        "_modules": lambda x: _replica(x, draw, device, training),
    }
    for kind, convert in converters.items():
        state[kind] = {name: None if old is None else convert(old) for name, old in state[kind].items()}
    vars(copy).update(state)
    return copy


def _is_floating(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _results(function: Any, inputs: Any, scale: float, parameters: list[Tensor]) -> tuple[list[Any], Sequence[Any]]:
    """Gradients are compared at the first scale alone: beyond it, a softmax leaves little of them but rounding."""
    inputs = tree_map(lambda x: (x * scale).requires_grad_() if _is_floating(x) else x, inputs)
    torch.default_generator.manual_seed(0)  # for dropout
    outputs = tree_leaves(function(*inputs))
    if scale != 1:
        return outputs, ()
    leaves = list(filter(_is_floating, [*tree_leaves(inputs), *parameters]))
    loss = torch.stack([output.sin().sum() for output in outputs if _is_floating(output)]).sum()
    return outputs, torch.autograd.grad(loss, leaves, allow_unused=True)


def _agree(got: Sequence[Any], expected: Sequence[Any], tolerance: float) -> bool:
    """To `tolerance` of each tensor's largest value."""
    # A gradient may be zero but for rounding, as is that of the keys' bias.
    floor = 0.1 * max((x.abs().max().item() for x in expected if _is_floating(x) and x.numel()), default=0.0)

    def is_close(a: Any, b: Any) -> bool:
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
            return not (isinstance(a, Tensor) or isinstance(b, Tensor) or a != b)
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return False
        return not b.numel() or torch.allclose(a, b, rtol=0, atol=tolerance * max(b.abs().max().item(), floor))

    return len(got) == len(expected) and all(map(is_close, got, expected))
