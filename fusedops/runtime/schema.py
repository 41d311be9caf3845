"""The dispatcher schemas of an operator.

The public op, `torch.ops.<library>.<op>`, takes the declared arguments and a `version`. Behind it, each declaration
has a kernel op in a private namespace, whose arguments convention.py lists.
"""

import math
import re
from typing import Any

from fusedops.meta import Attr, OpMeta, Slot
from fusedops.runtime.convention import Convention

# Integers are SymInt, or torch.compile would recompile for each value.
_SCALAR_TYPES = {
    "bool": "bool",
    "int": "SymInt",
    "int64_t": "SymInt",
    "float": "float",
    "double": "float",
    "std::string": "str",
}


def first_defaulted_input(meta: OpMeta) -> int:
    """An optional input defaults to None only if no required one follows it."""
    return max((index + 1 for index, slot in enumerate(meta.inputs) if not slot.optional), default=0)


def public_outputs(meta: OpMeta) -> list[int]:
    """What the public op returns. A schema cannot return the inputs that it modifies."""
    return [index for index, slot in enumerate(meta.outputs) if not slot.saved and slot in meta.returned_outputs]


def kernel_schema(meta: OpMeta, name: str, *, mutating: bool) -> str:
    arguments = [
        f"{_tensor_type(slot, index, mutating and slot.name in meta.inplace)}"
        f"{'?' * (slot.optional and not slot.is_list)} {_argument_name(slot)}"
        for index, slot in enumerate(meta.inputs)
    ]
    arguments += [f"{_attr_type(attr)} {attr.name}" for attr in meta.attrs]
    convention = Convention(meta)
    arguments += [f"bool {_argument_name(meta.inputs[index])}__given" for index in convention.given_at]
    arguments += map(" ".join, convention.trailing)
    return _schema(name, arguments, list(meta.returned_outputs if mutating else meta.outputs))


def public_schema(meta: OpMeta) -> str:
    arguments = [
        f"{_tensor_type(slot, index, slot.name in meta.inplace)}{'?' * slot.optional} {slot.name}"
        f"{'=None' * (index >= first_defaulted_input(meta))}"
        for index, slot in enumerate(meta.inputs)
    ]
    for attr in meta.attrs:
        literal = None if attr.type == "std::vector<std::string>" else _literal(attr.default)
        arguments.append(f"{_attr_type(attr)}{'?' * (literal is None)} {attr.name}={literal}")
    return _schema(meta.name, [*arguments, 'str version=""'], [meta.outputs[index] for index in public_outputs(meta)])


def _schema(name: str, arguments: list[str], outputs: list[Slot]) -> str:
    results = ["Tensor[]" if slot.is_list else "Tensor" for slot in outputs]
    return f"{name}({', '.join(arguments)}) -> {results[0] if len(results) == 1 else '(' + ', '.join(results) + ')'}"


def _argument_name(slot: Slot) -> str:
    return slot.base + "__grad" * slot.grad_depth


def _tensor_type(slot: Slot, index: int, mutated: bool) -> str:
    return "Tensor" + f"(a{index}!)" * mutated + "[]" * slot.is_list


def _attr_type(attr: Attr) -> str:
    return _SCALAR_TYPES[attr.item_type] + "[]" * attr.is_list


def _literal(default: Any) -> str | None:
    """The default in schema syntax. Where that cannot spell it, the schema says None, which stands for it."""
    if isinstance(default, list):
        items = [_literal(item) for item in default]
        return None if None in items else f"[{', '.join(map(str, items))}]"
    if isinstance(default, str):
        return f'"{default}"' if re.fullmatch(r"[\w .-]*", default, re.ASCII) else None
    plain = math.isfinite(default) and (default == 0 or 1e-300 < abs(default) < 2**63)
    return repr(default) if plain else None
