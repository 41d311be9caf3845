"""Blocks that a user has taught `patch`."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fusedops.build import BuildError
from fusedops.nn._bypass import STOCK_CLASS, global_hook_obstacle, hook_obstacle, unusual_tensor, unusual_weight
from fusedops.nn._device_rules import device_obstacle
from fusedops.nn._tools import tool_obstacle, wants_stock_code
from fusedops.nn._unfused_calls import forget_unfused, note_unfused
from fusedops.ops._proof import ProofError
from fusedops.patching import trials

_UNTRIED = "it has not been tried with its present children and settings"


@dataclass
class RegisteredBlock:
    fused: Callable[..., Any]
    example: Callable[[Any], Sequence[Any]]
    verdicts: dict[Any, str | None] = field(default_factory=dict)
    # In order, for each child, as eager calls found them: torch 2.11's Dynamo cannot list a module's attributes.
    setting_names: dict[str, dict[str, None]] = field(default_factory=dict)
    failure: str | None = None  # of a build, which is tried once

    def obstacle(self, module: nn.Module, in_call: bool = False) -> str | None:
        for path, child in module.named_modules():
            if path and (obstacle := hook_obstacle(path, child)):
                return obstacle
        for path, weight in module.named_parameters():
            if kind := unusual_weight(weight, in_call):
                return f"`{path}` is {kind}"
        first = next(module.parameters(), None)
        if first is not None and (obstacle := device_obstacle(None, first, first.dtype, patched=True, load=False)):
            return obstacle
        return self.failure or global_hook_obstacle() or self._verdict(module)

    def run(self, module: nn.Module, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if wants_stock_code(patched=True):
            return original(module, *args, **kwargs)
        if not (obstacle := self.obstacle(module, in_call=True) or _arguments_obstacle((args, kwargs))):
            try:
                out = self.fused(module, *args, **kwargs)
            except (BuildError, ProofError) as error:
                self.failure = f"the kernels cannot run: {str(error).splitlines()[0]}"
                out = NotImplemented
            if out is not NotImplemented:
                forget_unfused(module)
                return out
        out = original(module, *args, **kwargs)
        note_unfused(module, obstacle or self.failure or "its registered function declined the call", self.obstacle)
        return out

    def _verdict(self, module: nn.Module) -> str | None:
        key = self._structure(module)
        if key not in self.verdicts:
            if torch.compiler.is_compiling():
                return _UNTRIED
            runs = (functools.partial(self._try, module, training) for training in (True, False))
            self.verdicts[key] = next(filter(None, map(trials.in_isolation, runs)), None)
        return self.verdicts[key]

    def _try(self, module: nn.Module, training: bool) -> str | None:
        """On the module's own device, so that no other's kernels are built for it."""
        devices = [weight.device for weight in module.parameters() if not weight.is_meta]
        draw = trials.Draw(torch.float64, devices[0] if devices else "cpu")
        copy = trials.replica(module, draw, training=training)

        def redrawn(x: Tensor) -> Tensor:
            return draw(*x.shape) if x.is_floating_point() else x.to(draw.device)

        def fused(*inputs: Any) -> Any:
            if (out := self.fused(copy, *inputs)) is NotImplemented:
                raise ValueError("the registered function declined its own example")
            return out

        inputs = tree_map_only(Tensor, redrawn, tuple(self.example(copy)))
        return trials.disagreement(copy.forward, fused, inputs, draw.parameters)

    def _structure(self, module: nn.Module) -> str:
        """Text, which torch.compile can build and look up. An adapter on a child changes it, and fails a new trial."""
        parts = []
        for path, child in module.named_modules():
            cls = getattr(type(child), STOCK_CLASS, type(child))
            place = f"{path} {cls.__module__}.{cls.__name__}"
            if not torch.compiler.is_compiling():
                self.setting_names.setdefault(place, {}).update(dict.fromkeys(dict(trials.settings(child))))
            values = [(name, getattr(child, name, None)) for name in self.setting_names.get(place, ())]
            parts += [place, *(f"{name}={value}" for name, value in values if type(value) in (bool, int, float, str))]
        return " ".join(parts)


def _arguments_obstacle(arguments: Any) -> str | None:
    for x in tree_leaves(arguments):
        is_tensor = isinstance(x, torch.fx.Proxy) or (
            isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())
        )
        if is_tensor and (kind := unusual_tensor(x)):
            return f"an argument is {kind}"
    return tool_obstacle()


REGISTERED: dict[type, RegisteredBlock] = {}


def register_block(cls: type[nn.Module], fused: Callable[..., Any], *, example: Callable[[Any], Sequence[Any]]) -> None:
    """Teaches `patch` to run `fused(module, *args, **kwargs)` in place of the `forward` of `cls`.

    `patch` first compares the two, results and gradients, on a copy of the module with random float64 weights. It
    guards each call as it does for any block.

    Args:
        cls: subclasses that keep its `forward` are included. Registering it again replaces the function.
        fused: may return `NotImplemented`, to leave a call to the original code.
        example: takes a module, and returns small positional arguments for it. Floating-point tensors among them give
            only their shapes.
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise TypeError(f"register_block: cls must be a subclass of torch.nn.Module, got {cls!r}")
    for name, function in (("fused", fused), ("example", example)):
        if not callable(function):
            raise TypeError(f"register_block: {name} must be callable, got {type(function).__name__}")
    block = REGISTERED.setdefault(getattr(cls, STOCK_CLASS, cls), RegisteredBlock(fused, example))
    block.fused, block.example, block.verdicts, block.failure = fused, example, {}, None


def registered_block(cls: Any) -> RegisteredBlock | None:
    return next((REGISTERED[base] for base in cls.__mro__ if base in REGISTERED and base.forward is cls.forward), None)
