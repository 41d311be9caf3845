"""Operators written in Python: `fuse` compiles a torch function to a plugin.

tracing, functions/, arrays, scanning   run the function on symbolic tensors, which gives a graph
captured, true_types, checks            keep what Python sees there, and what raises, true to a real call
gradients, saving                       add the backward's graph, and choose what the forward keeps for it
layout, tasks, schedule, memory         cut each graph into loops over blocks, and give those their buffers
statements, kernels, host, plugin       write the C++
libraries, on_cuda                      build it or find it in a wheel, and give a Map or a Scan its CUDA kernels
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fusedops.fusing.compiler import compile_function
from fusedops.fusing.libraries import library_of
from fusedops.fusing.on_cuda import OnCuda
from fusedops.fusing.scanning import scan
from fusedops.meta import OpMeta
from fusedops.meta.describe import describe
from fusedops.runtime.calling.operator import OpFunction

__all__ = ["compile_function", "fuse", "scan"]


def fuse(shapes: str) -> Callable[[Callable[..., Any]], OpFunction]:
    """A decorator that compiles a function of plain torch code into an op, with kernels for itself and its gradients.

    The function is traced once, with symbols for its sizes, so one build serves every size and stride. The op is built
    when it is defined, or taken from the cache. Its C++ is `op.source`. The function's keyword-only parameters that are
    annotated as `float`, `int` or `bool` become the op's attributes.

    Args:
        shapes: declares the tensor parameters and the results, as in `"x: [..., D], weight: [D] -> [..., D]"`. A name
            is a size that is equal wherever it stands, and `...` is any number of dimensions. A dtype may come before
            a shape: `"labels: int64[N]"`.

    Raises:
        DeclarationError: the function uses something that cannot be compiled, or a result contradicts its declared
            shape. The error gives the function's line.
    """
    if not isinstance(shapes, str):
        raise TypeError('fuse takes the shapes first, as in @fusedops.fuse("x: [N, D] -> [N]")')

    def decorate(function: Callable[..., Any]) -> OpFunction:
        compiled = compile_function(shapes, function)
        meta, module = compiled.signature.meta, getattr(function, "__module__", "")
        op: Any = library_of(compiled.library, compiled.source, module)._operators[meta.name]
        uses_largest = any(trace.uses_largest_float for trace in compiled.traces)
        formula = OnCuda(op.meta, WidenedFunction(function, meta, uses_largest), compiled, module)
        op.use_formula(formula)
        op.imported_as = module, getattr(function, "__qualname__", "")
        texts = inspect.getdoc(function), describe(meta), formula.description()
        op.function.__func__.__doc__ = "\n\n".join(filter(None, texts))
        op.function.__func__.source = compiled.source
        return op.function

    return decorate


class WidenedFunction:
    """The function as the kernels compute it: half types are widened first, and the results get their declared dtypes.

    Pickles name this class.
    """

    uses_largest_float = False  # for pickles that lack it

    def __init__(self, function: Callable[..., Any], meta: OpMeta, uses_largest_float: bool = False) -> None:
        self.uses_largest_float = uses_largest_float
        self.function = function
        self.inputs = [(slot.name, slot.shares_dtype) for slot in meta.inputs]
        self.dtypes = [slot.dtype for slot in meta.outputs]

    def __call__(self, /, **arguments: Any) -> Any:
        tensors = [arguments.pop(name) for name, _ in self.inputs]
        shared = [x.dtype for x, (_, shares) in zip(tensors, self.inputs, strict=True) if shares]
        widened = [x.float() if x.dtype in (torch.float16, torch.bfloat16) else x for x in tensors]
        result = self.function(*widened, **arguments)
        results = self.in_declared_dtypes(result if len(self.dtypes) > 1 else [result], shared)
        return tuple(results) if len(results) > 1 else results[0]

    def in_declared_dtypes(self, outputs: Sequence[torch.Tensor], shared: list[torch.dtype]) -> list[torch.Tensor]:
        results = []
        for each, dtype in zip(outputs, self.dtypes, strict=True):
            if dtype is None or dtype == "acc":
                declared = torch.promote_types(shared[0], torch.float32) if dtype else shared[0]
            else:
                declared = getattr(torch, dtype)
            if self.uses_largest_float and declared in (torch.float16, torch.bfloat16):
                plain = each.detach()
                narrowed = each - plain + plain.sign() * torch.finfo(declared).max
                each = torch.where(plain.abs() == torch.finfo(torch.float32).max, narrowed, each)
            results.append(each.to(declared))
        return results
