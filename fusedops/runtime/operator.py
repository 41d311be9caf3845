"""An operator as its user calls it."""

import secrets
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

import torch

from fusedops.meta import OpMeta
from fusedops.meta.describe import describe
from fusedops.runtime import schema
from fusedops.runtime.arguments import Binder
from fusedops.runtime.inplace import call_in_place
from fusedops.runtime.kernel_op import KernelOp
from fusedops.runtime.rule import Rule
from fusedops.runtime.torch_private import OpOverload
from fusedops.runtime.values import Value, as_result

F = TypeVar("F", bound=Callable[..., Any])


class Op(Protocol):
    """A plain function, so that help() shows its signature and Dynamo traces it, with three attributes."""

    meta: OpMeta

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def set_grad(self, rule: F) -> F: ...

    def set_infer(self, function: F) -> F: ...


class Operator:
    """`version` goes into traced graphs, so that torch.compile's caches cannot serve an edited op's old backward."""

    def __init__(self, library_name: str, kernel: KernelOp, version: str, *, fixed_version: bool = False) -> None:
        meta = self.meta = kernel.meta
        self.kernel = kernel
        self.binder = Binder(meta)
        self.version = version
        self.public_op: OpOverload | None = None  # None once a later load has taken the name
        self._fixed_version = fixed_version
        self._visible = [index for index, slot in enumerate(meta.outputs) if not slot.saved]
        self._needs = sum(1 << index for index in self._visible)
        self._public_outputs = schema.public_outputs(meta)
        self._written = {
            index: meta.mirrored_input(slot) or 0
            for index, slot in enumerate(meta.outputs)
            if slot not in meta.returned_outputs
        }
        self._optional_lists = [index for index, slot in enumerate(meta.outputs) if slot.optional and slot.is_list]
        # Such an op's arguments and results need no rearranging.
        self._is_plain = not (kernel.has_lists or kernel.mutating) and len(self._visible) == len(meta.outputs)
        self.function = self._make_function(library_name)

    def set_grad(self, rule: F) -> F:
        """Give the op a backward written in torch ops, with its parameters wired by name. Works as a decorator."""
        self.kernel.rule = Rule(self.meta, rule)
        self._renew_version()
        return rule

    def set_infer(self, function: F) -> F:
        """Give the op a function from its arguments to empty outputs, for tracing. Works as a decorator."""
        if not callable(function):
            raise TypeError(f"{self.meta.name}: set_infer takes a function, got {type(function).__name__}")
        self.kernel.infer = function
        self._renew_version()
        return function

    def run(self, values: list[Any], traced: bool) -> list[Value]:
        """One value for each output, from the inputs and attributes."""
        kernel = self.kernel
        # The C++ wrapper holds traced outputs to their default shapes, which set_infer replaces.
        args = [*kernel.lower(values), self._needs, self.version if traced and kernel.infer is None else ""]
        if kernel.mutating:
            return call_in_place(kernel, args)
        return kernel.outputs(kernel.op(*args) if traced else kernel.call(*args))

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values = self.binder.bind(args, kwargs)
        traced = torch.compiler.is_compiling()
        if self._is_plain and not traced:
            return self.kernel.call(*values, self._needs, "")
        outputs: Any
        if traced and self.public_op is not None:
            result = self.public_op(*values, self.version)
            results = [result] if len(self._public_outputs) == 1 else result
            outputs = {index: results[position] for position, index in enumerate(self._public_outputs)}
        else:
            outputs = self.run(values, traced)
        for index in self._optional_lists:
            if index in self._public_outputs and not outputs[index]:
                outputs[index] = None
        for index, source in self._written.items():
            outputs[index] = values[source]
        return as_result([outputs[index] for index in self._visible])

    def _renew_version(self) -> None:
        # No hash of a Python function covers the helpers and globals that it uses, so each one counts as new.
        if not self._fixed_version:
            self.version = secrets.token_hex(8)

    def _make_function(self, library_name: str) -> Op:
        def template(*args: Any, **kwargs: Any) -> Any:
            return self.call(args, kwargs)

        # Dynamo keeps its compiled versions, and its limit on them, for each code object.
        code = template.__code__.replace(co_name=self.meta.name)
        function: Any = types.FunctionType(code, globals(), self.meta.name, closure=template.__closure__)
        function.__qualname__ = self.meta.name
        function.__module__ = f"torch.ops.{library_name}"
        function.__doc__ = describe(self.meta)
        function.__signature__ = self.binder.signature()
        function.meta = self.meta
        function.set_grad = self.set_grad
        function.set_infer = self.set_infer
        function._operator = self
        return cast(Op, function)


class Ops:
    """A library's operators, as attributes. `path` is the built file, which `load_library` opens."""

    def __init__(self, name: str, path: Path | None, operators: dict[str, Operator]) -> None:
        self.name = name
        self.path = path
        self._names = list(operators)
        vars(self).update({op_name: operator.function for op_name, operator in operators.items()})

    def __getattr__(self, name: str) -> Op:
        attributes = vars(self)
        known = ", ".join(attributes.get("_names", ()))
        raise AttributeError(f"the library {attributes.get('name')!r} has no op {name!r}; its ops are {known}")

    def __repr__(self) -> str:
        return f"<fusedops library {self.name}: {', '.join(self._names)}>"
