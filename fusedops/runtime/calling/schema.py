"""The dispatcher schemas of an operator.

The public op, `torch.ops.<library>.<op>`, takes the declared arguments and a `version`. Behind it, each declaration
has a kernel op in a private namespace, whose arguments convention.py lists.
"""

from fusedops.meta import Attr, OpMeta, Slot
from fusedops.runtime.calling.convention import Convention

# Integers are SymInt, or torch.compile would recompile for each value.
_SCALAR_TYPES = {
    "bool": "bool",
    "int": "SymInt",
    "int64_t": "SymInt",
    "float": "float",
    "double": "float",
    "std::string": "str",
    "ScalarType": "ScalarType",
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
        if attr.required and "=" not in arguments[-1]:
            arguments.append(f"{_attr_type(attr)} {attr.name}")
        else:
            # None stands for a default that a schema cannot spell, or for none where a schema must have one.
            literal = attr.schema_default
            arguments.append(f"{_attr_type(attr)}{'?' * (literal is None and not attr.optional)} {attr.name}={literal}")
    return _schema(meta.name, [*arguments, 'str version=""'], [meta.outputs[index] for index in public_outputs(meta)])


def _schema(name: str, arguments: list[str], outputs: list[Slot]) -> str:
    results = ["Tensor[]" if slot.is_list else "Tensor" for slot in outputs]
    return f"{name}({', '.join(arguments)}) -> {results[0] if len(results) == 1 else '(' + ', '.join(results) + ')'}"


def _argument_name(slot: Slot) -> str:
    return slot.base + "__grad" * slot.grad_depth


def _tensor_type(slot: Slot, index: int, mutated: bool) -> str:
    return "Tensor" + f"(a{index}!)" * mutated + "[]" * slot.is_list


def _attr_type(attr: Attr) -> str:
    return _SCALAR_TYPES[attr.item_type] + "[]" * attr.is_list + "?" * attr.optional
