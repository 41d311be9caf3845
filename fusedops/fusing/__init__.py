"""Operators written in Python: `fuse` compiles a torch function to a plugin.

tracing, functions/, arrays, scanning   run the function on symbolic tensors, which gives a graph
gradients, saving                       add the backward's graph, and choose what the forward keeps for it
layout, tasks, schedule, memory         cut each graph into loops over blocks, and give those their buffers
statements, kernels, plugin             write the C++
"""

from collections.abc import Callable
from typing import Any

import torch

from fusedops.fusing.compiler import compile_function
from fusedops.fusing.scanning import scan
from fusedops.loading import load_inline
from fusedops.meta import OpMeta
from fusedops.runtime.calling.operator import OpFunction

__all__ = ["compile_function", "fuse", "scan"]

# The loops are unrolled and vectorised already, and -O3 would only take longer.
FLAGS = ("-O2",)


def fuse(shapes: str) -> Callable[[Callable[..., Any]], OpFunction]:
    """Compile a function of plain torch code into an op with fused kernels for itself and its gradients.

    `shapes` declares the tensors, as in "x: [..., D], weight: [D] -> [..., D]". Keyword-only parameters that are
    annotated as float, int or bool become attributes. The op is built at once, or taken from the cache, and its C++ is
    `op.source`. Raises DeclarationError, with the function's line, for whatever cannot be compiled.
    """
    if not isinstance(shapes, str):
        raise TypeError('fuse takes the shapes first, as in @fusedops.fuse("x: [N, D] -> [N]")')

    def decorate(function: Callable[..., Any]) -> OpFunction:
        compiled = compile_function(shapes, function)
        meta = compiled.signature.meta
        op: Any = load_inline(compiled.library, compiled.source, extra_cflags=FLAGS)._operators[meta.name]
        op.set_formula(WidenedFunction(function, meta))
        op.imported_as = getattr(function, "__module__", ""), getattr(function, "__qualname__", "")
        op.function.__func__.source = compiled.source
        return op.function

    return decorate


class WidenedFunction:
    """The function as the kernels compute it: half types are widened first, and the results get their declared dtypes.

    Pickles name this class.
    """

    def __init__(self, function: Callable[..., Any], meta: OpMeta) -> None:
        self.function = function
        self.inputs = [(slot.name, slot.shares_dtype) for slot in meta.inputs]
        self.dtypes = [slot.dtype for slot in meta.outputs]

    def __call__(self, /, **arguments: Any) -> Any:
        tensors = [arguments.pop(name) for name, _ in self.inputs]
        shared = [x.dtype for x, (_, shares) in zip(tensors, self.inputs, strict=True) if shares]
        widened = [x.float() if x.dtype in (torch.float16, torch.bfloat16) else x for x in tensors]
        result = self.function(*widened, **arguments)
        results = []
        for each, dtype in zip(result if len(self.dtypes) > 1 else [result], self.dtypes, strict=True):
            if dtype is None or dtype == "acc":
                results.append(each.to(torch.promote_types(shared[0], torch.float32) if dtype else shared[0]))
            else:
                results.append(each.to(getattr(torch, dtype)))
        return tuple(results) if len(results) > 1 else results[0]
