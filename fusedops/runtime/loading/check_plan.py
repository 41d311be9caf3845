"""Encodes a declaration for the C++ wrapper. include/fusedops/detail/check_plan.h reads and explains each field."""

from fusedops.meta import Attr, OpMeta, Slot
from fusedops.meta.nest import BATCH
from fusedops.meta.shapes import OPERATORS, Dim
from fusedops.meta.slots import DTYPE_CODES
from fusedops.runtime.calling.convention import Convention
from fusedops.runtime.stored.binary import CheckPlan

_TENSOR, _OPTIONAL_TENSOR, _TENSOR_LIST, _SCALAR, _SCALAR_LIST, _STRING, _STRING_LIST = range(7)
_KIND_BY_TYPE = {"int": _SCALAR, "str": _STRING, "SymInt[]": _SCALAR_LIST, "Tensor[]": _TENSOR_LIST}
_OR_NONE = 8
_CONSTANT, _SYMBOL, _FIRST_OPERATOR = range(3)
_ANY_DTYPE, _SHARED_DTYPE, _ACCUMULATOR_DTYPE, _DTYPE_OF_ARGUMENT = -1, -2, -3, -4
_NONE, _LIKE_LAYOUT = -1, -2


def encode_checks(meta: OpMeta) -> CheckPlan:
    convention = Convention(meta)
    slots = (*meta.inputs, *meta.outputs)
    names = [name for slot in slots if slot.shape for name in slot.shape.names]
    symbols = list(dict.fromkeys(names + [BATCH] * bool(meta.nest and meta.nest.mapped)))
    plan = CheckPlan([len(symbols)], [meta.title, *symbols])

    arguments = [(slot.name, _slot_kind(slot), False, _NONE) for slot in meta.inputs]
    for attr in meta.attrs:
        symbol = symbols.index(attr.name) if attr.name in symbols else _NONE
        arguments.append((attr.name, _attr_kind(attr) + _OR_NONE * attr.optional, attr.item_type == "int", symbol))
    own_kinds = [_SCALAR] * len(convention.given_at) + [_KIND_BY_TYPE[kind] for kind, _ in convention.trailing]
    arguments += [("", kind, False, _NONE) for kind in own_kinds]
    plan.numbers.append(len(arguments))
    for name, *numbers in arguments:
        plan.strings.append(name)
        plan.numbers += numbers

    plan.numbers.append(len(meta.inputs))
    for index, slot in enumerate(meta.inputs):
        flags = [slot.name in meta.strided, slot.name in meta.inplace, convention.given_at.get(index, _NONE), _NONE]
        _add_slot(plan, slot, flags, _dtype(meta, slot), symbols)
    plan.numbers.append(len(meta.outputs))
    for slot in meta.outputs:
        like = meta.mirrored_input(slot)
        if like is None:
            like = _LIKE_LAYOUT if meta.order else _NONE
        flags = [meta.keeps_channels_last and not slot.host, slot not in meta.returned_outputs, _NONE, like]
        _add_slot(plan, slot, flags, _dtype(meta, slot), symbols)

    positions = convention.needs_at, convention.version_at, convention.layouts_at
    plan.numbers += [_NONE if position is None else position for position in positions]
    nest = _encode_nest(meta, symbols)
    plan.numbers += [len(nest), *nest]
    return plan


def _encode_nest(meta: OpMeta, symbols: list[str]) -> list[int]:
    """src/elementwise/arrange.cpp reads it."""
    if (nest := meta.nest) is None:
        return []
    time, batch = (symbols.index(name) if name in symbols else _NONE for name in (nest.time, BATCH))
    words = [nest.runs, nest.values, nest.results, nest.states, time, nest.reversed, batch]
    words += [len(nest.reads), len(nest.writes), len(meta.attrs)]
    for names, slots in ((nest.reads, meta.inputs), (nest.writes, meta.outputs)):
        words += [[slot.name for slot in slots].index(name) if name else _NONE for name in names]
    return [*words, *(attr.type in ("float", "double") for attr in meta.attrs), *nest.precision]


def _slot_kind(slot: Slot) -> int:
    return _TENSOR_LIST if slot.is_list else _OPTIONAL_TENSOR if slot.optional else _TENSOR


def _attr_kind(attr: Attr) -> int:
    if attr.item_type == "std::string":
        return _STRING_LIST if attr.is_list else _STRING
    return _SCALAR_LIST if attr.is_list else _SCALAR


def _dtype(meta: OpMeta, slot: Slot) -> int:
    for position, attr in enumerate(meta.attrs, len(meta.inputs)):
        if attr.name == slot.dtype_attr:
            return _DTYPE_OF_ARGUMENT - position
    if slot.shares_dtype:
        return _SHARED_DTYPE
    return _ACCUMULATOR_DTYPE if slot.dtype == "acc" else DTYPE_CODES.get(slot.dtype or "", _ANY_DTYPE)


def _add_slot(plan: CheckPlan, slot: Slot, wiring: list[int], dtype: int, symbols: list[str]) -> None:
    shape = slot.shape
    plan.strings += [slot.name, shape.text if shape else ""]
    programs = [word for dim in (shape.dims if shape else ()) for word in _program(dim, symbols)]
    plan.numbers += [slot.optional, slot.is_list, slot.host, *wiring, dtype]
    plan.numbers.append(len(shape.dims) if shape else _NONE)
    plan.numbers.append(shape.ellipsis_at if shape and shape.ellipsis_at is not None else _NONE)
    plan.numbers += [len(programs), *programs]


def _program(dim: Dim, symbols: list[str]) -> list[int]:
    words = [len(dim)]
    for step in dim:
        if isinstance(step, int):
            words += [_CONSTANT, step]
        elif step in OPERATORS:
            words += [_FIRST_OPERATOR + list(OPERATORS).index(step), 0]
        else:
            words += [_SYMBOL, symbols.index(step)]
    return words
