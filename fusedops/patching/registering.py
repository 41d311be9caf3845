"""Blocks that `patch` has been taught: by a user, or by `evoformer.py`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fusedops._torch import tree_leaves
from fusedops.build import BuildError
from fusedops.ops._proof import ProofError
from fusedops.patching import trials
from fusedops.patching.facts import Facts
from fusedops.patching.reading import Reading
from fusedops.policy.devices import device_obstacle
from fusedops.policy.guards import global_hook_obstacle, unusual_tensor, unusual_weight
from fusedops.policy.outcomes import Declined
from fusedops.policy.tools import tool_obstacle

# A class whose code or settings change at every call would otherwise be tried at every call.
_MOST_TRIALS = 64
_UNTRIED = "it has not been tried with its present children and settings"


@dataclass
class Registration:
    fused: Callable[..., Any]
    example: Callable[[Any], Sequence[Any]]
    verdicts: tuple[tuple[Facts, str, str | None], ...] = ()  # for each type of device
    failure: str | None = None  # of a build, which is tried once

    def verdict(self, module: nn.Module, device: str) -> str | None:
        for facts, tried_on, verdict in self.verdicts:
            if tried_on == device and facts.values_if_true(module) is not None:
                return verdict
        if torch.compiler.is_compiling() or len(self.verdicts) >= _MOST_TRIALS:
            return _UNTRIED
        reading = Reading(module, "forward", strict=False)
        verdict = reading.refusal or trials.disagreement(module, self.fused, self.example)
        self.verdicts = ((reading.facts, device, verdict), *self.verdicts)
        return verdict


_registered: dict[type, Registration] = {}


def register_block(cls: type[nn.Module], fused: Callable[..., Any], *, example: Callable[[Any], Sequence[Any]]) -> None:
    """Teaches `patch` to run `fused(module, *args, **kwargs)` in place of the `forward` of `cls`.

    `patch` first compares the two, results and gradients, on a copy of the module with random float64 weights. They
    must agree to 1e-9 of their size, or to 1e-5 if the code rounds to float32, or else the block is reported as
    skipped. This trial is repeated after any change of the module's code, children or settings. Beyond it `fused` is
    trusted: it must have the side effects and the strides that `forward` has.

    Register a class before you patch a model, or load a pickle of a patched one.

    Args:
        cls: subclasses that keep its `forward` are included. Registering it again replaces the function.
        fused: may return `NotImplemented`, to leave a call to the original code.
        example: takes a module, and returns small positional arguments for the trial. Floating-point tensors among them
            give only their shapes.
    """
    if not (isinstance(cls, type) and issubclass(cls, nn.Module)):
        raise TypeError(f"register_block: cls must be a subclass of torch.nn.Module, got {cls!r}")
    for name, function in (("fused", fused), ("example", example)):
        if not callable(function):
            raise TypeError(f"register_block: {name} must be callable, got {type(function).__name__}")
    _registered[cls] = Registration(fused, example)


def registration_of(cls: Any) -> Registration | None:
    for base in cls.__mro__:
        if base in _registered and base.forward is cls.forward:
            return _registered[base]
    return None


class RegisteredBlock:
    """The `forward` of a module whose class is registered. It has the methods of a `ProvedBlock`."""

    gains_when_small = True
    hides_calls = False  # the user's function may call a tensor subclass, or a function that a scope answers

    def prepare(self, module: nn.Module) -> None:
        self.obstacle(module)

    def obstacle(self, module: nn.Module, in_call: bool = False) -> str | None:
        registration = registration_of(type(module))
        if registration is None:
            return "its class is not registered, or overrides the registered `forward`"
        device = "cpu"
        for path, weight in module.named_parameters():
            device = "cuda" if weight.is_cuda else device
            if kind := unusual_weight(weight, in_call):
                return f"`{path}` is {kind}"
            if obstacle := device_obstacle(None, weight, weight.dtype, patched=True, load=False):
                return obstacle
        return registration.failure or global_hook_obstacle() or registration.verdict(module, device)

    def judge(self, module: nn.Module, args: Any, kwargs: Any, found: list[Any]) -> Any:
        for x in tree_leaves((args, kwargs)):
            is_float = isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())
            if (is_float or isinstance(x, torch.fx.Proxy)) and (kind := unusual_tensor(x)):
                return f"an argument is {kind}"
        return tool_obstacle() or self.obstacle(module, in_call=True) or registration_of(type(module))

    def run(self, module: nn.Module, registration: Any, args: Any, kwargs: Any, found: list[Any]) -> Any:
        try:
            out = registration.fused(module, *args, **kwargs)
        except (BuildError, ProofError) as error:
            registration.failure = f"the kernels cannot run: {str(error).splitlines()[0]}"
            return Declined(registration.failure)
        return Declined("its registered function declined the call") if out is NotImplemented else out

    def is_worth_a_warning(self, obstacle: str) -> bool:
        return True
