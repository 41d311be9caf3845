"""Turns a library's statements into declarations, refusing every wrong one."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from fusedops.meta.attributes import DTYPE, INTEGER_BITS, Attr, parse_marked_attr
from fusedops.meta.declaration import OpMeta
from fusedops.meta.derived import with_derived_ops
from fusedops.meta.elementwise import is_elementwise, parse_elementwise, refuse_scan_options
from fusedops.meta.errors import DeclarationError, choices
from fusedops.meta.names import RESERVED_OPS, check_name
from fusedops.meta.signatures import check_signature
from fusedops.meta.slots import DTYPE_NAMES, Slot, parse_slot
from fusedops.meta.statements import KINDS, PLUGIN_FORMAT, Statement, merge_statements
from fusedops.meta.wiring import wire_attrs, wire_inputs, wire_outputs

AUTOCAST_POLICIES = ("lower", "float32")
# `needs` travels as the bits of one integer. A list counts as one output.
MAX_OUTPUTS = 62
# The most that torch's dispatcher takes. runtime/calling/schema.py lists those that the runtime adds.
MAX_ARGUMENTS = 64


def parse_library(statements: list[Statement], plugin_format: int = PLUGIN_FORMAT) -> dict[str, OpMeta]:
    """The forward ops by name, each holding its grad ops, as a library of that format means them."""
    merged = merge_statements(statements)
    for (kind, name), statement in merged.items():
        if (order := KINDS.index(kind)) and (KINDS[order - 1], name) not in merged:
            declared = choices(other for other_kind, other in merged if other_kind == KINDS[order - 1])
            with statement.blamed():
                raise DeclarationError(
                    f"there is no FUSEDOPS_{KINDS[order - 1].upper()}({name}) to differentiate; "
                    f"those declared are {declared}"
                )
    return {name: _parse_op(merged, name, None, plugin_format) for kind, name in merged if kind == KINDS[0]}


def require_kernels(statements: list[Statement]) -> None:
    for statement in merge_statements(statements).values():
        if not statement.kernels:
            with statement.blamed():
                raise DeclarationError("it has no kernel: attach one with .Cpu<function>() or .Cuda<function>()")


def _check_argument_count(op: OpMeta) -> None:
    count = len(op.inputs) + len(op.attrs) + sum(slot.optional and slot.is_list for slot in op.inputs)
    if count > (limit := MAX_ARGUMENTS - (3 if op.order else 2)):
        raise DeclarationError(
            f"it may have at most {limit} inputs and attributes, got {count}: torch allows an op {MAX_ARGUMENTS} "
            "arguments, and fusedops takes the rest. An optional list counts twice; gather tensors with Vec"
        )


def _parse_op(merged: dict[tuple[str, str], Statement], name: str, parent: OpMeta | None, plugin_format: int) -> OpMeta:
    order = parent.order + 1 if parent else 0
    statement = merged[KINDS[order], name]
    with statement.blamed():
        op = _parse_grad_slots(statement, parent) if parent else _parse_forward_slots(statement)
        refuse_scan_options(statement, op)
        if is_elementwise(statement):
            op = replace(op, autocast=_parse_autocast(statement), kernels=tuple(statement.kernels))
            op = parse_elementwise(statement, op, plugin_format)
            if (KINDS[1], name) in merged:
                raise DeclarationError(f"its function gives its derivatives: remove FUSEDOPS_GRAD_OP({name})")
            return with_derived_ops(op)
        op = _parse_options(statement, op, parent)
        _check_argument_count(op)
    for kernel in op.kernels:
        with statement.blamed(kernel):
            check_signature(op, kernel)
    if any((kind, name) in merged for kind in KINDS[order + 1 :]):
        return replace(op, grad=_parse_op(merged, name, op, plugin_format))
    return op


def _slots(statement: Statement, key: str, attrs: Iterable[Attr] = ()) -> list[Slot]:
    """They may take their dtypes from `attrs`."""
    dtype_attrs = [attr.name for attr in attrs if attr.item_type == DTYPE]
    if taken := [name for name in dtype_attrs if name in DTYPE_NAMES]:
        raise DeclarationError(f"the attribute `{taken[0]}` has the name of a dtype; choose another")
    slots = [parse_slot(value, dtype_attrs) for value in statement.values(key)]
    if not slots:
        raise DeclarationError(f"it needs at least one {key}: add .{key.title()}s({{...}})")
    if key == "output" and len(slots) > MAX_OUTPUTS:
        raise DeclarationError(f"an op may have at most {MAX_OUTPUTS} outputs, got {len(slots)}; use Vec")
    return slots


def _refuse_duplicates(names: list[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise DeclarationError(f"duplicate name `{repeated[0]}`")


def _parse_forward_slots(statement: Statement) -> OpMeta:
    check_name(statement.name, "op", RESERVED_OPS)
    attrs = list(map(parse_marked_attr, statement.values("attr")))
    inputs, outputs = _slots(statement, "input"), _slots(statement, "output", attrs)
    names = [*(slot.name for slot in (*inputs, *outputs)), *(attr.name for attr in attrs)]
    _refuse_duplicates(names)
    for slot in (*inputs, *outputs):
        if slot.grad_depth:
            raise DeclarationError(f"`{slot.name}` belongs in FUSEDOPS_GRAD_OP({statement.name}), not in a forward op")
        for attr in attrs:
            if slot.shape and attr.name in slot.shape.names and attr.type not in INTEGER_BITS:
                raise DeclarationError(f"the shape of `{slot.name}` uses `{attr.name}`, which is not int or int64_t")
    for slot in inputs:
        if slot.saved:
            raise DeclarationError(f"the input `{slot.name}` is marked Saved, which is for outputs")
    for slot in outputs:
        if f"grad_{slot.name}" in names:
            raise DeclarationError(f"the name `grad_{slot.name}` is reserved for the gradient of `{slot.name}`")
        if _has_ellipsis(slot) and not any(map(_has_ellipsis, inputs)):
            raise DeclarationError(f"the output `{slot.name}` has a `...`, but no input has one")
    if all(slot.saved for slot in outputs):
        raise DeclarationError("it needs at least one output that is not Saved")
    return OpMeta(statement.name, 0, tuple(inputs), tuple(outputs), tuple(attrs))


def _has_ellipsis(slot: Slot) -> bool:
    return slot.shape is not None and slot.shape.ellipsis_at is not None


def _parse_grad_slots(statement: Statement, parent: OpMeta) -> OpMeta:
    inputs = wire_inputs(_slots(statement, "input", parent.attrs), parent)
    outputs = wire_outputs(_slots(statement, "output"), parent)
    attrs = wire_attrs(list(map(parse_marked_attr, statement.values("attr"))), parent)
    for group in (inputs, outputs, attrs):
        _refuse_duplicates([item.name for item in group])
    return OpMeta(statement.name, parent.order + 1, inputs, outputs, attrs)


def _lookup(value: str, slots: tuple[Slot, ...], role: str, option: str) -> Slot:
    name = parse_slot(value, [slot.dtype_attr for slot in slots if slot.dtype_attr]).name
    for slot in slots:
        if slot.name == name:
            return slot
    raise DeclarationError(f".{option} names `{name}`, but the {role}s are {choices(slot.name for slot in slots)}")


def _parse_options(statement: Statement, op: OpMeta, parent: OpMeta | None) -> OpMeta:
    names = {slot.name for slot in op.inputs}
    if "*" in statement.texts("strided"):
        strided = names
    else:
        strided = {_lookup(value, op.inputs, "input", "Strided").name for value in statement.values("strided")}
    optional = tuple(slot for slot in op.inputs if slot.optional)
    unbatched_by = {
        _lookup(value, optional, "optional input", "Batched").name for value in statement.values("unbatched_by")
    }
    batched = bool(statement.values("batched"))
    if batched and not any(slot.has_leading_ellipsis for slot in op.inputs):
        raise DeclarationError('.Batched needs an input whose shape starts with `...`, such as "x: [...]"')
    if parent:
        # A kernel written for strided inputs is paired with a grad kernel that reads the same tensors.
        strided |= parent.strided & names
        unbatched_by |= parent.unbatched_by
        batched = (batched or parent.batched) and unbatched_by <= names
    op = replace(
        op,
        inplace=_parse_inplace(statement, op),
        strided=frozenset(strided),
        batched=batched,
        unbatched_by=frozenset(unbatched_by),
        autocast=_parse_autocast(statement),
        keeps_channels_last=_parse_channels_last(statement, op, strided),
        kernels=tuple(statement.kernels),
    )
    return op if parent else replace(op, outputs=tuple(_with_implied_shape(slot, op) for slot in op.outputs))


def _with_implied_shape(output: Slot, op: OpMeta) -> Slot:
    """An in-place output is its input. In a batched op, an output that mirrors an input has that input's batch."""
    index = op.mirrored_input(output)
    if index is None:
        return output
    source = op.inputs[index]
    if output.name in op.inplace.values():
        return replace(source, base=output.base)
    if op.batched and source.has_leading_ellipsis:
        return replace(output, shape=source.shape, dtype=output.dtype or source.dtype)
    return output


def _parse_inplace(statement: Statement, op: OpMeta) -> dict[str, str]:
    values = statement.values("inplace")
    inputs = [_lookup(value, op.inputs, "input", "Inplace") for value in values[::2]]
    outputs = [_lookup(value, op.outputs, "output", "Inplace") for value in values[1::2]]
    for side in (inputs, outputs):
        _refuse_duplicates([slot.name for slot in side])
    for source, output in zip(inputs, outputs, strict=True):
        if output.saved or (output.is_list and not source.is_list) or (op.order and output.is_list != source.is_list):
            raise DeclarationError(
                f".Inplace cannot pair `{source.name}` with `{output.name}`: "
                "both must be tensors or both lists, and the output may not be Saved"
            )
    if typed := [output for output in outputs if output.dtype_attr]:
        raise DeclarationError(f"`{typed[0].name}` is in place, so its dtype cannot be `{typed[0].dtype_attr}`")
    return {source.name: output.name for source, output in zip(inputs, outputs, strict=True)}


def _parse_channels_last(statement: Statement, op: OpMeta, strided: set[str]) -> bool:
    if not statement.values("channels_last"):
        return False
    first = op.inputs[0]
    if op.order:
        raise DeclarationError(".KeepChannelsLast is for forward ops: a gradient follows its input, if that is Strided")
    if first.name not in strided or first.is_list or first.optional or first.host:
        raise DeclarationError(f".KeepChannelsLast needs the first input, `{first.name}`, to be one Strided tensor")
    return True


def _parse_autocast(statement: Statement) -> str | None:
    policies = statement.texts("autocast")
    if not policies:
        return None
    if len(policies) > 1 or policies[0] not in AUTOCAST_POLICIES:
        raise DeclarationError(f".Autocast takes one of {choices(AUTOCAST_POLICIES)}, got {choices(policies)}")
    if statement.kind != KINDS[0] or statement.values("inplace"):
        raise DeclarationError(".Autocast is for forward ops that are not in place")
    return policies[0]
