"""Valid calls of every built-in op, grad ops included, for the tests that spoil or repeat them."""

import os
from functools import partial

import torch

from fusedops.ops import _builtin
from fusedops.ops._trial import small_trials
from tests.contract.case import all_cases
from tests.contract.checks import results
from tests.op_calls import RecordCalls
from tests.ops.packed.cases import call_each_packed_op

# scripts/check_memory.py sets this. The ordinary suite runs the same tests, briefly.
THOROUGH = bool(os.environ.get("FUSEDOPS_THOROUGH_TESTS"))

_KERNELS = [
    (name, kernel.op)
    for name, library in _builtin._builtins.items()
    for operator in library.operators.values()
    for kernel in operator.kernel.chain()
]
KERNEL_OPS = {op._opname: op for _, op in _KERNELS}
LIBRARY_OF = {op._opname: name for name, op in _KERNELS}


def _case_arguments(case, options, device, dtype):
    return case.arguments(device, dtype, **options) | dict(case.dropout or {})


def _trial_arguments(trial, device, dtype):
    return trial.placed(device, dtype)[0]


def _examples(library):
    for case in all_cases():
        if LIBRARY_OF[case.name] == library:
            yield from ((case.function, partial(_case_arguments, case, options)) for options in case.variants.values())
    for trial in small_trials(library):
        if trial.op not in {case.name for case in all_cases()}:  # it has no public function of its own
            yield getattr(torch.ops.fusedops, trial.op), partial(_trial_arguments, trial)


def valid_calls(op, device):
    """Every argument of each call of `op` that the examples make."""
    if op._opname == "draw_mask":  # under a mode, torch draws the examples' masks
        with RecordCalls() as record:
            torch.ops.fusedops.draw_mask(torch.get_rng_state(), 3001, 0.25)
        return [_arguments(call) for call in record.calls]
    if LIBRARY_OF[op._opname] == "packed":  # they have no gradient
        with RecordCalls() as record:
            call_each_packed_op()
        return [_arguments(call) for call in record.calls if call.op is op]
    calls = []
    for function, make in _examples(LIBRARY_OF[op._opname]):
        for dtype in (torch.float32, torch.bfloat16):
            calls += [_arguments(call) for call in _record(function, make(device, dtype)) if call.op is op]
    assert calls, f"no contract case and no sample calls {op}"
    return calls


def _record(function, arguments):
    def first_output(**arguments):
        outputs = function(**arguments)
        return outputs[0] if isinstance(outputs, tuple) else outputs

    with RecordCalls() as record:
        results(first_output, arguments)
    return record.calls


def _arguments(call):
    # The dispatcher leaves out trailing arguments that have their default value.
    return [*call.args, *(argument.default_value for argument in call.op._schema.arguments[len(call.args) :])]
