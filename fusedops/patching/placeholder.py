"""A tensor without storage, which stands for the deferred product of a language model's head."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fusedops._torch import (
    dispatch_state,
    dynamo_frame_hook,
    make_wrapper_subclass,
    tree_leaves,
    tree_map_only,
    version_of,
    without_subclass_functions,
    without_torch_function,
)
from fusedops.ops.cross_entropy.library import has_kernel
from fusedops.ops.cross_entropy.linear import wide_loss
from fusedops.patching.calls import linear_or_torchs
from fusedops.patching.originals import is_torchs
from fusedops.policy.guards import is_autocast
from fusedops.policy.outcomes import is_checkpointing

_DESCRIPTIONS = (
    *(getattr(Tensor, name).__get__ for name in ("shape", "dtype", "device", "ndim", "is_cuda", "requires_grad")),
    *(getattr(Tensor, name) for name in ("size", "dim", "numel", "is_floating_point")),
)


def is_description(function: Any) -> bool:
    return function in _DESCRIPTIONS


class Product:
    """One call of the head. It holds its placeholders weakly, so a step leaves no reference cycle."""

    def __init__(self, model: nn.Module, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.model = model
        dtype = torch.get_autocast_dtype(hidden.device.type) if is_autocast(hidden) else hidden.dtype
        # The model may go on to change the small factors. The weight is too large to copy, and is watched.
        self.hidden, self.weight = hidden.to(dtype, copy=True), weight.to(dtype)
        self.bias = None if bias is None else bias.to(dtype, copy=True)
        self._version, self._as_at_the_call = version_of(self.weight), dispatch_state()
        self.placeholders: list[weakref.ref[Placeholder]] = []
        self.is_computed = self.gave_loss = False
        self.needed_for: str | None = None

    def placeholder(self) -> "Placeholder":
        return Placeholder.of(self, self.hidden, self.bias, self.hidden.dtype, self._logits)

    def is_affected_by(self, args: Any) -> bool:
        return any(value is self.weight for value in args)

    def check_weight(self) -> None:
        if version_of(self.weight) != self._version:
            raise RuntimeError("keep_logits=False: the head's weight was changed in place before its logits were used")

    def compute_all(self, needed_for: str | None) -> None:
        """Computes all live placeholders at once, so that a later write to one cannot change another."""
        alive = [each for reference in self.placeholders if (each := reference()) is not None]
        if self.is_computed or not alive:
            return
        with contextlib.ExitStack() as context:
            context.enter_context(self._as_at_the_call())
            context.enter_context(torch.enable_grad())
            context.enter_context(torch.autocast(self.hidden.device.type, enabled=False))
            if is_checkpointing():  # whose second run would find them computed already
                context.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x))
            for each in alive:
                each._computed = each._compute()
        self.is_computed, self.needed_for = True, needed_for

    def settle(self) -> None:
        """At the end of the step: a placeholder that something still holds turns into the tensor that it stands for."""
        self.compute_all("it stores its logits" if self.gave_loss else None)
        alive = [each for reference in self.placeholders if (each := reference()) is not None]
        self.placeholders.clear()
        for each in alive:
            computed = each.computed(None)
            # If autograd has saved it, it goes on passing every call to the computed tensor.
            with without_torch_function(), contextlib.suppress(RuntimeError):
                torch.utils.swap_tensors(each, computed.view_as(computed))

    def _logits(self) -> Tensor:
        self.check_weight()
        return linear_or_torchs(self.model, self.hidden, self.weight, self.bias)


class _InGraph(torch.autograd.Function):
    """Gives a placeholder a place in the graph, for an autograd Function that is handed one as it is."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(hidden, weight)
        shape = (*hidden.shape[:-1], weight.shape[0])
        return make_wrapper_subclass(Placeholder, shape, dtype=dtype, device=hidden.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight = ctx.saved_tensors
        rows = grad.to(weight.dtype).flatten(0, -2)
        grad_bias = rows.sum(0) if ctx.needs_input_grad[2] else None
        return (rows @ weight).view(hidden.shape), rows.t() @ hidden.flatten(0, -2), grad_bias, None


class Placeholder(Tensor):
    """Stands for `hidden @ weight.T + bias`."""

    _product: Product
    _hidden: Tensor
    _bias: Tensor | None
    _compute: Callable[[], Tensor]  # repeats the model's own steps, so that views and writes in place stay true
    _computed: Tensor | None

    @staticmethod
    def of(product: Product, hidden: Tensor, bias: Any, dtype: torch.dtype, compute: Any) -> "Placeholder":
        made: Placeholder = _InGraph.apply(hidden, product.weight, bias, dtype)
        vars(made).update(_product=product, _hidden=hidden, _bias=bias, _compute=compute, _computed=None)
        product.placeholders.append(weakref.ref(made))
        return made

    def computed(self, needed_for: str | None) -> Tensor:
        self._product.compute_all(needed_for)
        assert self._computed is not None
        return self._computed

    def as_result(self) -> Tensor | None:
        """What the model returns in its place."""
        return None if self._product.gave_loss and not self._product.is_computed else self.computed(None)

    def _loss(
        self,
        target: Any,
        weight: Tensor | None = None,
        size_average: Any = None,
        ignore_index: int = -100,
        reduce: Any = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> Tensor | None:
        """`F.cross_entropy` of these logits, if the fused loss can give it."""
        product, hidden = self._product, self._hidden
        is_usual = size_average is reduce is None and has_kernel(hidden, target, weight, reduction, label_smoothing)
        if not is_usual or hidden.dim() != 2 or target.shape != hidden.shape[:1]:
            return None
        product.check_weight()
        widens = is_autocast(hidden)
        with torch.autocast(hidden.device.type, enabled=False):  # the factors have the dtype of the head's call
            loss = wide_loss(
                hidden, product.weight, target, self._bias, weight, reduction, ignore_index, label_smoothing
            )
        product.gave_loss = True
        return loss if widens else loss.to(self.dtype)

    def _derived(self, function: Any, args: Any, kwargs: Any) -> "Placeholder | None":
        """A placeholder for `function(self, *args, **kwargs)`, if changing the head's input gives the same result."""
        hidden, bias, dtype, name = self._hidden, self._bias, self.dtype, function.__name__
        if name in ("mul", "div", "__truediv__") and not kwargs and len(args) == 1 and type(args[0]) in (int, float):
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
        return Placeholder.of(self._product, hidden, bias, dtype, lambda: function(self._computed, *args, **kwargs))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling() or dynamo_frame_hook():  # Dynamo cannot follow a deferred product
            return torch.compiler.disable(cls._answer)(function, types, args, kwargs)
        return cls._answer(function, types, args, kwargs)

    @staticmethod
    def _answer(function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        kwargs, first = kwargs or {}, args[0] if args else None
        is_deferred = isinstance(first, Placeholder) and vars(first).get("_computed") is None
        if is_deferred and ("_product" not in vars(first) or is_description(function)):  # it may still be being made
            with without_subclass_functions():
                return function(*args, **kwargs)
        if isinstance(first, Placeholder) and is_deferred and is_torchs(function) and torch.is_grad_enabled():
            if is_checkpointing():
                out = None
            elif function.__name__ == "cross_entropy":
                out = first._loss(*args[1:], **kwargs)
            else:
                out = first._derived(function, args[1:], kwargs)
            if out is not None:
                return out
        return _call_computed(function, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _call_computed(function, args, kwargs or {})


def _call_computed(function: Any, args: Any, kwargs: Any) -> Any:
    name = getattr(function, "__name__", function)
    reason = f"it takes `{name}` of its logits"
    asks_for_gradient = name in ("register_hook", "retain_grad", "grad")
    if asks_for_gradient and any(type(x) is Placeholder and x._product.gave_loss for x in tree_leaves((args, kwargs))):
        raise RuntimeError(f"keep_logits=False: `{name}` came after the fused loss, whose graph has no logits")
    args, kwargs = tree_map_only(Placeholder, lambda each: each.computed(reason), (args, kwargs))
    return function(*args, **kwargs)


def _spares_last_axis(index: Any, dimensions: int) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    if not parts or not all(part is ... or isinstance(part, slice) for part in parts):
        return False
    return parts[-1] == slice(None) or (... not in parts and len(parts) < dimensions)
