"""A block is a method that a fused operator replaces, for as long as a proof shows that both compute the same."""

import contextlib
import inspect
import itertools
import types
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fusedops.patching.facts import Facts
from fusedops.patching.patterns import feedforward, norm
from fusedops.patching.patterns.algebra import Unrecognised
from fusedops.patching.reading import Reading, is_linear_layer
from fusedops.patching.recording import Dtypes, Recording, record
from fusedops.policy.devices import device_obstacle
from fusedops.policy.guards import (
    NOT_INFERENCE,
    call_obstacle,
    global_hook_obstacle,
    holding_obstacle,
    is_autocast,
    is_frozen,
)
from fusedops.policy.limits import TOO_SMALL, is_small_inference

# A setting that changes at every step, such as a scheduled dropout rate, makes a proof each time.
_MOST_PROOFS = 8

_OTHER_ARGUMENTS = "it was called with more than its input"
_PERMUTED = "its input's axes are permuted in memory, and the result must have the stock code's strides"
_NOT_RECORDED = "it had not been called with its present settings when it was compiled"
UNREMARKABLE = (TOO_SMALL, _OTHER_ARGUMENTS, _PERMUTED, _NOT_RECORDED, NOT_INFERENCE)  # these get no warning


@dataclass(frozen=True)
class Proof:
    """The pattern that a method matches, or else the `refusal` that says why none. It is valid while `facts` hold."""

    facts: Facts
    pattern: feedforward.FeedForward | norm.RMSNorm | None
    refusal: str | None
    dtypes: tuple[Any, ...] | None = None  # the `Dtypes` of the calls for which it holds, or None for all
    tensor_dtypes: tuple[tuple[int, torch.dtype], ...] = ()
    resembles_block: bool = False

    def values_if_true(self, module: nn.Module, dtypes: Dtypes) -> list[Any] | None:
        if self.dtypes is not None and self.dtypes != dtypes:
            return None
        values = self.facts.values_if_true(module)
        for index, dtype in () if values is None else self.tensor_dtypes:
            if values is not None and values[index].dtype != dtype:
                return None
        return values


def prove(module: nn.Module, method: str, dtypes: Dtypes) -> Proof:
    reading = Reading(module, method)
    name, values = type(module).__name__, reading.values
    is_norm = "RMSNorm" in name and method == "forward" and not isinstance(module, nn.RMSNorm)
    resembles = is_norm or (
        "Attention" not in name and not is_linear_layer(module) and _resemble_feedforward(reading.linear_layers)
    )
    if refusal := reading.refusal or global_hook_obstacle():  # a recording would run those hooks
        return Proof(reading.facts, None, refusal, resembles_block=resembles)
    tensors = {index: value for index, value in enumerate(values) if isinstance(value, Tensor)}
    # The input is as wide as one of the weights.
    widths = list(dict.fromkeys(size for tensor in tensors.values() for size in tensor.shape[::-1])) or [2]
    pattern, refusals, depends_on_dtypes = None, [], False
    for width in widths:
        recording = Recording(dtypes, width)
        try:
            record(getattr(type(module), method), values, recording)
            pattern = (feedforward if recording.layers else norm).match(recording, values)
        except Unrecognised as error:
            refusals.append((recording.layers, str(error)))
        depends_on_dtypes = recording.depends_on_dtypes or (depends_on_dtypes and pattern is None)
        if pattern is not None:
            break
    refusal = None if pattern else max(refusals, key=lambda each: each[0])[1]
    if not depends_on_dtypes:
        return Proof(reading.facts, pattern, refusal, resembles_block=resembles)
    tensor_dtypes = tuple((index, tensor.dtype) for index, tensor in tensors.items())
    return Proof(reading.facts, pattern, refusal, tuple(dtypes), tensor_dtypes, resembles)


def _resemble_feedforward(layers: set[Any]) -> bool:
    """A guess from the widths. A refused method that looks like a feed-forward is reported, and tried again later."""
    widths = [
        [vars(x).get(a) or vars(x).get(b, 0) for a, b in (("in_features", "nx"), ("out_features", "nf"))]
        for x in layers
    ]
    pairs = itertools.permutations(widths, 2)
    return len(layers) <= 3 and any(a[0] == b[1] != b[0] and a[1] in (b[0], 2 * b[0]) for a, b in pairs)


def unary_methods(cls: type) -> Iterator[str]:
    """`forward`, and the helpers written beside it, where they can be called with one input."""
    beside = (base for base in cls.__mro__ if "forward" in vars(base) and base not in (nn.Module, nn.Sequential))
    for name in dict.fromkeys(["forward", *(name for base in beside for name in vars(base))]):
        function = inspect.getattr_static(cls, name)
        if type(function) is types.FunctionType and (name == "forward" or not hasattr(nn.Module, name)):
            required = function.__code__.co_argcount - len(function.__defaults__ or ())
            if function.__code__.co_argcount >= 2 >= required and not name.startswith("__"):
                yield name


class ProvedBlock:
    """One method of one module, with the proofs that have been made for it, newest first."""

    hides_calls = True  # the torch calls that `run` makes may bypass our function mode

    def __init__(self, method: str, proofs: tuple[Proof, ...] = ()) -> None:
        self.method, self.proofs = method, proofs
        self.operator = ""  # of the last pattern that it was found to be
        self.recent: tuple[Proof, ...] = ()  # its proof, which is tried first

    @property
    def gains_when_small(self) -> bool:
        return self.operator.endswith("feedforward")

    def __reduce__(self) -> tuple[Any, ...]:
        return ProvedBlock, (self.method,)

    def __deepcopy__(self, memo: Any) -> "ProvedBlock":
        return ProvedBlock(self.method, self.proofs)

    def prepare(self, module: nn.Module) -> Proof | None:
        """Proves the method before any call, for both training and eval, since no proof can be made under Dynamo."""
        dtypes, before = _resting_dtypes(module), self.proofs
        proof, values = self._proof(module, dtypes)
        if self.proofs is not before and any(fact.name == "training" for fact in self.proofs[0].facts.own):
            with _in_other_mode(values):
                self._proof(module, dtypes)
        return proof

    def obstacle(self, module: nn.Module) -> str | None:
        """Why the block cannot run fused whatever its input, or None."""
        proof, values = self._proof(module, _resting_dtypes(module))
        if proof is None or proof.pattern is None:
            return _NOT_RECORDED if proof is None else proof.refusal
        weights = [values[index] for index in proof.pattern.tensors]
        if obstacle := holding_obstacle(weights, in_call=False) or global_hook_obstacle():
            return obstacle
        weight = weights[0] if weights else torch.empty(0)
        return device_obstacle(proof.pattern.operator, weight, weight.dtype, patched=True, load=False)

    def judge(self, module: nn.Module, args: Any, kwargs: Any, found: list[Any]) -> Proof | str:
        """A proof for this call, whose values go into `found`, or else why the method must run."""
        if len(args) + len(kwargs) != 1 or (kwargs and _input_name(module, self.method) not in kwargs):
            return _OTHER_ARGUMENTS
        (x,) = args or kwargs.values()
        if is_small_inference(x, self.operator or "feedforward"):
            return TOO_SMALL
        if obstacle := call_obstacle(x) or global_hook_obstacle():
            return obstacle
        if x.is_nested or x.dim() == 0 or not (x.is_contiguous() or _is_in_order(x)):
            return _PERMUTED
        autocast = (torch.get_autocast_dtype(x.device.type), not x.is_cpu) if is_autocast(x) else (None, False)
        proof, values = self._proof(module, (x.dtype, *autocast))
        if proof is None or proof.pattern is None:
            return _NOT_RECORDED if proof is None else str(proof.refusal)
        pattern = proof.pattern
        weights = [values[index] for index in pattern.tensors]
        if obstacle := holding_obstacle(weights, in_call=True) or pattern.obstacle(values, x):
            return obstacle
        for weight in weights:
            if not (x.is_cpu and weight.is_cpu) and weight.device != x.device:
                return "its input is not on its weights' device"
        found += values
        operator = "packed" if weights and is_frozen(weights[0]) else pattern.operator
        return device_obstacle(operator, x, x.dtype, patched=True, load=True) or proof

    def run(self, module: nn.Module, proof: Any, args: Any, kwargs: Any, found: list[Any]) -> Any:
        (x,) = args or kwargs.values()
        return proof.pattern.run(found or proof.facts.values(module), x)

    def is_worth_a_warning(self, obstacle: str) -> bool:
        return bool(self.operator) and obstacle not in UNREMARKABLE

    def _proof(self, module: nn.Module, dtypes: Any) -> tuple[Proof | None, list[Any]]:
        is_eager = not is_dynamo_compiling()  # a graph must not depend on which proof held last
        for proof in self.recent + self.proofs if is_eager else self.proofs:
            if (values := proof.values_if_true(module, dtypes)) is not None:
                break
        else:
            if torch.compiler.is_compiling():
                return None, []
            proof = prove(module, self.method, Dtypes(*dtypes))
            values = proof.facts.values(module)
            if not global_hook_obstacle():
                self.proofs = (proof, *self.proofs[: _MOST_PROOFS - 1])
        if is_eager and proof.pattern is not None:
            self.operator, self.recent = proof.pattern.operator, (proof,)
        return proof, values


def _is_in_order(x: Tensor) -> bool:
    """Whether the strides decrease, as in a slice of a contiguous tensor. torch's results are then contiguous."""
    strides = [stride for size, stride in zip(x.shape, x.stride(), strict=True) if size > 1]
    return all(outer > inner for outer, inner in itertools.pairwise([*strides, 0]))


def _input_name(module: nn.Module, method: str) -> str:
    return str(getattr(type(module), method).__code__.co_varnames[1])


def _resting_dtypes(module: nn.Module) -> Dtypes:
    """A guess for use outside a call: an input in the parameters' dtype, and no autocast."""
    dtypes = (parameter.dtype for parameter in module.parameters())
    return Dtypes(
        next((each for each in dtypes if each.is_floating_point and each.itemsize > 1), torch.float32), None, False
    )


@contextlib.contextmanager
def _in_other_mode(values: list[Any]) -> Iterator[None]:
    modes = {value: value.training for value in values if isinstance(value, nn.Module)}
    training = not values[0].training
    try:
        for module in modes:
            vars(module)["training"] = training
        yield
    finally:
        for module, mode in modes.items():
            vars(module)["training"] = mode
