"""A fused op on CUDA: the Map or Scan that its graph is, or else the function itself, with a warning."""

import functools
import json
import math
import re
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from fusedops.build import BuildError, cuda
from fusedops.fusing.captured import Captured
from fusedops.fusing.compiler import Compiled
from fusedops.fusing.context import Condition
from fusedops.fusing.graph import Node, Source, apply, reachable
from fusedops.fusing.libraries import library_of, prebuilt
from fusedops.fusing.signature import Signature
from fusedops.fusing.sizes import ONE, REST, Axis, Size, axes_of, named, shape_text, whole
from fusedops.fusing.traces import Trace
from fusedops.meta import DeclarationError, OpMeta
from fusedops.runtime.calling.formula import Formula
from fusedops.runtime.calling.operator import OpLibrary
from fusedops.runtime.calling.values import Value, as_result

_MOST_VALUES, _MOST_ATTRIBUTES, _MOST_RESULTS = 16, 12, 8  # of a FUSEDOPS_FUNCTION
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_SIGNS |= {"and": "&&", "or": "||", "xor": "!="}
_SAME_NAME = (
    "abs floor round sqrt exp expm1 log log1p sin cos tanh sigmoid erf normal_cdf normal_pdf pow sloped grafted"
)
_CODE = {op: f"{{0}} {sign} {{1}}" for op, sign in _SIGNS.items()} | {op: op + "({all})" for op in _SAME_NAME.split()}
_CODE |= {"maximum": "max({all})", "minimum": "min({all})", "where": "torch_where({all})", "neg": "-{0}"}
_CODE |= {"detach": "detach({0})", "flat": "detach({0})", "pow_by_number": "pow({all})"}


class _NoMap(Exception):
    """Its text completes "The op has no CUDA kernel, since"."""


class Twin(NamedTuple):
    """The Map or Scan that computes a trace on CUDA.

    After the op's arguments it takes the `sizes`, and its output number `order[i]` is the op's i-th.
    """

    name: str
    spans: dict[str, tuple[int, int, int | None]]  # by size: an input, and the slice of its shape with that product
    sizes: list[str]
    order: list[int]
    conditions: list[Condition]


def twins_of(compiled: Compiled) -> tuple[str, dict[tuple[bool, ...], Twin | str]]:
    """The C++ file, and for each trace's (is_float64, *flags) its twin, or why it has none."""
    names: dict[str, str] = {}
    twins: dict[tuple[bool, ...], Twin | str] = {}
    for trace in compiled.traces:
        key = (trace.is_float64, *trace.flags.values())
        try:
            text, twin = _Writer(compiled.signature, trace).write()
            twins[key] = twin._replace(name=names.setdefault(text, f"{compiled.signature.meta.name}_{len(names)}"))
        except _NoMap as reason:
            twins[key] = str(reason)
    ops = "".join(text.replace("$", name) for text, name in names.items())
    return ops and f"#include <fusedops/detail/fuse/steering.h>\n#include <fusedops/elementwise.h>\n{ops}", twins


class _Writer:
    def __init__(self, signature: Signature, trace: Trace) -> None:
        self.meta, self.trace = signature.meta, trace
        sources = [item for item in reachable(trace.outputs) if isinstance(item, Source)]
        self.states = [source for source in sources if source.recurrence]
        self.loops = {axis for source in trace.inputs for axis in axes_of(whole(source.shape))}
        self.recurrences = {state.recurrence for state in self.states if state.recurrence}
        self.lines: list[str] = []
        self.variables: dict[Node, str] = {}
        spellings = {str(axis.size).lower() for axis in self.loops if _is_a_name(axis.size)}
        written = {axis for source in trace.outputs for axis in axes_of(whole(source.shape))}
        if len(spellings) < len(self.loops | written):
            raise _NoMap("a Map's dimensions are its inputs' names, each used once in a tensor")
        if trace.context.has_float64 and not trace.is_float64:
            raise _NoMap("it mixes float64 with other dtypes")
        if trace.uses_largest_float:
            raise _NoMap("it uses its dtype's largest number")
        if trace.failures:
            raise _NoMap("it raises an error for some values")
        timed = [{*axes_of(whole(each.shape)), each.recurrence.time} for each in self.states if each.recurrence]
        if len(self.recurrences) > 1 or any(axes != self.loops for axes in timed):
            raise _NoMap("a Scan has one loop, and its states have every other size")

    def write(self) -> tuple[str, Twin]:
        """The twin's C++, with `$` for its name, so that equal twins can be found and built once."""
        meta, states = self.meta, [f"state{at}" for at in range(len(self.states))]
        inputs = [_slot(slot.name, slot.dtype, each) for slot, each in zip(meta.inputs, self.trace.inputs, strict=True)]
        results = [self.value(_only_value(state)) for state in self.states]
        outputs, order = [], []
        for slot, source in zip(meta.outputs, self.trace.outputs, strict=True):
            value = _only_value(source)
            if value.source and value.source.ends and value.data[1] == whole(source.shape) == whole(value.source.shape):
                text = f'fusedops::Final("{states[self.states.index(value.source.ends)]}")'
            else:
                text = _slot(slot.name, slot.dtype, source)
                results.append(self.value(_summand(value, self.loops - set(axes_of(whole(source.shape))))))
            outputs += [text] * (text not in outputs)
            order.append(outputs.index(text))
        dtype = None if any(slot.shares_dtype for slot in meta.inputs) else "float32"
        declared = [_slot(name, dtype, state) for name, state in zip(states, self.states, strict=True)]
        ending = ".Map<maths_$>()"
        for recurrence in self.recurrences:
            # A Scan's states start at zero, so one more tells the first step, which reads the initial values.
            states, results = ["started", *states], ["N(1)", *results]
            declared.insert(0, _slot("started", dtype, self.states[0]))
            ending = f".States({{{', '.join(declared)}}}){'.Reversed()' * recurrence.reverse}"
            ending += f'.Scan<maths_$>("{recurrence.time.size}")'

        words = set(re.findall(r"\w+", " ".join(self.lines)))
        spans = {
            size: (at, *_span(source.shape, dim))
            for at, source in enumerate(self.trace.inputs)
            for dim, size in enumerate(source.shape)
            if size != ONE and size not in (named(attr.name) for attr in meta.attrs)
        }
        sizes = [size for size in spans if size.cpp in words]
        attrs = {f"n_{attr.name}": attr.type for attr in meta.attrs} | {size.cpp: "int64_t" for size in sizes}
        values = [*states, *(f"in{at}" for at in range(len(inputs)))]
        if len(values) > _MOST_VALUES or len(attrs) > _MOST_ATTRIBUTES or len(results) > _MOST_RESULTS:
            raise _NoMap("it has more tensors or attributes than a Map takes")
        parameters = [*(f"auto {name}" for name in values), *(f"{kind} {name}" for name, kind in attrs.items())]
        result = f"std::tuple({', '.join(results)})" if len(results) > 1 else results[0]
        body = "".join(f"  {line}\n" for line in ["using N = decltype(in0);", *self.lines, f"return {result};"])
        slots = {"Inputs": inputs, "Outputs": outputs, "Attrs": [f'"{name}: {kind}"' for name, kind in attrs.items()]}
        methods = "".join(f".{method}({{{', '.join(texts)}}})" for method, texts in slots.items())
        text = f"\nFUSEDOPS_FUNCTION(maths_$, {', '.join(parameters)}) {{\n{body}}}\nFUSEDOPS_OP($){methods}{ending};\n"
        by_name, conditions = {str(size): span for size, span in spans.items()}, self.trace.context.conditions
        return text, Twin("", by_name, list(map(str, sizes)), order, list(conditions.values()))

    def value(self, root: Node) -> str:
        for node in reachable([root], lambda each: () if each in self.variables else each.args):
            if node not in self.variables:
                code = self.code(node)
                self.variables[node] = f"v{len(self.variables)}"
                self.lines.append(f"N {self.variables[node]} = {code};")
        return self.variables[root]

    def code(self, node: Node) -> str:
        args = [self.variables[arg] for arg in node.args]
        if node.kind == "int":
            raise _NoMap("it computes with integers")
        if node.op in ("constant", "scalar") and "floor_divide" not in node.data:
            return f"N({node.data})".replace("kInfinity", "HUGE_VAL").replace("kNan", "NAN")
        if source := node.source:
            if node.data[1] != whole(source.shape) or not (source.first or source.role == "input"):
                raise _NoMap("it reads a tensor by parts, twice over, or after a scan")
            if not source.first:
                return f"in{source.slot}"
            return f"where(started, state{self.states.index(source)}, {self.value(_only_value(source.first))})"
        if node.op == "to_float32" and not self.trace.is_float64:
            return args[0]
        if node.op not in _CODE:
            raise _NoMap("it goes on after a reduction" if node.reduced else f"a Map has no `{node.op}`")
        return _CODE[node.op].format(*args, all=", ".join(args))


def _is_a_name(size: Size) -> bool:
    return len(size.terms) == 1 and size == named(size.terms[0][0])


def _slot(name: str, dtype: str | None, source: Source) -> str:
    return json.dumps(f"{name}: {dtype or ''}{shape_text(source.shape)}")


def _span(shape: tuple[Size, ...], dim: int) -> tuple[int, int | None]:
    from_end = dim - len(shape)
    return from_end if REST in shape[:dim] else dim, (from_end + 1 or None) if REST in shape[: dim + 1] else dim + 1


def _only_value(source: Source) -> Node:
    if [write.at for write in source.writes] != [whole(source.shape)]:
        raise _NoMap("it writes a tensor by parts")
    return source.writes[0].value


def _summand(value: Node, over: set[Axis]) -> Node:
    """A Map sums an output over exactly the sizes that it lacks. A factor of the sum, as in a mean, moves in."""
    if not over:
        return value
    if value.op == "sum" and value.reduced == over:
        return value.args[0]
    is_number = [arg.op in ("constant", "scalar") for arg in value.args]
    if value.op == "neg" or (value.op in ("mul", "div") and is_number[1]) or (value.op == "mul" and is_number[0]):
        return apply(
            value.op, *(arg if arg.op in ("constant", "scalar") else _summand(arg, over) for arg in value.args)
        )
    raise _NoMap(
        "it goes on after a reduction" if value.axes != over else "an output lacks a size that it does not sum"
    )


class OnCuda(Formula):
    """The op's formula. The runtime calls it on any device but the CPU, and for derivatives that have no kernel."""

    device_type = "cuda"

    def __init__(self, meta: OpMeta, function: Any, compiled: Compiled, module: str) -> None:
        super().__init__(meta, function)
        self.source, self.twins = twins_of(compiled)
        self._in_declared_dtypes = function.in_declared_dtypes
        self._captured = Captured(function.function, compiled)
        self._ops: dict[str, Any] = {}
        self._unbuilt = "it was defined without a GPU"
        self._has_warned = False
        if self.source and cuda.is_wanted():
            name = f"{compiled.library}_cuda"
            try:
                if not (library := prebuilt(name, module)):
                    cuda.find_home()
                self.attach(library or library_of(name, self.source, module))
            except (BuildError, DeclarationError) as error:  # the CPU's kernels are of use all the same
                self._unbuilt = f"its build failed ({str(error).splitlines()[0]})"

    def description(self) -> str:
        reasons = sorted({twin for twin in self.twins.values() if isinstance(twin, str)})
        if not reasons:
            return "On CUDA it runs as a Map or a Scan."
        return f"On CUDA {'some calls run' if self.source else 'it runs'} the function in eager torch: {reasons[0]}."

    def attach(self, library: OpLibrary) -> None:
        for twin in self.twins.values():
            if isinstance(twin, Twin):
                self._ops[twin.name] = getattr(library, twin.name)
                self._ops[twin.name].set_formula(functools.partial(self._formula_of, twin.order))

    def _formula_of(self, order: list[int], /, **arguments: Any) -> Any:
        """A twin's own formula, for the derivatives that it has no kernel for."""
        names = [*(slot.name for slot in self.meta.inputs), *(f"n_{attr.name}" for attr in self.meta.attrs)]
        self._captured.require_unchanged()
        results = self.outputs([arguments[name] for name in names])
        return as_result([results[order.index(at)] for at in range(max(order) + 1)])

    def outputs_like(self, models: Sequence[Value], values: Sequence[Any]) -> list[Value]:
        self._captured.require_unchanged()
        return super().outputs_like(models, values)

    def stand_in(self, values: Sequence[Any]) -> list[Value]:
        meta, count = self.meta, len(self.meta.inputs)
        tensors = values[:count]
        if tensors[0].device.type != self.device_type or not all(each.numel() for each in tensors):
            return super().stand_in(values)
        shared = [x.dtype for x, slot in zip(tensors, meta.inputs, strict=True) if slot.shares_dtype]
        flags = [value for value, attr in zip(values[count:], meta.attrs, strict=True) if attr.type == "bool"]
        twin = self.twins[(torch.float64 in shared, *flags)]
        if isinstance(twin, str) or not self._ops:
            if not (torch.compiler.is_dynamo_compiling() or self._has_warned):
                self._has_warned = True
                reason = twin if isinstance(twin, str) else self._unbuilt
                warnings.warn(f"{meta.name} has no CUDA kernel, since {reason}. Its function runs there.", stacklevel=2)
            return super().stand_in(values)
        names = {name: math.prod(tensors[at].shape[start:stop]) for name, (at, start, stop) in twin.spans.items()}
        names.update(zip([attr.name for attr in meta.attrs], values[count:], strict=True))
        if not all(condition.holds(names) for condition in twin.conditions):
            return super().stand_in(values)  # which raises the function's own error
        results = self._ops[twin.name](*values, *[names[size] for size in twin.sizes])
        results = results if isinstance(results, tuple) else (results,)
        outputs = [results[at].clone() if at in twin.order[:i] else results[at] for i, at in enumerate(twin.order)]
        return [*self._in_declared_dtypes(outputs, shared), *[None] * (len(meta.outputs) - len(outputs))]
