"""Checks the declaration of a Map or a Scan, and gives its slots the shapes that it implies."""

import re
from collections.abc import Sequence
from dataclasses import replace

from fusedops.meta.declaration import OpMeta
from fusedops.meta.errors import DeclarationError, choices
from fusedops.meta.nest import Nest, Pass, Precision
from fusedops.meta.slots import Slot, parse_slot
from fusedops.meta.statements import Kernel, Statement

# As in include/fusedops/detail/elementwise/nest.h.
_DTYPES = ("float64", "float32", "bfloat16", "float16", "acc", "bool", "uint8", "int8", "int16", "int32", "int64")
_ATTRIBUTE_TYPES = ("bool", "int", "int64_t", "float", "double")
_ELLIPSIS = "..."
_NO_SUM = "a step cannot sum into its state, so a Scan has no recurrent product such as h @ w"


def is_elementwise(statement: Statement) -> bool:
    return "map" in statement.fields or "scan" in statement.fields


def refuse_scan_options(statement: Statement, op: OpMeta) -> None:
    slots = (*op.inputs, *op.outputs)
    if "scan" not in statement.fields and (
        statement.values("state") or statement.values("reversed") or any(slot.state for slot in slots)
    ):
        raise DeclarationError('.States, .Reversed, Initial and Final are for an op with .Scan<step>("T")')


def parse_elementwise(statement: Statement, op: OpMeta, plugin_format: int) -> OpMeta:
    """`op` has the statement's slots and attributes, as written."""
    _refuse_options(statement, op)
    states = [parse_slot(value) for value in statement.values("state")]
    time = next(iter(statement.texts("scan")), None)
    inputs = _with_shapes_of_states(op.inputs, states, "initial")
    outputs = _with_shapes_of_states(op.outputs, states, "final")
    if plugin_format > 3:
        _refuse_similar_sizes([*inputs, *outputs, *states])
    inputs, outputs = _with_implied_shapes(inputs, outputs)
    _check_slots(inputs, outputs, states)
    if time is not None:
        _check_states(time, inputs, outputs, states)

    precision = _precision(inputs, outputs, states)
    if plugin_format > 3:
        inputs, outputs = _with_carried_dtypes(inputs, outputs, states, precision)

    reads, writes = _wired(inputs, states), _wired(outputs, states)
    function = statement.kernels[0].signature.partition("(")[0]
    is_reversed = "reversed" in statement.fields
    nest = Nest(
        function, len(reads), len(writes), len(states), time, is_reversed, Pass.FORWARD, reads, writes, precision
    )
    op = replace(op, inputs=inputs, outputs=outputs, strided=frozenset(slot.name for slot in inputs), nest=nest)
    for kernel in statement.kernels:
        _check_function(kernel, op, states)
    return op


def _refuse_options(statement: Statement, op: OpMeta) -> None:
    if statement.kind != "op":
        raise DeclarationError(".Map and .Scan are for FUSEDOPS_OP, whose derivatives they supply")
    if not all(kernel.is_elementwise for kernel in statement.kernels):
        raise DeclarationError(".Map and .Scan supply the kernels of every device: remove .Cpu and .Cuda")
    if "inplace" in statement.fields:
        raise DeclarationError("a Map or a Scan cannot be in place")
    if "channels_last" in statement.fields:
        raise DeclarationError("the outputs of a Map or a Scan are contiguous: remove .KeepChannelsLast")
    for attr in op.attrs:
        if attr.type not in _ATTRIBUTE_TYPES:
            raise DeclarationError(f"`{attr.name}` is {attr.type}; a function takes {choices(_ATTRIBUTE_TYPES)}")


def _with_shapes_of_states(slots: Sequence[Slot], states: list[Slot], prefix: str) -> tuple[Slot, ...]:
    by_name = {state.name: state for state in states}
    resolved = []
    for slot in slots:
        if slot.state is not None:
            if slot.name != f"{prefix}_{slot.state}":
                raise DeclarationError(f'Initial("{slot.state}") is an input, and Final("{slot.state}") an output')
            if (state := by_name.get(slot.state)) is None:
                raise DeclarationError(f"`{slot.state}` is not a state; the states are {choices(by_name)}")
            slot = replace(slot, shape=slot.shape or state.shape, dtype=slot.dtype or state.dtype)
        resolved.append(slot)
    return tuple(resolved)


def _refuse_similar_sizes(slots: Sequence[Slot]) -> None:
    first_spellings: dict[str, tuple[str, str]] = {}
    for slot in slots:
        for size in slot.shape.names if slot.shape else ():
            spelling, owner = first_spellings.setdefault(size.lower(), (size, slot.name))
            if spelling != size:
                raise DeclarationError(
                    f"the sizes {spelling} of `{owner}` and {size} of `{slot.name}` differ only in case, and would be "
                    "two loops. Spell them alike if they are one size, or else rename one"
                )


def _with_implied_shapes(inputs: Sequence[Slot], outputs: Sequence[Slot]) -> tuple[tuple[Slot, ...], tuple[Slot, ...]]:
    """With no shapes the inputs broadcast. With shapes, an output that has none is like the first input."""
    first = inputs[0]
    unshaped = [slot.name for slot in inputs if slot.shape is None]
    shaped = [slot.name for slot in (*inputs, *outputs) if slot.shape and slot.shape.text.strip("[ ]")]
    if shaped and unshaped:
        raise DeclarationError(
            f"`{shaped[0]}` has a shape and `{unshaped[0]}` has none: give every input one, or none, to broadcast "
            "as in NumPy"
        )
    loops = _loops(inputs)

    def implied(slot: Slot) -> Slot:
        return replace(slot, broadcasts=True) if slot.shape is None else slot

    def like_first(slot: Slot) -> Slot:
        if slot.shape is not None:
            return slot
        if lacking := [name for name in loops if name not in _loops([first])]:
            raise DeclarationError(
                f"`{slot.name}` needs a shape: like the first input, it would be summed over {choices(lacking)}"
            )
        named = first.dtype if first.dtype != "any" and not first.is_discrete else None
        return implied(replace(slot, shape=None if unshaped else first.shape, dtype=slot.dtype or named))

    return tuple(map(implied, inputs)), tuple(map(like_first, outputs))


def _loops(slots: Sequence[Slot]) -> list[str]:
    """In the order of first appearance."""
    names: list[str] = []
    for slot in slots:
        if slot.shape:
            own = [str(dim[0]) if dim != (1,) else None for dim in slot.shape.dims]
            if slot.shape.ellipsis_at is not None:
                own.insert(slot.shape.ellipsis_at, _ELLIPSIS)
            names += filter(None, own)
    return list(dict.fromkeys(names))


def _check_slots(inputs: Sequence[Slot], outputs: Sequence[Slot], states: list[Slot]) -> None:
    required = [slot for slot in inputs if not slot.optional]
    if not required:
        raise DeclarationError("it needs an input that is not Optional")
    for slot in (*inputs, *outputs, *states):
        is_input = slot in inputs
        if slot.is_list or slot.host or slot.saved or slot.grad_depth or (slot.optional and not is_input):
            raise DeclarationError(f"`{slot.name}` has a marker that a Map or a Scan cannot take")
        if slot.dtype not in (None, *_DTYPES, *["any"] * is_input):
            raise DeclarationError(f"`{slot.name}` cannot be {slot.dtype}; a function takes {choices(_DTYPES)}")
        if slot.dtype in (None, "acc") and slot not in states and not any(each.shares_dtype for each in required):
            raise DeclarationError(f"`{slot.name}` needs a dtype such as float32, since every required input has one")
        if slot.shape is None:
            continue
        names = slot.shape.names
        if len(set(names)) < len(names) or any(
            (dim != (1,) and dim[0] not in names) or dim[1:] for dim in slot.shape.dims
        ):
            raise DeclarationError(
                f"in the shape {slot.shape.text} of `{slot.name}`, each dimension must be 1, or a name of its own, "
                f"which is a loop{f'; {_NO_SUM}' if states and len(set(names)) < len(names) else ''}"
            )
        if unknown := [name for name in _loops([slot]) if name not in _loops(required)]:
            raise DeclarationError(f"`{slot.name}` has the size {unknown[0]}, which no required input has")


def _check_states(time: str, inputs: Sequence[Slot], outputs: Sequence[Slot], states: list[Slot]) -> None:
    loops = _loops(inputs)
    if time == _ELLIPSIS or time not in loops:
        named = choices(name for name in loops if name != _ELLIPSIS)
        raise DeclarationError(f".Scan runs along {time!r}, but the inputs' sizes are {named}")
    wanted = f"[{', '.join(name for name in loops if name != time)}]"
    caution = f"Each of its elements is a recurrence of its own: {_NO_SUM}"
    if not states:
        raise DeclarationError(f'a Scan needs a state: add .States({{"h: {wanted}"}}). {caution}')
    for index, state in enumerate(states):
        if state.name in [other.name for other in (*states[:index], *inputs, *outputs)]:
            raise DeclarationError(
                f'duplicate name `{state.name}`; a state\'s first and last values are Initial("{state.name}") and '
                f'Final("{state.name}")'
            )
        if state.shape is None or time in _loops([state]) or state.state:
            raise DeclarationError(f'a state has every size but {time}: write "{state.name}: {wanted}". {caution}')
        if lacking := [name for name in loops if name not in (time, *_loops([state]))]:
            owner = next(slot.name for slot in inputs if lacking[0] in _loops([slot]))
            raise DeclarationError(
                f"the state `{state.name}` lacks the size {lacking[0]} of `{owner}`, but {_NO_SUM}. A state has every "
                f"size but {time}, and each of its elements is a recurrence of its own. For a recurrent product, use "
                "fusedops.nn.RNN, GRU or LSTM, or write a kernel"
            )
    for slot in (*inputs, *outputs):
        if slot.state and time in _loops([slot]):
            raise DeclarationError(f"`{slot.name}` is a state at one time, so it cannot have the size {time}")


def _precision(inputs: Sequence[Slot], outputs: Sequence[Slot], states: list[Slot]) -> Precision:
    dtypes = {slot.dtype for slot in (*inputs, *outputs, *states)}
    integer_states = open_states = 0
    for index, state in enumerate(states):
        ends = [slot for slot in (*inputs, *outputs) if slot.state == state.name]
        integer_states |= ((state.dtype is None or state.is_discrete) and all(end.is_discrete for end in ends)) << index
        # An initial value that alone gives the outputs their dtype must go on doing so.
        if any(slot.shares_dtype and not slot.optional and not slot.state for slot in inputs):
            open_states |= any(slot.state == state.name and slot.shares_dtype for slot in inputs) << index
    return Precision("float64" in dtypes, bool(dtypes & {"int32", "int64"}), integer_states, open_states)


def _with_carried_dtypes(
    inputs: Sequence[Slot], outputs: Sequence[Slot], states: list[Slot], precision: Precision
) -> tuple[tuple[Slot, ...], tuple[Slot, ...]]:
    """A final state keeps the precision that it was carried in, and can start the next call."""
    opened = [state.name for index, state in enumerate(states) if precision.open_states >> index & 1]
    carried = "float64" if precision.has_float64 else "acc"
    return (
        tuple(replace(slot, dtype="any") if slot.state in opened else slot for slot in inputs),
        tuple(replace(slot, dtype=carried) if slot.state and slot.shares_dtype else slot for slot in outputs),
    )


def _wired(slots: Sequence[Slot], states: list[Slot]) -> tuple[str | None, ...]:
    of_state = {slot.state: slot.name for slot in slots}
    return (*(of_state.get(state.name) for state in states), *(slot.name for slot in slots if not slot.state))


def _check_function(kernel: Kernel, op: OpMeta, states: list[Slot]) -> None:
    """The signature reads "name(auto x, double beta)->1"."""
    head, _, results = kernel.signature.rpartition(")->")
    function, _, text = head.partition("(")
    written = [re.findall(r"\w+", re.sub(r"\[\[.*?]]|\bconst\b|\bstd\s*::|=.*", " ", each)) for each in text.split(",")]
    expected = [["auto", slot.name] for slot in (*states, *op.inputs) if not slot.state]
    expected += [[attr.type, attr.name] for attr in op.attrs]
    given, names = [words[-1] for words in written if words], [name for _, name in expected]
    # Parameters may have other names, but the same ones in another order are surely a mistake.
    if [words[:1] for words in written] != [words[:1] for words in expected] or (
        given != names and sorted(given) == sorted(names)
    ):
        order = f"{'the states, ' * bool(states)}the inputs and then the attributes"
        raise DeclarationError(
            f"{function} takes ({text}), but must take {order}: "
            f"write FUSEDOPS_FUNCTION({function}, {', '.join(map(' '.join, expected))})"
        )
    returned = [*(f"next_{state.name}" for state in states), *(slot.name for slot in op.outputs if not slot.state)]
    if int(results) != len(returned):
        what = "the new states and then the outputs" if states else "a value for each output"
        spelled = returned[0] if len(returned) == 1 else f"std::tuple({', '.join(returned)})"
        raise DeclarationError(
            f"{function} returns {results} value{'s' * (results != '1')}, but must return {what}: "
            f"write return {spelled};"
        )
