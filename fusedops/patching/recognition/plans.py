"""A method that was recognised, and runs fused whenever a plan that was made for its class still holds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fusedops.nn._bypass import call_obstacle, hook_obstacle, is_autocast
from fusedops.nn._feedforward_block import FeedForwardBlock
from fusedops.nn._norm_block import NormBlock
from fusedops.nn._size_rules import TOO_SMALL, is_small_inference
from fusedops.nn._tools import wants_stock_code
from fusedops.nn._unfused_calls import note_left_alone, note_unfused
from fusedops.patching.recognition import facts
from fusedops.patching.recognition.confirming import disagreement
from fusedops.patching.recognition.facts import Binding, Fact
from fusedops.patching.recognition.matching import match
from fusedops.patching.recognition.symbols import Run
from fusedops.patching.recognition.tracing import trace

# A setting that changes at every step, such as a scheduled dropout rate, makes a plan each time.
_MOST_PLANS = 32

_Dtypes = tuple[torch.dtype, tuple[str, torch.dtype] | None]  # of the input, and of autocast


@dataclass(frozen=True)
class Plan:
    block: FeedForwardBlock | NormBlock | None
    reason: str | None  # why there is no block, or why it is of no use for these dtypes
    dtypes: _Dtypes | None  # None: any
    facts: tuple[Fact, ...]
    bindings: tuple[Binding, ...]
    reads_outside: bool
    called: tuple[tuple[str, int], ...]
    only_delegates: bool
    linears: int  # how many the trace called

    def values_if_true(self, module: nn.Module, dtypes: _Dtypes) -> list[Any] | None:
        if self.dtypes is not None and self.dtypes != dtypes:
            return None
        if torch.compiler.is_dynamo_compiling():
            # Dynamo guards the facts that it sees us check, and cannot follow a binding.
            return None if self.reads_outside else facts.values_if_true(self.facts, module)
        for read, value in self.bindings:
            if read() is not value:
                return None
        return facts.values_if_true(self.facts, module)

    def hook_obstacle(self, values: list[Any]) -> str | None:
        for path, index in self.called:
            if obstacle := hook_obstacle(path, values[index]):
                return obstacle
        return None


class RecognisedBlock:
    """One for each method of each class, so that the layers of a model share their plans."""

    def __init__(self, method: str) -> None:
        self.method = method
        self.plans: tuple[Plan, ...] = ()
        self.operator: str | None = None  # of the last block that was found

    def resting_plans(self, module: nn.Module) -> list[Plan]:
        """For the module as it is, and then in the other mode if that may differ. torch.compile makes none itself."""
        dtypes = _resting_dtype(module), None
        plans = [self._find(module, dtypes)[0] or self._make(module, dtypes)]
        if any(fact.name == "training" for fact in plans[0].facts):
            plans.append(self._make(module, dtypes, training=not module.training))
        return plans

    def obstacle(self, module: nn.Module) -> str | None:
        dtypes = _resting_dtype(module), None
        plan, values = self._current(module, dtypes)
        if plan is None or plan.block is None or plan.reason:
            return _UNSETTLED if plan is None else plan.reason
        return plan.hook_obstacle(values) or plan.block.obstacle(module)

    def run(self, module: nn.Module, original: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Tensor:
        """Stands in for `original`, the module's own method."""
        if len(args) + len(kwargs) != 1 or (kwargs and not _names_first_argument(module, self.method, kwargs)):
            note_left_alone(module, "it was called with more than its input")
            return original(module, *args, **kwargs)
        (x,) = args or kwargs.values()
        if self.operator and is_small_inference(module, x, self.operator):
            note_left_alone(module, TOO_SMALL)
            return original(module, *args, **kwargs)
        if wants_stock_code(patched=True) or isinstance(x, torch.fx.Proxy):
            return original(module, *args, **kwargs)
        if not (obstacle := call_obstacle(x)):
            autocast = (x.device.type, torch.get_autocast_dtype(x.device.type)) if is_autocast(x) else None
            plan, values = self._current(module, (x.dtype, autocast))
            if plan is None or (plan.block is not None and plan.reason):
                note_left_alone(module, _UNSETTLED if plan is None else str(plan.reason))
                return original(module, *args, **kwargs)
            obstacle = plan.reason or plan.hook_obstacle(values)
            if plan.block is not None and not obstacle:
                return plan.block.run(module, original, x, own_obstacle=self.obstacle)
        out = original(module, *args, **kwargs)
        note_unfused(module, str(obstacle), self.obstacle)
        return out

    def _current(self, module: nn.Module, dtypes: _Dtypes) -> tuple[Plan | None, list[Any]]:
        plan, values = self._find(module, dtypes)
        if plan is not None or torch.compiler.is_compiling():
            return plan, values
        self._make(module, dtypes)
        return self._find(module, dtypes)

    def _find(self, module: nn.Module, dtypes: _Dtypes) -> tuple[Plan | None, list[Any]]:
        for plan in self.plans:
            if (values := plan.values_if_true(module, dtypes)) is not None:
                return plan, values
        return None, []

    def _make(self, module: nn.Module, dtypes: _Dtypes, training: bool | None = None) -> Plan:
        run = Run(*dtypes)
        traced = trace(module, self.method, run, training)
        block = match(traced)
        key = dtypes if run.depends_on_dtypes else None
        for plan in self.plans if training is not None else ():
            if (plan.dtypes, plan.facts) == (key, traced.facts) and all(
                read() is value for read, value in plan.bindings
            ):
                return plan
        if not isinstance(block, str):
            block = disagreement(module, self.method, block, traced, training) or block
        rounding = f"it rounds {run.dtype} to {run.rounds_to}" if run.rounds_to else None
        plan = Plan(
            block=None if isinstance(block, str) else block,
            reason=block if isinstance(block, str) else rounding,
            dtypes=key,
            facts=traced.facts,
            bindings=traced.bindings,
            reads_outside=traced.reads_outside,
            called=tuple(traced.called.items()),
            only_delegates=traced.only_delegates,
            linears=list(traced.layers.values()).count("linear"),
        )
        self.operator = plan.block.operator if plan.block else self.operator
        self.plans = (plan, *self.plans[: _MOST_PLANS - 1])
        return plan


_UNSETTLED = "it has not been traced with its present settings"


def _resting_dtype(module: nn.Module) -> torch.dtype:
    """The likely dtype of its input."""
    dtypes = (parameter.dtype for parameter in module.parameters())
    return next((dtype for dtype in dtypes if dtype.is_floating_point and dtype.itemsize > 1), torch.float32)


def _names_first_argument(module: nn.Module, method: str, kwargs: dict[str, Any]) -> bool:
    return any(name in kwargs for name in getattr(facts.stock_class(type(module)), method).__code__.co_varnames[1:2])
