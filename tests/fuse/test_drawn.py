"""Drawn functions, on drawn calls, against the function itself in float64.

A wider sweep: `pytest tests/fuse/test_drawn.py --drawn 100:200`.
"""

import math
import random
import re

import pytest
import torch
import torch.nn.functional as F

import fusedops
from benchmarks.fuse import function_of
from tests.contract.checks import threads
from tests.fuse.comparing import LAYOUTS, compare
from tests.fuse.drawn import NAMES, Drawn

CALLS = 24
SMALL, LONG = (1, 2, 3, 5, 8, 17), (33, 64, 131, 300, 1100)
MOST_ELEMENTS = 300_000


def pytest_generate_tests(metafunc):
    first, _, end = metafunc.config.getoption("drawn").partition(":")
    metafunc.parametrize("seed", range(int(first), int(end)))


def shape_of(value, sizes):
    return [math.prod(int(sizes.get(factor, factor)) for factor in size.split("*")) for size in value.shape]


def draw_sizes(rng, drawn):
    while True:
        sizes = {name: rng.choice(LONG if rng.random() < 0.3 else SMALL) for name in NAMES}
        steps = math.prod(sizes[name] for name in drawn.scanned)  # each is a round of eager torch
        elements = max(math.prod(shape_of(value, sizes)) for value in drawn.every_value)
        if elements <= MOST_ELEMENTS and steps <= 131 and elements * steps <= 10 * MOST_ELEMENTS:
            return sizes | ({rng.choice(drawn.names): 0} if rng.random() < 0.1 else {})


def draw_input(rng, value, sizes, grid):
    shape = shape_of(value, sizes)
    if value.dtype:
        return torch.randint(-4, 5, shape) > 0 if value.dtype == "bool" else torch.randint(-(2**60), 2**60, shape)
    is_constant_along = [grid == 2 and rng.random() < 0.1 for _ in shape]
    stored = [1 if constant else size for constant, size in zip(is_constant_along, shape, strict=True)]
    return (torch.randint(-2 * grid, 2 * grid + 1, stored).double() / grid).expand(shape).clone()


def try_call(rng, drawn, op):
    dtype = rng.choice([torch.float64] * 4 + [torch.float32] * 3 + [torch.bfloat16, torch.float16])
    # Halves make ties, and are exact in every dtype.
    grid = 2**18 if dtype == torch.float64 and rng.random() < 0.6 else 2
    sizes = draw_sizes(rng, drawn)
    inputs = [draw_input(rng, value, sizes, grid) for value in drawn.inputs]
    # Rounding can make or break a tie, and so move a gradient.
    share = 0 if drawn.rounds_before_a_kink and grid == 2 else rng.choice([1, 1, 1, 0.5, 0.2])
    needs = [rng.random() < share for _ in inputs]
    used = None if rng.random() < 0.7 else rng.sample(range(len(op.meta.outputs)), 1)
    if is_spoilt := grid > 2 and rng.random() < 0.4 and not drawn.casts_to_integers:
        spoilt = rng.choice([x for x in inputs if x.is_floating_point()]).view(-1)
        start = rng.randrange(len(spoilt) or 1)
        spoilt[start : start + 1] = rng.choice([math.nan, math.inf, -math.inf])
    attrs = rng.choice([{}, {"scale": -1.25, "flag": True}])
    count, layout = rng.choice([1, 2, 3, 5]), rng.choice([torch.clone, *LAYOUTS])
    special = [x[~x.isfinite()].tolist() for x in inputs]
    call = f"{sizes}, {dtype}, grid {grid}, needs {needs}, used {used}, {count} threads, {layout.__name__}, {special}"
    try:
        function_of(op)(*inputs, **attrs)
    except (IndexError, RuntimeError, ValueError):  # as the largest of no elements does
        assert 0 in sizes.values()
        return
    # The NaN may feed nothing but an empty tensor, or a scan's unused output.
    unread = is_spoilt and bool(0 in sizes.values() or (used and drawn.scanned and drawn.leaves_elements_unread))
    try:
        with threads(count):
            compare(op, inputs, dtype, needs, layout, used, signed_infinities=False, may_be_unread=unread, **attrs)
    except (AssertionError, RuntimeError) as error:
        if 0 in sizes.values() and "1:]" in drawn.source and re.search("a slice or .* needs", str(error)):
            return  # torch shortens a slice that does not fit, and fuse refuses it
        raise AssertionError(f"{error}\n{call}, {attrs}\n{drawn}") from error


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.usefixtures("unoptimised")
def test_a_drawn_function_is_its_own_reference(seed):
    drawn = Drawn(seed)
    print(drawn)
    namespace = {"torch": torch, "F": F, "fusedops": fusedops}
    exec(drawn.source, namespace)
    op = fusedops.fuse(drawn.signature)(namespace["drawn"])
    for call in range(CALLS):
        torch.manual_seed(call)
        try_call(random.Random(f"{seed} {call}"), drawn, op)
