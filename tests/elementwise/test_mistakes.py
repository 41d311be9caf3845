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


def test_unknown_functions_are_named_in_a_few_lines():
    source = """#include <fusedops/function.h>
    FUSEDOPS_FUNCTION(f, auto x) { return gelu(x); }
    FUSEDOPS_FUNCTION(g, auto x) { return atan2(x, 2); }
    FUSEDOPS_FUNCTION(h, auto x, double a) { return x * relu(a); }
    float value(float x) { return fusedops::differentiate(f, x).value + fusedops::differentiate(g, x).value; }"""
    with pytest.raises(fusedops.BuildError, match=r"can call min, max, clamp") as caught:
        fusedops.load_inline("elementwise_unknown", source)
    found = re.findall(r":(\d+): error: (\w+) calls the unknown function `(\w+)`", str(caught.value))
    assert sorted(found) == [("2", "f", "gelu"), ("3", "g", "atan2"), ("4", "h", "relu")]
    assert len(str(caught.value).splitlines()) == 5


def test_an_unknown_variable_is_not_called_a_function():
    source = """#include <fusedops/function.h>
    FUSEDOPS_FUNCTION(f, auto x, double beta) { return x * bta; }"""
    with pytest.raises(fusedops.BuildError, match="bta") as caught:
        fusedops.load_inline("elementwise_typo", source)
    assert "unknown function" not in str(caught.value)
