"""The host function of a pass: it reads the sizes, declares the outputs, and calls the kernel of the call's trace."""

import json
from dataclasses import dataclass
from typing import NamedTuple

from fusedops.fusing.signature import Signature
from fusedops.fusing.sizes import REST, Size, fixed, named, shape_text
from fusedops.fusing.text import Lines
from fusedops.fusing.traces import Trace

_SCALAR_TYPES = {
    "bool": "Bool",
    "uint8": "Byte",
    "int8": "Char",
    "int16": "Short",
    "int32": "Int",
    "int64": "Long",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "float32": "Float",
    "float64": "Double",
}


class Declared(NamedTuple):
    name: str
    dtype: str | None
    shape: tuple[Size, ...]

    @property
    def text(self) -> str:
        return f"{self.name}: {self.dtype or ''}{shape_text(self.shape)}"


@dataclass
class Host:
    """With `is_wide`, a float32 call computes in float64 too, since some of its tensors are."""

    lines: Lines
    signature: Signature
    traces: list[Trace]
    is_wide: bool

    def write(self, name: str, bodies: list[list[str]], input_count: int, outputs: list[Declared]) -> None:
        """`bodies` has one kernel for each trace."""
        lines, meta = self.lines, self.signature.meta
        sizes = _size_lines(self.signature)
        attributes = [f"{attr.type} n_{attr.name}" for attr in meta.attrs]
        parameters = ", ".join(["Call& call", *(f"int64_t {size}" for size in sizes), *attributes])
        kernels: dict[tuple[str, ...], str] = {}
        for body in map(tuple, bodies):
            if body not in kernels:
                kernels[body] = f"{name}{len(kernels)}"
                lines.add("template <typename T>")
                with lines.block(f"void {kernels[body]}({parameters})"):
                    lines.add(*body)
                lines.add("")

        tensors = [f"in{at}" for at in range(input_count)]
        parameters = ", ".join([*(f"const Tensor& {each}" for each in tensors), *attributes, "Needs needs"])
        result = "Tensor" if len(outputs) == 1 else f"std::tuple<{', '.join(['Tensor'] * len(outputs))}>"
        lines.add("FUSEDOPS_BEGIN_WRAPPER")
        with lines.block(f"{result} {name}({parameters})"):
            self._read_inputs(sizes)
            lines.add(f"Call call({{{', '.join(tensors)}}}, needs);")
            for each in outputs:
                dtype = f"ScalarType::{_SCALAR_TYPES[each.dtype]}" if each.dtype in _SCALAR_TYPES else each.dtype
                lines.add(f"call.declare_output({_shape_cpp(each.shape)}, {dtype or 'shared'});")
            arguments = ", ".join(["call", *sizes, *(f"n_{attr.name}" for attr in meta.attrs)])
            for trace, kernel in zip(self.traces, bodies, strict=True):
                self._call(trace, kernels[tuple(kernel)], arguments)
            if name == "forward" and any(trace.uses_largest_float for trace in self.traces):
                lines.add(f"call.narrow_largest_floats<{'double' if self.is_wide else 'float'}>();")
            results = ", ".join(f"call.result({at})" for at in range(len(outputs)))
            lines.add(f"return {results};" if len(outputs) == 1 else f"return {{{results}}};")
        lines.add("FUSEDOPS_END_WRAPPER", "")

    def _read_inputs(self, sizes: dict[str, str]) -> None:
        lines, meta = self.lines, self.signature.meta
        shapes = [self.signature.shapes[slot.name] for slot in meta.inputs]
        for at, shape in [(at, shape) for at, shape in enumerate(shapes) if REST in shape][:1]:
            before = shape.index(REST)
            lines.add(f"const Shape rest = rest_of(in{at}, {before}, {len(shape) - before - 1});")
        lines.add(*(f"const int64_t {size} = {text};" for size, text in sizes.items()))
        for at, shape in enumerate(shapes):  # the wrapper does not solve every sum of two names
            for dim in (dim for dim, size in enumerate(shape) if len(size.terms) > 1):
                message = json.dumps(f"{meta.name}: `{meta.inputs[at].name}` must have shape {shape_text(shape)}")
                lines.add(f"require({_dimension(at, shape, dim)} == {shape[dim].cpp}, {message});")
        for at in [at for at, slot in enumerate(meta.inputs) if slot.shares_dtype][:1]:
            lines.add(f'const ScalarType shared = floating(in{at}, "{meta.name}");')
            lines.add("const ScalarType acc = shared == ScalarType::Double ? shared : ScalarType::Float;")

    def _call(self, trace: Trace, kernel: str, arguments: str) -> None:
        tests = [f"{'' if value else '!'}n_{flag}" for flag, value in trace.flags.items()]
        if any(slot.shares_dtype for slot in self.signature.meta.inputs):
            tests.append(f"acc == ScalarType::{'Double' if trace.is_float64 else 'Float'}")
        call = f"{kernel}<{'double' if trace.is_float64 or self.is_wide else 'float'}>({arguments});"
        self.lines.add(f"if ({' && '.join(tests)}) {call}" if tests else call)


def _size_lines(signature: Signature) -> dict[str, str]:
    """Each size's variable, and its value."""
    meta = signature.meta
    sizes = {REST.cpp: "volume(rest)"} if any(REST in shape for shape in signature.shapes.values()) else {}
    for name, slot, dim in signature.solutions:
        shape = signature.shapes[slot.name]
        factor = dict(shape[dim].terms)[name]
        text, others = _dimension(meta.inputs.index(slot), shape, dim), shape[dim] - named(name).times(factor)
        text = text if others == fixed(0) else f"({text} - {others.cpp})"
        sizes[named(name).cpp] = text if factor == 1 else f"{text} / {factor}"
    return sizes


def _dimension(tensor: int, shape: tuple[Size, ...], dim: int) -> str:
    return f"in{tensor}.size({f'in{tensor}.dim() - {len(shape) - dim}' if REST in shape[:dim] else dim})"


def _shape_cpp(shape: tuple[Size, ...]) -> str:
    def listed(sizes: tuple[Size, ...]) -> str:
        return "Shape{" + ", ".join(size.cpp for size in sizes) + "}"

    if REST not in shape:
        return listed(shape)
    return f"around({listed(shape[: shape.index(REST)])}, rest, {listed(shape[shape.index(REST) + 1 :])})"
