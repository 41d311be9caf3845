"""An operator as its user calls it."""

import inspect
import secrets
import types
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

import torch
from torch.compiler import is_dynamo_compiling

from fusedops._torch import (
    OpOverload,
    flop_counters,
    has_dispatch_modes,
    salt_compile_cache,
    traced_as_constant,
)
from fusedops.meta import DeclarationError, OpMeta
from fusedops.meta.describe import describe
from fusedops.meta.statements import KINDS, Statement
from fusedops.runtime.calling import compiled_code, formula, schema
from fusedops.runtime.calling.arguments import Binder
from fusedops.runtime.calling.eager import eager_caller
from fusedops.runtime.calling.fingerprint import fingerprint
from fusedops.runtime.calling.formula import Formula, is_exporting_to_onnx
from fusedops.runtime.calling.infer import left_to_formula
from fusedops.runtime.calling.inplace import call_in_place
from fusedops.runtime.calling.kernel_op import KernelOp
from fusedops.runtime.calling.python_kernel import Functions, python_kernels
from fusedops.runtime.calling.rule import Rule
from fusedops.runtime.calling.values import Value, as_result

F = TypeVar("F", bound=Callable[..., Any])

# By qualified name: the operator that `torch.ops` runs.
published: dict[str, "LoadedOperator"] = {}
_by_revision: dict[str, "LoadedOperator"] = {}


class OpFunction(Protocol):
    """An op as you call it, such as `ops.swish`. It takes the inputs and then the attributes, by position or by name.

    `help(op)` shows its signature, and it can be pickled. The three setters work as decorators.

    Attributes:
        meta: the parsed declaration.
    """

    meta: OpMeta

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...

    def set_grad(self, rule: F) -> F:
        """Gives the op a backward in torch ops.

        `rule` takes, by name, any of the inputs, outputs and attributes, `grad_<output>` and `needs`. It returns a
        gradient or None for each floating-point or complex input.
        """

    def set_formula(self, function: F) -> F:
        """Gives the op its forward in plain torch ops. `function` is called with every input and attribute by name."""

    def set_infer(self, function: F) -> F:
        """Gives the op a function from its arguments to empty outputs, from which tracing takes their shapes."""


class LoadedOperator:
    """One build of an operator, with its rule and formula. `build` is a text that changes with the kernels' code."""

    def __init__(self, library_name: str, kernel: KernelOp, build: str) -> None:
        meta = self.meta = kernel.meta
        self.library_name = library_name
        self.qualified_name = f"{library_name}::{meta.name}"
        self.kernel = kernel
        self.origin: tuple[Path, str] | None = None  # a plugin's file, and its digest
        self.definition: list[Statement] = []  # if it is declared in Python
        self.in_format_3: KernelOp | None = None  # for stored programs: a Scan with plugin format 3's dtypes
        self.imported_as: tuple[str, str] | None = None  # the module and name of the function that `fuse` compiled
        self._aliases: list[KernelOp] = []
        self.binder = Binder(meta)
        self.build = build
        self.rule: Rule | None = None
        self.public_op: OpOverload | None = None  # None once a later load has taken the name
        self.visible = [index for index, slot in enumerate(meta.outputs) if not slot.saved]
        self.needs = sum(1 << index for index in self.visible)
        self._public_outputs = schema.public_outputs(meta)
        self._written = {
            index: meta.mirrored_input(slot) or 0
            for index, slot in enumerate(meta.outputs)
            if slot not in meta.returned_outputs
        }
        self._optional_lists = [index for index, slot in enumerate(meta.outputs) if slot.optional and slot.is_list]
        self._was_traced = False
        self.function = self._make_function()
        self._revise()

    def set_grad(self, rule: F) -> F:
        """Give the op a backward written in torch ops, with its parameters wired by name. Works as a decorator."""
        self.rule = Rule(self.meta, rule)
        self._revise()
        return rule

    def set_formula(self, function: F) -> F:
        """Give the op its forward in plain torch ops, with the op's parameter names. Works as a decorator."""
        self.use_formula(Formula(self.meta, function))
        return function

    def use_formula(self, formula: Formula) -> None:
        self.kernel.formula = formula
        self._revise()

    def set_infer(self, function: F) -> F:
        """Give the op a function from its arguments to empty outputs, for tracing. Works as a decorator."""
        if not callable(function):
            raise TypeError(f"{self.meta.name}: set_infer takes a function, got {type(function).__name__}")
        self.kernel.infer = function
        self._revise()
        return function

    def add_python_kernels(self, functions: Sequence[Functions]) -> None:
        """For the op, its grad op, and so on. They replace earlier ones in Python, but none in C++."""
        chain = self.kernel.chain()
        if any(functions[len(chain) :]):
            raise DeclarationError(f"{self.meta.name} has no FUSEDOPS_{KINDS[len(chain)].upper()} to take a kernel")
        added = [(kernel, python_kernels(kernel.meta, each)) for kernel, each in zip(chain, functions, strict=False)]
        for kernel, by_device in added:
            for device in by_device.keys() & kernel.devices - kernel.python_kernels.keys():
                raise DeclarationError(f"{kernel.meta.title} has a {device} kernel in C++ already")
        for kernel, by_device in added:
            kernel.python_kernels = kernel.python_kernels | by_device
            kernel.devices = kernel.devices | by_device.keys()
        self._revise()

    def version(self) -> str:
        """It goes into traced graphs, so that torch.compile's caches cannot serve an edited op's old backward."""
        digest = fingerprint((self, formula.formula_devices), _named_by)
        return f"{self.build}-{digest or self._revision}"

    def drop_stale_graphs(self) -> None:
        compiled_code.drop_if_stale(self.qualified_name, self._revision)

    def fingerprint_parts(self) -> list[Any]:
        # Each operator that a graph may hold comes by here, even when the graph is then read from the disk cache.
        compiled_code.note(self.qualified_name, self._revision)
        self._was_traced = True
        # A graph holds no kernel's code, but which devices have one decides where the formula stands in it.
        return [self.build, *self.functions(), *(kernel.devices for kernel in self.kernel.chain())]

    def functions(self) -> list[Callable[..., Any] | None]:
        """What set_grad, set_infer and set_formula were given."""
        rule, formula = self.rule, self.kernel.formula
        return [rule.function if rule else None, self.kernel.infer, formula.function if formula else None]

    def runs_formula(self, values: list[Any]) -> bool:
        formula = self.kernel.formula
        return formula is not None and (formula.replaces_kernel(values, self.kernel.devices) or is_exporting_to_onnx())

    def run(self, values: list[Any], traced: bool, kernel: KernelOp | None = None) -> list[Value]:
        """One value for each output, from the inputs and attributes. `kernel` may name an alias to run."""
        if self.kernel.formula and self.runs_formula(values):
            return self.kernel.formula.stand_in(values)
        kernel = kernel or self.kernel.for_this_call()
        args = kernel.convention.forward_args(values, self.needs, default_shapes=traced and self._has_default_shapes)
        if kernel.mutating:
            return call_in_place(kernel, args)
        return kernel.outputs(kernel.op(*args) if traced else kernel.call(*args))

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values = self.binder.bind(args, kwargs)
        traced = torch.compiler.is_compiling()
        version = _traced_version(self._revision) if traced else ""
        outputs: Any
        if traced and self.public_op is not None and not self.runs_formula(values):
            result = self.public_op(*values, version)
            results = [result] if len(self._public_outputs) == 1 else result
            outputs = {index: results[position] for position, index in enumerate(self._public_outputs)}
        else:
            outputs = self.run(values, traced)
            if not traced and has_dispatch_modes() and not self.runs_formula(values):
                self.count_flops(values, outputs)
        for index in self._optional_lists:
            if index in self._public_outputs and not outputs[index]:
                outputs[index] = None
        for index, source in self._written.items():
            outputs[index] = values[source]
        return as_result([outputs[index] for index in self.visible])

    def public_result(self, outputs: list[Value]) -> Any:
        return as_result([outputs[index] for index in self._public_outputs])

    def count_flops(self, values: list[Any], outputs: list[Value]) -> None:
        """A FlopCounterMode sees only the kernel op, and its formula is under the public one's name."""
        for count in flop_counters(self.public_op) if self.public_op else ():
            count(self.public_result(outputs), values, {})

    def add_alias(self, alias: KernelOp) -> None:
        self._aliases.append(alias)
        self._update_aliases()

    def drop_alias(self, alias: KernelOp) -> None:
        self._aliases.remove(alias)
        if self.kernel.stable is alias:
            self.kernel.stable = None

    def _revise(self) -> None:
        kernel = self.kernel
        kernel.rule = self.rule or kernel.formula
        self._has_default_shapes = not (kernel.infer or (kernel.formula and left_to_formula(self.meta)))
        # Dynamo guards on this, and so compiles again.
        self._revision = secrets.token_hex(8)
        _by_revision[self._revision] = self
        self._owner._call = self._first_call
        self._update_aliases()
        if self._was_traced:
            self.drop_stale_graphs()

    def _first_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Loading a library makes no closure for an op that is never called."""
        self._owner._call = eager_caller(self.kernel, self.binder, self.visible, self.call)
        return self._owner._call(args, kwargs)

    def _update_aliases(self) -> None:
        kernel = self.kernel
        for alias in self._aliases:
            alias.rule, alias.formula, alias.infer = kernel.rule, kernel.formula, kernel.infer
            alias.current_version = self.version
            for theirs, ours in zip(alias.chain(), kernel.chain(), strict=True):
                theirs.devices, theirs.python_kernels = ours.devices, ours.python_kernels

    def _make_function(self) -> OpFunction:
        def template(_ops: OpLibrary, /, *args: Any, **kwargs: Any) -> Any:
            # Not a closure, which torch 2.11's Dynamo cannot follow in a method that a module holds.
            if not is_dynamo_compiling():
                return _ops._call(args, kwargs)
            (operator,) = _ops._operators.values()
            return operator.call(args, kwargs)

        # Dynamo keeps its compiled versions, and its limit on them, for each code object.
        code = template.__code__.replace(co_name=self.meta.name)
        function: Any = types.FunctionType(code, globals(), self.meta.name)
        function.__qualname__ = self.meta.name
        function.__module__ = f"torch.ops.{self.library_name}"
        function.__doc__ = describe(self.meta)
        # Not on the function itself, from which functools.wraps would copy it with the bound parameter still in it.
        signature = self.binder.signature()
        bound = inspect.Parameter("_ops", inspect.Parameter.POSITIONAL_ONLY)
        vars(template)["__signature__"] = signature.replace(parameters=[bound, *signature.parameters.values()])
        function.__wrapped__ = template
        function.meta = self.meta
        function.set_grad = self.set_grad
        function.set_formula = self.set_formula
        function.set_infer = self.set_infer
        function._operator = self
        # A method is pickled as an attribute of its object.
        owner = self._owner = OpLibrary(self.library_name, None, {})
        owner._operators[self.meta.name] = self
        return cast(OpFunction, vars(owner).setdefault(self.meta.name, types.MethodType(function, owner)))


def _named_by(names: set[str]) -> list[LoadedOperator]:
    """The operators that code which uses these names could reach through `torch.ops`."""
    return [published[name] for name in sorted(published) if names.issuperset(["ops", *name.split("::")])]


@traced_as_constant
def _traced_version(revision: str) -> str:
    """Taken at each compilation, and not when a function is set: its helpers may be defined further down."""
    operator = _by_revision[revision]
    version = operator.version()
    if operator.public_op is None:  # its graphs name the kernel op, which has no place for the version
        salt_compile_cache(operator.kernel.op.name(), version)
    return version


class OpLibrary:
    """A library's operators, as attributes. `path` is the built file, which `load_library` opens.

    Pickles name this class: it must keep its arguments, and a new name or module goes into stored/released.py.
    """

    # Of the object to which one operator's function is bound: how to call that operator.
    _call: Callable[[tuple[Any, ...], dict[str, Any]], Any]

    def __init__(self, name: str, path: Path | None, operators: dict[str, LoadedOperator]) -> None:
        self.name = name
        self.path = path
        self._operators = operators
        vars(self).update({op_name: operator.function for op_name, operator in operators.items()})

    def __reduce__(self) -> tuple[Any, ...]:
        return OpLibrary, (self.name, self.path, self._operators)

    def fingerprint_parts(self) -> list[LoadedOperator]:
        return list(self._operators.values())

    def __deepcopy__(self, memo: dict[int, Any]) -> "OpLibrary":
        return self

    def __getattr__(self, name: str) -> OpFunction:
        attributes = vars(self)
        known = ", ".join(attributes.get("_operators", ()))
        raise AttributeError(f"the library {attributes.get('name')!r} has no op {name!r}; its ops are {known}")

    def __repr__(self) -> str:
        return f"<fusedops library {self.name}: {', '.join(self._operators)}>"
