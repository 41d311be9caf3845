"""`keep_logits=False`: the head of a language model returns a promise of its logits, which the loss need not call in.

The model's own code runs. If it does anything with the promise but reshape, slice or scale it on the way to the loss,
the logits are computed after all, so the result is the same whatever that code is.
"""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from fusedops.nn._bypass import (
    LINEAR,
    call_obstacle,
    child_obstacle,
    dtype_obstacle,
    global_hook_obstacle,
    is_autocast,
    weight_and_bias,
    weights_obstacle,
)
from fusedops.nn._device_rules import device_obstacle
from fusedops.nn._unfused_calls import forget_unfused, note_unfused
from fusedops.ops.cross_entropy.library import has_kernel
from fusedops.ops.cross_entropy.linear import wide_loss

DROPS_LOGITS = "_fusedops_drops_logits"  # on a patched instance, and so in pickles: the path of its head


def find_head(model: Any) -> str | None:
    """transformers' models name theirs. In another it is the last linear child: a wrong guess only fuses nothing."""
    if hasattr(model, "get_output_embeddings"):
        head = model.get_output_embeddings()
        return next((path for path, module in model.named_modules() if module is head), None)
    paths = [path for path, module in model.named_modules() if isinstance(module, nn.Linear)]
    return next(reversed([path for path in paths if "." not in path] or paths), None)


def head_obstacle(model: nn.Module, in_call: bool = False) -> str | None:
    path = vars(model)[DROPS_LOGITS]
    head = _head(model)
    return child_obstacle(path, head, (LINEAR,)) or weights_obstacle(path, head, in_call) or global_hook_obstacle()


def _head(model: nn.Module) -> Any:
    try:
        return model.get_submodule(vars(model)[DROPS_LOGITS])
    except AttributeError:
        return None


def run_without_logits(model: nn.Module, forward: Callable[[], Any]) -> Any:
    if obstacle := head_obstacle(model, in_call=True):
        out = forward()
        note_unfused(model, obstacle, head_obstacle)
        return out
    head, scope, products = _head(model), _scope(), list[_Product]()

    def deferring_forward(input: Any) -> Any:
        nonlocal obstacle
        weight, bias = weight_and_bias(head)
        if _scope() == scope:
            obstacle = call_obstacle(input) or dtype_obstacle(input, weight)
            obstacle = obstacle or device_obstacle("cross_entropy", input, input.dtype, patched=True, load=True)
            if not obstacle and not input.is_nested and input.dim() > 1 and input.shape[-1] == weight.shape[1]:
                products.append(_Product.of(input, weight, bias))
                return products[-1].promise()
        return F.linear(input, weight, bias)

    # For this call alone, since a lasting change of the head's class would hide it from quantisers and the like.
    own = vars(head).pop("forward", None)
    vars(head)["forward"] = deferring_forward
    try:
        out = forward()
    finally:
        vars(head).pop("forward", None)
        if own is not None:
            vars(head)["forward"] = own
    out = _without_promises(out)
    if any(product.gave_loss and product.logits is None for product in products):
        forget_unfused(model)
    elif reason := next(filter(None, [obstacle, *(product.needed_for for product in products)]), None):
        note_unfused(model, reason, head_obstacle)
    return out


def _scope() -> tuple[Any, ...]:
    """Changes within a checkpointed part, whose second run would not be deferred, and in another thread."""
    return threading.get_ident(), torch.is_grad_enabled(), torch._C._autograd._top_saved_tensors_default_hooks(False)


def _without_promises(out: Any) -> Any:
    """Level by level, so that whatever holds no promise, such as a cache, is returned as it came."""
    if isinstance(out, DeferredLogits):
        return None if out._product.gave_loss and out._product.logits is None else out.computed(None)
    if not isinstance(out, (tuple, list, dict)):
        return out
    before = list(out.values() if isinstance(out, dict) else out)
    after = {id(item): _without_promises(item) for item in before}
    if all(after[id(item)] is item for item in before):
        return out
    return tree_map(lambda item: after.get(id(item), item), out, is_leaf=lambda item: item is not out)


@dataclass
class _Product:
    """One call of the head."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    version: int
    logits: Tensor | None = None
    needed_for: str | None = None
    gave_loss: bool = False
    promises: "list[weakref.ref[DeferredLogits]]" = field(default_factory=list)

    @staticmethod
    def of(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> "_Product":
        if is_autocast(hidden):
            dtype = torch.get_autocast_dtype(hidden.device.type)
            hidden, weight, bias = hidden.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        return _Product(hidden, weight, bias, hidden._version)

    def promise(self) -> "DeferredLogits":
        return DeferredLogits.of(self, self.hidden, self.bias, self.hidden.dtype, self.compute)

    def compute(self) -> Tensor:
        self.check_unchanged()
        with torch.enable_grad(), torch.autocast(self.hidden.device.type, enabled=False):
            self.logits = F.linear(self.hidden, self.weight, self.bias)
        return self.logits

    def check_unchanged(self) -> None:
        if self.hidden._version != self.version:
            raise RuntimeError("keep_logits=False: the head's input was changed in place before its logits were used")


class _Promise(torch.autograd.Function):
    """Gives a promise a place in the graph, for an autograd Function that is handed one as it is."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        ctx.factors = hidden, weight
        shape = (*hidden.shape[:-1], weight.shape[0])
        return Tensor._make_wrapper_subclass(DeferredLogits, shape, dtype=dtype, device=hidden.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.factors
        rows = grad.to(weight.dtype).flatten(0, -2)
        grad_bias = rows.sum(0) if ctx.needs_input_grad[2] else None
        return (rows @ weight).view(hidden.shape), rows.t() @ hidden.flatten(0, -2), grad_bias, None


class DeferredLogits(Tensor):
    """Stands for `hidden @ weight.T + bias`, and holds no storage."""

    _product: _Product
    _hidden: Tensor
    _bias: Tensor | None
    _compute: Callable[[], Tensor]  # repeats the model's own steps, so that views and writes in place stay true
    _computed: Tensor | None

    @staticmethod
    def of(
        product: _Product, hidden: Tensor, bias: Tensor | None, dtype: torch.dtype, compute: Callable[[], Tensor]
    ) -> "DeferredLogits":
        promise: DeferredLogits = _Promise.apply(hidden, product.weight, bias, dtype)
        vars(promise).update(_product=product, _hidden=hidden, _bias=bias, _compute=compute, _computed=None)
        product.promises.append(weakref.ref(promise))
        return promise

    def computed(self, needed_for: str | None) -> Tensor:
        """Computes every promise of the product in turn, before anything can write to one of them."""
        if self._computed is None:
            self._product.needed_for = needed_for
            with torch.enable_grad():
                for reference in self._product.promises:
                    if (promise := reference()) is not None:
                        promise._computed = promise._compute()
            self._product.promises.clear()
        assert self._computed is not None
        return self._computed

    def fused_loss(
        self,
        target: Any,
        weight: Tensor | None = None,
        size_average: Any = None,
        ignore_index: int = -100,
        reduce: Any = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor | None:
        """`F.cross_entropy` of these logits, if they are still only promised."""
        product, hidden = self._product, self._hidden
        is_usual = size_average is reduce is None and has_kernel(hidden, target, weight, reduction, label_smoothing)
        if product.logits is not None or not is_usual or hidden.dim() != 2 or target.shape != hidden.shape[:1]:
            return None
        product.check_unchanged()
        product.gave_loss = True
        loss = wide_loss(hidden, product.weight, target, self._bias, weight, reduction, ignore_index, label_smoothing)
        return loss if is_autocast(hidden) else loss.to(self.dtype)

    def _derived(self, function: Any, args: Any, kwargs: Any) -> "DeferredLogits | None":
        """The promise of `function(self, *args, **kwargs)`, if that can be had by changing the head's input."""
        hidden, bias, dtype, name = self._hidden, self._bias, self.dtype, getattr(function, "__name__", "")
        if name in ("mul", "div", "__truediv__") and not kwargs and type(args[0]) in (int, float):
            hidden, bias = function(hidden, *args), None if bias is None else function(bias, *args)
        elif name == "__getitem__" and _spares_last_axis(args[0], hidden.dim()):
            hidden = hidden[args[0]]
        elif name in ("view", "reshape", "flatten", "contiguous", "float", "to"):
            stays = name == "to" and [*args, *kwargs.values()] == [self.device]
            shaped = torch.empty(self.shape, dtype=dtype, device="meta")
            if name == "to" and not stays and [type(value) for value in (*args, *kwargs.values())] != [torch.dtype]:
                return None
            shaped = shaped if stays else function(shaped, *args, **kwargs)
            widens = name in ("float", "to") and torch.promote_types(dtype, shaped.dtype) == shaped.dtype
            if shaped.dim() < 2 or shaped.shape[-1] != self.shape[-1] or not (shaped.dtype == dtype or widens):
                return None
            hidden, dtype = hidden.reshape(*shaped.shape[:-1], hidden.shape[-1]), shaped.dtype
        else:
            return None
        return DeferredLogits.of(self._product, hidden, bias, dtype, lambda: function(self._computed, *args, **kwargs))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        if isinstance(first, DeferredLogits) and "_product" not in vars(first):  # it is being made
            return torch._C._disabled_torch_function_impl(function, types, args, kwargs)
        if isinstance(first, DeferredLogits) and first._computed is None:
            if function in _DESCRIPTIONS:
                with torch._C.DisableTorchFunctionSubclass():
                    return function(*args, **kwargs)
            if torch.is_grad_enabled() and (derived := first._derived(function, args[1:], kwargs)) is not None:
                return derived
        return _call_computed(function, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _call_computed(function, args, kwargs or {})


_DESCRIPTIONS = (
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "is_cuda", "requires_grad")),
    Tensor.size,
    Tensor.dim,
    Tensor.numel,
)


def _call_computed(function: Any, args: Any, kwargs: Any) -> Any:
    reason = f"it takes `{getattr(function, '__name__', function)}` of its logits"
    args, kwargs = tree_map_only(DeferredLogits, lambda promise: promise.computed(reason), (args, kwargs))
    return function(*args, **kwargs)


def _spares_last_axis(index: Any, dimensions: int) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    if not all(part is ... or isinstance(part, slice) for part in parts):
        return False
    return parts[-1] == slice(None) or (... not in parts and len(parts) < dimensions)
