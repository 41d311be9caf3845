"""How an operator joins the contract suite: tests/ops/<op>/cases.py defines `CASES`, a list of `Case`."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from fusedops.ops._sources import operator_names


@dataclass(frozen=True)
class Mistake:
    """`change` maps valid arguments to the ones to replace. The error's text must match `message`."""

    change: Callable[[dict], dict]
    message: str


@dataclass(frozen=True)
class Case:
    name: str
    # Takes keywords and returns one tensor, which may be a scalar.
    function: Callable
    # The same in unfused torch, as a user would write it, in the dtype of its inputs.
    reference: Callable
    # make(batch=2, length=3, width=8, **options) gives the keywords: float64 CPU tensors from torch's generator, scaled
    # to keep activations near 1, and no dropout. Any size may be 0 or 1. Integers but `target` stay on the CPU.
    make: Callable[..., dict]
    # A few sets of make's options that take different paths.
    variants: Mapping[str, dict]
    # A Hypothesis strategy of make's arguments, across every tile and vector boundary.
    sizes: object
    # The keyword of the main activation, and those of the weights, if there are any.
    data: str
    weights: Sequence[str]
    mistakes: Sequence[Mistake]
    # The folder in tests/golden, and what turns a file's inputs and attributes into keywords.
    golden: str | None = None
    from_golden: Callable[[dict], dict] = field(default=lambda arguments: arguments)
    # The same weight, stored as the transpose of the matrix that it stands for.
    transpose: Callable = field(default=lambda name, weight: weight.mT.contiguous().mT)
    # Whether the weights mean something only once flattened, so that a transposed one has to be copied.
    flat_weights: bool = False
    # Whether a weight of any dtype is taken, as torch's function of the same name takes it.
    mixes_dtypes: bool = False
    # Keywords that turn dropout on.
    dropout: Mapping | None = None
    # Where the derivative jumps, a 16-bit rounding can land on either side, so those gradients are compared by norm.
    has_kink: Callable[[dict], bool] = field(default=lambda arguments: False)
    # Those with kernels. Elsewhere the function is torch's own.
    devices: Sequence[str] = ("cpu", "cuda")

    def arguments(self, device="cpu", dtype=torch.float64, seed=0, **options):
        """Seeded keywords for the function, each floating-point tensor a leaf that requires grad."""
        torch.manual_seed(seed)
        return convert(self.make(**options), device, dtype)

    def seeded(self):
        """The same case, whose function and reference start from one seed."""

        def from_seed(function):
            return lambda **arguments: torch.manual_seed(5) and function(**arguments)

        return replace(self, function=from_seed(self.function), reference=from_seed(self.reference))


def floats(arguments):
    """The floating-point tensors among the arguments."""
    return {name: value for name, value in arguments.items() if torch.is_tensor(value) and value.is_floating_point()}


def convert(arguments, device=None, dtype=None):
    """A copy with fresh leaves."""
    masks = {
        name: value.to(device)
        for name, value in arguments.items()
        if torch.is_tensor(value) and (value.dtype == torch.bool or name == "target")
    }
    leaves = {
        name: value.detach().to(device, dtype, copy=True).requires_grad_() for name, value in floats(arguments).items()
    }
    return arguments | masks | leaves


def all_cases():
    return [case for name in operator_names() for case in importlib.import_module(f"tests.ops.{name}.cases").CASES]
