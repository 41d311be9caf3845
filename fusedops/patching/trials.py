"""Compares a block's own code with what would replace it, on a copy that has random weights."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map

from fusedops.nn._bypass import STOCK_CLASS

# Small inputs show an epsilon, and large ones a clamp.
_SCALES = (1.0, 1e-3, 30.0, 1e4)
# Of the largest value. Some blocks work in float32 whatever they are given.
_TOLERANCE = 1e-3


class Draw:
    """Random tensors that owe nothing to torch's own generator."""

    def __init__(self, dtype: torch.dtype, device: torch.device | str = "cpu") -> None:
        self.dtype, self.device = dtype, device
        self.parameters: list[Tensor] = []
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device="cpu", generator=self._generator).to(self.device)

    def parameter(self, *shape: int) -> nn.Parameter:
        parameter = nn.Parameter(self(*shape) / (max(shape[-1], 1) ** 0.5 if len(shape) > 1 else 1))
        self.parameters.append(parameter)
        return parameter


def in_isolation(trial: Callable[[], str | None]) -> str | None:
    """A new thread has none of the caller's autocast, grad mode, checkpointing, transforms or dispatch modes."""
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(trial).result()
        except Exception as error:  # from the block's own code
            return f"a trial of it raised {type(error).__name__}: {str(error).partition(chr(10))[0]}"


def replica(
    module: nn.Module, draw: Draw, paths: Collection[str] = (), training: bool | None = None, shrink: bool = False
) -> Any:
    """An unpatched copy that runs no hook. With `shrink` it has only what lies on `paths`, and no weights as yet."""
    copy: Any = object.__new__(getattr(type(module), STOCK_CLASS, type(module)))
    state: dict[str, Any] = dict(vars(module))
    state |= {name: OrderedDict() for name in state if name.endswith("_hooks")}
    state.pop("forward", None)
    state |= {"_call_impl": copy.forward, "_compiled_call_impl": None}  # past the hooks of all modules, too
    state["training"] = module.training if training is None else training
    state["_modules"] = dict(module._modules)
    for name, child in module._modules.items():
        below = [path.partition(".")[2] for path in paths if path.partition(".")[0] == name]
        if child is not None and (below or not shrink):
            state["_modules"][name] = replica(child, draw, below, training, shrink)
    for kind in ("_parameters", "_buffers"):
        state[kind] = {name: old if shrink else _redrawn(old, draw, kind) for name, old in state[kind].items()}
    vars(copy).update(state)
    return copy


def _redrawn(tensor: Tensor | None, draw: Draw, kind: str) -> Tensor | None:
    if tensor is None or (kind == "_parameters" and tensor.is_floating_point()):
        return None if tensor is None else draw.parameter(*tensor.shape)
    return tensor.detach().to(draw.device, draw.dtype if tensor.is_floating_point() else None, copy=True)


def disagreement(
    original: Callable[..., Any], ours: Callable[..., Any], inputs: Sequence[Any], parameters: Sequence[Tensor]
) -> str | None:
    """Gradients are compared at the first scale alone: beyond it, a softmax leaves little of them but rounding."""
    for scale in _SCALES:
        theirs, mine = (_results(function, inputs, scale, parameters) for function in (original, ours))
        for what, expected, got in zip(("result", "gradient"), theirs, mine, strict=True):
            if not _agree(got, expected):
                return f"in a trial, its own code gave another {what} than the operator"
    return None


def _is_floating(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


def _results(
    function: Callable[..., Any], inputs: Sequence[Any], scale: float, parameters: Sequence[Tensor]
) -> tuple[list[Any], Sequence[Any]]:
    inputs = tree_map(lambda x: (x * scale).requires_grad_() if _is_floating(x) else x, inputs)
    outputs = tree_leaves(function(*inputs))
    if scale != _SCALES[0]:
        return outputs, ()
    leaves = [*filter(_is_floating, tree_leaves(inputs)), *parameters]
    loss = torch.stack([output.sin().sum() for output in outputs if _is_floating(output)]).sum()
    return outputs, torch.autograd.grad(loss, leaves, materialize_grads=True)


def _agree(got: Sequence[Any], expected: Sequence[Any]) -> bool:
    if len(got) != len(expected):
        return False
    # A gradient may be zero but for rounding, as is that of the keys' bias.
    floor = _TOLERANCE * max((x.abs().max().item() for x in expected if _is_floating(x) and x.numel()), default=0.0)
    for a, b in zip(got, expected, strict=True):
        if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
            if isinstance(a, Tensor) or isinstance(b, Tensor) or a != b:
                return False
        elif not _is_close(a, b, floor):
            return False
    return True


def _is_close(a: Tensor, b: Tensor, floor: float) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return not b.numel() or torch.allclose(a, b, rtol=0, atol=_TOLERANCE * max(b.abs().max().item(), floor))


def settings(module: nn.Module) -> tuple[Any, ...]:
    """The attributes that configure a module: a trial of it stands for every other of its class that has the same."""
    plain = (type(None), bool, int, float, str)
    public = ((name, value) for name, value in vars(module).items() if name != "training" and name[:1] != "_")
    return tuple((name, value) for name, value in public if type(value) in plain)
