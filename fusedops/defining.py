"""Operators whose kernels are Python functions."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fusedops.build.recipe import check_library_name
from fusedops.meta import DeclarationError
from fusedops.meta.errors import choices
from fusedops.meta.keywords import statement_of
from fusedops.meta.statements import DEVICES, KINDS
from fusedops.runtime.calling.operator import LoadedOperator, OpFunction
from fusedops.runtime.loading.library import register_definition


def define(
    op: str | OpFunction,
    /,
    *,
    inputs: Sequence[str] = (),
    outputs: Sequence[str] = (),
    attrs: Sequence[str] = (),
    cpu: Callable[..., Any] | None = None,
    cuda: Callable[..., Any] | None = None,
    inplace: Mapping[str, str] | None = None,
    strided: bool | Sequence[str] = False,
    keep_channels_last: bool = False,
    batched: bool | Sequence[str] = False,
    autocast: str | None = None,
    grad: Mapping[str, Any] | None = None,
    double_grad: Mapping[str, Any] | None = None,
) -> OpFunction:
    """Declares an op as `FUSEDOPS_OP` does, with Python functions as its kernels, and returns it.

    Args:
        op: a name such as `"my_ops::swish"`. Defining a name again replaces the op. Or a loaded op, to which kernels
            are added: then pass nothing but kernels, for devices that have none in C++.
        inputs, outputs: the slots, with markers inside the text: `"x: [N]"`, `"Optional(Vec(ys: [N]))"`, `"Grad(out)"`.
        attrs: the attributes: `"scale: double = 1"`, `"Required(axis: int)"`.
        cpu, cuda: the kernels. Each takes the inputs and then the attributes, by position.
        inplace: from an input to the output that overwrites it, as `.Inplace`.
        strided: True, or the names of the inputs that keep their own strides, as `.Strided`.
        keep_channels_last: as `.KeepChannelsLast`.
        batched: True, or the names of the optional inputs that prevent batching, as `.Batched`.
        autocast: "lower" or "float32", as `.Autocast`.
        grad, double_grad: dicts of these same keywords, for the grad op and the double-grad op.

    Raises:
        DeclarationError: the declaration is wrong, or a kernel cannot take its arguments. Nothing is changed then.
    """
    declared = {"inputs": inputs, "outputs": outputs, "attrs": attrs, "inplace": inplace, "strided": strided}
    declared |= {"keep_channels_last": keep_channels_last, "batched": batched, "autocast": autocast}
    forward = declared | {"cpu": cpu, "cuda": cuda}
    for name, value in (("grad", grad), ("double_grad", double_grad)):
        if not isinstance(value, Mapping | None):
            raise TypeError(
                f"define: `{name}` takes a dict of keywords, such as dict(inputs=..., cpu=f), got {value!r}"
            )
    orders: list[Mapping[str, Any] | None] = [forward, grad, double_grad]
    kernels = [{key: each[key] for key in DEVICES if each.get(key) is not None} if each else {} for each in orders]

    if isinstance(operator := getattr(op, "_operator", None), LoadedOperator):
        if extra := [key for each in orders if each for key in each if each[key] and key not in DEVICES]:
            raise DeclarationError(
                f"{operator.meta.name} is declared already, so define takes only its kernels, and not {choices(extra)}"
            )
        operator.add_python_kernels(kernels)
        return operator.function

    if not (isinstance(op, str) and "::" in op):
        raise TypeError(f'define takes a name such as "my_ops::swish", or an op to add kernels to, got {op!r}')
    library, _, name = op.partition("::")
    check_library_name(library)
    caller = sys._getframe(1)
    statements = [
        statement_of(kind, name, keywords, caller.f_code.co_filename, caller.f_lineno)
        for kind, keywords in zip(KINDS, orders, strict=True)
        if keywords is not None
    ]
    return register_definition(library, statements, kernels).function
