"""A mistake in a function or its declaration gets an error that says what to write."""

import re
from pathlib import Path

import pytest

import fusedops

SOURCE = Path(__file__).with_name("wrong.cpp")
WRONG = [
    pytest.param(match[1], number, match[2], id=match[1])
    for number, line in enumerate(SOURCE.read_text().splitlines(), 1)
    if (match := re.fullmatch(r"FUSEDOPS_OP\((\w+)\).*;  // (.*)", line))
]


@pytest.mark.parametrize(("name", "line", "message"), WRONG)
def test_a_wrong_declaration(name, line, message):
    with pytest.raises(fusedops.DeclarationError, match=re.escape(message)) as caught:
        fusedops.load("elementwise_wrong", SOURCE, extra_cflags=["-O0"], only=[name])
    assert caught.value.line == line


def test_an_if_on_a_value():
    source = """#include <fusedops/function.h>
    FUSEDOPS_FUNCTION(ramp, auto x) { if (x > 0) { return x; } return 0 * x; }
    float slope(float x) { return fusedops::differentiate(ramp, x).partials[0]; }"""
    with pytest.raises(fusedops.BuildError, match=r"Write where\(condition, a, b\) for `if`") as caught:
        fusedops.load_inline("elementwise_if", source)
    assert str(caught.value).count("error:") == 1
