"""`keep_logits=False`: the head's product is deferred, so that the loss can be fused with it.

The head returns a placeholder. If the model does anything with it but reshape, slice or scale it on the way to the
loss, the logits are computed after all, as they would have been where the head was called. When the model returns,
each placeholder has become None or been computed.
"""

import contextlib
import copy
import dataclasses
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fusedops._torch import is_in_backward, transforms_active, tree_map
from fusedops.ops._plain_tensors import is_plain
from fusedops.patching.calls import torch_linear
from fusedops.patching.placeholder import Placeholder, Product, is_description
from fusedops.policy import outcomes
from fusedops.policy.devices import device_obstacle
from fusedops.policy.guards import beyond_forward, call_obstacle, dtype_obstacle, global_hook_obstacle
from fusedops.policy.tools import wants_stock_code

LEFT_OUT = "returned None for its logits in its last training step"


def find_heads(model: Any) -> list[str]:
    """transformers' models name theirs. In another it is the last linear layer: a wrong guess only fuses nothing."""
    named = {module.get_output_embeddings() for module in model.modules() if hasattr(module, "get_output_embeddings")}
    if paths := [path for path, module in model.named_modules() if path and module in named]:
        return paths
    layers = {path: module for path, module in model.named_modules() if path and isinstance(module, nn.Linear)}
    last = [path for path in layers if "." not in path][-1:] or list(layers)[-1:]
    widest = [max(reversed(layers), key=lambda path: layers[path].out_features)] if layers else []
    return widest if widest and "." not in widest[0] else last


class _Running(threading.local):
    step: "Step | None" = None


running = _Running()


def can_begin(model: nn.Module) -> bool:
    """Whether this call may defer its logits: in training, outside checkpointing, tracers and transforms."""
    if running.step is not None or not (model.training and torch.is_grad_enabled()) or torch.compiler.is_compiling():
        return False
    return not (outcomes.is_checkpointing() or is_in_backward() or transforms_active() or wants_stock_code(True))


def run_step(model: nn.Module, path: str, forward: Callable[[], Any]) -> Any:
    step = Step(model, path)
    try:
        running.step = step
        out = forward()
    finally:
        running.step = None
    out = _without_placeholders(out)
    is_left_out = any(product.gave_loss and not product.is_computed for product in step.products)
    for product in step.products:
        product.settle()
    needed_for = next(filter(None, (product.needed_for for product in step.products)), None)
    obstacle = needed_for or (None if is_left_out else step.obstacle)
    reason = obstacle or ("they went into no cross-entropy loss" if step.products else "its head was not called")
    outcomes.of(model).logits = (
        LEFT_OUT if is_left_out else f"kept its logits in its last training step, because {reason}"
    )
    if obstacle:
        outcomes.warn_once(model, obstacle)
    if any(product.gave_loss for product in step.products):
        outcomes.note_call(model, "linear cross-entropy", None)
    return out


class Step:
    """One call of a model that trains without logits, on one thread."""

    def __init__(self, model: nn.Module, path: str) -> None:
        self.model, self.path = model, path
        self.head: Any = None
        with contextlib.suppress(AttributeError):
            self.head = model.get_submodule(path)
        self.products: list[Product] = []
        self.obstacle: str | None = None

    def intercept(self, function: Any, args: Any, kwargs: Any) -> Tensor | None:
        """Sees each call of torch in the step. Returns a placeholder for the head's product."""
        for product in self.products:
            if not product.is_computed and product.is_affected_by(args) and not is_description(function):
                product.compute_all("it uses its head's weight again")
        if function is not torch_linear or kwargs or self.head is None:
            return None
        x, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
        if weight is not getattr(self.head, "_parameters", {}).get("weight") or not torch.is_grad_enabled():
            return None
        self.obstacle = self._obstacle(x, weight, bias)
        if self.obstacle:
            return None
        self.products.append(Product(self.model, x, args[1], bias))
        return self.products[-1].placeholder()

    def _obstacle(self, x: Tensor, weight: Any, bias: Tensor | None) -> str | None:
        if extra := beyond_forward(self.head):
            return f"`{self.path}` {extra}"
        if outcomes.is_checkpointing() or transforms_active():
            return "its head is checkpointed or transformed"
        if not (is_plain(x) and is_plain(weight) and (bias is None or is_plain(bias))) or x.dim() < 2:
            return "its head's input or weight is not a plain matrix"
        if x.shape[-1:] != weight.shape[1:] or (bias is not None and bias.shape != weight.shape[:1]):
            return "its head's shapes do not fit"
        obstacle = global_hook_obstacle() or call_obstacle(x) or dtype_obstacle(x, weight)
        return obstacle or device_obstacle("cross_entropy", x, x.dtype, patched=True, load=True)


def _without_placeholders(out: Any) -> Any:
    """Level by level, so that whatever holds no placeholder, such as a cache, is returned as it came."""
    if isinstance(out, Placeholder):
        return out.as_result()
    if isinstance(out, (tuple, list, dict)):
        before = list(out.values() if isinstance(out, dict) else out)
        after = {id(item): _without_placeholders(item) for item in before}
        if all(after[id(item)] is item for item in before):
            return out
        root = id(out)  # torch keeps `is_leaf` in a reference cycle, which must not hold a placeholder
        return tree_map(lambda item: after.get(id(item), item), out, is_leaf=lambda item: id(item) != root)
    if dataclasses.is_dataclass(out) and not isinstance(out, type):
        for field in dataclasses.fields(out):
            if isinstance(item := getattr(out, field.name, None), Placeholder):
                out = copy.copy(out)
                object.__setattr__(out, field.name, item.as_result())
    return out
