"""A declaration as text, for help() and `python -m fusedops inspect`."""

from fusedops.meta.attributes import DTYPE, Attr
from fusedops.meta.declaration import OpMeta
from fusedops.meta.slots import Slot


def describe(meta: OpMeta) -> str:
    return "\n".join(_describe_one(op) for op in meta.chain())


def _describe_one(op: OpMeta) -> str:
    arguments = [*map(_describe_slot, op.inputs), *map(_describe_attr, op.attrs)]
    notes = [f"kernels: {', '.join(kernel.device for kernel in op.kernels)}"] if op.kernels else []
    notes += [f"in place: {source} -> {output}" for source, output in op.inplace.items()]
    notes += [f"strided: {', '.join(sorted(op.strided))}"] if op.strided else []
    notes += ["keeps channels_last"] if op.keeps_channels_last else []
    notes += ["batched"] if op.batched else []
    notes += [f"autocast: {op.autocast}"] if op.autocast else []
    signature = f"{op.title}({', '.join(arguments)}) -> {', '.join(map(_describe_slot, op.outputs))}"
    return f"{signature}\n    {'; '.join(notes)}" if notes else signature


def _describe_attr(attr: Attr) -> str:
    if attr.required:
        return f"Required({attr.name}: {attr.type})"
    return f"{attr.name}: {attr.type} = {attr.default if attr.item_type == DTYPE else repr(attr.default)}"


def _describe_slot(slot: Slot) -> str:
    spec = (slot.dtype_attr or slot.dtype or "") + (slot.shape.text if slot.shape else "")
    text = f"{slot.name}: {spec}" if spec else slot.name
    for marker, applies in (
        ("Vec", slot.is_list),
        ("Host", slot.host),
        ("Saved", slot.saved),
        ("Optional", slot.optional),
    ):
        text = f"{marker}({text})" if applies else text
    return text
